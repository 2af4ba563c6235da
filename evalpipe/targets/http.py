"""The target that calls a service over HTTP."""

import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from evalpipe.core.call import CALL, Usage
from evalpipe.core.columns import candidates
from evalpipe.core.errors import RowError, UsageError
from evalpipe.core.fields import Field
from evalpipe.core.paths import NoMatch, RowPath, parse_path
from evalpipe.core.secrets import without_credentials
from evalpipe.core.target import Target
from evalpipe.core.template import Template
from evalpipe.core.values import as_text, dumps, loads, unpacked
from evalpipe.llm.channel import Channel
from evalpipe.llm.session import Session
from evalpipe.llm.transports.http import fetch
from evalpipe.targets.event_stream import EventStream, StreamFormat

_BARE_SLOT = re.compile(r"""("(?:[^"\\]|\\.)*")|\{\{\s*[\w.\[\]*]+\s*\}\}|\{[\w.\[\]*]+\}""")


@dataclass(frozen=True)
class ServiceCall:
    """The function of an http target."""

    url: str
    method: str
    headers: Mapping[str, str]
    body: Any
    output: str | None
    stream: StreamFormat | None
    concurrency: int | None
    rpm: float | None

    def channel(self, session: Session) -> Channel:
        if "http" not in session.clients:
            host = urlsplit(self.url).hostname or ""
            limits = (self.concurrency, self.rpm, None)
            hint = "Check target.http.headers."
            session.clients["http"] = session.channel(f"the service at {host}", host, limits, hint)
        channel: Channel = session.clients["http"]
        return channel

    @property
    def identity(self) -> list[Any]:
        """All that can change the replies. Rotating a credential changes none."""
        url = without_credentials(self.url)
        headers = without_credentials(dict(self.headers))
        stream = self.stream and [self.stream.text and self.stream.text.text, self.stream.done]
        return [url, self.method, headers, self.body, self.output, stream]

    async def __call__(self, /, **values: Any) -> Any:
        call = CALL.get()
        assert call
        call.session.check_sending()
        values.setdefault("session", str(uuid.uuid4()))
        values.setdefault("messages", [{"role": "user", "content": as_text(values.get("input"))}])
        url = Template(self.url).fill({k: quote(as_text(v), safe="") for k, v in values.items()})
        headers = {name: Template(text).fill(values) for name, text in self.headers.items()}
        if any(mark in text for text in headers.values() for mark in "\r\n\0"):
            raise RowError("a value with a line break can't be sent in a header")
        body = self._body(values, headers)
        channel = self.channel(call.session)
        is_turn = call.dialogue is not None  # which the service may already have acted on

        async def send() -> bytes | str:
            request = partial(fetch, self.method, url, headers, body, is_once_only=is_turn)
            if not self.stream:
                return await request(on_headers=_refuse_events)
            events = EventStream(self.stream, call.note_first_token)
            await request(on_piece=events.feed)
            return events.text()

        call.count_requests(opened=1)
        try:
            async with channel.limiter:
                reply = await channel.request(call, send, is_once_only=is_turn)
        finally:
            call.count_requests(opened=-1)
        call.add_usage(Usage.unknown())
        call.session.ledger.pay_unknown(call.stage)
        return reply if isinstance(reply, str) else self._output(reply)

    def _output(self, data: bytes) -> Any:
        try:
            reply = loads(data)
        except ValueError:
            reply = None
        if not isinstance(reply, dict | list | str):
            reply = _decoded(data)
        try:
            return reply_path(self.output).follow(reply) if self.output else reply
        except NoMatch as error:
            raise NoMatch(f'the reply has nothing at "{self.output}". {error}') from None

    def _body(self, values: dict[str, Any], headers: dict[str, str]) -> bytes | None:
        if self.body is None:
            return None
        body = _filled(self.body, values)
        kind = next((text for name, text in headers.items() if name.lower() == "content-type"), "")
        if not kind:
            is_text = isinstance(body, str)
            headers["Content-Type"] = "text/plain; charset=utf-8" if is_text else "application/json"
        if "urlencoded" in kind and isinstance(body, dict):
            return urlencode({name: as_text(value) for name, value in body.items()}).encode()
        return body.encode() if isinstance(body, str) and "json" not in kind else dumps(body)


