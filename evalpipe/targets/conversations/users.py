"""The other side of a conversation: a script of the user's messages, or a model that plays one."""

import time
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

from evalpipe.core.call import Call, Freshness, inside
from evalpipe.core.errors import RowError
from evalpipe.core.messages import UnknownShape
from evalpipe.core.template import Template
from evalpipe.core.transcripts import as_chat, messages_in
from evalpipe.core.values import as_text, preview, unpacked
from evalpipe.evaluators.judges import parsing
from evalpipe.llm.call_requests import end_call
from evalpipe.llm.model import Model
from evalpipe.llm.protocols import text_of
from evalpipe.llm.reply import Message, Reply

USER = "user"
"""The name of the stage that a simulated user's requests count for."""

MAX_TURNS = 20

_RULES = (resources.files(__package__) / "simulator.txt").read_text(encoding="utf-8").rstrip()
_SCHEMA = parsing.shape(message={"type": "string"}, done={"type": "boolean"})
_OPENING = {"role": "user", "content": "(The chat is open. Write your first message.)"}
_AGAIN = "\n\n(Your last reply could not be read. Reply with the JSON object alone.)"


class Said(NamedTuple):
    """The user's next message, if there is one, and whether it is their last."""

    message: Message | None
    is_done: bool


def read_script(cell: Any) -> list[Message]:
    """A text is one turn. Of a recorded conversation, the assistant's side is left out."""
    items = messages_in(cell) or unpacked(cell)
    items = items if isinstance(items, list) else [items]
    for position, item in enumerate(items, 1):
        if item is None or (isinstance(item, str) and not item.strip()):
            raise UnknownShape(f"message {position} is empty")
    is_text = [isinstance(item, str | int | float) for item in items]
    messages = [
        {"role": "user", "content": as_text(item)} if is_plain else item
        for item, is_plain in zip(items, is_text, strict=True)
    ]
    if not all(is_text):
        messages = [each for each in as_chat(messages) if each["role"] not in ("assistant", "tool")]
    if not any(each["role"] == "user" for each in messages):
        raise UnknownShape("it has no message from the user")
    return messages


@dataclass(frozen=True)
class Simulator:
    """The model that plays the user, and the template that says who that is."""

    template: Template
    model: Model
    freshness: Freshness = Freshness.ANY


class SimulatedUser:
    """The user of one conversation. Its requests belong to a call of its own."""

    def __init__(self, simulator: Simulator, values: dict[str, Any], agents: Call) -> None:
        self.call = Call(agents.session, USER, agents.trial, b"user" + (agents.row or b""))
        self.call.freshness = simulator.freshness
        self.call.code = agents.code
        self.call.is_spot_check = agents.is_spot_check
        self.seconds = 0.0
        self._model = simulator.model
        system = f"{simulator.template.fill(values)}\n\n{_RULES}"
        self._seen: list[Message] = [{"role": "system", "content": system}, _OPENING]
        """The conversation from its side, where the agent is the model's `user`."""
        self._read_up_to = 0

    async def speak(self, transcript: list[Message]) -> Said:
        is_first = not transcript
        if not is_first:
            self._seen.append({"role": "user", "content": _heard(transcript[self._read_up_to :])})
        self._read_up_to = len(transcript)
        self.call.start_clock()
        began = time.perf_counter()
        try:
            with inside(self.call):
                text, is_done = await self._ask(is_first)
        except RowError:
            end_call(self.call, is_error=True)  # so that an unreadable reply is not replayed
            raise
        finally:
            self.seconds += time.perf_counter() - began
        said = as_text({"message": text, "done": is_done})
        self._seen.append({"role": "assistant", "content": said})
        return Said({"role": "user", "content": text} if text.strip() else None, is_done)

    async def _ask(self, is_first: bool) -> tuple[str, bool]:
        *earlier, last = self._seen
        for remark in ("", _AGAIN):
            messages = [*earlier, last | {"content": last["content"] + remark}]
            reply = await self._model.reply(messages, schema=_SCHEMA)
            if reply.finish_reason == "length":
                raise RowError("its reply was cut off. Raise the model's max_tokens")
            try:
                return _read(reply, is_first)
            except parsing.Unreadable as error:
                fault = error
        raise RowError(f'its reply is unreadable: {fault}. It said: "{preview(reply.text, 200)}"')


def _heard(messages: list[Message]) -> str:
    """What the agent said, without its calls and their results."""
    texts = (text_of(each["content"] or "") for each in messages if each["role"] == "assistant")
    return "\n\n".join(filter(str.strip, texts)) or "(No reply came.)"


def _read(reply: Reply, is_first: bool) -> tuple[str, bool]:
    said = parsing.parse(reply.text)
    is_done = parsing.part(said, "done", bool)
    text = "" if is_done and said.get("message") is None else parsing.part(said, "message", str)
    if not text.strip() and (is_first or not is_done):
        raise parsing.Unreadable("it has nothing to say")
    return text, is_done
