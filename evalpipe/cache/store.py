"""The cache of one command: its replies and results, and the thread that saves them."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evalpipe.cache.fingerprint import Fingerprint
from evalpipe.cache.history import History
from evalpipe.cache.maintenance import HISTORY, REPLIES, RESULTS, UNFINISHED, merge_segments
from evalpipe.cache.reads import Reads
from evalpipe.cache.replies import Replies
from evalpipe.cache.results import StageCache
from evalpipe.core.call import Freshness, inside

_FLUSH_SECONDS = 0.4


class Cache:
    """What is live, and so must not serve another command, is kept in this command's own folder.

    That folder is removed when the command is complete. With `resume`, the command takes over the
    folder of the latest unfinished one that has the same `signature`.
    """

    def __init__(self, outputs: Path, signature: str, resume: bool) -> None:
        self.folder = outputs / "cache"
        self.damaged: set[Path] = set()
        self._unfinished = sorted((self.folder / UNFINISHED).glob(f"{signature}-*"))
        self.is_resumed = resume and bool(self._unfinished)
        own_name = f"{signature}-{time.time_ns()}"
        self.own_folder = self.folder / UNFINISHED / own_name
        if self.is_resumed:
            self.own_folder = self._unfinished[-1]
        self.since = int(self.own_folder.name.rpartition("-")[2]) / 1e9
        self.replies = Replies(self.folder / REPLIES, self.own_folder, self.since, self.damaged)
        self.history = History(self.folder / HISTORY)
        self._stages: list[StageCache] = []

    def stage(
        self, label: str, fingerprint: Fingerprint, reads: Reads, freshness: Freshness
    ) -> StageCache:
        folder = self.own_folder if fingerprint.live else self.folder / RESULTS
        since = freshness.since(self.since)
        self._stages.append(StageCache(folder / fingerprint.key, label, reads, since, self.damaged))
        return self._stages[-1]

    def begin(self) -> None:
        """Mark the command as unfinished."""
        self.own_folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def saving(self, on_failure: Callable[[OSError], object]) -> Iterator[None]:
        """Inside, what is new reaches the disk within half a second; on leaving, all of it has."""
        done = threading.Event()

        def save() -> None:
            with inside(None):
                while not done.wait(_FLUSH_SECONDS):
                    self.flush(on_failure)

        threading.Thread(target=save, name="evalpipe-cache", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self.flush(on_failure)

    def flush(self, on_failure: Callable[[OSError], object]) -> None:
        for flush in (self.replies.flush, *(stage.flush for stage in self._stages)):
            try:
                flush()
            except OSError as error:
                on_failure(error)

    def finish(self, is_complete: bool) -> None:
        """Merge small segments. A complete command leaves nothing to resume."""
        if is_complete:
            for folder in (self.own_folder, *self._unfinished):
                shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            for folder in {*self.replies.folders, *(stage.folder for stage in self._stages)}:
                merge_segments(folder)
