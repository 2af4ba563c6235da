"""Splits documents into passages at their headings, and samples those evenly over the files."""

import heapq
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

from evalpipe.core.errors import UsageError
from evalpipe.core.values import digest
from evalpipe.data.readers.advice import without_advice
from evalpipe.generate.documents import Document, read_documents

SHORTEST = 60
"""The fewest bytes in a passage. Bytes allow for scripts that say much in few characters."""
LONGEST = 2500
"""The most characters in a passage."""

_FENCE_OR_HEADING = re.compile(
    r"^(?P<fence>```|~~~)"
    r"|^(?P<marks>#{1,6})[ \t]+(?P<title>.+)"
    r"|^(?P<over>\S.*)\n(?P<rule>={3,}|-{3,})[ \t]*$",
    re.MULTILINE,
)
_RULE_LEVELS = {"=": 1, "-": 2}
_ENDS = ("\n\n", "\n", ". ", "。", " ")


@dataclass(frozen=True)
class Passage:
    """A part of a document. `section` has the headings that it stands under."""

    key: str
    document: str
    source: str
    section: str
    text: str


def passages_of(document: Document) -> Iterator[Passage]:
    for headings, body in _sections(document.text):
        section = " > ".join(filter(None, [document.title, *headings]))
        for text in _pieces(body):
            if len(text.encode(errors="replace")) >= SHORTEST:
                yield Passage(digest(text)[:16], document.id, document.source, section, text)


def _sections(text: str) -> Iterator[tuple[list[str], str]]:
    headings: dict[int, str] = {}
    start = 0
    fence = None
    for match in _FENCE_OR_HEADING.finditer(text):
        if match["fence"]:
            if fence is None:
                fence = match["fence"]
            elif fence == match["fence"]:
                fence = None
        elif fence is None:
            yield list(headings.values()), text[start : match.start()]
            level = len(match["marks"]) if match["marks"] else _RULE_LEVELS[match["rule"][0]]
            headings = {above: title for above, title in headings.items() if above < level}
            headings[level] = (match["title"] or match["over"]).strip("# ")[:200]
            start = match.end()
    yield list(headings.values()), text[start:]


def _pieces(text: str) -> Iterator[str]:
    """A long section, cut at the largest break that leaves each piece at least half full."""
    text = text.strip()
    start = 0
    while len(text) - start > LONGEST:
        cuts = (text.rfind(end, start + LONGEST // 2, start + LONGEST) for end in _ENDS)
        end = next((cut + 1 for cut in cuts if cut >= 0), start + LONGEST)
        yield text[start:end].strip()
        start = end
    yield text[start:].strip()


@dataclass
class Sample:
    """Passages in the order in which to use them, and what became of the files."""

    passages: list[Passage] = field(default_factory=list)
    total: int = 0
    files: int = 0
    unread: list[str] = field(default_factory=list)


def sample(paths: Iterable[Path], count: int, seed: int) -> Sample:
    """One from each file, then a second from each, and so on. Only `count` are ever held.

    The order goes by hashes, so a larger sample extends a smaller one, and an edit moves little.
    """
    found = Sample()
    seen: set[str] = set()

    def ranked() -> Iterator[tuple[tuple[int, str], Passage]]:
        for path in paths:
            try:
                with without_advice():
                    of_file = _of_file(path, seed, seen, found)
                    own = heapq.nsmallest(count, of_file, key=itemgetter(0))
            except UsageError as error:
                found.unread.append(str(error))
                continue
            found.files += 1
            for rank, ((_, order), passage) in enumerate(own):
                yield (rank, order), passage

    found.passages = [each for _, each in heapq.nsmallest(count, ranked(), key=itemgetter(0))]
    return found


def _of_file(
    path: Path, seed: int, seen: set[str], found: Sample
) -> Iterator[tuple[tuple[int, str], Passage]]:
    """Its passages that no other file has, ranked evenly over its documents."""
    has_text = False
    for document in read_documents(path):
        orders = {digest([seed, each.key]): each for each in passages_of(document)}
        has_text = has_text or bool(orders)
        new = sorted(order for order, each in orders.items() if each.key not in seen)
        seen.update(each.key for each in orders.values())
        found.total += len(new)
        yield from (((rank, order), orders[order]) for rank, order in enumerate(new))
    if not has_text:
        raise UsageError(f"{path} has no passage of text. If it is a scan, it needs OCR first.")
