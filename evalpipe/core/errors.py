"""The errors that users see."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Key = tuple[str | int, ...]


class UsageError(ValueError):
    """The spec, the data or the command is wrong. `key` is the place in the spec, if any."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


class MissingColumn(UsageError):
    """The rows lack a column that is needed."""


class RowError(Exception):
    """One row failed for a reason that the message states in full, with no traceback.

    `evidence` is kept as the score's explanation: a judge's unreadable reply, for one.
    """

    evidence: str | None = None


class Misfit(RowError):
    """An input is of a shape that could never score, so its mapping is likely wrong."""


class Stop(Exception):
    """A signal that no further call should be made, as when the budget is spent."""


@contextmanager
def at(*key: str | int, subject: str = "") -> Iterator[None]:
    """Place any UsageError raised inside under `key`, and open its message with `subject`."""
    try:
        yield
    except UsageError as error:
        error.key = (*key, *error.key)
        error.args = (f"{subject} {error}".lstrip(),)
        raise


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    by_folded = {option.casefold(): option for option in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to end a message with: the likely fix, or else what there is to choose from."""
    options = list(known)
    if match := closest(name, options):
        return f' Did you mean "{match}"?'
    if not options:
        return ""
    return f" Choose from: {', '.join(options[:40])}{', ...' if len(options) > 40 else ''}."
