"""What eval-to-go does, done with evalpipe."""

import json

import pandas as pd
import pytest
from support import verdict

import evalpipe as ep

TABLE = """
question,ground_truth,answer
What was the score?,0.75,It was 0.83.
How many accounts are there?,97945,"There are 97,945."
"""


@pytest.fixture(autouse=True)
def data(project, server, monkeypatch):
    project.write("answers.csv", TABLE)
    server.script = lambda r: (
        verdict("incorrect", "0.83 is not 0.75") if "0.83" in r.prompt else verdict("correct")
    )
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")


def test_three_columns_from_one_command_with_no_mapping(project, server):
    finished = project.cli(
        "run", "answers.csv", "evaluators=correctness", "judge=openai/gpt-6-luna"
    )
    assert '"question" as input, "answer" as output, "ground_truth" as expected' in finished.err
    assert any(
        "97945" in request.prompt and "There are 97,945." in request.prompt
        for request in server.requests
    )
    project.cli("export", "answers", "out.csv")
    table = pd.read_csv("out.csv")
    assert list(table.columns[:4]) == ["question", "ground_truth", "answer", "correctness_score"]
    assert (list(table["correctness_score"]), table["correctness_explanation"][0]) == (
        [0, 1],
        "0.83 is not 0.75",
    )


def test_a_frame_with_a_callback():
    lines = []
    ep.evaluate(
        pd.read_csv("answers.csv"),
        ["correctness"],
        judge="openai/gpt-6-luna",
        on_result=lambda line: lines.append(json.dumps(line)),
    )
    assert sorted(json.loads(line)["correctness_label"] for line in lines) == [
        "correct",
        "incorrect",
    ]
