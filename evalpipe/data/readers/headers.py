"""Tells a table's header from a first row of data, and from a header of two rows."""

import re
from collections.abc import Sequence
from itertools import chain, zip_longest

from evalpipe.core.columns import OTHER_NAMES, folded
from evalpipe.core.values import preview
from evalpipe.data.readers.advice import Advice, ReadError

_KNOWN = {"id", *OTHER_NAMES, *chain.from_iterable(OTHER_NAMES.values())}
_NUMBER = re.compile(r"[-+]?[$€£]?\d[\d.,:/ -]*%?")
_SENTENCE = re.compile(
    r"\S+(\s+\S+){4}|\S+(\s+\S+)+.*[?!.]$|.{4,}[？。！]$|.{70}|[\[{].*[\]}]$", re.DOTALL
)
_LONGEST_NAME = 40


def known_names(cells: Sequence[str]) -> int:
    """How many cells are the usual names of columns."""
    return len(_KNOWN.intersection(folded(cell) for cell in cells if len(cell) < _LONGEST_NAME))


def check_header(place: str, header: list[str], body: list[list[str]]) -> None:
    """Raise if the line is plainly data, or the first of two rows of names. `body` follows it."""
    header = [cell.strip() for cell in header]
    body = [[cell.strip() for cell in cells] for cells in body]
    if body and _spans_two_rows(header, body[0]):
        names = [below or above for above, below in zip_longest(header, body[0], fillvalue="")]
        listed = ", ".join(name or f"column_{number}" for number, name in enumerate(names, 1))
        raise ReadError(
            f"{place}: the header takes two rows. Make one of them, such as: {listed}.",
            Advice("If the second is data, set {}.", "header", True),
        )
    if not known_names(header) and (cell := _like_its_column(header, body)):
        raise ReadError(
            f'{place}: this line looks like data, and not a header: it has "{preview(cell, 60)}".',
            Advice("Name the columns, as in {}.", "columns", columns_to_try(header)),
            Advice("If it is the header, set {}.", "header", True),
        )


def columns_to_try(cells: list[str]) -> list[str]:
    """Names for a table with this first row. Its first sentence is taken for the input."""
    names = [f"column_{number}" for number in range(1, len(cells) + 1)]
    first = next((place for place, cell in enumerate(cells) if _SENTENCE.match(cell.strip())), 0)
    names[first : first + 2] = ["input", "expected"]
    return names[: len(cells)]


def check_is_no_header(place: str, cells: list[str], columns: Sequence[str]) -> None:
    same = {folded(cell) for cell in cells} == set(map(folded, columns))
    if same or known_names(cells) >= min(2, len(cells)):
        raise ReadError(
            f"{place}: this line is a header.",
            Advice("Remove {}, which is for a table that has none.", "columns"),
            "A spec can give its columns other names with `rename`.",
        )


def _like_its_column(header: list[str], body: list[list[str]]) -> str | None:
    """A cell that is a sentence or a number as those below it are, or that comes again there."""
    if header == [str(number) for number in range(len(header))]:  # as pandas names them
        return None
    for position, cell in enumerate(header):
        below = [cells[position] for cells in body if position < len(cells) and cells[position]]
        for is_of_kind in (_SENTENCE.match, _NUMBER.fullmatch):
            if is_of_kind(cell) and 2 * sum(bool(is_of_kind(each)) for each in below) >= len(below):
                return cell
        if cell in below and not all(_is_name(each) for each in header if each != cell):
            return cell
        if below.count(cell) > 1 and header not in body:
            return cell
    return None


def _is_name(cell: str) -> bool:
    return len(cell) < _LONGEST_NAME and not _NUMBER.fullmatch(cell) and not _SENTENCE.match(cell)


def _spans_two_rows(first: list[str], second: list[str]) -> bool:
    """A merged cell leaves gaps in the first row, under which the second has names."""
    if not all(map(_is_name, second)):
        return False
    if known_names(second) > max(1, known_names(first)):
        return True
    pairs = list(zip_longest(first, second, fillvalue=""))
    fills_gaps = any(below and not above for above, below in pairs[1:])
    has_gaps = any(above and not below for above, below in pairs)
    return fills_gaps and (
        has_gaps or known_names(second) > 0 or (not first[-1] and bool(second[-1]))
    )
