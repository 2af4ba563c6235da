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
from evalpipe.data.readers.advice import Advice, ReadError
from evalpipe.data.readers.delimited import read_delimited
from evalpipe.data.readers.files import CODECS, DataFile, FileOptions, opened
from evalpipe.data.readers.json_files import add_records, read_json
from evalpipe.data.readers.reading import Reading

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_DELIMITED, *JSON, *_WORKBOOKS, *_PARQUET)


def matching(pattern: Path) -> list[Path]:
    """The file of this name, or else those that it matches as a glob, in order."""
    if pattern.exists():
        return [pattern]
    found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return sorted(path for path in found if path.is_file() and not path.name.startswith("~$"))


def read_files(paths: Iterable[Path], options: FileOptions | None = None) -> Reading:
    """The rows of these files, one after another. A file's extension says what it is."""
    reading = Reading()
    options = options or FileOptions()
    for path in paths:
        columns = list(reading.table.columns)
        with opened(path, options) as file:
            _read_file(reading, file)
        spelling = {folded(name): name for name in columns}
        respelt = {
            name: spelling[folded(name)]
            for name in reading.table.columns[len(columns) :]
            if folded(name) in spelling
        }
        reading.table = reading.table.renamed(respelt)  # one file's "Input" is another's "input"
    if {"_id", "text"} <= set(reading.table.columns) or "corpus-id" in reading.table.columns:
        reading.advice = (
            "This looks like one of BEIR's files, which a `loader` has to join. "
            "The manual's page on datasets has one to copy."
        )
    return reading


def _read_file(reading: Reading, file: DataFile) -> None:
    path = file.path
    suffix = file.suffix
    options = file.options
    if options.records and suffix not in JSON:
        raise ReadError(
            Advice("{} is for JSON,", "records"), f"which {path} is not.", key=("records",)
        )
    if options.columns and suffix in (*JSON, *_PARQUET):
        raise UsageError(f"{path} names its own columns. Use `rename`.", ("columns",))
    if suffix in _DELIMITED:
        read_delimited(reading, file)
    elif suffix in JSON:
        read_json(reading, file)
    elif suffix in _WORKBOOKS:
        from evalpipe.data.readers.sheets import read_workbook

        read_workbook(reading, file)
    elif suffix in _PARQUET:
        reading.add(f"{path}, row ", ParquetReader(file.content).batches())
    else:
        kinds = ", ".join((*_DELIMITED[:2], *JSON[:2], _WORKBOOKS[0], _PARQUET[0]))
        raise UsageError(
            f"{path} is not a kind of file that evalpipe reads: {kinds}, or one of those as "
            f"{', '.join(CODECS)}. For another, name a function that gives its rows, as in "
            "`loader: data:load`."
        )


def read_data(data: Any, options: FileOptions | None = None) -> Reading:
    """The rows of a path or glob, a DataFrame, a dict of columns, or any iterable of rows."""
    if isinstance(data, str | Path):
        if paths := matching(Path(data).expanduser()):
            return read_files(paths, options)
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
