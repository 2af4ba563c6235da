"""A segment: an immutable Parquet file of results, with what had been read when they were made."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from evalpipe.core import arrow
from evalpipe.core.files import published
from evalpipe.core.values import dumps, loads

DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, TypeError)
"""What reading a broken file can raise."""

_SCHEMA = pa.schema(
    {"high": pa.uint64(), "low": pa.uint64(), "time": pa.float64(), "value": pa.large_string()}
)
_GROUP_BYTES = 256 << 10
"""Small row groups keep a lookup from reading much that it does not need."""


@dataclass(frozen=True)
class Segment:
    path: Path
    states: dict[str, str]
    live: str | None
    label: str
    group_starts: NDArray[np.int64]
    metadata: Any

    @classmethod
    def open(cls, path: Path) -> "Segment":
        metadata = pq.read_metadata(path)
        facts = loads(metadata.metadata[b"evalpipe"])
        sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        starts = np.cumsum([0, *sizes])
        return cls(path, facts["states"], facts["live"], facts["label"], starts, metadata)

    def __len__(self) -> int:
        return int(self.group_starts[-1])

    def index(self) -> list[NDArray[Any]]:
        """The two halves of each key, and when each result was made."""
        with self._file() as file:
            table = file.read(["high", "low", "time"], use_threads=False)
        return [arrow.to_numpy(column) for column in table.columns]

    def values(self, group: int) -> Any:
        with self._file() as file:
            return file.read_row_group(group, ["value"], use_threads=False)[0].cast(
                pa.large_binary()
            )

    def read(self) -> Any:
        with self._file() as file:
            return file.read(use_threads=False)

    def _file(self) -> Any:
        return pq.ParquetFile(self.path, metadata=self.metadata, page_checksum_verification=True)


def halves(keys: list[bytes]) -> NDArray[np.uint64]:
    """Keys as two rows of numbers, which numpy can sort and search."""
    return np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2).T


def table_of(keys: list[bytes], values: list[bytes]) -> Any:
    columns = [*halves(keys), np.full(len(keys), time.time())]
    return pa.table([*map(arrow.numbers, columns), arrow.utf8(values)], schema=_SCHEMA)


def write_segment(folder: Path, tables: Iterable[Any], facts: dict[str, Any]) -> None:
    """Publish results under a new name. `facts` holds their states, live and label."""
    schema = _SCHEMA.with_metadata({"evalpipe": dumps(facts)})
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with (
        published(folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:8]}.parquet") as draft,
        pq.ParquetWriter(draft, schema, **options) as writer,
    ):
        for table in tables:
            rows = max(1, _GROUP_BYTES * len(table) // table.nbytes)
            writer.write_table(table.replace_schema_metadata(), row_group_size=rows)


def segments_in(folder: Path, damaged: set[Path]) -> Iterator[Segment]:
    """The segments of a folder, oldest first. Those that can't be read are added to `damaged`."""
    for path in sorted(folder.glob("*.parquet")):
        try:
            yield Segment.open(path)
        except FileNotFoundError:  # merged away by another run
            continue
        except DAMAGE:
            damaged.add(path)
