"""Tables to and from Parquet, with every value coming back as it went in."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evalpipe.core import arrow
from evalpipe.core.errors import UsageError
from evalpipe.core.secrets import holds_secret, scrub_json
from evalpipe.core.table import Batch, Table, rows_per_batch
from evalpipe.core.values import dumps, loads
from evalpipe.data.frames import to_frame

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
Stored = Path | bytes
"""A Parquet file, or its bytes when nothing is to be saved."""

_KEY = b"evalpipe"
_NUMERIC = {int: np.int64, float: np.float64, bool: np.bool_}


def write_arrow(sink: Any, parts: Iterable[Any], schema: Any, facts: dict[str, Any]) -> None:
    """Write Arrow batches as row groups, with `facts` and the format's version in the footer."""
    schema = schema.with_metadata({_KEY: dumps({"format": FORMAT} | facts)})
    with pq.ParquetWriter(sink, schema, use_dictionary=False, write_statistics=False) as writer:
        for part in parts:
            writer.write_batch(part)


def write_table(sink: Any, table: Table, facts: dict[str, Any] | None = None) -> None:
    """Write a column of one simple type as that type, and any other as JSON text."""
    kinds = {name: _kind(table, name) for name in table.columns}
    schema = pa.schema([(name, _array([], kind).type) for name, kind in kinds.items()])
    parts = (
        pa.record_batch([_array(batch[name], kind) for name, kind in kinds.items()], schema=schema)
        for batch in table.batches()
    )
    as_json = [name for name, kind in kinds.items() if kind is object]
    write_arrow(sink, parts, schema, {"json": as_json} | (facts or {}))


def _kind(table: Table, name: str) -> type:
    """The one simple type of a column's values, or `object` if it is to be stored as JSON."""
    types = table.types[name] - {type(None)}
    if types == {int} and any(abs(cell or 0) >= 2**63 for cell in table.column(name)):
        return object
    if len(types) > 1 or types & {list, dict}:
        return object
    return next(iter(types), str)


def _array(cells: list[Any], kind: type) -> Any:
    if kind is object:
        return arrow.texts([None if cell is None else dumps(cell).decode() for cell in cells])
    if kind is str:
        return arrow.texts(cells)
    present = np.array([cell is not None for cell in cells], bool) if None in cells else None
    filled = cells if present is None else [cell or 0 for cell in cells]
    return arrow.numbers(np.array(filled, _NUMERIC[kind]), present)


def without_secrets(table: Table) -> Table:
    """The table, or a masked copy if a known secret is in it."""
    if not table.holds(holds_secret):
        return table
    return Table(loads(scrub_json(dumps(batch))) for batch in table.batches())


class ParquetReader:
    """A Parquet file, ours or anyone's."""

    def __init__(self, stored: Stored) -> None:
        name = stored if isinstance(stored, Path) else "the table"
        try:
            source = stored if isinstance(stored, Path) else pa.BufferReader(stored)
            self.file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{name} can't be read as Parquet: {error}") from None
        footer = self.file.schema_arrow.metadata or {}
        self.facts: dict[str, Any] = loads(footer.get(_KEY, b"{}"))
        self.columns: list[str] = self.file.schema_arrow.names
        if self.facts.get("format", FORMAT) > FORMAT:
            raise UsageError(f"{name} was written by a newer evalpipe. Upgrade to read it.")

    def __len__(self) -> int:
        return int(self.file.metadata.num_rows)

    @property
    def row_bytes(self) -> int:
        """The mean size of a row, uncompressed."""
        return 1 + int(sum(group.total_byte_size for group in self._groups())) // max(len(self), 1)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[Batch]:
        """The rows in order. Columns that the file lacks are left out."""
        size = rows_per_batch(1, self.row_bytes)
        for part in self.file.iter_batches(size, columns=self._own(columns)):
            yield self._batch(part)

    def read(self, columns: Sequence[str] | None = None) -> Batch:
        """Whole columns."""
        return self._batch(self.file.read(self._own(columns)))

    def to_pandas(self, columns: Sequence[str] | None = None) -> "pd.DataFrame":
        """Columns of text go to pandas without becoming Python's strings, which saves memory."""
        found: dict[str, Any] = {}
        size = rows_per_batch(1, self.row_bytes)
        for name in self._own(columns):
            parts = self.file.iter_batches(size, columns=[name], use_threads=False)
            table = pa.Table.from_batches(parts, pa.schema([self.file.schema_arrow.field(name)]))
            column = table[name]
            is_text = column.type == pa.large_string() and name not in self.facts.get("json", ())
            if is_text and column.null_count < len(column):
                found[name] = column.to_pandas()
            else:
                found |= self._batch(table)
        return to_frame(found)

    def take(self, indices: Iterable[int], columns: Sequence[str] | None = None) -> Batch:
        """The rows at these positions, in this order. Only their row groups are read."""
        wanted = np.fromiter(indices, np.int64)
        order = np.argsort(wanted, kind="stable")
        ordered = wanted[order]
        parts = []
        for number, (start, end) in enumerate(pairwise(self._starts)):
            first, last = np.searchsorted(ordered, [start, end])
            if last > first:
                group = self.file.read_row_group(number, self._own(columns))
                parts.append(group.take(arrow.numbers(ordered[first:last] - start)))
        if not parts:
            return {name: [] for name in self._own(columns)}
        return self._batch(pa.concat_tables(parts).take(arrow.numbers(np.argsort(order))))

    def span(self, rows: slice, columns: Sequence[str]) -> Any:
        """Consecutive rows, as an Arrow table."""
        first = bisect.bisect(self._starts, rows.start) - 1
        groups = list(range(first, bisect.bisect_left(self._starts, rows.stop)))
        table = self.file.read_row_groups(groups, columns)
        return table.slice(rows.start - self._starts[first], rows.stop - rows.start)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(group.num_rows for group in self._groups())]

    def _groups(self) -> Iterator[Any]:
        return map(self.file.metadata.row_group, range(self.file.num_row_groups))

    def _own(self, columns: Sequence[str] | None) -> list[str]:
        names = self.columns if columns is None else dict.fromkeys(columns)
        return [name for name in names if name in self.columns]

    def _batch(self, part: Any) -> Batch:
        batch: Batch = {}
        for name, column in zip(part.column_names, part.columns, strict=True):
            is_map = "map<" in str(column.type)
            cells = column.to_pylist(maps_as_pydicts="strict") if is_map else column.to_pylist()
            is_json = name in self.facts.get("json", ())
            batch[name] = [cell and loads(cell) for cell in cells] if is_json else cells
        return batch
