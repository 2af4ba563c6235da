"""What a run's metrics are for: which one it goes by, and where a RAG app's failures arise."""

from dataclasses import dataclass

import numpy as np

from evalpipe.evaluators.registry import builtins
from evalpipe.report.rows import ranking
from evalpipe.report.rows.ranking import Mask
from evalpipe.results.metric import Metric
from evalpipe.results.run import Run

_OF_RETRIEVAL = ("context_recall", "context_precision")
_SHOWS_A_MISS = ("hit_rate", "recall_at_k", "context_recall")
"""The retrieval metrics that best say whether what was needed was found."""
_OF_RIGHTNESS = ("correctness", "qa", "human_vs_ai", "exact_match", "contains", "numeric_match")


def _builtin(run: Run, name: str) -> str:
    evaluator = run.summary["definitions"][name]["evaluator"]
    return str((run.spec.get("evaluators", {}).get(evaluator) or {}).get("use") or evaluator)


def _is_retrieval(run: Run, name: str) -> bool:
    builtin = builtins().get(_builtin(run, name))
    return bool(builtin and (builtin.family == "retrieval" or builtin.name in _OF_RETRIEVAL))


def main_metric(run: Run) -> str | None:
    """The metric that a page's opening sentence is about.

    It prefers one that has a value, then a grade to a measure such as time, then one of the answer
    to one of retrieval, and then one that has a gate.
    """
    gated = ranking.gated_names(run)

    def priority(name: str) -> tuple[bool, ...]:
        figures = run.metrics[name]
        metric = run.metric(name)
        is_empty = figures.get("mean") is None and figures.get("value") is None
        is_measure = not metric.is_dataset_level and not ranking.is_graded(metric)
        return is_empty, is_measure, _is_retrieval(run, name), name not in gated

    return min(run.metrics, key=priority, default=None)


@dataclass(frozen=True)
class Split:
    """The rows that fail the metric `answer`, by what the metric `retrieval` says of them.

    `reason` says why `answer` was chosen from the run's metrics.
    """

    answer: str
    reason: str
    retrieval: str
    groups: dict[str, Mask]


def split_of(run: Run) -> Split | None:
    """For a run that scores both its retrieval and its answers."""
    graded = list(filter(ranking.is_graded, ranking.row_metrics(run)))
    of_retrieval = [each for each in graded if _is_retrieval(run, each.name)]
    of_answer = [each for each in graded if not _is_retrieval(run, each.name)]
    if not of_retrieval or not of_answer:
        return None
    retrieval = min(of_retrieval, key=lambda each: _place(run, each, _SHOWS_A_MISS))
    answer, reason = _answer_metric(run, of_answer)
    wrong = ranking.fails(answer)
    found = retrieval.values
    is_judged = _builtin(run, retrieval.name) == "context_recall"
    is_missed = found < 0.5 if is_judged else found == 0
    groups = {
        "not retrieved": wrong & is_missed,
        "retrieved, but answered wrongly": wrong & ~is_missed & ~np.isnan(found),
    }
    if (unknown := wrong & np.isnan(found)).any():
        groups["answered wrongly, with no retrieval score"] = unknown
    return Split(answer.name, reason, retrieval.name, groups)


def _answer_metric(run: Run, metrics: list[Metric]) -> tuple[Metric, str]:
    """A gated one comes first, as it does for the opening sentence and the filter "Failed"."""
    gated = ranking.gated_names(run)
    for metric in metrics:
        if metric.name in gated:
            return metric, "the answer's first gated metric"
    metric = min(metrics, key=lambda each: _place(run, each, _OF_RIGHTNESS))
    if _builtin(run, metric.name) in _OF_RIGHTNESS:
        return metric, "the metric that best says whether an answer is right"
    return metric, "the answer's first metric"


def _place(run: Run, metric: Metric, preferred: tuple[str, ...]) -> int:
    builtin = _builtin(run, metric.name)
    return preferred.index(builtin) if builtin in preferred else len(preferred)
