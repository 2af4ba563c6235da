"""A model's reply to one of evalpipe's own requests, with its reasoning set apart."""

import re
from dataclasses import dataclass
from typing import Any

from evalpipe.core.errors import RowError
from evalpipe.core.values import as_text, unpacked

Message = dict[str, Any]

_SENT_BACK = ("reasoning_content", "thinking_blocks", "reasoning_items")
_THOUGHT = re.compile(r"\s*<(think|thinking)>(.*?)(?:</\1>\s*|\Z)", re.DOTALL)
_THOUGHT_OPENED_EARLIER = re.compile(
    r"""(?!\s*(?:\{|```))((?:(?!<think).)*?)(?<![`"'])</think(?:ing)?>\s*""", re.DOTALL
)
"""Some chat templates write the opening tag themselves, so the reply has only the closing one."""


@dataclass(slots=True)
class Reply:
    """What a model said, with its reasoning apart."""

    text: str
    reasoning: str | None = None
    finish_reason: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    logprobs: list[dict[str, Any]] | None = None
    given: dict[str, Any] | None = None
    """The provider's own message."""

    @classmethod
    def of(cls, choice: dict[str, Any]) -> "Reply":
        """Read a choice in the OpenAI format."""
        message = choice.get("message") or {}
        text = message.get("content") or message.get("refusal") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if thought := _THOUGHT.match(text):
            reasoning = thought[2]
            text = text[thought.end() :]
        elif "</think" in text and (thought := _THOUGHT_OPENED_EARLIER.match(text)):
            reasoning = thought[1]
            text = text[thought.end() :]
        elif reasoning:
            text = text.lstrip()
        calls = [
            {"name": call["function"]["name"], "arguments": unpacked(call["function"]["arguments"])}
            for call in message.get("tool_calls") or ()
        ]
        logprobs = (choice.get("logprobs") or {}).get("content")
        finish_reason = "refusal" if message.get("refusal") else choice.get("finish_reason")
        return cls(text, reasoning, finish_reason, calls or None, logprobs, message)

    def message(self) -> Message:
        """In OpenAI's format, fit to send back: some providers want their reasoning with a call."""
        if not self.tool_calls or not self.given:
            return {"role": "assistant", "content": self.text}
        calls = [_sendable(call, number) for number, call in enumerate(self.given["tool_calls"], 1)]
        kept = {key: self.given[key] for key in _SENT_BACK if self.given.get(key)}
        return {"role": "assistant", "content": self.text or None, "tool_calls": calls} | kept

    def whole(self) -> "Reply":
        """Itself, unless it ended before it said anything."""
        if not self.text.strip() and not self.tool_calls:
            if self.finish_reason == "length":
                raise RowError("the reply was cut off before any answer. Raise max_tokens.")
            if self.finish_reason == "content_filter":
                raise RowError("the provider's content filter withheld the reply")
        return self


def _sendable(call: dict[str, Any], number: int) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    function = {
        "name": call["function"]["name"],
        "arguments": as_text(arguments) if arguments else "{}",
    }
    given = {key: value for key, value in call.items() if value and key != "index"}
    return {"id": f"call_{number}", "type": "function"} | given | {"function": function}
