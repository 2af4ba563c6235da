"""The cache of one command: its shelves, the thread that saves them, and what it leaves behind."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evalpipe.cache.fingerprint import Fingerprint
from evalpipe.cache.shelf import Shelf
from evalpipe.cache.upkeep import cache_folder, oldest_unfinished, tidy
from evalpipe.core.call import Usage
from evalpipe.core.files import published
from evalpipe.core.values import digest, dumps, loads, plain
from evalpipe.llm.session import Session

_FLUSH_SECONDS = 0.4


class Cache:
    """With `resume`, a stage goes on from where its spec's unfinished run of it began."""

    def __init__(self, outputs: Path, resume: bool) -> None:
        self.folder, self.resume, self.began = cache_folder(outputs), resume, time.time()
        self.shelves: list[Shelf] = []

    def shelf(self, label: str, mark: Fingerprint, session: Session, fresh: bool) -> Shelf:
        unfinished = _read(self._unfinished(label, mark)) if self.resume else {}
        since = unfinished.get("since", self.began)
        self.shelves.append(Shelf(self.folder / mark.key, label, mark, session, since, fresh))
        return self.shelves[-1]

    @contextmanager
    def saving(self, on_failure: Callable[[OSError], object]) -> Iterator[None]:
        """Inside, new results reach the disk within half a second; on leaving, all of them have."""
        for shelf in self.shelves:
            _write(self._unfinished(shelf.label, shelf.fingerprint), {"since": shelf.since})
        done = threading.Event()

        def save() -> None:
            while not done.wait(_FLUSH_SECONDS):
                self.flush(on_failure)

        threading.Thread(target=save, name="evalpipe-cache", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self.flush(on_failure)

    def flush(self, on_failure: Callable[[OSError], object]) -> None:
        for shelf in self.shelves:
            try:
                shelf.flush()
            except OSError as error:
                on_failure(error)

    def finish(self, complete: bool) -> None:
        """Merge small segments, and note each stage's fingerprint to explain the next change."""
        with suppress(OSError):
            for shelf in self.shelves if complete else ():
                self._unfinished(shelf.label, shelf.fingerprint).unlink(missing_ok=True)
            needed_since = min(self.began, oldest_unfinished(self.folder))
            for folder in {shelf.folder for shelf in self.shelves}:
                tidy(folder, needed_since)
            for label, shelf in {shelf.label: shelf for shelf in self.shelves}.items():
                mark, last = shelf.fingerprint, _read(self._last(label))
                typical = plain(shelf.typical) or last.get("typical")
                if (facts := {"parts": mark.parts | mark.hints, "typical": typical}) != last:
                    _write(self._last(label), facts)

    def typical(self, shelf: Shelf) -> Usage | None:
        """What one result of this stage used the last time that it ran."""
        typical = _read(self._last(shelf.label)).get("typical")
        return Usage(**typical) if typical else None

    def why(self, shelf: Shelf) -> str:
        """Why an open shelf lacks results."""
        if shelf.live:
            return f"live: {shelf.live}"
        if shelf.fresh:
            return "refreshed"
        if len(shelf):
            return "new or edited rows"
        if shelf.changed:
            return _changed(shelf.changed)
        last, mark = _read(self._last(shelf.label)).get("parts", {}), shelf.fingerprint
        parts = mark.parts | mark.hints
        changed = [name for name in parts | last if parts.get(name) != last.get(name)]
        if not last or not changed:
            return "not run before"
        return _changed([name for name in changed if name in mark.hints] or changed)

    def _unfinished(self, label: str, mark: Fingerprint) -> Path:
        return self.folder / "unfinished" / f"{digest([label, mark.key])}.json"

    def _last(self, label: str) -> Path:
        return self.folder / "last" / f"{digest(label)}.json"


def _changed(names: Sequence[str]) -> str:
    shown = [name.removeprefix("file:").replace(":", " ", 1).strip() for name in names]
    shown = list(dict.fromkeys(shown))
    shown = [name for name in shown if name != "the function"] or shown
    more = f" and {len(shown) - 2} more" if len(shown) > 2 else ""
    return f"{', '.join(shown[:2])}{more} changed"


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write(path: Path, facts: dict[str, Any]) -> None:
    with published(path) as draft:
        draft.write_bytes(dumps(facts))
