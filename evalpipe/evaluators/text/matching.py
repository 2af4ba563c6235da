"""Metrics of whether an output is the expected answer."""

import math
import re
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field

from evalpipe.core.errors import Misfit, RowError
from evalpipe.core.values import as_text, composed, loads, preview, unpacked
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text.numbers import Number, read_number
from evalpipe.evaluators.text.words import plainly_typed, references, squad

family = Family("matching")

_PATTERN_SECONDS = 1.0


def same(one: Any, other: Any) -> bool:
    """Equal as JSON values: 3 is 3.0 and the order of keys is ignored, but true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def _spelt(value: Any) -> Any:
    """What a text spells, for comparing it with something that is not text."""
    if not isinstance(value, str):
        return value
    try:
        return loads(value.lower() if value.strip().lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return unpacked(value)


def _matches(output: Any, reference: Any, normalize: str | None) -> bool:
    if type(output) is not str or type(reference) is not str:
        if same(_spelt(output), _spelt(reference)):
            return True
        if not normalize or isinstance(output, list | dict) or isinstance(reference, list | dict):
            return False
        output, reference = as_text(output), as_text(reference)
    if normalize:
        return bool(output.strip()) and squad(output) == squad(reference)
    return plainly_typed(output).strip() == plainly_typed(reference).strip()


@family.metric()
def exact_match(
    output: Any, expected: Any, *, normalize: Literal["squad"] | None = None
) -> bool | None:
    """1 if the output is a reference, outer spaces and typography (such as ’ for ') aside.

    `normalize: squad` also ignores case, punctuation and English articles, as SQuAD's script does.
    """
    if not (options := references(expected)):
        return None
    if type(output) is dict and all(isinstance(_spelt(option), str) for option in options):
        raise Misfit(f'"output" got a dict with keys {preview(", ".join(output))}, for a text')
    holds_dicts = type(output) is list and any(type(item) is dict for item in output)
    if holds_dicts and all(isinstance(_spelt(option), str) for option in options):
        raise Misfit(f'"output" got a list of dicts, for a text: {preview(output)}')
    if options[0] is not expected and _matches(output, expected, None):  # a list, as a whole
        return True
    for option in options:  # noqa: SIM110 (a generator would double the time)
        if _matches(output, option, normalize):
            return True
    return False


@family.metric()
def contains(output: str, expected: Any, *, ignore_case: bool = False) -> bool | None:
    """1 if the output contains a reference. For a fixed text, give `expected` as a param."""
    texts = [plainly_typed(as_text(item)).strip() for item in (output, *references(expected))]
    text, *options = [item.casefold() for item in texts] if ignore_case else texts
    return any(option in text for option in options) if options else None


@family.metric()
def regex(output: str, *, pattern: re.Pattern[str], full_match: bool = False) -> bool:
    """1 if the pattern is found in the output, or with `full_match` is all of it.

    A row on which the pattern takes more than a second is an error.
    """
    texts = {output} if output.isascii() else {output, plainly_typed(output)}
    return any(search(pattern, text, full_match) for text in texts)


def search(pattern: re.Pattern[str], text: str, is_whole: bool = False) -> bool:
    """Whether the pattern matches. Python's own `re` could take for ever, and can't be stopped."""
    timed = _timed(pattern)
    try:
        if is_whole:
            return bool(timed.fullmatch(text.strip(), timeout=_PATTERN_SECONDS))
        return bool(timed.search(text, timeout=_PATTERN_SECONDS))
    except TimeoutError:
        raise RowError(f"timeout: the pattern took more than {_PATTERN_SECONDS:g} s") from None


@lru_cache(256)
def _timed(pattern: re.Pattern[str]) -> Any:
    import regex as timed_regex

    names = [flag.name for flag in re.RegexFlag(pattern.flags) if flag.name]
    return timed_regex.compile(pattern.pattern, sum(getattr(timed_regex, name) for name in names))


@family.metric(direction="minimize", bounds=(0.0, math.inf))
def levenshtein(output: str, expected: Any) -> int | None:
    """The fewest edits of one character that turn the output into a reference."""
    from rapidfuzz.distance import Levenshtein

    options = (composed(as_text(item)) for item in references(expected))
    return min((Levenshtein.distance(composed(output), item) for item in options), default=None)


@family.metric()
def numeric_match(
    output: str,
    expected: Any,
    *,
    tolerance: Annotated[float, Field(ge=0)] = 0,
    relative: bool = False,
) -> bool | None:
    """1 if the output's number is a reference's, give or take `tolerance`.

    That is the number that is boxed or marked as the answer, or else the last. Fractions, powers,
    LaTeX, separators and words such as "million" are read as part of it, and 50% is 50. With
    `relative` the tolerance is a share of the reference. An output with no number scores 0.
    """
    wanted = [_reference_number(item) for item in references(expected)]
    if not wanted:
        return None
    if wanted.count(None) == len(wanted):
        raise RowError(f'"expected" holds no number: {preview(expected)}')
    found = read_number(output)
    if found is None:
        return False
    if found in wanted:
        return True
    if not tolerance or isinstance(found, str):
        return False
    slack = Decimal(str(tolerance))
    return any(
        abs(found - number) <= (slack * abs(number) if relative else slack)
        for number in wanted
        if isinstance(number, Decimal)
    )


def _reference_number(item: Any) -> Number | None:
    if isinstance(item, list | dict):
        raise RowError(f'"expected" should be a number or a text, not {preview(item)}')
    return read_number(as_text(item))
