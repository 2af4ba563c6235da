"""The thread that started the run. It waits, and meanwhile runs what must run on it."""

import asyncio
import queue
import signal
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from evalpipe.core.loop import ENGINE, running_loop


class Caller:
    """The thread that started the run.

    `loop` is given by the async API, which waits on another thread so that its loop runs on.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop
        self.has_loop = bool(loop or running_loop())
        is_main = threading.current_thread() is threading.main_thread()
        self.can_be_interrupted = is_main and hasattr(signal, "pthread_kill")
        self.is_stuck = False
        """Whether a function on its thread has timed out, and has not yet given way."""
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def post(self, work: Callable[[], object]) -> None:
        """Have `work` run on the caller's thread. What it raises ends the run."""
        if self.loop:
            self.loop.call_soon_threadsafe(self._guarded, work)
        else:
            self._work.put(work)

    def interrupt(self, error: BaseException) -> None:
        """Make `wait` raise."""

        def throw() -> None:
            raise error

        self._work.put(throw)

    def wait(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` on the engine's loop, and cancel it if this thread is interrupted."""
        future = ENGINE.submit(work)
        ended = threading.Event()
        # By way of `post`, so that all that was posted before the end is run first.
        future.add_done_callback(lambda _: self.post(lambda: self._work.put(ended.set)))
        try:
            while not ended.is_set():
                with suppress(queue.Empty):  # on Windows, only a wait with an end sees Ctrl-C
                    self._work.get(timeout=0.5)()
            future.result()
        finally:
            future.cancel()

    def _guarded(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self.interrupt(error)
