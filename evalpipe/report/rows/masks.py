"""Which rows are of some kind: failed, changed, in a slice, or failed for one cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evalpipe.core import arrow
from evalpipe.core.values import as_text, loads
from evalpipe.report.rows import ranking
from evalpipe.report.rows.ranking import Mask
from evalpipe.report.rows.rowset import RowSet
from evalpipe.results.causes import cause_of
from evalpipe.results.run import Run
from evalpipe.results.summary import MOST_SLICES, slices_of
from evalpipe.results.summary_types import ErrorCause

_FEW_VALUES = 30
_SHORT = 60
_MOST_COLUMNS = 6


def _any(run: Run, found: Sequence[Mask]) -> Mask:
    return np.logical_or.reduce([np.zeros(run.summary["rows"], bool), *found])  # type: ignore[no-any-return]


def _by_row(run: Run, samples: Any) -> Mask:
    return np.asarray(np.asarray(samples, bool).reshape(-1, run.n_trials).any(axis=1))


def failed(run: Run) -> Mask:
    return _any(run, list(map(ranking.fails, ranking.deciding_metrics(run))))


def fails(run: Run, name: str) -> Mask:
    return _any(run, [ranking.fails(run.metric(name))] if name in run.metrics else [])


def flaky(run: Run) -> Mask:
    return _any(run, [metric.flips() for metric in ranking.row_metrics(run)])


def graded_names(rows: RowSet) -> list[str]:
    metrics = (metric for run in rows.sweep for metric in ranking.row_metrics(run))
    return list(dict.fromkeys(each.name for each in metrics if ranking.is_graded(each)))


def moved(rows: RowSet, names: Sequence[str], sign: int) -> Mask:
    """The rows that are better (1) or worse (-1) than in the first run, in one of these metrics."""
    found = np.zeros(rows.size, bool)
    for number in range(1, len(rows.sweep)):
        for name in names:
            found |= rows.gains(number, name) * sign > 0
    return found


def changed(rows: RowSet) -> Mask:
    """The rows whose output, or one of whose graded scores, is not that of the first run."""
    names = graded_names(rows)
    found = moved(rows, names, 1) | moved(rows, names, -1)
    outputs = [rows.aligned(number, _output_hashes(run)) for number, run in enumerate(rows.sweep)]
    for other in outputs[1:]:
        found |= np.abs(other - outputs[0]) > 0
    return found


def _output_hashes(run: Run) -> NDArray[np.float64]:
    """Of each row's first trial. They are cut to 52 bits, which a float holds exactly."""
    column = run.summary["fields"].get("output", "")
    reader = run.reader("rows")
    if column not in reader.columns:
        return np.zeros(run.summary["rows"])
    cells = (cell for batch in reader.batches([column]) for cell in batch[column])
    firsts = islice(cells, 0, None, run.n_trials)
    return np.array([hash(as_text(cell)) >> 12 for cell in firsts], np.float64)


def with_cause(run: Run, cause: ErrorCause) -> Mask:
    definitions = run.summary["definitions"]
    names = [name for name, own in definitions.items() if own["evaluator"] == cause["stage"]]
    columns = [run.reader("scores").span(run.span_of(name), ["error"])[0] for name in names]
    if not names:
        columns = [run.reader("rows").file.read(["target_error"])[0]]
    found = []
    for column in columns:
        texts, codes = _coded(column)
        is_cause = [
            text is not None and cause_of(text) == cause_of(cause["error"]) for text in texts
        ]
        found.append(_by_row(run, np.array(is_cause)[codes]))
    return _any(run, found)


def ended(run: Run, way: str) -> Mask:
    outputs = (cell for batch in run.reader("rows").batches(["output"]) for cell in batch["output"])
    return _by_row(run, [(output or {}).get("ended", "error") == way for output in outputs])


def _coded(column: Any) -> tuple[list[Any], NDArray[np.intp]]:
    """A column's distinct values, and each cell's place among them."""
    coded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return coded.dictionary.to_pylist(), arrow.to_numpy(coded.indices)


@dataclass(frozen=True)
class Slices:
    """The slices of a column. `values` has the codes of the cells that are under each."""

    values: dict[str, list[int]]
    codes: NDArray[np.intp]

    @classmethod
    def of(cls, run: Run, column: str) -> "Slices":
        reader = run.reader("rows")
        if column not in reader.columns:
            return cls({}, np.zeros(run.summary["rows"], np.intp))
        cells, codes = _coded(reader.file.read([column])[0])
        if column not in run.summary["slices"] and len(cells) > MOST_SLICES:
            return cls({}, codes[:: run.n_trials])
        if column in reader.facts.get("json", ()):
            cells = [cell and loads(cell) for cell in cells]
        return cls(slices_of(cells), codes[:: run.n_trials])

    def mask(self, value: str) -> Mask:
        return np.isin(self.codes, self.values.get(value, []))


def sliceable_columns(run: Run) -> list[str]:
    """Those of `group_by`, and others whose first rows have a few short values that repeat."""
    summary = run.summary
    reader = run.reader("rows")
    taken = {*summary["fields"].values(), summary["id_column"], *summary["slices"]}
    kinds = reader.file.schema_arrow
    names = [name for name in summary["columns"] if name not in taken]
    names = [name for name in names if not pa.types.is_floating(kinds.field(name).type)]
    names = [name for name in names if name not in reader.facts.get("json", ())]
    found = []
    if names:
        for name, cells in next(reader.batches(names)).items():
            values = set(map(as_text, cells[:: run.n_trials]))
            most = min(_FEW_VALUES, len(cells) / run.n_trials / 2)
            if len(values) <= most and max(map(len, values)) <= _SHORT:
                found.append(name)
    return [*summary["slices"], *found[:_MOST_COLUMNS]]
