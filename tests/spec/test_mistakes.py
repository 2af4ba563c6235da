"""A mistake exits 2 with the file, the line and the likely fix, before any call."""

from pathlib import Path

import pytest
from support import questions

import evalpipe as ep
from benchmarks.provider import Answer

SPEC = """\
dataset: rows.jsonl
model: local
judge: local
models:
  local: {name: hosted_vllm/m, api_base: "URL/v1", version: 1}
target:
  prompt: "Answer: {input}"
evaluators:
  exact_match:
    inputs: {expected: expected}
  own:
    use: app:length
  tone:
    use: classifier
    params:
      prompt: |
        Is this polite?
        {output}
      choices: {yes: 1, no: 0}
gates:
  exact_match: {min: 0.5}
"""


@pytest.fixture
def spec(project, server):
    project.write("rows.jsonl", questions(20))
    project.write("app.py", "def length(output: str) -> int:\n    return len(output)\n")
    return project.write("spec.yaml", SPEC.replace("URL", server.url))


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("evaluators:", "evaluaters:", 8, 'Did you mean "evaluators"?'),
        ("{expected: expected}", "{expected: expcted}", 10, 'Did you mean "expected"?'),
        ("app:length", "app:lenght", 12, 'Did you mean "length"?'),
        ("{input}", "{inptu}", 7, 'Did you mean "input"?'),
    ],
)
def test_the_command_names_file_line_and_fix(project, server, spec, old, new, line, said):
    project.edit(spec, old, new)
    error = project.run(code=2).err
    assert f"spec.yaml:{line}:" in error
    assert said in error
    assert not server.requests


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("        {output}", "        {outptu}", 18, 'Did you mean "output"?'),
        ("{expected: expected}", "{expectd: expected}", 10, 'Did you mean "expected"?'),
        ("app:length", "ap:length", 12, 'Did you mean "app"?'),
        ("app:length", "app.length", 12, "module:function"),
        ("use: classifier", "use: clasifier", 14, 'Did you mean "classifier"?'),
        ("choices:", "choises:", 19, 'Did you mean "choices"?'),
        ("exact_match: {min", "exact_mach: {min", 21, 'Did you mean "exact_match"?'),
        ("{min: 0.5}", "{min: high}", 21, "should be a valid number, not 'high'"),
        ("{min: 0.5}", "{}", 21, "needs min, max or max_drop"),
        ("{min: 0.5}", "{max_drop: 0.1}", 21, "no `baseline` is named"),
        ("{yes: 1, no: 0}\ngates:\n  exact_match", "[yes, no]\ngates:\n  tone", 21, "no scores"),
        ("app:length", "mrr\n    params: {k: 0}", 13, "greater than or equal to 1"),
        ("rows.jsonl", "row.jsonl", 1, 'Did you mean "rows.jsonl"?'),
        ("model: local", "model: locl", 2, 'Did you mean "local"?'),
        ("model: local", "model: opnai/gpt-6-sol", 2, 'Did you mean "openai/gpt-6-sol"?'),
        ("model: local", "model: openai/gpt-6-sol", 2, "Set OPENAI_API_KEY"),
        ("judge: local", "judge: anthropic/claude-haiku-5-5", 3, "Set ANTHROPIC_API_KEY"),
        ("judge: local\n", "\n", 13, "needs a model. Set `judge`"),
        ("version: 1", "api_key: abc123abc", 5, "name that in api_key_env"),
        ("judge: local", "model: local", 3, "duplicate key"),
        ('"Answer: {input}"', "{input}", 7, "should be in quotes"),
        ('"Answer: {input}"', "Answer: {input}", 7, "not valid YAML"),
        ('"Answer: {input}"', "Hello", 7, "no {variable}"),
        ("    use: app:length", "    use: app:length\n    reduce: pass@3", 13, "n_trials is 1"),
        ("    use: app:length", "    use: app:length\n    aggregate: meen", 13, '"mean"?'),
        ("model: local", "model: ${vars.modle}", 2, "names no key"),
        ("model: local", "model: ${oc.env:NOT_SET}", 2, "NOT_SET is not set"),
        ("gates:", "group_by: [topik]\ngates:", 20, 'no column "topik"'),
        ("gates:", "execution: {max_cost: 1}\ngates:", 2, "Give it price"),
    ],
)
def test_each_kind_of_mistake(project, server, spec, old, new, line, said):
    project.edit(spec, old, new)
    with pytest.raises(ep.UsageError) as raised:
        ep.run_spec(spec)
    assert str(raised.value).startswith(f"spec.yaml:{line}:"), raised.value
    assert said in str(raised.value)
    assert not server.requests


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["n_trails=3"], 'the override n_trails: unknown key "n_trails". Did you mean "n_trials"?'),
        (["n_trials=range(1,1)"], "gives no value"),
        (["n_trials"], "is no override"),
        (["vars.x=1"], "would change nothing"),
        (["model=local,locl"], 'Did you mean "local"?'),
        (["evaluators={}"], "nothing would be scored"),
        (["dataset.where.input=nothing"], "No row is left"),
    ],
)
def test_mistaken_overrides_stop_every_run_of_a_sweep(server, spec, overrides, said):
    with pytest.raises(ep.UsageError, match=said.replace("?", r"\?")):
        ep.run_spec(spec, overrides)
    assert not server.requests


