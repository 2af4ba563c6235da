"""Reads the stream that a function returns, and notes when its first text came."""

import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any

from evalpipe.core.call import CALL


def whole(returned: Any) -> Any:
    """A stream of text as that text, and a stream of anything else as a list."""
    if not isinstance(returned, Iterator):
        return returned
    parts = _Parts()
    for part in returned:
        parts.add(part)
    return parts.joined()


async def awhole(returned: Any) -> Any:
    """The same for what an async function returns, which may have to be awaited first."""
    if inspect.isawaitable(returned):
        returned = await returned
    if not isinstance(returned, AsyncIterator):
        return whole(returned)
    parts = _Parts()
    async for part in returned:
        parts.add(part)
    return parts.joined()


def is_pending(returned: Any) -> bool:
    """Whether it takes an event loop to read."""
    return inspect.isawaitable(returned) or isinstance(returned, AsyncIterator)


class _Parts:
    """The pieces of a stream so far. A None among them is nothing, as in OpenAI's last delta."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.has_text = False

    def add(self, part: Any) -> None:
        self.items.append(part)
        if not self.has_text and isinstance(part, str) and part:
            self.has_text = True
            if call := CALL.get():
                call.note_first_token()

    def joined(self) -> Any:
        if all(isinstance(part, str | None) for part in self.items):
            return "".join(filter(None, self.items))
        return self.items
