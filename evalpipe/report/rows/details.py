"""What a page shows of a row, whole, as the data that its script draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.core.table import Batch, Row, rows_of
from evalpipe.core.values import as_text, unpacked
from evalpipe.report import transcripts
from evalpipe.report.rows import ranking
from evalpipe.report.rows.ranking import Places
from evalpipe.report.rows.rowset import RowSet
from evalpipe.results.run import Run
from evalpipe.traces import conventions
from evalpipe.traces.store import row_spans

_ANSWER_KEYS = ("answer", "output", "response", "reply", "text")
_OF_SCORE = ("score", "label", "explanation", "error", "traceback")
_OF_TARGET = ("error", "traceback", "reasoning", "latency", "cost", "finish_reason")
_REPEATED = ("messages", "reply", "tool_calls")
"""The parts of a conversation's output that its transcript shows."""


def details_of(rows: RowSet, indices: Places) -> list[dict[str, Any]]:
    """For each of these rows, what each run has of it, or None."""
    by_run = []
    for run, places in zip(rows.sweep, rows.places, strict=True):
        own = places[indices]
        sides = iter(sides_of(run, own[own >= 0]))
        by_run.append([next(sides) if place >= 0 else None for place in own.tolist()])
    return [
        {"index": index, "runs": sides}
        for index, sides in zip(indices.tolist(), zip(*by_run, strict=True), strict=True)
    ]


def sides_of(run: Run, places: Places) -> list[dict[str, Any]]:
    """These rows of one run: their fields, their trials, and their scores."""
    count = run.n_trials
    rows = places.tolist()
    samples = rows_of(run.reader("rows").take(run.lines(rows)))
    columns = _shown_columns(run)
    output = run.summary["fields"].get("output")
    trials = [_trial(sample, output) for sample in samples]
    worst = ranking.worst_trials(run, places).tolist()
    sides = [
        {
            "row": row,
            "id": samples[number * count]["row_id"],
            "fields": _pairs(samples[number * count], columns),
            "trials": trials[number * count : (number + 1) * count],
            "worst": worst[number],
            "scores": [],
        }
        for number, row in enumerate(rows)
    ]
    for metric in ranking.row_metrics(run):
        values = ranking.row_values(metric)[places]
        is_graded = ranking.is_graded(metric)
        goodness = ranking.goodness(metric, values) if is_graded else np.full(len(values), np.nan)
        for side, value, good in zip(sides, values.tolist(), goodness.tolist(), strict=True):
            side["scores"].append([metric.name, value, good])
        if metric.is_dataset_level:
            scores = np.repeat(values, count)
        else:
            scores = metric.scores[places].ravel()
        said: Batch = run.score_lines(metric.name, rows, _OF_SCORE) | {"score": scores.tolist()}
        if is_graded:
            said["goodness"] = ranking.goodness(metric, scores).tolist()
        said = {key: cells for key, cells in said.items() if cells.count(None) < len(cells)}
        said["metric"] = [metric.name] * len(trials)
        for trial, result in zip(trials, rows_of(said), strict=True):
            trial["results"].append(result)
    return sides


def shown(value: Any) -> Any:
    """As texts, lists and {"pairs": ...}, since a script would round numbers and reorder keys."""
    if isinstance(value, dict):
        return {"pairs": [[name, shown(item)] for name, item in value.items()]}
    return list(map(shown, value)) if isinstance(value, list) else as_text(value)


def _pairs(values: Row, names: Sequence[str]) -> list[list[Any]]:
    return [[name, shown(values[name])] for name in names if values.get(name) not in (None, "")]


def _shown_columns(run: Run) -> list[str]:
    """The input first, then the other usual fields, then the rest."""
    roles = {column: role for role, column in run.summary["fields"].items()}
    own = (name for name in run.summary["columns"] if name != run.summary["id_column"])
    names = (name for name in own if roles.get(name) != "output")
    return sorted(names, key=lambda name: (roles.get(name) != "input", name not in roles))


def _trial(sample: Row, output_column: str | None) -> dict[str, Any]:
    output = sample.get(output_column or "")
    trial: dict[str, Any] = {"results": []}
    if not isinstance(output, str) or output[:1] in "[{" or sample.get("target_messages"):
        if lines := transcripts.lines_of(sample, output_column):
            trial["transcript"] = [[*line] for line in lines]
            trial["failed_turn"] = transcripts.failed_turn(sample)
            parts = output if isinstance(output, dict) and "role" not in output else {}
            output = {k: v for k, v in parts.items() if k not in _REPEATED and v is not None}
        if isinstance(output, dict):
            output = dict(sorted(output.items(), key=lambda part: part[0] not in _ANSWER_KEYS))
    if output_column:
        trial["output"] = shown(output)
    if "trace_id" in sample or "target_error" in sample:
        facts = {name: sample.get(f"target_{name}") for name in _OF_TARGET}
        trial |= {name: fact for name, fact in facts.items() if fact is not None}
    if isinstance(sample.get("trace"), dict) and "spans" in sample["trace"]:
        trial["trace"] = _trace(sample)
        trial["trace_id"] = sample["trace_id"]
    return trial


def _trace(sample: Row) -> list[dict[str, Any]]:
    steps = row_spans(sample, "target", None)
    start = min(step["start"] for step in steps)
    return [
        {
            "depth": depth,
            "name": step["name"],
            "kind": step["kind"],
            "at": (step["start"] - start) / 1e9,
            "seconds": (step["end"] - step["start"]) / 1e9,
            "fields": _contents(step) if depth else [],
        }
        for depth, step in conventions.tree(steps)
    ]


def _contents(step: conventions.Span) -> list[list[Any]]:
    documents = [document["text"] for document in conventions.documents_of(step)]
    contents = {
        "input": unpacked(conventions.input_of(step)),
        "output": documents or conventions.output_of(step),
        "error": step["error"],
    }
    return _pairs(contents, list(contents))
