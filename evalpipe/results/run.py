"""A finished run, stored or not. `evalpipe.Run`."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from evalpipe.core import arrow
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.table import Batch, pick
from evalpipe.data.parquet import ParquetReader, Stored
from evalpipe.data.readers.reading import Reading
from evalpipe.data.selection import input_keys, row_keys
from evalpipe.results import tables
from evalpipe.results.baseline import Baseline
from evalpipe.results.metric import STATUSES, Definition, Metric
from evalpipe.results.summary_types import RunSummary

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1


class Run:
    """A finished run.

    `summary` is what `evalpipe run --json` prints for the run. `path` is None if not saved.
    """

    def __init__(
        self,
        summary: RunSummary,
        files: dict[str, Stored],
        metrics: dict[str, Metric] | None = None,
    ) -> None:
        self.summary = summary
        self.files = files
        self.id: str = summary["id"]
        self.name: str = summary["name"]
        self.n_trials: int = summary["n_trials"]
        self.path = Path(summary["path"]) if summary["path"] else None
        self.frame: pd.DataFrame | None = None
        """The DataFrame that was evaluated, for `to_pandas` to keep its index and types."""
        self._metrics = metrics or {}
        self._keys: dict[bool, list[str]] = {}

    def __repr__(self) -> str:
        return f"<Run {self.name} {self.id}: {self.summary['rows']} rows>"

    def _repr_html_(self) -> str:
        """In a notebook, it shows as the table of its metrics."""
        return tables.metrics_html(self)

    @property
    def short_id(self) -> str:
        """The end of its id, which every command also takes."""
        return self.id[-6:]

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """Each metric's figures: mean, ci, scored, skipped, errors and so on."""
        return dict(self.summary["metrics"])

    @property
    def is_complete(self) -> bool:
        """Whether it ran to the end, with no more errors than it tolerates."""
        return not self.summary["incomplete"]

    @property
    def fallbacks(self) -> int:
        """How many results a function gave after catching a failed model request."""
        return sum(each["count"] for each in self.summary.get("fallbacks", ()))

    @property
    def tolerates_fallbacks(self) -> bool:
        """Whether each stage's share of them is within `execution.max_error_rate`."""
        samples = self.summary["rows"] * self.n_trials
        limit = self.summary.get("max_error_rate", 0)
        return all(each["count"] / samples <= limit for each in self.summary.get("fallbacks", ()))

    @property
    def target_cost(self) -> float | None:
        """What the target costs for one sample, in this run or in the one that it rescores."""
        if not (stage := self.summary["stages"].get("target")):
            dataset = self.summary["dataset"]
            return dataset.get("target_cost") if dataset.get("has_target") else 0.0
        samples = self.summary["rows"] * self.n_trials
        return None if stage["cost"] is None else stage["cost"] / samples

    @property
    def passed(self) -> bool:
        """Whether it is complete and every gate passed."""
        return self.is_complete and all(gate["passed"] for gate in self.summary["gates"])

    def assert_gates(self) -> None:
        """Raise AssertionError, with the reasons, unless it passed. For use in a test."""
        __tracebackhide__ = True
        gates = [gate for gate in self.summary["gates"] if not gate["passed"]]
        faults = [f"gate {gate['metric']} failed: {gate['reason']}" for gate in gates]
        if not self.passed:
            raise AssertionError("\n".join(filter(None, [self.summary["incomplete"], *faults])))
        if not self.summary["gates"]:
            raise AssertionError('there is no gate to check: pass gates={"metric": {"min": ...}}')

    @cached_property
    def scores(self) -> "pd.DataFrame":
        """A line for each row, trial and metric."""
        frame: pd.DataFrame = self.reader("scores").file.read().to_pandas()
        return frame

    @cached_property
    def rows(self) -> "pd.DataFrame":
        """A line for each row and trial: the dataset's columns and the target's."""
        return self.reader("rows").to_pandas()

    def to_pandas(self) -> "pd.DataFrame":
        """Your rows in their order, a line for each trial, with the output and every score.

        A metric adds `<metric>_score`, `_label`, `_explanation`, `_status`, `_error`, `_duration`.
        """
        return tables.rows_with_scores(self)

    def as_dataset(self) -> Reading:
        """Its rows, each with the output of its first trial, to store as a dataset."""
        kept = [*self.summary["columns"], "output", "trace_id", "trial"]
        reading = Reading()
        batches = self.reader("rows").batches(kept)
        reading.add(f"run {self.id}, row ", map(_first_trials, batches))
        if self.n_trials > 1:
            reading.notes.append(
                f"kept the first of {self.n_trials} trials; dataset.run scores all"
            )
        return reading

    def as_baseline(self) -> Baseline:
        """Its row scores, to gate later runs against."""
        if not self.is_complete or self.summary.get("stopped_early"):
            reason = self.summary["incomplete"] or "it stopped early"
            raise UsageError(
                f"The run {self.id} is unfinished, so it can't be a baseline: {reason}"
            )
        if not self.tolerates_fallbacks:
            raise UsageError(
                f"The run {self.id} can't be a baseline: {self.fallbacks} of its results are "
                "fallbacks after a failed model request. Run the app again, or accept them with "
                "execution.max_error_rate."
            )
        metrics = {name: self.metric(name) for name in self.summary["metrics"]}
        by_id = bool(self.summary["id_column"])
        return Baseline(self.keys(by_id), by_id, metrics, self.inputs if by_id else None)

    def reader(self, name: str) -> ParquetReader:
        """rows, scores or statistics."""
        return ParquetReader(self.files[name])

    @cached_property
    def ids(self) -> list[str]:
        """Each row's id."""
        return self.reader("rows").read(["row_id"])["row_id"][:: self.n_trials]

    def keys(self, by_id: bool) -> list[str]:
        """For each row, the key by which it pairs with a row of another run."""
        if by_id not in self._keys:
            rows = self.reader("rows")
            id_column = self.summary["id_column"]
            columns = [name for name in self.summary["columns"] if by_id or name != id_column]
            by = id_column if by_id else None
            self._keys[by_id] = row_keys(rows.batches, columns, by, self.n_trials)
        return self._keys[by_id]

    @cached_property
    def inputs(self) -> list[str | None] | None:
        """A hash of each row's input, so that rows with the same id and other inputs don't pair."""
        return input_keys(self.reader("rows").batches, self.summary["columns"], self.n_trials)

    @cached_property
    def spec(self) -> dict[str, Any]:
        """The resolved spec that it ran."""
        file = self.path / "spec.yaml" if self.path else None
        return dict(yaml.safe_load(file.read_bytes())) if file and file.is_file() else {}

    def lines(self, rows: Sequence[int]) -> list[int]:
        """The positions in rows.parquet of these rows' trials."""
        return [row * self.n_trials + trial for row in rows for trial in range(self.n_trials)]

    def score_lines(self, metric: str, rows: Sequence[int], columns: Sequence[str]) -> Batch:
        """A metric's lines of scores.parquet for these rows."""
        start = self.span_of(metric).start
        return self.reader("scores").take((start + line for line in self.lines(rows)), columns)

    def metric(self, name: str) -> Metric:
        """A metric's scores as arrays."""
        if name not in self.summary["metrics"]:
            hint = suggest(name, self.summary["metrics"])
            raise UsageError(f'The run has no metric "{name}".{hint}')
        if name not in self._metrics:
            self._metrics[name] = self._read_metric(name)
        return self._metrics[name]

    def span_of(self, metric: str) -> slice:
        """Where a metric is in scores.parquet."""
        size = self.summary["rows"] * self.n_trials
        number = list(self.summary["definitions"]).index(metric)
        return slice(number * size, (number + 1) * size)

    def _read_metric(self, name: str) -> Metric:
        definition = Definition(**self.summary["definitions"][name])
        figures = self.metrics[name]
        wanted = ["score", "row_score", "status", *(["label"] if "labels" in figures else [])]
        lines = self.reader("scores").span(self.span_of(name), wanted)
        shape = (-1, self.n_trials)
        coded = lines["status"].combine_chunks().dictionary_encode()
        codes = np.array([STATUSES.index(text) for text in coded.dictionary.to_pylist()], np.int8)
        metric = Metric(
            name,
            definition,
            arrow.to_numpy(lines["score"]).reshape(shape),
            codes[arrow.to_numpy(coded.indices)].reshape(shape),
            arrow.to_numpy(lines["row_score"])[:: self.n_trials],
            value=figures.get("value"),
            reduce=self.summary.get("reducers", {}).get(name),
        )
        if "labels" in figures:
            metric.labels = np.array(lines["label"].to_pylist(), object).reshape(shape)
        if definition.corpus and metric.value is not None:
            stored = self.reader("statistics").file.read([definition.evaluator])[0].combine_chunks()
            metric.statistics = arrow.to_numpy(stored.flatten()).reshape(len(stored), -1)
        return metric


def metric_names(runs: Iterable[Run]) -> list[str]:
    """Each metric that any of the runs has, once."""
    return list(dict.fromkeys(name for run in runs for name in run.metrics))


def _first_trials(batch: Batch) -> Batch:
    trials = batch.pop("trial")
    return pick(batch, [place for place, trial in enumerate(trials) if trial == 0])
