"""Recorded trials: the lines of a file that share an id become the trials of one row."""

from collections.abc import Sequence
from typing import Any

from evalpipe.core.columns import MISSING_TRIAL
from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch, Table, size_of
from evalpipe.core.values import as_label, as_text
from evalpipe.data.readers.reading import Reading

_MOST_PADDING = 20
"""The most that the table may grow, as a factor, when every row is padded to the same trials."""


def group_trials(
    table: Table, lines: Sequence[int], id_column: str, trial_column: str, reading: Reading
) -> list[list[int]]:
    """For each id, in the order in which they come, its lines in the order of their trials."""
    ids = table.column(id_column)
    trials = table.column(trial_column)
    rows: dict[str, dict[str, int]] = {}
    for line in lines:
        row_id = as_text(ids[line])
        trial = as_label(trials[line])
        for column, text in ((id_column, row_id), (trial_column, trial)):
            if not text.strip():
                raise UsageError(f'{reading.locate(line)}: "{column}" is empty.')
        if (earlier := rows.setdefault(row_id, {}).setdefault(trial, line)) != line:
            raise UsageError(
                f'{reading.locate(line)}: trial {trial} of "{row_id}" is a duplicate of the one at '
                f"{reading.locate(earlier)}. If the file has several systems, pick one by `where`."
            )
    return [[own[trial] for trial in sorted(own, key=_order)] for own in rows.values()]


def _order(trial: str) -> tuple[Any, ...]:
    return (0, int(trial)) if trial.isdecimal() else (1, trial)


def as_samples(table: Table, rows: list[list[int]], id_column: str) -> tuple[Table, int]:
    """The table as a run's samples, and the number of trials. Those that a row lacks are marked."""
    trials = max(map(len, rows))
    if trials * len(rows) > _MOST_PADDING * sum(map(len, rows)) + 10_000:
        raise UsageError(
            f"One row has {trials:,} trials, and most have far fewer. Is `id` the right column?",
            ("trial",),
        )
    lines = [own[min(trial, len(own) - 1)] for own in rows for trial in range(trials)]
    is_missing = [trial >= len(own) for own in rows for trial in range(trials)]
    names = {name: f"data_{name}" for name in ("row_id", "trial")}
    samples = Table()
    for batch in table.take(lines).batches():
        places = range(len(samples), len(samples) + size_of(batch))
        made: Batch = {
            "row_id": list(map(as_text, batch[id_column])),
            "trial": [n % trials for n in places],
        }
        gaps = is_missing[places.start : places.stop]
        if any(gaps):
            batch = {
                name: [None if is_gap else cell for cell, is_gap in zip(cells, gaps, strict=True)]
                for name, cells in batch.items()
            } | {id_column: batch[id_column], MISSING_TRIAL: gaps}
        samples.add(made | {names.get(name, name): cells for name, cells in batch.items()})
    return samples, trials
