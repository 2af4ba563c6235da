"""The filters of a page. Each count in the summary names one, and so is a link to its rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from evalpipe.core.values import preview
from evalpipe.report import diagnosis
from evalpipe.report.rows import masks, ranking
from evalpipe.report.rows.ranking import Mask
from evalpipe.report.rows.rowset import RowSet
from evalpipe.results.metric import STATUSES
from evalpipe.results.run import Run


@dataclass
class Filter:
    """Some of the rows. `menu` is where the page offers it, if anywhere but in a link."""

    find: Callable[[], Mask]
    menu: str | None

    @cached_property
    def bits(self) -> Any:
        """Packed, since a million rows may have hundreds of filters."""
        return np.packbits(self.find())

    def mask(self, size: int) -> Mask:
        return np.unpackbits(self.bits, count=size).view(bool)


class Filters:
    """The filters that a page has, by their keys. A method adds one, and gives the link to it."""

    def __init__(self, rows: RowSet) -> None:
        self.rows = rows
        self.sweep = rows.sweep
        self.known: dict[str, Filter] = {}
        self._slices: dict[tuple[int, str], masks.Slices] = {}
        self._offer()

    def mask(self, key: str) -> Mask:
        return self.known[key].mask(self.rows.size)

    def count(self, key: str) -> int:
        return int(np.bitwise_count(self.known[key].bits).sum())

    def rows_behind(self, link: str) -> int:
        """How many rows a link opens."""
        return self.count(unquote(link.removeprefix("#filter=")))

    def status(self, run: Run, metric: str, status: str) -> str:
        title = f"{metric}: {'scored' if status == 'ok' else status}"
        code = STATUSES.index(status)
        return self._of_run(run, title, lambda: (run.metric(metric).status == code).any(axis=1))

    def flaky(self, run: Run, metric: str) -> str:
        return self._of_run(run, f"{metric}: flaky", run.metric(metric).flips)

    def too_few_trials(self, run: Run, metric: str) -> str:
        title = f"{metric}: too few scored trials"
        return self._of_run(run, title, run.metric(metric).has_too_few_trials)

    def label(self, run: Run, metric: str, label: str) -> str:
        labels: Any = run.metric(metric).labels
        return self._of_run(run, f"{metric} = {label}", lambda: (labels == label).any(axis=1))

    def slice(self, run: Run, column: str, value: str) -> str:
        return self._of_run(
            run, f"{column} is {value}", lambda: self._slices_of(run, column).mask(value)
        )

    def cause(self, run: Run, number: int) -> str:
        cause = run.summary["errors"][number]
        title = f"error {number + 1}: {preview(cause['error'], 40)}"
        return self._of_run(run, title, lambda: masks.with_cause(run, cause))

    def errored(self, run: Run) -> str:
        return self._of_run(run, "errors", lambda: ranking.has_errors(run))

    def ended(self, run: Run, way: str) -> str:
        return self._of_run(run, f"ended: {way}", lambda: masks.ended(run, way))

    def diagnosed(self, run: Run, title: str, mask: Mask) -> str:
        return self._of_run(run, title, lambda: mask)

    def change(self, run: Run, metric: str, way: str) -> str:
        number = self.sweep.runs.index(run)
        sign = 1 if way == "better" else -1
        title = f"{metric}: {way} in run {number + 1}"
        return self._add(title, lambda: self.rows.gains(number, metric) * sign > 0)

    def _add(self, title: str, find: Callable[[], Mask], menu: str | None = None) -> str:
        self.known.setdefault(title, Filter(find, menu))
        return f"#filter={quote(title, safe='')}"

    def _of_run(self, run: Run, title: str, find: Callable[[], Any]) -> str:
        number = self.sweep.runs.index(run)
        title = f"{title}, in run {number + 1}" if len(self.sweep) > 1 else title
        return self._add(title, lambda: self.rows.spread(number, find()))

    def _slices_of(self, run: Run, column: str) -> masks.Slices:
        key = (self.sweep.runs.index(run), column)
        if key not in self._slices:
            self._slices[key] = masks.Slices.of(run, column)
        return self._slices[key]

    def _offer(self) -> None:
        """The filters that stand above the rows."""
        rows = self.rows
        is_comparison = len(self.sweep) > 1
        self._add("Failed", lambda: rows.in_any_run(masks.failed), "main")
        self._add("Errored", lambda: rows.in_any_run(ranking.has_errors), "main")
        if any(run.n_trials > 1 for run in self.sweep):
            self._add("Flaky", lambda: rows.in_any_run(masks.flaky), "main")
        if is_comparison:
            graded = masks.graded_names(rows)
            self._add("Worse", lambda: masks.moved(rows, graded, -1), "main")
            self._add("Better", lambda: masks.moved(rows, graded, 1), "main")
            self._add("Changed", lambda: masks.changed(rows), "main")
            if any((places < 0).any() for places in rows.places):
                self._add("Unpaired", lambda: np.any(np.array(rows.places) < 0, axis=0), "main")
        for name in rows.metrics:
            self._offer_metric(name)
        if not is_comparison and (split := diagnosis.split_of(self.sweep[0])):
            for title, mask in split.groups.items():
                self._add(title, mask.copy, "Metric")
        for column in masks.sliceable_columns(self.sweep[0]):
            for value in self._slices_of(self.sweep[0], column).values:
                self._offer_slice(column, value)

    def _offer_metric(self, name: str) -> None:
        rows = self.rows
        if name in masks.graded_names(rows):
            self._add(
                f"{name}: failed", lambda: rows.in_any_run(lambda r: masks.fails(r, name)), "Metric"
            )
        if len(self.sweep) > 1:
            self._add(f"{name}: worse", lambda: masks.moved(rows, [name], -1), "Metric")

    def _offer_slice(self, column: str, value: str) -> None:
        def find() -> Mask:
            return self.rows.in_any_run(lambda run: self._slices_of(run, column).mask(value))

        self._add(f"{column} is {value}", find, f"By {column}")
