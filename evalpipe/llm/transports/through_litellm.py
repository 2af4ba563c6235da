"""The transport for any provider: litellm translates the request and sends it."""

import asyncio
from typing import Any

from evalpipe.core.values import dumps
from evalpipe.llm.catalog import import_litellm
from evalpipe.llm.failures import Rejected
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports.http import Json, OnHeaders, Route


class LiteLLM:
    """A transport that lets litellm translate the request for any provider."""

    def __init__(self, settings: ModelSettings) -> None:
        self.loading: asyncio.Future[Any] | None = None
        # The client's own clock and retries are the only ones.
        self.options: Json = {"model": settings.name, "max_retries": 0, "timeout": 86400}
        if settings.api_base:
            self.options["api_base"] = settings.api_base
        if "/" not in settings.name and settings.provider == "openai":
            self.options["custom_llm_provider"] = "openai"
        if settings.api_key_env:
            self.options["api_key"] = settings.key
        elif not settings.key and settings.is_own and settings.provider in ("openai", "anthropic"):
            self.options["api_key"] = "none"  # their clients insist on one

    async def ready(self) -> None:
        loop = asyncio.get_running_loop()
        self.loading = self.loading or loop.run_in_executor(None, import_litellm)
        await asyncio.shield(self.loading)

    async def send(self, route: Route, request: Json, params: Json, on_headers: OnHeaders) -> bytes:
        litellm = import_litellm()
        call = litellm.aembedding if route == "embeddings" else litellm.acompletion
        try:
            reply = await call(**self.options | request | params)
        except Exception as error:
            headers = getattr(error, "litellm_response_headers", None)
            detail = str(error).partition("\nTraceback")[0].removeprefix("litellm.")
            said = f"{detail} {getattr(error, 'body', None) or ''}"
            raise Rejected(getattr(error, "status_code", 500), detail, headers, said) from None
        kept = {"choices", "data", "usage", "service_tier"}
        return dumps(reply.model_dump(include=kept, warnings=False))
