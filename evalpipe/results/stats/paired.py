"""Tests of the difference between two runs on the same rows."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalpipe.results.stats.intervals import (
    NORMAL,
    Interval,
    Values,
    percentile_interval,
    resampled_sums,
    small_sample_factor,
)

_SUBSETS = 20_000
_DRAWN_SINGLY = 128
_LEAST_GAIN = 1e-9


class Difference(NamedTuple):
    """A metric's difference between two runs.

    It is the candidate's less the base's. `spread` is the standard error.
    """

    value: float
    ci: Interval
    p: float
    spread: float


def mean_difference(changes: Values, span: float, alpha: float) -> Difference:
    """A sign-flip permutation test of the mean change, and the interval that agrees with it.

    Flipping the signs of some rows gives a mean as high as the real one exactly if those rows' own
    mean is at most 0. So the means of random subsets give both p and the interval (Hartigan, 1969).
    `span` is the range of the scores, which bounds the interval when no row changed.
    """
    side = 1.0 if changes.sum() >= 0 else -1.0
    gains = changes * side
    value = float(gains.mean())
    edge = float(np.abs(gains).max()) or span
    means = _subset_means(gains)
    p = _p_value(gains, means)
    low, high = np.quantile(means, [alpha / 2, 1 - alpha / 2], method="inverted_cdf")
    if 2 * 0.5 ** len(gains) >= alpha:  # too few rows to rule anything out
        low, high = -max(edge, span), max(edge, span)
    # No subset shows a kind of change that the sample happens to lack.
    unseen = 1 - (alpha / 2) ** (1 / len(gains))
    high = max(high, value + unseen * (edge - value))
    if p < alpha:
        low = max(low, min(value, _LEAST_GAIN))
    else:
        low = min(low, value - unseen * (edge + value), 0.0)
    ends = (float(low), float(high)) if side > 0 else (-float(high), -float(low))
    return Difference(value * side + 0.0, ends, p, float(changes.std()) / math.sqrt(len(changes)))


def _p_value(gains: Values, means: Values) -> float:
    """Two-sided, for gains whose sum is not negative."""
    changed = gains[gains != 0]
    losses = int((changed < 0).sum())
    if not losses:
        return min(1.0, 2 * 0.5 ** len(changed))
    if np.ptp(np.abs(changed)) < 1e-12:  # as for passes and fails, where this is McNemar's test
        from scipy.special import bdtr

        return min(1.0, 2 * float(bdtr(losses, len(changed), 0.5)))
    as_high = int((means <= 1e-12 * np.abs(changed).max()).sum())
    hoeffding = math.exp(-(changed.sum() ** 2) / (2 * (changed**2).sum()))  # for beyond the draws
    allowed = as_high + 1.5 * math.sqrt(as_high) + 1  # with room for the draws' own noise
    return min(1.0, 2 * allowed / (len(means) + 1), 2 * hoeffding)


def _subset_means(gains: Values) -> Values:
    """The means of random subsets, the same for the same values in any order.

    The largest changes are drawn one by one. The sum of the others is nearly normal.
    """
    ordered = gains[np.lexsort((gains, -np.abs(gains)))]
    largest, rest = ordered[:_DRAWN_SINGLY], ordered[_DRAWN_SINGLY:]
    sums, sizes = np.stack([largest, np.ones(len(largest))]) @ _subsets()[: len(largest)]
    if count := len(rest):
        rng = np.random.default_rng(1)
        more = rng.binomial(count, 0.5, _SUBSETS)
        spread = np.sqrt(rest.var() * more * (count - more) / max(count - 1, 1))
        sums = sums + rng.normal(more * rest.mean(), spread)
        sizes = sizes + more
    return np.asarray(sums / np.maximum(sizes, 1))


@cache
def _subsets() -> Values:
    return (
        np.random.default_rng(0).integers(0, 2, (_DRAWN_SINGLY, _SUBSETS), np.uint8).astype(float)
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction of each p-value for the number of them."""
    corrected = [0.0] * len(p_values)
    highest = 0.0
    for rank, place in enumerate(np.argsort(p_values, kind="stable").tolist()):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[place]))
        corrected[place] = highest
    return corrected


def quantile_difference(base: Values, candidate: Values, share: float, alpha: float) -> Difference:
    """A paired bootstrap of the difference between two quantiles."""
    rng = np.random.default_rng(0)
    rows = len(base)
    resamples = int(np.clip(2e7 / rows, 200, 2000))
    at_once = max(1, 2_000_000 // rows)
    draws = []
    for start in range(0, resamples, at_once):
        drawn = rng.integers(rows, size=(min(at_once, resamples - start), rows))
        draws.append(np.quantile(candidate[drawn], share, 1) - np.quantile(base[drawn], share, 1))
    value = float(np.quantile(candidate, share) - np.quantile(base, share))
    return _from_draws(value, np.concatenate(draws), rows, alpha)


def corpus_difference(
    statistics: tuple[NDArray[Any], NDArray[Any]],
    values_of: tuple[Callable[[Any], Any], Callable[[Any], Any]],
    alpha: float,
) -> Difference:
    """A paired bootstrap of a dataset-level metric, from each run's statistics per row."""
    sides = list(zip(statistics, values_of, strict=True))
    before, after = (float(value_of(rows.sum(axis=0))) for rows, value_of in sides)
    drawn_before, drawn_after = (value_of(resampled_sums(rows)) for rows, value_of in sides)
    return _from_draws(after - before, drawn_after - drawn_before, len(statistics[0]), alpha)


def _from_draws(value: float, draws: Values, rows: int, alpha: float) -> Difference:
    tail = min(float(np.mean(draws <= 1e-12)), float(np.mean(draws >= -1e-12)), 0.5)
    spread = float(draws.std())
    if tail:
        z = NORMAL.inv_cdf(tail)
    else:  # no draw crossed zero, so the normal curve says how far beyond them all it lies
        z = min(NORMAL.inv_cdf(0.5 / len(draws)), -abs(value) / max(spread, 1e-12))
    p = max(2 * NORMAL.cdf(z / small_sample_factor(rows)), 2 * 0.5**rows)  # the sign test's least
    return Difference(value, percentile_interval(draws, rows, alpha), min(p, 1), spread)


def rows_needed(difference: Difference, rows: int, alpha: float) -> int | None:
    """About how many rows would show a true difference of this size four times in five."""
    if abs(difference.value) < 1e-12:
        return None
    z = NORMAL.inv_cdf(1 - alpha / 2) + NORMAL.inv_cdf(0.8)
    needed = max(rows * (z * difference.spread / difference.value) ** 2, rows * 1.5, 10)
    return int(float(f"{needed:.2g}"))
