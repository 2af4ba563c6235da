"""Evaluators that read each other's results."""

import itertools

import pytest
from support import questions, verdict

import evalpipe as ep

APP = """
import time

def answer(question):
    return question.replace("question", "answer")

def number(output):
    n = int(output.split()[1])
    time.sleep(0.02 * (n % 3))
    return n / 10

def final(first, said):
    return first if said == "good" else 0.0

def rank(frame):
    return list(frame["first"].rank(ascending=False))

def doubled(place):
    return 2 * place
"""

CHAIN = {
    "number": {"use": "app:number"},
    "judged": {
        "use": "classifier",
        "params": {"prompt": "The number is {n}.", "choices": {"good": 1, "bad": 0}},
        "inputs": {"n": "scores.number.score"},
    },
    "final": {
        "use": "app:final",
        "inputs": {"first": "scores.number.score", "said": "scores.judged.label"},
    },
}


@pytest.fixture(autouse=True)
def spec(project, server):
    project.write("app.py", APP)
    server.script = lambda request: verdict("bad" if "is 0.2." in request.prompt else "good")

    def write(evaluators, **keys):
        keys = {"dataset": questions(5), "target": "app:answer", "judge": server.model()} | keys
        project.spec(evaluators=evaluators, **keys)

    return write


def scores(finished, metric):
    table = finished.table("scores")
    return list(table[table["metric"] == metric]["score"])


@pytest.mark.parametrize("backend", ["threading", "loky", "dask"])
def test_a_chain_runs_on_every_backend_and_its_judge_is_reused(project, server, spec, backend):
    spec(dict(reversed(CHAIN.items())), execution={"backend": backend, "n_jobs": 2})
    assert scores(project.run(), "final") == [0, 0.1, 0, 0.3, 0.4]
    assert len(server.take()) == 5
    assert scores(project.run(), "final") == [0, 0.1, 0, 0.3, 0.4]
    assert not server.requests


@pytest.mark.parametrize("order", list(itertools.permutations(CHAIN)))
def test_the_order_in_the_spec_does_not_matter(spec, order):
    spec({name: CHAIN[name] for name in order})
    run = ep.run_spec("spec.yaml", save=False)
    assert list(run.metrics) == list(order)
    assert list(run.to_pandas()["final_score"]) == [0, 0.1, 0, 0.3, 0.4]


def test_plan_gives_and_draws_the_edges(project, server, spec):
    spec(dict(reversed(CHAIN.items())) | {"exact_match": None})
    stages = project.cli("plan", "spec.yaml", "--json").json["runs"][0]["stages"]
    assert {stage["name"]: stage["after"] for stage in stages} == {
        "load": [],
        "target": ["load"],
        "number": ["target"],
        "exact_match": ["target"],
        "judged": ["target", "number"],
        "final": ["target", "number", "judged"],
        "aggregate": ["final", "judged", "number", "exact_match"],
    }
    drawn = project.cli("plan", "spec.yaml").out.splitlines()
    depth = {
        name: next(line.index("─ score") for line in drawn if f"score {name} " in line)
        for name in [*CHAIN, "exact_match"]
    }
    assert depth["exact_match"] == depth["number"] < depth["judged"] < depth["final"]
    assert not server.requests


def test_an_upstream_error_is_an_error_and_an_upstream_skip_is_a_skip():
    def first(output):
        return {"a": 1.0, "b": None}[output]

    def second(value):
        called.append(value)
        return value

    called = []
    reading = ep.evaluator(second, inputs={"value": "scores.first.score"})
    run = ep.evaluate([{"output": text} for text in "abc"], [reading, first], save=False)
    lines = run.scores[run.scores["metric"] == "second"]
    assert list(lines["status"]) == ["ok", "skipped", "error"]
    assert "first" in list(lines["error"])[2]
    assert called == [1.0]


def test_a_dataset_level_stage_may_stand_in_the_middle_of_a_chain(project, spec):
    spec(
        {
            "doubled": {"use": "app:doubled", "inputs": {"place": "scores.rank.score"}},
            "rank": {
                "use": "app:rank",
                "scope": "frame",
                "inputs": {"first": "scores.number.score"},
            },
            "number": CHAIN["number"],
        }
    )
    assert scores(project.run(), "doubled") == [10, 8, 6, 4, 2]


def test_a_datasets_own_column_named_scores_wins():
    def first(output):
        return 0.0

    second = ep.evaluator(lambda x: x, name="second", inputs={"x": "scores.first.score"})
    rows = [{"output": "a", "scores": {"first": {"score": 0.75}}}]
    assert ep.evaluate(rows, [first, second], save=False).metrics["second"]["mean"] == 0.75


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("scores.final.score", "cycle"),
        ("scores.number.score", "number reads number"),
        ("scores.judgd.score", 'Did you mean "judged"'),
        ("scores.judged", "scores.METRIC.score"),
        ("scores.judged.cost", "scores.METRIC.score"),
    ],
)
def test_a_cycle_or_an_unknown_metric_is_refused_before_any_call(
    project, server, spec, path, message
):
    spec(CHAIN | {"number": {"use": "app:number", "inputs": {"output": path}}})
    finished = project.cli("run", "spec.yaml", code=2)
    assert message in finished.err and "spec.yaml:" in finished.err
    assert not server.requests


def test_redefining_an_evaluator_redefines_those_that_read_it():
    def identity(ignore_case):
        first = ep.builtin("contains", ignore_case=ignore_case)
        second = ep.evaluator(lambda x: x, name="second", inputs={"x": "scores.contains.score"})
        run = ep.evaluate([{"output": "a", "expected": "a"}], [second, first], save=False)
        return run.summary["definitions"]["second"]["identity"]

    assert identity(True) == identity(True) != identity(False)


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("scores.style_len_ok.score", None),
        ("scores.style_typo.score", "no such metric, only style_len_ok, style_z"),
        ("scores.style.score", "no such metric"),
        ("scores.style_z.label", "a score and no label"),
    ],
)
def test_a_metric_that_is_named_only_as_it_runs_is_found_or_an_error(path, error):
    style = ep.evaluator(lambda output: {"len_ok": 1, "z": 0}, name="style")
    reader = ep.evaluator(lambda x: x, name="style_len", inputs={"x": path})
    line = ep.evaluate([{"output": "a"}], [style, reader], save=False).scores.iloc[-1]
    assert error in line["error"] if error else line["score"] == 1


def test_a_metric_that_two_evaluators_could_give_is_refused():
    both = [ep.evaluator(lambda output: {"x": 1}, name=name) for name in ("a", "a_b")]
    reader = ep.evaluator(lambda x: x, name="c", inputs={"x": "scores.a_b_x.score"})
    with pytest.raises(ep.UsageError, match='could be of "a" or "a_b"'):
        ep.evaluate([{"output": "a"}], [*both, reader], save=False)
