"""The switch that stops a run's requests."""

from collections.abc import Mapping

from evalpipe.core.errors import Stop
from evalpipe.core.loop import ENGINE
from evalpipe.core.secrets import scrub
from evalpipe.llm.limiter import Limiter


class StopSwitch:
    """A run's stop. Outside a run it does not latch, so one failure stops only its own request."""

    def __init__(self, limiters: Mapping[str, Limiter], latches: bool) -> None:
        self.limiters = limiters
        self.latches = latches
        self.reason: str | None = None

    def stop(self, reason: str) -> Stop:
        """Let no further request start, and give the exception to raise."""
        if not self.latches:
            return Stop(scrub(reason))
        self.reason = self.reason or scrub(reason)
        for limiter in list(self.limiters.values()):
            ENGINE.loop.call_soon_threadsafe(limiter.abandon, Stop(self.reason))
        return Stop(self.reason)

    def check(self) -> None:
        """Raise if requests have been stopped."""
        if self.reason:
            raise Stop(self.reason)
