"""Two ways to send the same OpenAI-format request: litellm, and a plain POST."""

import asyncio
import atexit
import codecs
import email.utils
import json
import os
import time
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

from evalpipe.core.errors import RowError
from evalpipe.core.loop import ENGINE
from evalpipe.core.values import dumps, loads, preview
from evalpipe.llm.settings import ModelSettings

Route = Literal["chat/completions", "embeddings"]


class Rejected(RowError):
    """A request got no usable reply. Status 0 means that it got none at all."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(f"HTTP {status}: {detail}" if status else detail)
        self.status = status
        self.retry_after = _retry_after(headers or {})


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def _connections() -> Any:
    return _connections_of(os.getpid())  # a forked child must not use its parent's


@cache
def _connections_of(process: int) -> Any:
    import aiohttp

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )

    @atexit.register
    def close() -> None:
        if os.getpid() == process:
            ENGINE.submit(session.close()).exception(timeout=2)

    return session


@cache
def _proxy(scheme: str, host: str) -> str | None:
    local = host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(host)
    return None if local else urllib.request.getproxies().get(scheme)


async def fetch(method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> bytes:
    """The body of a 2xx reply, in UTF-8. Redirects are not followed: headers may hold secrets."""
    import aiohttp

    parts = urlsplit(url)
    proxy = _proxy(parts.scheme, parts.hostname or "")
    try:
        async with _connections().request(
            method, url, headers=headers, data=body, proxy=proxy, allow_redirects=False
        ) as reply:
            data: bytes = await reply.read()
    except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
        raise Rejected(0, f"no reply from {parts.hostname}: {error}") from None
    if reply.status >= 300:
        moved = reply.headers.get("location")
        detail = f"redirected to {moved}" if moved else error_detail(data)
        raise Rejected(reply.status, detail, reply.headers)
    return _as_utf8(data, reply.charset)


def _as_utf8(data: bytes, charset: str | None) -> bytes:
    charset = charset or json.detect_encoding(data)
    if charset.lower() != "utf-8":
        try:
            data = data.decode(charset).encode()
        except (LookupError, UnicodeError) as error:
            raise RowError(f"the reply can't be read as {charset}: {error}") from None
    return data.removeprefix(codecs.BOM_UTF8)


def error_detail(body: bytes) -> str:
    """What an error's body says."""
    with suppress(ValueError, KeyError, TypeError):
        error = loads(body)["error"]
        message, code = error["message"], error.get("code")
        return f"{message} ({code})" if code else str(message)
    return preview(body.decode(errors="replace"), 2000)


class Direct:
    """A transport that posts to an endpoint that speaks the OpenAI format."""

    def __init__(self, settings: ModelSettings) -> None:
        self.base = (settings.endpoint or "").rstrip("/").removesuffix("/chat/completions")
        self.model = settings.bare_name
        self.headers = {"Content-Type": "application/json"}
        if key := settings.key:
            self.headers["Authorization"] = f"Bearer {key}"

    async def ready(self) -> None:
        _connections()

    async def send(self, route: Route, request: dict[str, Any]) -> bytes:
        body = {"model": self.model, **request, **request.get("extra_body", {})}
        headers = self.headers | body.pop("extra_headers", {})
        body.pop("extra_body", None)
        return await fetch("POST", f"{self.base}/{route}", headers, dumps(body))


@cache
def import_litellm() -> Any:
    """litellm, set to fetch nothing, load no .env of its own and print no banner."""
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    return litellm


class LiteLLM:
    """A transport that lets litellm translate the request for any provider."""

    def __init__(self, settings: ModelSettings) -> None:
        self.loading: asyncio.Future[Any] | None = None
        # The client's own clock and retries are the only ones.
        self.options: dict[str, Any] = {"model": settings.name, "max_retries": 0, "timeout": 86400}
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

    async def send(self, route: Route, request: dict[str, Any]) -> bytes:
        litellm = import_litellm()
        call = litellm.aembedding if route == "embeddings" else litellm.acompletion
        try:
            reply = await call(**self.options | request)
        except Exception as error:
            headers = getattr(error, "litellm_response_headers", None)
            detail = str(error).partition("\nTraceback")[0].removeprefix("litellm.")
            raise Rejected(getattr(error, "status_code", 500), detail, headers) from None
        return dumps(reply.model_dump(include={"choices", "data", "usage"}, warnings=False))
