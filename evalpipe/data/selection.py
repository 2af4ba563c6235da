"""From rows as read to a dataset: names, ids, and the choice of rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from pydantic import Field

from evalpipe.core.columns import TARGET_COLUMNS, candidates, folded, usual_fields
from evalpipe.core.dataset import Dataset
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.settings import Strict
from evalpipe.core.table import Batch, Table
from evalpipe.core.values import as_label, as_text, composed, digest
from evalpipe.data.readers.reading import Reading
from evalpipe.data.trials import as_samples, group_trials

Batches = Callable[[Sequence[str]], Iterator[Batch]]

_PLAIN_ID = re.compile(r"[\w.:/#-]{1,64}", re.ASCII)
"""Any other id may be a row's text, which a baseline must not hold."""


class Selection(Strict):
    """A choice of rows, applied in this order: rename, id, where, trial, sample, limit."""

    id: str | bool | None = Field(
        default=None,
        description="The column of distinct ids. Default: `id`, if there is one; false: none.",
    )
    trial: str | None = Field(
        default=None, description="The column that tells apart the recorded trials of one id."
    )
    rename: dict[str, str] = Field(
        default={}, description="A column's name in the data: its new name."
    )
    where: dict[str, Any] = Field(
        default={}, description="A column: the value, or values, to keep."
    )
    sample: int | float | None = Field(
        default=None, gt=0, description="Rows to draw, or a share up to 1.0."
    )
    seed: int = Field(default=0, description="Of `sample`, and of the order under --until-decided.")
    limit: int | None = Field(default=None, ge=1, description="Keep the first rows only.")


def select(reading: Reading, choice: Selection, source: dict[str, Any], trials: int = 1) -> Dataset:
    """Check the rows and choose among them. Each row has `trials` consecutive lines."""
    table = _renamed(reading.table, choice.rename)
    if not len(table):
        raise UsageError("The dataset has no rows.")
    id_column = _id_column(table, choice.id)
    if id_column and not choice.trial:
        _check_ids(table.column(id_column)[::trials], id_column, reading, trials)
    kept: Sequence[int] = range(len(table) // trials)
    for name, wanted in choice.where.items():
        cells = table.column(column_named(name, table, "where", name))[::trials]
        accepted = set(map(as_label, wanted if isinstance(wanted, list) else [wanted]))
        kept = [index for index in kept if as_label(cells[index]) in accepted]
        if not kept:
            hint = suggest(as_text(wanted), dict.fromkeys(map(as_text, cells)))
            raise UsageError(f'No row is left where "{name}" is {wanted!r}.{hint}', ("where", name))
    if choice.trial:
        if not id_column or "run" in source:
            message = (
                "`trial` needs a file or rows, and an `id` that a row's trials have in common."
            )
            raise UsageError(message, ("trial",))
        trial_column = column_named(choice.trial, table, "trial")
        rows = group_trials(table, kept, id_column, trial_column, reading)
        table, trials = as_samples(table, rows, id_column)
        id_column = f"data_{id_column}" if id_column == "row_id" else id_column
        kept = range(len(rows))
        if short := sum(len(lines) < trials for lines in rows):
            reading.notes.append(
                f"{short:,} of {len(rows):,} rows have fewer than {trials} recorded trials. "
                "The trials that they lack count as skipped."
            )
    if choice.sample:
        keys = row_keys(table.batches, table.columns, id_column, trials)
        kept = sorted(shuffled(kept, keys, choice.seed)[: _count(choice.sample, len(kept))])
    kept = kept[: choice.limit]
    if len(kept) * trials < len(table):
        table = table.take([index * trials + trial for index in kept for trial in range(trials)])
    has_samples = bool(choice.trial) or "run" in source
    notes = [*reading.notes, reading.advice] if reading.nested else reading.notes
    return Dataset(
        table,
        id_column,
        source,
        notes=tuple(notes),
        trials=trials,
        seed=choice.seed,
        has_samples=has_samples,
        advice=reading.advice,
        nested=reading.nested,
    )


def shuffled(indices: Sequence[int], keys: Sequence[str], seed: int) -> list[int]:
    """A random order that depends on the rows, not their places, so added rows disturb it least."""
    return sorted(indices, key=lambda index: digest([seed, keys[index]]))


def row_keys(
    batches: Batches, columns: Sequence[str], id_column: str | None, trials: int
) -> list[str]:
    """A key for each row that is the same in every run: its id, else a hash of its input.

    Rows with no input, or the same one, go by all their fields but the output. Those that are
    alike in every way are numbered. `batches` gives the named columns a batch at a time.
    """

    def cells(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
        as_texts = ([map(as_text, column) for column in batch.values()] for batch in batches(names))
        rows = chain.from_iterable(zip(*texts, strict=True) for texts in as_texts)
        return islice(rows, 0, None, trials)

    if id_column:
        return [key if _PLAIN_ID.fullmatch(key) else _hash([key]) for (key,) in cells([id_column])]
    fields = usual_fields(columns)
    made = {*TARGET_COLUMNS, "row_id", "trial", "recorded_output", fields.get("output")}
    own = sorted((name for name in columns if name not in made), key=folded) or list(columns[:1])
    keys = list(map(_hash, cells([fields["input"]] if "input" in fields else own)))
    if len(set(keys)) < len(keys):
        counts = Counter(keys)
        seen = Counter[str]()
        for index, row in enumerate(cells(own)):
            if counts[keys[index]] > 1:
                key = _hash(row)
                seen[key] += 1
                keys[index] = f"{key}-{seen[key]}"
    return keys


def input_keys(batches: Batches, columns: Sequence[str], trials: int) -> list[str | None] | None:
    """A short hash of each row's input, if the rows have that column. A blank input has none."""
    if not (column := usual_fields(columns).get("input")):
        return None
    cells = chain.from_iterable(batch[column] for batch in batches([column]))
    texts = (composed(as_text(cell)).strip() for cell in islice(cells, 0, None, trials))
    return [digest(text.replace("\r\n", "\n"))[:8] if text else None for text in texts]


def _hash(texts: Sequence[str]) -> str:
    return digest(texts)[:16]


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
            has_trials = text.strip() and candidates("trial", reading.table.columns)
            hint = " If these are recorded trials, add `trial: trial`." if has_trials else ""
            raise UsageError(
                f"{reading.locate(index * trials)}: the id {fault}. Each row needs its own "
                f'"{column}"; or set the dataset\'s `id` to another column, or to false.{hint}'
            )


def _count(sample: float, rows: int) -> int:
    is_share = isinstance(sample, float) and sample <= 1
    return max(1, round(sample * rows if is_share else sample))
