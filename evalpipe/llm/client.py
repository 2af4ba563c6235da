"""evalpipe's own model client, over either transport."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from evalpipe.core.call import Call
from evalpipe.core.errors import RowError
from evalpipe.core.values import as_text, dumps, unpacked
from evalpipe.llm.endpoint import Endpoint
from evalpipe.llm.exchange import Exchange, Request
from evalpipe.llm.protocols import CHAT, EMBEDDINGS, Protocol, Reading
from evalpipe.llm.remote_reads import reads_remotely
from evalpipe.llm.session import Session
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports import Direct, LiteLLM, Rejected, Route, error_detail

Message = dict[str, Any]

_THOUGHT = re.compile(r"\s*<(think|thinking)>(.*?)(?:</\1>\s*|\Z)", re.DOTALL)
_THOUGHT_OPENED_EARLIER = re.compile(
    r"""(?!\s*(?:\{|```))((?:(?!<think).)*?)(?<![`"'])</think(?:ing)?>\s*""", re.DOTALL
)
"""Some chat templates write the opening tag themselves, so the reply has only the closing one."""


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
        elif "</think" in text and (thought := _THOUGHT_OPENED_EARLIER.match(text)):
            reasoning, text = thought[1], text[thought.end() :]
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
    """The client for evalpipe's own requests to one model. It runs on the engine's loop.

    A request is keyed as it is asked for here, before any transport translates it.
    """

    def __init__(self, session: Session, settings: ModelSettings) -> None:
        session.check_model(settings)
        self.session = session
        self.settings = settings
        self.endpoint = Endpoint(session, settings, f"Check {settings.key_variables[0]}.")
        self.transport = Direct(settings) if settings.is_direct else LiteLLM(settings)
        self._identity = dumps(settings.identity)
        self._reads_remotely = settings.reads_remotely
        self._takes: dict[str, bool] = {}

    async def chat(
        self,
        call: Call,
        messages: list[Message],
        schema: dict[str, Any] | None = None,
        logprobs: bool = False,
        blocks_loop: bool = False,
    ) -> Reply:
        """One reply. A schema and logprobs are asked for where the server takes them."""
        has_parts = any(not isinstance(message.get("content"), str) for message in messages)
        request = Request(
            self._identity + dumps([messages, schema, logprobs]),
            messages,
            reads_remotely=self._reads_remotely
            or (has_parts and reads_remotely("", {"messages": messages})),
            blocks_loop=blocks_loop,
        )
        reply = await self._exchange(
            call, request, CHAT, lambda exchange: self._chat(exchange, messages, schema, logprobs)
        )
        return Reply.of(reply["choices"][0])

    async def embed(
        self, call: Call, texts: list[str], blocks_loop: bool = False
    ) -> list[list[float]]:
        """A vector for each text."""
        body = {"input": texts, **self.settings.params}
        request = Request(self._identity + dumps(texts), is_embedding=True, blocks_loop=blocks_loop)
        reply = await self._exchange(
            call, request, EMBEDDINGS, lambda exchange: self._send(exchange, EMBEDDINGS, body)
        )
        return [item["embedding"] for item in sorted(reply["data"], key=lambda d: d["index"])]

    async def _exchange(
        self,
        call: Call,
        request: Request,
        protocol: Protocol,
        send: Callable[[Exchange], Awaitable[Reading]],
    ) -> Any:
        """The parsed reply, from the cache or from `send`."""
        with Exchange(call, self.endpoint, request) as exchange:
            if stored := await exchange.wait_for_stored():
                reading = protocol.read(stored.body)
                exchange.replay(reading)
            else:
                self.session.check_sending()
                await self.transport.ready()
                async with self.endpoint.place(request.blocks_loop):
                    reading = await send(exchange)
                    exchange.answer(reading, "application/json")
        return reading.events[0]

    async def _chat(
        self, exchange: Exchange, messages: list[Message], schema: Any, logprobs: bool
    ) -> Reading:
        params = self.settings.params
        if isinstance(params.get("seed"), int):  # or every trial would be the same sample
            params = params | {"seed": params["seed"] + exchange.call.trial}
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
                reading = await self._send(exchange, CHAT, request | params)
            except Rejected as error:
                doubts = [name for name in extras if name not in self._takes]
                if error.status not in (400, 422) or not doubts:
                    raise RowError(f"{self.settings.name}: {error}") from None
                dropped.append(doubts[-1] if re.search("format|schema", str(error)) else doubts[0])
                extras.remove(dropped[-1])
            else:
                self._takes |= dict.fromkeys(dropped, False) | dict.fromkeys(extras, True)
                return reading

    async def _send(self, exchange: Exchange, protocol: Protocol, body: dict[str, Any]) -> Reading:
        route: Route = "embeddings" if protocol.is_embedding else "chat/completions"

        async def attempt() -> Reading:
            exchange.begin_attempt()
            reading = protocol.read(await self.transport.send(route, body))
            if not reading.is_whole:
                raise Rejected(200, reading.failure or error_detail(reading.body))
            return reading

        channel = self.endpoint.channel
        try:
            return await channel.request(exchange.call, attempt, exchange.estimated_tokens)
        except Rejected as error:
            if error.status == 404 and not channel.has_answered:
                reason = f"{self.settings.name} was not found. Check its name and api_base. {error}"
                raise self.session.stop(reason) from None
            raise
