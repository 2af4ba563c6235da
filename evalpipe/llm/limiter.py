"""Decides when the next request to an endpoint may go."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from evalpipe.llm.allowances import allowances_in
from evalpipe.llm.window import START, Window

_FIRST_REPLY = 0.05
"""How long the very first request goes alone, so that a refused key costs one request."""
_SLOWEST_PACE = 0.2
"""Requests a second. However badly a round went, the next goes no slower."""


class Bucket:
    """A rate, with room for a burst. Taking more than there is runs into debt."""

    def __init__(self, rate: float, burst: float, level: float | None = None) -> None:
        self.rate = rate
        self.burst = burst
        self.level = burst if level is None else level
        self.at = time.monotonic()

    def wait(self, now: float) -> float:
        """Seconds until one more can be taken."""
        self.level = min(self.burst, self.level + (now - self.at) * self.rate)
        self.at = now
        return max(0.0, (min(1, self.burst) - self.level) / self.rate)


@dataclass(slots=True)
class Flight:
    """One request on its way."""

    number: int
    load: int
    sent: float
    timer: asyncio.TimerHandle | None = None
    """That of its timeout."""


class Limiter:
    """One endpoint's limits: those that the user set, and those that its replies reveal.

    A 429 pauses every request for its Retry-After. What comes next depends on the requests that
    were sent right behind it. If they were refused too, there is a real limit, and requests are
    paced at the rate that got through. If not, it was chance, and nothing slows down.
    """

    def __init__(self, concurrency: int | None, rpm: float | None, tpm: float | None) -> None:
        self.window = Window(concurrency)
        self.requests = Bucket(rpm / 60, 1) if rpm else None
        self.tokens = Bucket(tpm / 60, tpm / 60) if tpm else None
        self.was_throttled = False
        self._reported: dict[str, Bucket] = {}
        self._latest_tokens = 0.0
        self._pace: Bucket | None = None
        self._waves: Bucket | None = None
        self._wave = float(START)
        self._holders = 0
        self._flying = 0
        self._sent = 0
        self._round_first = 0
        self._round_start = 0.0
        self._paused_until = 0.0
        self._alone_until = 0.0
        self._refusals: list[tuple[Flight, float]] = []
        self._replies: deque[tuple[float, float]] = deque(maxlen=256)
        self._entering: deque[asyncio.Future[None]] = deque()
        self._waiting: deque[tuple[asyncio.Future[Flight], float]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> None:
        """Take a place in the window. It is held through retries, so failures spread no wider."""
        if not self._entering and self._holders < int(self.window.size):
            self._holders += 1
            return
        self._entering.append(place := asyncio.get_running_loop().create_future())
        try:
            await place
        except asyncio.CancelledError:
            if not place.cancelled():
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._holders -= 1
        while self._entering and self._holders < int(self.window.size):
            if not (place := self._entering.popleft()).done():
                self._holders += 1
                place.set_result(None)

    async def turn(self, tokens: float, is_retry: bool) -> Flight:
        """Wait until a request of about this many tokens may be sent."""
        if not self._waiting and not self._wait(now := time.monotonic()):
            return self._launch(now, tokens)
        waiter: asyncio.Future[Flight] = asyncio.get_running_loop().create_future()
        if is_retry:
            self._waiting.appendleft((waiter, tokens))
        else:
            self._waiting.append((waiter, tokens))
        if not self._timer:
            self._release()
        return await waiter

    def answered(self, flight: Flight, stage: str) -> None:
        now = time.monotonic()
        self._replies.append((flight.sent, now))
        self.window.answered(stage, flight.load, now - flight.sent, self._holders)
        if self._pace:  # a tenth faster each second, to find a limit that has risen
            self._pace.rate += 0.1 + 0.5 / max(self._pace.rate, 1)

    def reported(self, headers: Mapping[str, str]) -> None:
        """Keep to what a reply says is left, less what the other requests in flight will take."""
        for kind, (limit, remaining, reset) in allowances_in(headers).items():
            if reset > 0 and limit > remaining:
                taken = max(self._flying - 1, 0) * (self._latest_tokens if kind == "tokens" else 1)
                rate = (limit - remaining) / reset
                self._reported[kind] = Bucket(rate, limit, max(remaining - taken, 0))
        if self._reported and self._waiting:
            self._release()

    def refused(self, flight: Flight, pause: float) -> None:
        now = time.monotonic()
        self.was_throttled = True
        self._refusals.append((flight, now - flight.sent))
        self.pause(pause)

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def landed(self) -> None:
        """A request ended, in whatever way."""
        self._flying -= 1
        if self._alone_until:
            self._alone_until = 0.0
            asyncio.get_running_loop().call_soon(self._release)

    def abandon(self, error: Exception) -> None:
        """Fail the requests that wait their turn."""
        while self._waiting:
            if not (waiter := self._waiting.popleft()[0]).done():
                waiter.set_exception(error)

    def last_progress(self, flight: Flight) -> float:
        """When a request that could have been ahead of this one in a queue was last answered."""
        ahead = (at for sent, at in self._replies if sent <= flight.sent + 0.25)
        return max(flight.sent, max(ahead, default=0.0))

    def _wait(self, now: float) -> float:
        if (wait := max(self._paused_until, self._alone_until) - now) > 0:
            return wait
        if self._refusals:
            self._start_round(now)
        if self._waves and now > self._round_start + 1:
            self._waves = None
        buckets = self._buckets()
        return max(bucket.wait(now) for bucket in buckets) if buckets else 0.0

    def _buckets(self) -> list[Bucket]:
        own = (self.requests, self.tokens, self._pace, self._waves)
        return [*filter(None, own), *self._reported.values()]

    def _launch(self, now: float, tokens: float) -> Flight:
        if not self._sent:
            self._round_start = now
            self._alone_until = now + _FIRST_REPLY
        for bucket in self._buckets():
            is_of_tokens = bucket in (self.tokens, self._reported.get("tokens"))
            bucket.level -= tokens if is_of_tokens else 1
        self._latest_tokens = tokens
        self._sent += 1
        self._flying += 1
        return Flight(self._sent, self._flying, now)

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._waiting:
            if wait := self._wait(now := time.monotonic()):
                self._timer = asyncio.get_running_loop().call_later(wait, self._release)
                return
            waiter, tokens = self._waiting.popleft()
            if not waiter.done():
                waiter.set_result(self._launch(now, tokens))

    def _start_round(self, now: float) -> None:
        """A pause is over, and every refusal of the round before it is in."""
        first = min((flight for flight, _ in self._refusals), key=lambda flight: flight.number)
        refused = len(self._refusals)
        behind = self._sent - first.number + 1
        sent = self._sent - self._round_first
        accepted_rate = max(sent - refused, 0.2) / (now - self._round_start)
        if refused >= 3 and refused >= 0.6 * behind:
            self._set_pace(accepted_rate, now)
            self._wave = START / 2
            self.window.slow_down()
            if refused > sent / 2:
                self.window.limit(max(first.load, sent - refused))
        elif refused < behind / 2:
            self._wave = min(self._wave * 2, self.window.size)
        elif self._pace:
            self._set_pace(max(accepted_rate, self._pace.rate * 0.9), now)
        # Requests go in waves, a refusal's round trip apart, so that a new 429 stops the rest.
        gap = max(0.02, 2 * max(seconds for _, seconds in self._refusals))
        self._waves = Bucket(self._wave / min(gap, 0.25), self._wave)
        self._refusals = []
        self._round_first = self._sent
        self._round_start = now

    def _set_pace(self, rate: float, now: float) -> None:
        rate = max(rate, _SLOWEST_PACE)
        self._pace = Bucket(rate, max(1, rate), math.ceil(rate * 0.8))
        self._pace.at = now
