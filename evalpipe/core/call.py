"""The call in progress: one stage's work on one row, as seen from inside a user's function."""

import threading
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Usage:
    """Tokens and dollars. One call at an unknown price makes the cost None, never too low."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def add(self, other: "Usage") -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.cost = None if self.cost is None or other.cost is None else self.cost + other.cost


@dataclass(slots=True)
class Call:
    """What the model client, the tracer and the cache need to know of a call, and add to it."""

    session: Any
    stage: str
    trial: int = 0
    reads: Any = None
    """Where the files, connections and models that the call touches are noted, if they are."""
    usage: Usage | None = None
    waited: float = 0.0
    """Seconds spent in evalpipe's own queues and pauses, which are not the app's latency."""
    open_requests: int = 0
    flying: int = 0
    """Those of its open requests that are with the server, and not waiting their turn."""
    counted_at: float = 0.0
    reasoning: str | None = None
    trace_id: str | None = None
    linked_trace: str | None = None
    spans: list[Any] = field(default_factory=list)

    def count_requests(self, opened: int = 0, flying: int = 0) -> None:
        """The call is waiting on evalpipe while it has requests open and none of them is sent."""
        now = time.perf_counter()
        if self.open_requests and not self.flying:
            self.waited += now - self.counted_at
        self.open_requests += opened
        self.flying += flying
        self.counted_at = now

    def add_usage(self, usage: Usage) -> None:
        """If it has ended, it only stood in for a call that is still open, of the same stage."""
        alike = (call for call in list(OPEN.values()) if call.reads is self.reads)
        owner = self if self.reads is None or id(self) in OPEN else next(alike, self)
        owner.usage = owner.usage or Usage()
        owner.usage.add(usage)


CALL: ContextVar[Call | None] = ContextVar("evalpipe_call", default=None)

OPEN: dict[int, Call] = {}
"""The calls of users' functions that are running now, by id."""


def possible_calls() -> list[Call]:
    """The call that this code runs for.

    A thread of the user's own has no context, and so could be working for any call that is open.
    """
    if call := CALL.get():
        return [call]
    thread = threading.current_thread()
    is_ours = thread is threading.main_thread() or thread.name.startswith("evalpipe")
    return [] if is_ours else list(OPEN.values())
