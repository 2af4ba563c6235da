"""The geometry of a report's charts, in percent. The template draws them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from evalpipe.report import wording
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep

_BINS = 10


def _place(value: float, low: float, high: float) -> float:
    return round(100 * min(1, max(0, (value - low) / (high - low))), 2) if high > low else 50.0


def bar(value: float | None, ends: Any, low: float, high: float) -> dict[str, float] | None:
    """Where a value and its interval lie on an axis from `low` to `high`."""
    if value is None:
        return None
    left, right = (_place(end, low, high) for end in ends or (value, value))
    return {"at": _place(value, low, high), "left": left, "width": round(right - left, 2)}


def extent(figures: Iterable[tuple[float | None, Any]]) -> tuple[float, float] | None:
    """The range that holds these values with their intervals, if there are any."""
    ends = [end for value, ci in figures if value is not None for end in ci or [value]]
    return (min(ends), max(ends)) if ends else None


def axis(sweep: Sweep, name: str) -> tuple[float, float]:
    """The range over which every run's scores for a metric are drawn."""
    metrics = [run.metric(name) for run in sweep if name in run.metrics]
    bounds = [metric.bounded() or metric.definition.limits for metric in metrics]
    if all(ends and math.isfinite(ends[1] - ends[0]) for ends in bounds):
        return min(ends[0] for ends in bounds if ends), max(ends[1] for ends in bounds if ends)
    seen = np.concatenate([[0.0], *(np.append(m.values, m.value or 0.0) for m in metrics)])
    return float(np.nanmin(seen)), float(np.nanmax(seen))


def estimate(run: Run, name: str, ends: tuple[float, float]) -> dict[str, float] | None:
    return bar(*wording.figure(run, name), *ends)


def histogram(run: Run, name: str, ends: tuple[float, float]) -> list[dict[str, Any]]:
    values = run.metric(name).values
    values = values[~np.isnan(values)]
    if not len(values):
        return []
    counts, edges = np.histogram(values, _BINS, ends)
    return [
        {
            "height": max(4, round(100 * count / counts.max())) if count else 0,
            "title": f"{wording.interval(list(edges[n : n + 2]))}: {wording.plural(count, 'row')}",
        }
        for n, count in enumerate(counts.tolist())
    ]


def difference(sweep: Sweep, comparison: dict[str, Any]) -> dict[str, float] | None:
    """On an axis with zero in the middle, which all metrics that lie in 0..1 share."""

    names = {each["metric"] for each in sweep.comparisons}
    sharing = {name for name in names if sweep[0].metric(name).bounded() == (0, 1)}
    if comparison["metric"] not in sharing:
        sharing = {comparison["metric"]}
    alike = [each for each in sweep.comparisons if each["metric"] in sharing]
    ends = [end for each in alike for end in each["ci"] or [each["difference"] or 0]]
    reach = 1.05 * max(map(abs, ends))
    return bar(comparison["difference"], comparison["ci"], -reach, reach)


def tradeoff(sweep: Sweep) -> dict[str, Any] | None:
    """Quality against the target's cost, or against its latency where the cost is unknown."""
    shared = [name for name in sweep[0].metrics if all(name in run.metrics for run in sweep)]
    if len(sweep) < 2 or any("target" not in run.summary["stages"] for run in sweep):
        return None
    in_words: Callable[[float], str]
    stages: list[Any] = [run.summary["stages"]["target"] for run in sweep]
    if all(s["cost"] is not None for s in stages) and any(s["cost"] for s in stages):
        lines = (run.summary["rows"] * run.n_trials for run in sweep)
        xs = [1000 * stage["cost"] / count for stage, count in zip(stages, lines, strict=True)]
        title = "cost"
        unit = "the target's cost for 1,000 rows"
        in_words = wording.dollars
    else:
        xs = [stage["latency"] or 0.0 for stage in stages]
        title = "latency"
        unit = "the target's mean latency"
        in_words = wording.duration
    most = max(xs) * 1.15
    places = [_place(x, 0, most) for x in xs]
    bounded = [name for name in shared if sweep[0].metric(name).bounded()]
    plots = [plot for name in bounded if (plot := _scatter(sweep, name, places))]
    if not plots:
        return None
    return {"title": title, "unit": unit, "most": in_words(most), "plots": plots}


def _scatter(sweep: Sweep, name: str, xs: list[float]) -> dict[str, Any] | None:
    """A point for each run that has a value for the metric. `xs` has each run's place across."""
    figures = [wording.figure(run, name) for run in sweep]
    if not (ends := extent(figures)):
        return None
    margin = (ends[1] - ends[0]) * 0.1 or 0.05
    least, most = axis(sweep, name)
    low = max(least, ends[0] - margin)
    high = min(most, ends[1] + margin)
    points = []
    for number, (value, ci) in enumerate(figures):
        if place := bar(value, ci, low, high):
            points.append({"run": number, "x": xs[number], "value": wording.number(value), **place})
    return {"name": name, "points": points, "low": low, "high": high}