class ServiceTarget(Target):
    """An http target. A row that has no `session` or `messages` is given them."""

    def for_rows(self, columns: Collection[str]) -> Target:
        given = {*self.inputs, *self.params}
        made = {name for name in ("session", "messages") if not candidates(name, columns)} - given
        fields = {field.name: field for field in self.fields}
        if "messages" in made & fields.keys():
            fields.setdefault("input", Field("input"))
        return replace(
            self, fields=tuple(each for each in fields.values() if each.name not in made)
        )


def _refuse_events(headers: Mapping[str, str]) -> None:
    if headers.get("content-type", "").startswith("text/event-stream"):
        raise NoMatch("the service streams its reply. Say where its text is: stream: {text: PATH}")


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise RowError(f"the reply is not UTF-8, and declares no charset: {error}") from None


def reply_path(text: str) -> RowPath:
    steps = text.removeprefix("$")
    dot = "" if steps[:1] in (".", "[", "") else "."
    path = parse_path(f"reply{dot}{steps}", ["reply"])
    return RowPath(text, path.column, path.steps, path.rest)


def _filled(body: Any, values: dict[str, Any]) -> Any:
    """Only a body's texts are filled, so no value can add a field. A lone slot keeps its type."""
    if isinstance(body, dict):
        return {name: _filled(item, values) for name, item in body.items()}
    if isinstance(body, list):
        return [_filled(item, values) for item in body]
    if not isinstance(body, str):
        return body
    name = Template(body).only_variable
    return values[name] if name else Template(body).fill(values)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _body_of(http: Mapping[str, Any]) -> Any:
    """The body as a structure, if it is JSON text. There a slot may stand without quotes."""
    body = unpacked(http["body"])
    kinds = [text for name, text in http["headers"].items() if name.lower() == "content-type"]
    if not isinstance(body, str) or not re.match(r'\s*(\{\s*"|\[\s*["{])', body):
        return body
    if kinds and "json" not in kinds[0]:
        return body
    try:
        return loads(_BARE_SLOT.sub(lambda match: match[1] or f'"{match[0]}"', body))
    except ValueError as error:
        message = f"has a body that starts as JSON and is none ({error})."
        raise UsageError(message, ("http", "body")) from None


def http_target(http: Mapping[str, Any], is_conversation: bool, **options: Any) -> Target:
    """`http` has the url, method, headers, body, output and stream of a spec."""
    url = http["url"]
    method = http["method"].upper()
    body = _body_of(http)
    if urlsplit(url).scheme not in ("http", "https") or "{" in urlsplit(url).netloc:
        message = "needs a url that starts with http:// or https:// and a fixed host."
        raise UsageError(message, ("http", "url"))
    if body is None and method != "GET" and not Template(url).variables:
        names = ("input", "session", "messages") if is_conversation else ("input",)
        body = {name: f"{{{name}}}" for name in names}
    if http["output"]:
        reply_path(http["output"])
    stream = None
    if (given := http["stream"]) is not None:
        stream = StreamFormat(reply_path(given["text"]) if given["text"] else None, given["done"])
    templates = tuple(map(Template, _texts([url, http["headers"], body])))
    slots = dict.fromkeys(name for template in templates for name in template.variables)
    limits = (options.get("concurrency"), options.get("rpm"))
    fn = ServiceCall(url, method, http["headers"], body, http["output"], stream, *limits)
    fields = tuple(map(Field, slots))
    return ServiceTarget(fn, fields, "http", templates=templates, **options)
