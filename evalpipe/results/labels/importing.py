"""Reads the labels and notes of a filled sheet, and checks them against a run."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalpipe.core.columns import folded
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.table import rows_of
from evalpipe.core.values import as_label, as_text, composed, preview
from evalpipe.data.readers.advice import advice_as_options
from evalpipe.data.readers.files import FileOptions
from evalpipe.data.readers.reading import Reading
from evalpipe.data.readers.sources import read_files
from evalpipe.results.labels import words
from evalpipe.results.labels.pairs import new_labels
from evalpipe.results.labels.sheets import readable
from evalpipe.results.labels.store import Label, LabelSet, current_user
from evalpipe.results.run import Run
from evalpipe.results.store import list_runs

Line = dict[str, Any]

_NOTE_COLUMNS = ("note", "notes", "comment", "comments")
_OWN_COLUMNS = ("row_id", "trial", "label", "who", "when", "run")
_SHOWN_COLUMNS = ("input", "output", "expected", "context")
_MOST_MISTAKES = 10
_RECENT_RUNS = 20
_COMPARED = 30_000
"""Characters of an output that are sure to fit in a sheet's cell."""
_RESPELT = re.compile(r"(?=.*\d).{1,24}|true|false", re.IGNORECASE)
"""Outputs that a spreadsheet may rewrite, as a number, a date or a truth value."""


@dataclass(frozen=True)
class ImportOptions:
    """How a sheet is to be read. `choices` are labels to allow although no judge gives them."""

    file: FileOptions
    mapping: Mapping[str, str]
    choices: Sequence[str]
    who: str | None


@dataclass
class Sheet:
    """What a sheet adds to a set."""

    entries: list[Label]
    """Its labels, and its notes that have no label."""
    blank: int
    """How many lines have neither."""
    notices: list[str]
    replaced: dict[str, int] = field(default_factory=dict)
    """For each person, how many of their labels in the set the sheet changes."""


@dataclass
class _Answer:
    """What one person said of one sample. `index` is the line that has their label."""

    index: int
    label: str = ""
    notes: list[str] = field(default_factory=list)


def read_sheet(
    run: Run, path: Path, label_set: LabelSet, options: ImportOptions, outputs: str | Path | None
) -> Sheet:
    """What the sheet would add to the set. Raises UsageError with the lines that are wrong."""
    reading = _read(path, options.file)
    table = reading.table.renamed({name: folded(name) for name in reading.table.columns})
    if not len(table):
        raise UsageError(f"{path} has no rows.")
    for name in ("row_id", "label"):
        if name not in table.columns:
            raise UsageError(f'{path} has no column "{name}".{suggest(name, table.columns)}')
    lines = [line for batch in table.batches() for line in rows_of(batch)]
    filled = {
        index: line
        for index, line in enumerate(lines)
        if as_text(line["label"]).strip() or _notes(line)
    }
    if not filled:
        raise UsageError(f'{path} has nothing in its column "label".')
    answers, mistakes = _answers(run, filled, reading, label_set, options)
    if mistakes:
        advice = _advice_on_run(run, filled, outputs)
        raise UsageError(_refusal(mistakes, filled, reading, advice))
    samples = [sample for sample, _ in answers]
    entries = new_labels(run, samples, [answer.label for answer in answers.values()])
    for entry, ((_, who), answer) in zip(entries, answers.items(), strict=True):
        entry.who = who
        entry.note = "\n".join(dict.fromkeys(answer.notes))
    sheet = Sheet(entries, len(lines) - len(filled), [*reading.notes, *_unread(run, lines)])
    _reconcile(sheet, label_set)
    return sheet


def _read(path: Path, options: FileOptions) -> Reading:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    with advice_as_options(("sheet", "encoding")):
        return read_files([path], options)


def _notes(line: Line) -> list[str]:
    texts = (as_text(line.get(name)).strip() for name in _NOTE_COLUMNS)
    return [text for text in texts if text]


def _unread(run: Run, lines: list[Line]) -> list[str]:
    """A notice for each column that someone seems to have added and filled."""
    known = {*_NOTE_COLUMNS, *_OWN_COLUMNS, *_SHOWN_COLUMNS, *map(folded, run.summary["columns"])}
    names = dict.fromkeys(
        name
        for line in lines
        for name, cell in line.items()
        if name not in known and as_text(cell).strip()
    )
    return [f'the column "{name}" was not read. Notes go in the column "note".' for name in names]


def _answers(
    run: Run, lines: dict[int, Line], reading: Reading, label_set: LabelSet, options: ImportOptions
) -> tuple[dict[tuple[int, str], _Answer], list[tuple[int, str]]]:
    """The answers by sample and person, and each mistake with the index of its line."""
    of_judges = [label for name in run.metrics for label in words.choices_of(run, name)]
    known = [*options.choices, *of_judges, *(each.label for each in label_set.labels())]
    by_case = {label.casefold(): label for label in reversed(known)}
    samples, mistakes = _samples(run, lines)
    answers: dict[tuple[int, str], _Answer] = {}
    for index, line in lines.items():
        try:
            label = _label(line, by_case, options.mapping)
            who = _who(line, options.who)
        except UsageError as error:
            mistakes.append((index, str(error)))
            continue
        if index not in samples:
            continue
        answer = answers.setdefault((samples[index], who), _Answer(index))
        answer.notes += _notes(line)
        if not answer.label:
            answer.index = index
            answer.label = label
        elif label and label != answer.label:
            earlier = reading.locate(answer.index)
            mistakes.append((index, f'this row has the label "{answer.label}" at {earlier}.'))
    return answers, sorted(mistakes)


