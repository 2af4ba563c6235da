"""The samples of a run: each row of the dataset once for each trial."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from evalpipe.core.columns import TARGET_COLUMNS, folded
from evalpipe.core.dataset import Dataset
from evalpipe.core.table import Batch, Table, pick, size_of
from evalpipe.core.values import as_text
from evalpipe.data.selection import input_keys, row_keys, shuffled


@dataclass(frozen=True)
class Samples:
    """The rows of a dataset, each repeated for its trials.

    `table` has the dataset's columns, renamed where a run has its own of that name.
    """

    table: Table
    id_column: str | None
    trials: int
    has_samples: bool
    """Whether the table has a sample for each trial already, as an earlier run's does."""
    numbers: Sequence[int]
    """Each row's place in the dataset, which is its id if it has no other."""

    @classmethod
    def of(cls, dataset: Dataset, trials: int, has_target: bool) -> "Samples":
        table = dataset.table
        id_column = dataset.id_column
        if dataset.has_samples:
            return cls(table, id_column, dataset.trials, True, range(len(table) // dataset.trials))
        taken = {"row_id", "trial", *(TARGET_COLUMNS if has_target else ())}
        names = {name: f"data_{name}" for name in table.columns if name in taken}
        if has_target:
            names |= {name: "recorded_output" for name in table.columns if folded(name) == "output"}
        id_column = id_column and names.get(id_column, id_column)
        return cls(table.renamed(names), id_column, trials, False, range(len(table)))

    def __len__(self) -> int:
        return len(self.numbers) * self.trials

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(["row_id", "trial", *self.table.columns]))

    def keys(self, by_id: bool) -> list[str]:
        """What the rows pair by."""
        columns = [name for name in self.table.columns if by_id or name != self.id_column]
        repeats = self.trials if self.has_samples else 1
        return row_keys(self.table.batches, columns, self.id_column if by_id else None, repeats)

    def inputs(self) -> list[str | None] | None:
        return input_keys(
            self.table.batches, self.table.columns, self.trials if self.has_samples else 1
        )

    def in_random_order(self, seed: int) -> "Samples":
        order = shuffled(range(len(self.numbers)), self.keys(by_id=True), seed)
        repeats = self.trials if self.has_samples else 1
        table = self.table.take([row * repeats + n for row in order for n in range(repeats)])
        return replace(self, table=table, numbers=order)

    def batches(
        self, most: Callable[[], int], columns: Sequence[str] | None = None
    ) -> Iterator[Batch]:
        """The samples in order. `most` says how many the next batch may have."""
        wanted = self.table.columns
        if columns is not None:
            wanted = [
                name for name in wanted if name in (*columns, self.id_column, "row_id", "trial")
            ]
        repeats = 1 if self.has_samples else self.trials
        done = 0
        for batch in self.table.batches(wanted or self.table.columns[:1]):
            size = size_of(batch)
            start = 0
            while start < size:
                count = min(size - start, max(1, most() // repeats))
                part = {name: cells[start : start + count] for name, cells in batch.items()}
                yield part if self.has_samples else self._numbered(part, done, count)
                start = start + count
                done = done + count

    def _numbered(self, rows: Batch, first: int, count: int) -> Batch:
        if self.id_column:
            ids = list(map(as_text, rows[self.id_column]))
        else:
            ids = [str(number + 1) for number in self.numbers[first : first + count]]
        samples = {"row_id": ids, "trial": ids, **rows}
        if self.trials > 1:
            samples = pick(samples, [row for row in range(count) for _ in range(self.trials)])
        return samples | {"trial": list(range(self.trials)) * count}
