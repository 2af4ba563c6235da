"""The rows that a report holds, as the data that its script draws."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evalpipe.core.table import Row, rows_of
from evalpipe.core.values import as_text, dumps, unpacked
from evalpipe.report import ranking, transcripts
from evalpipe.report.ranking import Places
from evalpipe.results.compare import pair_rows
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep
from evalpipe.traces import conventions
from evalpipe.traces.store import row_spans

_MOST_ROWS = 1000
_MOST_LINES = 4000
_FEWEST_ROWS = 20
_MOST_TRIALS, _MOST_SPANS = 10, 60
_BYTES = 6 << 20
_LONGEST = 6000
_ANSWER_KEYS = ("answer", "output", "response", "text")
_OF_SCORE = ("score", "label", "explanation", "error")


def report_rows(sweep: Sweep) -> dict[str, Any]:
    """All rows of a small run. Of a large one, the worst and a sample of the others."""
    base, count = sweep[0], sweep[0].summary["rows"]
    places = [np.arange(count), *(_places(base, run) for run in sweep.runs[1:])]
    urgency = ranking.regression(sweep.runs, places) if len(sweep) > 1 else ranking.badness(base)
    order, room = np.argsort(-urgency, kind="stable"), _room(sweep)
    worst = count if count <= room else room * 3 // 4
    drawn = np.random.default_rng(0).choice(count - worst, min(room, count) - worst, replace=False)
    chosen = np.concatenate([order[:worst], order[worst:][np.sort(drawn)]])
    sides = [_sides(run, own[chosen]) for run, own in zip(sweep, places, strict=True)]
    longest = max(300, min(_LONGEST, _BYTES // (4 * len(chosen) * len(sweep))))
    columns = _shown_columns(base)
    rows = [_shortened(_row(columns, own), longest) for own in zip(*sides, strict=True)]
    return {"rows": rows, "total": count, "worst": worst}


def _room(sweep: Sweep) -> int:
    lines = sum(min(run.n_trials, _MOST_TRIALS) for run in sweep)
    row_bytes = sum(min(run.reader("rows").row_bytes * run.n_trials, 3 * _LONGEST) for run in sweep)
    whole = sweep[0].summary["rows"]
    # A run a little over the limit is worth having whole; a huge one, being quick to write.
    most = whole if whole <= _MOST_ROWS * 2 else _MOST_ROWS // 2
    return int(max(_FEWEST_ROWS, min(most, _MOST_LINES // lines, _BYTES // row_bytes)))


def _places(base: Run, run: Run) -> Places:
    pairs, places = pair_rows(base, run), np.full(base.summary["rows"], -1)
    places[pairs.base] = pairs.candidate
    return places


@dataclass
class _Side:
    """What one run has for a row."""

    trials: list[dict[str, Any]]
    first_line: Row
    scores: dict[str, list[Any]] = field(default_factory=dict)
    """For each metric: the row's score, how good that is from 0 to 1, and each trial's marks."""
    flags: set[str] = field(default_factory=set)

    @property
    def gist(self) -> bytes:
        """Its answer and its bounded scores: what makes a row count as changed."""
        goodness = {name: good for name, (_, good, _) in self.scores.items()}
        return dumps([self.trials[0]["output"][:1], goodness])


def _sides(run: Run, places: Places) -> list[_Side | None]:
    rows, count = places[places >= 0].tolist(), run.n_trials
    lines = _grouped(rows_of(run.reader("rows").take(run.lines(rows))), count)
    sides = [_Side([_trial(run, line) for line in own[:_MOST_TRIALS]], own[0]) for own in lines]
    metrics, gated = ranking.row_metrics(run), {gate["metric"] for gate in run.summary["gates"]}
    bounded = {metric.name for metric in metrics if metric.bounded()}
    for metric in metrics:
        said = _grouped(rows_of(run.score_lines(metric.name, rows, _OF_SCORE)), count)
        goodness = (
            ranking.goodness(metric)[rows] if metric.name in bounded else [np.nan] * len(rows)
        )
        can_fail = metric.name in (gated & bounded or bounded)
        facts = (
            sides,
            said,
            metric.values[rows].tolist(),
            map(float, goodness),
            metric.flips()[rows],
        )
        for side, marks, value, good, flips in zip(*facts, strict=True):
            given = [{key: v for key, v in mark.items() if v is not None} for mark in marks]
            side.scores[metric.name] = [value, good, given[:_MOST_TRIALS]]
            flags = {
                "failed": (can_fail and good < 0.5) or any(m["label"] == "fail" for m in marks),
                "errored": any(mark["error"] for mark in marks),
                "flaky": flips,
            }
            side.flags.update(flag for flag, is_set in flags.items() if is_set)
    found = iter(sides)
    return [next(found) if place >= 0 else None for place in places]


def _grouped(lines: list[Row], trials: int) -> list[list[Row]]:
    return [lines[start : start + trials] for start in range(0, len(lines), trials)]


def _row(columns: list[str], sides: Sequence[_Side | None]) -> dict[str, Any]:
    present = [side for side in sides if side]
    line, flags = present[0].first_line, {flag for side in present for flag in side.flags}
    if len(present) > 1 and len({side.gist for side in present}) > 1:
        flags.add("changed")
    return {
        "id": line["row_id"],
        "fields": _readable({name: line[name] for name in columns}),
        "flags": sorted(flags),
        "runs": [side and {"trials": side.trials, "scores": side.scores} for side in sides],
    }


def _shown_columns(run: Run) -> list[str]:
    """The input first, then the other usual fields, then the rest."""
    roles = {column: role for role, column in run.summary["fields"].items()}
    own = (name for name in run.summary["columns"] if name != run.summary["id_column"])
    shown = (name for name in own if roles.get(name) != "output")
    return sorted(shown, key=lambda name: (roles.get(name) != "input", name not in roles))


def _readable(fields: Row) -> list[list[Any]]:
    """Pairs, since a script's objects reorder their keys. A list stays a list, of texts."""
    return [[name, _texts(value)] for name, value in fields.items() if value not in (None, "")]


