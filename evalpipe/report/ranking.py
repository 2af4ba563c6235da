"""Which rows to read first: the worst of a run, or the most regressed of a comparison."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evalpipe.results.metric import ERROR, Metric
from evalpipe.results.run import Run
from evalpipe.results.stats.intervals import Values

Places = NDArray[np.intp]
"""For each row of the first run, its position in some run, or -1."""


def row_metrics(run: Run, names: Sequence[str] | None = None) -> list[Metric]:
    metrics = (run.metric(name) for name in names or run.metrics)
    return [metric for metric in metrics if not metric.is_dataset_level]


def goodness(metric: Metric) -> Values:
    """Each row's score from 0 (worst) to 1 (best), so that metrics can be set side by side."""
    seen = metric.values[~np.isnan(metric.values)]
    if not len(seen):
        return metric.values
    low, high = metric.bounded() or (seen.min(), seen.max())
    share = (metric.values - low) / (high - low) if high > low else metric.values * 0 + 0.5
    return np.asarray(share if metric.definition.sign > 0 else 1 - share)


def has_errors(run: Run, names: Sequence[str] | None = None) -> NDArray[np.bool_]:
    failed = np.zeros(run.summary["rows"], bool)
    for name in names or run.metrics:
        failed |= (run.metric(name).status == ERROR).any(axis=1)
    return failed


def badness(run: Run, names: Sequence[str] | None = None) -> Values:
    """Errors first, then by mean score. Time and cost count only if nothing else is scored."""
    metrics = row_metrics(run, names)
    total, count = np.zeros((2, run.summary["rows"]))
    for good in map(goodness, [metric for metric in metrics if metric.bounded()] or metrics):
        total, count = total + np.nan_to_num(1 - good), count + ~np.isnan(good)
    return np.asarray(total / np.maximum(count, 1) + 2 * has_errors(run, names))


def worst_trials(run: Run, rows: Places, names: Sequence[str] | None = None) -> Places:
    """For each of these rows, the trial that best explains it: one that failed, or the worst."""
    metrics = [run.metric(name) for name in names or run.metrics]
    faults = np.zeros((len(rows), run.n_trials))
    for metric in metrics:
        faults += len(metrics) * 2 * (metric.status[rows] == ERROR)
    by_row = row_metrics(run, names)
    for metric in [metric for metric in by_row if metric.bounded()] or by_row:
        low, high = metric.ends()
        shares = (metric.scores[rows] - low) / ((high - low) or 1)
        faults += np.nan_to_num(1 - shares if metric.definition.sign > 0 else shares)
    return np.asarray(faults.argmax(axis=1))


def aligned(values: Values, places: Places) -> Values:
    return np.where(places >= 0, values[places], np.nan)


def regression(runs: Sequence[Run], places: Sequence[Places]) -> Values:
    """How much each of the base's rows lost in the candidate where it lost most."""
    before = badness(runs[0])
    losses = [
        aligned(badness(run), own) - before for run, own in zip(runs[1:], places[1:], strict=True)
    ]
    worst = np.nan_to_num(np.fmax.reduce(losses))
    # After the rows that regressed come those that gained, and last those that stayed the same.
    gain = np.nan_to_num(np.fmin.reduce(losses))
    return np.asarray(
        np.where(worst > 1e-12, 10 + worst, np.where(gain < -1e-12, 5 - gain, before))
    )
