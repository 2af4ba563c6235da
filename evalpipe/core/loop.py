"""Event loops on their own threads, so that callers need none and may have one."""

import asyncio
import concurrent.futures
import contextvars
import os
import threading
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

T = TypeVar("T")


class BackgroundLoop:
    """A loop that starts on first use and lasts as long as the process, as its clients expect."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = self._loop = asyncio.new_event_loop()
                loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(256, self.name))
                thread = threading.Thread(
                    target=_keep_running, args=[loop], name=self.name, daemon=True
                )
                contextvars.Context().run(thread.start)
            return self._loop

    def abandon(self, loop: asyncio.AbstractEventLoop) -> None:
        """That loop is blocked for good, so later work gets a new one."""
        with self._lock:
            if self._loop is loop:
                self._loop = None

    @property
    def is_current(self) -> bool:
        """Whether the caller is running on this loop."""
        return self._loop is not None and running_loop() is self._loop

    def submit(self, work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        """Start `work` on the loop, in the caller's context."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work` from synchronous code."""
        if self.is_current:  # waiting here would stop the loop that is to do the work
            with concurrent.futures.ThreadPoolExecutor(1) as spare:
                return spare.submit(contextvars.copy_context().run, asyncio.run, work).result()
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def arun(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work` from any loop."""
        return await (work if self.is_current else asyncio.wrap_future(self.submit(work)))


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """`sys.exit` in a task also ends `run_forever`, though it is only that task's exception."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The loop that is running on this thread, if one is."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def wait(work: Awaitable[T]) -> T:
    """Run a user's awaitable from this thread, on a loop that lasts, as its clients expect."""

    async def awaited() -> T:
        return await work

    if running_loop() or threading.current_thread() is not threading.main_thread():
        return USER.run(awaited())
    return _main_loop(os.getpid()).run_until_complete(awaited())


@cache
def _main_loop(process: int) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def without_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never waits for a loop, so that sync and async callers can share it."""
    try:
        work.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    work.close()
    raise RuntimeError("a function that is not async gave something that needs an event loop")


ENGINE = BackgroundLoop("evalpipe-engine")
"""Schedules rows and makes model calls."""

USER = BackgroundLoop("evalpipe-user")
"""Runs users' async functions, which may block without holding up the engine."""
