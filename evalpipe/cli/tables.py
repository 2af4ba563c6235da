"""Lines and tables for the terminal. Nothing given here is read as markup."""

import os
from collections.abc import Iterable, Sequence
from functools import cache

from rich.console import Console
from rich.table import Table
from rich.text import Text

from evalpipe.cli.output import results
from evalpipe.report.wording import printable

Cell = str | tuple[str, str]
"""A text, or a text and its style."""


@cache
def console() -> Console:
    width = None if results().isatty() or "COLUMNS" in os.environ else 80
    return Console(file=results(), width=width, markup=False, highlight=False, emoji=False)


def _text(cell: Cell) -> Text:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(text), style)


def line(*cells: Cell, whole: bool = False) -> None:
    """With `whole` the line is never broken, so that a path or a command can be copied."""
    console().print(Text.assemble(*map(_text, cells)), soft_wrap=whole)


def table(
    header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], right: Sequence[int] = ()
) -> None:
    """`right` has the positions of the columns of numbers. Empty columns are left out."""
    texts = [list(map(_text, row)) for row in rows]
    if not texts:
        return
    grid = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False)
    filled = [n for n in range(len(texts[0])) if any(row[n].plain for row in texts)]
    for n in filled:
        justify = "right" if n in right else "left"
        grid.add_column(_text(header[n] if header else ""), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in texts:
        grid.add_row(*(row[n] for n in filled))
    for segments in console().render_lines(grid, pad=False):
        shown = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        shown.rstrip()
        console().print(shown, soft_wrap=True)
