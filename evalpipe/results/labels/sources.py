"""People's labels for a run, from a label set, a column, or a mapping by row id."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalpipe.core.columns import candidates
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.values import as_label, as_text, plain
from evalpipe.results.labels.pairs import Labelled, labelled_in, pair_hashes
from evalpipe.results.labels.sampling import random_sample
from evalpipe.results.labels.store import LabelSet, set_names
from evalpipe.results.run import Run


@dataclass
class People:
    """What people said of some rows. Without `trials`, a label is of a row with all its trials."""

    source: str
    rows: NDArray[np.intp]
    trials: NDArray[np.intp] | None
    texts: list[str]
    is_random: NDArray[np.bool_]
    notes: list[str] = field(default_factory=list)


def people_of(run: Run, labels: Any, outputs: str | Path | None) -> People:
    if not isinstance(labels, str):
        return _of_mapping(run, labels, outputs)
    sets, columns = set_names(outputs), run.reader("rows").columns
    found = candidates(labels, columns)
    if labels in sets:
        people = of_labelled(
            run, labels, labelled_in(run, LabelSet(labels, outputs).by_pair()), outputs
        )
        if found:
            people.notes.append(f'using the label set "{labels}", and not the column of that name')
        return people
    if not found:
        hint = suggest(labels, [*sets, *run.summary["columns"]])
        raise UsageError(f'There is no label set "{labels}", and the run has no such column.{hint}')
    cells = run.reader("rows").read(found[:1])[found[0]][:: run.n_trials]
    texts = {row: text for row, cell in enumerate(cells) if (text := as_text(cell).strip())}
    return People(
        labels,
        np.array(list(texts), np.intp),
        None,
        list(texts.values()),
        np.ones(len(texts), bool),
    )


def of_labelled(run: Run, name: str, found: Labelled, outputs: str | Path | None) -> People:
    """Trials of one row that have the same output count once."""
    drawn = random_sample(run, found, outputs)
    distinct: dict[tuple[int, int], int] = {}
    for sample in [*drawn, *found.labels]:
        distinct.setdefault((sample // run.n_trials, int(pair_hashes(run)[sample])), sample)
    samples = np.array(sorted(distinct.values()), np.intp)
    texts = [found.labels[sample] for sample in samples.tolist()]
    rows, trials = np.divmod(samples, run.n_trials)
    people = People(name, rows, trials, texts, np.isin(samples, drawn))
    if found.disputed:
        people.notes.append(
            f"rows left out because people are evenly split: {len(found.disputed):,}"
        )
    return people


def _of_mapping(run: Run, labels: Any, outputs: str | Path | None) -> People:
    if not hasattr(labels, "items") or hasattr(labels, "columns"):
        raise UsageError("The labels should be a name, or a Series or a dict by row id.")
    rows = {row_id: row for row, row_id in enumerate(run.ids)}
    texts: dict[int, str] = {}
    for key, value in labels.items():
        if (row := rows.get(as_text(plain(key)), rows.get(as_label(plain(key))))) is None:
            raise UsageError(f'The labels have the row id "{key}", which the run does not have.')
        is_blank = isinstance(value, float) and math.isnan(value)
        if (
            not is_blank
            and (text := as_label(plain(value)))
            and texts.setdefault(row, text) != text
        ):
            raise UsageError(f'The labels have two different ones for the row "{key}".')
    samples = {row * run.n_trials + n: texts[row] for row in texts for n in range(run.n_trials)}
    drawn = np.array(
        random_sample(run, Labelled(samples, made_here=set(samples)), outputs), np.intp
    )
    places = np.array(list(texts), np.intp)
    return People(
        "the labels", places, None, list(texts.values()), np.isin(places, drawn // run.n_trials)
    )
