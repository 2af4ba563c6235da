"""Rows, outputs and scores are plain JSON values. This is how they get there and back."""

import ast
import dataclasses
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import msgspec
import xxhash

loads = msgspec.json.Decoder().decode

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_ARRAY = re.compile(rf"\[(?:(?:{_QUOTED})\s+)++(?:{_QUOTED})\]")


def _simpler(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterator):
        return list(value)
    if isinstance(value, PurePath):
        return str(value)
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(
        f"{type(value).__name__} is not JSON-like: use text, numbers, lists, dicts, "
        "dataclasses or pydantic models"
    )


_encode = msgspec.json.Encoder(enc_hook=_simpler).encode


def dumps(value: Any) -> bytes:
    """`value` as JSON. NaN becomes null, and text that UTF-8 can't encode is escaped."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_escaped(value))


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, Mapping):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_escaped(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return _escaped(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _escaped(dataclasses.asdict(value))
    return _escaped(value.model_dump()) if hasattr(value, "model_dump") else value


def plain(value: Any) -> Any:
    """`value` as it would be after being stored and read again."""
    return loads(dumps(value))


def digest(value: Any) -> str:
    """A hash of a JSON-like value that is the same in every process."""
    return xxhash.xxh3_128_hexdigest(dumps(value))


def as_text(value: Any) -> str:
    """`value` for a reader: text as it is, a list of texts as paragraphs, anything else as JSON."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return msgspec.json.format(dumps(value), indent=0).decode()


def composed(text: str) -> str:
    """The same text whether an accent was typed with its letter or after it."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def as_label(value: Any) -> str:
    """One text for 1, 1.0, "1" and "1.0", and one for true and "TRUE", since cells are text."""
    text = as_text(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if text.endswith(".0") and text[:-2].removeprefix("-").isdecimal():
        return text[:-2]
    return text.lower() if text.lower() in ("true", "false") else composed(text)


def unpacked(value: Any) -> Any:
    """The list or dict that a cell spells, as JSON, Python or numpy writes it. Else the value."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return value
    try:
        return loads(text)
    except (ValueError, RecursionError):
        pass
    if _NUMPY_ARRAY.fullmatch(text):  # Python would join its texts into one
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"
    text = re.sub(rf"np\.\w+\(({_QUOTED}|[-\d.e]+)\)", r"\1", text) if "np." in text else text
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(text)
        return plain(literal) if isinstance(literal, list | dict) else value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def preview(value: Any, width: int = 80) -> str:
    """The start of `value` on one line, for a message."""
    text = " ".join(as_text(value)[: width * 4].split())
    return text if len(text) <= width else text[: width - 1] + "…"
