"""What the model requests of one run share: names, limiters, replies, the budget and a stop."""

import asyncio
import copy
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalpipe.cache.replies import Replies
from evalpipe.core.call import Call, Usage
from evalpipe.core.errors import Stop, UsageError, closest, suggest
from evalpipe.core.values import digest
from evalpipe.llm import catalog
from evalpipe.llm.batch.queue import BatchQueue
from evalpipe.llm.channel import RETRIES, Channel
from evalpipe.llm.ledger import Budget, Ledger, Room, Status
from evalpipe.llm.limiter import Limiter
from evalpipe.llm.params import check_retirement, check_spelling, check_with_litellm
from evalpipe.llm.prices import Pricing
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.stopping import StopSwitch

JUDGE = "judge"
"""The name under which the default judge is known."""


@dataclass(eq=False)
class Shared:
    """The part of a session that the runs of a sweep have in common."""

    limiters: dict[str, Limiter] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    has_ended: bool = False


@dataclass
class Session:
    """One run's models and limits. `share` is how many processes divide those limits."""

    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    retries: int = RETRIES
    timeout: float | None = None
    max_cost: float | None = None
    share: int = 1
    is_run: bool = True
    sends: bool = True
    """False under `plan`."""
    shared: Shared = field(default_factory=Shared)
    replies: Replies | None = None
    cache_folder: Path | None = None
    batched_stages: set[str] = field(default_factory=set)
    batch_queues: dict[str, BatchQueue] = field(default_factory=dict)
    clients: dict[Any, Any] = field(default_factory=dict)
    failures_outside_rows: list[Status] = field(default_factory=list)
    """How each failed request ended whose row is not known. Any open call may have made it."""

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.shared.budget)
        self.switch = StopSwitch(self.shared.limiters, latches=self.is_run)
        self.process = os.getpid()

    def settings(self, name: str, options: Mapping[str, Any]) -> ModelSettings:
        """The settings of a key of `models` or of a litellm name, with `options` over them."""
        if name == JUDGE and name not in self.models:
            raise UsageError("needs a model. Set `judge`, or give it the param `model`.")
        known = self.models[name].model_dump() if name in self.models else {"name": name}
        params = known.get("params", {}) | options.get("params", {})
        return ModelSettings(**known | copy.deepcopy(dict(options)) | {"params": params})

    def check_model(self, settings: ModelSettings) -> None:
        """Raise for an unknown model or provider, a missing key or a missing price."""
        name = settings.name
        provider = settings.provider
        if provider not in ("hosted_vllm", "ollama_chat") and provider not in _known_providers(
            name
        ):
            try:
                catalog.import_litellm().get_llm_provider(name, api_base=settings.api_base)
            except Exception:
                keys = [key for key in self.models if key != JUDGE]
                match = closest(provider or "", catalog.providers())
                hint = suggest(
                    name, [name.replace(provider, match, 1)] if match and provider else keys
                )
                raise UsageError(
                    f'uses "{name}", which is neither a key of `models` nor a litellm name such as '
                    f"openai/gpt-6-luna.{hint}"
                ) from None
        settings.check(self.max_cost)
        check_spelling(settings)

    def check_with_provider(self, settings: ModelSettings) -> None:
        """Raise for a model that is retired or refuses its params, unless nothing will be sent."""
        if self.max_cost == 0:
            return
        if note := check_retirement(settings):
            self.ledger.note(note)
        check_with_litellm(settings, self.cache_folder and self.cache_folder / "checked")

    def channel(
        self,
        name: str,
        endpoint: Any,
        limits: tuple[Any, Any, Any],
        key_hint: str,
        has_stored_replies: Callable[[], bool] | None = None,
    ) -> Channel:
        """A channel whose limiter is the one that all users of `endpoint` share."""
        concurrency, rpm, tpm = (limit and limit / self.share for limit in limits)
        fresh = Limiter(concurrency and math.ceil(concurrency), rpm, tpm)
        limiter = self.shared.limiters.setdefault(digest([endpoint, limits]), fresh)
        return Channel(
            name, limiter, self.switch, self.retries, self.timeout, key_hint, has_stored_replies
        )

    def batch_status(self) -> list[str]:
        """A line for each batch that the run is waiting for."""
        queues = list(self.batch_queues.values())
        return [line for queue in queues for line in list(queue.status.values())]

    @property
    def stopped(self) -> str | None:
        """Why no further request may start, if none may."""
        return self.switch.reason

    def stop(self, reason: str) -> Stop:
        return self.switch.stop(reason)

    @property
    def only_replays(self) -> bool:
        """Whether it sends nothing. Rows then go on after a stop, to replay what they can."""
        return self.max_cost == 0 or not self.sends

    def check_sending(self) -> None:
        """Raise if no request may be sent."""
        if self.only_replays:
            raise self.stop("a request has no stored reply, and max_cost is $0")
        self.switch.check()

    async def reserve(self, estimate: float, may_wait: bool) -> None:
        """Wait until the requests in flight leave room for one more, of about this cost."""
        assert self.max_cost is not None
        while (room := self.ledger.reserve(self.max_cost, estimate, may_wait)) is Room.WAIT:
            self.switch.check()
            await asyncio.sleep(0.02)
        if room is Room.NO:
            raise self._over_budget()

    def pay_for_unseen(self, call: Call, usage: Usage, why_unknown: str) -> None:
        """Count what the app used through a client whose requests evalpipe does not handle."""
        call.add_usage(usage)
        self.ledger.pay(call.stage, usage, call.row is not None)
        if usage.cost is None:
            self.cannot_measure(why_unknown)
        elif self.max_cost is not None and self.ledger.is_spent(self.max_cost):
            self._over_budget()

    def reported_usage(self, model: str | None, read: int, wrote: int) -> Usage:
        """What tokens that a span reports cost, by `models` or by the list price."""
        if model is None:
            return Usage(read, wrote, None)
        key = ("pricing", model)
        if key not in self.clients:
            priced = (m for m in self.models.values() if m.price and model in m.name.split("/", 1))
            self.clients[key] = next(priced, ModelSettings(name=model)).pricing()
        pricing: Pricing = self.clients[key]
        return pricing.usage({"prompt_tokens": read, "completion_tokens": wrote})

    def cannot_measure(self, why: str) -> None:
        """Something was spent, and its cost is unknown."""
        if self.max_cost is not None:
            self.stop(f"max_cost can't be kept, because {why}")
        else:
            self.ledger.note(f"the cost is unknown, because {why}")

    def _over_budget(self) -> Stop:
        spent = self.ledger.total_spent()
        return self.stop(
            f"the budget is reached: ${spent:.4g} spent, and max_cost is ${self.max_cost:g}, "
            "which leaves too little for the requests that are due"
        )


def _known_providers(name: str) -> frozenset[str]:
    common = frozenset({"openai", "anthropic"})  # spares reading the catalogue
    return common if name.partition("/")[0] in common else catalog.providers()
