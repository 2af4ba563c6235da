"""Times as people and tracing systems write them."""

import re
import time
from datetime import UTC, datetime, timedelta
from typing import Any

from evalpipe.core.errors import UsageError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_AGO = {"m": 60, "h": 3600, "d": 86400, "w": 604800}


def nanoseconds(when: Any) -> int:
    """Since 1970, from a datetime, its ISO text (in UTC if it names no zone), or a number."""
    if isinstance(when, str):
        when = float(when) if re.fullmatch(r"[\d.]{9,}", when) else datetime.fromisoformat(when)
    if isinstance(when, int | float):  # seconds to nanoseconds, told apart by size
        return int(when * next((1000**n for n in (3, 2, 1) if when * 1000**n < 1e19), 1))
    if not isinstance(when, datetime):
        when = datetime.fromisoformat(when.isoformat())
    since = when.replace(tzinfo=when.tzinfo or UTC) - _EPOCH
    return int(since // timedelta(microseconds=1)) * 1000


def moment(value: Any, default: int) -> int:
    """`nanoseconds` of what a user typed, which may also be an age such as 7d."""
    if value is None:
        return default
    if isinstance(value, str) and (ago := re.fullmatch(r"(\d+)([mhdw])", value)):
        return time.time_ns() - int(ago[1]) * _AGO[ago[2]] * 10**9
    try:
        return nanoseconds(value)
    except (ValueError, AttributeError):
        raise UsageError(
            f'"{value}" is no time. Write 2025-06-30, 2025-06-30T12:00 or 7d.'
        ) from None
