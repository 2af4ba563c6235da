"""Plain chat requests in Anthropic's protocol, and its replies in OpenAI's, as litellm has them."""

from itertools import groupby
from typing import Any

from evalpipe.core.values import as_text, dumps
from evalpipe.llm.protocols import MESSAGES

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


def body_of(request: dict[str, Any]) -> dict[str, Any]:
    """The messages and the schema of a plain request in OpenAI's format."""
    system = [message for message in request["messages"] if message["role"] == "system"]
    turns = (message for message in request["messages"] if message["role"] != "system")
    by_role = groupby(turns, key=lambda message: message["role"])
    body: dict[str, Any] = {
        "messages": [{"role": role, "content": _blocks(list(said))} for role, said in by_role]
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


def _blocks(messages: list[dict[str, Any]]) -> list[dict[str, str]]:
    return [{"type": "text", "text": message["content"]} for message in messages]
