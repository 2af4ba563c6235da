"""Plain chat requests in Anthropic's protocol, with its replies read as litellm reads them."""

import os
from typing import Any

from evalpipe.core.values import as_text, dumps
from evalpipe.llm.protocols import MESSAGES
from evalpipe.llm.transports.direct import Direct, is_plain, is_text_only, system_and_turns
from evalpipe.llm.transports.http import Json, OnHeaders, Route, fetch

_ANTHROPIC = "https://api.anthropic.com"
VERSION = {"anthropic-version": "2023-06-01"}
SCHEMA_BETA = {"anthropic-beta": "structured-outputs-2025-11-13"}
PLAIN_PARAMS = {"max_tokens", "temperature", "top_p", "top_k", "stop_sequences"}
"""Those that need no header, and no change to the messages or to each other."""

_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    "tool_use": "tool_calls",
}


class DirectToAnthropic(Direct):
    """A transport that posts plain requests in Anthropic's protocol, as litellm would."""

    def body(self, request: Json, params: Json) -> Json | None:
        own = self._translated(params)
        listed = self.settings.listed
        is_simple = own.keys() <= PLAIN_PARAMS and "logprobs" not in request
        if "response_format" in request and not listed.get("supports_native_structured_output"):
            is_simple = False
        is_simple = is_simple and is_plain(request)
        if not is_simple and not (self.settings.batch and is_text_only(request)):
            return None
        most = {"max_tokens": listed.get("max_output_tokens", 4096)}
        body = body_of(request)
        return {"model": self.model, **most, **body, **own, **params.get("extra_body", {})}

    async def _post(self, route: Route, body: Json, extra: Json, on_headers: OnHeaders) -> bytes:
        beta = SCHEMA_BETA if "output_format" in body else {}
        url = f"{self.base}/messages"
        headers = self.headers | beta | extra
        reply = await fetch("POST", url, headers, dumps(body), on_headers)
        return as_completion(reply)

    def _base(self) -> str:
        base = (self.settings.endpoint or _ANTHROPIC).rstrip("/")
        return base.removesuffix("/messages").removesuffix("/v1") + "/v1"

    def _own_headers(self, key: str | None) -> dict[str, str]:
        is_token = key and key == os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        if is_token:
            return VERSION | {"Authorization": f"Bearer {key}"}
        return VERSION | {"x-api-key": key or "none"}


def body_of(request: dict[str, Any]) -> dict[str, Any]:
    """The messages and the schema of a plain request in OpenAI's format."""
    system, turns = system_and_turns(request["messages"])
    body: dict[str, Any] = {
        "messages": [{"role": role, "content": _blocks(texts)} for role, texts in turns]
    }
    if system:
        body["system"] = _blocks(system)
    if "response_format" in request:
        schema = request["response_format"]["json_schema"]["schema"]
        body["output_format"] = {"type": "json_schema", "schema": schema}
    return body


def as_completion(body: bytes) -> bytes:
    """A reply in OpenAI's format. One that is not a whole message is left as it is."""
    reading = MESSAGES.read(body)
    if not reading.is_whole:
        return body
    reply = reading.events[-1]
    blocks = reply["content"]
    message: dict[str, Any] = {"content": "".join(block.get("text", "") for block in blocks)}
    if thinking := "".join(block.get("thinking", "") for block in blocks):
        message["reasoning_content"] = thinking
    message["tool_calls"] = [
        {"function": {"name": block["name"], "arguments": as_text(block["input"])}}
        for block in blocks
        if block.get("type") == "tool_use"
    ]
    finish = _FINISH_REASONS.get(reply.get("stop_reason", ""), "stop")
    choice = {"message": message, "finish_reason": finish}
    return dumps({"choices": [choice], "usage": reading.usage})


def _blocks(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
