"""Finds the latest entry under a key among many segments, in bounded memory."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from evalpipe.cache.segments import DAMAGE, Segment, halves
from evalpipe.core import arrow

_REMEMBERED_BYTES = 64 << 20


class Outdated(Exception):
    """A segment has turned out to be damaged or gone, so the index must be made again."""


class Index:
    """The keys of some segments, sorted. Values are read on demand, a row group at a time.

    Entries made before `since` are left out. Segments that can't be read are added to `damaged`.
    """

    def __init__(self, segments: Iterable[Segment], damaged: set[Path], since: float = 0) -> None:
        self.damaged = damaged
        self._segments: list[Segment] = []
        self._groups: OrderedDict[tuple[Path, int], Any] = OrderedDict()
        self._remembered = 0
        self._high = self._low = self._segment = self._row = np.empty(0, np.uint64)
        if parts := [part for segment in segments if (part := self._entries(segment, since))]:
            high, low, made, number, row = map(np.concatenate, zip(*parts, strict=True))
            order = np.lexsort((-made, high))  # of equal keys, a search finds the first
            self._high = high[order]
            self._low = low[order]
            self._segment = number[order]
            self._row = row[order]

    def __len__(self) -> int:
        return len(self._high)

    def locate(self, key: bytes) -> tuple[Segment, int] | None:
        """The segment and the row of one entry."""
        if not self._segments:
            return None
        high, low = np.frombuffer(key, "<u8")
        place = self._high.searchsorted(high)
        if place == len(self) or self._high[place] != high or self._low[place] != low:
            return None
        return self._segments[self._segment[place]], int(self._row[place])

    def entry(self, segment: Segment, row: int) -> dict[str, Any]:
        """One entry's columns. Raises Outdated."""
        group = int(segment.group_starts.searchsorted(row, "right")) - 1
        table = self._group(segment, group)
        offset = row - int(segment.group_starts[group])
        return {name: table[name][offset].as_py() for name in table.column_names[2:]}

    def column(self, keys: list[bytes], name: str) -> list[Any]:
        """One column of many entries, with None for each key that has none. Raises Outdated."""
        found: list[Any] = [None] * len(keys)
        if not len(self) or not keys:
            return found
        high, low = halves(keys)
        places = np.searchsorted(self._high, high).clip(max=len(self) - 1)
        hits = np.flatnonzero((self._high[places] == high) & (self._low[places] == low))
        for number in np.unique(self._segment[places[hits]]).tolist():
            own = hits[self._segment[places[hits]] == number]
            rows = self._row[places[own]]
            segment = self._segments[number]
            groups = np.searchsorted(segment.group_starts, rows, "right") - 1
            for group in np.unique(groups).tolist():
                inside = groups == group
                offsets = arrow.numbers(rows[inside] - segment.group_starts[group])
                values = self._group(segment, group)[name].take(offsets).to_pylist()
                for position, value in zip(own[inside].tolist(), values, strict=True):
                    found[position] = value
        return found

    def _entries(self, segment: Segment, since: float) -> list[Any] | None:
        try:
            high, low, made = segment.keys()
        except FileNotFoundError:
            return None
        except DAMAGE:
            self.damaged.add(segment.path)
            return None
        rows = np.flatnonzero((made >= since) & ((made <= time.time()) | (since == 0)))
        numbers = np.full(len(rows), len(self._segments))
        self._segments.append(segment)
        return [high[rows], low[rows], made[rows], numbers, rows]

    def _group(self, segment: Segment, number: int) -> Any:
        if (key := (segment.path, number)) not in self._groups:
            try:
                self._groups[key] = segment.group(number)
            except DAMAGE as error:
                if not isinstance(error, FileNotFoundError):  # else merged by another run
                    self.damaged.add(segment.path)
                raise Outdated from error
            self._remembered += self._groups[key].nbytes
            while self._remembered > _REMEMBERED_BYTES and len(self._groups) > 1:
                self._remembered -= self._groups.popitem(last=False)[1].nbytes
        self._groups.move_to_end(key)
        return self._groups[key]
