"""What a provider's `x-ratelimit-*` headers say is left of its limits."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
_PART = re.compile(r"([\d.]+)(ms|s|m|h|)")


class Allowance(NamedTuple):
    """A limit on requests or tokens, what is left, and the seconds until it is whole again."""

    limit: float
    remaining: float
    reset: float


def allowances_in(headers: Mapping[str, str]) -> dict[str, Allowance]:
    """Those that the headers give in full, under `requests` and `tokens`."""
    found = {}
    for kind in ("requests", "tokens"):
        if reset := headers.get(f"x-ratelimit-reset-{kind}"):
            with suppress(KeyError, ValueError):
                found[kind] = Allowance(
                    float(headers[f"x-ratelimit-limit-{kind}"]),
                    float(headers[f"x-ratelimit-remaining-{kind}"]),
                    sum(float(count) * _SECONDS[unit] for count, unit in _PART.findall(reset)),
                )
    return found
