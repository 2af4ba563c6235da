"""The rows in report.html: all of a small run, and of a large one the worst and a sample."""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np

from evalpipe.core.values import dumps
from evalpipe.report.rows.details import details_of
from evalpipe.report.rows.filters import Filters
from evalpipe.report.rows.ranking import Places
from evalpipe.report.rows.rowset import RowSet


class _Limits(NamedTuple):
    """How much of a run a report may hold."""

    rows: int
    samples: int
    bytes: int


_WHOLE = _Limits(rows=5000, samples=20_000, bytes=40_000_000)
"""A run within all of these is worth having whole. A larger one should be quick to write."""
_PART = _Limits(rows=600, samples=3000, bytes=6_000_000)
_FOR_EACH_FILTER = 5
_FEWEST = 5


def embedded_rows(filters: Filters) -> str:
    """As compressed JSON in base64. No row is cut: it is there whole, or counted as left out."""
    rows = filters.rows
    chosen = _choice(filters)
    sorts = ["", *rows.metrics]
    data: dict[str, Any] = {
        "rows": details_of(rows, chosen),
        "sortKeys": [[sort, rows.sort_key(sort)[chosen].tolist()] for sort in sorts],
        "members": [[key, _bits(filters.mask(key)[chosen])] for key in filters.known],
    }
    return base64.b64encode(zlib.compress(dumps(data), 1)).decode()


def _bits(mask: Any) -> str:
    return bytes(mask.astype(np.uint8) + ord("0")).decode()


def _choice(filters: Filters) -> Places:
    rows = filters.rows
    if rows.size <= _room(rows, _WHOLE):
        return np.arange(rows.size)
    room = _room(rows, _PART)
    order = rows.order()
    ranks = np.empty(rows.size, np.intp)
    ranks[order] = np.arange(rows.size)
    worst = order[: room // 2].tolist()
    # So that each link in the summary leads to some of its rows.
    examples = [_lowest(ranks[filters.mask(key)], order) for key in filters.known]
    by_turns = [own[n] for n in range(_FOR_EACH_FILTER) for own in examples if n < len(own)]
    drawn = np.random.default_rng(0).choice(rows.size, room, replace=False).tolist()
    return np.sort(list(dict.fromkeys([*worst, *by_turns, *drawn]))[:room])


def _lowest(ranks: Places, order: Places) -> list[int]:
    if len(ranks) > _FOR_EACH_FILTER:
        ranks = np.partition(ranks, _FOR_EACH_FILTER)[:_FOR_EACH_FILTER]
    return list(order[np.sort(ranks)].tolist())


def _room(rows: RowSet, most: _Limits) -> int:
    """How many of these rows fit within the limits."""
    samples = sum(run.n_trials for run in rows.sweep)
    sizes = (
        (run.reader("rows").row_bytes + run.reader("scores").row_bytes * len(run.metrics))
        * run.n_trials
        for run in rows.sweep
    )
    return max(_FEWEST, min(most.rows, most.samples // samples, most.bytes // sum(sizes)))
