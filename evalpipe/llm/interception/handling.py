"""Replays or sends one request of the app's, whichever HTTP library it came through."""

import asyncio
import contextvars
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from evalpipe.cache.replies import Miss
from evalpipe.core.call import Call, Usage, candidate_calls, inside
from evalpipe.core.errors import RowError, Stop
from evalpipe.core.loop import ENGINE, running_loop
from evalpipe.core.secrets import is_credential_name
from evalpipe.core.values import dumps
from evalpipe.llm.allowances import allowances_in
from evalpipe.llm.endpoint import endpoint_of
from evalpipe.llm.exchange import Exchange, Request
from evalpipe.llm.failures import Rejected
from evalpipe.llm.interception.relay import Relay
from evalpipe.llm.ledger import Status
from evalpipe.llm.protocols import Recognised
from evalpipe.llm.remote_reads import reads_remotely

T = TypeVar("T")

_KEYED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_KEY_PARAMETERS = ("key", "token", "code", "sig")
_FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")
_FINAL = {"x-should-retry": "false"}
"""Tells an SDK not to retry what the run has already retried."""


@dataclass
class Response:
    """A whole response with its body decoded. Header names are in lower case."""

    status: int
    headers: dict[str, str]
    body: bytes


class Sender:
    """One request in one HTTP library's terms.

    The methods are coroutines so that `handle` is written once. Those of a blocking library never
    suspend, and `without_loop` runs them.
    """

    is_async = False
    url: str
    headers: Mapping[str, str]
    data: bytes
    timeouts: tuple[type[Exception], ...]
    connection_errors: tuple[type[Exception], ...]

    async def send(self, timeout: float | None) -> tuple[int, Mapping[str, str]]:
        """Send the request, and give the status and the headers."""
        raise NotImplementedError

    async def read(self) -> bytes:
        """The decoded body of the response to the latest `send`."""
        raise NotImplementedError

    def respond(self, response: Response) -> Any:
        """The library's own kind of response."""
        raise NotImplementedError

    def stream(self, headers: dict[str, str], recorder: "StreamRecorder") -> Any:
        """The response to the latest `send`, as a stream whose pieces also go to `recorder`."""
        raise NotImplementedError

    async def wait(self, future: Future[T]) -> T:
        return await asyncio.wrap_future(future) if self.is_async else future.result()


def owner() -> Call | None:
    """The call whose model request this is. If it could be one of several runs', it is nobody's."""
    calls = candidate_calls()
    if len(calls) == 1:
        return calls[0]
    for call in calls:
        why = "several runs were in progress, and a thread of none of them made a model request"
        call.session.pay_for_unseen(call, Usage.unknown(), why)
    return None


async def handle(call: Call, request: Recognised, sender: Sender) -> Any:
    """The response for the app: stored, fresh, or one that says why there is none."""
    with inside(None):
        exchange = _exchange(call, request, sender)
        try:
            found = exchange.look_up()
            if found is Miss.ON_ITS_WAY:
                await sender.wait(ENGINE.submit(exchange.wait_for_stored()))
            if stored := exchange.stored:
                exchange.replay(request.protocol.read(stored.body))
                return sender.respond(Response(200, {"content-type": stored.type}, stored.body))
            return await _send(exchange, request, sender)
        except Stop as stop:
            exchange.fail(stop)
            return sender.respond(_error(402, f"evalpipe did not send this request: {stop}"))
        except BaseException as error:
            exchange.fail(error)
            raise


def _exchange(call: Call, request: Recognised, sender: Sender) -> Exchange:
    url = urlsplit(sender.url)
    origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
    query = [
        pair
        for pair in parse_qsl(url.query)
        if pair[0] not in _KEY_PARAMETERS and not is_credential_name(pair[0])
    ]
    headers = [sender.headers.get(name) for name in _KEYED_HEADERS]
    endpoint = endpoint_of(call.session, origin + request.base_path, request)
    exchange = Exchange(
        call,
        endpoint,
        Request(
            dumps([origin, url.path, query, headers]) + sender.data,
            request.messages(),
            request.protocol.is_embedding,
            request.is_stream,
            reads_remotely(request.model, request.body),
            blocks_loop=not sender.is_async and running_loop() is not None,
            context_size=request.context_size,
            tool_messages=request.tool_messages,
        ),
    )
    exchange.gives_id = request.has_ids
    return exchange


