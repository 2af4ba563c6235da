"""One HTTP request on the engine's loop, over connections that are kept open."""

import atexit
import codecs
import json
import os
import urllib.request
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

from evalpipe.core.errors import RowError
from evalpipe.core.loop import ENGINE
from evalpipe.llm.failures import Rejected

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


@cache
def _proxy(scheme: str, host: str) -> str | None:
    local = host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(host)
    return None if local else urllib.request.getproxies().get(scheme)


async def fetch(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: Any,
    on_headers: OnHeaders | None = None,
) -> bytes:
    """The body of a 2xx reply, in UTF-8. Redirects are not followed: headers may hold secrets."""
    import aiohttp

    parts = urlsplit(url)
    proxy = _proxy(parts.scheme, parts.hostname or "")
    try:
        async with connections().request(
            method, url, headers=headers, data=body, proxy=proxy, allow_redirects=False
        ) as reply:
            data: bytes = await reply.read()
    except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
        raise Rejected(0, f"no reply from {parts.hostname}: {error}") from None
    if reply.status >= 300 and (moved := reply.headers.get("location")):
        raise Rejected(reply.status, f"redirected to {moved}", reply.headers)
    if reply.status >= 300:
        raise Rejected.of(reply.status, data, reply.headers)
    if on_headers:
        on_headers(reply.headers)
    return _as_utf8(data, reply.charset)


def _as_utf8(data: bytes, charset: str | None) -> bytes:
    charset = charset or json.detect_encoding(data)
    if charset.lower() != "utf-8":
        try:
            data = data.decode(charset).encode()
        except (LookupError, UnicodeError) as error:
            raise RowError(f"the reply can't be read as {charset}: {error}") from None
    return data.removeprefix(codecs.BOM_UTF8)
