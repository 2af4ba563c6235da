import csv
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import openpyxl
import pytest
from support import COMMAND, questions

import evalpipe as ep
from benchmarks.provider import Behaviour

CELLS = [
    '=HYPERLINK("http://x")',
    "@SUM(1)",
    "+cmd|x",
    "- a point",
    "\t=1",
    "-3",
    "-1.5e3",
    "plain",
]
TABLE = ["| a | b |\n| - | - |\n| 1 | 2 |"]


@pytest.fixture
def run():
    return ep.evaluate(
        [{"output": cell, "context": TABLE, "n": -3} for cell in CELLS], ["json_valid"], name="r"
    )


def test_no_cell_of_a_csv_export_is_a_formula(project, run):
    project.cli("export", "r", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:4] == ["output", "context", "n", "json_valid_score"]
    assert [row[0] for row in rows] == [f"'{cell}" for cell in CELLS[:5]] + CELLS[5:]
    assert rows[0][2] == "-3"


def test_no_cell_of_a_sheet_is_a_formula(project, run):
    project.cli("export", "r", "out.xlsx")
    _, *rows = openpyxl.load_workbook("out.xlsx").active.iter_rows()
    assert [(row[0].value, row[0].data_type, row[2].value) for row in rows] == [
        (cell, "s", -3) for cell in CELLS
    ]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_an_export_reads_back_with_a_table_still_one_context(run, suffix):
    from evalpipe.report.export import export

    def same(context: list[str]):
        return context == TABLE

    export(run, Path(f"out.{suffix}"))
    again = ep.evaluate(
        f"out.{suffix}", [same, ep.builtin("recorded").bind(score="json_valid_score")]
    ).metrics
    assert (again["same"]["mean"], again["recorded"]["mean"]) == (
        1,
        run.metrics["json_valid"]["mean"],
    )


def test_show_and_errors_by_cause(project):
    def answer(question):
        number = int(question.split()[1])
        if number % 10 < 2:
            raise (KeyError(f"key {number}"), OSError(f"disk {number} \x1b[31m[bold]"))[number % 10]
        return f"answer {number * (number != 7)}"

    ep.evaluate(questions(200), ["exact_match", "token_f1"], answer, name="r")
    out = project.cli("show", "r", "--limit", "0", "--errors").out
    summary = out.partition("Rows with errors")[0].splitlines()
    assert len(summary) <= 24
    assert max(map(len, summary)) <= 80
    assert sum(line.startswith("20 errors in target") for line in summary) == 2
    assert ("\x1b" in out, "[bold]" in out, out.count("Traceback")) == (False, True, 40)
    worst = project.cli("show", "r", "--metric", "exact_match", "--limit", "41", "--json").json[
        "worst_rows"
    ]
    assert (worst[-1]["row_id"], worst[-1]["output"], worst[-1]["scores"]) == (
        "8",
        "answer 0",
        {"exact_match": {"score": 0}},
    )


def test_view_opens_the_report(project, run):
    browser = project.write("browser", "#!/bin/sh\necho $1 > opened\n")
    browser.chmod(0o755)
    project.cli("view", "r", env={"BROWSER": str(browser.resolve())})
    assert Path("opened").read_text().strip() == (run.path / "report.html").resolve().as_uri()


def run_in_terminal(arguments, stream, env):
    """What the command writes to `stream`, which is a terminal, and to the other, a pipe."""
    ours, theirs = pty.openpty()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: theirs}
    process = subprocess.Popen([*COMMAND, *arguments], env=os.environ | env, **streams)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how a terminal says that the other side has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    return shown.decode(), b"".join(filter(None, process.communicate())).decode()


def test_a_terminal_gets_live_progress(project, server):
    server.behaviour = Behaviour(latency=0.1)
    model = server.model(concurrency=2, price={"input": 10, "output": 0})
    project.spec(
        dataset=questions(20), model=model, target={"prompt": "{input}"}, evaluators=["exact_match"]
    )
    shown, piped = run_in_terminal(["run", "spec.yaml"], "stderr", {"TERM": "xterm"})
    assert all(text in shown for text in ("target", "/20", "/s", "$0.0", "left"))
    assert "\x1b" not in piped


