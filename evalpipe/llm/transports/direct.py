"""The transport that posts directly, in OpenAI's protocol."""

import os
from itertools import groupby

from evalpipe.core.values import dumps
from evalpipe.llm.params import to_translate, translated
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports.http import Json, OnHeaders, Route, connections, fetch
from evalpipe.llm.transports.through_litellm import LiteLLM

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
        connections()
        if self._translates:
            await self.litellm.ready()

    def body(self, request: Json, params: Json) -> Json | None:
        """What to post for a chat request, or None if it is one for litellm."""
        own = self._translated(params)
        if "json_mode" in own:  # a tool stands in for the user's response_format
            return None
        if (
            "tools" in request
            and self.settings.is_translated
            and takes_tools_elsewhere(self.settings)
        ):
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
        is_openais = self.settings.provider == "openai" and not self.settings.withholds_key
        if is_openais and (name := os.environ.get("OPENAI_ORGANIZATION")):
            headers["OpenAI-Organization"] = name
        return headers

    def _translated(self, params: Json) -> Json:
        if not self._translates:
            return to_translate(params)
        if (key := dumps(params)) not in self._translations:  # they differ by a trial's seed
            self._translations[key] = translated(self.settings, params)
        return self._translations[key]


def takes_tools_elsewhere(settings: ModelSettings) -> bool:
    """OpenAI's reasoning models take tools only through the Responses API."""
    return settings.provider == "openai" and bool(settings.listed.get("supports_reasoning"))


def is_text_only(request: Json) -> bool:
    """Whether it has no tools, calls or images."""
    return "tools" not in request and all(
        message.keys() == {"role", "content"}
        and message["role"] in ("system", "user", "assistant")
        and isinstance(message["content"], str)
        for message in request["messages"]
    )


def is_plain(request: Json) -> bool:
    """Whether its messages are all texts that say something, and the last is the user's."""
    messages = request["messages"]
    return (
        is_text_only(request)
        and messages[-1]["role"] == "user"
        and all(message["content"].strip() for message in messages)
    )


def system_and_turns(messages: list[Json]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """The system texts of plain messages, and each role's consecutive texts as one turn."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    spoken = (message for message in messages if message["role"] != "system")
    by_role = groupby(spoken, key=lambda message: message["role"])
    return system, [(role, [message["content"] for message in said]) for role, said in by_role]
