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
from evalpipe.results.labels.words import Vocabulary, mapped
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
    sample_has_gaps: bool = False
    """Whether a random sample was drawn of which too few rows have a label."""
    split_in_sample: int = 0
    """How many rows of the random sample are left out, since people are evenly split."""
    is_from_column: bool = False
    """Nothing then records how the rows were chosen."""


def people_of(run: Run, labels: Any, vocabulary: Vocabulary, outputs: str | Path | None) -> People:
    if not isinstance(labels, str):
        return _of_mapping(run, labels, vocabulary, outputs)
    sets = set_names(outputs)
    found = candidates(labels, run.reader("rows").columns)
    if labels in sets:
        labelled = labelled_in(run, LabelSet(labels, outputs).by_pair())
        people = of_labelled(run, labels, labelled, vocabulary, outputs)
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
        mapped(texts.values(), vocabulary.mapping),
        np.ones(len(texts), bool),
        is_from_column=True,
    )


def of_labelled(
    run: Run, name: str, found: Labelled, vocabulary: Vocabulary, outputs: str | Path | None
) -> People:
    """Where people differ the majority counts. Trials of a row with the same output count once."""
    majorities = {sample: vocabulary.majority(votes) for sample, votes in found.votes.items()}
    decided = {sample: text for sample, text in majorities.items() if text is not None}
    split_rows = {sample // run.n_trials for sample in majorities if sample not in decided}
    if split_rows and not decided:
        used = sorted({vote for votes in found.votes.values() for vote in votes})
        raise UsageError(
            f'People are evenly split on every row that has labels in "{name}" '
            f"({len(split_rows):,} in all). Their words are {', '.join(used[:10])}. If some of "
            "those mean the same, add --map WORD=LABEL. If not, another person's labels can decide."
        )
    random = random_sample(run, found, outputs)
    drawn = [sample for sample in random.samples if sample in decided]
    distinct: dict[tuple[int, int], int] = {}
    for sample in [*drawn, *decided]:
        distinct.setdefault((sample // run.n_trials, int(pair_hashes(run)[sample])), sample)
    samples = np.array(sorted(distinct.values()), np.intp)
    texts = [decided[sample] for sample in samples.tolist()]
    rows, trials = np.divmod(samples, run.n_trials)
    people = People(name, rows, trials, texts, np.isin(samples, drawn))
    people.sample_has_gaps = random.has_gaps
    people.split_in_sample = len(random.samples) - len(drawn)
    if split_rows:
        people.notes.append(f"rows left out because people are evenly split: {len(split_rows):,}")
    if found.unmatched == 1:
        people.notes.append("1 label is of an output that this run does not have")
    elif found.unmatched:
        people.notes.append(
            f"{found.unmatched:,} labels are of outputs that this run does not have"
        )
    return people


def _of_mapping(
    run: Run, labels: Any, vocabulary: Vocabulary, outputs: str | Path | None
) -> People:
    if not hasattr(labels, "items") or hasattr(labels, "columns"):
        raise UsageError("The labels should be a name, or a Series or a dict by row id.")
    rows = {row_id: row for row, row_id in enumerate(run.ids)}
    texts: dict[int, str] = {}
    for key, value in labels.items():
        if (row := rows.get(as_text(plain(key)), rows.get(as_label(plain(key))))) is None:
            raise UsageError(f'The labels have the row id "{key}", which the run does not have.')
        if isinstance(value, float) and math.isnan(value):
            continue
        text = as_label(plain(value))
        if text and texts.setdefault(row, text) != text:
            raise UsageError(f'The labels have two different ones for the row "{key}".')
    votes = {sample: [texts[sample // run.n_trials]] for sample in run.lines(list(texts))}
    random = random_sample(run, Labelled(votes, made_in={run.id: set(votes)}), outputs)
    places = np.array(list(texts), np.intp)
    is_random = np.isin(places, [sample // run.n_trials for sample in random.samples])
    said = mapped(texts.values(), vocabulary.mapping)
    return People("the labels", places, None, said, is_random, sample_has_gaps=random.has_gaps)
