"""Conversations, recorded or live: their turns, their last reply, and their text for a reader."""

import re
from dataclasses import dataclass, field
from typing import Any

from evalpipe.core.columns import OTHER_NAMES
from evalpipe.core.messages import LANGCHAIN_TYPES, Message, ToolCall, UnknownShape, read_messages
from evalpipe.core.values import as_text, dumps, preview, unpacked

CONVERSATION_COLUMNS = ("messages", "conversation", "transcript", "trajectory", "traj", "turns")
"""The usual names of a column of recorded conversations."""

_SPELLS_MESSAGES = re.compile(r"""\s*(\[\s*\{|\{\s*["'](messages|turns)["'])""")
_MESSAGE_TYPES = (*LANGCHAIN_TYPES, "constructor")
_ANSWER_KEYS = {"output", *OTHER_NAMES["output"]}


@dataclass
class Turn:
    """What the user said, and all that the assistant did until the user spoke again."""

    earlier: list[Message]
    asked: list[Message] = field(default_factory=list)
    answered: list[Message] = field(default_factory=list)

    @property
    def input(self) -> str:
        return "\n\n".join(message.text for message in self.asked)

    @property
    def texts(self) -> list[str]:
        """What the assistant said to the user."""
        return [each.text for each in self.answered if each.role == "assistant" and each.text]

    @property
    def reply(self) -> str:
        return self.texts[-1] if self.texts else ""


def messages_in(value: Any) -> list[Any] | None:
    """The messages as written, if the value is a conversation or an assistant's message."""
    if isinstance(value, str):
        value = unpacked(value) if _SPELLS_MESSAGES.match(value) else None
    if isinstance(value, dict):
        if value.get("role") == "assistant" and "content" in value:
            return [value]
        value = None if value.keys() & _ANSWER_KEYS else value.get("messages", value.get("turns"))
    return value if isinstance(value, list) and any(map(_is_message, value)) else None


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if "role" in item:
        return bool(item.keys() & {"content", "parts", "tool_calls", "text"})
    if item.get("type") in _MESSAGE_TYPES:
        return bool(item.keys() & {"content", "data", "kwargs"})
    return item.get("kind") in ("request", "response") and "parts" in item


def may_hold_conversations(cells: list[Any]) -> bool:
    """A quick look that rules out the usual column of plain texts."""
    if set(map(type, cells)) != {str}:
        return True
    return any(map(_SPELLS_MESSAGES.match, cells))


def read_conversation(items: list[Any]) -> list[Message]:
    """Raises UnknownShape, with the position of a message that is malformed."""
    messages = []
    for position, item in enumerate(items, 1):
        try:
            if not isinstance(item, dict):
                raise UnknownShape(f"{preview(repr(item))} is no message: it has no role")
            messages += read_messages(item)
        except UnknownShape as error:
            raise UnknownShape(f"message {position}: {error}") from None
    return messages


def turns_of(messages: list[Message]) -> list[Turn]:
    """The turns in which the assistant did something. A user's farewell makes none."""
    turns = [Turn([])]
    for position, message in enumerate(messages):
        if message.role == "user":
            if turns[-1].answered or not turns[-1].asked:
                turns.append(Turn(messages[:position]))
            turns[-1].asked.append(message)
        elif message.role != "system":
            turns[-1].answered.append(message)
    return [turn for turn in turns if turn.answered]


def answered_turns(items: list[Any]) -> list[Turn]:
    if not (turns := turns_of(read_conversation(items))):
        raise UnknownShape("the conversation has no message from the assistant")
    return turns


def last_reply(value: Any) -> Any:
    """A conversation's last reply. Any other value stays as it is."""
    items = messages_in(value)
    return value if items is None else answered_turns(items)[-1].reply


def transcript(value: Any) -> Any:
    """A conversation as text. Any other value stays as it is."""
    items = messages_in(value)
    return value if items is None else written_out(read_conversation(items))


def users_side(value: Any) -> str:
    """All that the user said in a conversation."""
    if (items := messages_in(value)) is None:
        raise UnknownShape(f'"input" is not given, and {preview(value)} is no conversation')
    return "\n\n".join(each.text for each in read_conversation(items) if each.role == "user")


