"""Plain chat requests in Gemini's protocol, with its replies read as litellm reads them."""

from typing import Any

from evalpipe.core.values import dumps
from evalpipe.llm.protocols import GENERATE_CONTENT
from evalpipe.llm.transports.direct import Direct, is_plain, system_and_turns
from evalpipe.llm.transports.http import Json, OnHeaders, Route, fetch

_GEMINI = "https://generativelanguage.googleapis.com/v1beta"
PLAIN_PARAMS = {"max_output_tokens", "temperature", "top_p", "top_k", "stop_sequences", "seed"}
"""Those that go into `generationConfig` as they are."""

_ROLES = {"user": "user", "assistant": "model"}
_FINISH_REASONS = {"STOP": "stop", "MALFORMED_FUNCTION_CALL": "stop", "MAX_TOKENS": "length"}
"""Any other means that a filter ended the reply."""


class DirectToGemini(Direct):
    """A transport that posts plain requests in Gemini's protocol, as litellm would."""

    def body(self, request: Json, params: Json) -> Json | None:
        own = self._translated(params)
        has_extras = "logprobs" in request or "extra_body" in params
        is_simple = own.keys() <= PLAIN_PARAMS and is_plain(request)
        return body_of(request, own) if is_simple and not has_extras else None

    async def _post(self, route: Route, body: Json, extra: Json, on_headers: OnHeaders) -> bytes:
        url = f"{self.base}/models/{self.model}:generateContent"
        reply = await fetch("POST", url, self.headers | extra, dumps(body), on_headers)
        return as_completion(reply)

    def _base(self) -> str:
        return (self.settings.endpoint or _GEMINI).rstrip("/")

    def _own_headers(self, key: str | None) -> dict[str, str]:
        return {"x-goog-api-key": key or "none"}


def body_of(request: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """A plain request in OpenAI's format, with params that are already in Gemini's."""
    system, turns = system_and_turns(request["messages"])
    body: dict[str, Any] = {
        "contents": [{"role": _ROLES[role], "parts": _parts(texts)} for role, texts in turns]
    }
    if system:
        body["system_instruction"] = {"parts": _parts(system)}
    config = dict(params)
    if "response_format" in request:
        config["response_mime_type"] = "application/json"
        config["response_json_schema"] = request["response_format"]["json_schema"]["schema"]
    if config:
        body["generationConfig"] = config
    return body


def as_completion(body: bytes) -> bytes:
    """A reply in OpenAI's format. One that is not whole is left as it is."""
    reading = GENERATE_CONTENT.read(body)
    if not reading.is_whole:
        return body
    candidate = (reading.events[-1].get("candidates") or [{}])[0]
    parts = candidate.get("content", {}).get("parts", [])
    message = {
        "content": "".join(part.get("text", "") for part in parts if not part.get("thought"))
    }
    if thinking := "".join(part.get("text", "") for part in parts if part.get("thought")):
        message["reasoning_content"] = thinking
    finish = _FINISH_REASONS.get(candidate.get("finishReason", ""), "content_filter")
    choice = {"message": message, "finish_reason": finish}
    return dumps({"choices": [choice], "usage": reading.usage})


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"text": text} for text in texts]
