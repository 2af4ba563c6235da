"""How far two sets of labels or scores agree, and a mean corrected by the better set."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.results.stats.intervals import (
    ALPHA,
    NORMAL,
    Interval,
    Values,
    edges,
    interval_within,
    mean_interval,
)
from evalpipe.results.stats.paired import Difference, corpus_difference


def label_agreement(people: Sequence[str], judge: Sequence[str]) -> dict[str, Any]:
    """Accuracy, Cohen's kappa, and counts as `confusion[people's label][judge's label]`."""
    pairs = Counter(zip(people, judge, strict=True))
    by_people, by_judge = Counter(people), Counter(judge)
    labels = sorted(by_people | by_judge)
    hits = np.array([one == other for one, other in zip(people, judge, strict=True)], float)
    chance = sum(by_people[label] * by_judge[label] for label in labels) / len(people) ** 2
    return {
        "accuracy": float(hits.mean()),
        "accuracy_ci": mean_interval(hits, (0.0, 1.0)),
        "kappa": (float(hits.mean()) - chance) / (1 - chance) if chance < 1 else None,
        "confusion": {one: {other: pairs[one, other] for other in labels} for one in labels},
    }


def correlations(people: Values, judge: Values) -> dict[str, float | None]:
    """Spearman's and Pearson's coefficients. Neither exists if one side never varies."""
    if not np.ptp(people) or not np.ptp(judge):
        return {"spearman": None, "pearson": None}
    spearman = np.corrcoef(_ranks(people), _ranks(judge))[0, 1]
    return {"spearman": float(spearman), "pearson": float(np.corrcoef(people, judge)[0, 1])}


def spearman_difference(
    people: Values, one: Values, other: Values
) -> tuple[list[float], Difference]:
    """Each judge's rank correlation with people, and a paired bootstrap of their difference."""
    truth, *judges = map(_ranks, (people, one, other))
    moments = [
        np.column_stack([np.ones(len(truth)), truth, r, truth**2, r**2, truth * r]) for r in judges
    ]

    def correlation(sums: Any) -> Any:
        x, y, xx, yy, xy = np.moveaxis(sums[..., 1:] / sums[..., :1], -1, 0)
        return (xy - x * y) / np.sqrt(np.maximum((xx - x**2) * (yy - y**2), 1e-12))

    values = [float(correlation(each.sum(axis=0))) for each in moments]
    return values, corpus_difference((moments[1], moments[0]), (correlation, correlation), ALPHA)


def _ranks(values: Values) -> Values:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[places], np.float64)


def corrected_mean(people: Values, judge: Values, unlabelled: Values) -> tuple[float, Interval]:
    """The mean that people would give all rows, by prediction-powered inference (PPI++).

    It is the judge's mean on the unlabelled rows, plus its bias on the labelled ones. The judge
    is weighted by how well it predicts people, so a useless one costs nothing.
    """
    everything = np.concatenate([judge, unlabelled])
    covariance = float(np.mean((people - people.mean()) * (judge - judge.mean())))
    variance = float(everything.var()) * (1 + len(judge) / len(unlabelled))
    weight = max(0.0, covariance / variance) if variance else 0.0
    own, judges = edges(people, None), edges(everything, None)
    ends = (own[0] - weight * judges[1], own[1] - weight * judges[0])
    residuals = people - weight * judge
    bias = float(residuals.mean())
    low, high = interval_within(residuals, ends)
    noise = NORMAL.inv_cdf(1 - ALPHA / 2) * weight * math.sqrt(everything.var() / len(unlabelled))
    mean = bias + weight * float(unlabelled.mean())
    low, high = mean - math.hypot(bias - low, noise), mean + math.hypot(high - bias, noise)
    return min(max(mean, own[0]), own[1]), (max(low, own[0]), min(high, own[1]))
