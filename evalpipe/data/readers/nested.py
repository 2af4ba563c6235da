"""The rows inside a nested JSON document, and the `records` path that picks them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from evalpipe.core.columns import candidates
from evalpipe.core.errors import suggest
from evalpipe.core.paths import Step, steps_in
from evalpipe.core.table import Row
from evalpipe.core.values import preview
from evalpipe.data.readers.advice import Advice, ReadError

_DEEPEST_SEARCH = 4
_MOST_PATHS = 10
"""How many paths a message offers."""


def records_in(document: Any, text: str, place: str) -> Iterator[Any]:
    """The rows at the path `text`, each with the plain fields of the objects around it.

    A path to a list picks its items.
    """
    steps, rest = steps_in(text if text.startswith(("$", "[")) else f".{text}")
    if rest:
        raise ReadError(
            Advice('{} takes keys, [*] and [N], as in "data[*].rows[*]",', "records"),
            f'and not "{rest}".',
            key=("records",),
        )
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
        raise ReadError(place, *_why_not(step, value), key=("records",))


def _why_not(step: Step, value: Any) -> list[str | Advice]:
    if isinstance(step, str) and isinstance(value, dict):
        return [f'has no "{step}",', Advice("which {} names." + suggest(step, value), "records")]
    if isinstance(step, str) and isinstance(value, list):
        return [Advice("is a list, so {} needs [*] before", "records"), f'"{step}".']
    return [f"is {preview(repr(value), 40)},", Advice("where {} expects more.", "records")]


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


def paths_to_questions(row: Any) -> list[str]:
    """If a row has no input, the paths from it to lists of objects that have one."""
    if not isinstance(row, dict) or candidates("input", row):
        return []
    return list(islice(_paths_from(row, 1), _MOST_PATHS))


def _paths_from(holder: dict[str, Any], depth: int) -> Iterator[str]:
    if depth > _DEEPEST_SEARCH:
        return
    for key, item in holder.items():
        is_list = isinstance(item, list) and bool(item)
        first = item[0] if is_list else item
        if not isinstance(first, dict):
            continue
        step = step_to(key) + ("[*]" if is_list else "")
        if not candidates("input", first):
            yield from (step + rest for rest in _paths_from(first, depth + 1))
        elif is_list:
            yield step


def step_to(key: str) -> str:
    """The step of a path that picks this key."""
    return f".{key}" if re.fullmatch(r"[^.\[\]*]+", key) else f"['{key}']"


def choose_records(text: str, paths: Sequence[str]) -> Advice:
    """Advice to set `records` to one of these paths."""
    return Advice(text, "records", *(path.removeprefix(".") for path in paths[:_MOST_PATHS]))
