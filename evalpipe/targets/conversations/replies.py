"""What an agent returns for one turn, as the messages that it adds to the transcript."""

from typing import Any

from evalpipe.core.errors import RowError
from evalpipe.core.messages import Message as ReadMessage
from evalpipe.core.messages import ToolCall, UnknownShape, read_messages
from evalpipe.core.transcripts import as_chat, in_chat_format, messages_in
from evalpipe.core.values import plain, unpacked
from evalpipe.llm.protocols import text_of
from evalpipe.llm.reply import Message

_FORMS = "A turn gives a text, a message, a list of messages, or a stream of text."


def added_messages(returned: Any, asked: str, id_prefix: str) -> list[Message]:
    """In OpenAI's format. `asked` is what the user has just said."""
    if returned is None:
        raise RowError(f"it returned nothing. {_FORMS}")
    if isinstance(returned, str):
        return [{"role": "assistant", "content": returned}]
    try:
        messages = _after(asked, _in_chat_format(plain(returned), id_prefix))
    except (UnknownShape, TypeError) as error:
        raise RowError(f"its reply can't be read: {error}. {_FORMS}") from None
    # What an agent says to itself in the user's name is nothing that the user said.
    messages = [each | {"role": "system"} if each["role"] == "user" else each for each in messages]
    has_answer = any(each["role"] == "assistant" for each in messages)
    return messages if has_answer else [*messages, {"role": "assistant", "content": ""}]


def _in_chat_format(value: Any, id_prefix: str) -> list[Message]:
    if (items := messages_in(value)) is None:
        return in_chat_format(read_messages(value), id_prefix)
    if sum(isinstance(item, dict) and item.get("type") == "AIMessageChunk" for item in items) > 1:
        raise UnknownShape("it streams pieces of a message, and not their text")
    return as_chat(items, id_prefix)


def _after(asked: str, messages: list[Message]) -> list[Message]:
    """Frameworks often give the whole history, of which only what follows this turn is new."""
    users = [place for place, each in enumerate(messages) if each["role"] == "user"]
    if not users:
        return messages
    texts = {place: text_of(messages[place]["content"]) for place in users}
    same = [place for place in users if texts[place].strip() == asked.strip()]
    holding = [place for place in users if asked.strip() in texts[place]]
    first = next(each for each in messages if each["role"] not in ("system", "developer"))
    if same or holding:
        return messages[(same or holding)[-1] + 1 :]
    return messages[users[-1] + 1 :] if first["role"] == "user" else messages


def calls_as_messages(calls: list[tuple[ToolCall, str]], id_prefix: str) -> list[Message]:
    """Calls and their results, for the transcript of an agent that returns only text."""
    messages = []
    for call, result in calls:
        messages += [ReadMessage("assistant", "", [call]), ReadMessage("tool", result)]
    return in_chat_format(messages, id_prefix) if messages else []


def last_reply(messages: list[Message]) -> str:
    for message in reversed(messages):
        if message["role"] == "user":
            break
        if message["role"] == "assistant" and message["content"]:
            return str(message["content"])
    return ""


def calls_in(messages: list[Message]) -> list[dict[str, Any]]:
    functions = (call["function"] for each in messages for call in each.get("tool_calls", ()))
    return [{"name": f["name"], "arguments": unpacked(f["arguments"] or "{}")} for f in functions]
