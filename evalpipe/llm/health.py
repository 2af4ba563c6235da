"""Tells an outage from some bad rows, and both from an endpoint that will never answer."""

import time
from collections import Counter
from collections.abc import Callable

from evalpipe.llm.failures import Rejected

OUTAGE_SECONDS = 90.0
_FEW = 3
_ONE_TRY_AFTER = 16
_DEAD_AFTER = 256
_SLOW_LOSS = 16
"""What a timeout or a 429 counts for, since one more of those is slow to find out."""
_SAME_REFUSALS = 16


class Health:
    """What has gone wrong at one endpoint since it last answered.

    When everything fails, requests outlast `retries` until the outage is too long. After that each
    row gets one try, which costs nothing and gets past a stretch of bad rows. Then the run stops.
    `has_stored_replies` says whether the endpoint has answered in an earlier run.
    """

    def __init__(self, has_stored_replies: Callable[[], bool]) -> None:
        self.has_answered = False
        self._has_stored_replies = has_stored_replies
        self._failing: set[object] = set()
        self._failing_since = 0.0
        self._lost = 0
        self._last_loss = ""
        self._refusals: Counter[str] = Counter()

    def answered(self) -> None:
        self.has_answered = True
        self._failing.clear()
        self._lost = 0

    def failed(self, request: object) -> None:
        """One try of a request has failed with a temporary error."""
        if not self._failing:
            self._failing_since = time.monotonic()
        self._failing.add(request)

    def lost(self, error: Exception, is_slow: bool = False) -> None:
        """A request has been given up."""
        self._lost += _SLOW_LOSS if is_slow else 1
        self._last_loss = str(error)

    def refused(self, error: Rejected) -> None:
        """A request was refused for good. If all are, in the same words, no row is at fault."""
        if error.is_about_its_content:
            return
        self.lost(error)
        if not self.has_answered:
            self._refusals[str(error)] += 1
            if self._refusals[str(error)] == _SAME_REFUSALS and not self._has_stored_replies():
                self._lost = _DEAD_AFTER

    def is_in_outage(self, concurrency: float) -> bool:
        is_everything = len(self._failing) >= min(_FEW, concurrency)
        return is_everything and time.monotonic() - self._failing_since < OUTAGE_SECONDS

    @property
    def is_worth_retrying(self) -> bool:
        is_long = len(self._failing) > 1 and time.monotonic() - self._failing_since > OUTAGE_SECONDS
        return self._lost < _ONE_TRY_AFTER and not (self._lost and is_long)

    @property
    def cause_of_death(self) -> str | None:
        """The latest failure, if there have been too many to go on."""
        return self._last_loss if self._lost >= _DEAD_AFTER else None
