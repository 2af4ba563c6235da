"""One metric's scores over the rows and trials of a run, as arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalpipe.core.evaluator import Statistic
from evalpipe.core.score import Direction
from evalpipe.evaluators.registry import make_builtin
from evalpipe.results import aggregators
from evalpipe.results.stats.intervals import Interval, Values, edges

STATUSES = ("ok", "skipped", "error")
OK, SKIPPED, ERROR = range(3)
LOWEST, HIGHEST = range(2)
"""The two ends of a range of scores, as places in an Interval."""

OF_CODE = "code-"
"""Opens the identity of an evaluator that has code of the user's in it."""


def can_compare(stored: str, identity: str) -> bool:
    """Whether two identities were worked out alike. Release 0.1 hashed users' code otherwise."""
    return stored.startswith(OF_CODE) or not identity.startswith(OF_CODE)


@dataclass(frozen=True)
class Definition:
    """What a metric is. It is stored with a run and with a baseline."""

    evaluator: str
    identity: str
    direction: Direction = "maximize"
    kind: str = "code"
    scope: str = "row"
    aggregate: str = "mean"
    """The first one, which gates and comparisons go by."""
    bounds: tuple[float | None, float | None] | None = None
    judges: tuple[str, ...] = ()
    corpus: dict[str, Any] | None = None
    """For a built-in of the whole dataset: its `builtin`, its `settings` and which `score`."""

    @property
    def limits(self) -> Interval | None:
        """The bounds, with infinity where JSON has null."""
        if not self.bounds:
            return None
        low, high = self.bounds
        return -math.inf if low is None else low, math.inf if high is None else high

    @property
    def sign(self) -> int:
        """1 or -1: multiplied by this, a higher score is always the better one."""
        return 1 if self.direction == "maximize" else -1

    @property
    def worst_end(self) -> int:
        """LOWEST or HIGHEST."""
        return LOWEST if self.direction == "maximize" else HIGHEST

    def differs_from(self, earlier: "Definition") -> bool:
        """Whether the evaluator is known to differ in its judge, settings, prompt or code."""
        if list(self.judges) != list(earlier.judges):
            return True
        return self.identity != earlier.identity and can_compare(earlier.identity, self.identity)

    def value_of(self) -> Callable[[Any], Any]:
        """The function from summed statistics to this metric's value."""
        assert self.corpus
        combine = make_builtin(self.corpus["builtin"], self.corpus["settings"]).combine
        score = self.corpus["score"]
        assert combine
        return lambda totals: combine(totals)[score]


@dataclass
class Metric:
    """One metric's scores in one run.

    `scores`, `status` and `labels` are shaped (rows, trials). NaN stands for no score.

    `values` has each row's trials reduced to one score. A metric of the whole dataset has none:
    it has a `value`, and if it is a built-in the `statistics` of each row.
    """

    name: str
    definition: Definition
    scores: Values
    status: NDArray[np.int8]
    values: Values
    labels: NDArray[np.object_] | None = None
    statistics: NDArray[Any] | None = None
    value: float | None = None
    slices: dict[str, dict[str, float]] = field(default_factory=dict)
    aggregate: tuple[Statistic, ...] = ("mean",)
    reduce: Statistic | None = "mean"
    """None for a stored run whose reducer is a function, or was not recorded."""

    @property
    def is_dataset_level(self) -> bool:
        return self.definition.scope == "dataset"

    @property
    def scored(self) -> NDArray[np.bool_]:
        """The rows that have a score, or a part in the dataset's."""
        if self.is_dataset_level:
            return np.asarray((self.status == OK).any(axis=1))
        return ~np.isnan(self.values)

    def ends(self) -> Interval:
        """The lowest and highest score to reckon with."""
        seen = self.scores[~np.isnan(self.scores)]
        seen = seen if len(seen) else np.array([self.value or 0.0])
        return edges(seen, self.definition.limits)

    def extreme(self, end: int) -> float:
        """The LOWEST or HIGHEST score: its bound, or else past 0 and all that were seen."""
        bound = (self.definition.limits or (-math.inf, math.inf))[end]
        if math.isfinite(bound):
            return bound
        low, high = self.ends()
        return min(low, 0.0) if end == LOWEST else max(high, 0.0)

    def with_errors_as(self, end: int) -> "Metric":
        """The metric with each failed trial given the LOWEST or the HIGHEST score."""
        failed = self.status == ERROR
        if not failed.any():
            return self
        worst = self.extreme(end)
        if self.is_dataset_level:
            share = failed.sum() / (failed | (self.status == OK)).sum()
            value = None if self.value is None else self.value + share * (worst - self.value)
            return replace(self, value=value)
        scores = np.where(failed, worst, self.scores)
        if self.reduce is None:
            values = np.where(failed.any(axis=1), worst, self.values)
        else:
            values = aggregators.reduce(scores, self.reduce, self.definition.direction)
        return replace(self, scores=scores, values=values)

    def with_errors_as_worst(self) -> "Metric":
        return self.with_errors_as(self.definition.worst_end)

    def has_too_few_trials(self, rows: Any = slice(None)) -> NDArray[np.bool_]:
        """Which of these rows have a scored trial, but fewer than the reducer needs."""
        return np.asarray((self.status[rows] == OK).any(axis=1) & ~self.scored[rows])

    def bounded(self) -> Interval | None:
        """Its finite bounds: as declared, or 0..1 if nothing was and every score is within that."""
        seen = self.values[~np.isnan(self.values)]
        low, high = self.definition.limits or (0.0, 1.0)
        holds = math.isfinite(high - low) and bool(((seen >= low) & (seen <= high)).all())
        return (low, high) if holds and not self.is_dataset_level else None

    def declared_bounds(self) -> Interval | None:
        """Its bounds if they are finite and declared. Rows yet unseen could break a guess."""
        return self.bounded() if self.definition.limits else None

    def flips(self) -> NDArray[np.bool_]:
        """The rows whose trials differ in label, or in score by half its range."""
        ok = self.status == OK
        if self.scores.shape[1] == 1 or self.is_dataset_level:
            return np.zeros(len(ok), bool)
        if self.labels is not None:
            first = self.labels[np.arange(len(ok)), ok.argmax(axis=1)]
            return np.asarray(((self.labels != first[:, None]) & ok).any(axis=1))
        if not (bounds := self.bounded()):
            return np.zeros(len(ok), bool)
        spread = np.fmax.reduce(self.scores, axis=1) - np.fmin.reduce(self.scores, axis=1)
        return np.asarray(spread >= (bounds[1] - bounds[0]) / 2)
