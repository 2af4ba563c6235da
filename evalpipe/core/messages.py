"""The one reader of chat messages and tool calls.

It knows the shapes of OpenAI (chat and Responses), Anthropic, Gemini, Bedrock, Ollama, LangChain,
pydantic-ai, DeepEval and OpenTelemetry's gen_ai. Any other shape is an error, never "no calls".
"""

import re
from dataclasses import dataclass, field
from typing import Any

from evalpipe.core.errors import Misfit, closest
from evalpipe.core.values import as_text, preview, unpacked

_ROLES = {
    **dict.fromkeys(
        ("assistant", "ai", "model", "bot", "aimessage", "aimessagechunk"), "assistant"
    ),
    **dict.fromkeys(("user", "human", "humanmessage"), "user"),
    **dict.fromkeys(("system", "developer", "systemmessage"), "system"),
    **dict.fromkeys(("tool", "function", "toolmessage"), "tool"),
}
LANGCHAIN_TYPES = ("ai", "AIMessageChunk", "human", "system", "tool")
_CALL_LISTS = ("tool_calls", "tools_called", "toolCalls", "invalid_tool_calls")
_WRAPPED_CALLS = ("function", "custom", "function_call", "functionCall", "toolUse")
_WRAPPED_RESULTS = ("function_response", "functionResponse", "toolResult")
_NAME_KEYS = ("name", "tool_name", "toolName", "tool", "function_name", "function")
_ARGUMENT_KEYS = (
    *("arguments", "args", "input", "parameters", "kwargs"),
    *("input_parameters", "inputParameters", "params", "tool_input", "tool_args"),
)
_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
_BESIDE_A_CALL = {"type", "index", "status", "description", "reasoning", "output", "result"}

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "user-prompt", "system-prompt")
_CALL_PART = re.compile(r"(\w+_)?tool_use|(\w+[-_])?tool[-_]call|function_call|function")
_RESULT_PART = re.compile(
    r"(\w+_)?tool_result|\w+_call_(output|response)|(\w+-)?tool-(return|result)"
)
_SILENT_PART = re.compile(
    r"(redacted_)?thinking|reasoning(_?[cC]ontent)?|thought_?[sS]ignature|cache_?[pP]oint|mcp_list_tools"
)
_MEDIA_PART = re.compile(
    r"(input_)?(image|audio|video|file|document)(_url)?|(inline|file)_?[dD]ata|blob|uri"
)
_CALL_IN_TEXT = re.compile(
    r"<(tool_call|function_calls)>|<function=|\[TOOL_CALLS\]|^Action Input:|\A\s*\[\w+\(.*\)\]\s*\Z"
    r'|"name":\s*"[\w.-]+",\s*"(arguments|args|parameters|input)":',
    re.MULTILINE,
)


