"""One HTTP request on the engine's loop, over connections that are kept open."""

import atexit
import codecs
import json
import os
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, lru_cache
from typing import Any, Literal
from urllib.parse import urlsplit

from evalpipe.core.errors import RowError
from evalpipe.core.loop import ENGINE
from evalpipe.llm.failures import Rejected, Unsent
from evalpipe.llm.settings import LOOPBACK

Route = Literal["chat/completions", "embeddings"]
Json = dict[str, Any]
OnHeaders = Callable[[Mapping[str, str]], None]


def connections() -> Any:
    return _connections_of(os.getpid())  # a forked child must not use its parent's


@cache
def _connections_of(process: int) -> Any:
    import aiohttp

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )

    @atexit.register
    def close() -> None:
        if os.getpid() == process:
            ENGINE.submit(session.close()).exception(timeout=2)

    return session


@lru_cache(64)
def _proxy(url: str) -> str | None:
    parts = urlsplit(url)
    return _proxy_of_host(parts.scheme, parts.hostname or "")


@cache
def _proxy_of_host(scheme: str, host: str) -> str | None:
    local = host in LOOPBACK or urllib.request.proxy_bypass(host)
    return None if local else urllib.request.getproxies().get(scheme)


async def fetch(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: Any,
    on_headers: OnHeaders | None = None,
    on_piece: Callable[[bytes], None] | None = None,
    is_once_only: bool = False,
) -> bytes:
    """The body of a 2xx reply, in UTF-8. Redirects are not followed: headers may hold secrets.

    With `on_piece`, that is given the body as it comes instead.
    """
    import aiohttp

    options: Json = {"proxy": _proxy(url), "allow_redirects": False}
    if is_once_only:
        options["middlewares"] = (_never_again,)
    try:
        async with connections().request(
            method, url, headers=headers, data=body, **options
        ) as reply:
            if on_headers and reply.status < 300:
                on_headers(reply.headers)
            if on_piece and reply.status < 300:
                return await _streamed(reply, on_piece)
            data: bytes = await reply.read()
    except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
        kind = Unsent if isinstance(error, aiohttp.ClientConnectorError) else Rejected
        raise kind(0, f"no reply from {urlsplit(url).hostname}: {error}") from None
    if reply.status >= 300 and (moved := reply.headers.get("location")):
        raise Rejected(reply.status, f"redirected to {moved}", reply.headers)
    if reply.status >= 300:
        raise Rejected.of(reply.status, data, reply.headers)
    return _as_utf8(data, reply.charset)


async def _streamed(reply: Any, on_piece: Callable[[bytes], None]) -> bytes:
    import aiohttp

    try:
        async for piece in reply.content.iter_any():
            on_piece(piece)
    except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
        raise RowError("the stream broke: the connection was lost before its end") from None
    return b""


async def _never_again(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """aiohttp would itself repeat a GET or a PUT whose connection drops."""
    import aiohttp

    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except aiohttp.ClientConnectionError as error:
        raise Rejected(0, f"no reply from {request.url.host}: {error}") from None


def _as_utf8(data: bytes, charset: str | None) -> bytes:
    charset = charset or json.detect_encoding(data)
    if charset.lower() != "utf-8":
        try:
            data = data.decode(charset).encode()
        except (LookupError, UnicodeError) as error:
            raise RowError(f"the reply can't be read as {charset}: {error}") from None
    return data.removeprefix(codecs.BOM_UTF8)
