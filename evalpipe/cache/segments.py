"""A segment: an immutable Parquet file of entries, each with a 16-byte key and its time."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from evalpipe.core import arrow
from evalpipe.core.files import published
from evalpipe.core.values import dumps, loads

DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, TypeError)
"""What reading a broken file can raise."""

T = TypeVar("T")

_SEGMENT_BYTES = 16 << 20
_KEY_COLUMNS = ("high", "low", "time")
_GROUP_BYTES = 256 << 10
"""Small row groups keep a lookup from reading much that it does not need."""


@dataclass(frozen=True)
class Segment:
    """One Parquet file of the cache.

    `label` names its stage or model. `states` has what had been read when it was written.
    """

    path: Path
    label: str
    states: dict[str, str]
    group_starts: NDArray[np.int64]
    metadata: Any

    @classmethod
    def open(cls, path: Path) -> "Segment":
        metadata = pq.read_metadata(path)
        facts = loads(metadata.metadata[b"evalpipe"])
        sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        return cls(path, facts["label"], facts["states"], np.cumsum([0, *sizes]), metadata)

    def __len__(self) -> int:
        return int(self.group_starts[-1])

    def keys(self) -> list[NDArray[Any]]:
        """The two halves of each key, and when each entry was made."""
        with self._file() as file:
            table = file.read(list(_KEY_COLUMNS), use_threads=False)
        return [arrow.to_numpy(column) for column in table.columns]

    def group(self, number: int) -> Any:
        """One row group, as an Arrow table."""
        with self._file() as file:
            return file.read_row_group(number, use_threads=False)

    def read(self) -> Any:
        with self._file() as file:
            return file.read(use_threads=False)

    def _file(self) -> Any:
        return pq.ParquetFile(self.path, metadata=self.metadata, page_checksum_verification=True)


def halves(keys: Sequence[bytes]) -> NDArray[np.uint64]:
    """Keys as two rows of numbers, which numpy can sort and search."""
    return np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2).T


def table_of(keys: Sequence[bytes], times: Sequence[float], columns: Mapping[str, Any]) -> Any:
    """Entries as an Arrow table. `columns` holds Arrow arrays."""
    arrays = map(arrow.numbers, [*halves(keys), np.array(times, np.float64)])
    return pa.Table.from_arrays([*arrays, *columns.values()], names=[*_KEY_COLUMNS, *columns])


def by_size(
    entries: Iterable[T], size_of: Callable[[T], int], enough: int = _SEGMENT_BYTES
) -> Iterator[list[T]]:
    """The entries in order, in groups of `enough` bytes. By default, each makes one segment."""
    some: list[T] = []
    size = 0
    for entry in entries:
        some.append(entry)
        size += size_of(entry)
        if size >= enough:
            yield some
            some = []
            size = 0
    if some:
        yield some


def write_segment(
    folder: Path, tables: Iterable[Any], label: str, states: Mapping[str, str]
) -> Path:
    """Publish entries under a new name."""
    path = folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:8]}.parquet"
    rest = iter(tables)
    first = next(rest)
    schema = first.schema.with_metadata({"evalpipe": dumps({"label": label, "states": states})})
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with published(path) as draft, pq.ParquetWriter(draft, schema, **options) as writer:
        for table in chain([first], rest):
            rows = max(1, _GROUP_BYTES * len(table) // table.nbytes)
            writer.write_table(table.replace_schema_metadata(), row_group_size=rows)
    return path


def segments_in(folder: Path, damaged: set[Path]) -> Iterator[Segment]:
    """The segments of a folder, oldest first. Those that can't be read are added to `damaged`."""
    for path in sorted(folder.glob("*.parquet")):
        if path in damaged:
            continue
        try:
            yield Segment.open(path)
        except FileNotFoundError:  # merged away by another run
            continue
        except DAMAGE:
            damaged.add(path)
