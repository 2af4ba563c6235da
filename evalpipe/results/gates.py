"""Gates: the limits that a run must keep, alone or against a baseline."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from evalpipe.core.settings import Strict
from evalpipe.results import aggregators
from evalpipe.results.metric import ERROR, OK, Metric
from evalpipe.results.pairing import Pairs, difference
from evalpipe.results.stats.intervals import ALPHA

_SLACK = 1e-9
"""A mean of 0.7999999999999999 meets `min: 0.8`."""


class Gate(Strict):
    """A gate: limits on a metric's first aggregate, or on its value."""

    min: float | None = Field(default=None, allow_inf_nan=False)
    max: float | None = Field(default=None, allow_inf_nan=False)
    max_drop: float | None = Field(
        default=None, ge=0, description="How much worse than the baseline, on paired rows."
    )
    significant: bool = Field(default=False, description="Fail on a drop only if beyond noise.")
    min_scored: float = Field(
        default=0.5, ge=0, le=1, description="The share of the rows that must have been scored."
    )

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.min is None and self.max is None and self.max_drop is None:
            raise ValueError("needs min, max or max_drop")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("can never pass: its min is above its max")
        if self.significant and self.max_drop is None:
            raise ValueError("has `significant`, which goes with max_drop")
        return self


@dataclass(frozen=True)
class Reference:
    """A metric in the baseline, and which of its rows pair with the run's."""

    metric: Metric
    pairs: Pairs
    looked: bool
    """Whether the rows were watched as they came, to stop early."""


def judge(
    name: str, gate: Gate, metric: Metric, tolerated: bool, reference: Reference | None
) -> dict[str, Any]:
    """A gate's outcome and the reason for it. `tolerated` is whether the run's errors are."""
    outcome = {"metric": name, **gate.model_dump(exclude_defaults=True)}
    errors, lines = int((metric.status == ERROR).sum()), metric.status.size
    scored, rows = int(metric.scored.sum()), len(metric.status)
    if errors and not tolerated:
        return outcome | {"passed": False, "reason": f"{errors} of {lines} scores are errors"}
    if not scored or scored < gate.min_scored * rows:
        return outcome | {"passed": False, "reason": f"only {scored} of {rows} rows have a score"}
    try:
        checks = [
            _limit(metric, word, limit, outcome)
            for word, limit in (("min", gate.min), ("max", gate.max))
            if limit is not None
        ]
        if gate.max_drop is not None:
            checks.append(_drop(gate, metric, reference, outcome))
    except aggregators.StatisticFailed as error:
        checks = [(False, str(error))]
    passed = all(held for held, _ in checks)
    reasons = [reason for held, reason in checks if held == passed]
    if errors:
        noun = "error" if errors == 1 else "errors"
        reasons.append(f"{errors} {noun} counted as the worst score")
    return outcome | {"passed": passed, "reason": "; ".join(reasons)}


def with_errors_as(metric: Metric, side: int) -> Metric:
    """The metric with each failed trial given the lowest score (side 0) or the highest (1)."""
    failed = metric.status == ERROR
    if not failed.any():
        return metric
    worst = metric.extreme(side)
    if metric.is_dataset_level:
        share = failed.sum() / (failed | (metric.status == OK)).sum()
        value = None if metric.value is None else metric.value + share * (worst - metric.value)
        return replace(metric, value=value)
    scores = np.where(failed, worst, metric.scores)
    values = aggregators.reduce(scores, metric.reduce, metric.definition.direction)
    return replace(metric, scores=scores, values=values)


def _figure(metric: Metric, values: Any) -> float:
    if not metric.is_dataset_level:
        return aggregators.aggregate(values[~np.isnan(values)], metric.aggregate[0])
    if metric.value is None:
        raise aggregators.StatisticFailed("it has no value")
    return metric.value


def _limit(metric: Metric, word: str, limit: float, outcome: dict[str, Any]) -> tuple[bool, str]:
    metric = with_errors_as(metric, side=word == "max")
    value = outcome["value"] = _figure(metric, metric.values)
    held = value >= limit - _SLACK if word == "min" else value <= limit + _SLACK
    relation = "meets" if held else "is below" if word == "min" else "is above"
    return held, f"{_shown(value, limit)} {relation} {word} {limit:g}"


def _drop(
    gate: Gate, metric: Metric, reference: Reference | None, outcome: dict[str, Any]
) -> tuple[bool, str]:
    assert gate.max_drop is not None
    if reference is None:
        return False, "the baseline lacks this metric"
    sign, base = metric.definition.sign, reference.metric
    strict = with_errors_as(metric, side=sign < 0)
    pairs, rows = reference.pairs.scored(base, strict), len(metric.status)
    if not len(pairs) or len(pairs) < gate.min_scored * rows:
        return False, f"only {len(pairs)} of {rows} rows are scored here and in the baseline"
    if (
        metric.is_dataset_level
        and metric.statistics is None
        and not len(pairs) == rows == len(base.status)
    ):
        return False, "its one value can't be compared: the baseline has other rows"
    figure, test = difference(base, strict, pairs, ALPHA, reference.looked) or (None, None)
    if test and figure in (metric.definition.aggregate, "value"):
        change = test.value + (strict.value or 0.0) - (metric.value or 0.0)
    else:  # a figure that has no test, such as a sum or a user's own
        before = _figure(replace(base, aggregate=metric.aggregate), base.values[pairs.base])
        change, test = _figure(strict, strict.values[pairs.candidate]) - before, None
    drop, is_real = -sign * change + 0.0, test.p < ALPHA if test else None
    outcome |= {"drop": drop, "paired": len(pairs), "beyond_noise": is_real}
    outcome |= {"difference": change, "ci": test.ci, "p": test.p} if test else {}
    within = drop <= gate.max_drop + _SLACK
    if drop <= 0:
        return True, f"no drop from the baseline on {len(pairs)} rows"
    noise = f", {'beyond' if is_real else 'within'} noise (p = {test.p:.2g})" if test else ""
    relation = "within" if within else "more than"
    reason = f"dropped {_shown(drop, gate.max_drop)}, {relation} max_drop {gate.max_drop:g}{noise}"
    return within or (gate.significant and is_real is False), reason


def _shown(value: float, limit: float) -> str:
    """With enough digits to tell it from the limit."""
    digits = next((n for n in range(3, 9) if float(f"{value:.{n}g}") != limit), 3)
    return f"{value:.{max(digits, len(str(int(abs(value)))))}g}"
