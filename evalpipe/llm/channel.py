"""The one retry layer, for models and for http targets."""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from evalpipe.core.call import Call
from evalpipe.core.errors import RowError, Stop
from evalpipe.llm.limiter import Flight, Limiter
from evalpipe.llm.stopping import StopSwitch
from evalpipe.llm.transports import Rejected

T = TypeVar("T")

TIMEOUT = 300.0
_LONGEST_PAUSE = 600.0
_DEAD_AFTER = 16
_PASSING = (0, 200, 408, 409, 425, 429)
_NO_QUOTA = re.compile(
    # Gemini words its limits per minute as OpenAI words an empty account.
    r"insufficient_quota|Your credit balance is too low"
    r"|^(?!.*(RESOURCE_EXHAUSTED|retry in)).*exceeded your current quota",
    re.IGNORECASE | re.DOTALL,
)
_NO_KEY = re.compile(
    r"api_key client option|missing .*(api.key|credentials)|API key not valid", re.I
)


class Channel:
    """The way to one endpoint, with its limiter and retries. `key_hint` explains a refused key."""

    def __init__(
        self,
        name: str,
        limiter: Limiter,
        switch: StopSwitch,
        retries: int,
        timeout: float | None,
        key_hint: str,
    ) -> None:
        self.name = name
        self.limiter = limiter
        self.switch = switch
        self.retries = retries
        self.timeout = timeout or TIMEOUT
        self.key_hint = key_hint
        self.has_answered = False
        self._answered_at = 0.0
        self._lost_since_answer = 0
        self._last_loss = ""

    async def request(
        self,
        call: Call,
        send: Callable[[], Awaitable[T]],
        tokens: float = 0,
        may_retry: bool = True,
        has_own_clock: bool = False,
    ) -> T:
        """What `send` gives, tried again while its failure may pass. Needs a place in `limiter`.

        With `has_own_clock`, `send` raises TimeoutError by itself, and is never cut short.
        """
        if self._lost_since_answer >= _DEAD_AFTER and self.switch.latches:
            raise self.switch.stop(f"{self.name} keeps failing: {self._last_loss}")
        began = time.monotonic()
        timeouts = 0
        attempt = 0
        while True:
            self.switch.check()
            flight = await self.limiter.turn(tokens, is_retry=attempt > 0)
            try:
                reply = await self._attempt(call, flight, send, has_own_clock)
            except TimeoutError:
                timeouts += 1  # it may have been paid for, and may hang again: one more try only
                failure: RowError = RowError(f"timeout: no reply within {self.timeout:g} s")
                pause = 0.0
            except Rejected as error:
                failure, pause = error, self._pause_after(error, flight, attempt)
            else:
                self.limiter.answered(flight, call.stage)
                self.has_answered = True
                self._answered_at = time.monotonic()
                self._lost_since_answer = 0
                return reply
            if attempt >= self.retries or timeouts > 1 or not may_retry:
                self._lost_since_answer += self._answered_at < began
                self._last_loss = str(failure)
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
            return await (send() if has_own_clock else self._timed(flight, send))
        finally:
            call.count_requests(in_flight=-1)
            self.limiter.landed()

    async def _timed(self, flight: Flight, send: Callable[[], Awaitable[T]]) -> T:
        """One try. Its clock restarts while the server works through requests sent before it."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def expire() -> None:
            nonlocal timer
            left = self.limiter.last_progress(flight) + self.timeout - time.monotonic()
            if left > 0:
                timer = loop.call_later(left, expire)
            else:
                deadline.reschedule(0)

        timer = loop.call_later(self.timeout, expire)
        try:
            async with asyncio.timeout(None) as deadline:
                return await send()
        finally:
            timer.cancel()

    def _pause_after(self, error: Rejected, flight: Flight, attempt: int) -> float:
        """Seconds for this request to wait before its next try. Raises if there should be none."""
        if fatal := self._fatal(error):
            raise fatal from None
        if error.status not in _PASSING and error.status < 500:
            raise error
        backoff = min(0.25 * 2**attempt, 8) * random.uniform(0.75, 1.25)
        if error.status == 429:
            self.limiter.refused(flight, error.retry_after or max(1, 2 * backoff))
            return 0.0
        if error.retry_after:
            self.limiter.pause(error.retry_after)
        return backoff

    def _fatal(self, error: Rejected) -> Stop | None:
        text = str(error)
        if error.status == 402 or _NO_QUOTA.search(text):
            return self.switch.stop(f"{self.name} is out of quota. {self.key_hint} {text}")
        unproven = not self.has_answered and (error.status == 403 or _NO_KEY.search(text))
        if error.status == 401 or unproven:
            return self.switch.stop(f"{self.name} refused the key. {self.key_hint} {text}")
        if (error.retry_after or 0) > _LONGEST_PAUSE:
            return self.switch.stop(f"{self.name} asks to wait {error.retry_after:.0f} s. {text}")
        return None
