"""The app's server. It listens on loopback, and answers only requests that carry its token."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from aiohttp import web

from evalpipe.core.errors import UsageError
from evalpipe.core.values import dumps, loads
from evalpipe.ui.labelling import Labelling
from evalpipe.ui.pages import Pages
from evalpipe.ui.runs import Runs

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_WRONG_TOKEN = (
    "The app's address has changed, as it does at every start, or part of it is missing. "
    "Open the whole address that `evalpipe ui` printed."
)
_LONGEST_ADDRESS = 65_536
"""Room for the ids of a sweep of a thousand runs."""


def serve(outputs: Path, port: int, announce: Callable[[str], None]) -> None:
    """Until it is interrupted. `announce` is given the address, once that can be opened."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UsageError(f"The port {port} can't be used: {error.strerror}.") from None
    port = listener.getsockname()[1]
    token = secrets.token_urlsafe(24)

    async def run() -> None:
        app = _application(outputs, port, token)
        runner = web.AppRunner(app, access_log=None, max_line_size=_LONGEST_ADDRESS)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        announce(f"http://127.0.0.1:{port}/?token={token}")
        await asyncio.Event().wait()

    asyncio.run(run())


def _application(outputs: Path, port: int, token: str) -> web.Application:
    runs = Runs(outputs)
    labelling = Labelling(runs)
    pages = Pages(runs, labelling, token)
    app = web.Application(middlewares=[_guard(port, token)])
    app.add_routes(
        [
            web.get("/", _handler(pages.index)),
            web.get("/runs", _handler(pages.report)),
            web.get("/label", _handler(pages.queue)),
            web.get("/api/rows", _handler(pages.rows)),
            web.get("/api/queue", _handler(labelling.next_in_queue)),
            web.get("/api/agreement", _handler(labelling.agreement)),
            web.get("/api/labels", _handler(labelling.of_sample)),
            web.post("/api/labels", _handler(labelling.add)),
            web.post("/api/undo", _handler(labelling.undo)),
        ]
    )
    return app


def _guard(port: int, token: str) -> Any:
    """Checks Host against DNS rebinding, Origin against other sites' scripts, and the token."""
    hosts = (f"127.0.0.1:{port}", f"localhost:{port}")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host")
        if host not in hosts or request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="This app answers only its own pages, at 127.0.0.1.")
        given = request.query.get("token", "").encode(errors="replace")
        if not secrets.compare_digest(given, token.encode()):
            raise web.HTTPForbidden(text=_WRONG_TOKEN)
        return await handler(request)

    return guard


def _handler(answer: Callable[[Any], Any]) -> Handler:
    """`answer` is given the query, or a POST's JSON. It gives a page, or something for JSON."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            given = loads(await request.read()) if request.method == "POST" else request.query
            found = await asyncio.to_thread(answer, given)
        except (ValueError, LookupError) as error:
            return web.Response(status=400, text=str(error), headers=_HEADERS)
        except OSError as error:
            return web.Response(status=500, text=error.strerror or str(error), headers=_HEADERS)
        if isinstance(found, str):
            return web.Response(text=found, content_type="text/html", headers=_HEADERS)
        return web.Response(body=dumps(found), content_type="application/json", headers=_HEADERS)

    return handle