def test_help_is_light_and_has_examples(project):
    check = "import sys, atexit; atexit.register(lambda: print({'pandas', 'litellm', 'numpy'} & set(sys.modules))); from evalpipe.cli import main; main()"
    out = subprocess.run(
        [sys.executable, "-c", check, "run", "--help"], capture_output=True, text=True
    ).stdout
    assert "evalpipe run configs/rag.yaml" in out
    assert out.endswith("set()\n")
    assert project.cli("--version").out == f"evalpipe {ep.__version__}\n"
    completing = {
        "_EVALPIPE_COMPLETE": "complete_bash",
        "COMP_WORDS": "evalpipe ca",
        "COMP_CWORD": "1",
    }
    assert project.cli(env=completing).out.split() == ["calibrate", "cache"]


def test_the_list_of_evaluators(project):
    assert "retrieved_ids" in project.cli("evaluators").out
    assert "<reference>" in project.cli("evaluators", "correctness").out
    found = project.cli("evaluators", "levenshtein", "--json").json
    assert (found["direction"], [each["name"] for each in found["inputs"]]) == (
        "minimize",
        ["output", "expected"],
    )


def test_a_dataset_is_never_written_over(project):
    text = project.write("answers.csv", "output,expected\na,a\n").read_text()
    assert (
        len(project.cli("run", "answers.csv", "evaluators=exact_match,chrf", "--json").metrics) == 2
    )
    for command in ("export", "baseline"):
        project.cli(command, "answers", "answers.csv", code=2)
    assert Path("answers.csv").read_text() == text


MODELS = [
    "together_ai/meta-llama/Llama-3.3-70B-Turbo",
    "bedrock/us.anthropic.claude-haiku-5-5-v1",
    "fireworks_ai/qwen3-235b-a22b-instruct",
]


@pytest.fixture
def sweep_of_models(project):
    project.write(
        "app.py",
        """
        def answer(question, model):
            return question.replace("question", "answer") if "qwen" in model else "no"
        """,
    )
    project.spec(dataset=questions(20), target="app:answer", evaluators=["exact_match"])
    return ["run", "spec.yaml", f"target.params.model={','.join(MODELS)}"]


def test_piped_tables_break_no_word(project, sweep_of_models):
    out = project.cli(*sweep_of_models).out
    header = next(line for line in out.splitlines() if line.startswith("metric"))
    assert header.split() == ["metric", *(f"model={name}" for name in MODELS)]
    assert {word.strip(",;") for word in out.split() if word.startswith("model=")} == {
        f"model={name}" for name in MODELS
    }
    listed = project.cli("runs", "list").out.split()
    assert all(f"target.params.model={name}" in listed for name in MODELS)


def test_a_piped_line_breaks_no_word(project):
    address = "https://example.com/" + "x" * 100
    ep.evaluate([{"output": "{}"}], ["json_valid"], name="r", note=address)
    assert address in project.cli("show", "r").out


def test_tables_fit_a_terminal(sweep_of_models):
    shown, _ = run_in_terminal(sweep_of_models, "stdout", {"COLUMNS": "60", "TERM": "xterm"})
    *lines, path = re.sub(r"\x1b\[[\d;]*m", "", shown).splitlines()
    assert path.startswith("report")
    assert 50 < max(map(len, lines)) <= 60


def test_show_takes_a_run_that_has_no_metric(project):
    ep.run(lambda question: question.upper(), ["hello"], name="r")
    assert "HELLO" in project.cli("show", "r").out


def test_show_gives_each_metrics_label_even_if_they_are_the_same(project):
    def polite(output):
        return False, "fail"

    def brief(output):
        return False, "fail"

    ep.evaluate([{"output": "no"}], [polite, brief], name="r")
    listed = project.cli("show", "r").out.partition("Worst rows")[2]
    lines = [line.split() for line in listed.splitlines()]
    assert ["polite", "fail"] in lines
    assert ["brief", "fail"] in lines


def test_the_next_step_after_init_can_be_pasted(project):
    assert "Next: cd 'my evals' && evalpipe run" in project.cli("init", "my evals").out
