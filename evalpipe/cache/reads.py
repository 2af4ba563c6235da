"""Notes the files that a function with a `version` opens, through Python's audit hook."""

import importlib.util
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from evalpipe.cache.project import is_library, named_variables, relative
from evalpipe.cache.states import state_of
from evalpipe.core.call import RUNNING, candidate_calls
from evalpipe.core.files import outputs_folder

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_SYSTEM = ("/proc/", "/sys/", "/dev/")


@dataclass
class Reads:
    """The files and folders that some code has read so far, each with its state then."""

    states: dict[str, str] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    """Files that the code made itself, whose content is therefore no input."""
    unhashed: set[str] | None = None
    """Gathers the names alone, while it is not yet known whether any stage needs their states."""
    shared: "Reads | None" = None
    """What was read outside any row, as at import, which every stage may depend on."""

    def note(self, name: str) -> None:
        if self.unhashed is not None:
            self.unhashed.add(name)
        elif name not in self.written:
            self.add(name, state_of(name))

    def start_hashing(self) -> None:
        names = self.unhashed
        self.unhashed = None
        for name in list(names or ()):
            self.note(name)

    def all_states(self) -> dict[str, str]:
        return (self.shared.states if self.shared else {}) | self.states

    def add(self, name: str, state: str) -> None:
        if self.states.setdefault(name, state) != state:
            self.states[name] = "changed while running"

    def merge(self, states: dict[str, str]) -> None:
        for name, state in states.items():
            self.add(name, state)


_noting = threading.local()
_PACKAGE_FINDERS = ("importlib", "frozen_importlib")
"""Modules that list the folders on sys.path only to find packages and their metadata."""


@cache
def watch_reads() -> None:
    """Start noting. A hook can't be removed, so it does nothing outside the calls that ask."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not RUNNING or event not in _EVENTS or getattr(_noting, "now", False):
        return
    readers = [call.reads for call in candidate_calls() if call.reads is not None]
    caller = sys._getframe(1).f_globals.get("__name__", "")
    is_search = event != "open" and caller.lstrip("_").startswith(_PACKAGE_FINDERS)
    if not readers or is_search:
        return
    _noting.now = True
    try:
        flags = args[2] if event == "open" else os.O_RDONLY
        for name in _names(event, args[0]):
            for reads in readers:
                if flags & (os.O_TRUNC | os.O_EXCL):
                    reads.written.add(name)
                elif not flags & os.O_WRONLY:
                    reads.note(name)
    finally:
        _noting.now = False


def _names(event: str, opened: Any) -> list[str]:
    """What was read, as `state_of` names it. Libraries' files and evalpipe's state are left out."""
    if isinstance(opened, int):
        return []
    path = os.fsdecode(opened or ".")
    if event == "sqlite3.connect":
        if not opened or ":memory:" in path or "mode=memory" in path:
            return []
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        return [f"file:{relative(path)}", f"file:{relative(path)}-wal"]
    if is_library(path) or path.startswith(_SYSTEM) or _is_state(path):
        return []
    if event != "open":
        return [f"folder:{relative(path)}"]
    if "__pycache__" in path:
        with suppress(ValueError):
            return _source_names(importlib.util.source_from_cache(path))
        return []
    return _source_names(path) if path.endswith(".py") else [f"file:{relative(path)}"]


def _source_names(path: str) -> list[str]:
    """A module that is loaded late, with the variables that it names."""
    names = [f"file:{relative(path)}"]
    with suppress(OSError):
        source = Path(path).read_text(encoding="utf-8", errors="replace")
        names += [f"variable:{name}" for name in named_variables([source])]
    return names


def _is_state(path: str) -> bool:
    return Path(relative(path)).is_relative_to(relative(outputs_folder() / "cache"))
