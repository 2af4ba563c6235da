"""The one strict reading of a judge's reply. What is not plainly a verdict is an error."""

import json
import re
from collections.abc import Collection
from typing import Any

from evalpipe.core.values import preview

Verdict = dict[str, Any]

_THOUGHT = re.compile(r"\A.*</think(?:ing)?>", re.DOTALL)
_OBJECT_START = re.compile(r'\{\s*"')
_STATED = re.compile(r"\b(?:verdict|label|score|rating)(?: is)?[\s:=*\"']+([\w-]+)", re.IGNORECASE)
_DECORATION = " \t\r\n.!*`\"'()[]。"
_MOST_STARTS = 200


class Unreadable(ValueError):
    """The reply is no verdict. The message says why, to the judge and to the user."""


def _no_repeats(pairs: list[tuple[str, Any]]) -> Verdict:
    verdict = dict(pairs)
    if len(verdict) < len(pairs):
        raise Unreadable("it gives a key twice")
    return verdict


_decode = json.JSONDecoder(object_pairs_hook=_no_repeats, strict=False).raw_decode


def parse(reply: str, labels: Collection[str] = ()) -> Verdict:
    """The reply's one JSON object; or, where the whole reply is one of `labels`, that label."""
    text = reply.strip()
    if not text.startswith("{"):
        text = _THOUGHT.sub("", text).strip()
    objects: list[Verdict] = []
    position = 0
    around = ""
    while (start := _OBJECT_START.search(text, position)) and len(objects) < _MOST_STARTS:
        around += f"{text[position : start.start()]}\n"
        try:
            verdict, position = _decode(text, start.start())
        except (json.JSONDecodeError, RecursionError):
            raise Unreadable("its JSON is broken") from None
        objects.append(verdict)
    if objects and all(other == objects[0] for other in objects):
        _check_is_its_own(objects[0], around, text[position:], labels)
        return dict(objects[0])
    if objects:
        raise Unreadable("it holds several verdicts")
    if label := _among(text, labels) or _among(text.strip(_DECORATION), labels):
        return {"label": label}
    raise Unreadable("it holds no JSON object")


def _check_is_its_own(verdict: Verdict, before: str, after: str, labels: Collection[str]) -> None:
    """A judge may quote an object from the text under test, and give its verdict in words."""
    if not after and before.isspace():
        return
    lead = before.removesuffix("\n").rpartition("\n")[2].strip(" `")
    if lead and not lead.endswith((":", ".", "json")):
        raise Unreadable("its JSON stands inside a sentence")
    if re.match(r"[`\"']?(,| +[a-z])", after):
        raise Unreadable("its JSON stands inside a sentence")
    own = str(verdict.get("label", verdict.get("score"))).casefold()
    others = [re.escape(label) for label in labels if label.casefold() != own]
    stated = _STATED.findall(f"{before}\n{after}")
    is_contradicted = any(
        word.casefold() != own and (word.isdecimal() or _among(word, labels)) for word in stated
    )
    if is_contradicted or (others and re.search(rf"\b({'|'.join(others)})\b", after, re.I)):
        raise Unreadable("it holds several verdicts")


def _among(text: str, labels: Collection[str]) -> str | None:
    if text in labels:
        return text
    alike = [label for label in labels if label.casefold() == text.casefold()]
    return alike[0] if len(alike) == 1 else None


def part(verdict: Any, key: str, kind: Any) -> Any:
    """What a verdict has under a key, which must be of this type."""
    if not isinstance(verdict, dict) or verdict.get(key) is None:
        raise Unreadable(f'it has no "{key}"')
    if not isinstance(verdict[key], kind):
        raise Unreadable(f'its "{key}" is {preview(verdict[key], 40)}')
    return verdict[key]


def label_of(verdict: Any, labels: Collection[str]) -> str:
    text = str(part(verdict, "label", str | int | float)).strip()
    if label := _among(text, labels) or _among(text.strip(_DECORATION), labels):
        return label
    raise Unreadable(f'its label "{preview(text, 40)}" is none of: {", ".join(labels)}')


def score_of(verdict: Any, scale: tuple[int, int]) -> int:
    """A whole number on the scale. On a scale to 10, 0.8 could mean either end, so it is none."""
    text = str(part(verdict, "score", str | int | float)).strip().removesuffix(".0")
    if not re.fullmatch(r"-?\d{1,9}", text) or not scale[0] <= int(text) <= scale[1]:
        wanted = f"a whole number from {scale[0]} to {scale[1]}"
        raise Unreadable(f"its score {preview(text, 40)} is not {wanted}")
    return int(text)


def explanation_of(verdict: Verdict) -> str | None:
    found = verdict.get("explanation") or verdict.get("reason")
    return None if found is None else str(found)


def shape(**properties: Any) -> dict[str, Any]:
    """The JSON Schema of an object with exactly these keys, in this order."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def labelled(labels: Collection[str], **first: Any) -> dict[str, Any]:
    """The explanation comes first, so that the label can follow from it."""
    choice = {"type": "string", "enum": list(labels)}
    return shape(**first, explanation={"type": "string"}, label=choice)


def scaled(scale: tuple[int, int]) -> dict[str, Any]:
    number = {"type": "integer", "minimum": scale[0], "maximum": scale[1]}
    return shape(explanation={"type": "string"}, score=number)


def outline(schema: dict[str, Any]) -> str:
    """A schema as a short example, for the end of a prompt."""
    if "enum" in schema:
        return " | ".join(json.dumps(label, ensure_ascii=False) for label in schema["enum"])
    if "properties" in schema:
        members = (f'"{key}": {outline(value)}' for key, value in schema["properties"].items())
        return f"{{{', '.join(members)}}}"
    if "items" in schema:
        return f"[{outline(schema['items'])}, ...]"
    return f"<{schema['minimum']} to {schema['maximum']}>" if "minimum" in schema else '"..."'
