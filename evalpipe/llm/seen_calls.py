"""The tool calls that show in an app's model requests and their replies."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from evalpipe.core.messages import Message, ToolCall, UnknownShape, read_messages
from evalpipe.core.transcripts import calls_answered
from evalpipe.core.values import dumps
from evalpipe.llm.exchange import Exchange


def seen_calls(exchanges: Sequence[Exchange]) -> list[tuple[ToolCall, str]]:
    """Each call with its result, which is known if a later request gave it to the model.

    A streamed reply's calls are read from that later request. Those that the first request holds
    already are examples, or of earlier turns.
    """
    with_tools = [each for each in exchanges if each.request.tool_messages is not None]
    if not with_tools:
        return []
    old = _calls(with_tools[0].request.tool_messages)
    found: dict[bytes, tuple[ToolCall, str]] = {}
    for exchange in with_tools:
        sent = list(exchange.request.tool_messages or ())
        for key, (call, result) in _calls([*sent, *exchange.whole_reply]).items():
            if key not in old and (result or key not in found):
                found[key] = (call, result)
    return list(found.values())


def _calls(items: Any) -> dict[bytes, tuple[ToolCall, str]]:
    """By what tells one from another in every request: its id or its place, name and arguments."""
    messages: list[Message] = []
    for item in items:
        with suppress(UnknownShape):  # such as a reference to something that the provider stores
            messages += read_messages([item])
    answers = zip(calls_answered(messages), messages, strict=True)
    results = {id(call): message.text for call, message in answers if call}
    calls = [call for message in messages for call in message.tool_calls]
    return {
        dumps([call.id or place, call.name, call.arguments]): (call, results.get(id(call), ""))
        for place, call in enumerate(calls)
    }
