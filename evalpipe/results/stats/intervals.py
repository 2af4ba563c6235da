"""Intervals for one sample of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Interval = tuple[float, float]

ALPHA = 0.05
NORMAL = NormalDist()
_NEARLY_NORMAL = 400
_BLOCKS = 2000


def edges(values: Values, bounds: Interval | None, least_reach: float = 0) -> Interval:
    """How low and high a score could be: its bounds, or else some way past those that were seen."""
    low = float(values.min())
    high = float(values.max())
    mean = float(values.mean())
    floor, ceiling = bounds or _likely_bounds(low, high)
    if math.isfinite(ceiling - floor):
        return min(floor, low), max(ceiling, high)
    reach = max(15 / len(values), least_reach)  # by simulation, enough for log-normal scores
    return max(low - reach * (mean - low), floor), min(high + reach * (high - mean), ceiling)


def _likely_bounds(low: float, high: float) -> Interval:
    """For scores that declare no bounds, and were seen from `low` to `high`."""
    if low < 0:
        return -math.inf, math.inf
    return 0.0, (1.0 if high <= 1 else math.inf)


@dataclass(frozen=True)
class MeanWithEdge:
    """What the mean could be, had one more row been seen at `edge` (Gaffke's bound).

    It is the mean under random Dirichlet weights, matched by a beta distribution. On scores of 0
    and 1 the match is exact, and the bound is that of Clopper and Pearson.
    """

    low: float
    span: float
    a: float
    b: float

    @classmethod
    def of(cls, values: Values, edge: float, ends: Interval) -> "MeanWithEdge":
        span = ends[1] - ends[0]
        scaled = (np.append(values, edge) - ends[0]) / (span or 1)
        mean = float(scaled.mean())
        variance = float(scaled.var()) / (len(scaled) + 1)
        if variance < 1e-24:
            return cls(edge, 0.0, 1.0, 1.0)
        weight = mean * (1 - mean) / variance - 1
        return cls(ends[0], span, mean * weight, (1 - mean) * weight)

    def quantile(self, share: float) -> float:
        a, b = self.a, self.b
        if not self.span:
            return self.low
        if min(a, b) < _NEARLY_NORMAL:
            from scipy.special import betaincinv

            return self.low + self.span * float(betaincinv(a, b, share))
        # Cornish and Fisher's expansion is good to a thousandth of the width here, without scipy.
        z = NORMAL.inv_cdf(share)
        spread = math.sqrt(a * b / (a + b + 1)) / (a + b)
        skew = 2 * (b - a) * math.sqrt((a + b + 1) / (a * b)) / (a + b + 2)
        return self.low + self.span * (a / (a + b) + spread * (z + skew * (z * z - 1) / 6))


def interval_within(values: Values, ends: Interval, alpha: float = ALPHA) -> Interval:
    """The interval of the mean of values that lie within `ends`."""
    lower, upper = (MeanWithEdge.of(values, edge, ends) for edge in ends)
    return lower.quantile(alpha / 2), upper.quantile(1 - alpha / 2)


def mean_interval(values: Values, bounds: Interval | None) -> Interval | None:
    """The 95% interval of the mean. One value of unknown range has none."""
    ends = edges(values, bounds)
    return None if len(values) < 2 and ends[0] == ends[1] else interval_within(values, ends)


def quantile_interval(values: Values, share: float, bounds: Interval | None) -> Interval:
    """The bootstrap interval of a quantile, in its exact form: two of the ordered values."""
    from scipy.special import bdtr

    # With too few rows to reach that far into the tail, an edge stands in for the missing one.
    count = len(values)
    enough = math.log(ALPHA / 2) / math.log(min(max(share, 1 - share), 0.999))
    low, high = edges(values, bounds, 1 + math.log(enough / count))
    reach = 3 * math.sqrt(count) + 2
    ranks = np.arange(
        max(0, int(count * share - reach)), min(count, int(count * share + reach)) + 1
    )
    first, last = ranks[np.searchsorted(bdtr(ranks, count, share), [ALPHA / 2, 1 - ALPHA / 2])]
    ordered = np.concatenate([[low], np.sort(values), [high]])
    return float(ordered[first]), float(ordered[last + 1])


def resampled_sums(statistics: NDArray[Any], resamples: int = 2000) -> NDArray[np.float64]:
    """Column sums over bootstrap samples of the rows, the same for the same number of rows.

    Many rows are first dealt at random into blocks, which are then drawn as the rows would be.
    """
    rng = np.random.default_rng(0)
    if len(statistics) > _BLOCKS:
        starts = np.linspace(0, len(statistics), _BLOCKS, endpoint=False).astype(int)
        dealt = statistics[rng.permutation(len(statistics))]
        statistics = np.add.reduceat(dealt, starts, dtype=np.float64)
    count = len(statistics)
    drawn = rng.integers(count, size=(resamples, count)) + np.arange(resamples)[:, None] * count
    weights = np.bincount(drawn.ravel(), minlength=resamples * count).reshape(resamples, count)
    return np.asarray(weights.astype(np.float64) @ statistics)


def percentile_interval(draws: Values, rows: int, alpha: float = ALPHA) -> Interval:
    """The middle of the bootstrap's draws, widened for few rows as Student's t widens z."""
    z = NORMAL.inv_cdf(1 - alpha / 2) * small_sample_factor(rows)
    low, high = np.quantile(draws, [NORMAL.cdf(-z), NORMAL.cdf(z)])
    return float(low), float(high)


def small_sample_factor(rows: int) -> float:
    return 1 + 3 / max(rows - 1, 1)


def corpus_interval(
    statistics: NDArray[Any], value_of: Callable[[Any], Any], bounds: Interval | None
) -> Interval:
    """The bootstrap interval of a function of the rows' summed statistics."""
    rows = len(statistics)
    value = float(value_of(statistics.sum(axis=0)))
    low, high = percentile_interval(value_of(resampled_sums(statistics)), rows)
    if bounds:  # no resample shows a kind of row that the sample happens to lack
        unseen = 1 - (ALPHA / 2) ** (1 / rows)
        low = min(low, value - unseen * (value - bounds[0]))
        high = max(high, value + unseen * (bounds[1] - value))
    return low, high