class UnknownShape(Misfit):
    """A value is in no shape of messages or tool calls that is known."""


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool.

    `arguments` is None where none were written down.
    """

    name: str
    arguments: Any = None
    id: str | None = None


@dataclass
class Message:
    """One message of a conversation.

    `role` is system, user, assistant or tool. A tool's message answers `tool_call_id`.
    """

    role: str
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None


def read_messages(value: Any) -> list[Message]:
    """The messages in a reply, a message, a list of them or a conversation. Raises UnknownShape.

    Plain text is one message of the assistant's, and so is a bare tool call.
    """
    value = unpacked(value)
    if isinstance(value, dict) and isinstance(value.get("messages"), list) and "role" not in value:
        value = value["messages"]
    if not isinstance(value, list):
        return _read(value, "assistant")
    messages = []
    for position, item in enumerate(value, 1):
        try:
            messages += _read(item, "assistant")
        except UnknownShape as error:
            raise UnknownShape(f"item {position}: {error}") from None
    return messages


def read_tool_calls(value: Any) -> list[ToolCall]:
    """Every tool call in anything that `read_messages` reads. In a list, a bare name is a call."""
    value = unpacked(value)
    if isinstance(value, list):
        value = [{"name": item} if _is_name(item) else item for item in value]
    calls = []
    for message in read_messages(value):
        is_silent = message.role == "assistant" and not message.tool_calls
        if is_silent and _CALL_IN_TEXT.search(message.text):
            raise UnknownShape(f"a tool call is written into the text: {preview(message.text)}")
        calls += message.tool_calls
    return calls


def reply_text(value: Any) -> str:
    """The text of a reply: a text, a list of content blocks, or a message."""
    if isinstance(value, str):
        return value
    return "".join(message.text for message in read_messages(value) if message.role == "assistant")


def is_plain_message(item: dict[str, Any]) -> bool:
    """Whether it is a usual role with a text and no more, which is the commonest case."""
    if len(item) != 2 or not isinstance(item.get("content"), str):
        return False
    return item.get("role") in ("system", "user", "assistant")


def _is_name(item: Any) -> bool:
    return isinstance(item, str) and re.fullmatch(r"[\w.:/-]+", item) is not None


def _read(item: Any, role: str) -> list[Message]:
    """`role` is whose the item is, unless it says so itself."""
    if item is None:
        return []
    if isinstance(item, str):
        return [Message(role, item)]
    if isinstance(item, list):
        return [message for inner in item for message in _read(inner, role)]
    if not isinstance(item, dict):
        raise UnknownShape(f"{preview(item)} is no message and no tool call")
    if is_plain_message(item):
        return [Message(item["role"], item["content"])]
    given = {key: value for key, value in item.items() if value is not None}
    if own_role := _role_of(given):
        return _message(given, own_role)
    if (inner := _unwrapped(given)) is not None:
        return _read(inner, role)
    if not given.keys() & {"type", "part_kind"} and item.keys() & {"parts", *_CALL_LISTS}:
        return _message(given, "user" if given.get("kind") == "request" else role)
    return _part(given, role)


def _role_of(item: dict[str, Any]) -> str | None:
    if "role" in item:
        if not (role := _ROLES.get(str(item["role"]).lower())):
            raise UnknownShape(f'a message has the unknown role "{preview(item["role"], 40)}"')
        return role
    if item.get("type") in LANGCHAIN_TYPES and "content" in item:
        return _ROLES[item["type"].lower()]
    return None


def _unwrapped(item: dict[str, Any]) -> Any:
    """What is inside a provider's whole reply, a framework's state, or a stored message."""
    for key in ("choices", "candidates"):
        if isinstance(item.get(key), list) and all(isinstance(each, dict) for each in item[key]):
            return [
                first.get("message") or first.get("content") or first for first in item[key][:1]
            ]
    for key in ("messages", "turns"):
        if isinstance(item.get(key), list):
            return item[key]
    if isinstance(item.get("message"), dict):
        return item["message"]
    output = item.get("output")
    if item.get("object") == "response" or (isinstance(output, dict) and "message" in output):
        return output
    if item.keys() & _NAME_KEYS or "call_id" in item:
        return None
    if (
        isinstance(output, list)
        and output
        and all(isinstance(o, dict) and "type" in o for o in output)
    ):
        return output
    if item.get("type") in LANGCHAIN_TYPES and isinstance(item.get("data"), dict):
        return item["data"] | {"type": item["type"]}
    if "lc" in item and isinstance(item.get("id"), list) and isinstance(item.get("kwargs"), dict):
        return {"role": item["id"][-1]} | item["kwargs"]
    return None


def _message(item: dict[str, Any], role: str) -> list[Message]:
    """A message, after any results of tools that it carries."""
    content = item.get("content", item.get("parts", item.get("refusal", item.get("actual_output"))))
    if role == "tool" and "parts" not in item and not _holds_results(content):
        return [Message("tool", _result_text(content), tool_call_id=_first(item, _ID_KEYS[:-1]))]
    parts = _read(content, role)
    own = [part for part in parts if part.role == role != "tool"]
    others = [part for part in parts if part.role != role or role == "tool"]
    # LangChain repeats in `tool_calls` what the content's blocks or `additional_kwargs` hold.
    calls = _listed_calls(item) or [call for part in own for call in part.tool_calls]
    calls = calls or _listed_calls(item.get("additional_kwargs") or {})
    if content is None and not calls:
        _check_is_empty(item)
    if others and not own and not calls:
        return others
    if others and role == "assistant":  # tools that the provider ran, between its own words
        return [part for part in parts if part.text or part.tool_calls or part.role == "tool"]
    return [*others, Message(role, "".join(part.text for part in own), calls)]


def _check_is_empty(message: dict[str, Any]) -> None:
    """With no content and no known call, whatever else it holds could be either."""
    ignored = ("usage", "annotations", "additional_kwargs", "response_metadata")
    held = [k for k, v in message.items() if v and isinstance(v, list | dict) and k not in ignored]
    held += [k for k in message if k in ("text", "message", "value") or closest(k, ["content"])]
    if held:
        raise UnknownShape(f'a message has no content, and the unknown key "{held[0]}"')


def _holds_results(content: Any) -> bool:
    parts = (
        [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    )
    return any(_RESULT_PART.fullmatch(str(part.get("type"))) for part in parts)


def _listed_calls(item: dict[str, Any]) -> list[ToolCall]:
    calls = [_call(item["function_call"])] if item.get("function_call") else []
    for key in _CALL_LISTS:
        listed = unpacked(item.get(key)) or []
        calls += map(_call, listed if isinstance(listed, list) else [listed])
    return calls


def _part(part: dict[str, Any], role: str) -> list[Message]:
    """A block of a message's content, or an item of the Responses API."""
    kind = str(part.get("type") or part.get("part_kind") or "")
    if kind in _TEXT_PARTS or (not kind and isinstance(part.get("text"), str)):
        role = "system" if kind == "system-prompt" else role
        text = _first(part, ("text", "content", "refusal"))
        return [] if part.get("thought") else _read(text or "", role)
    if _RESULT_PART.fullmatch(kind) or kind == "retry-prompt" or part.keys() & _WRAPPED_RESULTS:
        result = _first(part, _WRAPPED_RESULTS) or part
        text = _result_text(_first(result, ("content", "output", "response", "result")))
        return [Message("tool", text, tool_call_id=_first(result, _ID_KEYS))]
    if _CALL_PART.fullmatch(kind) or (not kind and part.keys() & {*_NAME_KEYS, *_WRAPPED_CALLS}):
        return [Message("assistant", "", [_call(part)])]
    if kind.endswith("_call"):  # a tool that the provider runs, such as web_search_call
        name = part.get("name", kind.removesuffix("_call"))
        arguments = part.get("action")
        arguments = unpacked(part.get("arguments", arguments))
        call = ToolCall(name, arguments, _first(part, _ID_KEYS))
        result = _first(part, ("output", "error", "results"))
        answer = [] if result is None else [Message("tool", _result_text(result), [], call.id)]
        return [Message("assistant", "", [call]), *answer]
    kinds = [kind] if kind else list(part)
    if any(map(_MEDIA_PART.fullmatch, kinds)):
        return [Message(role)]
    if kinds and all(map(_SILENT_PART.fullmatch, kinds)):
        return []
    found = f'a block of the type "{kind}"' if kind else f"a dict with keys {', '.join(part)}"
    raise UnknownShape(f"{preview(found, 160)} is no message and no tool call")


def _call(item: Any) -> ToolCall:
    if isinstance(item, str):
        return ToolCall(item)
    if not isinstance(item, dict):
        raise UnknownShape(f"{preview(item)} is no tool call")
    inner = next((item[key] for key in _WRAPPED_CALLS if isinstance(item.get(key), dict)), item)
    name = _first(inner, _NAME_KEYS)
    arguments = _first(inner, _ARGUMENT_KEYS)
    if not isinstance(name, str):
        raise UnknownShape(f"a tool call has no name, only the keys {', '.join(inner)}")
    if arguments is None:
        known = {*_NAME_KEYS, *_ID_KEYS, *_BESIDE_A_CALL, "part_kind"}
        if unknown := [key for key, value in inner.items() if key not in known and value]:
            raise UnknownShape(f'the call of {name} has no "arguments", but has "{unknown[0]}"')
    arguments = {} if arguments == "" else unpacked(arguments)
    return ToolCall(name, arguments, _first(inner, _ID_KEYS) or _first(item, _ID_KEYS))


def _result_text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(as_text(part["text"]) for part in content)
    return as_text(content)


def _first(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)
