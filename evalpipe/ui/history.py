"""The geometry of each metric's history over a spec's runs, in percent."""

from itertools import pairwise
from typing import Any

from evalpipe.report import charts, wording
from evalpipe.results.metric import Definition
from evalpipe.results.run import Run

MOST_RUNS = 60


def histories(runs: list[Run]) -> list[dict[str, Any]]:
    """A plot for each metric, of the latest runs, in the order in which they were made."""
    runs = runs[-MOST_RUNS:]
    plots = []
    for name in dict.fromkeys(name for run in reversed(runs) for name in run.metrics):
        figures = {
            n: wording.figure(run, name) for n, run in enumerate(runs) if name in run.metrics
        }
        ends = [end for value, ci in figures.values() if value is not None for end in ci or [value]]
        if not ends:
            continue
        low, high = min(ends), max(ends)
        points = [
            bar
            | {"run": runs[n], "x": round(100 * (n + 0.5) / len(runs), 2)}
            | {"told": f"{wording.number(value)} ({wording.interval(ci)})".removesuffix(" ()")}
            for n, (value, ci) in figures.items()
            if (bar := charts.bar(value, ci, low, high))
        ]
        title = wording.title(runs[max(figures)], name)
        changes = _evaluator_changes(runs, name)
        plots.append(
            {"title": title, "low": low, "high": high, "points": points, "changes": changes}
        )
    return plots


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
