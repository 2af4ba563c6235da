"""Ways to take the runs of a sweep forward together, some rows at a time."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from evalpipe.engine.execution import Execution
from evalpipe.engine.plan import Plan
from evalpipe.results import deciding
from evalpipe.results.pairing import Pairs

Advance = Callable[[Execution, int], None]

_FIRST_ROUND = 20
_TURNS = 16


def in_turns(executions: Sequence[Execution], advance: Advance) -> int:
    """Take turns in a random order, so that timings compare. Gives the rows of a turn."""
    most = _most_rows(executions)
    step = math.ceil(most / _TURNS)
    for rows in range(step, most + step, step):
        for execution in random.Random().sample(executions, len(executions)):
            advance(execution, rows)
    return step


def until_decided(executions: Sequence[Execution], advance: Advance) -> None:
    """Take a tenth more rows at a time, in step, and look only when a round is whole."""
    plans = [execution.plan for execution in executions]
    keys = [plan.samples.keys(by_id=True) for plan in plans]
    inputs = [plan.samples.inputs() for plan in plans]
    baselines = list(map(_baseline_scores, plans))
    rows = 0
    while rows < _most_rows(executions) and not any(plan.session.stopped for plan in plans):
        rows += max(_FIRST_ROUND, rows // 10)
        for execution in executions:
            advance(execution, rows)
        metrics = [execution.metrics() for execution in executions]
        gates_are_settled = all(
            deciding.gate_is_settled(gate, found.get(name), baseline.get(name))
            for plan, found, baseline in zip(plans, metrics, baselines, strict=True)
            for name, gate in plan.pipeline.gates.items()
        )
        pairs = [
            Pairs.of(keys[0][:rows], own_keys[:rows]).of_the_same_input(inputs[0], own_inputs)
            for own_keys, own_inputs in zip(keys, inputs, strict=True)
        ]
        if gates_are_settled and deciding.comparisons_are_settled(metrics, pairs):
            return


def _most_rows(executions: Sequence[Execution]) -> int:
    return max(execution.plan.samples.rows for execution in executions)


def _baseline_scores(plan: Plan) -> dict[str, np.ndarray]:
    """The baseline's score for each of the plan's rows, in their order."""
    if not (baseline := plan.baseline):
        return {}
    pairs = baseline.pair_with(plan.samples.keys(baseline.by_id), plan.samples.inputs())
    scores = {}
    for name, metric in baseline.metrics.items():
        scores[name] = np.full(plan.samples.rows, np.nan)
        scores[name][pairs.candidate] = metric.values[pairs.base]
    return scores
