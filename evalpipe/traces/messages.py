"""Finds the messages that a span records, in any convention. `core.messages` then reads them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from evalpipe.core.messages import Message, is_plain_message, read_messages
from evalpipe.core.transcripts import messages_in
from evalpipe.core.values import dumps, unpacked

Side = Literal["input", "output"]

_INDEXED = {
    "input": ("llm.input_messages", "gen_ai.prompt"),
    "output": ("llm.output_messages", "gen_ai.completion"),
}
DROPPED = "otel.dropped_attributes_count"
_USUAL_LIMIT = 128
"""OpenTelemetry drops a span's attributes past this many, and with them some of its messages."""
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_SHAPED = {"role", "type", "kind", "message", "lc", "choices", "candidates"}
_WRAPPERS = ("message.", "tool_call.", "message_content.")


def indexed(attributes: Mapping[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The list that attributes such as `prefix.0.role` spell."""
    items: dict[int, dict[str, Any]] = defaultdict(dict)
    start = len(prefix) + 1
    for key, value in attributes.items():
        if key.startswith(prefix):
            number, _, name = key[start:].partition(".")
            if name and number.isdecimal():
                if name.startswith(_WRAPPERS):
                    name = name.partition(".")[2]
                items[int(number)][name] = value
    return [items[index] for index in sorted(items)]


def messages_of(attributes: Mapping[str, Any], side: Side) -> list[Message]:
    """What a span was given, or what it gave, if that is messages. Raises UnknownShape."""
    role = "user" if side == "input" else "assistant"
    items = unpacked(attributes.get(f"gen_ai.{side}.messages"))
    if not isinstance(items, list):
        flat = indexed(attributes, _INDEXED[side][0]) or indexed(attributes, _INDEXED[side][1])
        may_be_cut = len(attributes) >= _USUAL_LIMIT and bool(_in_value(attributes, side))
        if may_be_cut or attributes.get(DROPPED):
            flat = []
        if flat and all(map(_is_plain, flat)):
            return [Message(each["role"], each["content"]) for each in flat]
        items = list(map(_unflattened, flat)) or _in_value(attributes, side)
    return read_messages([_with_role(item, role) for item in items])


def _is_plain(message: dict[str, Any]) -> bool:
    """A span's text may also be content blocks in JSON, which need reading."""
    return is_plain_message(message) and not message["content"].startswith('[{"')


def _with_role(item: Any, role: str) -> Any:
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):  # LangChain's pairs
        return {"role": item[0], "content": item[1]}
    if isinstance(item, str):
        return {"role": role, "content": item}
    is_bare = isinstance(item, dict) and not item.keys() & _SHAPED
    return {"role": role} | item if is_bare else item


def _unflattened(flat: dict[str, Any]) -> dict[str, Any]:
    message: dict[str, Any] = {key: flat[key] for key in ("role", "tool_call_id") if key in flat}
    content = flat.get("content")
    if isinstance(content, str) and content.startswith('[{"type"'):
        content = unpacked(content)
    texts = [part["text"] for part in indexed(flat, "contents") if "text" in part]
    message["content"] = content or "\n".join(texts)
    calls = [
        {key.removeprefix("function."): value for key, value in call.items()}
        for call in indexed(flat, "tool_calls")
    ]
    if name := flat.get("function_call_name"):
        calls.append({"name": name, "arguments": flat.get("function_call_arguments_json")})
    return message | {"tool_calls": calls or unpacked(flat.get("tool_calls"))}


def _in_value(attributes: Mapping[str, Any], side: Side) -> list[Any]:
    """The messages in a chain's state, such as {"messages": [...]}, or in a request or reply."""
    value = unpacked(attributes.get(f"{side}.value", attributes.get(_INDEXED[side][1])))
    if side == "output" and isinstance(value, dict) and value.keys() & {"choices", "candidates"}:
        return [value]
    state = value.get("messages") if isinstance(value, dict) else None
    if isinstance(state, list) and not value.keys() & {"answer", "output", "response"}:
        return messages_in(value) or state
    return messages_in(value) or []


def from_events(events: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """The attributes for the gen_ai messages in a span's events, each a name and its attributes."""
    found: dict[str, Any] = {}
    sides: dict[str, list[Any]] = defaultdict(list)
    for name, attributes in events:
        body = unpacked(attributes.get("gen_ai.event.content", attributes.get("body")))
        fields = body if isinstance(body, dict) else dict(attributes)
        if match := _MESSAGE_EVENT.fullmatch(name):
            sides["input"].append(_of_event(fields, match[1]))
        elif name == "gen_ai.choice" and not int(fields.get("index") or 0):
            inner = unpacked(fields.get("message"))
            own = {key.removeprefix("message."): value for key, value in fields.items()}
            own = inner if isinstance(inner, dict) else {"content": inner} | own
            sides["output"].append(_of_event(own, "assistant"))
        elif name.startswith("gen_ai."):
            found |= {key: value for key, value in attributes.items() if key.startswith("gen_ai.")}
    return found | {f"gen_ai.{side}.messages": dumps(own).decode() for side, own in sides.items()}


def _of_event(fields: Mapping[str, Any], role: str) -> dict[str, Any]:
    content = fields.get("content") or ""
    blocks = unpacked(content)
    is_blocks = isinstance(blocks, list) and blocks and all(isinstance(b, dict) for b in blocks)
    message = {"role": role, "content": blocks if is_blocks else content}
    return message | {"tool_calls": fields.get("tool_calls"), "tool_call_id": fields.get("id")}
