"""A run's rows, as the terminal shows them."""

from collections.abc import Sequence
from typing import Any

from evalpipe.cli.tables import Cell, line, table
from evalpipe.core.score import TARGET_FAILED, USER_FAILED
from evalpipe.core.values import preview
from evalpipe.report import wording


def print_rows(rows: Sequence[dict[str, Any]], title: str, with_tracebacks: bool) -> None:
    line()
    line((title if rows else f"{title}: none", "bold"))
    for row in rows:
        scores = row["scores"]
        numbers = [
            f"{name} {wording.number(own['score'])}"
            for name, own in scores.items()
            if "score" in own
        ]
        line()
        trial = f", trial {row['trial']}" if "trial" in row else ""
        line((f"row {row['row_id']}{trial}", "cyan"), "  ", " · ".join(numbers))
        table(None, [*_fields(row), *_transcript(row.get("transcript", [])), *_remarks(scores)])
        tracebacks = (each.get("traceback") for each in (row, *scores.values()))
        if with_tracebacks and (traceback := next(filter(None, tracebacks), None)):
            line((traceback.rstrip(), "dim"), whole=True)


def _fields(row: dict[str, Any]) -> list[list[Cell]]:
    roles = ["input", "expected"]
    if "transcript" not in row:
        roles.append("output")
    return [[(f"  {role}", "dim"), preview(row[role], 200)] for role in roles if role in row]


def _remarks(scores: dict[str, dict[str, Any]]) -> list[list[Cell]]:
    """Each metric's error, explanation or label. The target's error, which all have, comes once."""
    remarks: list[list[Cell]] = []
    for name, score in scores.items():
        if text := score.get("error") or score.get("explanation") or score.get("label"):
            owner = "target" if text.startswith((TARGET_FAILED, USER_FAILED)) else name
            shown = preview(text.removeprefix(TARGET_FAILED), 300)
            remark: list[Cell] = [(f"  {owner}", "dim"), shown]
            if remark not in remarks:
                remarks.append(remark)
    return remarks


def _transcript(lines: list[dict[str, Any]]) -> list[list[Cell]]:
    """Each turn opens with its number. Calls and their results are dim."""
    cells: list[list[Cell]] = []
    turn = 0
    for each in lines:
        speaker = each["speaker"]
        text = preview(each["text"], 300)
        number = each["turn"] if each["turn"] != turn else ""
        turn = each["turn"]
        if speaker in ("user", "assistant"):
            cells.append([(f"  {number:<2} {speaker}", "dim"), text])
        else:
            kind = "calls" if speaker == "assistant calls" else speaker.split()[0]
            cells.append([(f"       {kind}", "dim"), (preview(text, 120), "dim")])
    return cells