async def _send(exchange: Exchange, request: Recognised, sender: Sender) -> Any:
    session = exchange.call.session
    endpoint = exchange.endpoint
    earlier = None
    for other in list(exchange.call.exchanges):
        if other.free_place:  # or a request made while reading a stream could wait for that stream
            other.free_place()
        if other.digest == exchange.digest and other.status is Status.FAILED:
            earlier = other
    if earlier and earlier.failure and sender.headers.get("x-stainless-retry-count", "0") != "0":
        return _give_up(exchange, sender, earlier.failure)
    session.check_sending()
    if session.max_cost is not None and not endpoint.pricing.is_known:
        raise session.stop(f"max_cost can't be kept, because {endpoint.lacks_price()}")
    relay = Relay(exchange, may_retry=earlier is None)
    try:
        return await _tries(exchange, request, sender, relay)
    except BaseException:
        relay.cancel()
        raise


async def _tries(exchange: Exchange, request: Recognised, sender: Sender, relay: Relay) -> Any:
    failure: Response | Exception | None = None
    while True:
        try:
            await sender.wait(relay.turn)
        except RowError:
            assert failure
            return _give_up(exchange, sender, failure)
        exchange.begin_attempt()
        try:
            status, given = await sender.send(exchange.call.session.timeout)
            headers = {k.lower(): v for k, v in given.items() if k.lower() not in _FRAMING_HEADERS}
            if status == 200 and allowances_in(headers):
                ENGINE.loop.call_soon_threadsafe(
                    exchange.endpoint.channel.limiter.reported, headers
                )
            if status == 200 and request.is_stream:
                return sender.stream(headers, StreamRecorder(exchange, request, relay, headers))
            response = Response(status, headers, await sender.read())
        except sender.timeouts as error:
            failure = error
            relay.retry(TimeoutError())
            continue
        except sender.connection_errors as error:
            failure = error
            relay.retry(Rejected(0, f"no reply from {urlsplit(sender.url).hostname}: {error}"))
            continue
        if status >= 400:
            failure = response
            relay.retry(Rejected.of(status, response.body, headers))
        elif status >= 300:  # the client will follow it with a request of its own
            exchange.redirect()
            break
        elif (reading := request.protocol.read(response.body)).failure:
            failure = _error(502, reading.failure)
            relay.retry(Rejected(200, reading.failure))
        else:
            if wrong := exchange.answer(reading, headers.get("content-type", "application/json")):
                response = _error(400, wrong)
            break
    relay.succeed()
    return sender.respond(response)


def _give_up(exchange: Exchange, sender: Sender, failure: Response | Exception) -> Any:
    """Hand the app the last failure, as its client would have met it."""
    exchange.failure = failure
    if isinstance(failure, Exception):
        raise failure
    if exchange.gives_id and failure.status in (400, 404):
        replayed = (each for each in exchange.call.exchanges if each.status is Status.REPLAYED)
        exchange.names_expired_id = any(each.gives_id for each in replayed)
    exchange.fail(Rejected.of(failure.status, failure.body))
    return sender.respond(Response(failure.status, failure.headers | _FINAL, failure.body))


def _error(status: int, message: str) -> Response:
    body = {"type": "error", "error": {"type": "evalpipe", "code": status, "message": message}}
    return Response(status, {"content-type": "application/json"} | _FINAL, dumps(body))


class StreamRecorder:
    """A recorder of a live stream's pieces as the app reads them, which ends its exchange."""

    def __init__(
        self, exchange: Exchange, request: Recognised, relay: Relay, headers: dict[str, str]
    ) -> None:
        self.exchange = exchange
        self.request = request
        self.relay = relay
        self.content_type = headers.get("content-type", "text/event-stream")
        self.pieces: list[bytes] = []
        self.is_exhausted = False
        self.error: Exception | None = None
        self._unended = [contextvars.copy_context()]
        exchange.close_stream = self.end
        exchange.free_place = relay.succeed
        exchange.stop_waiting()
        if exchange.call.row is None:  # no call's end would close it, if the app did not
            relay.succeed()

    def end(self) -> None:
        """The app has closed the stream, or has returned without doing so."""
        try:
            context = self._unended.pop()
        except IndexError:
            return
        self.exchange.close_stream = self.exchange.free_place = None
        reading = self.request.protocol.read(b"".join(self.pieces), not self.is_exhausted)
        if not reading.is_whole and not reading.failure:
            if self.error:
                reading.failure = f"the stream broke: {self.error!r}"
            elif self.is_exhausted and reading.events:
                reading.failure = "the stream ended before the reply did"
        try:
            context.run(self.exchange.answer, reading, self.content_type)
        finally:
            self.relay.succeed()
