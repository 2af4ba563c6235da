"""Wraps the transports of httpx and httpx2, which the providers' SDKs send through."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from evalpipe.core.call import Call, candidate_calls
from evalpipe.core.loop import without_loop
from evalpipe.llm.interception.handling import (
    Response,
    Sender,
    StreamRecorder,
    handle,
    owner,
)
from evalpipe.llm.protocols import Recognised, recognise


def handle_request(send: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    request = args[0] if args else kwargs["request"]
    if not (found := _model_request(request)):
        return send(*args, **kwargs)
    return without_loop(handle(*found, _Httpx(send, request)))


async def handle_async_request(send: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    request = args[0] if args else kwargs["request"]
    if not (found := _model_request(request)):
        return await send(*args, **kwargs)
    return await handle(*found, _AsyncHttpx(send, request))


def _model_request(request: Any) -> tuple[Call, Recognised] | None:
    if request.method != "POST" or not candidate_calls():
        return None
    try:
        data = request.content
    except RuntimeError:  # an upload that is streamed, which no SDK does for a model request
        return None
    if (recognised := recognise(request.url.path, data)) and (call := owner()):
        return call, recognised
    return None


class _Httpx(Sender):
    """A sender for httpx's synchronous client."""

    def __init__(self, send: Callable[..., Any], request: Any) -> None:
        self.library = sys.modules[type(request).__module__.partition(".")[0]]
        self.url = str(request.url)
        self.headers = request.headers
        self.data = request.content
        self.timeouts = (self.library.ReadTimeout, self.library.WriteTimeout)
        self.connection_errors = (self.library.TransportError,)
        self._send = send
        self._request = request
        self._response: Any = None

    async def send(self, timeout: float | None) -> tuple[int, Mapping[str, str]]:
        self._response = self._send(self._limited(timeout))
        return self._response.status_code, self._response.headers

    async def read(self) -> bytes:
        try:
            return bytes(self._response.read())
        finally:
            self._response.close()

    def respond(self, response: Response) -> Any:
        body = self.library.ByteStream(response.body)  # unread, so that the client times it
        return self.library.Response(response.status, headers=response.headers, stream=body)

    def stream(self, headers: dict[str, str], recorder: StreamRecorder) -> Any:
        stream = _stream_type(self.library)(self._response, recorder)
        extensions = self._response.extensions
        return self.library.Response(200, headers=headers, stream=stream, extensions=extensions)

    def _limited(self, timeout: float | None) -> Any:
        """The request, with no longer a wait for the reply than `execution.timeout`."""
        if timeout:
            own = self._request.extensions.get("timeout", {})
            limits = own | {"read": min(own.get("read") or timeout, timeout)}
            self._request.extensions = {**self._request.extensions, "timeout": limits}
        return self._request


class _AsyncHttpx(_Httpx):
    """A sender for httpx's async client."""

    is_async = True

    async def send(self, timeout: float | None) -> tuple[int, Mapping[str, str]]:
        self._response = await self._send(self._limited(timeout))
        return self._response.status_code, self._response.headers

    async def read(self) -> bytes:
        try:
            return bytes(await self._response.aread())
        finally:
            await self._response.aclose()


class _RecordedStream:
    """A response's decoded pieces, each passed on as it comes."""

    def __init__(self, response: Any, recorder: StreamRecorder) -> None:
        self.response = response
        self.recorder = recorder

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            for piece in self.response.iter_bytes():
                self.recorder.pieces.append(piece)
                yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for piece in self.response.aiter_bytes():
                self.recorder.pieces.append(piece)
                yield piece

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Tell the recorder how the stream ended: read to its end, broken, or left."""
        try:
            yield
            self.recorder.is_exhausted = True
        except Exception as error:
            self.recorder.error = error
            raise
        finally:
            self.recorder.end()

    def close(self) -> None:
        self.recorder.end()
        self.response.close()

    async def aclose(self) -> None:
        self.recorder.end()
        await self.response.aclose()


@cache
def _stream_type(library: Any) -> Any:
    """Each library accepts only streams that derive from its own classes."""
    bases = (_RecordedStream, library.SyncByteStream, library.AsyncByteStream)
    return type("RecordedStream", bases, {})
