from pathlib import Path
from xml.etree import ElementTree

import pytest

import evalpipe as ep

APP = """
def answer(question, wrong=0):
    number = int(question.split()[-1])
    if number >= 60 + wrong:
        raise ValueError
    return "no" if number < wrong else "a private answer"

def right(output, expected) -> bool:
    return output == expected
"""


@pytest.fixture(autouse=True)
def baseline(project):
    project.write("app.py", APP)
    project.write(
        "rows.jsonl",
        [{"input": f"a private question {n}", "expected": "a private answer"} for n in range(60)],
    )
    keys = {"baseline": "base.json", "gates": {"right": {"max_drop": 0.02}}}
    project.spec(
        dataset="rows.jsonl", target="app:answer", evaluators=["app:right", "corpus_chrf"], **keys
    )
    with pytest.raises(ep.UsageError, match="run with baseline=null"):
        ep.run_spec("spec.yaml")
    ep.run_spec("spec.yaml", ["baseline=null"]).as_baseline().write(Path("base.json"))


def gate(*overrides):
    return ep.run_spec("spec.yaml", overrides).summary["gates"][-1]


def test_the_file_has_a_line_a_row_and_no_text(project):
    before = Path("base.json").read_text()
    assert "private" not in before
    ep.run_spec("spec.yaml", ["target.params.wrong=2"])
    project.cli("baseline", "spec", "base.json")
    changed = set(Path("base.json").read_text().splitlines()) - set(before.splitlines())
    assert len([line for line in changed if "identity" not in line]) == 2


@pytest.mark.parametrize(
    ("wrong", "significant", "passed", "beyond_noise"),
    [
        (0, False, True, False),
        (1, False, True, False),
        (3, False, False, False),
        (3, True, True, False),
        (12, True, False, True),
    ],
)
def test_a_drop_past_the_margin_fails(wrong, significant, passed, beyond_noise):
    found = gate(f"target.params.wrong={wrong}", f"gates.right.significant={significant}")
    assert (found["passed"], found["beyond_noise"]) == (passed, beyond_noise)
    assert found["drop"] == pytest.approx(wrong / 60)


def test_tolerated_errors_count_as_a_drop():
    assert gate("target.params.wrong=-3", "execution.max_error_rate=0.1")["drop"] == pytest.approx(
        0.05
    )


def test_a_dataset_metric_has_a_drop_too():
    assert gate("gates.corpus_chrf.max_drop=0.01")["passed"]
    assert not gate("gates.corpus_chrf.max_drop=0.01", "target.params.wrong=9")["passed"]


def test_an_evaluator_that_differs_is_an_error_and_a_comment_is_not(project):
    project.edit("app.py", "    return output ==", "    # Strictly.\n    return output  ==")
    project.edit("app.py", "raise ValueError", "raise KeyError")
    assert gate()["passed"]
    project.edit("app.py", "output  == expected", "True")
    assert "differs from the baseline's" in project.run(code=2).err


def test_few_paired_rows_are_an_error(project):
    project.write(
        "rows.jsonl",
        [
            {"input": f"{'a private' if n < 10 else 'another'} question {n}", "expected": ""}
            for n in range(60)
        ],
    )
    with pytest.raises(ep.UsageError, match="Only 10 of 60 rows pair"):
        gate()


def test_an_unfinished_or_ambiguous_run_is_refused(project):
    ep.run_spec("spec.yaml", ["target.params.wrong=-1"])
    assert "unfinished" in project.cli("baseline", "spec", "new.json", code=2).err
    ep.run_spec("spec.yaml", ["target.params.wrong=0,1"])
    assert "wrong=1" in project.cli("baseline", "spec", "new.json", code=2).err
    assert not Path("new.json").exists()


def test_junit_and_markdown(project):
    name = "a <b>|@team"
    project.run(
        "target.params.wrong=0,12",
        f"name={name}",
        "--junit",
        "ci/junit.xml",
        "--markdown",
        "ci/note.md",
        code=1,
    )
    good, bad = ElementTree.parse("ci/junit.xml").getroot()
    assert (good.get("failures"), bad.get("failures"), bad.get("name")) == (
        "0",
        "1",
        f"{name} wrong=12",
    )
    assert "beyond noise" in bad.find("testcase/failure").get("message")
    note = Path("ci/note.md").read_text()
    assert "| right | wrong=12 | -0.200 |" in note
    assert "worse" in note
    assert not any(text in note for text in ("<b>", "@team"))
