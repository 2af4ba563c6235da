import pytest
from support import questions

import evalpipe as ep


@pytest.fixture(autouse=True)
def spec(project, server):
    """Model a is right on 50% of the rows, and b on 90%. The hard rows come first in the file."""

    def script(request):
        number = int(request.prompt.split()[1])
        return (
            f"answer {number}" if number >= {"a": 500, "b": 100}[request.json["model"]] else "wrong"
        )

    server.script = script
    project.write("rows.jsonl", questions(1000))
    keys = {"model": "a", "models": {name: server.model(name) for name in "ab"}}
    project.spec(
        dataset="rows.jsonl",
        target={"prompt": "{input}"},
        evaluators=["exact_match", "json_valid"],
        **keys,
    )


def test_a_sweep_stops_when_its_comparison_is_settled(project, server):
    found = project.run("model=a,b", "--until-decided").json
    assert [each["verdict"] for each in found["comparisons"]] == ["better", "inconclusive"]
    assert all(run["stopped_early"] for run in found["runs"])
    assert len(server.requests) == 2000 - sum(run["calls_saved"] for run in found["runs"]) < 300
    assert "Stopped early" in project.cli("run", "spec.yaml", "model=a,b", "--until-decided").out
    assert len(server.requests) < 300


@pytest.mark.parametrize(("limit", "passed"), [(0.7, True), (0.99, False)])
def test_a_gate_is_settled_either_way(server, limit, passed):
    run = ep.run_spec(
        "spec.yaml", ["model=b", f"gates.exact_match.min={limit}"], until_decided=True
    )
    assert (run.passed, run.summary["stopped_early"]) == (passed, True)
    assert run.summary["rows"] == len(server.requests) < 300
    assert all(row.input == f"question {int(row.row_id) - 1}" for row in run.rows.itertuples())


def test_a_close_call_runs_every_row():
    run = ep.run_spec("spec.yaml", ["gates.exact_match.min=0.5"], until_decided=True)
    assert (run.summary["rows"], run.summary["stopped_early"], run.passed) == (1000, False, True)


def test_a_drop_from_a_baseline_is_settled(project):
    ep.run_spec("spec.yaml", ["model=b"])
    project.cli("baseline", "spec", "base.json")
    run = ep.run_spec(
        "spec.yaml", ["baseline=base.json", "gates.exact_match.max_drop=0.05"], until_decided=True
    )
    assert (run.passed, run.summary["stopped_early"]) == (False, True)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([], "something to decide"),
        (["evaluators.latency={}", "gates.latency.max=1"], "bounded score"),
    ],
)
def test_what_cannot_be_decided_is_refused(server, overrides, said):
    with pytest.raises(ep.UsageError, match=said):
        ep.run_spec("spec.yaml", overrides, until_decided=True)
    assert not server.requests
