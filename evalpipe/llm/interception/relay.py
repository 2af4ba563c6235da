"""Lets the app's thread send a request while the run's limiter and retries say when."""

import asyncio
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from evalpipe.core.loop import ENGINE
from evalpipe.llm.exchange import Exchange


class Relay:
    """A go-between for the app's thread and the engine's loop.

    On the engine's loop, the channel runs as for any request, but each try is the app's to make.

    `turn` is done when the next try may go, and has the error if there is to be none.
    """

    def __init__(self, exchange: Exchange, may_retry: bool) -> None:
        self.exchange = exchange
        self.may_retry = may_retry
        self.turn: Future[None] = Future()
        self._outcome: Future[None] | None = None
        self._task = ENGINE.submit(self._run())

    def retry(self, failure: Exception) -> None:
        """The try failed. Wait for `turn` again."""
        assert self._outcome
        self.turn = Future()
        outcome = self._outcome
        self._outcome = None
        outcome.set_exception(failure)

    def succeed(self) -> None:
        """The try was answered, which frees its place."""
        assert self._outcome
        with suppress(InvalidStateError):  # a stream may have freed its place early
            self._outcome.set_result(None)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        exchange = self.exchange
        endpoint = self.exchange.endpoint
        try:
            async with exchange.place():
                await endpoint.channel.request(
                    exchange.call,
                    self._hand_over,
                    exchange.estimated_tokens,
                    self.may_retry,
                    has_own_clock=True,
                )
        except Exception as error:
            with suppress(InvalidStateError):  # the app has stopped waiting
                self.turn.set_exception(error)

    async def _hand_over(self) -> None:
        outcome = self._outcome = Future()
        self.turn.set_result(None)
        await asyncio.wrap_future(outcome)
