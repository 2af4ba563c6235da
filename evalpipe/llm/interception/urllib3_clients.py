"""Wraps requests and boto3, for replies that are not streamed."""

import io
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from evalpipe.core.call import candidate_calls
from evalpipe.core.loop import without_loop
from evalpipe.llm.interception.handling import Response, Sender, handle, owner
from evalpipe.llm.protocols import recognise


def send_with_requests(send: Callable[..., Any], adapter: Any, args: Any, kwargs: Any) -> Any:
    return _send(lambda request: _Requests(send, request, adapter, kwargs), send, args, kwargs)


def send_with_botocore(send: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return _send(lambda request: _Botocore(send, request), send, args, kwargs)


def _send(sender: Callable[[Any], Sender], send: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if len(args) == 1 and args[0].method == "POST" and candidate_calls():
        recognised = recognise(urlsplit(args[0].url).path, as_bytes(args[0].body))
        if recognised and not recognised.is_stream and (call := owner()):
            return without_loop(handle(call, recognised, sender(args[0])))
    return send(*args, **kwargs)


def as_bytes(body: Any) -> bytes:
    """A request's body, unless it is a file or the like."""
    if isinstance(body, str):
        return body.encode()
    return bytes(body) if isinstance(body, bytes | bytearray) else b""


class _Urllib3(Sender):
    """What the senders of the libraries built on urllib3 share."""

    def __init__(self, send: Callable[..., Any], request: Any) -> None:
        self.url = request.url
        self.headers = {name.lower(): value for name, value in request.headers.items()}
        self.data = as_bytes(request.body)
        self._send = send
        self._request = request
        self._response: Any = None

    async def read(self) -> bytes:
        return bytes(self._response.content)

    def _raw(self, response: Response) -> Any:
        import urllib3

        headers = response.headers | {"content-length": str(len(response.body))}
        body = io.BytesIO(response.body)
        return urllib3.HTTPResponse(body, headers, response.status, preload_content=False)


class _Requests(_Urllib3):
    """A sender for requests."""

    def __init__(self, send: Callable[..., Any], request: Any, adapter: Any, options: Any) -> None:
        import requests

        super().__init__(send, request)
        self.timeouts = (requests.ReadTimeout,)
        self.connection_errors = (
            requests.ConnectionError,
            requests.exceptions.ChunkedEncodingError,
        )
        self._adapter = adapter
        self._options = options

    async def send(self, timeout: float | None) -> tuple[int, Mapping[str, str]]:
        options = self._options | {"timeout": self._options.get("timeout") or timeout}
        self._response = self._send(self._request, **options)
        return self._response.status_code, self._response.headers

    def respond(self, response: Response) -> Any:
        return self._adapter.build_response(self._request, self._raw(response))


class _Botocore(_Urllib3):
    """A sender for boto3."""

    def __init__(self, send: Callable[..., Any], request: Any) -> None:
        from botocore import exceptions

        super().__init__(send, request)
        self.timeouts = (exceptions.ReadTimeoutError,)
        self.connection_errors = (exceptions.ConnectionError, exceptions.HTTPClientError)

    async def send(self, timeout: float | None) -> tuple[int, Mapping[str, str]]:
        self._response = self._send(self._request)
        return self._response.status_code, self._response.headers

    def respond(self, response: Response) -> Any:
        from botocore.awsrequest import AWSResponse

        raw = self._raw(response)
        return AWSResponse(self.url, response.status, raw.headers, raw)
