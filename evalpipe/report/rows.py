"""The rows that a report holds, as the data that its script draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.core.table import Row, rows_of
from evalpipe.core.values import as_text, dumps, unpacked
from evalpipe.data import spans
from evalpipe.data.trace_store import row_spans
from evalpipe.report import ranking
from evalpipe.report.ranking import Places
from evalpipe.results.compare import pair_rows
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep

_MOST_ROWS, _MOST_LINES, _FEWEST_ROWS = 1000, 4000, 20
_MOST_TRIALS, _MOST_SPANS = 10, 60
_BYTES = 6 << 20
_LONGEST = 6000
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
    rows = [_row(base, list(own), longest) for own in zip(*sides, strict=True)]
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


def _sides(run: Run, places: Places) -> list[dict[str, Any] | None]:
    """What one run has for each chosen row: its lines, its scores and its flags."""
    rows, trials = places[places >= 0], run.n_trials
    lines = rows_of(run.reader("rows").take(run.lines(rows.tolist())))
    sides: list[dict[str, Any]] = [
        {
            "lines": lines[n * trials : (n + 1) * trials][:_MOST_TRIALS],
            "scores": {},
            "flags": set(),
            "run": run,
        }
        for n in range(len(rows))
    ]
    for metric in ranking.row_metrics(run):
        said = rows_of(run.score_lines(metric.name, rows.tolist(), _OF_SCORE))
        values, good = metric.values[rows].tolist(), ranking.goodness(metric)[rows].tolist()
        is_bounded = bool(metric.bounded())
        for n, (side, flips) in enumerate(zip(sides, metric.flips()[rows], strict=True)):
            own = said[n * trials : (n + 1) * trials]
            given = [
                {k: v for k, v in mark.items() if v is not None} for mark in own[:_MOST_TRIALS]
            ]
            side["scores"][metric.name] = [values[n], good[n] if is_bounded else None, given]
            flags = {
                "failed": (is_bounded and good[n] < 0.5) or any(m["label"] == "fail" for m in own),
                "errored": any(mark["error"] for mark in own),
                "flaky": flips,
            }
            side["flags"] |= {flag for flag, is_set in flags.items() if is_set}
    found = iter(sides)
    return [next(found) if place >= 0 else None for place in places]


def _row(base: Run, sides: list[Any], longest: int) -> dict[str, Any]:
    first, fields = sides[0]["lines"][0], base.summary["fields"]
    roles = {column: role for role, column in fields.items()}
    own = [name for name in base.summary["columns"] if name != base.summary["id_column"]]
    own = sorted(own, key=lambda name: (roles.get(name) != "input", name not in roles))
    shown = {name: first[name] for name in own if roles.get(name) != "output"}
    present = [side for side in sides if side]
    flags = set().union(*(side["flags"] for side in present))
    flags |= (
        {"errored"}
        if any(line.get("target_error") for s in present for line in s["lines"])
        else set()
    )
    for side in present[1:]:
        pairs = (
            (score, side["scores"].get(name, score)) for name, score in sides[0]["scores"].items()
        )
        if any(dumps(old[1]) != dumps(new[1]) for old, new in pairs) or _answer(side) != _answer(
            sides[0]
        ):
            flags.add("changed")
    runs = [
        side
        and {
            "trials": [_trial(side["run"], line) for line in side["lines"]],
            "scores": side["scores"],
        }
        for side in sides
    ]
    row = {"id": first["row_id"], "fields": _readable(shown), "flags": sorted(flags), "runs": runs}
    return dict(_shortened(row, longest))


def _answer(side: dict[str, Any]) -> Any:
    return side["lines"][0].get(side["run"].summary["fields"].get("output"))


def _readable(fields: Row) -> list[list[Any]]:
    """Pairs, since a script's objects reorder their keys. A list of texts stays a list."""
    return [[name, _texts(value)] for name, value in fields.items() if value not in (None, "")]


def _texts(value: Any) -> Any:
    items = unpacked(value)
    return list(map(as_text, items)) if isinstance(items, list) else as_text(value)


def _trial(run: Run, line: Row) -> dict[str, Any]:
    output = line.get(run.summary["fields"].get("output"))
    trial = {
        "output": _readable(output) if isinstance(output, dict) else [["", _texts(output)]],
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
        for depth, step in spans.tree(steps)
    ]


def _contents(step: spans.Span) -> Row:
    documents = [document["text"] for document in spans.documents_of(step)]
    return {"input": spans.input_of(step), "output": documents or spans.output_of(step)}


def _shortened(value: Any, longest: int) -> Any:
    if isinstance(value, str):
        return value if len(value) <= longest else f"{value[:longest]}… [{len(value):,} characters]"
    if isinstance(value, dict):
        return {key: _shortened(item, longest) for key, item in value.items()}
    if isinstance(value, Sequence):
        more = [f"… [{len(value):,} items]"] * (len(value) > 100 and isinstance(value[0], str))
        return [_shortened(item, longest) for item in (value[:100] if more else value)] + more
    return value
