"""Reads rows from wherever they are: files, a DataFrame, or Python objects."""

import glob
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from evalpipe.core.columns import folded
from evalpipe.core.errors import UsageError
from evalpipe.core.table import rows_of
from evalpipe.data.frames import frame_batches
from evalpipe.data.parquet import ParquetReader
from evalpipe.data.readers.delimited import read_delimited
from evalpipe.data.readers.json_files import add_records, read_json
from evalpipe.data.readers.reading import Reading

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_DELIMITED, *_JSON, *_WORKBOOKS, *_PARQUET)


def matching(pattern: Path) -> list[Path]:
    """The file of this name, or else those that it matches as a glob, in order."""
    if pattern.exists():
        return [pattern]
    found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return sorted(path for path in found if path.is_file() and not path.name.startswith("~$"))


def read_files(
    paths: Iterable[Path], sheet: str | None = None, encoding: str | None = None
) -> Reading:
    """The rows of these files, one after another. A file's extension says what it is."""
    reading = Reading()
    for path in paths:
        suffix, columns = path.suffix.lower(), list(reading.table.columns)
        if suffix in _DELIMITED:
            read_delimited(reading, path, encoding)
        elif suffix in _JSON:
            read_json(reading, path, encoding)
        elif suffix in _WORKBOOKS:
            from evalpipe.data.readers.sheets import read_workbook

            read_workbook(reading, path, sheet)
        elif suffix in _PARQUET:
            reading.add(f"{path}, row ", ParquetReader(path).batches())
        else:
            kinds = ", ".join((*_DELIMITED[:2], *_JSON[:2], _WORKBOOKS[0], _PARQUET[0]))
            raise UsageError(f"{path} is not a kind of file that evalpipe reads: {kinds}.")
        spelling = {folded(name): name for name in columns}
        respelt = {
            name: spelling[folded(name)]
            for name in reading.table.columns[len(columns) :]
            if folded(name) in spelling
        }
        reading.table = reading.table.renamed(respelt)  # one file's "Input" is another's "input"
    return reading


def read_data(data: Any, sheet: str | None = None, encoding: str | None = None) -> Reading:
    """The rows of a path or glob, a DataFrame, a dict of columns, or any iterable of rows."""
    if isinstance(data, str | Path):
        if paths := matching(Path(data).expanduser()):
            return read_files(paths, sheet, encoding)
        raise UsageError(f"There is no file {data}.")
    reading = Reading()
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        reading.add("row ", frame_batches(data))
    elif hasattr(data, "to_pylist") or hasattr(data, "to_dicts"):  # Arrow, Polars
        rows = data.to_pylist() if hasattr(data, "to_pylist") else data.to_dicts()
        add_records(reading, "row ", enumerate(rows, 1))
    elif isinstance(data, Mapping) and all(isinstance(cells, list) for cells in data.values()):
        if len(set(map(len, data.values()))) > 1:
            raise UsageError("The columns of the data have different lengths.")
        add_records(reading, "row ", enumerate(rows_of(dict(data)), 1))
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        add_records(reading, "row ", enumerate(data, 1))
    else:
        raise UsageError(
            f"Rows should be a list of dicts or a DataFrame, not {type(data).__name__}."
        )
    return reading
