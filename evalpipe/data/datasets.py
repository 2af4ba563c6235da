"""Stored datasets: each has a name, tags, and numbered versions that never change."""

import builtins
import re
import shutil
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from evalpipe.core.columns import candidates
from evalpipe.core.dataset import Dataset
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.files import outputs_folder, published
from evalpipe.core.secrets import load_environment
from evalpipe.core.table import Table
from evalpipe.data.frames import to_frame
from evalpipe.data.parquet import ParquetReader, without_secrets, write_table
from evalpipe.data.readers.files import FileOptions
from evalpipe.data.readers.reading import Reading
from evalpipe.data.readers.sources import read_data
from evalpipe.data.selection import Selection, select

if TYPE_CHECKING:
    import pandas as pd

Outputs = str | Path | None
Info = dict[str, Any]


def create(
    name: str, data: Any, tags: Sequence[str] = (), outputs: Outputs = None, **reading: Any
) -> Info:
    """Store a DataFrame, rows, a file or a run's outputs as the next version of `name`.

    Earlier versions stay as they are. `reading` takes a spec's keys for a file, such as `sheet`.
    """
    return _publish(name, _read(data, reading), tags, outputs, append=False)


def add(
    name: str, data: Any, tags: Sequence[str] = (), outputs: Outputs = None, **reading: Any
) -> Info:
    """Make a new version that has the latest one's rows and then these."""
    path_of(name, None, outputs)  # raises if there is no such dataset
    return _publish(name, _read(data, reading), tags, outputs, append=True)


def get(name: str, version: int | None = None, outputs: Outputs = None) -> "pd.DataFrame":
    """The rows of a version; by default, of the latest."""
    return to_frame(ParquetReader(path_of(name, version, outputs)).read())


def info(name: str, version: int | None = None, outputs: Outputs = None) -> Info:
    """A version's name, number, rows, columns, tags and time."""
    return _info(path_of(name, version, outputs))


def infos(tag: str | None = None, outputs: Outputs = None) -> builtins.list[Info]:
    """`info` for the latest version of every dataset, or of those with a tag."""
    latest = [info(name, None, outputs) for name in _names(outputs)]
    return [entry for entry in latest if tag is None or tag in entry["tags"]]


def list(tag: str | None = None, outputs: Outputs = None) -> "pd.DataFrame":
    """The datasets, a line each."""
    entries = infos(tag, outputs)
    names = ("name", "version", "rows", "columns", "tags", "created")
    return to_frame({name: [entry[name] for entry in entries] for name in names})


def delete(name: str, outputs: Outputs = None) -> None:
    """Remove a dataset with all its versions. Runs keep their own copies of the rows."""
    folder = path_of(name, None, outputs).parent
    shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}.tmp")))


def path_of(name: str, version: int | None = None, outputs: Outputs = None) -> Path:
    """The file of a version."""
    versions = _versions(_folder(name, outputs))
    if not versions:
        hint = suggest(name, _names(outputs))
        raise UsageError(f'There is no stored dataset "{name}".{hint}', ("name",))
    if version is not None and version not in versions:
        message = f'The dataset "{name}" has no version {version}. Its latest is {max(versions)}.'
        raise UsageError(message, ("version",))
    return versions[version or max(versions)]


def _read(data: Any, reading: dict[str, Any]) -> Reading:
    load_environment()
    if hasattr(data, "as_dataset"):  # a run
        return cast(Reading, data.as_dataset())
    return read_data(data, FileOptions(**reading))


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise UsageError(f'"{name}" can\'t name a dataset. Use letters, digits, "_", "-" and ".".')


def _folder(name: str, outputs: Outputs) -> Path:
    check_name(name)
    return outputs_folder(outputs) / "datasets" / name


def _names(outputs: Outputs) -> builtins.list[str]:
    files = (outputs_folder(outputs) / "datasets").glob("[!.]*/v*.parquet")
    return sorted({file.parent.name for file in files})


def _versions(folder: Path) -> dict[int, Path]:
    return {
        int(file.stem[1:]): file for file in folder.glob("v*.parquet") if file.stem[1:].isdigit()
    }


def _info(path: Path) -> Info:
    stored = ParquetReader(path)
    return {
        "name": path.parent.name,
        "version": int(path.stem[1:]),
        "rows": len(stored),
        "columns": stored.columns,
        "tags": stored.facts["tags"],
        "created": stored.facts["created"],
    }


def _publish(name: str, new: Reading, tags: Sequence[str], outputs: Outputs, append: bool) -> Info:
    """Writers take turns, so that each builds on the rows of the one before."""
    from filelock import FileLock

    folder = _folder(name, outputs)
    notes = _checked(new).notes
    tags = [tags] if isinstance(tags, str) else tags
    with FileLock(folder.parent / ".lock"):
        versions = _versions(folder)
        rows = new
        kept_tags = []
        if versions:
            latest = ParquetReader(versions[max(versions)])
            kept_tags = latest.facts["tags"]
            rows = _joined(name, latest, new.table) if append else new
        facts = {"tags": sorted({*kept_tags, *tags}), "created": f"{datetime.now(UTC):%FT%TZ}"}
        path = folder / f"v{max(versions, default=0) + 1}.parquet"
        with published(path) as draft:
            write_table(draft, without_secrets(rows.table), facts)
    return _info(path) | {"notes": [*notes]}


def _joined(name: str, stored: ParquetReader, new: Table) -> Reading:
    """Old and new rows together, with the new ones' columns spelt as the old ones'."""
    matches = {old: candidates(old, new.columns) for old in stored.columns}
    spelling = {
        found[0]: old for old, found in matches.items() if found and found[0] not in stored.columns
    }
    reading = Reading()
    reading.add(f'"{name}", row ', stored.batches())
    reading.add("new row ", new.renamed(spelling).batches())
    _checked(reading)
    return reading


def _checked(reading: Reading) -> Dataset:
    """Raises if there are no rows, or their ids are not distinct."""
    return select(reading, Selection(), {})