def _texts(value: Any) -> Any:
    items = unpacked(value)
    return list(map(_line, items)) if isinstance(items, list) else as_text(value)


def _line(item: Any) -> str:
    if not isinstance(item, dict):
        return as_text(item)
    return "  ·  ".join(f"{name}: {as_text(value)}" for name, value in item.items())


def _trial(run: Run, line: Row) -> dict[str, Any]:
    output = line.get(run.summary["fields"].get("output", ""))
    parts = _readable(output) if isinstance(output, dict) else [["", _texts(output)]]
    transcript = transcripts.lines_of(line, run.summary["fields"].get("output"))
    if transcript:
        said = [each.text for each in transcript if each.speaker == "assistant"]
        parts = [["reply", said[-1] if said else ""]]
    trial: dict[str, Any] = {
        "transcript": [[*each] for each in transcript or []] or None,
        "failed_turn": transcripts.failed_turn(line),
        "output": sorted(parts, key=lambda part: part[0] not in _ANSWER_KEYS),
        "error": line.get("target_traceback") or line.get("target_error"),
        "reasoning": line.get("target_reasoning"),
        "latency": line.get("target_latency"),
        "trace_id": line.get("trace_id"),
        "trace": _trace(line) if line.get("trace") else None,
    }
    return {key: value for key, value in trial.items() if value is not None}


def _trace(line: Row) -> list[dict[str, Any]]:
    steps = row_spans(line, "target", None)[:_MOST_SPANS]
    start = min(step["start"] for step in steps)
    return [
        {
            "depth": depth,
            "name": step["name"],
            "kind": step["kind"],
            "at": (step["start"] - start) / 1e9,
            "seconds": (step["end"] - step["start"]) / 1e9,
            "error": step["error"],
            "fields": _readable(_contents(step)) if depth else [],
        }
        for depth, step in conventions.tree(steps)
    ]


def _contents(step: conventions.Span) -> Row:
    documents = [document["text"] for document in conventions.documents_of(step)]
    return {"input": conventions.input_of(step), "output": documents or conventions.output_of(step)}


def _shortened(row: dict[str, Any], longest: int) -> Any:
    return _cut(row, longest) if len(dumps(row)) > longest else row


def _cut(value: Any, longest: int) -> Any:
    if isinstance(value, str):
        return value if len(value) <= longest else f"{value[:longest]}… [{len(value):,} characters]"
    if isinstance(value, dict):
        return {key: _cut(item, longest) for key, item in value.items()}
    if isinstance(value, list):
        more = (
            [f"… [{len(value):,} items]"] if len(value) > 100 and isinstance(value[0], str) else []
        )
        return [_cut(item, longest) for item in (value[:100] if more else value)] + more
    return value
