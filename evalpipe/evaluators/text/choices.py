"""Multiple choice: which option an output picks, and which one a reference means."""

import re
import string
from typing import Any, Literal

from evalpipe.core.errors import RowError
from evalpipe.core.score import Score
from evalpipe.core.values import as_label, as_text, preview
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text.answers import boxed, marked, without_thinking
from evalpipe.evaluators.text.words import plainly_typed, references, squad

family = Family("matching")

ReferenceKind = Literal["letter", "text", "index", "position"]

_WORD = r"[^\W_\u2e80-\u9fff]|'"
_CAPITAL = rf"(?<!{_WORD})([A-Z])(?!{_WORD}|-\w|\.\w)"
_ONLY_LETTER = re.compile(r"[\W_]*(?i:(?:option|choice)\W+)?([A-Za-z])[\W_]*")
_OPENS_WITH = re.compile(rf"[\W_]*(?i:(?:option|choice)\W+)?{_CAPITAL}")
_LABELLED = re.compile(r"^[\W_]*?\(?([A-Z])[.):]\**(?: |$)", re.MULTILINE)
_ANOTHER = re.compile(
    rf"[).*]*\s*(?:,\s*(?:and |or )?|and |or |[/&、和或])\s*[(*]*{_CAPITAL}(?! (?!and|or|are)[a-z])"
)
_ORDINARY_WORD = re.compile(r"[AI] (?!is\b|because|since|as\b|which|and\b|or\b)[a-z]")
_CONCLUSIONS = (
    re.compile(
        rf"(?:[:\n]|\b(?:is|it's|be|[Ss]o|choose|pick|select|with|option|choice)\b|选择?)\W*{_CAPITAL}\W*\Z"
    ),
    re.compile(rf"{_CAPITAL}[)*]* is (?:the )?(?:correct|right|best|answer)"),
)
_DOUBT = re.compile(r"\b(not|whether|except|wrong|incorrect|false|unless)\b|n't", re.IGNORECASE)


@family.metric()
def multiple_choice(
    output: str,
    expected: Any,
    choices: list[str] | None = None,
    *,
    reference: ReferenceKind | None = None,
) -> Score | None:
    """1 if the output picks the expected option. No clear pick, or several, scores 0.

    It reads "B", "(b)", "B) Oslo", "the answer is B" and a boxed letter, and with `choices` also
    an option's text. `expected` is a letter or an option's text. If it is a number, `reference`
    says whether that is an `index` from 0, a `position` from 1, or the option's `text`.
    """
    options = [plainly_typed(choice).strip() for choice in choices or ()]
    if len(options) > len(string.ascii_uppercase):
        raise RowError(f"there are {len(options)} choices, and only 26 letters")
    wanted = {
        letter for item in references(expected) for letter in _meant(item, options, reference)
    }
    if not wanted:
        return None
    picked = _pick(plainly_typed(without_thinking(output)).strip(), options)
    return Score(float(picked in wanted), picked or "no pick")


def _letters(options: list[str]) -> list[str]:
    return list(string.ascii_uppercase[: len(options) or None])


def _meant(item: Any, options: list[str], kind: ReferenceKind | None) -> list[str]:
    """The letters that a reference stands for. Options with the same text are the same option."""
    letters = _letters(options)
    text = plainly_typed(as_text(item)).strip()
    is_count = as_label(item).isdecimal()
    letter = None
    if kind in ("index", "position"):
        first = 1 if kind == "position" else 0
        place = int(as_label(item)) - first if is_count else -1
        letter = letters[place] if 0 <= place < len(letters) else None
    elif kind == "text":
        letter = _by_text(as_label(item), options)
    elif kind == "letter":
        letter = _only_letter(text, letters)
    else:
        could_count = is_count and int(as_label(item)) <= len(letters)
        if could_count and not (isinstance(item, str) and text in options):
            raise RowError(
                f'"expected" is the number {text}. Say what that is with the param `reference`: '
                "index (from 0), position (from 1) or text."
            )
        letter = _pick(text if isinstance(item, str) else as_label(item), options)
    if letter is None:
        what = f"no {kind} of a choice" if kind else "no letter and none of the choices"
        raise RowError(f'"expected" is {what}: {preview(item)}')
    if not options:
        return [letter]
    meant = options[letters.index(letter)]
    return [each for each, option in zip(letters, options, strict=True) if option == meant]


