"""References and words: what the text metrics compare, in any script."""

import re
import string
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from evalpipe.core.values import as_text, composed, unpacked

Tokenizer = Literal["auto", "13a", "intl", "zh", "char", "none"]

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_HAN_OR_KANA = re.compile("([\u4e00-\u9fa5\u3041-\u3096\u30a1-\u30fa]+)")
_KEYBOARD = str.maketrans(
    {
        **dict.fromkeys("‘’ʼ‚", "'"),
        **dict.fromkeys("“”„", '"'),
        **dict.fromkeys("‐‑‒–−", "-"),
        **dict.fromkeys("\u00a0\u2007\u2009\u200a\u202f", " "),
        **dict.fromkeys("\u00ad\u200b\u2060\ufeff", ""),
        "…": "...",
    }
)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ONLY_ALPHANUMERIC = bytes(c if chr(c).isalnum() and c < 128 else 32 for c in range(256))


def references(expected: Any) -> list[Any]:
    """The answers that count as right, without blank ones. A list, or a cell that spells one."""
    if type(expected) is str and "[" not in expected:
        return [expected] if expected.strip() else []
    value = unpacked(expected)
    if isinstance(value, dict) and "answer_start" in value:  # SQuAD's own shape
        return references(value.get("text"))
    if isinstance(expected, str) and not (isinstance(value, list) and _are_texts(value)):
        value = expected
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item is not None and as_text(item).strip()]


def _are_texts(items: list[Any]) -> bool:
    return not any(isinstance(item, list | dict) for item in items)


@cache
def _pattern(text: str) -> Any:
    import regex

    return regex.compile(text.replace("UNSPACED", _UNSPACED), regex.V1)


def plainly_typed(text: str) -> str:
    """With the keyboard's quotes, hyphens and spaces in place of a typesetter's."""
    return text if text.isascii() else composed(text).translate(_KEYBOARD)


def spaced(text: str) -> str:
    """With each character of a script that is written without spaces set apart as a word."""
    return text if text.isascii() else " ".join(_pattern(r"(UNSPACED\p{M}*)").split(text))


def _by_character(text: str, split: Callable[[str], list[str]]) -> list[str]:
    """The same as `split(text)`, but quicker: a run of Han or kana is taken as its characters."""
    parts = _HAN_OR_KANA.split(text)
    if len(parts) == 1 or _has_marks(text):
        return split(text)
    code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    characters = _characters().take(code_points, mode="clip").tolist()
    words: list[str] = []
    end = 0
    for between, run in zip_longest(parts[::2], parts[1::2], fillvalue=""):
        words += _remembered(split, between) if len(between) < 20 else split(between)
        start = end + len(between)
        end = start + len(run)
        words += characters[start:end]
    return words


@cache
def _characters() -> Any:
    """Each character up to the last of Han. Reusing these spares making and hashing new ones."""
    return np.array(list(map(chr, range(0x9FA6))), object)


def _has_marks(text: str) -> bool:
    return bool(_pattern(r"\p{M}").search(text))


@lru_cache(1 << 16)
def _remembered(split: Callable[[str], list[str]], text: str) -> list[str]:
    return split(text)


def squad(text: str) -> str:
    """Lower case, without punctuation or English articles, as SQuAD compares answers."""
    text = composed(text).lower().translate(_NO_PUNCTUATION)
    if not text.isascii():  # SQuAD keeps Western dashes and quotes; "。" and "।" are full stops
        text = _pattern(r"[\p{P}--[\x00-\xff\u2000-\u206f]]").sub("", text)
    return " ".join(_ARTICLES.sub(" ", text).split())


def squad_words(text: str) -> list[str]:
    """An answer of nothing but articles or punctuation, such as "A" or "?", stays one word."""
    return spaced(squad(text)).split() or text.lower().split()


def rouge_words(text: str) -> list[str]:
    """Runs of letters and digits, in lower case."""
    if text.isascii():
        return text.lower().encode().translate(_ONLY_ALPHANUMERIC).decode().split()
    return _by_character(composed(text).lower(), _letters_and_digits)


def _letters_and_digits(text: str) -> list[str]:
    word = r"[UNSPACED--\p{P}]\p{M}*|(?:[[\p{L}\p{N}]--UNSPACED]\p{M}*)+"
    return list(_pattern(word).findall(text))


def stemmed_words(text: str) -> list[str]:
    return list(map(_stem, rouge_words(text)))


@lru_cache(1 << 17)
def _stem(word: str) -> str:
    return str(_stemmer().stem(word)) if len(word) > 3 and word.isascii() else word


@cache
def _stemmer() -> Any:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer()


@cache
def bleu_tokenizer(name: Tokenizer) -> Callable[[str], list[str]]:
    """One of sacreBLEU's. `auto` is its default, 13a, after `spaced`."""
    from sacrebleu.metrics import BLEU

    tokenize = BLEU(tokenize="13a" if name == "auto" else name).tokenizer
    if name not in ("auto", "13a"):
        return lambda text: list(tokenize(text.rstrip()).split())

    @lru_cache(1 << 17)
    def pieces(word: str) -> str:
        return word if word.isalnum() else str(tokenize(word))

    def split(text: str) -> list[str]:
        # 13a looks no further than the next space, so each distinct word needs it only once.
        whole = (spaced(text) if name == "auto" else text).split()
        return whole if "".join(whole).isalnum() else " ".join(map(pieces, whole)).split()

    def words(text: str) -> list[str]:
        text = text.rstrip().replace("<skipped>", "").replace("-\n", "")
        return _by_character(text, split) if name == "auto" and not text.isascii() else split(text)

    return words
