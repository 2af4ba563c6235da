"""The one retry layer, for models and for http targets."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from evalpipe.core.call import Call
from evalpipe.core.errors import RowError, Stop
from evalpipe.llm.failures import Action, Rejected, Ruling, Unsent, classify
from evalpipe.llm.health import Health
from evalpipe.llm.limiter import Flight, Limiter
from evalpipe.llm.stopping import StopSwitch

T = TypeVar("T")

TIMEOUT = 300.0
RETRIES = 6


class Channel:
    """The way to one endpoint, with its limiter and retries.

    `key_hint` explains a refused key. `has_stored_replies` is given for a model, and not a service.
    """

    def __init__(
        self,
        name: str,
        limiter: Limiter,
        switch: StopSwitch,
        retries: int,
        timeout: float | None,
        key_hint: str,
        has_stored_replies: Callable[[], bool] | None = None,
    ) -> None:
        self.name = name
        self.limiter = limiter
        self.switch = switch
        self.retries = retries
        self.timeout = timeout or TIMEOUT
        self.key_hint = key_hint
        self.is_model = has_stored_replies is not None
        self.health = Health(has_stored_replies or bool)

    async def request(
        self,
        call: Call,
        send: Callable[[], Awaitable[T]],
        tokens: float = 0,
        may_retry: bool = True,
        has_own_clock: bool = False,
        is_tentative: bool = False,
        is_once_only: bool = False,
    ) -> T:
        """What `send` gives, tried again after temporary errors. Needs a place in `limiter`.

        With `has_own_clock`, `send` raises TimeoutError by itself, and is never cut short.
        A request `is_tentative` if it asks for something that it can do without. One that
        `is_once_only` is sent again only if it can't have arrived, or was turned away with a 429.
        """
        if (cause := self.health.cause_of_death) and self.switch.latches:
            raise self.switch.stop(f"{self.name} keeps failing: {cause}")
        this_request = object()
        timeouts = 0
        attempt = 0
        while True:
            self.switch.check()
            flight = await self.limiter.turn(tokens, is_retry=attempt > 0)
            try:
                reply = await self._attempt(call, flight, send, has_own_clock)
            except TimeoutError:
                timeouts += 1  # it may have been paid for, and may hang again: one more try only
                failure = Rejected(0, f"timeout: no reply within {self.timeout:g} s")
                pause = 0.0
            except Rejected as error:
                failure = error
                pause = self._pause_after(error, flight, attempt, is_tentative)
            else:
                self.limiter.answered(flight, call.stage)
                self.health.answered()
                return reply
            self.health.failed(this_request)
            if is_once_only and not isinstance(failure, Unsent) and failure.status != 429:
                may_retry = False
            if timeouts > 1 or not may_retry or not self._tries_again(failure.status, attempt):
                if self.switch.latches:
                    self.health.lost(failure, is_slow=bool(timeouts) or failure.status == 429)
                tries = f" ({attempt + 1} tries)" if attempt else ""
                raise RowError(f"{self.name}: {failure}{tries}")
            attempt += 1
            await asyncio.sleep(pause)

    async def _attempt(
        self, call: Call, flight: Flight, send: Callable[[], Awaitable[T]], has_own_clock: bool
    ) -> T:
        call.count_requests(in_flight=1)
        try:
            self.switch.check()
            if has_own_clock:
                return await send()
            async with asyncio.timeout(None) as deadline:
                self._expire_after(self.timeout, flight, deadline)
                return await send()
        finally:
            if flight.timer:
                flight.timer.cancel()
            call.count_requests(in_flight=-1)
            self.limiter.landed()

    def _expire_after(self, seconds: float, flight: Flight, deadline: asyncio.Timeout) -> None:
        loop = asyncio.get_running_loop()
        flight.timer = loop.call_later(seconds, self._expire, flight, deadline)

    def _expire(self, flight: Flight, deadline: asyncio.Timeout) -> None:
        """A try's clock restarts while the server works through requests sent before it."""
        left = self.limiter.last_progress(flight) + self.timeout - time.monotonic()
        if left > 0:
            self._expire_after(left, flight, deadline)
        else:
            deadline.reschedule(0)

    def stop(self, ruling: Ruling, error: Rejected) -> Stop:
        hint = f" {self.key_hint}" if ruling.is_about_the_key else ""
        return self.switch.stop(f"{self.name} {ruling.reason}{hint} {error}")

    def _pause_after(
        self, error: Rejected, flight: Flight, attempt: int, is_tentative: bool
    ) -> float:
        """Seconds for this request to wait before its next try. Raises if there should be none."""
        ruling = classify(error, self.health.has_answered, self.is_model)
        backoff = min(0.25 * 2 ** min(attempt, 5), 8) * random.uniform(0.75, 1.25)
        if ruling.action is Action.STOP:
            raise self.stop(ruling, error) from None
        if ruling.action is Action.FAIL_ROW:
            if self.is_model and self.switch.latches and not is_tentative:
                self.health.refused(error)
            raise error
        if ruling.action is Action.WAIT:
            self.limiter.refused(flight, error.retry_after or max(1, 2 * backoff))
            return 0.0
        if error.retry_after:
            self.limiter.pause(error.retry_after)
        return backoff

    def _tries_again(self, status: int, attempt: int) -> bool:
        """Whoever lowers `retries` wants to hear soon, and so is not made to sit out an outage."""
        health = self.health
        if attempt < self.retries:
            return status == 429 or health.is_worth_retrying
        is_there = health.has_answered or status != 0
        return (
            is_there and self.retries >= RETRIES and health.is_in_outage(self.limiter.window.size)
        )