def written_out(messages: list[Message]) -> str:
    """A line for each message, call and result.

    A text's further lines are indented, so that none can pass for another message.
    """
    lines = [f"{speaker}: {text}" for speaker, text in entries(messages)]
    return "\n".join("\n  ".join(line.splitlines()) for line in lines)


def entries(messages: list[Message]) -> list[tuple[str, str]]:
    """Each message, call and result, with who or what it comes from."""
    found = []
    for message, call in zip(messages, calls_answered(messages), strict=True):
        if message.role == "tool":
            found.append((f"result of {call.name}" if call else "tool result", message.text))
        elif message.text or not message.tool_calls:
            found.append((message.role, message.text))
        found += [("assistant calls", call_text(each)) for each in message.tool_calls]
    return found


def call_text(call: ToolCall) -> str:
    return f"{call.name}({as_text(call.arguments) if call.arguments else ''})"


def calls_answered(messages: list[Message]) -> list[ToolCall | None]:
    """For each tool's message, the call that it answers: by its id, or else the oldest open one."""
    waiting: list[ToolCall] = []
    answered: list[ToolCall | None] = []
    for message in messages:
        call = None
        if message.role == "tool":
            same_id = [each for each in waiting if each.id == message.tool_call_id]
            has_ids = message.tool_call_id and all(each.id for each in waiting)
            if call := next(iter(same_id if same_id or has_ids else waiting), None):
                waiting.remove(call)
        elif message.role == "user":
            waiting = []
        waiting += message.tool_calls
        answered.append(call)
    return answered


def in_chat_format(messages: list[Message], id_prefix: str = "call") -> list[dict[str, Any]]:
    """The messages in OpenAI's format. A call with no id is given one, and so is its result."""
    calls = [call for message in messages for call in message.tool_calls]
    ids = {id(call): call.id or f"{id_prefix}_{number}" for number, call in enumerate(calls, 1)}
    written = []
    for message, answered in zip(messages, calls_answered(messages), strict=True):
        own: dict[str, Any] = {"role": message.role, "content": message.text}
        if message.role == "tool":
            own["tool_call_id"] = ids[id(answered)] if answered else message.tool_call_id
        if message.tool_calls:
            own["content"] = message.text or None
            own["tool_calls"] = [_chat_call(call, ids[id(call)]) for call in message.tool_calls]
        written.append(own)
    return written


def _chat_call(call: ToolCall, call_id: str) -> dict[str, Any]:
    arguments = call.arguments
    text = arguments if isinstance(arguments, str) else dumps(arguments or {}).decode()
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": text}}


def as_chat(items: list[Any], id_prefix: str = "call") -> list[dict[str, Any]]:
    """Messages in OpenAI's format. Those that are in it already keep all that they hold."""
    messages = read_conversation(items)
    if not all(map(_is_in_chat_format, items)):
        return in_chat_format(messages, id_prefix)
    return list(map(_without_blanks, items))


def _without_blanks(message: dict[str, Any]) -> dict[str, Any]:
    """It always has `content`, which a message of tool calls may have left out."""
    kept = {key: value for key, value in message.items() if value or key == "content"}
    return kept | {"content": message.get("content")}


def _is_in_chat_format(item: dict[str, Any]) -> bool:
    role = item.get("role")
    content = item.get("content")
    if role not in ("system", "developer", "user", "assistant", "tool") or "type" in item:
        return False
    if role == "tool":
        return isinstance(content, str) and isinstance(item.get("tool_call_id"), str)
    if item.keys() & {"tools_called", "toolCalls", "parts"} or item.get("function_call"):
        return False
    calls = item.get("tool_calls") or []
    if not isinstance(calls, list) or not all(map(_is_chat_call, calls)):
        return False
    if role == "user" and isinstance(content, list):
        kinds = ("text", "image_url", "input_audio", "file")
        return all(isinstance(part, dict) and part.get("type") in kinds for part in content)
    return isinstance(content, str) or (content is None and bool(calls))


def _is_chat_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return (
        isinstance(function, dict)
        and isinstance(function.get("arguments"), str)
        and isinstance(call.get("id"), str)
    )
