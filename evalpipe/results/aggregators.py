"""Reducers, which make one score of a row's trials, and aggregators, which make one of all rows."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.evaluator import Evaluator, Statistic
from evalpipe.core.score import Direction
from evalpipe.results.stats.intervals import Values

_REDUCERS: dict[str, Callable[..., Any]] = {
    "mean": np.nanmean,
    "median": np.nanmedian,
    "min": np.nanmin,
    "max": np.nanmax,
}
_AGGREGATORS: dict[str, Callable[[Values], Any]] = {
    "mean": np.mean,
    "min": np.min,
    "max": np.max,
    "sum": np.sum,
    "std": lambda values: np.std(values, ddof=1) if len(values) > 1 else 0.0,
}
_TAKEN = ("mean", "ci", "value", "scored", "skipped", "errors", "labels", "flaky")
_OF_K = re.compile(r"(pass@|all@|pass\^)(k|[1-9]\d*)")


class StatisticFailed(Exception):
    """A user's reducer or aggregator raised, or returned no finite number."""


def name_of(statistic: Statistic) -> str:
    """Its key in a metric's figures, where a user's function must not take the place of ours."""
    if isinstance(statistic, str):
        return statistic
    name = getattr(statistic, "__name__", None)
    if name is None or "<" in name:  # a partial or a lambda
        return "custom"
    return f"own_{name}" if name in _TAKEN else str(name)


def quantile_of(name: str) -> float | None:
    """The share that `median` or a name such as `p10` stands for."""
    if name == "median":
        return 0.5
    match = re.fullmatch(r"p(\d\d?(\.\d+)?)", name)
    return float(match[1]) / 100 if match else None


def check_statistics(evaluator: Evaluator, n_trials: int) -> None:
    """Raise for a reducer or an aggregator that is unknown, or could not take effect."""
    for option, default in (("aggregate", ("mean",)), ("reduce", "mean")):
        if evaluator.scope == "dataset" and getattr(evaluator, option) != default:
            message = f"gives one value for the whole dataset, so `{option}` can't take effect."
            raise UsageError(message, (option,))
    for name in evaluator.aggregate:
        if isinstance(name, str) and name not in _AGGREGATORS and quantile_of(name) is None:
            hint = suggest(name, [*_AGGREGATORS, "median", "p10", "p90"])
            raise UsageError(f'has the unknown aggregate "{name}".{hint}', ("aggregate",))
    if len(set(map(name_of, evaluator.aggregate))) < len(evaluator.aggregate):
        raise UsageError("has two aggregates of the same name.", ("aggregate",))
    name = evaluator.reduce
    if isinstance(name, str) and name not in (*_REDUCERS, "majority"):
        if not (match := _OF_K.fullmatch(name)):
            hint = suggest(name, [*_REDUCERS, "majority", "pass@k", "pass^k", "all@k"])
            raise UsageError(f'has the unknown reducer "{name}".{hint}', ("reduce",))
        if match[2] != "k" and int(match[2]) > n_trials:
            raise UsageError(f"reduces by {name}, but n_trials is {n_trials}.", ("reduce",))


def aggregate(values: Values, statistic: Statistic) -> float:
    """One number for the scores of all rows."""
    if not isinstance(statistic, str):
        return _call(statistic, values)
    if (share := quantile_of(statistic)) is not None:
        return float(np.quantile(values, share))
    return float(_AGGREGATORS[statistic](values))


def reduce(scores: Values, statistic: Statistic, direction: Direction) -> Values:
    """One score per row of a (rows, trials) matrix. NaN is a trial, or a row, with no score."""
    if scores.shape[1] == 1 and isinstance(statistic, str):
        return scores[:, 0].copy()
    reduced = np.full(len(scores), np.nan)
    some = ~np.isnan(scores).all(axis=1)
    rows = scores[some]
    if not len(rows):
        return reduced
    sign = 1 if direction == "maximize" else -1
    if not isinstance(statistic, str):
        reduced[some] = [_call(statistic, row[~np.isnan(row)]) for row in rows]
    elif match := _OF_K.fullmatch(statistic):
        if match[1] != "pass@":  # all k must pass, so the worst of them counts
            sign = -sign
        k = rows.shape[1] if match[2] == "k" else int(match[2])
        reduced[some] = sign * _best_of(sign * rows, k) + 0.0
    elif statistic == "majority":
        ordered = np.sort(sign * rows, axis=1)  # the worse score comes first, and so wins a tie
        votes = np.stack([(ordered == column[:, None]).sum(1) for column in ordered.T], axis=1)
        reduced[some] = sign * ordered[np.arange(len(rows)), votes.argmax(axis=1)] + 0.0
    else:
        reduced[some] = _REDUCERS[statistic](rows, axis=1)
    return reduced


def _best_of(rows: Values, k: int) -> Values:
    """The expected highest of k trials. On 0 and 1 this is the unbiased estimator of pass@k.

    A row with fewer than k scored trials has none.
    """
    ordered = np.sort(rows, axis=1)
    counts = (~np.isnan(rows)).sum(axis=1)
    best = np.full(len(rows), np.nan)
    for count in np.unique(counts[counts >= k]).tolist():
        chances = [math.comb(rank, k - 1) / math.comb(count, k) for rank in range(count)]
        best[counts == count] = np.round(ordered[counts == count, :count] @ chances, 12)
    return best


def _call(fn: Callable[[list[float]], float], values: Values) -> float:
    try:
        result = float(fn(values.tolist()))
    except Exception as error:
        raise StatisticFailed(f"{name_of(fn)} failed: {type(error).__name__}: {error}") from error
    if not math.isfinite(result):
        raise StatisticFailed(f"{name_of(fn)} returned {result}")
    return result
