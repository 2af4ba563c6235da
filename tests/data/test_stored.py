"""Stored datasets and runs."""

import shutil

import pandas as pd
import pytest
from support import ROOT

import evalpipe as ep


def test_datasets_have_versions_that_never_change(project):
    project.write("a.csv", "id,question,answer\n1,q,007\n")
    project.write("b.jsonl", [{"ID": "2", "question": "r", "answer": 8, "extra": [1]}])
    project.cli("datasets", "create", "support", "a.csv", "--tag", "golden")
    assert project.cli("datasets", "add", "support", "b.jsonl", "--json").json["version"] == 2
    assert ep.datasets.get("support").to_dict("list") == {
        "id": ["1", "2"],
        "question": ["q", "r"],
        "answer": ["007", 8],
        "extra": [None, [1]],
    }
    assert project.cli("datasets", "show", "support", "--version", "1", "--json").json["data"] == [
        {"id": "1", "question": "q", "answer": "007"}
    ]
    assert "golden" in project.cli("datasets", "list", "--tag", "golden").out
    assert ep.datasets.list(tag="other").empty

    project.spec(dataset={"name": "support"}, evaluators=["json_valid"])
    runs = ep.run_spec("spec.yaml", ["dataset.version=1,null"])
    assert [(run.summary["rows"], run.summary["dataset"]["version"]) for run in runs] == [
        (1, 1),
        (2, 2),
    ]
    project.cli("datasets", "delete", "support")
    assert "no stored dataset" in project.run(code=2).err


def test_a_bad_change_leaves_the_dataset_as_it_was():
    ep.datasets.create("d", pd.DataFrame({"id": [1]}))
    with pytest.raises(ep.UsageError, match="duplicate"):
        ep.datasets.add("d", [{"id": 1}])
    with pytest.raises(ep.UsageError, match="can't name a dataset"):
        ep.datasets.delete("../d")
    assert ep.datasets.info("d")["version"] == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("add d --from-run latest --sheet one", "--sheet goes with a FILE"),
        ("create d --from-events --conversations", "--from-events can't go with"),
        ("create d --from-events --from-traces", "--from-events can't go with"),
        ("create d a.csv --from-traces", "Traces take no FILE"),
        ("create d a.csv --kind llm", "--kind goes with"),
        ("create d a.csv b.csv", "Give one FILE"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(project, arguments, said):
    assert said in project.cli("datasets", *arguments.split(), code=2).err


def test_writers_at_once_lose_nothing():
    from concurrent.futures import ThreadPoolExecutor

    ep.datasets.create("d", [{"n": -1}])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: ep.datasets.add("d", [{"n": n}]), range(16)))
    assert sorted(ep.datasets.get("d")["n"]) == list(range(-1, 16))


def test_a_runs_outputs_become_a_dataset(project):
    run = ep.evaluate([{"id": "a", "input": "q"}], ["json_valid"], str.upper, n_trials=2)
    assert (
        "first of 2 trials"
        in project.cli("datasets", "create", "answers", "--from-run", run.id).err
    )
    assert ep.datasets.get("answers")[["id", "output"]].to_dict("list") == {
        "id": ["a"],
        "output": ["Q"],
    }


def test_runs_are_listed_filtered_and_deleted(project):
    project.spec(
        dataset=[{"output": "A", "expected": "a"}],
        evaluators=["exact_match"],
        gates={"exact_match": {"min": 1}},
    )
    bad, good = ep.run_spec("spec.yaml", ["evaluators.exact_match.params.normalize=null,squad"])
    other = ep.evaluate([{"output": "1"}], ["json_valid"], name="other")

    def listed(*filters):
        return [run["id"] for run in project.cli("runs", "list", "--json", *filters).json["runs"]]

    assert listed("--since", "1h") == [bad.id, good.id, other.id]
    assert listed("spec", "--status", "failed") == [bad.id]
    assert listed("--where", "evaluators.exact_match.params.normalize=squad") == [good.id]
    history = project.cli("runs", "list", "--metric", "exact_match").out
    assert history.index(" 0.000") < history.index(" 1.000  ")
    project.cli("runs", "delete", "spec", code=2)
    project.cli("runs", "delete", bad.id, "other")
    assert listed() == [good.id]


def test_the_outputs_folder_can_be_elsewhere(project):
    project.spec(dataset=[{"output": "1"}], evaluators=["json_valid"])
    assert project.run("--outputs", "a").run["path"].startswith("a/spec/")
    assert project.run(env={"EVALPIPE_OUTPUTS": "b"}).run["path"].startswith("b/spec/")
    assert project.run("name=../up").run["path"].startswith("outputs/_up/")


def test_what_format_1_stored_still_opens():
    """tests/data/format_1 was written once, and must open in every later release."""
    shutil.copytree(ROOT / "tests/data/format_1", ".", dirs_exist_ok=True)
    old = ep.load("spec", "stored")
    new = ep.run_spec(
        "spec.yaml", ["baseline=baseline.json", "gates.exact_match.max_drop=0"], outputs="stored"
    )
    assert new.passed
    assert [each["difference"] for each in ep.compare(old, new)] == [0, 0]
    assert list(old.to_pandas()["exact_match_score"]) == [1, 0]
    assert list(ep.traces.list(outputs="stored")["input"]) == ["Where is it?"]
