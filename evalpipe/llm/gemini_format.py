"""Plain chat requests in Gemini's protocol, and its replies in OpenAI's, as litellm has them."""

from itertools import groupby
from typing import Any

from evalpipe.core.values import dumps
from evalpipe.llm.protocols import GENERATE_CONTENT

PLAIN_PARAMS = {"max_output_tokens", "temperature", "top_p", "top_k", "stop_sequences", "seed"}
"""Those that go into `generationConfig` as they are."""

_ROLES = {"user": "user", "assistant": "model"}
_FINISH_REASONS = {"STOP": "stop", "MALFORMED_FUNCTION_CALL": "stop", "MAX_TOKENS": "length"}
"""Any other means that a filter ended the reply."""


def body_of(request: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """A plain request in OpenAI's format, with params that are already in Gemini's."""
    system = [message for message in request["messages"] if message["role"] == "system"]
    turns = (message for message in request["messages"] if message["role"] != "system")
    by_role = groupby(turns, key=lambda message: _ROLES[message["role"]])
    body: dict[str, Any] = {
        "contents": [{"role": role, "parts": _parts(list(said))} for role, said in by_role]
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


def _parts(messages: list[dict[str, Any]]) -> list[dict[str, str]]:
    return [{"text": message["content"]} for message in messages]
