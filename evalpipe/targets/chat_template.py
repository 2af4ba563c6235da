"""The messages of a prompt target, as templates that a row fills."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalpipe.core.errors import RowError, UsageError, suggest
from evalpipe.core.messages import UnknownShape
from evalpipe.core.template import Template
from evalpipe.core.transcripts import as_chat, messages_in
from evalpipe.core.values import preview, unpacked
from evalpipe.llm.reply import Message

ROLES = ("system", "developer", "user", "assistant")
LARGEST_IMAGE = 20_000_000

_IMAGE_TYPES = {
    "png": re.compile(rb"\x89PNG"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "gif": re.compile(rb"GIF8"),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_FORMS = '{role: user, content: "..."}, {user: "..."}, {image: "{photo}"} or "{history}"'


@dataclass(frozen=True)
class Image:
    """An image in a message: a file, which is looked for in `folders`, or a URL."""

    template: Template
    folders: tuple[Path, ...]

    def sources(self, value: Any) -> list[str | Path]:
        """The URLs and files that a cell names. A blank cell has none."""
        items = unpacked(value)
        return [
            self._source(item) for item in (items if isinstance(items, list) else [items]) if item
        ]

    def parts(self, values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        name = self.template.only_variable
        for source in self.sources(values[name] if name else self.template.fill(values)):
            url = source if isinstance(source, str) else _data_url(source)
            yield {"type": "image_url", "image_url": {"url": url}}

    def _source(self, item: Any) -> str | Path:
        if not isinstance(item, str):
            raise RowError(f"an image should be a file's path or a URL, not {preview(item)}")
        if item.startswith(("http://", "https://", "data:image/")):
            return item
        files = {(folder / item).resolve() for folder in self.folders if (folder / item).is_file()}
        if len(files) != 1:
            raise RowError(
                f'the image "{preview(item)}" is {"in two folders" if files else "not found"}'
            )
        _image_type(file := files.pop())
        return file


def _image_type(file: Path) -> str:
    """By its first bytes, so that a row can't have any other file sent to a provider."""
    if file.stat().st_size > LARGEST_IMAGE:
        raise RowError(f"{file.name} is larger than {LARGEST_IMAGE:,} bytes, which is the limit")
    with file.open("rb") as opened:
        start = opened.read(12)
    for kind, signature in _IMAGE_TYPES.items():
        if signature.match(start):
            return kind
    raise RowError(f"{file.name} is no PNG, JPEG, GIF or WebP image")


def _data_url(file: Path) -> str:
    return f"data:image/{_image_type(file)};base64,{base64.b64encode(file.read_bytes()).decode()}"


@dataclass(frozen=True)
class Written:
    """One message with its role. A user's that is only a slot may hold whole messages."""

    role: str
    content: tuple[Template | Image, ...]

    @property
    def templates(self) -> list[Template]:
        return [part.template if isinstance(part, Image) else part for part in self.content]

    @property
    def lone_slot(self) -> str | None:
        (first, *rest) = self.content
        is_text = self.role == "user" and isinstance(first, Template) and not rest
        return self.templates[0].only_variable if is_text else None

    def messages(self, values: Mapping[str, Any]) -> list[Message]:
        if self.lone_slot and (items := messages_in(values[self.lone_slot])):
            return as_chat(items)
        parts: list[dict[str, Any]] = []
        for part in self.content:
            if isinstance(part, Image):
                parts += part.parts(values)
            else:
                parts.append({"type": "text", "text": part.fill(values)})
        if all(part["type"] == "text" for part in parts):
            return [{"role": self.role, "content": "\n\n".join(part["text"] for part in parts)}]
        return [{"role": self.role, "content": parts}]


@dataclass(frozen=True)
class History:
    """The place of a column of messages. With `is_earlier`, of the turns before this one."""

    name: str
    is_earlier: bool = False

    @property
    def templates(self) -> list[Template]:
        return [Template(f"{{{self.name}}}")]

    def messages(self, values: Mapping[str, Any]) -> list[Message]:
        return values[self.name][:-1] if self.is_earlier else read_history(values[self.name])


def read_history(cell: Any) -> list[Message]:
    """A blank cell is no history."""
    items = messages_in(cell) or unpacked(cell)
    if not items:
        return []
    if not isinstance(items, list):
        raise UnknownShape(f"it should be a list of messages, not {preview(repr(cell))}")
    return as_chat(items)


Part = Written | History


def parts_of(messages: Sequence[Any], folders: tuple[Path, ...]) -> list[Part]:
    """Read a spec's `messages`."""
    parts: list[Part] = []
    for number, item in enumerate(messages):
        try:
            part = _part(item, folders)
        except UsageError as error:
            raise UsageError(
                f"has a bad message {number + 1}: {error}", ("messages", number)
            ) from None
        last = parts[-1] if parts else None
        is_lone_image = isinstance(item, dict) and list(item) == ["image"]
        if is_lone_image and isinstance(last, Written) and last.role == "user":
            assert isinstance(part, Written)
            parts[-1] = Written("user", last.content + part.content)
        else:
            parts.append(part)
    return parts


def _part(item: Any, folders: tuple[Path, ...]) -> Part:
    if isinstance(item, str) and (name := Template(item).only_variable):
        return History(name)
    if not isinstance(item, dict) or not item or None in item.values():
        raise UsageError(f"it should be one of {_FORMS}, with the quotes.")
    short = [key for key in item if key in ROLES]
    role = short[0] if short else item.get("role", "user" if list(item) == ["image"] else None)
    if role not in ROLES:
        raise UsageError(f"it needs a role.{suggest(str(role), ROLES)}")
    known = (role, "image") if short else ("role", "content", "image")
    for key in item.keys() - set(known):
        raise UsageError(f'it has the unknown key "{key}".{suggest(str(key), known)}')
    given = item.get(role if short else "content", [])
    pieces = given if isinstance(given, list) else [given]
    pieces = [*pieces, {"image": item["image"]}] if "image" in item else pieces
    if not pieces:
        raise UsageError("it has no content.")
    return Written(role, tuple(_piece(piece, folders) for piece in pieces))


def _piece(piece: Any, folders: tuple[Path, ...]) -> Template | Image:
    if isinstance(piece, dict) and piece.get("type") in (None, "text", "image_url"):
        image = piece.get("image", piece.get("image_url"))
        image = image.get("url") if isinstance(image, dict) else image
        if isinstance(image, str):
            return Image(Template(image), folders)
        piece = piece.get("text")
    if isinstance(piece, bool) or not isinstance(piece, str | int | float):
        raise UsageError('its content should be a text in quotes, or {image: "..."}.')
    return Template(str(piece))


def with_earlier_turns(parts: list[Part]) -> list[Part]:
    """In a conversation, the turns so far go before the message that holds `{input}`."""
    reads = [
        {re.split(r"[.\[]", name)[0] for each in part.templates for name in each.variables}
        for part in parts
    ]
    if any("messages" in names for names in reads):
        return parts
    asking = [place for place, names in enumerate(reads) if "input" in names]
    if not asking:
        return [*parts, History("messages")]
    return [*parts[: asking[-1]], History("messages", is_earlier=True), *parts[asking[-1] :]]
