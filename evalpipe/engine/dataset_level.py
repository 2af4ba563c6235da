"""The evaluators that see every row at once: the scopes `frame` and `dataset`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128

from evalpipe.core.columns import TARGET_COLUMNS
from evalpipe.core.errors import Stop
from evalpipe.core.fields import fields_of
from evalpipe.core.mapping import Arguments
from evalpipe.core.score import RawScores, error_in, failure
from evalpipe.core.table import BATCH_ROWS, Batch, Table, pick
from evalpipe.core.values import dumps
from evalpipe.data.frames import to_frame
from evalpipe.engine.invoke import Results, Task, decode_outcome
from evalpipe.engine.planning.planner import Plan
from evalpipe.engine.scheduler import blame
from evalpipe.engine.stage_run import StageRun, columns_of
from evalpipe.results.record import Scored
from evalpipe.results.summary import slices_of

Perform = Callable[[Task], Results]


def score_whole(
    stage_run: StageRun, plan: Plan, rows: Table, scored: Scored, perform: Perform
) -> None:
    """Fill `scored`. Samples with no output, or whose inputs can't be read, take no part."""
    evaluator, binding = stage_run.stage.work, stage_run.stage.binding
    shown = [name for name in plan.columns if name == "output" or name not in TARGET_COLUMNS]
    read = plan.columns if binding.columns is None else binding.columns
    names = {"trial", "target_error", *read, *(shown if evaluator.takes_frame else ())}
    batches = rows.batches(names) if evaluator.in_batches else [{n: rows.column(n) for n in names}]
    counts = []
    for batch in batches:
        arguments = binding.arguments(batch)
        raw_scores: list[RawScores] = [1.0] * arguments.size
        for sample, problem in arguments.problems.items():
            raw_scores[sample] = [problem]
        for sample, error in enumerate(batch["target_error"] if plan.has_target else ()):
            raw_scores[sample] = [{"error": blame(error)}] if error else raw_scores[sample]
        samples = [sample for sample, each in enumerate(raw_scores) if each == 1.0]
        if samples and evaluator.combine:
            counts.append((len(scored.samples), *_count(stage_run, arguments, samples, raw_scores)))
        elif samples:
            columns = {name: batch[name] for name in shown}
            columns |= {name: batch[column] for name, column in plan.fields.items()}
            columns |= columns_of(arguments, range(arguments.size))
            _call(
                stage_run,
                pick(columns, samples),
                samples,
                raw_scores,
                plan.group_by,
                scored,
                perform,
            )
        for start in range(0, len(raw_scores), BATCH_ROWS):
            scored.samples.add({"raw_scores": raw_scores[start : start + BATCH_ROWS]})
    for start, samples, counted in (each for each in counts if each[2] is not None):
        if scored.statistics is None:
            scored.statistics = np.zeros((len(rows), counted.shape[1]), counted.dtype)
        scored.statistics[start + samples] = counted
    stage_run.stats.done = stage_run.stats.total


def _count(
    stage_run: StageRun, arguments: Arguments, samples: list[int], raw_scores: list[RawScores]
) -> tuple[Any, Any]:
    """The samples and a built-in's statistics for each. One with all 0 is skipped."""
    stage_run.stats.computed += len(samples)
    try:
        counted = stage_run.job.fn(**columns_of(arguments, samples), **stage_run.job.params)
    except Exception as error:
        for sample in samples:
            raw_scores[sample] = [failure(error)]
        return None, None
    for place in np.flatnonzero(~counted.any(axis=1)):
        raw_scores[samples[place]] = [{"explanation": '"expected" is empty'}]
    return np.array(samples), counted


def _call(
    stage_run: StageRun,
    columns: Batch,
    samples: list[int],
    raw_scores: list[RawScores],
    group_by: list[str],
    scored: Scored,
    perform: Perform,
) -> None:
    """Give a user's function the frame of these samples, and for one value each slice of it too."""
    found = _ask(stage_run, columns, perform)
    if stage_run.stage.work.scope == "frame":
        for sample, each in zip(samples, found, strict=True):
            raw_scores[sample] = each
    elif error := error_in(found[0]):
        for sample in samples:
            raw_scores[sample] = [{"error": error}]
    else:
        scored.value = found[0]
        scored.slices = {
            column: _sliced(stage_run, columns, column, perform) for column in group_by
        }


def _sliced(
    stage_run: StageRun, columns: Batch, column: str, perform: Perform
) -> dict[str, RawScores]:
    slices = slices_of(columns[column])
    return {
        value: _ask(stage_run, pick(columns, samples), perform)[0]
        for value, samples in slices.items()
    }


def _ask(stage_run: StageRun, columns: Batch, perform: Perform) -> Sequence[RawScores]:
    """A user's function's raw scores for this frame. Only the very same frame reuses them."""
    job, shelf = stage_run.job, stage_run.shelf
    count = len(columns["trial"]) if job.gives == "column" else 1
    whole = xxh3_128(dumps(list(columns)))
    for cells in columns.values():
        whole.update(dumps(cells))
    keys = [xxh3_128(whole.digest() + b"%d" % sample).digest() for sample in range(count)]
    found: list[Any] = shelf.get(keys) if shelf is not None else [None]
    if not (reused := all(found)):
        task = Task({fields_of(job.fn)[0].name: to_frame(columns)}, 0, count, b"every row")
        call = job.call(task)
        stopped = None if job.goes_on_after_stop else job.session.stopped
        results = job.results(Stop(stopped), task, call) if stopped else perform(task)
        found = [data for data, _ in results]
        if shelf is not None and all(is_sound for _, is_sound in results):
            for key, data in zip(keys, found, strict=True):
                stage_run.keep(key, data)
    outcomes = list(map(decode_outcome, found))
    for outcome in outcomes:
        stage_run.count(outcome, reused)
    return [outcome.value for outcome in outcomes]
