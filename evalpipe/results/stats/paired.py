"""Tests of the difference between two runs on the same rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalpipe.results.stats.intervals import (
    NORMAL,
    Interval,
    MeanWithEdge,
    Values,
    interval_within,
    percentile_interval,
    resampled_sums,
    small_sample_factor,
)


class Difference(NamedTuple):
    """Candidate less base. `spread` is the standard error, for working out the rows needed."""

    value: float
    ci: Interval
    p: float
    spread: float


def mean_difference(changes: Values, span: float, alpha: float) -> Difference:
    """The interval of the mean change, with the edges at the largest change in either direction.

    Where every row gains or loses the same amount this is about the sign test. `span` is the
    range of the scores, which serves as the edge when no row changed.
    """
    edge = float(np.abs(changes).max()) or span
    ends = (-edge, edge)
    lower, upper = MeanWithEdge.of(changes, -edge, ends), MeanWithEdge.of(-changes, -edge, ends)
    p = min(1.0, 2 * min(lower.share_at_most(0), upper.share_at_most(0)))
    spread = float(changes.std()) / math.sqrt(len(changes))
    return Difference(float(changes.mean()), interval_within(changes, ends, alpha), p, spread)


def quantile_difference(base: Values, candidate: Values, share: float, alpha: float) -> Difference:
    """A paired bootstrap of the difference between two quantiles."""
    rng, rows = np.random.default_rng(0), len(base)
    resamples, at_once = int(np.clip(2e7 / rows, 200, 2000)), max(1, 2_000_000 // rows)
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
    # Where no draw crossed zero, the normal curve says how far beyond them all it lies.
    z = NORMAL.inv_cdf(tail or 0.5 / len(draws))
    z = z if tail else min(z, -abs(value) / max(spread, 1e-12))
    p = max(2 * NORMAL.cdf(z / small_sample_factor(rows)), 2 * 0.5**rows)  # the sign test's least
    return Difference(value, percentile_interval(draws, rows, alpha), min(p, 1), spread)


def rows_needed(difference: Difference, rows: int, alpha: float) -> int | None:
    """About how many rows would show a true difference of this size four times in five."""
    if abs(difference.value) < 1e-12:
        return None
    z = NORMAL.inv_cdf(1 - alpha / 2) + NORMAL.inv_cdf(0.8)
    needed = max(rows * (z * difference.spread / difference.value) ** 2, rows * 1.5, 10)
    return int(float(f"{needed:.2g}"))
