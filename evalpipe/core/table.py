"""Columns of JSON values, of any size, in bounded memory."""

import bisect
import copy
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TypeVar

from evalpipe.core.errors import UsageError
from evalpipe.core.values import dumps, loads

T = TypeVar("T")
Row = dict[str, Any]
Batch = dict[str, list[Any]]
"""Some rows, as columns of equal length."""

BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20
_MEMORY_BYTES = 48 << 20
_PLAIN = {str, int, float, bool, list, dict, type(None)}


class _Block(NamedTuple):
    """Where one batch's columns are kept."""

    start: int
    size: int
    extents: dict[str, tuple[int, int]]


def size_of(batch: Batch) -> int:
    """The number of rows in a batch."""
    return len(next(iter(batch.values()), ()))


def rows_of(batch: Batch) -> list[Row]:
    """A batch as one dict per row."""
    return list(map(dict, map(zip, repeat(list(batch)), zip(*batch.values(), strict=True))))


def batch_of(rows: Sequence[Row]) -> Batch:
    """Rows as a batch. A row that lacks a key has None there."""
    names = dict.fromkeys(chain.from_iterable(rows))
    return {str(name): [row.get(name) for row in rows] for name in names}


def pick(batch: Batch, indices: Sequence[int]) -> Batch:
    """The rows of a batch at these positions."""
    return {name: [cells[index] for index in indices] for name, cells in batch.items()}


def rows_per_batch(rows: int, size: int) -> int:
    """How many rows make a batch, where `rows` of them took `size` bytes."""
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(size, 1)))


class Table:
    """A table whose batches are JSON text, in memory while small and in a temporary file beyond.

    Every read gives fresh values, so what a user's function does to them stays with that function.
    """

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self.columns: list[str] = []
        self.types: dict[str, set[type]] = {}
        """The types of the values in each column."""
        self.nbytes = 0
        self._size = 0
        self._owner: Table | None = None
        self._blocks: list[_Block] = []
        self._lock = threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for batch in batches:
            self.add(batch)

    def extend(self, rows: Iterable[T], to_batch: Callable[[list[T]], Batch]) -> None:
        """Append rows of any form, taken a batch at a time."""
        pending = iter(rows)
        count = 16
        while some := list(islice(pending, count)):
            before = self.nbytes
            self.add(to_batch(some))
            count = min(count * 4, rows_per_batch(len(some), self.nbytes - before))

    def __len__(self) -> int:
        return self._size

    def add(self, batch: Batch, start: int | None = None) -> None:
        """Append a batch, or put it at row `start` when batches finish out of order."""
        size = size_of(batch)
        extents = {}
        with self._lock:
            self._file.seek(self.nbytes)
            for name, cells in batch.items():
                try:
                    data = dumps(cells)
                except (TypeError, RecursionError) as error:
                    raise UsageError(f'column "{name}": {error}') from None
                extents[name] = (self.nbytes, self._file.write(data))
                self.nbytes += len(data)
                types = set(map(type, cells))
                types = types if types <= _PLAIN else set(map(type, loads(data)))
                self.types.setdefault(name, set()).update(types)
            self.columns = list(dict.fromkeys([*self.columns, *batch]))
            if size:
                block = _Block(self._size if start is None else start, size, extents)
                bisect.insort(self._blocks, block, key=lambda other: other.start)
                self._size += size

    def batches(self, columns: Iterable[str] | None = None) -> Iterator[Batch]:
        """The rows in order, as they were added. Cells that were never given are None."""
        names = list(self.columns if columns is None else columns)
        for block in self._blocks:
            yield self._read(block, names)

    def column(self, name: str) -> list[Any]:
        """One whole column."""
        return [cell for batch in self.batches([name]) for cell in batch[name]]

    def close(self) -> None:
        """Let go of the rows now."""
        self._file.close()

    def holds(self, test: Callable[[bytes], bool]) -> bool:
        """Whether the JSON text of any part passes `test`."""
        extents = (extent for block in self._blocks for extent in block.extents.values())
        return any(test(self._bytes(*extent)) for extent in extents)

    def renamed(self, names: Mapping[str, str]) -> "Table":
        """The same rows, with some columns under other names. Nothing is copied."""
        if not names:
            return self
        view = copy.copy(self)
        view._owner = self  # whose file it reads
        view.columns = list(dict.fromkeys(names.get(name, name) for name in self.columns))
        view.types = {name: set() for name in view.columns}
        for name, types in self.types.items():
            view.types[names.get(name, name)] |= types
        view._blocks = [
            block._replace(extents={names.get(n, n): at for n, at in block.extents.items()})
            for block in self._blocks
        ]
        return view

    def take(self, indices: Sequence[int]) -> "Table":
        """A table of the rows at these positions, in this order."""
        taken = Table()
        starts = [block.start for block in self._blocks]
        per_batch = rows_per_batch(len(self), self.nbytes)
        for offset in range(0, len(indices), per_batch * 16):
            wanted = indices[offset : offset + per_batch * 16]
            places: dict[int, list[int]] = {}
            for place, index in enumerate(wanted):
                places.setdefault(bisect.bisect(starts, index) - 1, []).append(place)
            found: Batch = {name: [None] * len(wanted) for name in self.columns}
            for number, group in places.items():
                for name, cells in self._read(self._blocks[number], self.columns).items():
                    for place in group:
                        found[name][place] = cells[wanted[place] - starts[number]]
            for first in range(0, len(wanted), per_batch):
                taken.add({name: cells[first : first + per_batch] for name, cells in found.items()})
        return taken

    def _read(self, block: _Block, names: list[str]) -> Batch:
        extents = block.extents
        gap = [None] * block.size
        return {n: loads(self._bytes(*extents[n])) if n in extents else gap[:] for n in names}

    def _bytes(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)
