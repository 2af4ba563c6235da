"""Metrics of a ranked list of ids, as trec_eval defines them."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from evalpipe.core.errors import Misfit, RowError
from evalpipe.core.score import Score
from evalpipe.core.values import as_label, as_text, dumps, preview, unpacked
from evalpipe.evaluators.registry import Family, code_metric

family = Family("retrieval")

_GRADE_KEYS = ("relevance", "grade", "rel", "relevant", "is_relevant", "label", "score")
_SHOWN_CHARACTERS = 200
_SEPARATOR = re.compile(r"[,;|\t\n]")
_UNREAD_LIST = re.compile(r"(?:array|tensor)?[\[({].*[\])}]", re.DOTALL)


class Ranking(NamedTuple):
    """A ranked list of ids, as the metrics need it.

    `hits` has the rank, from 1, and the grade of each relevant id among the first `k`.
    """

    hits: list[tuple[int, float]]
    grades: dict[str, float]
    k: int | None
    retrieved: list[str]


def _id(item: Any) -> str:
    """The id of a text, a number, a document, or a pair of one of those and its score."""
    if type(item) is str and item.isascii() and not item.endswith(".0"):
        found = item.strip()
    elif isinstance(item, dict) and not isinstance(item.get("id"), list | dict):
        found = as_label(item.get("id"))
    elif _is_scored(item):
        found = _id(item[0])
    else:
        found = "" if isinstance(item, list | dict | bool) else as_label(item)
    if not found:
        shown = preview(dumps(item).decode())
        raise Misfit(f"an id should be a text, a number or a dict with an id, not {shown}")
    return found


def _is_scored(item: Any) -> bool:
    """Whether it is a pair such as ["d1", 0.9]. [3, 7] could as well be two ids."""
    if not isinstance(item, list) or len(item) != 2 or type(item[1]) not in (int, float):
        return False
    return isinstance(item[0], str | dict) or (type(item[0]), type(item[1])) == (int, float)


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and _UNREAD_LIST.fullmatch(cell.strip()):
        raise RowError(f'the list {preview(cell)} can\'t be read. Write it as ["a", "b"].')
    return [] if cell is None or not as_text(cell).strip() else [cell]


def _grades(relevant: Any) -> dict[str, float]:
    """The grade of each relevant id, from a mapping, or from a list of ids, documents or pairs."""
    if isinstance(relevant, dict) and "id" not in relevant:
        graded = list(relevant.items())
    else:
        graded = [(item, _grade_of(item)) for item in _items(relevant) if item not in (None, "")]
    try:
        return {_id(item): float(grade) for item, grade in graded if float(grade or 0) > 0}
    except (TypeError, ValueError):
        raise RowError(f"a relevance should be a number: {preview(relevant)}") from None


def _grade_of(item: Any) -> Any:
    if isinstance(item, dict):
        return next((item[key] for key in _GRADE_KEYS if key in item), 1)
    return item[1] if _is_scored(item) else 1


def _check_one_id(cell: Any, other_cell: Any, others: Collection[str]) -> None:
    """A text is one id. If it could be several, and that would change the score, it is an error."""
    if not isinstance(cell, str):
        return
    both_split = isinstance(other_cell, str) and _SEPARATOR.search(other_cell.strip())
    parts = {*map(str.strip, _SEPARATOR.split(cell)), *cell.split()}
    in_part = cell.strip() not in others and not parts.isdisjoint(others)
    if in_part or (both_split and _SEPARATOR.search(cell.strip())):
        raise RowError(f'"{preview(cell)}" is read as one id. Write several as ["a", "b"].')


def _ranking(retrieved_ids: Any, relevant_ids: Any, k: int | None) -> Ranking | None:
    retrieved, relevant = unpacked(retrieved_ids), unpacked(relevant_ids)
    ranked = list(map(_id, _items(retrieved)))
    grades = _grades(relevant)
    _check_one_id(retrieved, relevant, grades)
    _check_one_id(relevant, retrieved, ranked)
    unseen = dict(grades)  # an id that is retrieved twice counts once
    hits = [(rank, unseen.pop(item)) for rank, item in enumerate(ranked[:k], 1) if item in unseen]
    return Ranking(hits, grades, k, ranked) if grades else None


def _why_no_hit(ranking: Ranking) -> str:
    """Shows an id of each side, since the same document may be written in two ways."""
    if not ranking.retrieved:
        return "nothing was retrieved"
    for rank, item in enumerate(ranking.retrieved, 1):
        if item in ranking.grades:
            return f"the first relevant id is at rank {rank}, and k is {ranking.k}"
    retrieved = ranking.retrieved[0][:_SHOWN_CHARACTERS]
    relevant = next(iter(ranking.grades))[:_SHOWN_CHARACTERS]
    return f'no id matches: the first retrieved is "{retrieved}", the first relevant "{relevant}"'


def _ranking_metric(score: Callable[[Ranking], float]) -> Callable[[Ranking], float]:
    def measure(
        retrieved_ids: Any, relevant_ids: Any, *, k: Annotated[int, Field(ge=1)] | None = None
    ) -> float | Score | None:
        ranking = _ranking(retrieved_ids, relevant_ids, k)
        if ranking is None:
            return None
        return score(ranking) or Score(0.0, explanation=_why_no_hit(ranking))

    family.register(
        score.__name__, lambda **params: code_metric(measure, params), measure, score.__doc__
    )
    return score


@_ranking_metric
def recall_at_k(ranking: Ranking) -> float:
    """The share of the relevant ids that are among the first `k` retrieved."""
    return len(ranking.hits) / len(ranking.grades)


@_ranking_metric
def precision_at_k(ranking: Ranking) -> float:
    """The share of the first `k` places that hold a relevant id. Empty places count against it."""
    return len(ranking.hits) / (ranking.k or len(ranking.retrieved) or 1)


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
    ideal = enumerate(sorted(ranking.grades.values(), reverse=True)[: ranking.k], 1)
    return _discounted(ranking.hits) / _discounted(ideal)


def _discounted(hits: Iterable[tuple[int, float]]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in hits)
