"""Rows, runs and a calibration, as the terminal shows them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.cli.tables import Cell, line, table
from evalpipe.core.score import TARGET_FAILED, USER_FAILED
from evalpipe.core.table import rows_of
from evalpipe.core.values import preview
from evalpipe.report import transcripts, wording
from evalpipe.report.rows import ranking
from evalpipe.results.run import Run
from evalpipe.results.store import label, status_of


def worst_rows(run: Run, metric: str | None, errors: bool, limit: int) -> list[dict[str, Any]]:
    """Each with its usual fields and its scores, from its worst trial."""
    names = [metric] if metric else list(run.metrics)
    order = np.argsort(-ranking.badness(run, names), kind="stable")
    rows = (order[ranking.has_errors(run, names)[order]] if errors else order)[: limit or None]
    places = np.arange(len(rows)) * run.n_trials + ranking.worst_trials(run, rows, names)
    lines, fields = np.array(run.lines(rows.tolist()), int)[places], run.summary["fields"]
    columns = {"row_id": "row_id", **fields, "traceback": "target_traceback"}
    if run.n_trials > 1:
        columns["trial"] = "trial"
    found = []
    for sample in rows_of(run.reader("rows").take(lines)):
        row = {role: sample[name] for role, name in columns.items() if sample.get(name) is not None}
        if transcript := transcripts.lines_of(sample, fields.get("output")):
            row["transcript"] = [each._asdict() for each in transcript]
        found.append(row)
    for name in names:
        wanted = ("row_score", "label", "explanation", "error", "traceback")
        said = rows_of(run.score_lines(name, rows.tolist(), wanted))
        for row, place in zip(found, places, strict=True):
            mark = {key.removeprefix("row_"): v for key, v in said[place].items() if v is not None}
            row.setdefault("scores", {})[name] = mark
    return found


def print_rows(rows: Sequence[dict[str, Any]], title: str, with_tracebacks: bool) -> None:
    line()
    line((title if rows else f"{title}: none", "bold"))
    for row in rows:
        marks = row["scores"]
        scores = (f"{n} {wording.number(m['score'])}" for n, m in marks.items() if "score" in m)
        line()
        trial = f", trial {row['trial']}" if "trial" in row else ""
        line((f"row {row['row_id']}{trial}", "cyan"), "  ", " · ".join(scores))
        cells: list[list[Cell]] = [
            [(f"  {role}", "dim"), preview(row[role], 200)]
            for role in ("input", "expected", "output")
            if role in row and not (role == "output" and "transcript" in row)
        ]
        cells += _transcript(row.get("transcript", []))
        told = {
            m.get("error") or m.get("explanation") or m.get("label"): n for n, m in marks.items()
        }
        for text, name in told.items():
            if text:
                owner = "target" if text.startswith((TARGET_FAILED, USER_FAILED)) else name
                cells.append(
                    [(f"  {owner}", "dim"), preview(text.removeprefix(TARGET_FAILED), 300)]
                )
        table(None, cells)
        tracebacks = (each.get("traceback") for each in (row, *marks.values()))
        if with_tracebacks and (traceback := next(filter(None, tracebacks), None)):
            line((traceback.rstrip(), "dim"), whole=True)


def _transcript(lines: list[dict[str, Any]]) -> list[list[Cell]]:
    """Each turn opens with its number. Calls and their results are dim."""
    cells: list[list[Cell]] = []
    turn = 0
    for each in lines:
        speaker, text = each["speaker"], preview(each["text"], 300)
        number = each["turn"] if each["turn"] != turn else ""
        turn = each["turn"]
        if speaker in ("user", "assistant"):
            cells.append([(f"  {number:<2} {speaker}", "dim"), text])
        else:
            kind = "calls" if speaker == "assistant calls" else speaker.split()[0]
            cells.append([(f"       {kind}", "dim"), (preview(text, 120), "dim")])
    return cells


def print_runs(runs: Sequence[Run], metric: str | None) -> None:
    if not runs:
        line("There are no such runs.")
    rows: list[list[Cell]] = []
    for run in runs:
        status = status_of(run)
        own: list[Cell] = [
            f"{run.summary['rows']:,}",
            (status, "" if status == "passed" else "red"),
        ]
        if metric:
            value, ends = wording.figure(run, metric)
            own = [wording.number(value), wording.interval(ends)]
        rows.append([run.id, run.name, *own, label(run.summary["overrides"]), wording.origin(run)])
    middle = [metric, "95% interval"] if metric else ["rows", "status"]
    table(["id", "name", *middle, "overrides", "origin"], rows, right=[2])


def print_calibration(found: dict[str, Any]) -> None:
    line(
        (found["metric"], "bold"),
        f" against {found['labels']}, on {wording.plural(found['n'], 'row')}",
    )
    line()
    titles = {"judge_mean": "judge's mean, all rows"}
    figures = [
        [
            titles.get(name, name),
            wording.number(found[name]),
            wording.interval(found.get(f"{name}_ci")),
        ]
        for name in ("accuracy", "kappa", "spearman", "pearson", "judge_mean")
        if name in found
    ]
    if corrected := found.get("corrected"):
        figures.append(
            ["corrected mean", wording.number(corrected["mean"]), wording.interval(corrected["ci"])]
        )
    table(None, figures, right=[1])
    if against := found.get("against"):
        line()
        both = f"{wording.number(against['own'])} against {wording.number(against['other'])}"
        change = wording.number(against["difference"], signed=True)
        change += f", {wording.interval(against['ci'], signed=True)}"
        other = against["metric"] + (
            "" if against["run"] == found["run"] else f" of {against['run']}"
        )
        told = f" against {other}: {against['figure']} {both} ({change}) on {against['n']:,} rows"
        line((against["verdict"], "bold"), told)
    if confusion := found.get("confusion"):
        line()
        counts = ([person, *(f"{n:,}" for n in row.values())] for person, row in confusion.items())
        table(["people ↓  judge →", *confusion], counts, right=range(1, len(confusion) + 1))
    if found["disagreeing"] is None:
        return
    line()
    more = "; here are 8, and --json has up to 500" if found["disagreeing"] > 8 else ""
    line(f"{wording.plural(found['disagreeing'], 'row')} where they disagree{more}")
    rows = (
        [
            row["row_id"],
            row["human"],
            row["label"] or wording.number(row["score"]),
            preview(row["explanation"], 100),
        ]
        for row in found["disagreements"][:8]
    )
    table(["row", "people", "judge", "explanation"], rows)
