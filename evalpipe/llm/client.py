"""The model client: limits, retries, cost and the reading of replies, over either transport."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from evalpipe.core.call import Call
from evalpipe.core.errors import RowError
from evalpipe.core.values import as_text, unpacked
from evalpipe.data import tracing
from evalpipe.llm.session import Session
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports import Direct, LiteLLM, Rejected, Route

Message = dict[str, Any]

_THOUGHT = re.compile(r"\s*<(think|thinking)>(.*?)(?:</\1>\s*|\Z)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model said, with its reasoning apart."""

    text: str
    reasoning: str | None = None
    finish_reason: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    logprobs: list[dict[str, Any]] | None = None

    @classmethod
    def of(cls, choice: dict[str, Any]) -> "Reply":
        """Read a choice in the OpenAI format."""
        message = choice.get("message") or {}
        text = message.get("content") or message.get("refusal") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if thought := _THOUGHT.match(text):
            reasoning, text = thought[2], text[thought.end() :]
        elif reasoning:
            text = text.lstrip()
        calls = [
            {"name": call["function"]["name"], "arguments": unpacked(call["function"]["arguments"])}
            for call in message.get("tool_calls") or ()
        ]
        logprobs = (choice.get("logprobs") or {}).get("content")
        return cls(text, reasoning, choice.get("finish_reason"), calls or None, logprobs)

    def whole(self) -> "Reply":
        """Itself, unless it ended before it said anything."""
        if not self.text.strip() and not self.tool_calls:
            if self.finish_reason == "length":
                raise RowError("the reply was cut off before any answer. Raise max_tokens.")
            if self.finish_reason == "content_filter":
                raise RowError("the provider's content filter withheld the reply")
        return self


def with_schema(messages: list[Message], schema: dict[str, Any]) -> list[Message]:
    """The messages with the schema in words, for a model that takes no `response_format`."""
    demand = f"Reply with one JSON object that fits this JSON Schema:\n{as_text(schema)}"
    return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}\n\n{demand}"}]


class Client:
    """One model in one session. It runs on the engine's loop."""

    def __init__(self, session: Session, settings: ModelSettings) -> None:
        session.check_model(settings)
        self.session, self.settings, self.live = session, settings, settings.live
        self.transport = Direct(settings) if settings.is_direct else LiteLLM(settings)
        self.channel = session.channel(
            settings.name,
            (settings.endpoint, settings.key, settings.name),
            (settings.concurrency, settings.rpm, settings.tpm),
            f"Check {settings.key_variables[0]}.",
        )
        self._takes: dict[str, bool] = {}
        self._output_tokens = 0

    async def chat(
        self,
        call: Call,
        messages: list[Message],
        schema: dict[str, Any] | None = None,
        logprobs: bool = False,
    ) -> Reply:
        """One reply. A schema and logprobs are asked for where the server takes them."""
        async with self._place():
            return await self._chat(call, messages, schema, logprobs)

    async def _chat(
        self, call: Call, messages: list[Message], schema: Any, logprobs: bool
    ) -> Reply:
        params = self.settings.params
        if isinstance(params.get("seed"), int):  # or every trial would be the same sample
            params = params | {"seed": params["seed"] + call.trial}
        wishes = {"logprobs": logprobs, "schema": schema}
        extras = [name for name, wish in wishes.items() if wish and self._takes.get(name, True)]
        dropped: list[str] = []
        while True:
            request: dict[str, Any] = {"messages": messages}
            if "logprobs" in extras:
                request |= {"logprobs": True, "top_logprobs": 20}
            if "schema" in extras:
                shape = {"name": "verdict", "schema": schema, "strict": True}
                request["response_format"] = {"type": "json_schema", "json_schema": shape}
            elif schema:
                request["messages"] = with_schema(messages, schema)
            try:
                reply = await self._send(call, "chat/completions", request | params)
            except Rejected as error:
                doubts = [name for name in extras if name not in self._takes]
                if error.status not in (400, 422) or not doubts:
                    raise RowError(f"{self.settings.name}: {error}") from None
                dropped.append(doubts[-1] if re.search("format|schema", str(error)) else doubts[0])
                extras.remove(dropped[-1])
            else:
                self._takes |= dict.fromkeys(dropped, False) | dict.fromkeys(extras, True)
                return Reply.of(reply["choices"][0])

    async def embed(self, call: Call, texts: list[str]) -> list[list[float]]:
        """A vector for each text."""
        async with self._place():
            reply = await self._send(call, "embeddings", {"input": texts, **self.settings.params})
        return [item["embedding"] for item in sorted(reply["data"], key=lambda d: d["index"])]

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        """A place in the endpoint's window, and in the budget."""
        shared = self.session.shared
        await self.transport.ready()
        async with self.channel.limiter:
            await self.session.afford()
            shared.open_calls += 1
            try:
                yield
            finally:
                shared.open_calls -= 1

    async def _send(self, call: Call, route: Route, request: dict[str, Any]) -> Any:
        limiter, sent = self.channel.limiter, request.get("messages") or request["input"]
        guess = len(str(sent)) / 4 + self._output_tokens if limiter.tokens else 0
        with tracing.model_span(call, self.settings.name, request) as span:
            reply = await self._request(call, route, request, guess)
            usage = self.settings.usage(reply.get("usage"))
            if span:
                span.set_reply(reply.get("choices"), usage)
        self.session.pay(usage.cost)
        call.add_usage(usage)
        self._output_tokens = usage.output_tokens
        if limiter.tokens and usage.tokens:
            limiter.tokens.level += guess - usage.tokens
        return reply

    async def _request(self, call: Call, route: Route, request: Any, tokens: float) -> Any:
        try:
            return await self.channel.request(
                call, lambda: self.transport.send(route, request), tokens
            )
        except Rejected as error:
            if error.status == 404 and not self.channel.has_answered:
                reason = f"{self.settings.name} was not found. Check its name and api_base. {error}"
                raise self.session.stop(reason) from None
            raise
