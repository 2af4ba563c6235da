"""A label belongs to an input and an output. This finds a run's samples that have the same."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from evalpipe.core.table import Batch, size_of
from evalpipe.core.values import as_text, composed
from evalpipe.results.labels.store import Label
from evalpipe.results.run import Run

_hashes: WeakKeyDictionary[Run, NDArray[np.uint64]] = WeakKeyDictionary()


def _columns(run: Run) -> tuple[list[str], str | None]:
    """Those of the input, and that of the output. With no input, all the others stand for it."""
    fields, summary = run.summary["fields"], run.summary
    output = fields.get("output")
    others = [name for name in summary["columns"] if name not in (output, summary["id_column"])]
    return [fields["input"]] if "input" in fields else sorted(others), output


def _texts(run: Run, batch: Batch) -> Iterator[tuple[str, str]]:
    inputs, output = _columns(run)
    blank = [None] * size_of(batch)
    asked = batch[inputs[0]] if len(inputs) == 1 else blank
    if len(inputs) > 1:
        cells = zip(*(batch[name] for name in inputs), strict=True)
        asked = [dict(zip(inputs, own, strict=True)) for own in cells]
    return zip(map(as_text, asked), map(as_text, batch.get(output or "", blank)), strict=True)


def _hash(asked: str, answer: str) -> int:
    text = composed(f"{asked.strip()}\0{answer.strip()}").replace("\r\n", "\n")
    return xxh3_64_intdigest(text.encode())


def pair_hashes(run: Run) -> NDArray[np.uint64]:
    """That of each sample."""
    if run not in _hashes:
        inputs, output = _columns(run)
        batches = run.reader("rows").batches(["trial", *inputs, output or ""])
        pairs = (pair for batch in batches for pair in _texts(run, batch))
        _hashes[run] = np.fromiter((_hash(*pair) for pair in pairs), np.uint64)
    return _hashes[run]


def new_labels(run: Run, samples: Sequence[int], texts: Sequence[str]) -> list[Label]:
    """A label with each text, for these samples of a run."""
    batch = run.reader("rows").take(samples)
    places = zip(batch["row_id"], batch["trial"], strict=True)
    return [
        Label(f"{_hash(*pair):016x}", text, run.id, row_id, trial, *pair)
        for pair, text, (row_id, trial) in zip(_texts(run, batch), texts, places, strict=True)
    ]


@dataclass
class Labelled:
    """The samples of a run that have a label, by their place in rows.parquet.

    Where people differ the majority counts, and a sample on which they are tied is `disputed`.
    """

    labels: dict[int, str] = field(default_factory=dict)
    disputed: set[int] = field(default_factory=set)
    made_here: set[int] = field(default_factory=set)
    """Those that were labelled in this very run."""
    queued: int = 0
    """How far into this run's random order anyone has labelled in the app."""


def labelled_in(run: Run, by_pair: Mapping[str, list[Label]]) -> Labelled:
    found = Labelled()
    if not by_pair:
        return found
    hashes = pair_hashes(run)
    wanted = np.array([int(pair, 16) for pair in by_pair], np.uint64)
    samples = np.flatnonzero(np.isin(hashes, wanted)).tolist()
    batch = run.reader("rows").take(samples, ["row_id", "target_error"])
    errors = batch.get("target_error") or [None] * len(samples)
    for sample, row_id, error in zip(samples, batch["row_id"], errors, strict=True):
        if error:
            continue
        labels = by_pair[f"{hashes[sample]:016x}"]
        if (text := majority(labels, row_id)) is None:
            found.disputed.add(sample)
        else:
            found.labels[sample] = text
        for label in labels:
            if label.run == run.id and label.row_id == row_id:
                found.made_here.add(sample)
                found.queued = max(
                    found.queued, 0 if label.position is None else label.position + 1
                )
    return found


def for_row(labels: list[Label], row_id: str) -> list[Label]:
    """Each person's label of a pair. Of those in several rows, this row's counts."""
    ordered = sorted(labels, key=lambda label: label.row_id == row_id)
    return list({label.who: label for label in ordered}.values())


def majority(labels: list[Label], row_id: str) -> str | None:
    votes = Counter(label.label for label in for_row(labels, row_id)).most_common(2)
    return None if len(votes) == 2 and votes[0][1] == votes[1][1] else votes[0][0]
