"""Lines and tables for the terminal. Nothing given here is read as markup."""

import os
from collections.abc import Iterable, Sequence
from functools import cache

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evalpipe.cli.output import results
from evalpipe.report.wording import printable

Cell = str | tuple[str, str]
"""A text, or a text and its style."""

_GAP = 2
"""The spaces between two columns."""


@cache
def console() -> Console:
    width = None if results().isatty() or "COLUMNS" in os.environ else 80
    return Console(file=results(), width=width, markup=False, highlight=False, emoji=False)


def _text(cell: Cell) -> Text:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(text), style)


def line(*cells: Cell, whole: bool = False) -> None:
    """With `whole` the line is never broken, so that a path or a command can be copied."""
    text = Text.assemble(*map(_text, cells))
    would_break_a_word = _longest_word([text]) > console().width
    console().print(text, soft_wrap=whole or would_break_a_word)


def table(
    header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], right: Sequence[int] = ()
) -> None:
    """`right` has the positions of the columns of numbers. Empty columns are left out."""
    texts = [list(map(_text, row)) for row in rows]
    if not texts:
        return
    filled = [n for n in range(len(texts[0])) if any(row[n].plain for row in texts)]
    titles = {n: _text(header[n] if header else "") for n in filled}
    gaps = _GAP * (len(filled) - 1)
    columns = [[titles[n], *(row[n] for row in texts)] for n in filled]
    widths = _widths(columns, room=console().width - gaps)
    grid = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False)
    for n, width in zip(filled, widths, strict=True):
        grid.add_column(
            titles[n], width=width, justify="right" if n in right else "left", overflow="fold"
        )
    for row in texts:
        grid.add_row(*(row[n] for n in filled))
    options = console().options.update_width(max(console().width, sum(widths) + gaps))
    for segments in console().render_lines(grid, options, pad=False):
        shown = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        shown.rstrip()
        console().print(shown, soft_wrap=True)


def _widths(columns: Sequence[Sequence[Text]], room: int) -> list[int]:
    """Cells wrap between words. If that is not enough, words are broken only in a terminal.

    Piped output has no edge, and a name in it should be there whole to be searched for.
    """
    widths = _narrowed(list(map(_longest_line, columns)), list(map(_longest_word, columns)), room)
    if results().isatty():
        return _narrowed(widths, [1] * len(widths), room)
    return widths


def _narrowed(widths: Sequence[int], least: Sequence[int], room: int) -> list[int]:
    """Takes from the widest columns until all fit the room, or each is at its least."""
    narrowed = list(widths)
    while sum(narrowed) > room:
        spare = [n for n, width in enumerate(narrowed) if width > least[n]]
        if not spare:
            break
        narrowed[max(spare, key=lambda n: narrowed[n])] -= 1
    return narrowed


def _longest_line(texts: Iterable[Text]) -> int:
    return max((cell_len(each) for text in texts for each in text.plain.splitlines()), default=1)


def _longest_word(texts: Iterable[Text]) -> int:
    return max((cell_len(word) for text in texts for word in text.plain.split()), default=1)
