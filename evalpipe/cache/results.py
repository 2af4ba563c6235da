"""The stored results of one stage: finding those that still hold, and adding new ones."""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from evalpipe.cache.index import Index, Outdated
from evalpipe.cache.reads import Reads
from evalpipe.cache.segments import by_size, segments_in, table_of, write_segment
from evalpipe.cache.states import state_of
from evalpipe.core import arrow
from evalpipe.core.files import remove_unless_open


class StageCache:
    """The results of one fingerprint. One holds while the files that it had read are unchanged.

    Results made before `since` are passed over.
    """

    def __init__(
        self, folder: Path, label: str, reads: Reads, since: float, damaged: set[Path]
    ) -> None:
        self.folder = folder
        self.label = label
        self.reads = reads
        self.since = since
        self.changed: list[str] = []
        """What has changed since the latest results that do not hold."""
        self._index = Index([], damaged)
        self._pending: deque[tuple[bytes, bytes]] = deque()
        self._writing = threading.Lock()

    def open(self) -> None:
        """Index the results that hold."""
        states: dict[str, str] = {}
        holding = []
        for segment in segments_in(self.folder, self._index.damaged):
            for name in segment.states.keys() - states.keys():
                states[name] = state_of(name)
            if changed := [name for name, state in segment.states.items() if states[name] != state]:
                self.changed = changed
            else:
                holding.append(segment)
        self._index = Index(holding, self._index.damaged, self.since)
        with suppress(OSError):
            os.utime(self.folder)  # `cache prune` goes by last use

    def close(self) -> None:
        """Free the index."""
        self._index = Index([], self._index.damaged)

    def discard(self) -> None:
        """Remove the stored results, which have been shown to be out of date."""
        with self._writing:
            for path in self.folder.glob("*.parquet"):
                remove_unless_open(path)
        self.close()

    @property
    def size(self) -> int:
        """How many results hold."""
        return len(self._index)

    @property
    def unsaved(self) -> int:
        return len(self._pending)

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        """The latest result under each key, or None."""
        try:
            return self._index.column(keys, "value")
        except Outdated:
            self.open()
            return self.get(keys)

    def put(self, key: bytes, value: bytes) -> None:
        """Keep a result. Safe from any thread; it is on disk after the next `flush`."""
        self._pending.append((key, value))

    def flush(self) -> None:
        with self._writing:
            for entries in by_size(self._pending.copy(), lambda entry: len(entry[1])):
                keys, values = zip(*entries, strict=True)
                table = table_of(keys, [time.time()] * len(keys), {"value": arrow.binary(values)})
                write_segment(self.folder, [table], self.label, self.reads.all_states())
                for _ in keys:
                    self._pending.popleft()
