"""One conversation's environment. It is closed once, whatever becomes of the conversation."""

import asyncio
import inspect
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

from evalpipe.core.fields import fields_of, is_async
from evalpipe.core.score import failure
from evalpipe.core.values import plain

Settle = Callable[[Any], Awaitable[Any]]
"""Gives a value, or what it comes to if it has to be awaited."""

_GRACE_SECONDS = 0.5
"""How long a conversation that is given up gets to close its environment on its own thread."""
_STARTING_SECONDS = 5
CLOSING_SECONDS = 30
"""How long a command that is ending waits for one that is still starting, and for one to close."""


def is_async_factory(factory: Callable[..., Any]) -> bool:
    is_class = isinstance(factory, type)
    if is_class and hasattr(factory, "__aenter__") and not hasattr(factory, "__enter__"):
        return True
    return is_async(inspect.unwrap(factory))


class Environment:
    """What `target.environment` makes: a context manager, sync or async, or a plain object."""

    def __init__(
        self, factory: Callable[..., Any], arguments: dict[str, Any], session: str
    ) -> None:
        if inspect.isgeneratorfunction(factory):
            factory = contextmanager(factory)
        elif inspect.isasyncgenfunction(factory):
            factory = asynccontextmanager(factory)
        if any(field.name == "session" for field in fields_of(factory)):
            arguments = {"session": session} | arguments
        self.value: Any = None
        self._factory = factory
        self._arguments = arguments
        self._exits: list[Callable[..., Any]] = []
        """Whoever takes the exit out of here is the one to call it."""
        self._has_started = threading.Event()
        self._has_closed = threading.Event()
        self._given_up_at: float | None = None

    async def enter(self, settle: Settle) -> None:
        try:
            manager = await settle(self._factory(**self._arguments))
            if hasattr(manager, "__aenter__") and not hasattr(manager, "__enter__"):
                self.value = await settle(manager.__aenter__())
                self._exits.append(manager.__aexit__)
            else:
                manager = manager if hasattr(manager, "__enter__") else nullcontext(manager)
                self.value = manager.__enter__()
                self._exits.append(manager.__exit__)
        except BaseException:
            self._has_closed.set()
            raise
        finally:
            self._has_started.set()

    async def state(self, settle: Settle) -> Any:
        """A copy, since closing may clear what it holds."""
        state = getattr(self.value, "state", None)
        return plain(await settle(state()) if callable(state) else state)

    async def close(self, settle: Settle) -> None:
        """It is never told of an error, so that the lines after a bare `yield` still run."""
        try:
            exit_ = self._exits.pop()
        except IndexError:
            return
        try:
            await settle(exit_(None, None, None))
        finally:
            self._has_closed.set()

    async def close_after_error(self, settle: Settle) -> None:
        if not self._has_started.is_set():
            self._has_started.set()
            self._has_closed.set()
        with suppress(Exception):  # the first error is the one to report
            await self.close(settle)

    def close_soon(self) -> None:
        """Close it from another thread, unless its conversation gets there first."""
        if self._given_up_at is None:
            self._given_up_at = time.monotonic()
            threading.Thread(target=self._close_from_outside, daemon=True).start()

    def wait_until_closed(self) -> None:
        since = self._given_up_at or time.monotonic()
        if self._has_started.wait(since + _STARTING_SECONDS - time.monotonic()):
            self._has_closed.wait(since + CLOSING_SECONDS - time.monotonic())

    def _close_from_outside(self) -> None:
        async def settle(value: Any) -> Any:
            return await value if inspect.isawaitable(value) else value

        self._has_started.wait()
        if not self._has_closed.wait(_GRACE_SECONDS):
            try:
                asyncio.run(self.close(settle))
            except Exception as error:  # its row has failed already, so nothing else could tell
                print(f"an environment failed to close: {failure(error)['error']}", file=sys.stderr)
