"""Overrides, sweeps, Hydra's defaults and groups, and YAML as people type it."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import questions

import evalpipe as ep

ECHO = """
def echo(question, value=None, rerank=False):
    return {"value": value, "rerank": rerank}
"""


def outputs(result):
    return [run.rows["output"][0] for run in result]


@pytest.fixture
def echo(project):
    project.write("app.py", ECHO)
    return project.spec(dataset=questions(1), target="app:echo", evaluators=["json_valid"])


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("3", [3]),
        ("1,2.5,true,null", [1, 2.5, True, None]),
        (
            "openai/gpt-6-sol,ollama_chat/llama3.2:3b",
            ["openai/gpt-6-sol", "ollama_chat/llama3.2:3b"],
        ),
        ("claude[1m],vertex_ai/c@2024", ["claude[1m]", "vertex_ai/c@2024"]),
        ("héllo,火车", ["héllo", "火车"]),
        ("it's ~ #1?a=b {{q}}", ["it's ~ #1?a=b {{q}}"]),
        ("Hello, dear world", ["Hello, dear world"]),
        ("'a,b',c", ["a,b", "c"]),
        ("007", ["007"]),
        ("[1,2],[3]", [[1, 2], [3]]),
        ("[é,b]", [["é", "b"]]),
        ("{a:1,b:x}", [{"a": 1, "b": "x"}]),
        ("range(1,4)", [1, 2, 3]),
    ],
)
def test_override_values(echo, typed, values):
    result = ep.run_spec(echo, [f"target.params.value={typed}"])
    assert [output["value"] for output in outputs(result)] == values


def test_a_sweep_is_every_combination_in_one_table(project, echo):
    out = project.cli("run", echo, "target.params.value=a,b", "n_trials=1,2").out
    assert "4 runs" in out
    assert all(f"value={v} n_trials={n}" in out for v in "ab" for n in (1, 2))
    assert max(map(len, out.splitlines())) <= 80


def test_no_is_false_for_a_flag_and_text_elsewhere(echo):
    result = ep.run_spec(echo, ["target.params.rerank=no", "target.params.value=no"])
    assert outputs(result) == [{"value": "no", "rerank": False}]


def test_short_forms_can_be_overridden_and_keys_removed(project):
    project.write("a.csv", "output,expected\nThe Cat,cat\nb,c\n")
    project.write("b.csv", "output,expected\nx,x\n")
    spec = project.write("s.yml", "dataset: a.csv\nevaluators: [exact_match, token_f1]\n")
    changes = [
        "dataset.limit=1",
        "evaluators.exact_match.params.normalize=squad",
        "~evaluators.token_f1",
    ]
    assert {n: m["mean"] for n, m in ep.run_spec(spec, changes).metrics.items()} == {
        "exact_match": 1
    }
    assert [run.summary["rows"] for run in ep.run_spec(spec, ["dataset=a.csv,b.csv"])] == [2, 1]


def test_inline_rows_arrive_as_written(project):
    project.write(
        "spec.yaml",
        """
        dataset:
          rows:
            - {a: no, b: 007, c: 1.10, d: 2024-01-01, e: 12:30, f: "${nothing}", g: 3, h: true}
        evaluators: {recorded: {inputs: {score: g}}}
        """,
    )
    row = ep.run_spec("spec.yaml").rows.iloc[0]
    assert list(row["a":"h"]) == ["no", "007", "1.10", "2024-01-01", "12:30", "${nothing}", 3, True]


@pytest.mark.parametrize("composed", [False, True])
def test_prompts_and_cells_reach_the_model_as_typed(project, server, composed):
    cell = "use {# and {{ x }} and ${y} and {input}"
    prompt = 'Pay ${amount} or ${{ fee }} \\${x}. {"a": 1} {} {{ input }}|{input}'
    keys = {
        "dataset": [{"input": cell}],
        "model": "${vars.model}",
        "models": {"m": server.model()},
        "vars": {"model": "m", "amount": 5},
        "target": {"prompt": prompt},
        "evaluators": ["json_valid"],
    }
    project.write("base.yml", keys)
    project.spec(**({"defaults": ["base"]} if composed else keys))
    ep.run_spec("spec.yaml")
    assert (
        server.requests[0].prompt
        == f'Pay ${{amount}} or ${{{{ fee }}}} \\${{x}}. {{"a": 1}} {{}} {cell}|{cell}'
    )


def test_config_groups(project, server):
    project.write(
        "configs/tone/plain.yaml",
        "use: classifier\nparams: {prompt: 'A ${x} {output}', choices: {yes: 1, no: 0}}",
    )
    project.write(
        "configs/tone/strict.yml",
        "use: classifier\nparams: {prompt: 'B {output}', choices: {yes: 1, no: 0}}",
    )
    project.write("configs/tone/broken.yaml", "use: [")
    project.write("configs/size/small.yaml", "# @package _global_\ndataset: {limit: 1}")
    project.write("configs/model/notes.yaml", "unrelated: folder")
    spec = project.write(
        "configs/a.yaml",
        {
            "defaults": [{"tone@evaluators.tone": "plain"}, "_self_"],
            "dataset": [{"output": "x"}, {"output": "y"}],
            "judge": server.model(),
        },
    )
    result = ep.run_spec(spec, ["tone@evaluators.tone=plain,strict", "+size=small"])
    assert [request.prompt.split("\n")[0] for request in server.requests] == ["A ${x} x", "B x"]
    assert set(result[0].metrics["tone"]["labels"]) <= {"yes", "no"}
    with pytest.raises(ep.UsageError, match=r"broken\.yaml:\d: not valid YAML"):
        ep.run_spec(spec, ["tone@evaluators.tone=broken"])
    with pytest.raises(ep.UsageError, match='Did you mean "strict"'):
        ep.run_spec(spec, ["tone@evaluators.tone=strikt"])


def test_an_error_in_a_composed_file_names_that_file(project):
    project.write(
        "base.yaml", "dataset: [{output: a}]\nevaluators:\n  json_valid:\n    imputs: {}\n"
    )
    project.spec(defaults=["base", "_self_"], n_trials=2)
    with pytest.raises(ep.UsageError, match=r'^base\.yaml:4: unknown key "imputs"'):
        ep.run_spec("spec.yaml")


def test_a_prompt_file_and_a_model_whose_name_has_dots(project, server):
    project.write("prompts/qa.txt", b"\xef\xbb\xbfLine\r\n{input}\r\n")
    project.spec(
        dataset=questions(1),
        model="gpt-4.1",
        models={"gpt-4.1": server.model()},
        target={"prompt": {"file": "prompts/qa.txt"}, "system": "Be brief."},
        evaluators=["exact_match"],
    )
    ep.run_spec("spec.yaml", ["models.gpt-4.1.params.temperature=0.50"])
    (request,) = server.requests
    assert [message["content"] for message in request.json["messages"]] == [
        "Be brief.",
        "Line\nquestion 0",
    ]
    assert request.json["temperature"] == 0.5


def test_functions_by_file_path_and_beside_the_spec(project):
    project.write(
        "my evals/a:b/code.py",
        """
        from helper import loud

        def answer(question):
            return loud(question)
        """,
    )
    project.write(
        "my evals/a:b/helper.py",
        """
        def loud(text):
            return text.upper()
        """,
    )
    project.write(
        "my evals/rows.py",
        """
        def load(count: int):
            return ({"input": "a"} for _ in range(count))
        """,
    )
    keys = {
        "dataset": {"loader": "rows:load", "params": {"count": "2"}},
        "evaluators": ["json_valid"],
    }
    spec = project.write("my evals/s.yaml", keys | {"target": "a:b/code.py:answer"})
    assert list(ep.run_spec(spec).rows["output"]) == ["A", "A"]


def test_the_run_folder_has_the_resolved_spec(project, echo):
    run = ep.run_spec(echo, ["vars.x=4", "target.params.value=${vars.x}"])
    assert yaml.safe_load((run.path / "spec.yaml").read_text())["target"]["params"] == {"value": 4}
    files = {"spec.yaml", "rows.parquet", "scores.parquet", "summary.json", "report.html"}
    assert {path.name for path in run.path.iterdir()} == files


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**20), 10**20)
    | st.text(st.characters(codec="utf-8", max_codepoint=0xFFFD)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("ab ${}", max_size=4), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(values)
def test_any_value_survives_as_an_inline_row(value):
    rows = json.dumps([{"output": "1", "value": value}])
    Path("spec.yaml").write_text(f"dataset: {{rows: {rows}}}\nevaluators: [json_valid]\n")
    assert ep.run_spec("spec.yaml", save=False).reader("rows").read()["value"] == [value]


def test_nesting_and_aliases_have_limits(project):
    project.write("deep.yaml", "vars: " + "[" * 5000 + "]" * 5000)
    assert "nested more than 100" in project.cli("run", "deep.yaml", code=2).err
    levels = "\n".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12))
    project.write("wide.yaml", f"k0: &k0 [x]\n{levels}")
    assert "which is the limit" in project.cli("run", "wide.yaml", code=2).err


def test_picking_evaluators_by_name_keeps_their_settings(project):
    evaluators = {"exact_match": {"params": {"normalize": "squad"}}, "token_f1": None}
    project.spec(dataset=[{"output": "oslo", "expected": "Oslo."}], evaluators=evaluators)
    found = ep.run_spec("spec.yaml", ["evaluators=exact_match,chrf"]).metrics
    assert (list(found), found["exact_match"]["mean"]) == (["exact_match", "chrf"], 1)
