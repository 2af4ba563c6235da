"""Notes what users' functions read while they run, through Python's audit hook."""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

from evalpipe.cache.project import IMPORTING, OWN, FreshFinder, is_library, relative
from evalpipe.cache.states import state_of
from evalpipe.core.call import possible_calls
from evalpipe.core.errors import UsageError
from evalpipe.core.files import outputs_folder
from evalpipe.core.values import digest

_CONNECTS = "it opens a network connection"
_STARTS = "it starts a process"
_LIVE_EVENTS = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.getaddrinfo"), _CONNECTS),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn"), _STARTS),
    **dict.fromkeys(("os.exec", "os.fork", "os.forkpty"), _STARTS),
}
_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect", *_LIVE_EVENTS}
_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/random", "/dev/std", "/dev/tty")
_BYSTANDERS = ("traceback.py", "warnings.py", f"opentelemetry{os.sep}")


@dataclass
class Reads:
    """What some code has read so far, each with its state then, and why it is live if it is."""

    states: dict[str, str] = field(default_factory=dict)
    live: str | None = None
    written: set[str] = field(default_factory=set)
    names_models: bool = False
    """Whether the code is known to have an evalpipe.Model in it."""

    def add(self, name: str, state: str) -> None:
        if self.states.setdefault(name, state) != state:
            self.states[name] = "changed while running"

    def add_model(self, name: str, session: Any, live: str | None) -> None:
        self.live = self.live or live
        if (key := f"model:{name}") not in self.states:
            self.states[key] = current_state(key, session)

    def merge(self, other: "Reads") -> None:
        self.live = self.live or other.live
        for name, state in other.states.copy().items():
            self.add(name, state)


LATE_IMPORTS = "modules imported during a call"

BY_CODE: dict[Hashable, Reads] = defaultdict(Reads)
"""The reads made under each project function (by code object) and each import (by file).

A function that remembers what it read reads once, for whichever stage comes first. Every stage
that reaches it must know.
"""


def gathered(own: Reads, keepers: Iterable[Hashable]) -> Reads:
    """A stage's own reads, with those of the functions and modules that may have kept theirs."""
    whole = Reads()
    for reads in (own, *(BY_CODE[keeper] for keeper in keepers if keeper in BY_CODE)):
        whole.merge(reads)
    return whole


def current_state(name: str, session: Any) -> str:
    """The state now of a file, a folder or a model."""
    if not name.startswith("model:"):
        return state_of(name)
    try:
        return digest(session.settings(name.removeprefix("model:"), {}).identity)
    except UsageError:
        return "unknown"


_noting = threading.local()


@cache
def watch() -> None:
    """Start noting. A hook can't be removed, so it does nothing outside calls and imports."""
    sys.addaudithook(_audit)
    sys.meta_path.insert(0, FreshFinder)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or getattr(_noting, "now", False):
        return
    own = {id(call.reads): call.reads for call in possible_calls() if call.reads is not None}
    if own or IMPORTING.get():
        _noting.now = True
        try:
            _note(event, args, list(own.values()), sys._getframe(1))
        finally:
            _noting.now = False


def _note(event: str, args: tuple[Any, ...], own: list[Reads], frame: FrameType) -> None:
    by_import = frame.f_code.co_filename.startswith("<frozen importlib")
    if by_import and (event != "open" or IMPORTING.get()):  # its code is hashed as code
        return
    names = [] if event in _LIVE_EVENTS else _names(event, args)
    if (names or event in _LIVE_EVENTS) and (sinks := _sinks(frame, own)):
        sinks += [BY_CODE[LATE_IMPORTS]] * by_import
        flags = args[2] if event == "open" else os.O_RDONLY
        for reads in sinks:
            reads.live = reads.live or _LIVE_EVENTS.get(event)
            if flags & (os.O_TRUNC | os.O_EXCL):
                reads.written.update(names)
        for name in () if flags & os.O_WRONLY else names:
            if readers := [reads for reads in sinks if name not in reads.written]:
                state = state_of(name)
                for reads in readers:
                    reads.add(name, state)


def _names(event: str, args: tuple[Any, ...]) -> list[str]:
    if isinstance(args[0], int):
        return []
    path = os.fsdecode(args[0] or ".")
    if event == "sqlite3.connect":
        if not args[0] or ":memory:" in path or "mode=memory" in path:
            return []
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        return [f"file:{relative(path)}", f"file:{relative(path)}-wal"]
    if is_library(path) or "__pycache__" in path or path.startswith(_SYSTEM):
        return []
    if event == "open":
        return [f"file:{relative(path)}"]
    is_state = f"{relative(path)}{os.sep}".startswith(f"{relative(outputs_folder())}{os.sep}")
    return [] if is_state else [f"folder:{relative(path)}"]


def _sinks(frame: FrameType | None, own: list[Reads]) -> list[Reads]:
    """Whom a read counts for: nobody, if a library made it for purposes of its own."""
    sinks: list[Reads] = []
    while frame:
        code = frame.f_code
        is_module = code.co_name == "<module>"
        if not is_library(code.co_filename):
            sinks.append(BY_CODE[code.co_filename if is_module else code])
        elif not sinks and (is_module or any(name in code.co_filename for name in _BYSTANDERS)):
            return []
        elif code.co_filename.startswith(f"{OWN}engine"):
            return sinks + own if sinks or code.co_filename.endswith("job.py") else []
        frame = frame.f_back
    return sinks + own
