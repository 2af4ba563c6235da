"""A chunk: consecutive samples, with what each stage has made of them so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalpipe.core.table import Batch, pick


@dataclass(eq=False)
class Chunk:
    """A stretch of consecutive samples, held until every stage is done with them all.

    `start` is the place of the first in the run. `batch` has the dataset's columns and the
    target's, and `results` each evaluator's columns.
    """

    start: int
    size: int
    batch: Batch
    results: dict[str, Batch] = field(default_factory=dict)
    edges_done: dict[str, NDArray[np.int32]] = field(default_factory=dict)
    """For each node with several incoming edges, how many of those each sample has come along."""
    finished: int = 0

    def put(self, columns: Batch, name: str, index: int, value: Any) -> None:
        """Set a cell. A column is made only once it has a value."""
        if value is not None:
            if name not in columns:
                columns[name] = [None] * self.size
            columns[name][index] = value

    def part(self, indices: Sequence[int], names: Sequence[str]) -> Batch:
        """Some columns of some samples."""
        columns = {name: self.batch.get(name) or [None] * self.size for name in names}
        return columns if indices == range(self.size) else pick(columns, indices)

    def arrived(self, node: str, indices: Sequence[int], edges: int) -> Sequence[int]:
        """These samples have passed one of a node's edges. Gives those that have passed all."""
        if edges == 1:
            return indices
        done = self.edges_done.setdefault(node, np.zeros(self.size, np.int32))
        if indices == range(self.size):
            done += 1
            is_ready = done == edges
            return indices if is_ready.all() else list(np.flatnonzero(is_ready).tolist())
        places = np.array(indices, np.intp)
        done[places] += 1
        return list(places[done[places] == edges].tolist())


class Slot(NamedTuple):
    """Where one sample's result goes: its place in a chunk, and its key in the cache."""

    chunk: Chunk
    place: int
    key: bytes
