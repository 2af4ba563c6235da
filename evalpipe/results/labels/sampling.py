"""A run's random order for labelling, and which of its labels are a random sample.

The order is fixed by the run's id. A sheet and the app's queue both take it from its start.
A random sample of one run is also one of any run that has the very same inputs and outputs.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from evalpipe.core.errors import UsageError
from evalpipe.core.files import outputs_folder, published
from evalpipe.core.values import digest, dumps, loads
from evalpipe.results.labels.pairs import Labelled, pair_hashes
from evalpipe.results.labels.store import FORMAT, labels_folder
from evalpipe.results.run import Run
from evalpipe.results.store import open_run

_LEAST_ANSWERED = 0.8
"""The share of a sample that must have a label, since the rows that people pass over may differ."""
FEWEST = 5
"""How many labels of a random sample a corrected mean needs."""


def random_order(run: Run, run_id: str | None = None) -> NDArray[np.intp]:
    """One sample of each row, by its place in rows.parquet. Those with no output are left out.

    With `run_id`, it is the order of that run, which has the same samples.
    """
    rng = np.random.default_rng(int(digest(run_id or run.id), 16))
    rows = run.summary["rows"]
    order = rng.permutation(rows) * run.n_trials + rng.integers(run.n_trials, size=rows)
    reader = run.reader("rows")
    for cells in reader.read(["target_error", "trial_missing"]).values():
        order = order[~np.array(list(map(bool, cells)))[order]]
    return order


def _draws(outputs: str | Path | None) -> Path:
    """Where the sizes of drawn sheets are recorded, in a folder for each run."""
    return labels_folder(outputs) / ".samples"


def note_drawn(run: Run, rows: int, outputs: str | Path | None) -> None:
    """Record that a sheet has the first `rows` of the order."""
    with published(_draws(outputs) / run.id / f"{rows}.json") as draft:
        draft.write_bytes(dumps({"format": FORMAT, "rows": rows}))


@dataclass(frozen=True)
class RandomSample:
    """The labelled samples that were drawn at random, at most one for each row."""

    samples: list[int]
    has_gaps: bool
    """Whether some were drawn of which too few have a label."""


def random_sample(run: Run, found: Labelled, outputs: str | Path | None) -> RandomSample:
    """The labelled samples from this run's order, and that of each run with the same outputs."""
    run_ids = [run.id, *_alike(run, found, outputs)]
    made_here = {sample for run_id in run_ids for sample in found.made_in.get(run_id, ())}
    by_row: dict[int, int] = {}
    has_gaps = False
    for run_id in run_ids:
        sheets = (_draws(outputs) / run_id).glob("*.json")
        sizes = [loads(file.read_bytes())["rows"] for file in sheets]
        size = max([found.queued.get(run_id, 0), *sizes])
        drawn = random_order(run, run_id)[:size].tolist()
        if sum(sample in found.votes for sample in drawn) < _LEAST_ANSWERED * len(drawn):
            has_gaps = True
        for sample in _worked_through(drawn, found, made_here):
            by_row.setdefault(sample // run.n_trials, sample)
    return RandomSample(list(by_row.values()), has_gaps)


def _worked_through(drawn: list[int], found: Labelled, made_here: set[int]) -> list[int]:
    """The labelled samples among the start of an order that someone has worked through.

    That stretch ends at a label made on these outputs, or has no gap. Labels that were picked by
    hand, or that cover only the outputs that another run shares, do not make one.
    """
    count = length = 0
    for position, sample in enumerate(drawn, 1):
        count += sample in found.votes
        is_worked_through = sample in made_here and count >= _LEAST_ANSWERED * position
        if is_worked_through or count == position:
            length = position
    return [sample for sample in drawn[:length] if sample in found.votes]


def _alike(run: Run, found: Labelled, outputs: str | Path | None) -> list[str]:
    """The ids of the other runs that were sampled, and have the same inputs and outputs."""
    sampled = {*found.queued, *(folder.name for folder in _draws(outputs).glob("*"))} - {run.id}
    root = outputs_folder(outputs).resolve()
    alike = []
    for summary in sorted(root.glob("*/*/summary.json")):
        if summary.parent.name not in sampled or not summary.resolve().is_relative_to(root):
            continue
        with suppress(UsageError):  # a run that can't be read is not known to be alike
            other = open_run(summary.parent)
            is_as_large = other.summary["rows"] == run.summary["rows"]
            if is_as_large and _stored_fingerprint(summary.parent) == _fingerprint(run):
                alike.append(other.id)
    return alike


def _fingerprint(run: Run) -> int:
    return xxh3_64_intdigest(pair_hashes(run).tobytes())


@lru_cache(256)
def _stored_fingerprint(folder: Path) -> int:
    """The app asks after every label, and a stored run never changes."""
    return _fingerprint(open_run(folder))
