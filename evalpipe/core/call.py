"""The call in progress: one stage's work on one row, as seen from inside a user's function."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalpipe.cache.reads import Reads
    from evalpipe.llm.exchange import Exchange
    from evalpipe.llm.session import Session
    from evalpipe.targets.conversations.dialogue import Dialogue


_COUNTING = threading.Lock()


@dataclass(slots=True)
class Usage:
    """The tokens and dollars of some requests.

    One request at an unknown price makes the cost None, never too low.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    has_all_tokens: bool = True
    """False if a reply came with no token count."""

    @classmethod
    def unknown(cls) -> "Usage":
        return cls(cost=None, has_all_tokens=False)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def add(self, other: "Usage") -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        self.has_all_tokens = self.has_all_tokens and other.has_all_tokens


class Freshness(Enum):
    """Which stored replies and results a stage may use."""

    ANY = "any"
    THIS_COMMAND = "those of this command, as under --refresh"
    SENT_NOW = "none, as when the stage is timed"

    def since(self, command_began: float) -> float:
        """The earliest time at which they may have been made."""
        if self is Freshness.THIS_COMMAND:
            return command_began
        return 0.0 if self is Freshness.ANY else math.inf


@dataclass(slots=True, eq=False)
class Call:
    """One call of a stage's function. The model client, the tracer and the cache add to it.

    Work that belongs to a run and to none of its rows, such as importing the app, has no `row`.
    """

    session: "Session"
    stage: str
    trial: int = 0
    row: bytes | None = None
    """The hash of the row's arguments, its trial, and its ordinal among rows that are the same."""
    reads: "Reads | None" = None
    """Where the files that the call opens are noted, if they are."""
    freshness: Freshness = Freshness.ANY
    is_spot_check: bool = False
    is_repeat: bool = False
    """Whether it is a worker's import of the app, whose replayed requests have been counted."""
    code: str = ""
    """The stage's fingerprint."""
    reply_keys: set[bytes] = field(default_factory=set)
    """The keys of the sampled replies that the call has, or is waiting for."""
    exchanges: list["Exchange"] = field(default_factory=list)
    branches: int = 0
    unseen_requests: int = 0
    """Model requests that went through a client whose replies evalpipe can't read."""
    usage: Usage | None = None
    waited: float = 0.0
    """Seconds spent in evalpipe's own queues and pauses, which are not the app's latency."""
    replayed_seconds: float = 0.0
    """What its replayed requests took when they were sent."""
    open_requests: int = 0
    in_flight: int = 0
    """Those of its open requests that are with the server, and not waiting their turn."""
    flight_clock: float = 0.0
    """Runs while requests are in flight, n times slower for n of them, so shares add up."""
    counted_at: float = 0.0
    is_stopped: bool = False
    """Whether one of its requests was refused because the run had stopped."""
    has_ended: bool = False
    reasoning: str | None = None
    finish_reason: str | None = None
    trace_id: str | None = None
    linked_trace: str | None = None
    spans: list[Any] = field(default_factory=list)
    dialogue: "Dialogue | None" = None
    """The conversation that the call is holding, if it is."""
    clock_began: float = 0.0
    """When the call began, or its conversation's current step. The timeout counts from here."""
    waited_before: float = 0.0
    exchanges_before: int = 0
    """How many of its requests belong to earlier steps."""
    first_tokens: list[float | None] = field(default_factory=list)
    """For each stream, the seconds until its first text. None if that was not measured."""
    traced_messages: Sequence[Any] = ()
    """Those of its last request, which the span of a conversation's next one need not repeat."""

    def start_clock(self) -> None:
        self.waited_before = self.waited
        self.clock_began = time.monotonic()
        self.exchanges_before = len(self.exchanges)

    def clock(self) -> float:
        """The seconds since `start_clock`, without those spent waiting in evalpipe's queues."""
        return time.monotonic() - self.clock_began - (self.waited - self.waited_before)

    def note_first_token(self) -> None:
        """A replayed reply comes at once, which says nothing of when its first text did."""
        is_replayed = any(each.is_replayed for each in self.exchanges[self.exchanges_before :])
        self.first_tokens.append(None if is_replayed else max(self.clock(), 0.0))

    def count_requests(self, opened: int = 0, in_flight: int = 0) -> float:
        """Note a change in the call's requests, and give the time on its flight clock."""
        with _COUNTING:
            now = time.perf_counter()
            if self.in_flight:
                self.flight_clock += (now - self.counted_at) / self.in_flight
            elif self.open_requests:
                self.waited += now - self.counted_at
            self.open_requests += opened
            self.in_flight += in_flight
            self.counted_at = now
            return self.flight_clock

    def release(self) -> None:
        """Let go of what refers back to the call, which only the garbage collector could free."""
        if self.dialogue and self.dialogue.user:
            self.dialogue.user.call.release()
        self.dialogue = None
        self.exchanges = []

    def add_usage(self, usage: Usage, replayed_seconds: float = 0.0) -> None:
        with _COUNTING:
            self.usage = self.usage or Usage()
            self.usage.add(usage)
            self.replayed_seconds += replayed_seconds


CALL: ContextVar[Call | None] = ContextVar("evalpipe_call", default=None)

OUTSIDE: ContextVar[bool] = ContextVar("evalpipe_outside", default=False)
"""Where there is no call: whether this is known to be no part of a run's app."""

BRANCH: ContextVar[int] = ContextVar("evalpipe_branch", default=0)
"""Which of its call's hand-overs to a thread this work is, from 1. The call's own thread has 0."""

RUNNING: list[Call] = []
"""For each run in progress in this process, the call that stands for the run as a whole."""


def _leave_runs() -> None:
    """A forked child is no part of its parent's runs, and must not wait for a lock held there."""
    global _COUNTING
    _COUNTING = threading.Lock()
    RUNNING.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_runs)


@contextmanager
def running(call: Call) -> Iterator[None]:
    """Inside, the run of this call is in progress."""
    RUNNING.append(call)
    try:
        yield
    finally:
        RUNNING.remove(call)


class inside:
    """A block in which code works for this call. With None, the code is no part of the app."""

    __slots__ = ("_call", "_tokens")

    def __init__(self, call: Call | None) -> None:
        self._call = call

    def __enter__(self) -> None:
        self._tokens = CALL.set(self._call), OUTSIDE.set(self._call is None)

    def __exit__(self, *_: object) -> None:
        CALL.reset(self._tokens[0])
        OUTSIDE.reset(self._tokens[1])


def candidate_calls() -> list[Call]:
    """The call that this code works for. There are none outside a run.

    A thread that no open call has handed work to gets the run as a whole, and never a row. If
    several runs are in progress, it gets each of them.
    """
    if not RUNNING:
        return []
    call = CALL.get()
    if call is None:
        is_outside = OUTSIDE.get() or threading.current_thread() is threading.main_thread()
        return [] if is_outside else list(RUNNING)
    if not call.has_ended:
        return [call]
    same_command = [run for run in RUNNING if run.session.shared is call.session.shared]
    return same_command[-1:] or list(RUNNING)


def current_call() -> Call | None:
    """The call that this code works for, if that is certain."""
    calls = candidate_calls()
    return calls[0] if len(calls) == 1 else None
