import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import ROOT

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


def test_a_baseline_of_the_first_release_still_gates(project, server):
    shutil.copytree(ROOT / "tests/data/format_1/own_evaluator", ".", dirs_exist_ok=True)
    server.script = lambda request: "yes"
    said = project.run(env={"URL": server.url}).err
    assert (said.count("can't be checked"), '"same"' in said) == (1, True)
    project.run("target.params.wrong=true", env={"URL": server.url}, code=1)
    project.edit("spec.yaml", "Polite", "Kind")
    assert "differs from the baseline's" in project.run(env={"URL": server.url}, code=2).err


SHARED_FILE = """
import re, jinja2
from helper import tidy

class Settings:
    top_k = 3
    cutoff = 0.5

settings = Settings()
PATTERN = re.compile("a+")
RUBRIC = jinja2.Template("Be strict.")
PROMPT = "Answer."

class Bot:
    def answer(self, question):
        return PROMPT * settings.top_k

    def grade(self, output):
        from late import weight
        answer = tidy(output) + RUBRIC.render()
        return self.scale(len(PATTERN.findall(answer))) * weight() > settings.cutoff

    def scale(self, count):
        return count * 2

bot = Bot()
answer = bot.answer
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "differs"),
    [
        ("app.py", '"Answer."', '"Reply."', False),
        ("app.py", "top_k = 3", "top_k = 5", False),
        ("app.py", "return PROMPT *", "return question + PROMPT *", False),
        ("helper.py", "def unused(): ...", "def unused(): return 1", False),
        ("app.py", "cutoff = 0.5", "cutoff = 0.6", True),
        ("app.py", '"a+"', '"b+"', True),
        ("app.py", "Be strict", "Be kind", True),
        ("app.py", "count * 2", "count * 3", True),
        ("helper.py", "strip", "lower", True),
        ("late.py", "return 1", "return 2", True),
    ],
)
def test_an_identity_covers_what_the_evaluator_names_and_no_more(project, file, old, new, differs):
    project.write("app.py", SHARED_FILE)
    project.write("helper.py", "def tidy(text):\n    return text.strip()\ndef unused(): ...")
    project.write("late.py", "def weight():\n    return 1")
    project.spec(dataset=[{"input": "q"}], target="app:answer", evaluators={"g": "app:bot.grade"})
    before = ep.run_spec("spec.yaml")
    project.edit(file, old, new)
    (comparison,) = ep.compare(before, ep.run_spec("spec.yaml"))
    assert comparison["evaluator_differs"] == differs
