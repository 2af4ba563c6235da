"""The stored results of one fingerprint: finding those that still hold, and adding new ones."""

import os
import threading
import time
from collections import OrderedDict, deque
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from evalpipe.cache.fingerprint import Fingerprint
from evalpipe.cache.reads import Reads, current_state, gathered
from evalpipe.cache.segments import DAMAGE, Segment, halves, segments_in, table_of, write_segment
from evalpipe.core import arrow
from evalpipe.core.call import Usage
from evalpipe.llm.session import Session

_SEGMENT_BYTES = 16 << 20
_REMEMBERED_BYTES = 96 << 20


class Shelf:
    """A result holds if all that its stage had read is unchanged.

    That of a live stage, or one told to be `fresh`, holds only if it was made `since` this
    command (or the one that it resumes) began.
    """

    def __init__(
        self,
        folder: Path,
        label: str,
        mark: Fingerprint,
        session: Session,
        since: float,
        fresh: bool,
    ) -> None:
        self.folder, self.label, self.fingerprint = folder, label, mark
        self.session, self.since, self.fresh = session, since, fresh
        self.reads = Reads()
        self.changed: list[str] = []
        """What has changed since the latest results that do not hold."""
        self.typical: Usage | None = None
        """What one result used on average, kept for the next plan's estimate."""
        self.damaged: set[Path] = set()
        self._was_live: str | None = None
        self._pending: deque[tuple[bytes, bytes]] = deque()
        self._writing = threading.Lock()
        self.close()

    @property
    def live(self) -> str | None:
        """Why results are not reused by later runs, if they are not."""
        mark = self.fingerprint
        cause = mark.live or gathered(self.reads, mark.reach.keepers).live or self._was_live
        return None if mark.vouched else cause

    def open(self) -> None:
        """Index the results that hold."""
        self.close()
        states: dict[str, str] = {}
        holding = []
        for segment in segments_in(self.folder, self.damaged):
            for name in segment.states.keys() - states.keys():
                states[name] = current_state(name, self.session)
            if changed := [name for name, state in segment.states.items() if states[name] != state]:
                self.changed = changed
            elif segment.path not in self.damaged:
                holding.append(segment)
                self._was_live = self._was_live or segment.live
        since = self.since if self.fresh or self.live else 0.0
        self._index([part for segment in holding if (part := self._entries(segment, since))])
        with suppress(OSError):
            os.utime(self.folder)  # `cache prune` goes by last use

    def close(self) -> None:
        self._segments: list[Segment] = []
        self._groups: OrderedDict[tuple[int, int], Any] = OrderedDict()
        self._remembered = 0
        self._high = self._low = self._segment = self._row = np.empty(0, np.uint64)

    def __len__(self) -> int:
        return len(self._high)

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        """The latest result under each key, or None."""
        found: list[bytes | None] = [None] * len(keys)
        if not len(self) or not keys:
            return found
        high, low = halves(keys)
        places = np.searchsorted(self._high, high).clip(max=len(self) - 1)
        hits = np.flatnonzero((self._high[places] == high) & (self._low[places] == low))
        for number in np.unique(self._segment[places[hits]]).tolist():
            own = hits[self._segment[places[hits]] == number]
            rows, segment = self._row[places[own]], self._segments[number]
            groups = np.searchsorted(segment.group_starts, rows, "right") - 1
            for group in np.unique(groups).tolist():
                try:
                    values = self._values(number, group)
                except DAMAGE as error:
                    if not isinstance(error, FileNotFoundError):  # else merged by another run
                        self.damaged.add(segment.path)
                    self.open()
                    return self.get(keys)
                inside = groups == group
                taken = values.take(arrow.numbers(rows[inside] - segment.group_starts[group]))
                for position, value in zip(own[inside].tolist(), taken.to_pylist(), strict=True):
                    found[position] = value
        return found

    def put(self, key: bytes, value: bytes) -> None:
        """Keep a result. Safe from any thread; it is on disk after the next `flush`."""
        self._pending.append((key, value))

    @property
    def unsaved(self) -> int:
        return len(self._pending)

    def flush(self) -> None:
        with self._writing:
            if not (waiting := list(self._pending.copy())):
                return
            states = gathered(self.reads, self.fingerprint.reach.keepers).states
            while waiting:
                ends = accumulate(len(value) for _, value in waiting)
                entries = waiting[: 1 + sum(end < _SEGMENT_BYTES for end in ends)]
                keys, values = map(list, zip(*entries, strict=True))
                facts = {"states": states, "live": self.live, "label": self.label}
                write_segment(self.folder, [table_of(keys, values)], facts)
                del waiting[: len(entries)]
                for _ in entries:
                    self._pending.popleft()

    def _entries(self, segment: Segment, since: float) -> list[Any] | None:
        try:
            high, low, made = segment.index()
        except FileNotFoundError:
            return None
        except DAMAGE:
            self.damaged.add(segment.path)
            return None
        rows = np.flatnonzero((made >= since) & ((made <= time.time()) | (since == 0)))
        self._segments.append(segment)
        return [
            high[rows],
            low[rows],
            made[rows],
            np.full(len(rows), len(self._segments) - 1),
            rows,
        ]

    def _index(self, parts: list[list[Any]]) -> None:
        if parts:
            high, low, made, segment, row = map(np.concatenate, zip(*parts, strict=True))
            order = np.lexsort((-made, high))  # of equal keys, a search finds the first
            self._high, self._low = high[order], low[order]
            self._segment, self._row = segment[order], row[order]

    def _values(self, number: int, group: int) -> Any:
        if (number, group) not in self._groups:
            values = self._groups[number, group] = self._segments[number].values(group)
            self._remembered += values.nbytes
            while self._remembered > _REMEMBERED_BYTES and len(self._groups) > 1:
                self._remembered -= self._groups.popitem(last=False)[1].nbytes
        return self._groups[number, group]
