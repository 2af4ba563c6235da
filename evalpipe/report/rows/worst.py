"""A run's worst rows, as `evalpipe show` lists them."""

from typing import Any

import numpy as np

from evalpipe.core.table import rows_of
from evalpipe.report import transcripts
from evalpipe.report.rows import ranking
from evalpipe.results.run import Run

_OF_SCORE = {
    "score": "row_score",
    "label": "label",
    "explanation": "explanation",
    "error": "error",
    "traceback": "traceback",
}
"""What is given of a score, each with its column in scores.parquet."""


def worst_rows(run: Run, metric: str | None, errors: bool, limit: int) -> list[dict[str, Any]]:
    """Each with its usual fields and its scores, from its worst trial."""
    names = [metric] if metric else list(run.metrics)
    order = np.argsort(-ranking.badness(run, names), kind="stable")
    if errors:
        order = order[ranking.has_errors(run, names)[order]]
    rows = order[: limit or None]
    samples = rows * run.n_trials + ranking.worst_trials(run, rows, names)

    fields = run.summary["fields"]
    columns = {"row_id": "row_id", **fields, "traceback": "target_traceback"}
    if run.n_trials > 1:
        columns["trial"] = "trial"
    found: list[dict[str, Any]] = []
    for sample in rows_of(run.reader("rows").take(samples)):
        row = _present(sample, columns)
        if transcript := transcripts.lines_of(sample, fields.get("output")):
            row["transcript"] = [each._asdict() for each in transcript]
        found.append(row | {"scores": {}})
    for name in names:
        lines = run.span_of(name).start + samples
        scores = rows_of(run.reader("scores").take(lines, list(_OF_SCORE.values())))
        for row, score in zip(found, scores, strict=True):
            row["scores"][name] = _present(score, _OF_SCORE)
    return found


def _present(line: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    """Under each key, the cell of its column, if that has a value."""
    return {key: line[name] for key, name in columns.items() if line.get(name) is not None}
