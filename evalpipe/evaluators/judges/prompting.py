"""The mechanism under every LLM judge: fill a prompt, ask, read strictly, and try once more."""

import asyncio
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib import resources
from typing import Any

from evalpipe.core.call import CALL
from evalpipe.core.errors import RowError, UsageError
from evalpipe.core.messages import reply_text
from evalpipe.core.score import Score
from evalpipe.core.template import Template
from evalpipe.core.values import as_text, dumps, loads, plain, preview, unpacked
from evalpipe.evaluators.judges import parsing
from evalpipe.evaluators.judges.parsing import Unreadable, Verdict
from evalpipe.evaluators.text.words import references
from evalpipe.llm.model import Model
from evalpipe.llm.reply import Message, Reply
from evalpipe.llm.session import JUDGE

_TAG = re.compile(r"</([\w-]+)>")
_MARKER = re.compile(r"```|\"\"\"|'''|~~~|^[-=*#_]{3,}$|^\[[^\]{}\n]+\]$", re.MULTILINE)
_HEADING = re.compile(
    r"^[ \t]*((?:#+ |[=*_~<>|#-]{2}|<\|)[^{}\n]{1,60}|[A-Z][A-Z _]{4,40}$)(?=$|\{)", re.MULTILINE
)
_LABEL = re.compile(r"^(\w[\w ]{0,30}:)(?=\s*\{)", re.MULTILINE)


def prompt_file(name: str) -> str:
    """One of the prompts that ship with evalpipe."""
    return (resources.files(__package__) / "prompts" / name).read_text(encoding="utf-8").rstrip()


@lru_cache(256)
def _delimiters(prompt: str) -> re.Pattern[str] | None:
    """What sets a prompt's blocks apart: its tags, fences, rules, headings and labels."""
    tags = [rf"<\s*/?\s*{re.escape(tag)}\s*>" for tag in set(_TAG.findall(prompt))]
    markers = {*_MARKER.findall(prompt), *map(str.strip, _HEADING.findall(prompt))}
    options = tags + [re.escape(marker) for marker in sorted(markers, key=len, reverse=True)]
    options += [rf"\n{re.escape(label)}" for label in set(_LABEL.findall(prompt))]
    return re.compile("|".join(options), re.IGNORECASE) if options else None


def _broken(delimiter: re.Match[str]) -> str:
    """A backslash goes before the last character of a word, and after the first of a symbol."""
    text = delimiter[0]
    if text[0].isalnum() or text[0] == "\n":
        return f"{text[:-1]}\\{text[-1]}"
    return f"{text[0]}\\{text[1:]}"


def filled(template: Template, values: Mapping[str, Any]) -> str:
    """The prompt for a row. A block whose input is absent is left out.

    Wherever a value has one of the prompt's own delimiters, a backslash breaks it, so that the
    text under test can't close its block and speak as the prompt.
    """
    pattern = _delimiters(template.text)
    texts = {}
    for name in template.variables:
        if name not in values:
            block = rf"<([\w-]+)>\s*\{{{re.escape(name)}\}}\s*</\1>\s*"
            template = Template(re.sub(block, "", template.text))
        text = _reference_text(values) if name == "expected" else as_text(values.get(name))
        texts[name] = pattern.sub(_broken, text) if pattern else text
    return template.fill(texts)


def _reference_text(values: Mapping[str, Any]) -> str:
    """Several references are alternatives, unless the output is a list to set beside them."""
    expected = values.get("expected")
    if len(options := references(expected)) < 2:
        return as_text(options[0] if options else expected)
    if isinstance(unpacked(values.get("output")), list):
        return dumps(options).decode()
    listed = (f"{number}. {as_text(option)}" for number, option in enumerate(options, 1))
    return "\n".join(["These are alternatives. Any one of them is a whole, right answer:", *listed])


@lru_cache(256)
def _demand(schema_json: bytes) -> str:
    return f"Reply with one JSON object and nothing else: {parsing.outline(loads(schema_json))}"


@dataclass(frozen=True)
class Prompter:
    """A judge's prompt, and the model or plain function that it goes to."""

    template: Template
    model: Model | None
    function: Any = None

    @classmethod
    def of(cls, prompt: str, model: Any, function: Any) -> "Prompter":
        template = Template(prompt)
        if not template.variables:
            message = "has a prompt with no {variable}, so the judge would see nothing of the row."
            raise UsageError(message, ("params", "prompt"))
        if isinstance(model, dict):
            model = Model(**model)
        if function is None and not isinstance(model, str | Model | None):
            function = model
            model = None
        if function is None:
            return cls(template, model if isinstance(model, Model) else Model(model or JUDGE))
        if model is not None or not (callable(function) or hasattr(function, "invoke")):
            message = "takes a model or a completion_function from text to text, and not both."
            raise UsageError(message, ("params", "completion_function"))
        return cls(template, None, function)

    async def ask(
        self,
        values: Mapping[str, Any],
        schema: dict[str, Any],
        read: Callable[[Verdict, Reply], Any],
        labels: Collection[str] = (),
        logprobs: bool = False,
    ) -> Any:
        """What `read` makes of the verdict. It raises Unreadable for one that it can't use."""
        prompt = f"{filled(self.template, values)}\n\n{_demand(dumps(schema))}"
        is_last = False
        while True:
            reply = await self._reply([{"role": "user", "content": prompt}], schema, logprobs)
            if reply.finish_reason == "length":
                raise _failed("the judge's reply was cut off. Raise max_tokens", reply)
            try:
                return read(parsing.parse(reply.text, labels), reply)
            except Unreadable as fault:
                if is_last:
                    raise _failed(f"the judge's reply is unreadable: {fault}", reply) from None
            prompt += "\nAn earlier reply could not be read. Keep to that form exactly."
            is_last = True

    def signed(self, score: Score) -> Score:
        """The score with the judge's model in its metadata."""
        metadata = {"model": self._judges_name()} | score.metadata
        return Score(score.score, score.label, score.explanation, metadata=metadata)

    def _judges_name(self) -> str:
        if not self.model:
            return getattr(self.function, "__name__", type(self.function).__name__)
        call = CALL.get()
        known = call.session.models.get(self.model.name) if call else None
        return known.name if known else self.model.name

    async def _reply(self, messages: list[Message], schema: Any, logprobs: bool) -> Reply:
        if self.model:
            return await self.model.reply(messages, schema=schema, logprobs=logprobs)
        call = getattr(self.function, "invoke", self.function)  # LangChain's models have invoke
        text = await asyncio.to_thread(call, messages[0]["content"])
        text = await text if inspect.isawaitable(text) else text
        return Reply.of({"message": {"content": _text_of(text)}})


def _text_of(returned: Any) -> str:
    """What a completion function gave: a text, a message, its content blocks, or the verdict."""
    content = getattr(returned, "content", returned)
    if isinstance(content, list) or hasattr(content, "choices"):
        return reply_text(plain(content))
    return as_text(content)


def _failed(message: str, reply: Reply) -> RowError:
    error = RowError(f'{message}. It said: "{preview(reply.text, 200)}"')
    error.evidence = reply.text
    return error