def test_no_rows(project, spec):
    project.write("rows.jsonl", "\n")
    assert "spec.yaml:1: The dataset has no rows" in project.run(code=2).err


def test_an_import_that_fails_names_the_users_line(project, spec):
    project.write("app.py", "x = 1\ny = x / 0\n")
    assert "ZeroDivisionError: division by zero at app.py:2" in project.run(code=2).err


def test_an_unused_model_override_is_an_error(project):
    project.spec(dataset=[{"output": "a", "expected": "a"}], evaluators=["exact_match"])
    assert "never uses it" in project.run("model=a,b", code=2).err


def test_two_matches_for_a_path_are_an_error(project):
    for folder in ("configs", "."):
        project.write(f"{folder}/rows.jsonl", questions(1))
    project.write("configs/a.yaml", {"dataset": "rows.jsonl", "evaluators": ["exact_match"]})
    with pytest.raises(ep.UsageError, match=r"configs/rows\.jsonl or rows\.jsonl"):
        ep.run_spec("configs/a.yaml")


@pytest.mark.parametrize(
    ("name", "inputs", "said"),
    [
        (
            "contains",
            {"output": "output.anser"},
            'which no output has. Did you mean "output.answer"?',
        ),
        ("contains", {}, "Map a part of it"),
        ("exact_match", {}, "Map a part of it"),
    ],
)
def test_a_mapping_that_fits_no_output_stops_the_run_there(project, name, inputs, said):
    project.write(
        "app.py",
        """
        def answer(question):
            with open("calls", "a") as calls:
                calls.write("x")
            return {"answer": question}
        """,
    )
    project.spec(dataset=questions(200), target="app:answer", evaluators={name: {"inputs": inputs}})
    assert said in project.run(code=2).err
    assert len(Path("calls").read_text()) == 8
    assert project.run(f"evaluators.{name}.inputs.output=output.answer").run["rows"] == 200


def test_a_path_that_fits_no_reply_of_a_service_stops_the_run(project, server):
    server.script = lambda request: Answer({"answer": "x"})
    http = {"url": server.url, "output": "anser"}
    project.spec(dataset=questions(100), target={"http": http}, evaluators=["exact_match"])
    assert 'Did you mean "answer"?' in project.run(code=2).err
    assert len(server.requests) == 8


def test_a_reply_that_lacks_its_path_does_not_hold_up_the_check_of_a_mapping(server):
    def script(request):
        return (
            Answer({}, delay=0.2)
            if request.json["input"] == "question 7"
            else Answer({"data": {"answer": "x"}})
        )

    server.script = script
    with pytest.raises(ep.UsageError, match="which no output has"):
        ep.evaluate(
            questions(30),
            [ep.builtin("contains").bind(output="output.answr")],
            http={"url": server.url, "output": "data"},
        )
