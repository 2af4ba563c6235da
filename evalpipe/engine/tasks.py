"""A task, which is one call to make, and the outcome that comes of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from evalpipe.core.call import Usage
from evalpipe.core.secrets import holds_secret, scrub_json
from evalpipe.core.values import dumps
from evalpipe.engine.chunk import Slot


class Outcome(msgspec.Struct, omit_defaults=True, gc=False):
    """One result as it is cached: a target's output, or an evaluator's raw scores."""

    value: Any = None
    seconds: float | None = None
    usage: Usage | None = None
    error: str | None = None
    traceback: str | None = None
    misfit: bool = False
    reasoning: str | None = None
    finish_reason: str | None = None
    started: float | None = None
    trace_id: str | None = None
    trace: Any = None
    requests: int = 0
    """The model requests that it took."""
    all_replayed: bool = False
    any_replayed: bool = False
    had_failed_request: bool = False
    fallback: str | None = None
    """The failure of a request that the function caught, if it returned all the same."""
    provider_seconds: float = 0.0
    """How long the call waited for requests that were sent."""
    was_stopped: bool = False
    first_token: float | None = None
    messages: Any = None
    """The transcript of a conversation that failed, as far as it got."""
    user: "Outcome | None" = None
    """What a conversation's simulated user took."""

    @property
    def tokens(self) -> int | None:
        return self.usage.tokens if self.usage and self.usage.has_all_tokens else None

    @property
    def cost(self) -> float | None:
        return self.usage.cost if self.usage else None


decode_outcome = msgspec.json.Decoder(Outcome).decode


def storable(data: bytes) -> bytes | None:
    """An Outcome's JSON for the cache, with its trace masked. None if its value holds a secret."""
    if not holds_secret(data):
        return data
    return None if holds_secret(dumps(decode_outcome(data).value)) else scrub_json(data)


class Task(NamedTuple):
    """One call to make. It serves `samples` samples, which is several for a columnar function."""

    arguments: dict[str, Any]
    trial: int
    samples: int
    row: bytes
    """The key of its sample, or of the first of them."""
    slots: Sequence[Slot] = ()
    """Where the results go. This stays in the main process."""
    is_spot_check: bool = False

    @classmethod
    def of(cls, arguments: dict[str, Any], slots: Sequence[Slot]) -> "Task":
        chunk, place, key = slots[0]
        return cls(arguments, chunk.batch["trial"][place], len(slots), key, slots)


class Result(NamedTuple):
    """One sample's Outcome as JSON, which is the same whether it was just made or cached."""

    data: bytes
    is_cacheable: bool


Results = list[Result]
