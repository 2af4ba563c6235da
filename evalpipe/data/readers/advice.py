"""Errors that name a setting of the readers: a key in a spec, and an option in a command."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from evalpipe.core.errors import Key, UsageError

Value = str | bool | list[str]


class Advice:
    """A part of a message, in which the first `{}` stands for a setting.

    `values` are those to choose from. With none, the setting is only named.
    """

    def __init__(self, text: str, key: str, *values: Value) -> None:
        self.text = text
        self.key = key
        self.values = values

    def for_spec(self) -> str:
        choices = [f"{self.key}: {_in_yaml(value)}" for value in self.values]
        return self._filled(choices or [self.key])

    def for_command(self) -> str:
        choices = [_as_option(self.key, value) for value in self.values]
        return self._filled(choices or [f"--{self.key}"])

    def _filled(self, choices: list[str]) -> str:
        return self.text.replace("{}", " or ".join(f"`{choice}`" for choice in choices), 1)


def _in_yaml(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return f"[{', '.join(value)}]"
    return _quoted(value)


def _as_option(key: str, value: Value) -> str:
    if isinstance(value, bool):
        return f"--{key}"
    text = ",".join(value) if isinstance(value, list) else value
    return f"--{key} {_quoted(text)}"


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w-]+", text) else f'"{text}"'


class ReadError(UsageError):
    """A file can't be read with the settings that were given. The message is worded for a spec."""

    def __init__(self, *parts: str | Advice, key: Key = ()) -> None:
        texts = (part if isinstance(part, str) else part.for_spec() for part in parts)
        super().__init__(" ".join(texts), key)
        self.parts = parts


@contextmanager
def advice_as_options(offered: Collection[str]) -> Iterator[None]:
    """Word a ReadError for a command with these options. Advice on any other is left out."""
    try:
        yield
    except ReadError as error:
        texts = [
            part if isinstance(part, str) else part.for_command()
            for part in error.parts
            if isinstance(part, str) or part.key in offered
        ]
        raise UsageError(" ".join(texts)) from None


@contextmanager
def without_advice() -> Iterator[None]:
    """For reading a file where the user has no settings to give."""
    with advice_as_options(()):
        yield
