"""Metrics of whether an output is the expected answer."""

import math
import re
import string
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field

from evalpipe.core.errors import Misfit, RowError
from evalpipe.core.score import Score
from evalpipe.core.values import as_text, loads, preview, unpacked
from evalpipe.evaluators.registry import metric
from evalpipe.evaluators.words import composed, references, squad

_NUMBER = re.compile(
    r"(?:(?<![0-9A-Za-z.)%])([-−])[$€£¥₹]?)?"
    r"(\d{1,3}(?:,\d\d)*(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)([eE][-+]?\d{1,3}\b)?"
)
_CHOICE_FORMS = (
    re.compile(r"\A\W*([A-Za-z])\W*\Z"),
    re.compile(
        r"(?:(?i:answer|choice|option)\W*(?i:is|would be|[:=])|答案[是为]?|boxed)\W*(?i:option\W*)?"
        r"([A-Z](?![A-Za-z'])(?! (?:or|and) [A-Z]\b)|[a-z](?=\W*\Z))"
    ),
    re.compile(r"\A\W*([A-Z])[.):]"),
)
_LONE_CAPITAL = re.compile(r"(?<![A-Za-z'])(?!I\b|A [a-z])([A-Z])(?![A-Za-z'])")


def same(one: Any, other: Any) -> bool:
    """Equal as JSON values: 3 is 3.0 and the order of keys is nothing, but true is not 1."""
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
        return squad(output) == squad(reference)
    return composed(output.strip()) == composed(reference.strip())


@metric()
def exact_match(
    output: Any, expected: Any, *, normalize: Literal["squad"] | None = None
) -> bool | None:
    """1 if the output is a reference, outer spaces and Unicode composition aside.

    `normalize: squad` also ignores case, punctuation and English articles, as SQuAD's script does.
    """
    if not (options := references(expected)):
        return None
    if type(output) is dict and all(isinstance(_spelt(option), str) for option in options):
        raise Misfit(f'"output" got a dict with keys {preview(", ".join(output))}, for a text')
    if options[0] is not expected and _matches(output, expected, None):  # a list, as a whole
        return True
    for option in options:  # noqa: SIM110 (a generator would double the time)
        if _matches(output, option, normalize):
            return True
    return False


@metric()
def contains(output: str, expected: Any, *, ignore_case: bool = False) -> bool | None:
    """1 if the output contains a reference. For a fixed text, give `expected` as a param."""
    texts = [composed(as_text(item).strip()) for item in (output, *references(expected))]
    text, *options = [item.casefold() for item in texts] if ignore_case else texts
    return any(option in text for option in options) if options else None


@metric()
def regex(output: str, *, pattern: re.Pattern[str], full_match: bool = False) -> bool:
    """1 if the pattern is found in the output, or with `full_match` is all of it."""
    return bool(pattern.fullmatch(output.strip()) if full_match else pattern.search(output))


@metric(direction="minimize", bounds=(0.0, math.inf))
def levenshtein(output: str, expected: Any) -> int | None:
    """The fewest edits of one character that turn the output into a reference."""
    from rapidfuzz.distance import Levenshtein

    options = (composed(as_text(item)) for item in references(expected))
    return min((Levenshtein.distance(composed(output), item) for item in options), default=None)


def _last_number(value: Any) -> Decimal | None:
    found = _NUMBER.findall(as_text(value))
    if not found:
        return None
    sign, digits, exponent = found[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", "") + exponent)


@metric()
def numeric_match(
    output: str,
    expected: Any,
    *,
    tolerance: Annotated[float, Field(ge=0)] = 0,
    relative: bool = False,
) -> bool | None:
    """1 if the last number in the output is a reference's, give or take `tolerance`.

    With `relative` the tolerance is a share of the reference. An output with no number scores 0.
    """
    wanted = list(map(_last_number, references(expected)))
    numbers = [number for number in wanted if number is not None]
    if wanted and not numbers:
        raise RowError(f'"expected" holds no number: {preview(expected)}')
    if not wanted:
        return None
    found, slack = _last_number(output), Decimal(str(tolerance))
    return found is not None and any(
        abs(found - number) <= (slack * abs(number) if relative else slack) for number in numbers
    )


def _choice(text: str, choices: list[str]) -> str | None:
    letters = string.ascii_uppercase[: len(choices) or 26]
    spelt = [squad(choice) or choice for choice in choices]
    if (squad(text) or text) in spelt and text.strip() not in letters:
        return letters[spelt.index(squad(text) or text)]
    for form in _CHOICE_FORMS:
        if found := [letter.upper() for letter in form.findall(text) if letter.upper() in letters]:
            return str(found[-1])
    lone = set(_LONE_CAPITAL.findall(text)) & set(letters)
    return lone.pop() if len(lone) == 1 else None


@metric()
def multiple_choice(output: str, expected: Any, choices: list[str] | None = None) -> Score | None:
    """1 if the letter that the output picks is the expected one. No clear pick scores 0.

    It reads "B", "(b)", "B) Oslo" and "... the answer is B". With `choices`, the output and the
    reference may also be an option's text.
    """
    wanted = [_choice(as_text(item), choices or []) for item in references(expected)]
    if None in wanted:
        raise RowError(f'"expected" is no letter and none of the choices: {preview(expected)}')
    picked = _choice(output, choices or [])
    return Score(float(picked in wanted), picked or "no pick") if wanted else None
