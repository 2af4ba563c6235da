"""All the rows of one run, or of several that are compared, lined up."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from evalpipe.report.rows import ranking
from evalpipe.report.rows.ranking import Mask, Places
from evalpipe.results.compare import pair_rows
from evalpipe.results.run import Run
from evalpipe.results.stats.intervals import Values
from evalpipe.results.sweep import Sweep

DATASET_ORDER = "(dataset)"
_TINY = 1e-12
_ABOVE_BADNESS = 4
"""More than `ranking.badness` gives any row."""


class RowSet:
    """Every row that any of the runs has, once. `places` has each row's position in each run."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.places: list[Places] = []
        self.size = 0
        for run in sweep:
            self._add(run)
        self._sort_keys: dict[str, Values] = {}
        self._orders: dict[tuple[str, bool], Places] = {}

    @cached_property
    def metrics(self) -> list[str]:
        """Those that rows can be sorted by."""
        return list(dict.fromkeys(m.name for run in self.sweep for m in ranking.row_metrics(run)))

    def spread(self, number: int, mask: Mask) -> Mask:
        """A mask of one run's rows, as a mask of all rows."""
        places = self.places[number]
        return mask if len(self.sweep) == 1 else mask[places] & (places >= 0)

    def in_any_run(self, mask_of: Callable[[Run], Mask]) -> Mask:
        found = np.zeros(self.size, bool)
        for number, run in enumerate(self.sweep):
            found |= self.spread(number, mask_of(run))
        return found

    def aligned(self, number: int, values: Values) -> Values:
        """A value for each of one run's rows, as one for each of all rows. NaN fills the gaps."""
        places = self.places[number]
        return np.where(places >= 0, values[places], np.nan)

    def signed(self, number: int, name: str) -> Values:
        """A metric's scores in one run, with higher the better."""
        if name not in (run := self.sweep[number]).metrics:
            return np.full(self.size, np.nan)
        metric = run.metric(name)
        return self.aligned(number, ranking.row_values(metric) * metric.definition.sign)

    def gains(self, number: int, name: str) -> Values:
        """How much better each row is in this run than in the first."""
        return np.round(self.signed(number, name) - self.signed(0, name), 12)

    def sort_key(self, sort: str) -> Values:
        """Rows sort by this, lowest first: a metric's worst scores, or its largest losses.

        An empty `sort` goes by all the metrics together.
        """
        if sort not in self._sort_keys:
            if sort == DATASET_ORDER:
                key = np.arange(self.size, dtype=float)
            elif sort not in self.metrics:
                key = -self._urgency()
            elif len(self.sweep) == 1:
                key = self.signed(0, sort)
            else:
                key = np.fmin.reduce([self.gains(n, sort) for n in range(1, len(self.sweep))])
            self._sort_keys[sort] = key
        return self._sort_keys[sort]

    def order(self, sort: str = "", is_reversed: bool = False) -> Places:
        """Rows with no score come last either way."""
        if (sort, is_reversed) not in self._orders:
            key = self.sort_key(sort)
            self._orders[sort, is_reversed] = np.argsort(
                -key if is_reversed else key, kind="stable"
            )
        return self._orders[sort, is_reversed]

    def _add(self, run: Run) -> None:
        """Rows that pair with none of an earlier run's are new rows of the set."""
        rows = np.full(run.summary["rows"], -1)
        for earlier, places in zip(self.sweep, self.places, strict=False):
            if (rows >= 0).all():
                break
            of_earlier = np.empty(earlier.summary["rows"], np.intp)
            of_earlier[places[places >= 0]] = np.flatnonzero(places >= 0)
            pairs = pair_rows(earlier, run)
            is_free = (rows[pairs.candidate] < 0) & ~np.isin(of_earlier[pairs.base], rows)
            rows[pairs.candidate[is_free]] = of_earlier[pairs.base[is_free]]
        new = int((rows < 0).sum())
        rows[rows < 0] = np.arange(self.size, self.size + new)
        self.size += new
        self.places = [np.append(places, np.full(new, -1)) for places in self.places]
        self.places.append(np.full(self.size, -1))
        self.places[-1][rows] = np.arange(len(rows))

    def _urgency(self) -> Values:
        """In a comparison: rows that lost in any metric, then those that gained, then the rest."""
        badness = [self.aligned(n, ranking.badness(run)) for n, run in enumerate(self.sweep)]
        worst: Values = np.fmax.reduce(badness)
        if len(self.sweep) == 1:
            return worst
        lost, gained = np.zeros((2, self.size))
        for number in range(1, len(self.sweep)):
            changes = self._changes(number)
            lost = np.fmax(lost, np.nansum(np.maximum(-changes, 0), axis=0))
            gained = np.fmax(gained, np.nansum(np.maximum(changes, 0), axis=0))
        urgency = np.where(gained > _TINY, _ABOVE_BADNESS + gained, worst)
        return np.where(lost > _TINY, _ABOVE_BADNESS + gained.max() + 1 + lost, urgency)

    def _changes(self, number: int) -> Values:
        """A line for each graded metric, and one for errors, which weigh more than any score."""
        runs = (self.sweep[0], self.sweep[number])
        shared = [each for each in ranking.row_metrics(runs[0]) if each.name in runs[1].metrics]
        weight = -(len(shared) + 1.0)
        pairs: list[list[Values]] = [
            [np.where(ranking.has_errors(run), weight, 0.0) for run in runs]
        ]
        for metric in ranking.graded_or_all(shared):
            sides = (ranking.row_values(run.metric(metric.name)) for run in runs)
            pairs.append([ranking.goodness(metric, values) for values in sides])
        return np.array([self.aligned(number, new) - self.aligned(0, old) for old, new in pairs])
