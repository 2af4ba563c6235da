"""Reads documents as text in which a line that starts with # is a heading."""

import importlib.util
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evalpipe.cache.project import relative
from evalpipe.core.columns import folded
from evalpipe.core.errors import UsageError
from evalpipe.core.table import rows_of
from evalpipe.core.values import as_text
from evalpipe.data.readers.files import DataFile, FileOptions, opened, suffix_of
from evalpipe.data.readers.sources import SUFFIXES, read_files

LARGEST = 100_000_000
"""Bytes in one document."""

_TEXT = (".md", ".markdown", ".mdx", ".txt", ".rst")
_HTML = (".html", ".htm")
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
_NOT_CONTENT = "script, style, template, noscript, svg, nav, aside, footer, body > header, [hidden]"
_BLOCKS = "p, div, section, pre, blockquote, table, ul, ol, dl, h1, h2, h3, h4, h5, h6"
_BREAK, _LINE = "\ue000", "\ue001"
"""These stand for a paragraph's and a line's end while a page's own white space is collapsed."""


@dataclass(frozen=True)
class Document:
    """A text, with the id by which an app would know it, and the file that it is in."""

    id: str
    source: str
    text: str
    title: str = ""


def read_documents(path: Path) -> Iterator[Document]:
    """A file is one document, and a table one for each row. Raises UsageError, naming the file."""
    suffix = suffix_of(path)
    source = Path(relative(path)).as_posix()
    readers = dict.fromkeys(_TEXT, _of_text) | dict.fromkeys(_HTML, _of_html) | {".pdf": _of_pdf}
    if read := readers.get(suffix):
        with opened(path, FileOptions()) as file:
            if file.content.stat().st_size > LARGEST:
                raise UsageError(f"{path} is larger than {LARGEST:,} bytes, which is the limit.")
            yield Document(source, source, read(file))
    elif suffix in SUFFIXES:
        yield from _of_table(path, source)
    else:
        raise UsageError(f"{path} is no Markdown, text, HTML or PDF file, and no table.")


def _of_text(file: DataFile) -> str:
    with file.open_text() as opened_file:
        text = re.sub(r"\r\n?", "\n", opened_file.read())
    if "\0" in text:
        raise file.not_text()
    return _FRONT_MATTER.sub("", text)


def _of_html(file: DataFile) -> str:
    from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(file.content.read_bytes(), encoding=True)
    for node in reversed(page.css(_NOT_CONTENT)):
        node.decompose()
    if not (root := page.css_first("main") or page.body):
        return ""
    for node in root.css(_BLOCKS):
        level = int(node.tag[1]) if node.tag and node.tag[1:].isdecimal() else 0
        node.insert_before(_BREAK + "#" * level + " ")
        node.insert_after(_BREAK)
    for selector, mark in (("br, li, tr, dt, dd", _LINE), ("td + td, th + th, th + td", " | ")):
        for node in root.css(selector):
            node.insert_before(mark)
    paragraphs = " ".join(root.text().split()).split(_BREAK)
    lines = ([line.strip() for line in paragraph.split(_LINE)] for paragraph in paragraphs)
    return "\n\n".join(filter(None, ("\n".join(filter(None, own)) for own in lines)))


def _of_pdf(file: DataFile) -> str:
    if not importlib.util.find_spec("pypdf"):
        raise UsageError(f"{file.path} needs evalpipe installed with the extra `pdf`.")
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        return "\n\n".join(page.extract_text() for page in PdfReader(file.content).pages)
    except Exception as error:  # a damaged file can raise nearly anything
        raise UsageError(f"{file.path} can't be read as PDF: {error}") from None


def _of_table(path: Path, source: str) -> Iterator[Document]:
    table = read_files([path]).table
    table = table.renamed({name: folded(name) for name in table.columns})
    texts = [name for name in ("text", "content", "page_content", "body") if name in table.columns]
    if not texts:
        raise UsageError(f'{path} is a table with no column "text".')
    rows = (row for batch in table.batches() for row in rows_of(batch))
    for number, row in enumerate(rows, 1):
        own_id = as_text(row.get("id", row.get("_id"))) or f"{source}#{number}"
        yield Document(own_id, source, as_text(row[texts[0]]), as_text(row.get("title")))