def _pick(text: str, options: list[str]) -> str | None:
    letters = _letters(options)
    if text in letters:
        return text
    if letter := _by_text(text, options) or _only_letter(text, letters):
        return letter
    box = boxed(text)
    answers = marked(text) if box is None else [re.sub(r"\\[a-z]+|[{}]", "", box)]
    for answer in reversed(answers):
        if letter := _only_letter(answer, letters) or _by_text(answer, options):
            return letter
        if opening := _opening(answer, letters):
            return None if _ANOTHER.match(answer, opening.end()) else opening[1]
    return None if box is not None else _unmarked(text, options)


def _unmarked(text: str, options: list[str]) -> str | None:
    """The pick of an output that marks no answer: the option that it opens or ends with."""
    letters = _letters(options)
    labelled = [match for match in _LABELLED.finditer(text) if match[1] in letters]
    if len(labelled) == 1 and labelled[0].start() == 0:
        return _label_if_meant(text, labelled[0], options)
    if (letter := _only_letter(text.partition("\n")[0], letters)) and not labelled:
        return letter
    opening = _OPENS_WITH.match(text)
    if opening and _by_text(text[opening.end() :].strip(" -"), options) == opening[1]:
        return opening[1]
    sentences = re.split(r"(?<=[.!?])\s+(?=\w{2})", text)
    found = {
        match[1]
        for sentence in sentences
        for form in _CONCLUSIONS
        for match in form.finditer(sentence)
        if match[1] in letters and not _DOUBT.search(sentence) and _names_one(sentence, letters)
    }
    return found.pop() if len(found) == 1 else None


def _label_if_meant(text: str, label: re.Match[str], options: list[str]) -> str | None:
    """The letter of "B) Oslo", unless what follows names another option or argues against it."""
    letters = _letters(options)
    rest = text[label.end() :]
    sentence = re.split(r"(?<=[.!?])\s|\n", rest)[0]
    opening = _opening(text, letters)
    is_one_of_several = opening and _ANOTHER.match(text, opening.end())
    has_doubt = _DOUBT.search(sentence) or re.search(r"\bno\b", sentence)
    is_argued = has_doubt and not _names_one(text, letters)
    if is_one_of_several or is_argued or _by_text(sentence, options) not in (None, label[1]):
        return None
    return label[1]


def _names_one(sentence: str, letters: list[str]) -> bool:
    capitals = re.finditer(_CAPITAL, sentence)
    named = {m[1] for m in capitals if not _ORDINARY_WORD.match(sentence, m.start())}
    return len(named.intersection(letters)) == 1


def _opening(text: str, letters: list[str]) -> re.Match[str] | None:
    """The option's letter that a text opens with, unless that is the word "A" or "I"."""
    match = _OPENS_WITH.match(text)
    if match and match[1] in letters and not _ORDINARY_WORD.match(text, match.start(1)):
        return match
    return None


def _only_letter(text: str, letters: list[str]) -> str | None:
    match = _ONLY_LETTER.fullmatch(text)
    return match[1].upper() if match and match[1].upper() in letters else None


def _by_text(text: str, options: list[str]) -> str | None:
    """The option with this text, read as loosely as still tells the options apart."""
    readings = [str.strip, lambda each: each.strip(' *"').removesuffix("."), _folded]
    if not any(map(str.isdigit, text)):  # a number's sign and point are no punctuation
        readings.append(squad)
    for read in readings:
        alike = [option for option in options if read(option) == read(text) != ""]
        if len(set(alike)) == 1:
            return string.ascii_uppercase[options.index(alike[0])]
    return None


def _folded(text: str) -> str:
    return " ".join(text.strip(' *"').removesuffix(".").casefold().split())
