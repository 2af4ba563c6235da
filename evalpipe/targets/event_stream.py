"""Reads a service's streamed reply, as server-sent events or as lines of JSON, into its text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evalpipe.core.errors import RowError
from evalpipe.core.paths import NoMatch, RowPath
from evalpipe.core.values import loads, preview

_LINE_END = re.compile(rb"\r\n|\n|\r(?!\Z)")
_FIELD = re.compile(r"(data|event|id|retry|)(?::[ ]?(.*))?", re.DOTALL)
_DONE = "[DONE]"


@dataclass(frozen=True)
class StreamFormat:
    """Where each event has its text (None: all of its data), and what the last one says."""

    text: RowPath | None
    done: str | None


class EventStream:
    """One reply, fed as its bytes come. `on_text` is called at the first text."""

    def __init__(self, form: StreamFormat, on_text: Callable[[], None]) -> None:
        self.form = form
        self.on_text = on_text
        self._texts: list[str] = []
        self._unread = b""
        self._data: list[str] = []
        self._name = ""
        self._missed: NoMatch | None = None
        self._has_found = False
        self._awaited = form.done

    def feed(self, piece: bytes) -> None:
        *lines, self._unread = _LINE_END.split(self._unread + piece)
        for line in lines:
            self._read_line(line)

    def text(self) -> str:
        """Call this once the reply has ended."""
        if self._unread.strip():
            self._read_line(self._unread.rstrip(b"\r"))
            if self._data and not self.form.text and self._data != [self.form.done or _DONE]:
                raise RowError("the stream broke off in the middle of an event")
        self._end_event()
        if self._awaited:
            raise RowError(f"the stream ended before {self._awaited}")
        if self.form.text and not self._has_found:
            why = self._missed or "It has no events."
            raise NoMatch(f'the stream has nothing at "{self.form.text.text}". {why}')
        return "".join(self._texts)

    def _read_line(self, data: bytes) -> None:
        try:
            line = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RowError(f"the stream is not UTF-8, or broke off: {error}") from None
        if not line:
            self._end_event()
        elif not (field := _FIELD.fullmatch(line)):
            if not self.form.text:
                raise RowError(f"the stream has a line that is no event: {preview(line)}")
            self._read_data(line)
        elif field[1] == "data":
            self._data.append(field[2] or "")
        elif field[1] == "event":
            self._name = field[2] or ""

    def _end_event(self) -> None:
        data = "\n".join(self._data)
        name = self._name
        has_data = bool(self._data)
        self._data = []
        self._name = ""
        if name == "error":
            raise RowError(f"the stream reports an error: {preview(data, 300)}")
        if name and name == self.form.done:
            self._awaited = None
        elif has_data:
            self._read_data(data)

    def _read_data(self, data: str) -> None:
        if data in (_DONE, self.form.done):
            self._awaited = None
        elif not self.form.text:
            self._add(data)
        elif data.strip():
            try:
                event = loads(data)
            except ValueError:
                raise RowError(
                    f"the stream has an event that is no JSON: {preview(data)}"
                ) from None
            self._check(event)
            self._take_text(event, self.form.text)

    def _check(self, event: Any) -> None:
        if not isinstance(event, dict):
            return
        if event.get("error") or event.get("type") == "error":
            raise RowError(f"the stream reports an error: {preview(event, 300)}")
        choices = event.get("choices")
        if not self.form.done and choices and "finish_reason" in choices[0]:
            self._awaited = None if choices[0]["finish_reason"] else "its finish_reason"

    def _take_text(self, event: Any, path: RowPath) -> None:
        try:
            text = path.follow(event)
        except NoMatch as error:
            self._missed = self._missed or error
            return
        if not isinstance(text, str | None):
            raise NoMatch(f'the stream has no text at "{path.text}", but {preview(text)}')
        self._has_found = True
        self._add(text or "")

    def _add(self, text: str) -> None:
        if text and not self._texts:
            self.on_text()
        if text:
            self._texts.append(text)
