"""Reads the number that a text gives as its answer, whole, in any of the usual notations."""

import logging
import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

from evalpipe.evaluators.text.answers import boxed, marked, without_thinking

Number = Decimal | str
"""What has digits and is not one number, such as a date or a range, equals only the same text."""

_SCALES = {
    **{"hundred": 2, "thousand": 3, "k": 3, "lakh": 5, "million": 6, "mn": 6, "m": 6, "crore": 7},
    **{"billion": 9, "bn": 9, "b": 9, "trillion": 12, "tn": 12},
    **{"百": 2, "千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8},
}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_LONGEST_EXPRESSION = 120

_DIGITS = r"""(?:
    \d{1,3}(?:,\d\d)*(?:,\d{3})+(?![\d,]?\d)(?:\.\d+)?          # 1,234.5 and 12,34,567
  | \d{1,3}(?:[ '’_]\d{3})+(?!\d)(?:[.,]\d+)?                   # 12 000
  | \d{1,3}(?:\.\d{3}){2,}(?!\.?\d)(?:,\d+)?                    # 1.234.567
  | \d{1,3}\.\d{3},\d+                                          # 1.234,5
  | (?<!\d,)\d+,\d+(?![,.]?\d)                                  # 7,5
  | \d+(?:\.\d+)? | (?<![\w.])\.\d+
)"""
_EXPONENT = r"\^[({]?[-+]?\d{1,3}(?![\d.]?\d)[)}]?"
_TOKEN = re.compile(
    rf"""(?=[-\d.\[^_A-Za-z])(?:
    (?P<citation>\[\^?\d+(?:[-,;]\ ?\d+)*\])
  | [\^_][({{]?-?\d+[)}}]?                                      # the 2 of m^2, and of x_2
  | (?:USD|EUR|GBP|INR|JPY|CHF|Rs|RM|kr)(?=\d)
  | [A-Za-z]+(?:-?\d+(?:\.\d+)*)?                               # a word, CO2, GPT-4
  | (?P<compound>\d+(?:/\d+){{2,}}|\d+(?::\d+)+|\d+(?:\.\d+){{2,}}(?<!\.\d{{3}})(?!\d)
      |(?:{_DIGITS})(?:-{_DIGITS})+)
  | (?P<sign>(?<![\w)%])-(?=[$€£¥₹]?\.?\d)[$€£¥₹]?)?
    (?:(?P<whole>\d+)\ (?=\d{{1,2}}/\d))?
    (?P<digits>{_DIGITS})
    (?:[eE](?P<exponent>[-+]?\d{{1,3}})\b
      |\ ?[x×*·]\ ?10(?P<tens>{_EXPONENT})
      |(?P<power>{_EXPONENT}))?
    (?:\ ?/\ ?(?P<divisor>{_DIGITS})(?P<divisor_power>{_EXPONENT})?)?
    (?P<scale>(?:\ ?(?i:hundred|thousand|lakh|crore|[mb]illion|trillion|bn|mn|tn)s?\b
      |\ ?[百千万萬亿億])+
      |[kKMB]\b)?
    (?P<dozen>\ dozen\b)?
    )""",
    re.VERBOSE,
)
_PLAIN = r"(-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?)"
_PLAIN_END = re.compile(rf"(?:\A|(?<=\D )|(?<= \$)){_PLAIN}(?:%| [a-z]+)?\.?\Z")
_NOT_PLAIN = re.compile(
    r"[\\*#<=+/]|nswer(?!(?: is|:) [-\d,.]+\Z)|NSWER|option|choice|minus|negative"
    r"|illion|dozen|hundred|thousand|lakh|crore|[bmt]n\b"
)
_MATH = r"(?:\\(?:sqrt|pi|frac|cdot|times)(?![a-z])|[\d(){}\[\]^*/+-]|\.(?=\d))"
_EXPRESSION = re.compile(rf"{_MATH}+(?: ?[-+*/] ?{_MATH}+| (?=\\){_MATH}+)*")
_SUM = re.compile(r"\d ?[+*×] ?\d|\d - \d|\d(?!e[-+]\d)[a-z] ?[-+^=]|\b[a-z](\^\d+)? ?[-+] ?\d")
_OPENS_WITH_NUMBER = re.compile(r"(?:(?:about|approximately|exactly) )?[\W_]*(?:\d|sqrt|pi|frac)")
_AFTER_AN_ANSWER = re.compile(
    r" (?:because|since|as|which|where|when|for|in|at|per|after|out of|of)\b|[,;] (?![-\d])| \("
)
_BOLD = re.compile(r"\*\*([^*A-Za-z]*\d[^*:]*)\*\*")


def read_number(text: str) -> Number | None:
    """The number that is marked as the answer, or else the last. None if the text has none."""
    if text.isdecimal():
        return Decimal(text)
    is_plain = text.isascii() and not _NOT_PLAIN.search(text)
    if is_plain and (end := _PLAIN_END.search(text, max(0, len(text) - 40))):
        return Decimal(end[1].replace(",", ""))
    text = without_thinking(text)
    if (box := boxed(text)) is not None:
        return _whole(box.rpartition("=")[2])
    for answer in reversed(marked(text)):
        if (number := _stated(answer)) is not None:
            return number
    return _unmarked(text)


def _unmarked(text: str) -> Number | None:
    """The one number in bold, or else the last."""
    bold = _BOLD.findall(text)
    if len(bold) == 1 and len(numbers := _numbers(bold[0])) == 1:
        return numbers[0]
    numbers = _numbers(text)
    return numbers[-1] if numbers else None


def _stated(answer: str) -> Number | None:
    """The number in the sentence after a mark: the one that it opens with, if it does."""
    opening = _AFTER_AN_ANSWER.split(answer)[0].rpartition("=")[2].rstrip("! ")
    if _OPENS_WITH_NUMBER.match(_tidy(opening)):
        return _whole(opening)
    return _unmarked(answer)


def _whole(answer: str) -> Number | None:
    """An answer as one number. One of several parts, as `5 or 6`, equals only the same text."""
    tidy = _tidy(answer).strip(" $.*")
    if _SUM.search(tidy) and "10^" not in tidy:
        return _evaluated(tidy)
    numbers = _numbers(answer)
    if len(numbers) > 1 or re.search(r"\\overline|\d!\Z", tidy):
        return tidy.replace(" ", "")
    return numbers[0] if numbers else None


def _tidy(text: str) -> str:
    """The text with one spelling for each sign, space, power and simple fraction."""
    if not text.isascii():
        text = re.sub(
            r"(?<=[\w)])[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+", lambda m: f"^{m[0].translate(_SUPERSCRIPTS)}", text
        )
        text = re.sub(r"[⁰¹²³⁴⁵⁶⁷⁸⁹]+|【[^】]*】", "", text)  # footnotes
        text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
        text = unicodedata.normalize("NFKC", text.replace("，", ", ")).replace("⁄", "/")
        text = re.sub("[−–‒‐]", "-", text).replace("π", r"\pi ").replace("٫", ".").replace("٬", ",")
        text = re.sub(r"√(\d+(?:\.\d+)?)", r"\\sqrt{\1}", text).replace("√", r"\sqrt")
    if "\\" in text or "{" in text:
        text = re.sub(r"\\(left|right|!|(?=[$%]))|\\[()\[\]]", "", text).replace("{,}", ",")
        text = re.sub(r"\\[,;: ]|~", " ", re.sub(r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r"\1", text))
        text = re.sub(r"\\[dt]frac", r"\\frac", text).replace(r"\times", "×")
        text = re.sub(r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}", text).replace(r"\cdot 10", "× 10")
        text = re.sub(r"(?<=\d)(?=\\frac\{\d+\}\{\d+\})", " ", text)
        text = re.sub(r"\\frac\{(-?[\d.]+)\}\{([\d.]+)\}(?! ?\\(?:sqrt|pi))", r"\1/\2", text)
    return re.sub(r"(?i)(?<![\d)] )\b(minus|negative) (?=[$€£¥₹]?\d)", "-", text)


def _numbers(text: str) -> list[Number]:
    text = _tidy(text)
    found = []
    start = 0
    if "\\" in text:
        for match in _EXPRESSION.finditer(text):
            if re.search(r"\\(sqrt|pi|frac)", match[0]):
                found += [*_plain_numbers(text[start : match.start()]), _evaluated(match[0])]
                start = match.end()
    return found + _plain_numbers(text[start:])


def _plain_numbers(text: str) -> list[Number]:
    found: list[Number] = []
    cited: list[Number] = []
    for match in _TOKEN.finditer(text):
        if match["digits"]:
            found.append(_value(match))
        elif match["compound"]:
            found.append(match["compound"])
        elif match["citation"] and text.strip() == match[0]:
            inner = match[0][1:-1]
            cited.append(Decimal(inner) if inner.isdecimal() else inner)
    return found or cited


def _value(match: re.Match[str]) -> Number:
    try:
        value = _decimal(match["digits"])
        if match["power"]:
            value **= _exponent(match["power"], 1)
        shift = _exponent(match["exponent"] or match["tens"], 0) + _scale(match)
        if match["divisor"]:
            divisor = _decimal(match["divisor"]) ** _exponent(match["divisor_power"], 1)
            value = (value + int(match["whole"] or 0) * divisor) / divisor
        value = value.scaleb(shift) if shift else value
        if match["dozen"]:
            value *= 12
    except ArithmeticError:
        return match[0]
    return value.copy_negate() if match["sign"] else value


def _decimal(digits: str) -> Decimal:
    """A comma is a decimal point where it can't be a separator of thousands."""
    digits = re.sub("[ '’_]", "", digits)
    is_grouped = re.fullmatch(r"(?!0,)\d{1,3}(,\d\d)*(,\d{3})+(\.\d+)?", digits)
    if "," in digits and not is_grouped:
        return Decimal(digits.replace(".", "").replace(",", "."))
    return Decimal(digits.replace(".", "") if digits.count(".") > 1 else digits.replace(",", ""))


def _exponent(text: str | None, default: int) -> int:
    return int(text.strip("^(){}")) if text else default


def _scale(match: re.Match[str]) -> int:
    """The power of ten of any scale words. K, M and B are units too, and count only for money."""
    scale = match["scale"] or ""
    before = match.string[max(0, match.start("digits") - 1) : match.start("digits")]
    if scale in ("K", "M", "B") and before not in tuple("$€£¥₹"):
        return 0
    words = re.findall(r"[a-z]+|[^\sa-z]", scale.lower())
    return sum(_SCALES[word.removesuffix("s")] for word in words)


@lru_cache(1024)
def _evaluated(latex: str) -> Number:
    """The value of an expression such as 2\\sqrt{3}. One that has none stays its text."""
    text = latex.replace(" ", "")
    # A tower of powers could take for ever to work out.
    if len(text) > _LONGEST_EXPRESSION or text.count("^") > 1 or re.search(r"!|\^\{?\d{5}", text):
        return text
    from math_verify import parse

    logging.getLogger("math_verify.parser").setLevel(logging.ERROR)
    # Its timeout needs signals, which work only on the main thread.
    parsed = parse(f"${latex.replace('×', '*')}$", parsing_timeout=None)
    if not parsed or not getattr(parsed[0], "is_number", False):
        return text
    value = parsed[0].evalf(40)
    return +Decimal(str(value)) if value.is_real and value.is_finite else text
