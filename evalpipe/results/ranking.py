"""For each metric: the best of some runs, those that tie with it, and the cheapest of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.results.compare import compare_runs, pair_rows
from evalpipe.results.metric import ERROR
from evalpipe.results.pairing import difference
from evalpipe.results.run import Run, metric_names
from evalpipe.results.stats.intervals import ALPHA
from evalpipe.results.summary import main_figure


def rank_runs(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """A run is `tied` if it is not shown to be worse than the best, which is not to be as good."""
    names = metric_names(runs)
    rankings = (_rank(name, [run for run in runs if name in run.metrics]) for name in names)
    return [ranking for ranking in rankings if ranking]


def _rank(name: str, runs: list[Run]) -> dict[str, Any] | None:
    scored = [run for run in runs if _figure(run, name) is not None]
    if not scored:
        return None
    best = max(scored, key=lambda run: _standing(run, name))
    others = [run for run in scored if run is not best]
    verdicts = compare_runs([best, *others], strict=False, metrics=[name])
    tied = [
        run
        for run, each in zip(others, verdicts, strict=True)
        if each["verdict"] != "worse" and not _is_worse_for_failing(best, run, name, len(others))
    ]

    first, *later = (run.metric(name).definition for run in scored)
    return {
        "metric": name,
        "best": best.id,
        "tied": [run.id for run in tied],
        "cheapest": _cheapest([best, *tied]),
        "evaluator_differs": any(each.differs_from(first) for each in later),
    }


def costs_of(run: Run) -> tuple[float | None, float | None]:
    """What decides which run is cheaper: the app's own cost, and then that of all the results."""
    return run.target_cost, run.summary["cost"]


def _cheapest(runs: Sequence[Run]) -> str | None:
    """Its id, if every run's cost is known."""
    if any(None in costs_of(run) for run in runs):
        return None
    return min(runs, key=costs_of).id


def _is_worse_for_failing(best: Run, run: Run, name: str, rivals: int) -> bool:
    """Whether it is shown to be worse once what failed counts as the worst score."""
    if not run.metrics[name]["errors"] or run.metric(name).is_dataset_level:
        return False
    definition = best.metric(name).definition
    ahead, behind = (each.metric(name).with_errors_as(definition.worst_end) for each in (best, run))
    tested = difference(ahead, behind, pair_rows(best, run).scored(ahead, behind), ALPHA)
    if tested is None:
        return False
    _, test = tested
    return test.p < ALPHA / rivals and test.value * definition.sign < 0


def _figure(run: Run, name: str) -> float | None:
    return main_figure(run.metrics[name], run.summary["definitions"][name]["aggregate"])[0]


def _standing(run: Run, name: str) -> float:
    """Its figure, with higher the better. What failed counts as the worst score."""
    metric = run.metric(name)
    figure = _figure(run, name) or 0.0
    if failed := float(np.mean(metric.status == ERROR)):
        figure += failed * (metric.extreme(metric.definition.worst_end) - figure)
    return round(metric.definition.sign * figure, 12)
