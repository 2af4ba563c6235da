"""A confidence sequence: an interval that holds however often one looks before stopping.

It bets against each possible mean with a stake fixed by earlier rows alone (Waudby-Smith and
Ramdas, "Estimating means of bounded random variables by betting"). If that mean is the true one,
the capital ever reaches 1/α with a chance of at most α.
"""

import math

import numpy as np

from evalpipe.results.stats.intervals import Interval, Values
from evalpipe.results.stats.paired import Difference

_BOLDEST = 0.75
"""The largest share of the capital that one row can lose."""


def _log_capital(scaled: Values, mean: float) -> float:
    """After betting on each row in turn that the true mean is above `mean`. All lie in 0..1."""
    seen = np.arange(1, len(scaled) + 1)
    gains = scaled - mean
    average, square = (np.cumsum(x) - x for x in (gains, gains**2))
    stakes = (average + 0.25 * np.sqrt(square / seen)) / (square + 0.25)
    stakes = np.clip(stakes, 0, _BOLDEST / max(mean, 1e-9))
    return float(np.log1p(stakes * gains).sum())


def p_value(values: Values, ends: Interval, mean: float) -> float:
    """The two-sided p-value of this mean, for values in the order that they were drawn."""
    low, span = ends[0], ends[1] - ends[0]
    scaled = (values - low) / span
    at = min(1.0, max(0.0, (mean - low) / span))
    best = max(_log_capital(scaled, at), _log_capital(1 - scaled, 1 - at))
    return min(1.0, 2 * math.exp(-max(best, 0.0)))


def sequence_interval(values: Values, ends: Interval, alpha: float) -> Interval:
    """The means that the bets have not ruled out."""
    low, span = ends[0], ends[1] - ends[0]

    def least(scaled: Values) -> float:
        ruled_out, possible = 0.0, float(scaled.mean())
        for _ in range(30):
            middle = (ruled_out + possible) / 2
            if _log_capital(scaled, middle) >= math.log(2 / alpha):
                ruled_out = middle
            else:
                possible = middle
        return ruled_out

    scaled = (values - low) / span
    return low + span * least(scaled), low + span * (1 - least(1 - scaled))


def sequential_difference(changes: Values, span: float, alpha: float) -> Difference:
    """The mean change in scores whose range is `span`."""
    ends = (-span, span)
    spread = float(changes.std()) / math.sqrt(len(changes))
    interval = sequence_interval(changes, ends, alpha)
    return Difference(float(changes.mean()), interval, p_value(changes, ends, 0.0), spread)
