"""An endpoint: one model at one address, with its limits, its price and its stored replies."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any
from urllib.parse import urlsplit

from evalpipe.cache.replies import ReplyGroup
from evalpipe.core.secrets import scrub
from evalpipe.core.values import digest
from evalpipe.llm import catalog, prices
from evalpipe.llm.protocols import Recognised
from evalpipe.llm.session import JUDGE, Session
from evalpipe.llm.settings import LOOPBACK, ModelSettings, provider_at

_DEFAULT_PORTS = {"http": 80, "https": 443}
_OLLAMA = "http://localhost:11434"


class Endpoint:
    """What every request to a model goes through, whether it is evalpipe's own or the app's."""

    def __init__(self, session: Session, settings: ModelSettings, key_hint: str) -> None:
        self.session = session
        self.settings = settings
        self.live = settings.live
        self.is_ollama = settings.is_ollama
        self.group = reply_group(settings)
        self.channel = session.channel(
            settings.name,
            (_address(settings), settings.key, settings.bare_name),
            (settings.concurrency, settings.rpm, settings.tpm),
            key_hint,
            lambda: bool(session.replies and session.replies.has_any(self.group)),
        )
        self.pricing = settings.pricing()
        self.output_tokens = 0
        """Those of the latest reply, as an estimate of the next one's."""
        self.is_undeclared = False
        """Whether only the app knows of it, and the spec has no entry."""
        self._is_noted = False

    def note_live(self) -> None:
        if not self._is_noted:
            self._is_noted = True
            self.session.ledger.note(live_note(self.settings))

    def lacks_price(self) -> str:
        entry = _entry(self.settings, price="{input: DOLLARS, output: DOLLARS}")
        return f"{self.settings.name} has no known price. Give it one per million tokens: {entry}"

    def place(
        self, input_tokens: Callable[[], int], blocks_loop: bool, is_batched: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """A place in the limiter's window, and in the budget.

        A request that blocks an event loop waits for neither, since those who hold the places may
        need that loop in order to finish. Nor does one that is part of a batch.
        """
        may_wait = not (blocks_loop or is_batched)
        window = self.channel.limiter if may_wait else nullcontext()
        if self.session.max_cost is None:
            return window
        return self._budgeted(window, self._estimate(input_tokens(), is_batched), may_wait)

    def _estimate(self, input_tokens: int, is_batched: bool) -> float:
        """A request's cost. A batch goes before any reply is seen, so each counts in full."""
        usage: dict[str, Any] = {"prompt_tokens": input_tokens}
        usage["completion_tokens"] = self.output_tokens
        if is_batched:
            usage |= {"completion_tokens": self.settings.max_tokens, "service_tier": prices.BATCH}
        return self.pricing.usage(usage).cost or 0.0

    @asynccontextmanager
    async def _budgeted(
        self, window: AbstractAsyncContextManager[None], estimate: float, may_wait: bool
    ) -> AsyncIterator[None]:
        async with window:
            await self.session.reserve(estimate, may_wait)
            try:
                yield
            finally:
                self.session.ledger.release(estimate)


def reply_group(settings: ModelSettings) -> ReplyGroup:
    name = digest([_address(settings), settings.bare_name, settings.version])
    return ReplyGroup(name, scrub(settings.name), is_live=settings.live is not None)


def _address(settings: ModelSettings) -> str:
    """Where a model is served, the same however that is spelt."""
    url = settings.endpoint or (_OLLAMA if settings.is_ollama else None)
    return _normal(url) if url else settings.provider or ""


def _normal(url: str) -> str:
    if provider := provider_at(url):
        return provider
    parts = urlsplit(url)
    host = "localhost" if parts.hostname in LOOPBACK else parts.hostname
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    path = re.sub(r"/(v1|v1beta|v1alpha)$", "", path)
    return f"{host}:{parts.port or _DEFAULT_PORTS.get(parts.scheme)}{path}"


def endpoint_of(session: Session, base: str, request: Recognised) -> Endpoint:
    """The endpoint of a request that the app makes to the base URL `base`."""
    key = ("app", base, request.model)
    if key not in session.clients:
        entry = _entry_of(session, base, request)
        made = Endpoint(session, entry or _inferred(base, request), "Check your app's key.")
        made.is_undeclared = entry is None
        session.clients.setdefault(key, made)
    endpoint: Endpoint = session.clients[key]
    return endpoint


def _entry_of(session: Session, base: str, request: Recognised) -> ModelSettings | None:
    """The `models` entry with the same endpoint and model name."""
    address = f"{_normal(base)}/"
    entries = sorted(session.models.items(), key=lambda entry: entry[0] == JUDGE)
    matching = [
        settings
        for _, settings in entries
        if request.model in (settings.bare_name, settings.name)
        and address.startswith(f"{_address(settings)}/")
    ]
    if not matching:
        return None
    settings = max(matching, key=lambda each: each.version is not None)
    return settings.model_copy(update={"api_base": settings.api_base or base})


def _inferred(base: str, request: Recognised) -> ModelSettings:
    """The settings that a request shows, under the name that its list price is found by."""
    provider = provider_at(base) or request.protocol.provider
    name = f"{provider}/{request.model}"
    is_listed_alone = not prices.listing(provider, request.model) and catalog.provider_of(
        request.model
    )
    if is_listed_alone and "/" not in request.model and not provider.startswith("ollama"):
        name = f"{catalog.provider_of(request.model)}/{request.model}"
    return ModelSettings(name=name, api_base=base)


def live_note(settings: ModelSettings) -> str:
    return (
        f"replies are not reused, because {settings.live} and its weights could change. "
        f"To reuse them, give the model a `version`: {_entry(settings, version=1)}"
    )


def _entry(settings: ModelSettings, **more: object) -> str:
    """A `models` entry in one line of YAML. Its key is the name, so `model` and `judge` find it."""
    fields: dict[str, object] = {"name": f'"{settings.name}"'}
    usual = ModelSettings(name=settings.name).endpoint or ""
    address = (settings.api_base or "").rstrip("/")
    if address and address != usual.rstrip("/") and not provider_at(address):
        fields["api_base"] = f'"{settings.api_base}"'
    listed = ", ".join(f"{name}: {value}" for name, value in (fields | more).items())
    return f'models: {{"{settings.name}": {{{listed}}}}}'
