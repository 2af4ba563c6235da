"""A random sample of a run, as a sheet for people to fill in."""

from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch, Table
from evalpipe.core.transcripts import transcript
from evalpipe.core.values import as_text
from evalpipe.results.labels.pairs import new_labels
from evalpipe.results.labels.sampling import random_order
from evalpipe.results.run import Run


def sample_sheet(run: Run, rows: int) -> Table:
    """The start of the run's random order, with no scores."""
    samples = random_order(run)[:rows].tolist()
    if not samples:
        raise UsageError(f"The run {run.id} has no output to label.")
    batch = run.reader("rows").take(samples)
    fields = run.summary["fields"]
    sheet: Batch = {"row_id": batch["row_id"]}
    if run.n_trials > 1:
        sheet["trial"] = batch["trial"]
    sheet["input"] = [label.input for label in new_labels(run, samples, [""] * len(samples))]
    for role in ("output", "expected", "context"):
        if role in fields or role == "output":
            sheet[role] = list(map(readable, batch.get(fields.get(role, ""), [""] * len(samples))))
    return Table([sheet | {"label": [None] * len(samples), "note": [None] * len(samples)}])


def readable(cell: Any) -> str:
    """A cell as a sheet shows it."""
    try:
        return as_text(transcript(cell))
    except Exception:  # a malformed conversation is shown as the data that it is
        return as_text(cell)
