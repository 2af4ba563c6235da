"""evalpipe's own model client, over either transport."""

import re
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

from evalpipe.cache.replies import Miss
from evalpipe.core.call import Call, Freshness
from evalpipe.core.errors import RowError
from evalpipe.core.values import as_text, dumps, loads
from evalpipe.llm.batch.apis import api_for
from evalpipe.llm.batch.journal import Journal
from evalpipe.llm.batch.queue import BatchQueue
from evalpipe.llm.endpoint import Endpoint
from evalpipe.llm.exchange import Exchange, Request
from evalpipe.llm.failures import Rejected, error_detail
from evalpipe.llm.protocols import CHAT, EMBEDDINGS, Protocol, Reading
from evalpipe.llm.remote_reads import reads_remotely
from evalpipe.llm.reply import Message, Reply
from evalpipe.llm.session import Session
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports.direct import Direct
from evalpipe.llm.transports.http import Route
from evalpipe.llm.transports.selection import direct_transport, transport_for

_MOST_TEXTS = 96
"""To embed in one request. Cohere takes no more, and Gemini takes 100."""


@lru_cache(256)
def _is_strict(schema_json: bytes) -> bool:
    return _is_closed(loads(schema_json))


def _is_closed(schema: Any) -> bool:
    """Whether each of its objects has exactly the keys that it lists, as a strict schema must."""
    if not isinstance(schema, dict):
        return all(map(_is_closed, schema)) if isinstance(schema, list) else True
    if schema.get("type") == "object":
        has_all = set(schema.get("required", ())) == set(schema.get("properties", ()))
        if not has_all or schema.get("additionalProperties") is not False:
            return False
    return all(map(_is_closed, schema.values()))


def with_schema(messages: list[Message], schema: dict[str, Any]) -> list[Message]:
    """The messages with the schema in words, for a model that takes no `response_format`."""
    demand = f"Reply with one JSON object that fits this JSON Schema:\n{as_text(schema)}"
    if messages[-1]["role"] != "user" or not isinstance(messages[-1]["content"], str):
        return [*messages, {"role": "user", "content": demand}]
    return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}\n\n{demand}"}]


