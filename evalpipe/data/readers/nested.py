"""The rows inside a nested JSON document, and the `records` path that picks them."""

import re
from collections.abc import Iterator
from typing import Any

from evalpipe.core.columns import candidates
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.paths import Step, steps_in
from evalpipe.core.table import Row
from evalpipe.core.values import preview

_DEEPEST_SEARCH = 4


def records_in(document: Any, text: str, place: str) -> Iterator[Any]:
    """Each has the plain fields of the objects around it. A path to a list picks its items."""
    steps, rest = steps_in(text if text.startswith(("$", "[")) else f".{text}")
    if rest:
        message = f'`records` takes keys, [*] and [N], as in "data[*].rows[*]", and not "{rest}".'
        raise UsageError(message, ("records",))
    return _walk(document, steps, {}, place)


def _walk(value: Any, steps: list[Step], outer: Row, place: str) -> Iterator[Any]:
    if not steps:
        for item in value if isinstance(value, list) else [value]:
            yield _merged(outer, item if isinstance(item, dict) else {"input": item})
        return
    step, rest = steps[0], steps[1:]
    if isinstance(step, slice) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _walk(item, rest, outer, f"{place}[{index}]")
    elif isinstance(step, slice) and isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, rest, _merged(outer, {"key": key}), f"{place}.{key}")
    elif isinstance(step, str) and isinstance(value, dict) and step in value:
        own = {key: item for key, item in value.items() if key != step and _is_plain(item)}
        yield from _walk(value[step] or [], rest, _merged(outer, own), f"{place}.{step}")
    elif isinstance(step, int) and isinstance(value, list) and -len(value) <= step < len(value):
        yield from _walk(value[step], rest, outer, f"{place}[{step}]")
    else:
        raise UsageError(f"{place} {_why_not(step, value)}", ("records",))


def _why_not(step: Step, value: Any) -> str:
    if isinstance(step, str) and isinstance(value, dict):
        return f'has no "{step}", which `records` names.{suggest(step, value)}'
    if isinstance(step, str) and isinstance(value, list):
        return f'is a list, so `records` needs [*] before "{step}".'
    return f"is {preview(repr(value), 40)}, where `records` expects more."


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, list | dict) for item in items)


def _merged(outer: Row, inner: Row) -> Row:
    """Where both have a name, the outer value stays as `parent_NAME`."""
    merged = dict(inner)
    for name, value in outer.items():
        while name in merged:
            name = f"parent_{name}"
        merged[name] = value
    return merged


def path_to_questions(value: Any, depth: int = 0) -> str | None:
    """If a row has no input, the path from it to a list of objects that have one."""
    if not isinstance(value, dict) or depth > _DEEPEST_SEARCH:
        return None
    if candidates("input", value):
        return "" if depth else None
    for key, item in value.items():
        first, each = (item[0], "[*]") if isinstance(item, list) and item else (item, "")
        inner = path_to_questions(first, depth + 1)
        if inner is not None and (each or inner):
            return (f".{key}" if re.fullmatch(r"[^.\[\]*]+", key) else f"['{key}']") + each + inner
    return None
