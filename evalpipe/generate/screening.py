"""Decides by code which of a model's questions to keep, and says why the others are dropped."""

import re
from collections import Counter
from typing import Any

from evalpipe.evaluators.text.words import plainly_typed, spaced
from evalpipe.generate.passages import Passage

REASONS = {
    "failed": "the request failed",
    "unreadable": "the reply had no question or no answer",
    "quote_not_found": "the quote is not in the passage",
    "mentions_text": "the question speaks of the text",
    "copies_text": "the question copies the passage",
    "duplicate": "the question is a duplicate",
}

COPIED_WORDS = 8
"""A question may not copy this many words in a row, or twice as many Han characters."""

_TEXT = r"(text|passage|document|article|section|excerpt|paragraph|context|extract)"
_SAID = r"(mentioned|described|stated|discussed|given|listed)"
_SPEAKS_OF_TEXT = re.compile(
    rf"\b(according to|based on|{_SAID} in) (the|this) (\w+ )?{_TEXT}\b"
    rf"|\b(the|this) {_TEXT} (says?|states?|mentions?|describes?|above|provided)\b"
    rf"|\b(this|the (above|given|provided|following)) {_TEXT}\b(?! (of|message|file|editor))"
    rf"|\b(in|from) the (passage|excerpt)\b(?! of)|\b{_SAID} above\b"
    r"|根据(本文|上文|文章|这段)|文中",
    re.IGNORECASE,
)


def _words(text: str) -> list[str]:
    """Without case, punctuation or markup, which a model may not copy exactly."""
    return re.findall(r"\w+", spaced(plainly_typed(text)).replace("_", " ").casefold())


class Screen:
    """Checks the replies for one test set. `dropped` counts the rejected, by keys of REASONS."""

    def __init__(self) -> None:
        self.dropped = Counter(dict.fromkeys(REASONS, 0))
        self._questions: set[str] = set()

    def keeps(self, reply: Any, passage: Passage) -> bool:
        if reason := self._fault(reply, passage):
            self.dropped[reason] += 1
        return reason is None

    def _fault(self, reply: Any, passage: Passage) -> str | None:
        if not isinstance(reply, dict):
            return "unreadable"
        parts = (reply.get(key) for key in ("question", "answer", "quote"))
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < 3 or not _words(texts[0]) or not texts[1].strip():
            return "unreadable"
        question, quote = _words(texts[0]), _words(texts[2])
        source = f" {' '.join(_words(f'{passage.section} {passage.text}'))} "
        if not quote or f" {' '.join(quote)} " not in source:
            return "quote_not_found"
        if _SPEAKS_OF_TEXT.search(texts[0]):
            return "mentions_text"
        is_by_character = 2 * sum(len(word) == 1 for word in question) > len(question)
        run = COPIED_WORDS * (2 if is_by_character else 1)
        runs = (" ".join(question[start : start + run]) for start in range(len(question) - run + 1))
        if any(f" {each} " in source for each in runs):
            return "copies_text"
        if (key := " ".join(question)) in self._questions:
            return "duplicate"
        self._questions.add(key)
        return None
