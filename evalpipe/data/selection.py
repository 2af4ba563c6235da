"""From rows as read to a dataset: names, ids, and the choice of rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import Field

from evalpipe.core.columns import TARGET_COLUMNS, candidates, folded, usual_fields
from evalpipe.core.dataset import Dataset
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.settings import Strict
from evalpipe.core.table import Table
from evalpipe.core.values import as_text, digest
from evalpipe.data.reading import Reading

_PLAIN_ID = re.compile(r"[\w.:/#-]{1,64}", re.ASCII)
"""Any other id may be a row's text, which a baseline must not hold."""


class Selection(Strict):
    """Applied in this order: rename, id, where, sample, limit."""

    id: str | bool | None = Field(
        default=None,
        description="The column of distinct ids. Default: `id`, if there is one; false: none.",
    )
    rename: dict[str, str] = Field(
        default={}, description="A column's name in the data: its new name."
    )
    where: dict[str, Any] = Field(
        default={}, description="A column: the value, or values, to keep."
    )
    sample: float | None = Field(
        default=None, gt=0, description="Rows to draw, or below 1 a share of them."
    )
    seed: int = Field(default=0, description="Of `sample`, and of the order under --until-decided.")
    limit: int | None = Field(default=None, ge=1, description="Keep the first rows only.")


def select(reading: Reading, choice: Selection, source: dict[str, Any], trials: int = 1) -> Dataset:
    """Check the rows and choose among them. Each is there `trials` times in a row."""
    table = _renamed(reading.table, choice.rename)
    if not len(table):
        raise UsageError("The dataset has no rows.")
    id_column = _id_column(table, choice.id)
    if id_column:
        _check_ids(table.column(id_column)[::trials], id_column, reading, trials)
    kept: Sequence[int] = range(len(table) // trials)
    for name, wanted in choice.where.items():
        cells = table.column(column_named(name, table, "where", name))[::trials]
        accepted = set(map(_comparable, wanted if isinstance(wanted, list) else [wanted]))
        kept = [index for index in kept if _comparable(cells[index]) in accepted]
        if not kept:
            hint = suggest(as_text(wanted), dict.fromkeys(map(as_text, cells)))
            raise UsageError(f'No row is left where "{name}" is {wanted!r}.{hint}', ("where", name))
    if choice.sample:
        keys = row_keys(table.batches, table.columns, id_column, trials)
        kept = sorted(shuffled(kept, keys, choice.seed)[: _count(choice.sample, len(kept))])
    kept = kept[: choice.limit]
    if len(kept) * trials < len(table):
        table = table.take([index * trials + trial for index in kept for trial in range(trials)])
    return Dataset(table, id_column, source, tuple(reading.notes), trials, choice.seed)


def shuffled(indices: Sequence[int], keys: Sequence[str], seed: int) -> list[int]:
    """A random order that depends on the rows, not their places, so added rows disturb it least."""
    return sorted(indices, key=lambda index: digest([seed, keys[index]]))


def key_columns(columns: Sequence[str], id_column: str | None) -> list[str]:
    """What tells rows apart: the id, else the input, else all fields but the output."""
    fields = usual_fields(columns)
    if id_column or "input" in fields:
        return [id_column or fields["input"]]
    made = {*TARGET_COLUMNS, "row_id", "trial", "recorded_output", fields.get("output")}
    return sorted((name for name in columns if name not in made), key=folded)


def row_keys(batches: Any, columns: Sequence[str], id_column: str | None, trials: int) -> list[str]:
    """A key for each row that is the same in every run. Rows that are alike are numbered.

    `batches` gives the named columns a batch at a time.
    """
    names = key_columns(columns, id_column)

    def cells() -> Iterator[tuple[Any, ...]]:
        for batch in batches(names or columns[:1]):
            yield from zip(*(map(as_text, cells) for cells in batch.values()), strict=True)

    keys: list[str] = []
    seen: dict[str, int] = {}
    for line, row in enumerate(cells()):
        if line % trials == 0:
            key = row[0] if id_column and _PLAIN_ID.fullmatch(row[0]) else digest(row)[:16]
            seen[key] = number = seen.get(key, 0) + 1
            keys.append(key if number == 1 else f"{key}-{number}")
    return keys


def column_named(name: str, table: Table, *key: str | int) -> str:
    """The column that a setting names."""
    found = candidates(name, table.columns)
    if len(found) != 1:
        raise UsageError(f'The rows have no column "{name}".{suggest(name, table.columns)}', key)
    return found[0]


def _renamed(table: Table, rename: Mapping[str, str]) -> Table:
    names = {column_named(old, table, "rename", old): new for old, new in rename.items()}
    for old, new in names.items():
        if (new in table.columns and new not in names) or list(names.values()).count(new) > 1:
            message = f'Renaming "{old}" would make two columns called "{new}".'
            raise UsageError(message, ("rename", old))
    return table.renamed(names)


def _id_column(table: Table, choice: str | bool | None) -> str | None:
    if isinstance(choice, str):
        return column_named(choice, table, "id")
    found = candidates("id", table.columns) if choice is not False else []
    return found[0] if found and any(map(as_text, table.column(found[0]))) else None


def _check_ids(cells: list[Any], column: str, reading: Reading, trials: int) -> None:
    first_at: dict[str, int] = {}
    for index, text in enumerate(map(as_text, cells)):
        earlier = first_at.setdefault(text, index)
        if earlier != index or not text.strip():
            there = reading.locate(earlier * trials)
            fault = f'"{text}" is a duplicate of the one at {there}' if text.strip() else "is empty"
            raise UsageError(
                f"{reading.locate(index * trials)}: the id {fault}. Each row needs its own "
                f'"{column}"; or set the dataset\'s `id` to another column, or to false.'
            )


def _comparable(value: Any) -> str:
    """CSV cells are text, so `year: 2024` and `ok: true` must match "2024" and "TRUE"."""
    text = as_text(value).strip()
    return text.lower() if text.lower() in ("true", "false") else text


def _count(sample: float, rows: int) -> int:
    return max(1, round(sample * rows if sample < 1 else sample))
