"""The target that fills a prompt from the row and sends it to a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evalpipe.core.call import CALL
from evalpipe.core.errors import RowError, UsageError
from evalpipe.core.fields import Field
from evalpipe.core.target import Target
from evalpipe.core.template import Template
from evalpipe.core.transcripts import messages_in, read_conversation
from evalpipe.core.values import unpacked
from evalpipe.llm.model import Model
from evalpipe.llm.reply import Message, Reply
from evalpipe.llm.tools import read_tools
from evalpipe.targets.chat_template import History, Image, Part, Written, read_history

_UNFINISHED = ("length", "refusal", "content_filter")


@dataclass(frozen=True)
class PromptCall:
    """The function of a prompt target. `tools` is a list of them, or the input that has one."""

    parts: tuple[Part, ...]
    model: Model
    tools: list[dict[str, Any]] | str | None = None
    schema: dict[str, Any] | None = None

    @property
    def identity(self) -> list[Any]:
        return [repr(self.parts), self.tools, self.schema]

    @property
    def has_images(self) -> bool:
        return bool(_images(self.parts))

    async def __call__(self, /, **values: Any) -> Any:
        reply = await self.ask(values)
        if reply.tool_calls and reply.text.strip():
            return {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
        return reply.tool_calls or (unpacked(reply.text) if self.schema else reply.text)

    async def ask(self, values: Mapping[str, Any], added: Sequence[Message] = ()) -> Reply:
        """`added` is what has happened since the user spoke: calls and their results."""
        messages = [message for part in self.parts for message in part.messages(values)]
        tools = self._tools(values)
        reply = await self.model.reply([*messages, *added], tools=tools, schema=self.schema)
        if call := CALL.get():
            call.reasoning = reply.reasoning
            if call.finish_reason not in _UNFINISHED:
                call.finish_reason = reply.finish_reason
        return reply

    def tool_names(self, values: Mapping[str, Any]) -> list[str]:
        return [tool["function"]["name"] for tool in self._tools(values) or ()]

    def _tools(self, values: Mapping[str, Any]) -> list[dict[str, Any]] | None:
        return read_tools(values[self.tools]) if isinstance(self.tools, str) else self.tools


def prompt_target(
    parts: Sequence[Part],
    model: str,
    tools: Any,
    schema: dict[str, Any] | None,
    params: Mapping[str, Any],
    **options: Any,
) -> Target:
    """`params` fill the prompt's variables of those names. The others go to the provider."""
    templates = [template for part in parts for template in part.templates]
    checks = _checks(parts)
    if isinstance(tools, str) and (slot := Template(tools).only_variable):
        templates.append(Template(tools))
        checks[slot] = read_tools
        tools = slot
    else:
        tools = _fixed_tools(tools)
    names = dict.fromkeys(name for template in templates for name in template.variables)
    if not names.keys() - params.keys():
        message = (
            "has no {variable} in its prompt, so every row would be asked the same. A variable is "
            "a name alone, with _ for any space, and takes no filter."
        )
        raise UsageError(message, ("prompt",))
    fixed = {name: value for name, value in params.items() if name in names}
    settings: dict[str, Any] = {key: options.pop(key, None) for key in ("concurrency", "rpm")}
    settings["params"] = {name: value for name, value in params.items() if name not in names}
    for key, param, value in (("tools", "tools", tools), ("schema", "response_format", schema)):
        if value and param in settings["params"]:
            raise UsageError(f"has both `{key}` and `params.{param}`. Keep one.", (key,))
    own_model = Model(model, **{key: value for key, value in settings.items() if value})
    fn = PromptCall(tuple(parts), own_model, tools, schema)
    options |= {"templates": tuple(templates), "checks": checks, "models": (own_model,)}
    return Target(fn, tuple(map(Field, names)), "prompt", params=fixed, **options)


def _fixed_tools(tools: Any) -> list[dict[str, Any]] | None:
    try:
        return read_tools(tools)
    except RowError as error:
        raise UsageError(f"has bad `tools`: {error}.", ("tools",)) from None


def _checks(parts: Sequence[Part]) -> dict[str, Callable[[Any], object]]:
    checks: dict[str, Callable[[Any], object]] = {}
    for part in parts:
        if isinstance(part, History):
            checks[part.name] = read_history
        elif part.lone_slot:
            checks[part.lone_slot] = _check_any_messages
    for image in _images(parts):
        if name := image.template.only_variable:
            checks[name] = image.sources
    return checks


def _check_any_messages(cell: Any) -> None:
    read_conversation(messages_in(cell) or [])


def _images(parts: Sequence[Part]) -> list[Image]:
    pieces = (piece for part in parts if isinstance(part, Written) for piece in part.content)
    return [piece for piece in pieces if isinstance(piece, Image)]
