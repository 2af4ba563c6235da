"""A metric's figures over all rows, or over a slice of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.core.values import as_text, composed, unpacked
from evalpipe.results import aggregators
from evalpipe.results.metric import ERROR, Metric
from evalpipe.results.stats.intervals import corpus_interval, mean_interval, quantile_interval

MOST_SLICES = 200
_MOST_LABELS = 100


def figures(metric: Metric, problems: list[str], rows: Any = slice(None)) -> dict[str, Any]:
    """Its aggregates with their intervals, and how many trials were scored, skipped and failed."""
    status = metric.status[rows]
    counts = np.bincount(status.ravel(), minlength=3).tolist()
    if metric.is_dataset_level:
        found = _of_dataset(metric, rows)
    else:
        found = _of_rows(metric, rows, problems)
    found |= dict(zip(("scored", "skipped", "errors"), counts, strict=True))
    if metric.status.shape[1] > 1:
        short = int(metric.has_too_few_trials(rows).sum())
        if short and not np.isnan(metric.scores).all():
            found["too_few_trials"] = short
    if metric.labels is not None:
        labels = Counter(filter(None, metric.labels[rows][status != ERROR].tolist()))
        found["labels"] = dict(labels.most_common(_MOST_LABELS))
    return found


def main_figure(found: dict[str, Any], aggregate: str) -> tuple[float | None, Any]:
    """The figure that a metric goes by, with its interval."""
    if "value" in found or aggregate == "mean":
        return found.get("value", found.get("mean")), found.get("ci")
    return found.get(aggregate), found.get(f"{aggregate}_ci")


def _of_rows(metric: Metric, rows: Any, problems: list[str]) -> dict[str, Any]:
    values = metric.values[rows]
    values = values[~np.isnan(values)]
    found: dict[str, Any] = {"mean": None, "ci": None}
    found |= dict.fromkeys(map(aggregators.name_of, metric.aggregate))
    if not len(values):
        return found
    # A user's reducer may leave the scores' range.
    bounds = metric.definition.limits if isinstance(metric.reduce, str) else None
    found["ci"] = mean_interval(values, bounds or metric.bounded() or (-np.inf, np.inf))
    for statistic in dict.fromkeys(("mean", *metric.aggregate)):
        name = aggregators.name_of(statistic)
        try:
            found[name] = aggregators.aggregate(values, statistic)
        except aggregators.StatisticFailed as error:
            problems.append(f"{metric.name}: the aggregator {error}")
        if isinstance(statistic, str) and (share := aggregators.quantile_of(name)) is not None:
            found[f"{name}_ci"] = quantile_interval(values, share, bounds)
    return found


def _of_dataset(metric: Metric, rows: Any) -> dict[str, Any]:
    if metric.statistics is None:
        return {"value": metric.value}
    statistics = metric.statistics[rows][metric.scored[rows]]
    value_of = metric.definition.value_of()
    if not len(statistics):
        return {"value": None}
    interval = corpus_interval(statistics, value_of, metric.definition.limits)
    return {"value": float(value_of(statistics.sum(axis=0))), "ci": interval}


def slices_of(cells: Sequence[Any]) -> dict[str, list[int]]:
    """The rows under each value. A row with a list of values, such as tags, is under each."""
    rows: dict[str, list[int]] = {}
    for index, cell in enumerate(cells):
        listed = unpacked(cell)
        values = listed if isinstance(listed, list) else [cell]
        for value in dict.fromkeys(composed(as_text(each)).strip() for each in values or [None]):
            rows.setdefault(value or "(blank)", []).append(index)
    return dict(sorted(rows.items()))


def slice_figures(
    metrics: Sequence[Metric], column: str, cells: Sequence[Any], problems: list[str]
) -> dict[str, Any]:
    """Each metric's figures for each value of a column."""
    found: dict[str, Any] = {}
    for value, indices in slices_of(cells).items():
        rows = np.array(indices)
        by_metric = {}
        for metric in metrics:
            by_metric[metric.name] = figures(metric, problems, rows)
            if metric.is_dataset_level and metric.statistics is None:
                by_metric[metric.name]["value"] = metric.slices.get(column, {}).get(value)
        found[value] = {"rows": len(rows), "metrics": by_metric}
    return found
