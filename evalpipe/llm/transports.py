"""The ways to send an OpenAI-format request: a plain POST where that will do, or litellm."""

import asyncio
import atexit
import codecs
import json
import os
import urllib.request
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

from evalpipe.core.errors import RowError
from evalpipe.core.loop import ENGINE
from evalpipe.core.values import dumps
from evalpipe.llm import anthropic_format, gemini_format
from evalpipe.llm.catalog import import_litellm
from evalpipe.llm.failures import Rejected
from evalpipe.llm.params import is_for_litellm, to_translate, translated
from evalpipe.llm.settings import ModelSettings

Route = Literal["chat/completions", "embeddings"]
Json = dict[str, Any]
OnHeaders = Callable[[Mapping[str, str]], None]

BASES = {
    "openai": "https://api.openai.com/v1",
    "cerebras": "https://api.cerebras.ai/v1",
    "deepinfra": "https://api.deepinfra.com/v1/openai",
    "deepseek": "https://api.deepseek.com/beta",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "together_ai": "https://api.together.ai/v1",
    "xai": "https://api.x.ai/v1",
}
"""The hosted providers that speak OpenAI's protocol, at the addresses that litellm uses."""

_GEMINI = "https://generativelanguage.googleapis.com/v1beta"
_ANTHROPIC = "https://api.anthropic.com"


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


async def fetch(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: Any,
    on_headers: OnHeaders | None = None,
) -> bytes:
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
    if reply.status >= 300 and (moved := reply.headers.get("location")):
        raise Rejected(reply.status, f"redirected to {moved}", reply.headers)
    if reply.status >= 300:
        raise Rejected.of(reply.status, data, reply.headers)
    if on_headers:
        on_headers(reply.headers)
    return _as_utf8(data, reply.charset)


def _as_utf8(data: bytes, charset: str | None) -> bytes:
    charset = charset or json.detect_encoding(data)
    if charset.lower() != "utf-8":
        try:
            data = data.decode(charset).encode()
        except (LookupError, UnicodeError) as error:
            raise RowError(f"the reply can't be read as {charset}: {error}") from None
    return data.removeprefix(codecs.BOM_UTF8)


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


class Direct:
    """A transport that posts to an endpoint that speaks OpenAI's protocol.

    litellm translates the params once, and sends any request that needs more than that.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.model = settings.bare_name
        self.base = self._base()
        self.headers = {"Content-Type": "application/json"} | self._own_headers(settings.key)
        self.litellm = LiteLLM(settings)
        self._translates = settings.is_translated and bool(to_translate(settings.params))
        self._translations: dict[bytes, Json] = {}

    async def ready(self) -> None:
        _connections()
        if self._translates:
            await self.litellm.ready()

    def body(self, request: Json, params: Json) -> Json | None:
        """What to post for a chat request, or None if it is one for litellm."""
        own = self._translated(params)
        if "json_mode" in own:  # a tool stands in for the user's response_format
            return None
        return {"model": self.model, **request, **own, **params.get("extra_body", {})}

    async def send(self, route: Route, request: Json, params: Json, on_headers: OnHeaders) -> bytes:
        body: Json | None
        if route == "embeddings":
            body = {"model": self.model, **request, **to_translate(params)}
            body |= params.get("extra_body", {})
        elif (body := self.body(request, params)) is None:
            await self.litellm.ready()
            return await self.litellm.send(route, request, params, on_headers)
        return await self._post(route, body, params.get("extra_headers", {}), on_headers)

    async def _post(self, route: Route, body: Json, extra: Json, on_headers: OnHeaders) -> bytes:
        url = f"{self.base}/{route}"
        return await fetch("POST", url, self.headers | extra, dumps(body), on_headers)

    def _base(self) -> str:
        provider = self.settings.provider or ""
        base = self.settings.endpoint or BASES[provider]
        base = base.rstrip("/").removesuffix("/chat/completions")
        if provider == "azure":
            return base.removesuffix("/openai/v1") + "/openai/v1"
        return base.removesuffix("/v1") + "/v1" if provider in ("mistral", "xai") else base

    def _own_headers(self, key: str | None) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if self.settings.provider == "openai" and (name := os.environ.get("OPENAI_ORGANIZATION")):
            headers["OpenAI-Organization"] = name
        return headers

    def _translated(self, params: Json) -> Json:
        if not self._translates:
            return to_translate(params)
        if (key := dumps(params)) not in self._translations:  # they differ by a trial's seed
            self._translations[key] = translated(self.settings, params)
        return self._translations[key]


class DirectToAnthropic(Direct):
    """A transport that posts plain requests in Anthropic's protocol, as litellm would."""

    def body(self, request: Json, params: Json) -> Json | None:
        own, listed = self._translated(params), self.settings.listed
        is_plain = own.keys() <= anthropic_format.PLAIN_PARAMS and "logprobs" not in request
        if "response_format" in request and not listed.get("supports_native_structured_output"):
            is_plain = False
        is_plain = is_plain and _is_plain(request["messages"])
        if not is_plain and not self.settings.batch:
            return None
        most = {"max_tokens": listed.get("max_output_tokens", 4096)}
        body = anthropic_format.body_of(request)
        return {"model": self.model, **most, **body, **own, **params.get("extra_body", {})}

    async def _post(self, route: Route, body: Json, extra: Json, on_headers: OnHeaders) -> bytes:
        beta = anthropic_format.SCHEMA_BETA if "output_format" in body else {}
        url, headers = f"{self.base}/messages", self.headers | beta | extra
        reply = await fetch("POST", url, headers, dumps(body), on_headers)
        return anthropic_format.as_completion(reply)

    def _base(self) -> str:
        base = (self.settings.endpoint or _ANTHROPIC).rstrip("/")
        return base.removesuffix("/messages").removesuffix("/v1") + "/v1"

    def _own_headers(self, key: str | None) -> dict[str, str]:
        is_token = key and key == os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        if is_token:
            return anthropic_format.VERSION | {"Authorization": f"Bearer {key}"}
        return anthropic_format.VERSION | {"x-api-key": key or "none"}


