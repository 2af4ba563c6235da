"""One stage while it runs: its cache, its lane and its counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evalpipe.cache.keys import Keys
from evalpipe.cache.shelf import Shelf
from evalpipe.core.call import Usage
from evalpipe.core.mapping import ABSENT, Arguments
from evalpipe.core.score import NOT_RUN, Marks, error_in, failure, to_marks
from evalpipe.core.secrets import scrubbed
from evalpipe.core.table import Table, pick
from evalpipe.engine.job import Job, Outcome, Task, column_marks, decode_outcome
from evalpipe.engine.lanes import Lane
from evalpipe.engine.planner import Stage

_BATCH = 64
"""Lines in one call of a columnar function that is not cheap."""


@dataclass
class Tally:
    """`spent` is what this command used, and `usage` what all the results did, reused or not."""

    total: int
    done: int = 0
    computed: int = 0
    reused: int = 0
    errors: int = 0
    lacking: int = 0
    """In a forecast, the results that the cache does not have."""
    seconds: float = 0.0
    spent: Usage = field(default_factory=Usage)
    usage: Usage = field(default_factory=Usage)

    def count(self, outcome: Outcome, reused: bool, is_target: bool) -> None:
        self.done += 1
        error = outcome.error
        if not is_target and type(outcome.value) is list:
            error = error_in(outcome.value)
        if error and error.startswith(NOT_RUN) and not outcome.usage:
            return
        self.reused += reused
        self.computed += not reused
        self.errors += error is not None
        self.seconds += outcome.seconds or 0.0
        if outcome.usage:
            self.usage.add(outcome.usage)
            if not reused:
                self.spent.add(outcome.usage)

    def typical(self) -> Usage | None:
        """What one result used on average."""
        usage, count = self.usage, self.computed + self.reused
        if not count:
            return None
        cost = usage.cost and usage.cost / count
        return Usage(usage.input_tokens // count, usage.output_tokens // count, cost)

    def facts(self) -> dict[str, Any]:
        results = self.computed + self.reused
        counts = {"computed": self.computed, "reused": self.reused, "errors": self.errors}
        tokens = {
            "input_tokens": self.usage.input_tokens,
            "output_tokens": self.usage.output_tokens,
        }
        money = {"tokens": self.usage.tokens, "cost": self.usage.cost, "spent": self.spent.cost}
        latency = self.seconds / results if self.seconds else None
        return counts | tokens | money | {"latency": latency}


@dataclass
class Station:
    stage: Stage
    job: Job
    shelf: Shelf | None
    tally: Tally
    keys: Keys = field(default_factory=Keys)
    lane: Lane | None = None
    lines: Table = field(default_factory=Table)
    """An evaluator's marks and measures for each line."""

    def look_up(
        self, arguments: Arguments, places: Sequence[int], trials: list[int]
    ) -> tuple[list[tuple[int, Outcome]], list[tuple[int, bytes]]]:
        """Of the lines at these places: the cached outcomes, and the keys of the others."""
        if self.shelf is None:
            return [], [(place, b"") for place in places]
        values = arguments.raw
        if len(places) < arguments.size:
            values, trials = pick(values, places), [trials[place] for place in places]
        keys = self.keys.of(values, trials)
        found = self.shelf.get(keys)
        hits = [(p, decode_outcome(data)) for p, data in zip(places, found, strict=True) if data]
        return hits, [
            (p, key) for p, key, data in zip(places, keys, found, strict=True) if not data
        ]

    def tasks(
        self, arguments: Arguments, trials: list[int], misses: list[tuple[int, bytes]], tickets: Any
    ) -> list[Task]:
        """`tickets` gives what a task carries for a line's place and key, to be handed back."""
        if self.job.gives == "column":
            groups = [misses[start : start + _BATCH] for start in range(0, len(misses), _BATCH)]
            return [
                Task(
                    _copied(columns_of(arguments, [place for place, _ in group])),
                    trials[group[0][0]],
                    len(group),
                    [tickets(*miss) for miss in group],
                )
                for group in groups
            ]
        nested = self.job.reads is not None and any(
            not {list, dict}.isdisjoint(map(type, cells)) for cells in arguments.typed.values()
        )
        rows = arguments.rows([place for place, _ in misses])
        return [
            Task(_copied(row) if nested else row, trials[miss[0]], 1, (tickets(*miss),))
            for row, miss in zip(rows, misses, strict=True)
        ]

    def compute(self, arguments: Arguments, places: Sequence[int]) -> list[Marks]:
        """The marks of a cheap built-in, worked out here and now."""
        fn, params = self.job.fn, self.job.params
        self.tally.computed += len(places)
        self.tally.done += len(places)
        marks: list[Marks] = []
        if self.job.gives == "column":
            try:
                marks = column_marks(fn(**columns_of(arguments, places), **params), len(places))
            except Exception as error:
                marks = [[failure(error)]] * len(places)
        else:
            for row in arguments.rows(places):
                try:
                    marks.append(to_marks(fn(**row, **params)))
                except Exception as error:
                    marks.append([failure(error)])
        if list in set(map(type, marks)):
            self.tally.errors += sum(error_in(each) is not None for each in marks)
            marks = scrubbed(marks)
        return marks


def columns_of(arguments: Arguments, places: Sequence[int]) -> dict[str, Any]:
    """The arguments of a columnar function."""
    columns = arguments.typed if len(places) == arguments.size else pick(arguments.typed, places)
    return {
        name: [None if cell is ABSENT else cell for cell in cells] if arguments.has_gaps else cells
        for name, cells in columns.items()
    }


def _copied(value: Any) -> Any:
    """A copy for a user's function, which may change what other stages are yet to read."""
    if type(value) is list:
        return list(map(_copied, value))
    return {key: _copied(item) for key, item in value.items()} if type(value) is dict else value
