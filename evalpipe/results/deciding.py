"""Whether the rows so far settle every gate and comparison, for --until-decided."""

from collections.abc import Mapping, Sequence

import numpy as np

from evalpipe.results.aggregators import StatisticFailed, quantile_of
from evalpipe.results.gates import Gate
from evalpipe.results.metric import HIGHEST, LOWEST, Metric
from evalpipe.results.pairing import Pairs
from evalpipe.results.stats.intervals import ALPHA, Interval
from evalpipe.results.stats.sequential import p_value


def gate_is_settled(gate: Gate, metric: Metric | None, base: np.ndarray | None) -> bool:
    """Whether more rows could hardly change it. `base` has the baseline's score for each row."""
    if metric is None or not (bounds := metric.declared_bounds()):
        return False
    if metric.scored.mean() < gate.min_scored:
        return False
    try:
        return _is_settled(gate, metric, bounds, base)
    except StatisticFailed:  # the gate will say so, once every row has run
        return False


def _is_settled(gate: Gate, metric: Metric, bounds: Interval, base: np.ndarray | None) -> bool:
    outcomes = []  # for each limit: 1 if it is clearly met, -1 if clearly missed, and otherwise 0
    if gate.min is not None:
        outcomes.append(_side(metric.with_errors_as(LOWEST).values, bounds, gate.min))
    if gate.max is not None:
        outcomes.append(-_side(metric.with_errors_as(HIGHEST).values, bounds, gate.max))
    if gate.max_drop is not None and base is not None:
        values = metric.with_errors_as_worst().values
        gains = (values - base[: len(values)]) * metric.definition.sign
        span = bounds[1] - bounds[0]
        enough = np.mean(~np.isnan(gains)) >= gate.min_scored
        outcomes.append(_side(gains, (-span, span), -gate.max_drop) if enough else 0)
    return -1 in outcomes or set(outcomes) == {1}


def comparisons_are_settled(runs: Sequence[Mapping[str, Metric]], pairs: Sequence[Pairs]) -> bool:
    """Whether each candidate differs from the first run in every metric in which any row does."""
    for candidate, own in zip(runs[1:], pairs[1:], strict=True):
        sides = []
        for name in candidate.keys() & runs[0].keys():
            base, metric = runs[0][name], candidate[name]
            by_mean = quantile_of(metric.definition.aggregate) is None
            if by_mean and base.declared_bounds() and (bounds := metric.declared_bounds()):
                changes = np.round(metric.values[own.candidate] - base.values[own.base], 12)
                span = bounds[1] - bounds[0]
                if np.nan_to_num(changes).any():
                    sides.append(_side(changes, (-span, span), 0.0, ALPHA / (len(runs) - 1)))
        if not sides or not all(sides):
            return False
    return True


def _side(values: np.ndarray, ends: tuple[float, float], mean: float, alpha: float = ALPHA) -> int:
    """1 or -1 once the true mean is shown to be above or below `mean`, and until then 0."""
    values = values[~np.isnan(values)]
    if not len(values) or p_value(values, ends, mean) >= alpha:
        return 0
    return int(np.sign(values.mean() - mean))
