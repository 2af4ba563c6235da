"""A metric's figures over all rows, or over a slice of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.core.values import as_text, composed, unpacked
from evalpipe.results import aggregators
from evalpipe.results.metric import ERROR, OK, Metric
from evalpipe.results.stats.intervals import corpus_interval, mean_interval, quantile_interval

MOST_SLICES = 200
_MOST_LABELS = 100


def figures(metric: Metric, problems: list[str], rows: Any = slice(None)) -> dict[str, Any]:
    """Its aggregates with their intervals, and how many trials were scored, skipped and failed."""
    status = metric.status[rows]
    counts = np.bincount(status.ravel(), minlength=3).tolist()
    found = (
        _of_dataset(metric, rows) if metric.is_dataset_level else _of_rows(metric, rows, problems)
    )
    found |= dict(zip(("scored", "skipped", "errors"), counts, strict=True))
    if not metric.is_dataset_level and (
        short := int(((status == OK).any(1) & ~metric.scored[rows]).sum())
    ):
        has_scores = not np.isnan(metric.scores).all()
        found |= {"too_few_trials": short} if has_scores and metric.status.shape[1] > 1 else {}
    if metric.labels is not None:
        labels = Counter(filter(None, metric.labels[rows][status != ERROR].tolist()))
        found["labels"] = dict(labels.most_common(_MOST_LABELS))
    return found


def headline(found: dict[str, Any], aggregate: str) -> tuple[float | None, Any]:
    """The figure that a metric goes by, with its interval."""
    if "value" in found or aggregate == "mean":
        return found.get("value", found.get("mean")), found.get("ci")
    return found.get(aggregate), found.get(f"{aggregate}_ci")


def _of_rows(metric: Metric, rows: Any, problems: list[str]) -> dict[str, Any]:
    values, bounds = metric.values[rows], metric.definition.limits
    values = values[~np.isnan(values)]
    found: dict[str, Any] = {"mean": None, "ci": None}
    found |= dict.fromkeys(map(aggregators.name_of, metric.aggregate))
    if not len(values):
        return found
    if not isinstance(metric.reduce, str):  # a user's reducer may leave the scores' range
        bounds = None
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
    statistics, value_of = (
        metric.statistics[rows][metric.scored[rows]],
        metric.definition.value_of(),
    )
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
        found[value] = {"rows": len(indices), "metrics": {}}
        for metric in metrics:
            own = found[value]["metrics"][metric.name] = figures(
                metric, problems, np.array(indices)
            )
            if metric.is_dataset_level and metric.statistics is None:
                own["value"] = metric.slices.get(column, {}).get(value)
    return found
