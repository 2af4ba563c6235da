"""Pairs the rows of two runs, and measures a metric's difference on the pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evalpipe.results.aggregators import quantile_of
from evalpipe.results.metric import Metric
from evalpipe.results.stats import paired, sequential
from evalpipe.results.stats.paired import Difference


@dataclass(frozen=True)
class Pairs:
    """The positions of the same rows in the base and in the candidate, in the latter's order."""

    base: NDArray[np.intp]
    candidate: NDArray[np.intp]

    @classmethod
    def of(cls, base: Sequence[str], candidate: Sequence[str]) -> "Pairs":
        places = {key: index for index, key in enumerate(base)}
        found = np.array([places.get(key, -1) for key in candidate], np.intp)
        return cls(found[found >= 0], np.flatnonzero(found >= 0))

    def __len__(self) -> int:
        return len(self.base)

    def where(self, kept: NDArray[np.bool_]) -> "Pairs":
        return Pairs(self.base[kept], self.candidate[kept])

    def of_the_same_input(
        self, base: Sequence[str | None] | None, candidate: Sequence[str | None] | None
    ) -> "Pairs":
        """Without those that both have an input, and not the same one. Inputs come as hashes."""
        if base is None or candidate is None:
            return self
        inputs = zip(
            np.array(base, object)[self.base],
            np.array(candidate, object)[self.candidate],
            strict=True,
        )
        return self.where(
            np.array([not one or not other or one == other for one, other in inputs], bool)
        )

    def scored(self, base: Metric, candidate: Metric) -> "Pairs":
        """Those that have a score on both sides."""
        return self.where(base.scored[self.base] & candidate.scored[self.candidate])


def difference(
    base: Metric, candidate: Metric, pairs: Pairs, alpha: float, looked: bool = False
) -> tuple[str, Difference] | None:
    """Which figure was compared, and how it differs on pairs that both sides scored.

    `looked` says that the rows were watched as they came, to stop early. None means that there is
    nothing to test: no pairs, or a user's function of the whole dataset.
    """
    if not len(pairs):
        return None
    if base.is_dataset_level or candidate.is_dataset_level:
        if base.statistics is None or candidate.statistics is None:
            return None
        statistics = (base.statistics[pairs.base], candidate.statistics[pairs.candidate])
        values_of = (base.definition.value_of(), candidate.definition.value_of())
        return "value", paired.corpus_difference(statistics, values_of, alpha)
    before, after = base.values[pairs.base], candidate.values[pairs.candidate]
    figure = candidate.definition.aggregate
    if (share := quantile_of(figure)) is not None:
        return figure, paired.quantile_difference(before, after, share, alpha)
    changes = np.round(after - before, 12)
    if looked and base.declared_bounds() and (bounds := candidate.declared_bounds()):
        return "mean", sequential.sequential_difference(changes, bounds[1] - bounds[0], alpha)
    low, high = candidate.ends()
    return "mean", paired.mean_difference(changes, high - low, alpha)
