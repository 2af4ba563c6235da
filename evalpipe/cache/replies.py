"""The stored replies of models, for evalpipe's own requests and the app's alike."""

import os
import threading
import time
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evalpipe.cache.index import Index, Outdated
from evalpipe.cache.segments import Segment, by_size, segments_in, table_of, write_segment
from evalpipe.core import arrow
from evalpipe.core.call import Freshness

_CLAIM_SECONDS = 30
"""How long others wait for a reply that one request is fetching, before they send their own."""

_MOST_UNINDEXED = 100_000


class StoredReply(NamedTuple):
    """A reply's decoded body, its content type, and the seconds that it took.

    `failed_under` is the fingerprint of a function that ended in an error on this reply.
    `branch` says which of its call's threads got it.
    """

    body: bytes
    type: str
    seconds: float
    time: float
    branch: int = 0
    failed_under: str = ""


class ReplyGroup(NamedTuple):
    """The replies of one model. Those of a live model serve only the command that got them."""

    name: str
    label: str
    is_live: bool


class Miss(Enum):
    """Why a lookup gave no reply."""

    ABSENT = "absent"
    ON_ITS_WAY = "on its way"


class _Folder:
    """One group's replies: those that were there, those written since, and those still to write."""

    def __init__(self, path: Path, label: str, damaged: set[Path]) -> None:
        self.path = path
        self.label = label
        self.damaged = damaged
        self.pending: dict[bytes, StoredReply] = {}
        self.open()
        with suppress(OSError):
            os.utime(path)  # `cache prune` goes by last use

    def open(self) -> None:
        self.index = Index(segments_in(self.path, self.damaged), self.damaged)
        self.written: dict[bytes, tuple[Segment, int]] = {}

    def get(self, key: bytes) -> StoredReply | None:
        if key in self.pending:
            return self.pending[key]
        if not (place := self.written.get(key) or self.index.locate(key)):
            return None
        try:
            return StoredReply(**self.index.entry(*place))
        except Outdated:
            self.open()
            return self.get(key)

    def write(self, entries: list[tuple[bytes, StoredReply]]) -> Segment:
        keys, replies = zip(*entries, strict=True)
        bodies, types, seconds, times, branches, failures = zip(*replies, strict=True)
        columns = {
            "body": arrow.binary(bodies),
            "type": arrow.texts(types),
            "seconds": arrow.numbers(np.array(seconds, np.float64)),
            "branch": arrow.numbers(np.array(branches, np.int64)),
            "failed_under": arrow.texts(failures),
        }
        table = table_of(keys, times, columns)
        return Segment.open(write_segment(self.path, [table], self.label, {}))

    def mark_written(self, entries: list[tuple[bytes, StoredReply]], segment: Segment) -> None:
        for row, (key, reply) in enumerate(entries):
            self.written[key] = (segment, row)
            if self.pending.get(key) is reply:
                del self.pending[key]
        if len(self.written) > _MOST_UNINDEXED:
            self.open()


class Replies:
    """The reply cache, as one command sees it. Safe from any thread.

    `folder` holds what every command shares, and `own_folder` the replies of live models. The
    command began at `since`.
    """

    def __init__(self, folder: Path, own_folder: Path, since: float, damaged: set[Path]) -> None:
        self.folder = folder
        self.own_folder = own_folder
        self.since = since
        self.damaged = damaged
        self._folders: dict[ReplyGroup, _Folder] = {}
        self._claims: dict[bytes, float] = {}
        self._lock = threading.Lock()
        self._writing = threading.Lock()

    @property
    def folders(self) -> list[Path]:
        """Those that this command has used."""
        return [folder.path for folder in self._folders.values()]

    def find(
        self, group: ReplyGroup, key: bytes, freshness: Freshness, code: str, claim: bool
    ) -> StoredReply | Miss:
        """The reply under a key, unless the function whose fingerprint is `code` failed on it.

        With `claim`, the first to miss is expected to `put` or `release`, and others to wait.
        """
        with self._lock:
            reply = self._folder(group).get(key)
            if reply and reply.body:
                is_old = reply.time < freshness.since(self.since)
                if not is_old and not (code and reply.failed_under == code):
                    return reply
            if claim:
                now = time.monotonic()
                if self._claims.get(key, 0) > now:
                    return Miss.ON_ITS_WAY
                self._claims[key] = now + _CLAIM_SECONDS
            return Miss.ABSENT

    def put(self, group: ReplyGroup, key: bytes, reply: StoredReply) -> None:
        """Keep a reply. It is on disk after the next `flush`."""
        with self._lock:
            self._folder(group).pending[key] = reply
            self._claims.pop(key, None)

    def release(self, key: bytes) -> None:
        """A claimed reply will not come."""
        self._claims.pop(key, None)

    def drop(self, group: ReplyGroup, key: bytes) -> None:
        """Take a reply back. Segments never change, so an empty entry goes over it."""
        self.put(group, key, StoredReply(b"", "", 0.0, time.time()))

    def has_any(self, group: ReplyGroup) -> bool:
        """Whether the model has answered in any run."""
        return any((self.folder / group.name).glob("*.parquet"))

    def keep_alive(self, group: ReplyGroup) -> None:
        """Tell `cache prune` that a group is in use, though nothing was looked up."""
        with suppress(OSError):
            os.utime(self.folder / group.name)

    def flush(self) -> None:
        with self._writing:
            for folder in list(self._folders.values()):
                with self._lock:
                    waiting = list(folder.pending.items())
                for entries in by_size(waiting, lambda entry: len(entry[1].body)):
                    segment = folder.write(entries)
                    with self._lock:
                        folder.mark_written(entries, segment)

    def _folder(self, group: ReplyGroup) -> _Folder:
        if group not in self._folders:
            path = (self.own_folder if group.is_live else self.folder) / group.name
            self._folders[group] = _Folder(path, group.label, self.damaged)
        return self._folders[group]
