"""Paths into a row: a column, then JSONPath steps."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from evalpipe.core.columns import find_column
from evalpipe.core.errors import MissingColumn, RowError, UsageError, closest, suggest
from evalpipe.core.values import preview, unpacked

_STEP = re.compile(r"""\.([^.\[\]*]+)|\[(-?\d+)\]|\[['"]([^'"]*)['"]\]|(\[\*\]|\.\*)""")
_ALL = slice(None)

Step = str | int | slice


class NoMatch(RowError):
    """The row has nothing at this path."""


@dataclass(frozen=True)
class RowPath:
    """A path to a value in a row.

    Plain steps are walked here, which is quick and can say which step failed.

    What follows the first filter, slice or `..` is left to the JSONPath library, as `rest`.
    """

    text: str
    column: str
    steps: tuple[Step, ...] = ()
    rest: Callable[[Any], list[Any]] | None = None

    def follow(self, cell: Any) -> Any:
        """The value under a cell of `column`; a list of values if the path can match several."""
        found = self._walk(cell, self.steps)
        if self.rest is None:
            return found
        roots = _flattened(found, self.steps.count(_ALL))
        return [value for root in roots for value in self.rest(unpacked(root))]

    def _walk(self, value: Any, steps: tuple[Step, ...]) -> Any:
        for position, step in enumerate(steps):
            value = unpacked(value)
            if isinstance(step, slice) and isinstance(value, list | dict):
                items = list(value.values()) if isinstance(value, dict) else value
                return self._each(items, steps[position + 1 :])
            if isinstance(value, str):
                raise NoMatch(self._explain(step, value))
            try:
                value = value[step]
            except (LookupError, TypeError):
                raise NoMatch(self._explain(step, value)) from None
        return value

    def _each(self, items: list[Any], steps: tuple[Step, ...]) -> list[Any]:
        found = []
        missed = None
        for item in items:
            has_no_calls = isinstance(item, dict) and not item.get("tool_calls")
            if has_no_calls and steps[:1] == ("tool_calls",):
                continue  # providers leave the key out of a message that makes no call
            try:
                found += _flattened(self._walk(item, steps), steps.count(_ALL))
            except NoMatch as error:
                missed = error
        if missed and not found:
            raise missed
        return found

    def _explain(self, step: Step, value: Any) -> str:
        if isinstance(value, dict) and isinstance(step, str):
            if match := closest(step, value):
                return f'Did you mean "{match.join(self.text.rsplit(step, 1))}"?'
            return f'There is no "{step}" there, only: {preview(", ".join(value))}.'
        found = f"a list of {len(value)}" if isinstance(value, list) else preview(repr(value), 60)
        return f"The path ends early, at {found}."


def _flattened(found: Any, wildcards: int) -> list[Any]:
    return list(found) if wildcards else [found]


def parse_path(text: str, columns: Collection[str]) -> RowPath:
    """Read a column's name, or a JSONPath with an optional `$.` that starts at a column."""
    if column := find_column(text, columns):
        return RowPath(text, column)
    steps, remainder = steps_in(text if text.startswith(("$.", "$[")) else f".{text}")
    if not steps or not isinstance(steps[0], str):
        raise UsageError(f'reads "{text}", but a path must start with the name of a column.')
    column = find_column(steps[0], columns)
    if column is None:
        hint = suggest(steps[0], columns)
        raise MissingColumn(f'reads "{text}", but the rows have no column "{steps[0]}".{hint}')
    return RowPath(text, column, tuple(steps[1:]), _query(text, remainder) if remainder else None)


def steps_in(path: str) -> tuple[list[Step], str]:
    """The plain steps that a path such as `$.a[*].b` or `.a` opens with, and what is left of it."""
    remainder = path.removeprefix("$")
    steps: list[Step] = []
    while match := _STEP.match(remainder):
        name, index, quoted, wildcard = match.groups()
        if wildcard:
            steps.append(_ALL)
        else:
            steps.append(int(index) if index else name or quoted)
        remainder = remainder[match.end() :]
    return steps, remainder


def _query(text: str, remainder: str) -> Callable[[Any], list[Any]]:
    import jsonpath_rfc9535 as jsonpath

    try:
        query = jsonpath.compile(f"${remainder}")
    except jsonpath.JSONPathError as error:
        raise UsageError(f'reads "{text}", which is not a valid JSONPath: {error}') from None
    return lambda value: query.find(value).values()
