"""Runs an evaluator that sees every sample at once: the scopes `frame` and `dataset`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128

from evalpipe.core.columns import MISSING_TRIAL, TARGET_COLUMNS
from evalpipe.core.fields import fields_of
from evalpipe.core.mapping import Arguments
from evalpipe.core.score import RawScores, error_in, failure, listed
from evalpipe.core.table import BATCH_ROWS, Batch, pick
from evalpipe.core.values import dumps
from evalpipe.data.frames import to_frame
from evalpipe.engine.chunk import Chunk
from evalpipe.engine.stage_run import RAW_SCORES, EvaluatorRun
from evalpipe.engine.tasks import Results, Task, decode_outcome
from evalpipe.results.summary import slices_of

_TOOK_PART = 1.0


class DatasetLevel:
    """One such evaluator's work. Samples that are blocked, or have no inputs, take no part.

    `perform` makes one call of a user's function.
    """

    def __init__(self, run: EvaluatorRun, perform: Callable[[Task], Results]) -> None:
        self.run = run
        self.evaluator = run.evaluator
        self.scored = run.scored
        self.perform = perform
        columns = run.plan.columns
        self._frame_columns = [c for c in columns if c == "output" or c not in TARGET_COLUMNS]

    @property
    def columns(self) -> set[str]:
        """Those of the samples that it needs."""
        read = self.run.stage.binding.columns
        names = {
            "trial",
            "target_error",
            MISSING_TRIAL,
            *(self.run.plan.columns if read is None else read),
        }
        return names.union(self._frame_columns) if self.evaluator.takes_frame else names

    def score(self, chunks: Iterable[Chunk], total: int) -> None:
        """Unless the evaluator works in batches, there must be one chunk with every sample."""
        for chunk in chunks:
            raw_scores: list[RawScores] = [_TOOK_PART] * chunk.size
            indices: Sequence[int] = range(chunk.size)
            if problems := self.run.blocked(chunk, indices):
                indices = [index for index in indices if index not in problems]
            arguments = self.run.stage.binding.arguments(self.run.inputs(chunk, indices))
            problems |= {indices[place]: each for place, each in arguments.problems.items()}
            for index, problem in problems.items():
                raw_scores[index] = [problem]
            if taking_part := [indices[place] for place in arguments.sound_places()]:
                if self.evaluator.combine:
                    changed = self._count(chunk, arguments, taking_part, total)
                else:
                    changed = self._call_with_frame(chunk, arguments, taking_part)
                for index, each in changed.items():
                    raw_scores[index] = each
            for start in range(0, chunk.size, BATCH_ROWS):
                self.scored.samples.add({RAW_SCORES: raw_scores[start : start + BATCH_ROWS]})
        self.run.stats.done = self.run.stats.total

    def _count(
        self, chunk: Chunk, arguments: Arguments, indices: list[int], total: int
    ) -> dict[int, RawScores]:
        """Add a built-in's statistics of each sample. One whose statistics are all 0 is skipped."""
        self.run.stats.computed += len(indices)
        try:
            counted = self.evaluator.invoke(arguments.columns(arguments.sound_places()))
        except Exception as error:
            return {index: [failure(error)] for index in indices}
        if self.scored.statistics is None:
            self.scored.statistics = np.zeros((total, counted.shape[1]), counted.dtype)
        self.scored.statistics[chunk.start + np.array(indices)] = counted
        empty = np.flatnonzero(~counted.any(axis=1))
        return {indices[place]: [{"explanation": '"expected" is empty'}] for place in empty}

    def _call_with_frame(
        self, chunk: Chunk, arguments: Arguments, indices: list[int]
    ) -> dict[int, RawScores]:
        """Give a user's function the frame, and if it gives one value, each slice of it too."""
        frame = chunk.part(indices, self._frame_columns)
        frame |= {name: frame[column] for name, column in self.run.plan.fields.items()}
        frame |= arguments.columns(arguments.sound_places())
        results = self._results(frame)
        if self.evaluator.scope == "frame":
            return dict(zip(indices, results, strict=True))
        if failed := [raw for raw in listed(results[0]) if "error" in raw]:
            error = failed[0].copy()
            error.pop("name", None)
            error.pop("traceback", None)  # or every sample would hold it
            return {index: [error] for index in indices}
        self.scored.value = results[0]
        for column in self.run.plan.group_by:
            self.scored.slices[column] = {
                value: self._results(pick(frame, places))[0]
                for value, places in slices_of(frame[column]).items()
            }
        return {}

    def _results(self, frame: Batch) -> list[RawScores]:
        """The function's raw scores for a frame. Only the very same frame reuses them."""
        count = len(frame["trial"]) if self.evaluator.scope == "frame" else 1
        keys = _keys(frame, count) if self.run.cache else []
        found: list[Any] = self.run.cache.get(keys) if self.run.cache else [None]
        is_cached = all(found)
        if not is_cached:
            arguments = {fields_of(self.evaluator.fn)[0].name: to_frame(frame)}
            results = self.perform(Task(arguments, 0, count, b"every row"))
            found = [result.data for result in results]
            if all(result.is_cacheable for result in results):
                for key, data in zip(keys, found, strict=False):
                    self.run.keep(key, data)
        outcomes = list(map(decode_outcome, found))
        for outcome in outcomes:
            self.run.count(outcome, is_cached, is_error=error_in(outcome.value) is not None)
        return [outcome.value for outcome in outcomes]


def _keys(frame: Batch, count: int) -> list[bytes]:
    hashed = xxh3_128(dumps(list(frame)))
    for cells in frame.values():
        hashed.update(dumps(cells))
    return [xxh3_128(hashed.digest() + b"%d" % place).digest() for place in range(count)]
