"""The target that fills a prompt from the row and sends it to a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evalpipe.core.call import CALL
from evalpipe.core.errors import UsageError
from evalpipe.core.fields import Field
from evalpipe.core.target import Target
from evalpipe.core.template import Template
from evalpipe.llm.model import Model


@dataclass(frozen=True)
class PromptCall:
    """The function of a prompt target."""

    messages: tuple[tuple[str, Template], ...]
    model: Model

    @property
    def identity(self) -> list[Any]:
        return [[role, template.text] for role, template in self.messages]

    async def __call__(self, /, **values: Any) -> Any:
        messages = [{"role": role, "content": text.fill(values)} for role, text in self.messages]
        reply = await self.model.reply(messages)
        if call := CALL.get():
            call.reasoning = reply.reasoning
            call.finish_reason = reply.finish_reason
        return reply.tool_calls or reply.text


def prompt_target(
    prompt: str, system: str | None, model: str, params: Mapping[str, Any], **options: Any
) -> Target:
    """`params` fill the prompt's variables of those names. The others go to the provider."""
    roles = (("system", system), ("user", prompt))
    messages = tuple((role, Template(text)) for role, text in roles if text)
    names = dict.fromkeys(name for _, template in messages for name in template.variables)
    if not names.keys() - params.keys():
        message = (
            "has no {variable} in its prompt, so every row would be asked the same. A variable is "
            "a name alone, with _ for any space, and takes no filter."
        )
        raise UsageError(message, ("prompt",))
    fixed = {name: value for name, value in params.items() if name in names}
    settings: dict[str, Any] = {key: options.pop(key, None) for key in ("concurrency", "rpm")}
    settings["params"] = {name: value for name, value in params.items() if name not in names}
    fn = PromptCall(messages, Model(model, **{key: v for key, v in settings.items() if v}))
    options["templates"] = tuple(template for _, template in messages)
    return Target(
        fn, tuple(map(Field, names)), "prompt", params=fixed, models=(fn.model,), **options
    )
