"""The evaluators that see every row at once: the scopes `frame` and `dataset`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128

from evalpipe.core.columns import TARGET_COLUMNS
from evalpipe.core.errors import Stop
from evalpipe.core.fields import fields_of
from evalpipe.core.mapping import Arguments
from evalpipe.core.score import Marks, error_in, failure
from evalpipe.core.table import BATCH_ROWS, Batch, Table, pick
from evalpipe.core.values import dumps
from evalpipe.data.frames import to_frame
from evalpipe.engine.job import Results, Task, decode_outcome
from evalpipe.engine.planner import Plan
from evalpipe.engine.scheduler import blame
from evalpipe.engine.station import Station, columns_of
from evalpipe.results.record import Scored
from evalpipe.results.summary import slices_of

Perform = Callable[[Task], Results]


def score_whole(
    station: Station, plan: Plan, rows: Table, scored: Scored, perform: Perform
) -> None:
    """Fill `scored`. Lines with no output, or whose inputs can't be read, take no part."""
    evaluator, binding = station.stage.work, station.stage.binding
    shown = [name for name in plan.columns if name == "output" or name not in TARGET_COLUMNS]
    read = plan.columns if binding.columns is None else binding.columns
    names = {"trial", "target_error", *read, *(shown if evaluator.takes_frame else ())}
    batches = rows.batches(names) if evaluator.in_batches else [{n: rows.column(n) for n in names}]
    counts = []
    for batch in batches:
        arguments = binding.arguments(batch)
        marks: list[Marks] = [1.0] * arguments.size
        for line, problem in arguments.problems.items():
            marks[line] = [problem]
        for line, error in enumerate(batch["target_error"] if plan.has_target else ()):
            marks[line] = [{"error": blame(error)}] if error else marks[line]
        lines = [line for line, each in enumerate(marks) if each == 1.0]
        if lines and evaluator.combine:
            counts.append((len(scored.lines), *_count(station, arguments, lines, marks)))
        elif lines:
            columns = {name: batch[name] for name in shown}
            columns |= {name: batch[column] for name, column in plan.fields.items()}
            columns |= columns_of(arguments, range(arguments.size))
            _call(station, pick(columns, lines), lines, marks, plan.group_by, scored, perform)
        for start in range(0, len(marks), BATCH_ROWS):
            scored.lines.add({"marks": marks[start : start + BATCH_ROWS]})
    for start, lines, counted in (each for each in counts if each[2] is not None):
        if scored.statistics is None:
            scored.statistics = np.zeros((len(rows), counted.shape[1]), counted.dtype)
        scored.statistics[start + lines] = counted
    station.tally.done = station.tally.total


def _count(
    station: Station, arguments: Arguments, lines: list[int], marks: list[Marks]
) -> tuple[Any, Any]:
    """The lines and a built-in's statistics for each. One whose statistics are all 0 is skipped."""
    station.tally.computed += len(lines)
    try:
        counted = station.job.fn(**columns_of(arguments, lines), **station.job.params)
    except Exception as error:
        for line in lines:
            marks[line] = [failure(error)]
        return None, None
    for place in np.flatnonzero(~counted.any(axis=1)):
        marks[lines[place]] = [{"explanation": '"expected" is empty'}]
    return np.array(lines), counted


def _call(
    station: Station,
    columns: Batch,
    lines: list[int],
    marks: list[Marks],
    group_by: list[str],
    scored: Scored,
    perform: Perform,
) -> None:
    """Give a user's function the frame of these lines, and for one value each slice of it too."""
    found = _ask(station, columns, perform)
    if station.stage.work.scope == "frame":
        for line, each in zip(lines, found, strict=True):
            marks[line] = each
    elif error := error_in(found[0]):
        for line in lines:
            marks[line] = [{"error": error}]
    else:
        scored.whole = found[0]
        scored.slices = {column: _sliced(station, columns, column, perform) for column in group_by}


def _sliced(station: Station, columns: Batch, column: str, perform: Perform) -> dict[str, Marks]:
    slices = slices_of(columns[column])
    return {
        value: _ask(station, pick(columns, lines), perform)[0] for value, lines in slices.items()
    }


def _ask(station: Station, columns: Batch, perform: Perform) -> Sequence[Marks]:
    """A user's function's marks for this frame, which are reused only for the very same frame."""
    job, shelf = station.job, station.shelf
    count = len(columns["trial"]) if job.gives == "column" else 1
    whole = xxh3_128(dumps(list(columns)))
    for cells in columns.values():
        whole.update(dumps(cells))
    keys = [xxh3_128(whole.digest() + b"%d" % line).digest() for line in range(count)]
    found: list[Any] = shelf.get(keys) if shelf is not None else [None]
    if not (reused := all(found)):
        task = Task({fields_of(job.fn)[0].name: to_frame(columns)}, 0, count, b"every row")
        call = job.call(task)
        stopped = None if job.goes_on_after_stop else job.session.stopped
        results = job.results(Stop(stopped), task, call) if stopped else perform(task)
        found = [data for data, _ in results]
        if shelf is not None and all(is_sound for _, is_sound in results):
            for key, data in zip(keys, found, strict=True):
                station.keep(key, data)
    outcomes = list(map(decode_outcome, found))
    for outcome in outcomes:
        station.count(outcome, reused)
    return [outcome.value for outcome in outcomes]
