"""Metrics of a ranked list of ids, as trec_eval defines them."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from evalpipe.core.errors import RowError
from evalpipe.core.values import as_label, preview, unpacked
from evalpipe.evaluators.registry import code_metric, register


class Ranking(NamedTuple):
    """`hits` has the rank, from 1, and the grade of each relevant id among the first `k`."""

    hits: list[tuple[int, float]]
    grades: list[float]
    k: int | None
    retrieved: int


def _id(item: Any) -> str:
    if isinstance(item, dict):
        if "id" not in item:
            raise RowError(f"an id should be a text or a number, not {preview(item)}")
        item = item["id"]
    return item.strip() if isinstance(item, str) else as_label(item)


def _ids(cell: Any) -> list[str]:
    items = cell if isinstance(cell, list) else [] if cell is None or cell == "" else [cell]
    return [item.strip() if type(item) is str else _id(item) for item in items]


def _ranking(retrieved_ids: Any, relevant_ids: Any, k: int | None) -> Ranking | None:
    retrieved, relevant = unpacked(retrieved_ids), unpacked(relevant_ids)
    ranked = _ids(retrieved)
    graded = relevant.items() if isinstance(relevant, dict) else ((i, 1) for i in _ids(relevant))
    grades = {_id(key): float(grade) for key, grade in graded if key and float(grade or 0) > 0}
    for cell, others in ((retrieved, grades), (relevant, ranked)):
        is_text = isinstance(cell, str) and cell.strip() not in others
        if is_text and any(part.strip() in others for part in re.split("[,;|\n]", cell)):
            raise RowError(f'"{preview(cell)}" is read as one id. Write several as ["a", "b"].')
    unseen = dict(grades)  # an id that is retrieved twice counts once
    hits = [(rank, unseen.pop(item)) for rank, item in enumerate(ranked[:k], 1) if item in unseen]
    return Ranking(hits, list(grades.values()), k, len(ranked)) if grades else None


def _ranking_metric(score: Callable[[Ranking], float]) -> Callable[[Ranking], float]:
    def measure(
        retrieved_ids: Any, relevant_ids: Any, *, k: Annotated[int, Field(ge=1)] | None = None
    ) -> float | None:
        ranking = _ranking(retrieved_ids, relevant_ids, k)
        return ranking and score(ranking)

    register(score.__name__, lambda **params: code_metric(measure, params), measure, score.__doc__)
    return score


@_ranking_metric
def recall_at_k(ranking: Ranking) -> float:
    """The share of the relevant ids that are among the first `k` retrieved."""
    return len(ranking.hits) / len(ranking.grades)


@_ranking_metric
def precision_at_k(ranking: Ranking) -> float:
    """The share of the first `k` places that hold a relevant id. Empty places count against it."""
    return len(ranking.hits) / (ranking.k or ranking.retrieved or 1)


@_ranking_metric
def hit_rate(ranking: Ranking) -> float:
    """1 if any of the first `k` is relevant."""
    return bool(ranking.hits)


@_ranking_metric
def mrr(ranking: Ranking) -> float:
    """One over the rank of the first relevant id, or 0 if the first `k` have none."""
    return 1 / ranking.hits[0][0] if ranking.hits else 0.0


@_ranking_metric
def average_precision(ranking: Ranking) -> float:
    """The precision at each relevant id's rank, averaged over all relevant ids. Its mean is MAP."""
    return sum(n / rank for n, (rank, _) in enumerate(ranking.hits, 1)) / len(ranking.grades)


@_ranking_metric
def ndcg(ranking: Ranking) -> float:
    """The grades retrieved, discounted by log2(rank + 1), as a share of the best ranking's."""
    ideal = enumerate(sorted(ranking.grades, reverse=True)[: ranking.k], 1)
    found, best = (
        sum(g / math.log2(rank + 1) for rank, g in hits) for hits in (ranking.hits, ideal)
    )
    return found / best
