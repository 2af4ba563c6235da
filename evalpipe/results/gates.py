"""Gates: the limits that a run must keep, alone or against a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from evalpipe.core.settings import Strict
from evalpipe.results import aggregators
from evalpipe.results.metric import ERROR, HIGHEST, LOWEST, Metric
from evalpipe.results.pairing import Pairs, difference
from evalpipe.results.stats.intervals import ALPHA, Values
from evalpipe.results.summary_types import ErrorCause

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


@dataclass(frozen=True)
class Failures:
    """What failed in a run, and whether `execution.max_error_rate` tolerates it."""

    are_errors_tolerated: bool
    fallbacks: Sequence[ErrorCause]
    """For each stage that has any, the results that it gave after a model request failed."""
    are_fallbacks_tolerated: bool


class _Check(NamedTuple):
    """Whether one condition of a gate holds, and the words for it."""

    held: bool
    reason: str


def judge(
    name: str, gate: Gate, metric: Metric, failures: Failures, reference: Reference | None
) -> dict[str, Any]:
    """A gate's outcome and the reason for it."""
    outcome = {"metric": name, **gate.model_dump(exclude_defaults=True)}
    errors = int((metric.status == ERROR).sum())
    if errors and not failures.are_errors_tolerated:
        reason = f"{errors} of {metric.status.size} scores are errors"
        return outcome | {"passed": False, "reason": reason}
    scored = int(metric.scored.sum())
    rows = len(metric.status)
    if not scored or scored < gate.min_scored * rows:
        return outcome | {"passed": False, "reason": f"only {scored} of {rows} rows have a score"}
    checks = []
    try:
        if gate.min is not None:
            checks.append(_at_least(gate.min, metric, outcome))
        if gate.max is not None:
            checks.append(_at_most(gate.max, metric, outcome))
        if gate.max_drop is not None:
            checks.append(_drop(gate, metric, reference, outcome))
    except aggregators.StatisticFailed as error:
        checks = [_Check(False, str(error))]
    if failures.fallbacks:
        checks.append(_fallbacks(failures))
    passed = all(check.held for check in checks)
    reasons = [check.reason for check in checks if check.held == passed]
    if errors:
        noun = "error" if errors == 1 else "errors"
        reasons.append(f"{errors} {noun} counted as the worst score")
    return outcome | {"passed": passed, "reason": "; ".join(reasons)}


def _fallbacks(failures: Failures) -> _Check:
    """A fallback may be another model's answer, whose score says nothing of the model asked."""
    counts = ", ".join(f"{each['count']} in {each['stage']}" for each in failures.fallbacks)
    found = f"fallbacks after a failed model request ({counts})"
    if failures.are_fallbacks_tolerated:
        return _Check(True, f"{found} count in the scores")
    first = failures.fallbacks[0]
    example = f"such as row {first['row_id']}: {first['error']}"
    advice = "Run the app again, or raise execution.max_error_rate"
    return _Check(False, f"the run has {found}, {example}. {advice}")


def _figure(metric: Metric, values: Values) -> float:
    if not metric.is_dataset_level:
        return aggregators.aggregate(values[~np.isnan(values)], metric.aggregate[0])
    if metric.value is None:
        raise aggregators.StatisticFailed("it has no value")
    return metric.value


def _at_least(limit: float, metric: Metric, outcome: dict[str, Any]) -> _Check:
    strict = metric.with_errors_as(LOWEST)
    value = outcome["value"] = _figure(strict, strict.values)
    held = value >= limit - _SLACK
    return _Check(held, f"{_shown(value, limit)} {'meets' if held else 'is below'} min {limit:g}")


def _at_most(limit: float, metric: Metric, outcome: dict[str, Any]) -> _Check:
    strict = metric.with_errors_as(HIGHEST)
    value = outcome["value"] = _figure(strict, strict.values)
    held = value <= limit + _SLACK
    return _Check(held, f"{_shown(value, limit)} {'meets' if held else 'is above'} max {limit:g}")


def _drop(
    gate: Gate, metric: Metric, reference: Reference | None, outcome: dict[str, Any]
) -> _Check:
    assert gate.max_drop is not None
    if reference is None:
        return _Check(False, "the baseline lacks this metric")
    base = reference.metric
    strict = metric.with_errors_as_worst()
    pairs = reference.pairs.scored(base, strict)
    rows = len(metric.status)
    if not len(pairs) or len(pairs) < gate.min_scored * rows:
        reason = f"only {len(pairs)} of {rows} rows are scored here and in the baseline"
        return _Check(False, reason)
    is_one_value = metric.is_dataset_level and metric.statistics is None
    if is_one_value and not len(pairs) == rows == len(base.status):
        return _Check(False, "its one value can't be compared: the baseline has other rows")
    figure, test = difference(base, strict, pairs, ALPHA, reference.looked) or (None, None)
    if test and figure in (metric.definition.aggregate, "value"):
        # The statistics of a dataset-level metric leave out its errors, which move only its value.
        change = test.value + (strict.value or 0.0) - (metric.value or 0.0)
    else:  # a figure that has no test, such as a sum or a user's own
        before = _figure(replace(base, aggregate=metric.aggregate), base.values[pairs.base])
        change = _figure(strict, strict.values[pairs.candidate]) - before
        test = None
    drop = -metric.definition.sign * change + 0.0  # adding 0.0 turns -0.0 into 0.0
    is_beyond_noise = test.p < ALPHA if test else None
    outcome |= {"drop": drop, "paired": len(pairs), "beyond_noise": is_beyond_noise}
    if test:
        outcome |= {"difference": change, "ci": test.ci, "p": test.p}
    if drop <= 0:
        return _Check(True, f"no drop from the baseline on {len(pairs)} rows")
    is_within = drop <= gate.max_drop + _SLACK
    relation = "within" if is_within else "more than"
    reason = f"dropped {_shown(drop, gate.max_drop)}, {relation} max_drop {gate.max_drop:g}"
    if test:
        reason += f", {'beyond' if is_beyond_noise else 'within'} noise (p = {test.p:.2g})"
    return _Check(is_within or (gate.significant and is_beyond_noise is False), reason)


def _shown(value: float, limit: float) -> str:
    """With enough digits to be on the same side of the limit as the value is."""

    def side(number: float) -> float:
        return 0 if abs(number - limit) <= _SLACK else np.sign(number - limit)

    fewest = max(3, len(str(int(abs(value)))))
    texts = [f"{value:.{digits}g}" for digits in range(fewest, fewest + 7)]
    return next((text for text in texts if side(float(text)) == side(value)), texts[-1])
