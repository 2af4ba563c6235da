"""A run's random order for labelling, and which of its labels are a random sample.

The order is fixed by the run's id. A sheet and the app's queue both take it from its start.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evalpipe.core.files import published
from evalpipe.core.values import digest, dumps, loads
from evalpipe.results.labels.pairs import Labelled
from evalpipe.results.labels.store import FORMAT, labels_folder
from evalpipe.results.run import Run

_LEAST_ANSWERED = 0.8
"""The share of a sample that must have a label, since the rows that people pass over may differ."""
FEWEST = 5


def random_order(run: Run) -> NDArray[np.intp]:
    """One sample of each row, by its place in rows.parquet. Those with no output are left out."""
    rng, rows = np.random.default_rng(int(digest(run.id), 16)), run.summary["rows"]
    order = rng.permutation(rows) * run.n_trials + rng.integers(run.n_trials, size=rows)
    reader = run.reader("rows")
    for cells in reader.read(["target_error", "trial_missing"]).values():
        order = order[~np.array(list(map(bool, cells)))[order]]
    return order


def _draws(run: Run, outputs: str | Path | None) -> Path:
    return labels_folder(outputs) / ".samples" / run.id


def note_drawn(run: Run, rows: int, outputs: str | Path | None) -> None:
    """Record that a sheet has the first `rows` of the order."""
    with published(_draws(run, outputs) / f"{rows}.json") as draft:
        draft.write_bytes(dumps({"format": FORMAT, "rows": rows}))


def random_sample(run: Run, found: Labelled, outputs: str | Path | None) -> list[int]:
    """The labelled samples among the start of the order that someone has worked through.

    That stretch ends at a label made in this run, or has no gap. Labels that were picked by hand,
    or that cover only the outputs that another run shares, do not make one.
    """
    sheets = (loads(file.read_bytes())["rows"] for file in _draws(run, outputs).glob("*.json"))
    drawn = random_order(run)[: max(found.queued, *sheets, 0)].tolist()
    count = length = 0
    for position, sample in enumerate(drawn, 1):
        count += sample in found.labels or sample in found.disputed
        is_worked_through = sample in found.made_here and count >= _LEAST_ANSWERED * position
        if is_worked_through or count == position:
            length = position
    chosen = [sample for sample in drawn[:length] if sample in found.labels]
    return chosen if len(chosen) >= FEWEST else []
