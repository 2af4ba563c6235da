"""What `--markdown` and `--junit` write when a command has no result."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

FILES = ("--markdown", "ci/summary.md", "--junit", "ci/junit.xml")


@pytest.fixture(autouse=True)
def spec(project):
    project.spec(
        dataset=[{"output": "a", "expected": "a"}],
        evaluators=["exact_match"],
        gates={"exact_match": {"min": 1}},
    )


def test_an_error_replaces_the_summary_of_an_earlier_run(project):
    project.run(*FILES)
    assert "✅ passed" in Path("ci/summary.md").read_text()
    project.run("dataset=missing.csv", *FILES, code=2)
    summary = Path("ci/summary.md").read_text()
    assert summary.startswith("### spec: ❌ no result\n")
    assert "missing.csv" in summary
    (suite,) = ElementTree.parse("ci/junit.xml").getroot()
    assert suite.get("errors") == "1"
    assert "missing.csv" in suite.find("testcase/error").get("message")


def test_the_error_stays_text_and_has_no_secret(project):
    key = "sk-0123456789abcdefghij"
    project.write(
        "app.py",
        r"""
        import os

        raise RuntimeError(f"{os.environ['APP_API_KEY']}\n```\n# <b>@team</b>\r# title")
        """,
    )
    project.run("target=app:answer", *FILES, code=2, env={"APP_API_KEY": key})
    summary = Path("ci/summary.md").read_text()
    assert "[secret]" in summary
    assert "<b>@team</b>" in summary
    assert all(line.startswith("    ") for line in summary.splitlines()[2:])
    assert key not in summary + Path("ci/junit.xml").read_text()


def test_a_comparison_that_cannot_be_made_says_so(project):
    project.cli("compare", "before", "after", *FILES, code=2)
    assert 'There is no run "before"' in Path("ci/summary.md").read_text()


def test_a_spec_that_is_given_as_the_file_by_mistake_is_kept(project):
    before = Path("spec.yaml").read_text()
    project.cli("run", "--markdown", "spec.yaml", "n_trials=2", code=2)
    assert Path("spec.yaml").read_text() == before


def test_a_file_that_cannot_be_written_does_not_hide_the_error(project):
    project.write("ci", "a file, where a folder is needed")
    said = project.run("dataset=missing.csv", *FILES, code=2).err
    assert "missing.csv" in said
    assert "summary.md was not written" in said
