"""What the model calls of one command share: names, limiters, the budget and a stop."""

import asyncio
import copy
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from evalpipe.core.call import Usage
from evalpipe.core.errors import Stop, UsageError, closest, suggest
from evalpipe.core.loop import ENGINE
from evalpipe.core.secrets import scrub
from evalpipe.core.values import digest
from evalpipe.llm import catalog
from evalpipe.llm.channel import Channel
from evalpipe.llm.limiter import Limiter
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports import import_litellm

JUDGE = "judge"
"""The name under which the default judge is known."""


@dataclass
class Shared:
    """The part of a session that the runs of a sweep have in common."""

    limiters: dict[str, Limiter] = field(default_factory=dict)
    spent: float = 0.0
    paid_calls: int = 0
    open_calls: int = 0
    lock: ClassVar[threading.Lock] = threading.Lock()


@dataclass
class Session:
    """One run's models and limits. `share` is how many processes divide those limits."""

    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    retries: int = 6
    timeout: float | None = None
    max_cost: float | None = None
    share: int = 1
    is_run: bool = True
    shared: Shared = field(default_factory=Shared)
    stopped: str | None = None
    clients: dict[Any, Any] = field(default_factory=dict)

    def for_worker(self, share: int) -> "Session":
        """The same settings without the state, to send to another process."""
        return Session(self.models, self.retries, self.timeout, self.max_cost, share)

    def settings(self, name: str, options: Mapping[str, Any]) -> ModelSettings:
        """The settings of a key of `models` or of a litellm name, with `options` over them."""
        if name == JUDGE and name not in self.models:
            raise UsageError("needs a model. Set `judge`, or give it the param `model`.")
        known = self.models[name].model_dump() if name in self.models else {"name": name}
        params = known.get("params", {}) | options.get("params", {})
        return ModelSettings(**known | copy.deepcopy(dict(options)) | {"params": params})

    def check_model(self, settings: ModelSettings) -> None:
        """Raise for an unknown model or provider, a missing key or a missing price."""
        name, provider = settings.name, settings.provider
        if provider not in ("hosted_vllm", "ollama_chat") and provider not in _known_providers(
            name
        ):
            try:
                import_litellm().get_llm_provider(name, api_base=settings.api_base)
            except Exception:
                keys = [key for key in self.models if key != JUDGE]
                match = closest(provider or "", catalog.providers())
                hint = suggest(
                    name, [name.replace(provider, match, 1)] if match and provider else keys
                )
                raise UsageError(
                    f'uses "{name}", which is neither a key of `models` nor a litellm name such as '
                    f"openai/gpt-4o-mini.{hint}"
                ) from None
        settings.check(needs_price=self.max_cost is not None)

    def channel(
        self, name: str, endpoint: Any, limits: tuple[Any, Any, Any], key_hint: str
    ) -> Channel:
        """A channel whose limiter is the one that all users of `endpoint` share."""
        concurrency, rpm, tpm = (limit and limit / self.share for limit in limits)
        fresh = Limiter(concurrency and math.ceil(concurrency), rpm, tpm)
        limiter = self.shared.limiters.setdefault(digest([endpoint, limits]), fresh)
        return Channel(self, name, limiter, key_hint)

    def stop(self, reason: str) -> Stop:
        """Let no further call start, and give the exception to raise."""
        if not self.is_run:
            return Stop(scrub(reason))
        self.stopped = self.stopped or scrub(reason)
        for limiter in list(self.shared.limiters.values()):
            ENGINE.loop.call_soon_threadsafe(limiter.abandon, Stop(self.stopped))
        return Stop(self.stopped)

    def check(self) -> None:
        """Raise if calls have been stopped."""
        if self.stopped:
            raise Stop(self.stopped)

    def pay(self, cost: float | None, calls: int = 1) -> None:
        if cost is None and self.max_cost is not None:
            self.stop("a call had no price or no token count, so max_cost can't be kept")
        with self.shared.lock:
            self.shared.spent += cost or 0.0
            self.shared.paid_calls += calls

    def pay_for(self, model: str, read: int, wrote: int) -> Usage:
        """Count a call that the app made with its own client, priced by `models` or the list."""
        priced = (m for m in self.models.values() if m.price and model in m.name.split("/", 1))
        settings = next(priced, ModelSettings(name=model))
        usage = settings.usage({"prompt_tokens": read, "completion_tokens": wrote})
        self.pay(usage.cost)
        return usage

    def check_budget(self) -> None:
        """Stop if one more call of the usual cost would go over the budget."""
        spent, calls = self.shared.spent, self.shared.paid_calls
        if self.max_cost is not None and spent + spent / max(calls, 1) > self.max_cost * (1 + 1e-9):
            raise self.stop(
                f"the budget is reached: ${spent:.4g} spent, and max_cost is ${self.max_cost:g}"
            )

    async def afford(self) -> None:
        """Wait until the calls in flight, at the usual cost, leave room for one more."""
        shared = self.shared
        while self.max_cost is not None and shared.open_calls:
            usual = shared.spent / shared.paid_calls if shared.paid_calls else math.inf
            if self.stopped or shared.spent + usual * (shared.open_calls + 1) <= self.max_cost:
                return
            await asyncio.sleep(0.02)
        self.check_budget()


def _known_providers(name: str) -> frozenset[str]:
    common = frozenset({"openai", "anthropic"})  # spares reading the catalogue
    return common if name.partition("/")[0] in common else catalog.providers()


STANDALONE = Session(is_run=False)
"""Serves models that are called outside any run."""