class Client:
    """The client for evalpipe's own requests to one model. It runs on the engine's loop.

    A request is keyed as it is asked for here, before any transport translates it.
    """

    def __init__(self, session: Session, settings: ModelSettings) -> None:
        session.check_model(settings)
        self.session = session
        self.settings = settings
        self.endpoint = Endpoint(session, settings, settings.key_hint)
        self.transport = transport_for(settings)
        self._identity = dumps(settings.identity)
        self._reads_remotely = settings.reads_remotely
        self._takes: dict[str, bool] = {}
        if settings.provider == "anthropic":
            self._takes["logprobs"] = False
            if settings.batch and not settings.listed.get("supports_native_structured_output"):
                self._takes["schema"] = False

    async def chat(
        self,
        call: Call,
        messages: list[Message],
        schema: dict[str, Any] | None = None,
        logprobs: bool = False,
        blocks_loop: bool = False,
        tools: list[dict[str, Any]] | None = None,
    ) -> Reply:
        """One reply. A schema and logprobs are asked for where the server takes them."""
        has_parts = any(not isinstance(message.get("content"), str) for message in messages)
        request = Request(
            self._identity + dumps([messages, schema, logprobs, *(tools or ())]),
            messages,
            reads_remotely=self._reads_remotely
            or (has_parts and reads_remotely("", {"messages": messages})),
            blocks_loop=blocks_loop,
            is_batched=self.settings.batch,
            tool_messages=messages if tools or "tools" in self.settings.params else None,
            context_size=self.settings.params.get("num_ctx"),
        )
        send = partial(self._chat, messages, tools, schema, logprobs)
        reply = await self._exchange(call, request, CHAT, send)
        return Reply.of(reply["choices"][0])

    async def embed(
        self, call: Call, texts: list[str], blocks_loop: bool = False
    ) -> list[list[float]]:
        """A vector for each text."""
        vectors = []
        for start in range(0, len(texts), _MOST_TEXTS):
            some = texts[start : start + _MOST_TEXTS]
            content = self._identity + dumps(some)
            request = Request(content, is_embedding=True, blocks_loop=blocks_loop)
            send = partial(self._send, EMBEDDINGS, {"input": some}, self.settings.params)
            items = (await self._exchange(call, request, EMBEDDINGS, send))["data"]
            items = sorted(items, key=lambda item: item.get("index", 0))
            vectors += [item["embedding"] for item in items]
        return vectors

    async def _exchange(
        self,
        call: Call,
        request: Request,
        protocol: Protocol,
        send: Callable[[Exchange], Awaitable[Reading]],
    ) -> Any:
        """The parsed reply, from the cache or from `send`."""
        if self.settings.batch and call.stage not in self.session.batched_stages:
            call.is_stopped = True  # it would wait for a batch that waits for it
            raise self.session.stop(
                f"{self.settings.name} has `batch`, which is for a spec's prompts and judges. "
                "Your own code can't wait for a batch, so give it a model without."
            )
        with Exchange(call, self.endpoint, request) as exchange:
            if not await exchange.wait_for_stored():
                self.session.check_sending()
                await self.transport.ready()
                is_paid = request.is_batched and self.batch_queue().is_submitted(exchange.key)
                async with nullcontext() if is_paid else exchange.place():
                    reading = await send(exchange)
                    if request.is_batched:
                        exchange.look_up()  # another stage may have waited for the same reply
                    if not exchange.stored:
                        return self._answered(exchange, reading)
            assert exchange.stored
            reading = protocol.read(exchange.stored.body)
            exchange.replay(reading)
        return reading.events[0]

    def _answered(self, exchange: Exchange, reading: Reading) -> Any:
        if failure := exchange.answer(reading, "application/json"):
            raise RowError(f"{self.settings.name}: {failure}")
        return reading.events[0]

    async def _chat(
        self, messages: list[Message], tools: Any, schema: Any, logprobs: bool, exchange: Exchange
    ) -> Reading:
        params = self.settings.params
        if isinstance(params.get("seed"), int):  # or every trial would be the same sample
            params = params | {"seed": params["seed"] + exchange.call.trial}
        wishes = {"logprobs": logprobs, "schema": schema}
        extras = [name for name, wish in wishes.items() if wish and self._takes.get(name, True)]
        dropped: list[str] = []
        while True:
            request: dict[str, Any] = {"messages": messages}
            if tools:
                request["tools"] = tools
            if "logprobs" in extras:
                request |= {"logprobs": True, "top_logprobs": 20}
            if "schema" in extras:
                shape = {"name": "response", "schema": schema, "strict": _is_strict(dumps(schema))}
                request["response_format"] = {"type": "json_schema", "json_schema": shape}
            elif schema:
                request["messages"] = with_schema(messages, schema)
            doubts = [name for name in extras if not self._takes.get(name)]
            try:
                reading = await self._send(CHAT, request, params, exchange, bool(doubts))
            except Rejected as error:
                if not (refused := _refused_extra(error, doubts)):
                    raise RowError(f"{self.settings.name}: {error}") from None
                dropped.append(refused)
                extras.remove(refused)
            else:
                self._takes |= dict.fromkeys(dropped, False) | dict.fromkeys(extras, True)
                return reading

    async def _send(
        self,
        protocol: Protocol,
        request: dict[str, Any],
        params: dict[str, Any],
        exchange: Exchange,
        is_tentative: bool = False,
    ) -> Reading:
        route: Route = "embeddings" if protocol.is_embedding else "chat/completions"
        channel = self.endpoint.channel

        async def attempt() -> Reading:
            if exchange.request.is_batched:
                body = await self._through_batch(exchange, request, params)
            else:
                exchange.begin_attempt()
                body = await self.transport.send(route, request, params, channel.limiter.reported)
            reading = protocol.read(body)
            if not reading.is_whole:
                raise Rejected(200, reading.failure or error_detail(body))
            return reading

        if exchange.request.is_batched:
            return await attempt()
        tokens = exchange.estimated_tokens
        return await channel.request(exchange.call, attempt, tokens, is_tentative=is_tentative)

    async def _through_batch(
        self, exchange: Exchange, request: dict[str, Any], params: dict[str, Any]
    ) -> bytes:
        assert isinstance(self.transport, Direct)
        body = self.transport.body(request, params)
        if body is None or exchange.key is None:
            raise self.session.stop(f"{self.settings.name} can't take this request in a batch")
        try:
            return await self.batch_queue().request(exchange.key, body)
        except RowError:  # so it was sent, which a request that the run's stop refused was not
            exchange.begin_attempt()
            raise

    def batch_queue(self) -> BatchQueue:
        """The one that all of the run's clients of this model share."""
        queues = self.session.batch_queues
        name = self.endpoint.group.name
        if name not in queues:
            api = api_for(direct_transport(self.settings))
            queues[name] = BatchQueue(api, self._journal(), self.endpoint.channel, self._stored_at)
        return queues[name]

    def waiting_batches(self) -> list[str]:
        """A note on each batch of an earlier command whose replies this run has not fetched."""
        if not self.session.cache_folder or not self._journal().entries():
            return []
        return [
            f"the batch {name} of {self.settings.name} has {count:,} replies that are paid for and "
            "not yet fetched. Run its command again, or cancel it at the provider."
            for name, count in self.batch_queue().left_waiting().items()
        ]

    def _journal(self) -> Journal:
        assert self.session.cache_folder
        return Journal(self.session.cache_folder / "batches" / self.endpoint.group.name)

    def _stored_at(self, key: bytes) -> float:
        assert self.session.replies
        found = self.session.replies.find(self.endpoint.group, key, Freshness.ANY, "", False)
        return 0.0 if isinstance(found, Miss) else found.time


def _refused_extra(error: Rejected, doubts: list[str]) -> str | None:
    """Which of the extras that are not known to work an error may be about."""
    if not doubts or error.status not in (400, 403, 422) or error.is_about_its_content:
        return None
    if "logprobs" in doubts and "logprobs" in error.said:
        return "logprobs"
    if error.status == 403:
        return None
    return doubts[-1] if re.search("format|schema", error.said) else doubts[0]
