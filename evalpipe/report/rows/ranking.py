"""How well each row did, so that the worst can be read first."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evalpipe.results.metric import ERROR, Metric
from evalpipe.results.run import Run
from evalpipe.results.stats.intervals import Values

Places = NDArray[np.intp]
"""The positions of some rows in a run. -1 stands for a row that the run does not have."""

Mask = NDArray[np.bool_]


def _is_classification(metric: Metric) -> bool:
    builtin = (metric.definition.corpus or {}).get("builtin")
    return builtin == "precision_recall_f1" and metric.statistics is not None


def row_metrics(run: Run, names: Sequence[str] | None = None) -> list[Metric]:
    """The metrics that say something of each row."""
    metrics = (run.metric(name) for name in names or run.metrics)
    return [each for each in metrics if not each.is_dataset_level or _is_classification(each)]


def is_graded(metric: Metric) -> bool:
    """Whether it has a best and a worst score, so that a row can fail it."""
    return bool(metric.bounded()) or _is_classification(metric)


def graded_or_all(metrics: list[Metric]) -> list[Metric]:
    """Those to rank rows by. Time and cost count only if nothing else is scored."""
    return [metric for metric in metrics if is_graded(metric)] or metrics


def gated_names(run: Run) -> set[str]:
    return {gate["metric"] for gate in run.summary["gates"]}


def row_values(metric: Metric) -> Values:
    """Each row's score. Under a classification's F1, a row is right (1) or wrong (0)."""
    if metric.statistics is None or not _is_classification(metric):
        return metric.values
    predicted, true, both = (part.sum(axis=1) for part in np.split(metric.statistics[:, :-1], 3, 1))
    return np.where(metric.scored, predicted + true == 2 * both, np.nan)


def goodness(metric: Metric, values: Values | None = None) -> Values:
    """Scores from 0 (worst) to 1 (best), so that metrics can be set side by side."""
    rows = row_values(metric)
    values = rows if values is None else values
    seen = rows[~np.isnan(rows)]
    if _is_classification(metric) or not len(seen):
        return values
    low, high = metric.bounded() or (seen.min(), seen.max())
    share = (values - low) / (high - low) if high > low else values * 0 + 0.5
    return np.asarray(share if metric.definition.sign > 0 else 1 - share)


def fails(metric: Metric) -> Mask:
    """The rows that have the label `fail`, or a score in the worse half of its range."""
    failed = goodness(metric) < 0.5 if is_graded(metric) else np.zeros(len(metric.values), bool)
    if metric.labels is not None:
        failed |= (metric.labels == "fail").any(axis=1)
    return np.asarray(failed)


def deciding_metrics(run: Run) -> list[Metric]:
    """Those by which a row counts as failed: the gated ones, if there are any."""
    gated = gated_names(run)
    metrics = row_metrics(run)
    return [each for each in metrics if each.name in gated and is_graded(each)] or metrics


def has_errors(run: Run, names: Sequence[str] | None = None) -> Mask:
    failed = np.zeros(run.summary["rows"], bool)
    for name in names or run.metrics:
        failed |= (run.metric(name).status == ERROR).any(axis=1)
    return failed


def badness(run: Run, names: Sequence[str] | None = None) -> Values:
    """For each row: from 0 to 1 by its mean score, and 2 more if it has an error."""
    total = np.zeros(run.summary["rows"])
    count = np.zeros(run.summary["rows"])
    for good in map(goodness, graded_or_all(row_metrics(run, names))):
        total += np.nan_to_num(1 - good)
        count += ~np.isnan(good)
    return np.asarray(total / np.maximum(count, 1) + 2 * has_errors(run, names))


def worst_trials(run: Run, rows: Places, names: Sequence[str] | None = None) -> Places:
    """For each of these rows, the trial that best explains it: one that failed, or the worst."""
    faults = np.zeros((len(rows), run.n_trials))
    if run.n_trials > 1:
        names = names or list(run.metrics)
        for name in names:
            faults += 2 * len(names) * (run.metric(name).status[rows] == ERROR)
        for metric in graded_or_all(row_metrics(run, names)):
            faults += np.nan_to_num(1 - goodness(metric, metric.scores[rows]))
    return np.asarray(faults.argmax(axis=1))
