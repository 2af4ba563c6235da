"""The executors of synchronous functions: joblib's threads, and the caller's own thread."""

import queue
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from evalpipe.core.call import CALL
from evalpipe.engine.executors.caller import Caller
from evalpipe.engine.executors.executor import TICK, Deliver, Executor, Limits
from evalpipe.engine.invoke import Job
from evalpipe.engine.tasks import Task


class _TimedOut(SystemExit):
    """An error raised inside a function, which no `except Exception` or event loop swallows."""


class CallerExecutor(Executor):
    """One call at a time, on the thread that imported the function. A signal times it out."""

    def __init__(self, job: Job[Any], deliver: Deliver, limits: Limits, caller: Caller) -> None:
        super().__init__(job, deliver, limits)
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


class ThreadExecutor(Executor):
    """An executor on joblib's threads.

    joblib runs `size` workers that each take the next task, so a slow call holds up no other.
    """

    def __init__(self, job: Job[Any], deliver: Deliver, limits: Limits, size: int) -> None:
        super().__init__(job, deliver, limits)
        self.size = size
        self._started = False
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
