"""The edges between evaluators: which reads whose results, as in `scores.faithfulness.score`."""

import re
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from evalpipe.core.columns import candidates
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.mapping import Binding
from evalpipe.core.paths import RowPath
from evalpipe.core.score import metric_name
from evalpipe.engine.pipeline import Pipeline
from evalpipe.engine.plan import SCORES, Stage

PARTS = ("score", "label", "explanation")
"""What can be read of another evaluator's result."""

_INTO_SCORES = re.compile(rf"(\$\.)?{SCORES}[.\[]")


def reads_scores(evaluator: Evaluator, columns: Sequence[str]) -> bool:
    """Whether it reads another's result. A dataset's own column named `scores` wins."""
    paths = [*evaluator.inputs.values(), *(field.name for field in evaluator.fields)]
    into_scores = [path for path in paths if isinstance(path, str) and _INTO_SCORES.match(path)]
    return not candidates(SCORES, columns) and not set(into_scores) <= set(columns)


def upstream_metrics(
    reader: Evaluator, binding: Binding, evaluators: Sequence[Evaluator]
) -> dict[str, str]:
    """The metrics that the inputs read, each with the evaluator that gives it."""
    found = {}
    for name, path in binding.sources.items():
        if not isinstance(path, RowPath) or path.column != SCORES:
            continue
        key = ("inputs", name)
        if len(path.steps) < 2 or path.rest or path.steps[-1] not in PARTS:
            raise UsageError(
                f'reads "{path.text}". Another evaluator\'s result is read as '
                "scores.METRIC.score, scores.METRIC.label or scores.METRIC.explanation.",
                key,
            )
        metric = ".".join(map(str, path.steps[:-1]))
        others = [each for each in evaluators if each.name != reader.name]
        possible = [each.name for each in _possible_owners(metric, others)]
        if len(possible) > 1 and metric not in known_metrics(evaluators):
            names = " or ".join(f'"{each}"' for each in possible)
            raise UsageError(f'reads "{path.text}", which could be of {names}. Rename one.', key)
        owner = known_metrics(evaluators).get(metric) or evaluator_of(metric, others)
        if not owner or len(path.steps) > 2:
            hint = suggest(metric, known_metrics(evaluators))
            raise UsageError(f'reads "{path.text}", but there is no such metric.{hint}', key)
        if owner.scope == "dataset":
            message = f'reads "{path.text}", but that has one value for the dataset, not for a row.'
            raise UsageError(message, key)
        found[metric] = owner.name
    return found


def inputs_in_the_data(binding: Binding, pipeline: Pipeline, reads_scores: bool) -> list[str]:
    """The inputs that can be read before anything has run."""
    return [
        name
        for name, source in binding.sources.items()
        if not (pipeline.target and binding.reads_target(name))
        and not (reads_scores and isinstance(source, RowPath) and source.column == SCORES)
    ]


def known_metrics(evaluators: Sequence[Evaluator]) -> dict[str, Evaluator]:
    """The metrics whose names are known before the run."""
    return {
        metric_name(evaluator.name, {"name": score}): evaluator
        for evaluator in evaluators
        for score in evaluator.scores or [""]
    }


def _possible_owners(metric: str, evaluators: Sequence[Evaluator]) -> list[Evaluator]:
    return [e for e in evaluators if e.scores is None and metric.startswith(f"{e.name}_")]


def parts_read(binding: Binding, metric: str) -> set[str]:
    """Which of a metric's score, label and explanation the inputs read."""
    paths = (path for path in binding.sources.values() if isinstance(path, RowPath))
    return {
        str(path.steps[1]) for path in paths if path.column == SCORES and path.steps[0] == metric
    }


def evaluator_of(metric: str, evaluators: Sequence[Evaluator]) -> Evaluator | None:
    """The evaluator that gives a metric, or may give it if its scores are named as it runs."""
    possible = _possible_owners(metric, evaluators)
    likeliest = max(possible, key=lambda evaluator: len(evaluator.name), default=None)
    return known_metrics(evaluators).get(metric, likeliest)


def in_running_order(stages: Sequence[Stage[Evaluator]]) -> list[Stage[Evaluator]]:
    """Each stage after those that it reads. Raises UsageError if they make a cycle."""
    by_name = {stage.name: stage for stage in stages}
    try:
        graph = TopologicalSorter({stage.name: stage.after for stage in stages})
        return [by_name[name] for name in graph.static_order() if name in by_name]
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise UsageError(
            f"The evaluators' inputs make a cycle: {' reads '.join(cycle)}.",
            ("evaluators", cycle[0], "inputs"),
        ) from None
