"""An executor works through one stage's tasks, several at once: on threads, a loop or processes."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from evalpipe.core.call import Call
from evalpipe.core.errors import RowError
from evalpipe.engine.invoke import Job
from evalpipe.engine.tasks import Results, Task
from evalpipe.llm.limiter import Bucket

Deliver = Callable[[Task, Results], None]

TICK = 0.2
"""Seconds between looks for calls that have run too long."""


class Limits(NamedTuple):
    """How often a user's function may be called, and for how many seconds."""

    rpm: float | None = None
    timeout: float | None = None


class Running(NamedTuple):
    """A call in progress that may time out. `worker` is its asyncio task, if it has one."""

    task: Task
    call: Call
    worker: Any


class Executor:
    """The runner of one stage's tasks. It calls `deliver` once for each, from any thread."""

    def __init__(self, job: Job[Any], deliver: Deliver, limits: Limits) -> None:
        self.job = job
        self.deliver = deliver
        self.timeout = limits.timeout
        self.closed = False
        self._pace = Bucket(limits.rpm / 60, 1) if limits.rpm else None
        self._pacing = threading.Lock()
        self._running: dict[int, Running] = {}

    def submit(self, tasks: list[Task]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Start no further task."""
        self.closed = True

    def expire(self) -> None:
        """Give up on calls that have run too long. Waiting for a model has a clock of its own."""
        for number in list(self._running):
            self._expire(number)

    def _expire(self, number: int) -> bool:
        if not (entry := self._running.get(number)):
            return False
        task, call, worker = entry
        is_late = call.clock() > (self.timeout or 0)
        if not is_late or call.open_requests or not self._running.pop(number, None):
            return False
        results = self.job.results(self.timed_out(), task, call)
        if dialogue := call.dialogue:
            dialogue.give_up()
        self._abandon(worker)
        self.deliver(task, results)
        return True

    def timed_out(self) -> RowError:
        return RowError(f"timeout: no result within {self.timeout:g} s")

    def fail(self, task: Task, error: Exception) -> None:
        self.deliver(task, self.job.results(error, task, self.job.call(task)))

    def admits(self, task: Task) -> bool:
        """Whether the task may start. If the run has stopped, it is failed here."""
        if refusal := self.job.refusal(task):
            self.deliver(task, refusal)
            return False
        return not self.closed

    def turn(self) -> float:
        """Seconds to wait so as to keep to the target's `rpm`."""
        if not self._pace or self.job.session.stopped:
            return 0.0
        with self._pacing:
            wait = self._pace.wait(time.monotonic())
            self._pace.level -= 1
        return wait

    def _begin(self, task: Task, worker: Any = None) -> Call:
        call = self.job.call(task)
        if self.timeout:
            self._running[id(call)] = Running(task, call, worker)
        return call

    def _end(self, task: Task, call: Call, results: Results) -> bool:
        """False if the call was given up on, and another worker has taken this one's place."""
        if self.timeout and not self._running.pop(id(call), None):
            return False
        self.deliver(task, results)
        return True

    def _perform(self, task: Task) -> bool:
        if self._pace:
            time.sleep(self.turn())
        if not self.admits(task):
            return True
        call = self._begin(task)
        return self._end(task, call, self.job.run(task, call))

    def _abandon(self, worker: Any) -> None:
        raise NotImplementedError
