"""What every reader fills in: rows, where each came from, and the limits on them."""

import bisect
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch, Table

T = TypeVar("T")

LONGEST = 32_000_000
"""Characters in a cell or a JSON line."""
DEEPEST = 100
"""Levels of lists and dicts in a cell."""


@dataclass
class Reading:
    """The rows read so far from one or more files."""

    table: Table = field(default_factory=Table)
    notes: list[str] = field(default_factory=list)
    advice: str = ""
    """What to try if the rows turn out to lack a column, since the file may be read wrongly."""
    nested: str | None = None
    """The path from a row to the questions inside it, if it has none of its own."""
    _lines: "array[int]" = field(default_factory=lambda: array("q"))
    _starts: list[tuple[int, str]] = field(default_factory=list)

    def extend(
        self, place: str, rows: Iterable[tuple[int, T]], to_batch: Callable[[Sequence[T]], Batch]
    ) -> None:
        """Add rows, each with its number. `place` and a number make up a row's location."""

        def numbered(some: list[tuple[int, T]]) -> Batch:
            numbers, items = zip(*some, strict=True)
            batch = to_batch(items)
            for name, cells in batch.items():
                if (index := _too_deep(cells)) is not None:
                    raise too_deep(f'{place}{numbers[index]}: "{name}"')
            self._lines.extend(numbers)
            return batch

        self._starts.append((len(self.table), place))
        self.table.extend(rows, numbered)

    def add(self, place: str, batches: Iterable[Batch]) -> None:
        """Add rows that are already columns, numbered from 1."""
        start = len(self.table)
        self._starts.append((start, place))
        for batch in batches:
            self.table.add(batch)
        self._lines.extend(range(1, len(self.table) - start + 1))

    def locate(self, index: int) -> str:
        """Where a row came from, such as `data.csv:12`."""
        source = bisect.bisect(self._starts, index, key=lambda start: start[0]) - 1
        return f"{self._starts[source][1]}{self._lines[index]}"


def too_deep(place: str) -> UsageError:
    return UsageError(f"{place} is nested more than {DEEPEST} levels deep, which is the limit.")


def too_long(place: str) -> UsageError:
    return UsageError(f"{place} is longer than {LONGEST:,} characters, which is the limit.")


def _too_deep(cells: list[Any]) -> int | None:
    """The position of a cell that is nested too deeply. Works a level at a time."""
    if not {list, dict} & set(map(type, cells)):
        return None
    level = [(index, cell) for index, cell in enumerate(cells) if type(cell) in (list, dict)]
    for _ in range(DEEPEST):
        level = [
            (index, item)
            for index, value in level
            for item in (value.values() if type(value) is dict else value)
            if type(item) in (list, dict)
        ]
        if not level:
            return None
    return level[0][0]