def _label(line: Line, known: Mapping[str, str], mapping: Mapping[str, str]) -> str:
    (text,) = words.mapped([as_label(line["label"])], mapping)
    if text.casefold() in known:
        return known[text.casefold()]
    if not text or not math.isnan(words.number_of(text)):
        return text.lower()
    options = sorted(set(known.values()) | {"yes", "no"})
    raise UsageError(
        f'the label "{text}" is unknown.{suggest(text, options)} To map a word, add '
        f"--map {text}=LABEL; to allow it as it is, --choices."
    )


def _who(line: Line, given: str | None) -> str:
    named = as_text(line.get("who")).strip()
    if named and given and named != given:
        raise UsageError(f'the column "who" has "{named}", but --who is "{given}".')
    return named or given or current_user()


def _samples(run: Run, lines: dict[int, Line]) -> tuple[dict[int, int], list[tuple[int, str]]]:
    """The run's sample for each line that names one, and where the lines do not fit the run."""
    finder = _SampleFinder(run)
    samples: dict[int, int] = {}
    mistakes = []
    for index, line in lines.items():
        try:
            samples[index] = finder.sample(line)
        except UsageError as error:
            mistakes.append((index, str(error)))
    column = run.summary["fields"].get("output")
    shown = [index for index in samples if "output" in lines[index]]
    if not column or not shown:
        return samples, mistakes
    outputs = run.reader("rows").take([samples[index] for index in shown]).get(column, [])
    for index, output in zip(shown, outputs, strict=False):
        if not _is_same(lines[index]["output"], output):
            mistakes.append((index, f'the run has another output: "{preview(as_text(output))}".'))
    return samples, mistakes


def _is_same(cell: Any, output: Any) -> bool:
    def bare(text: str) -> str:
        return "".join(composed(text[:_COMPARED]).split()).lstrip("'")[: _COMPARED // 2]

    forms = {bare(readable(output)), bare(as_text(output))}
    return bare(as_text(cell)) in forms or bool(_RESPELT.fullmatch(as_text(output)))


class _SampleFinder:
    """Finds the row and trial of a run that a line names."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.rows = {row_id: row for row, row_id in enumerate(run.ids)}
        self.padded = {each.lstrip("0") or "0": each for each in run.ids if each.startswith("0")}

    def sample(self, line: Line) -> int:
        row = self._row(line["row_id"])
        trials = self.run.n_trials
        trial = as_label(line.get("trial")) or ("0" if trials == 1 else "")
        if not trial.isdecimal() or int(trial) >= trials:
            raise UsageError(f'"trial" should be from 0 to {trials - 1}, not "{trial}".')
        return row * trials + int(trial)

    def _row(self, cell: Any) -> int:
        typed = as_text(cell)
        for form in (typed, as_label(cell), typed.removeprefix("'")):
            if form in self.rows:
                return self.rows[form]
        told = f'the run {self.run.id} has no row "{typed}".'
        if padded := self.padded.get(as_label(cell)):
            told += (
                f' It has "{padded}": a spreadsheet may have dropped the leading zeros. '
                "Format the column as text, and put them back."
            )
        raise UsageError(told)


def _advice_on_run(run: Run, lines: dict[int, Line], outputs: str | Path | None) -> str:
    """If the sheet's outputs do not all fit this run, which recent run they do fit."""
    has_outputs = all("output" in line for line in lines.values())
    if not has_outputs or not _samples(run, lines)[1]:
        return ""
    for other in reversed(list_runs(outputs)[-_RECENT_RUNS:]):
        if "output" in other.summary["fields"] and not _samples(other, lines)[1]:
            return (
                f"The sheet's outputs are those of the run {other.id}. Import it against that "
                "run: a label counts in every run that has the same input and output."
            )
    return (
        "If the sheet is from another run, import it against that one. "
        "No recent run has all of its rows and outputs."
    )


def _refusal(
    mistakes: list[tuple[int, str]], lines: dict[int, Line], reading: Reading, advice: str
) -> str:
    told = [
        f"{reading.locate(index)}: row {as_label(lines[index]['row_id']) or '(no id)'}: {text}"
        for index, text in mistakes[:_MOST_MISTAKES]
    ]
    if len(mistakes) > _MOST_MISTAKES:
        told.append(f"… and {len(mistakes) - _MOST_MISTAKES:,} more.")
    return "\n".join([*told, f"Nothing was imported. {advice}".strip()])


def _reconcile(sheet: Sheet, label_set: LabelSet) -> None:
    """Count the labels that the sheet changes, and keep the notes that it leaves blank."""
    stored = {(each.pair, each.row_id, each.who): each for each in label_set.entries()}
    for entry in sheet.entries:
        earlier = stored.get((entry.pair, entry.row_id, entry.who))
        if earlier is None:
            continue
        entry.note = entry.note or earlier.note
        if entry.label and earlier.label and entry.label != earlier.label:
            sheet.replaced[entry.who] = sheet.replaced.get(entry.who, 0) + 1
