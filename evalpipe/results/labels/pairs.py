"""A label belongs to an input and an output. This finds a run's samples that have the same."""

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
    fields = run.summary["fields"]
    output = fields.get("output")
    if "input" in fields:
        return [fields["input"]], output
    return sorted(set(run.summary["columns"]) - {output, run.summary["id_column"]}), output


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
    """For each sample, the hash of its input and output."""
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
    """What people said of the samples of a run, by each sample's place in rows.parquet."""

    votes: dict[int, list[str]] = field(default_factory=dict)
    """Each person's label."""
    made_in: dict[str, set[int]] = field(default_factory=dict)
    """For a run's id, the samples that were labelled in that very run."""
    queued: dict[str, int] = field(default_factory=dict)
    """For a run's id, how far into its random order anyone has labelled in the app."""
    unmatched: int = 0
    """How many labels are of outputs that the run does not have."""


def labelled_in(run: Run, by_pair: Mapping[str, list[Label]]) -> Labelled:
    found = Labelled()
    if not by_pair:
        return found
    hashes = pair_hashes(run)
    wanted = np.array([int(pair, 16) for pair in by_pair], np.uint64)
    samples = np.flatnonzero(np.isin(hashes, wanted)).tolist()
    batch = run.reader("rows").take(samples, ["row_id", "target_error"])
    errors = batch.get("target_error") or [None] * len(samples)
    unmatched = set(by_pair)
    for sample, row_id, error in zip(samples, batch["row_id"], errors, strict=True):
        if error:
            continue
        pair = f"{hashes[sample]:016x}"
        unmatched.discard(pair)
        found.votes[sample] = [label.label for label in for_row(by_pair[pair], row_id)]
        for label in by_pair[pair]:
            if label.row_id != row_id:
                continue
            found.made_in.setdefault(label.run, set()).add(sample)
            if label.position is not None:
                found.queued[label.run] = max(found.queued.get(label.run, 0), label.position + 1)
    found.unmatched = sum(len(by_pair[pair]) for pair in unmatched)
    return found


def for_row(labels: list[Label], row_id: str) -> list[Label]:
    """Each person's label of a pair. If someone labelled it in several rows, this row's counts."""
    ordered = sorted(labels, key=lambda label: label.row_id == row_id)
    return list({label.who: label for label in ordered}.values())
