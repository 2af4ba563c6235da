"""The executor of async functions, which prompts, services and judges are too."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from evalpipe.core.loop import USER
from evalpipe.engine.executors.executor import Deliver, Executor, Limits
from evalpipe.engine.invoke import Job
from evalpipe.engine.tasks import Task


class AsyncExecutor(Executor):
    """An executor of coroutines on a loop, as many at once as `size` says just then."""

    def __init__(
        self,
        job: Job[Any],
        deliver: Deliver,
        limits: Limits,
        loop: asyncio.AbstractEventLoop,
        size: Callable[[], int],
    ) -> None:
        super().__init__(job, deliver, limits)
        self.loop = loop
        self.size = size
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
        elif own := [number for number, entry in entries if entry.worker is blocker]:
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
                self._tasks.appendleft(entry.task)
                if dialogue := entry.call.dialogue:
                    dialogue.give_up()
        for worker in self._workers:
            self.loop.call_soon_threadsafe(worker.cancel)
        self.loop = loop
        self._workers = set()
        self._unblocked_at = time.monotonic()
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