class DirectToGemini(Direct):
    """A transport that posts plain requests in Gemini's protocol, as litellm would."""

    def body(self, request: Json, params: Json) -> Json | None:
        own = self._translated(params)
        has_extras = "logprobs" in request or "extra_body" in params
        is_plain = own.keys() <= gemini_format.PLAIN_PARAMS and _is_plain(request["messages"])
        return gemini_format.body_of(request, own) if is_plain and not has_extras else None

    async def _post(self, route: Route, body: Json, extra: Json, on_headers: OnHeaders) -> bytes:
        url = f"{self.base}/models/{self.model}:generateContent"
        reply = await fetch("POST", url, self.headers | extra, dumps(body), on_headers)
        return gemini_format.as_completion(reply)

    def _base(self) -> str:
        return (self.settings.endpoint or _GEMINI).rstrip("/")

    def _own_headers(self, key: str | None) -> dict[str, str]:
        return {"x-goog-api-key": key or "none"}


def _is_plain(messages: list[Json]) -> bool:
    """Whether they are all texts, and the last is the user's."""
    return messages[-1].get("role") == "user" and all(
        message.keys() == {"role", "content"}
        and message["role"] in ("system", "user", "assistant")
        and isinstance(message["content"], str)
        and message["content"].strip()
        for message in messages
    )


def transport_for(settings: ModelSettings) -> Direct | LiteLLM:
    provider = settings.provider
    direct = DirectToAnthropic if provider == "anthropic" else Direct
    if settings.batch:
        return direct(settings)
    if settings.transport == "litellm" or "/responses/" in settings.name:
        return LiteLLM(settings)
    if not settings.is_translated:
        return Direct(settings) if provider in ("openai", "hosted_vllm") else LiteLLM(settings)
    if is_for_litellm(settings.params) or needs_responses_api(settings):
        return LiteLLM(settings)
    listed = settings.listed
    if provider == "gemini" and listed.get("supports_response_schema"):
        return DirectToGemini(settings) if listed.get("mode") == "chat" else LiteLLM(settings)
    is_direct = provider in BASES or (provider == "anthropic" and listed)
    return direct(settings) if is_direct else LiteLLM(settings)


def needs_responses_api(settings: ModelSettings) -> bool:
    """Some models are served only there, and OpenAI's reasoning models take tools only there."""
    listed = settings.listed
    has_tools = "tools" in settings.params and settings.provider == "openai"
    return listed.get("mode") == "responses" or bool(has_tools and listed.get("supports_reasoning"))
