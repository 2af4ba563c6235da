"""The geometry of each metric's history over a spec's runs, in percent."""

from itertools import pairwise
from typing import Any

from evalpipe.report import charts, wording
from evalpipe.results.metric import Definition
from evalpipe.results.run import Run, metric_names

MOST_RUNS = 60


def histories(runs: list[Run]) -> list[dict[str, Any]]:
    """A plot for each metric, of the latest runs, in the order in which they were made."""
    runs = runs[-MOST_RUNS:]
    return [plot for name in metric_names(reversed(runs)) if (plot := _plot(runs, name))]


def _plot(runs: list[Run], name: str) -> dict[str, Any] | None:
    figures = {n: wording.figure(run, name) for n, run in enumerate(runs) if name in run.metrics}
    if not (ends := charts.extent(figures.values())):
        return None
    low, high = ends
    points = []
    for number, (value, ci) in figures.items():
        if bar := charts.bar(value, ci, low, high):
            told = wording.number(value)
            if ci:
                told += f" ({wording.interval(ci)})"
            x = round(100 * (number + 0.5) / len(runs), 2)
            points.append({**bar, "run": runs[number], "x": x, "told": told})
    return {
        "title": wording.title(runs[max(figures)], name),
        "low": low,
        "high": high,
        "points": points,
        "changes": _evaluator_changes(runs, name),
    }


def _evaluator_changes(runs: list[Run], name: str) -> list[float]:
    """The place just before each run whose evaluator is not that of the run before it."""
    definitions = [
        (number, Definition(**run.summary["definitions"][name]))
        for number, run in enumerate(runs)
        if name in run.metrics
    ]
    return [
        round(100 * number / len(runs), 2)
        for (_, earlier), (number, later) in pairwise(definitions)
        if later.differs_from(earlier)
    ]
