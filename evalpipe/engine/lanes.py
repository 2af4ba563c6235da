"""A lane works through one stage's tasks, several at once: on threads, a loop or processes."""

import asyncio
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from evalpipe.core.call import CALL, Call
from evalpipe.core.errors import RowError, Stop
from evalpipe.core.loop import USER
from evalpipe.engine.caller import Caller
from evalpipe.engine.job import Job, Results, Task
from evalpipe.llm.limiter import Bucket

Deliver = Callable[[Task, Results], None]

TICK = 0.2
"""Seconds between looks for calls that have run too long."""


class Lane:
    """`deliver` is called from any thread, once a task. `timeout` is for users' functions."""

    def __init__(
        self, job: Job, deliver: Deliver, rpm: float | None, timeout: float | None
    ) -> None:
        self.job, self.deliver, self.timeout = job, deliver, timeout
        self.closed = False
        self._pace, self._pacing = Bucket(rpm / 60, 1) if rpm else None, threading.Lock()
        self._running: dict[int, tuple[Task, Call, float, Any]] = {}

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
        task, call, began, worker = entry
        is_late = time.monotonic() - began - call.waited > (self.timeout or 0)
        if not is_late or call.open_requests or not self._running.pop(number, None):
            return False
        self._abandon(worker)
        self.fail(task, self.timed_out(), call)
        return True

    def timed_out(self) -> RowError:
        return RowError(f"timeout: no result within {self.timeout:g} s")

    def fail(self, task: Task, error: Exception, call: Call | None = None) -> None:
        self.deliver(task, self.job.results(error, task, call or self.job.call(task)))

    def admits(self, task: Task) -> bool:
        """Whether the task may start. If the run has stopped, it is failed here."""
        session = self.job.session
        if session.stopped and not self.job.goes_on_after_stop:
            self.fail(task, Stop(session.stopped))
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
            self._running[id(call)] = (task, call, time.monotonic(), worker)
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


class _TimedOut(SystemExit):
    """Raised inside a function. No `except Exception` catches it, and no event loop swallows it."""


class CallerLane(Lane):
    """One call at a time, on the thread that imported the function. A signal times it out."""

    def __init__(self, caller: Caller, *settings: Any) -> None:
        super().__init__(*settings)
        self.caller = caller

    def submit(self, tasks: list[Task]) -> None:
        perform = self._perform_timed if self.timeout else self._perform
        for task in tasks:
            self.caller.post(partial(perform, task))

    def expire(self) -> None:
        super().expire()
        if self.caller.is_stuck:  # again and again, in case the function catches everything
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _perform_timed(self, task: Task) -> None:
        def interrupt(*_: object) -> None:
            if self.caller.is_stuck and CALL.get():
                raise _TimedOut

        # The handlers stay, since a signal that came after their removal would end the process.
        signal.signal(signal.SIGUSR1, interrupt)
        # A regular expression lets no other thread run, except while a signal is handled.
        signal.signal(signal.SIGVTALRM, lambda *_: time.sleep(0.005))
        signal.setitimer(signal.ITIMER_VIRTUAL, TICK, TICK)
        try:
            with suppress(_TimedOut):
                self._perform(task)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            self.caller.is_stuck = False

    def _abandon(self, worker: Any) -> None:
        self.caller.is_stuck = True


class ThreadLane(Lane):
    """joblib runs `size` workers that each take the next task, so a slow call holds up no other."""

    def __init__(self, size: int, *settings: Any) -> None:
        super().__init__(*settings)
        self.size, self._started = size, False
        self.tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()

    def submit(self, tasks: list[Task]) -> None:
        if not self._started:
            self._started = True
            self._start(self.size)
        for task in tasks:
            self.tasks.put(task)

    def close(self) -> None:
        super().close()
        self.tasks.put(None)

    def work(self) -> None:
        while (task := self.tasks.get()) and not self.closed:
            if not self._perform(task):
                return
        self.tasks.put(None)

    def _start(self, workers: int) -> None:
        def run() -> None:
            from joblib import Parallel, delayed

            pool = Parallel(workers, backend="threading", batch_size=1, pre_dispatch="all")
            pool(delayed(self.work)() for _ in range(workers))

        threading.Thread(target=run, name=f"evalpipe-{self.job.stage}", daemon=True).start()

    def _abandon(self, worker: Any) -> None:
        self._start(1)  # a thread can't be ended, so it is left to itself


class AsyncLane(Lane):
    """Coroutines on a loop, as many at once as `size` says just then."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, size: Callable[[], int], *settings: Any
    ) -> None:
        super().__init__(*settings)
        self.loop, self.size = loop, size
        self._tasks: deque[Task] = deque()
        self._workers: set[asyncio.Task[Any]] = set()
        self._is_on_shared_loop = bool(self.timeout) and loop is USER.loop
        self._unblocked_at = time.monotonic()
        self._last_seen: asyncio.Task[Any] | None = None

    def expire(self) -> None:
        """A blocking call stops a whole loop. It fails, and the others start again on another."""
        if not self._is_on_shared_loop:
            super().expire()
            return
        current = asyncio.current_task(self.loop)
        blocker = current if current is self._last_seen else None
        self._last_seen = current
        entries = list(self._running.items())
        if blocker is None:
            super().expire()
        elif own := [number for number, entry in entries if entry[3] is blocker]:
            if self._expire(own[0]):
                USER.abandon(self.loop)
        elif time.monotonic() - self._unblocked_at > 2 * (self.timeout or 0) + 1:
            USER.abandon(self.loop)  # a task that the function started, or another stage's
            super().expire()
        if blocker is None:
            self._unblocked_at = time.monotonic()
        if self.loop is not USER.loop:
            self._move_to(USER.loop)

    def _move_to(self, loop: asyncio.AbstractEventLoop) -> None:
        for number in list(self._running):
            if entry := self._running.pop(number, None):
                self._tasks.appendleft(entry[0])
        for worker in self._workers:
            self.loop.call_soon_threadsafe(worker.cancel)
        self.loop, self._workers, self._unblocked_at = loop, set(), time.monotonic()
        loop.call_soon_threadsafe(self._grow)

    def submit(self, tasks: list[Task]) -> None:
        self._tasks.extend(tasks)
        self.loop.call_soon_threadsafe(self._grow)

    def close(self) -> None:
        super().close()
        for worker in list(self._workers):
            self.loop.call_soon_threadsafe(worker.cancel)

    def _grow(self) -> None:
        if asyncio.get_running_loop() is not self.loop:
            return
        for _ in range(min(len(self._tasks), self.size() - len(self._workers))):
            self._workers.add(self.loop.create_task(self._work()))

    async def _work(self) -> None:
        worker = asyncio.current_task()
        try:
            while self._tasks and not self.closed:
                task = self._tasks.popleft()
                if self._pace:
                    await asyncio.sleep(self.turn())
                if self.admits(task):
                    call = self._begin(task, worker)
                    if not self._end(task, call, await self.job.arun(task, call)):
                        return
                    self._grow()
        finally:
            self._workers.discard(worker)

    def _abandon(self, worker: Any) -> None:
        def replace() -> None:
            worker.cancel()
            self._workers.discard(worker)
            self._grow()

        self.loop.call_soon_threadsafe(replace)
