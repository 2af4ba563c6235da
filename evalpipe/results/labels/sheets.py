"""Labels by way of a spreadsheet: a sample to fill in, and its import."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evalpipe.core.columns import folded
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.table import Batch, Table, rows_of
from evalpipe.core.transcripts import transcript
from evalpipe.core.values import as_label, as_text, composed, preview
from evalpipe.data.readers.sources import read_files
from evalpipe.results.labels import words
from evalpipe.results.labels.pairs import new_labels
from evalpipe.results.labels.sampling import random_order
from evalpipe.results.labels.store import Label, LabelSet
from evalpipe.results.run import Run

_COMPARED = 30_000
"""Characters of an output that are sure to fit in a sheet's cell."""
_RESPELT = re.compile(r"(?=.*\d).{1,24}|true|false", re.IGNORECASE)
"""Outputs that a spreadsheet may rewrite, as a number, a date or a truth value."""


def sample_sheet(run: Run, rows: int) -> Table:
    """The start of the run's random order, with no scores."""
    samples = random_order(run)[:rows].tolist()
    if not samples:
        raise UsageError(f"The run {run.id} has no output to label.")
    batch, fields = run.reader("rows").take(samples), run.summary["fields"]
    sheet: Batch = {"row_id": batch["row_id"]}
    if run.n_trials > 1:
        sheet["trial"] = batch["trial"]
    sheet["input"] = [label.input for label in new_labels(run, samples, [""] * len(samples))]
    for role in ("output", "expected", "context"):
        if role in fields or role == "output":
            sheet[role] = list(map(_readable, batch.get(fields.get(role, ""), [""] * len(samples))))
    return Table([sheet | {"label": [None] * len(samples), "note": [None] * len(samples)}])


def _readable(cell: Any) -> str:
    try:
        return as_text(transcript(cell))
    except Exception:  # a malformed conversation is shown as the data that it is
        return as_text(cell)


def read_sheet(
    run: Run, path: Path, label_set: LabelSet, mapping: Mapping[str, str], choices: Sequence[str]
) -> tuple[list[Label], int]:
    """Its labels, and how many lines have none. Anything wrong raises, and names its line."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    reading = read_files([path])
    table = reading.table.renamed({name: folded(name) for name in reading.table.columns})
    for name in ("row_id", "label"):
        if name not in table.columns:
            raise UsageError(f'{path} has no column "{name}".{suggest(name, table.columns)}')
    known = [*choices, *(label for name in run.metrics for label in words.choices_of(run, name))]
    reader = _LineReader(run, [*known, *(each.label for each in label_set.labels())], mapping)
    lines = [line for batch in table.batches() for line in rows_of(batch)]
    read: dict[int, tuple[int, str]] = {}
    for index, line in enumerate(lines):
        if not as_text(line["label"]).strip():
            continue
        try:
            sample, text = reader.sample(line), reader.label(line)
            earlier, other = read.setdefault(sample, (index, text))
            if other != text:
                raise UsageError(f'this row has the label "{other}" at {reading.locate(earlier)}.')
        except UsageError as error:
            raise UsageError(f"{reading.locate(index)}: {error} Nothing was imported.") from None
    if not read:
        raise UsageError(f'{path} has nothing in its column "label".')
    labels = new_labels(run, list(read), [label for _, label in read.values()])
    outputs = run.reader("rows").take(list(read)).get(run.summary["fields"].get("output", ""))
    for number, (label, (index, _)) in enumerate(zip(labels, read.values(), strict=True)):
        label.note = as_text(lines[index].get("note")).strip()
        if (
            outputs
            and "output" in lines[index]
            and not _is_same(lines[index]["output"], outputs[number])
        ):
            raise UsageError(
                f"{reading.locate(index)}: the output is not that of row {label.row_id} in the run "
                f'{run.id}, which is "{preview(label.output)}". Is the sheet from another run? '
                "If not, delete its column `output`. Nothing was imported."
            )
    return labels, sum(not as_text(line["label"]).strip() for line in lines)


def _is_same(cell: Any, output: Any) -> bool:
    def bare(text: str) -> str:
        return "".join(composed(text[:_COMPARED]).split()).lstrip("'")[: _COMPARED // 2]

    forms = {bare(_readable(output)), bare(as_text(output))}
    return bare(as_text(cell)) in forms or bool(_RESPELT.fullmatch(as_text(output)))


class _LineReader:
    """The reader of a line's row and label."""

    def __init__(self, run: Run, known: list[str], mapping: Mapping[str, str]) -> None:
        self.run = run
        self.mapping = mapping
        self.known = {label.casefold(): label for label in reversed(known)}
        self.rows = {row_id: row for row, row_id in enumerate(run.ids)}

    def sample(self, line: dict[str, Any]) -> int:
        typed, trials = as_text(line["row_id"]), self.run.n_trials
        forms = (typed, as_label(line["row_id"]), typed.removeprefix("'"))
        if (row := next((self.rows[form] for form in forms if form in self.rows), None)) is None:
            raise UsageError(f'the run {self.run.id} has no row "{typed}".')
        trial = as_label(line.get("trial")) or ("0" if trials == 1 else "")
        if not trial.isdecimal() or int(trial) >= trials:
            raise UsageError(f'"trial" should be from 0 to {trials - 1}, not "{trial}".')
        return row * trials + int(trial)

    def label(self, line: dict[str, Any]) -> str:
        (text,) = words.mapped([as_label(line["label"])], self.mapping)
        if text.casefold() in self.known:
            return self.known[text.casefold()]
        if not math.isnan(words.number_of(text)):
            return text.lower()
        options = sorted(set(self.known.values()) | {"yes", "no"})
        raise UsageError(
            f'the label "{text}" is unknown.{suggest(text, options)} To map a word, add '
            f"--map {text}=LABEL; to allow it as it is, --choices."
        )
