"""Keeps prompts and rows away from OmegaConf, by putting tokens in their place for a while."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from evalpipe.config.overrides import is_prompt
from evalpipe.core.errors import Key

_TOKEN = re.compile(r"__literal(\d+)__")
_ONE_VARIABLE = re.compile(r"\$\{(vars\.|oc\.env:)[^{}]+\}")


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Every text in a document, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*key, step))


def rewritten(value: Any, change: Callable[[Key, Any], Any], key: Key = ()) -> Any:
    """A copy with `change` applied to each value, from the outside in, until it changes one."""
    if (changed := change(key, value)) is not value:
        return changed
    if isinstance(value, dict):
        return {name: rewritten(item, change, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [rewritten(item, change, (*key, index)) for index, item in enumerate(value)]
    return value


class Literals:
    """The values that tokens stand for while a spec passes through OmegaConf."""

    def __init__(self) -> None:
        self._values: list[Any] = []

    def token(self, value: Any) -> str:
        self._values.append(value)
        return f"__literal{len(self._values) - 1}__"

    def hidden(self, document: Any, key: Key = ()) -> Any:
        """The document with tokens for its rows and prompts.

        A prompt that is nothing but `${vars.x}` or `${oc.env:X}` is left to be looked up.
        """

        def hide(key: Key, value: Any) -> Any:
            is_rows = key[-2:] == ("dataset", "rows") and isinstance(value, list)
            is_text = (
                isinstance(value, str) and "${" in value and not _ONE_VARIABLE.fullmatch(value)
            )
            return self.token(value) if is_rows or (is_text and is_prompt(key)) else value

        return rewritten(document, hide, key)

    def restored(self, document: Any) -> Any:
        def restore(_: Key, value: Any) -> Any:
            if not isinstance(value, str) or "__literal" not in value:
                return value
            if whole := _TOKEN.fullmatch(value):
                return self._values[int(whole[1])]
            return _TOKEN.sub(lambda match: str(self._values[int(match[1])]), value)

        return rewritten(document, restore)
