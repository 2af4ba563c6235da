"""Puts the wrappers on each HTTP library, once the app has imported it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

import wrapt

from evalpipe.core.call import candidate_calls
from evalpipe.core.values import dumps
from evalpipe.llm.call_requests import count_unseen
from evalpipe.llm.interception import httpx_clients, urllib3_clients
from evalpipe.llm.protocols import is_bedrock_route, is_model_route, recognise


def _use_aiohttp(decide: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Async google-genai prefers aiohttp where that is installed. In a run it gets httpx."""
    return False if candidate_calls() else decide(*args, **kwargs)


def _notice(send: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """A model request that gets this far is neither replayed nor measured, and so costs unknown."""
    calls = candidate_calls()
    if calls and len(args) >= 2 and str(args[0]).upper() == "POST":
        path = urlsplit(str(args[1])).path
        if is_bedrock_route(path) or (
            is_model_route(path) and recognise(path, _body(args, kwargs))
        ):
            for call in calls:
                count_unseen(call)
    return send(*args, **kwargs)


def _body(args: Any, kwargs: Any) -> bytes:
    if kwargs.get("json") is not None:
        return dumps(kwargs["json"])
    body = args[2] if len(args) > 2 else kwargs.get("body") or kwargs.get("data")
    return urllib3_clients.as_bytes(body)


_SYNC = httpx_clients.handle_request
_ASYNC = httpx_clients.handle_async_request
_WRAPPERS: list[tuple[str, str, Callable[..., Any]]] = [
    ("httpx", "HTTPTransport.handle_request", _SYNC),
    ("httpx", "AsyncHTTPTransport.handle_async_request", _ASYNC),
    ("httpx2", "HTTPTransport.handle_request", _SYNC),
    ("httpx2", "AsyncHTTPTransport.handle_async_request", _ASYNC),
    (
        "litellm.llms.custom_httpx.aiohttp_transport",
        "LiteLLMAiohttpTransport.handle_async_request",
        _ASYNC,
    ),
    *(
        (f"{home}httpx_aiohttp.transport", "AiohttpTransport.handle_async_request", _ASYNC)
        for home in ("", "openai._vendor.", "anthropic._vendor.")
    ),
    ("google.genai._api_client", "BaseApiClient._use_aiohttp", _use_aiohttp),
    ("requests.adapters", "HTTPAdapter.send", urllib3_clients.send_with_requests),
    ("botocore.httpsession", "URLLib3Session.send", urllib3_clients.send_with_botocore),
    ("http.client", "HTTPConnection.request", _notice),
    ("urllib3.connection", "HTTPConnection.request", _notice),
    ("aiohttp.client", "ClientSession._request", _notice),
]


@cache
def intercept_requests() -> None:
    """The wrappers stay for the life of the process, and do nothing outside a run."""
    for module, method, wrapper in _WRAPPERS:
        wrapt.register_post_import_hook(partial(_wrap, method, wrapper), module)


def _wrap(method: str, wrapper: Callable[..., Any], module: Any) -> None:
    owner, _, name = method.partition(".")
    if hasattr(getattr(module, owner, None), name):  # if not, `_notice` still sees the requests
        wrapt.wrap_function_wrapper(module, method, wrapper)
