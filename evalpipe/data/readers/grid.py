"""Turns the lines of a CSV file or a sheet into rows: finds the header, and checks the rest."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from evalpipe.core.columns import folded
from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch
from evalpipe.data.readers import headers
from evalpipe.data.readers.advice import Advice, ReadError
from evalpipe.data.readers.files import FileOptions
from evalpipe.data.readers.headers import known_names
from evalpipe.data.readers.reading import Reading

Line = tuple[int, list[str]]
"""A line's number and its cells."""

OPENING = 40
"""How many lines are looked at to find the header."""

_ERROR_VALUES = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"}
_TOTALS = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)


def width(cells: list[str]) -> int:
    """The number of cells up to the last that is not blank."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def find_header(lines: Sequence[Line]) -> int | None:
    """The header's position. Above it may be lone cells, or lines that a blank one sets off."""
    filled = [n for n, (_, cells) in enumerate(lines) if width(cells)]
    for rank, position in enumerate(filled):
        if not _is_title(lines, position, filled[rank + 1 :]):
            return position
    return None


def _is_title(lines: Sequence[Line], position: int, below: list[int]) -> bool:
    cells = lines[position][1]
    if not below:
        return False
    after_gap = next((n for n in below[:12] if not width(lines[n - 1][1])), None)
    next_block = lines[after_gap][1] if after_gap else []
    if known_names(next_block) > max(1, known_names(cells)):
        return True
    if known_names(cells):
        return False
    widths = sorted(width(lines[n][1]) for n in below)
    if width(cells) == 1 or (sum(bool(cell.strip()) for cell in cells) == 1 and len(cells) > 2):
        return widths[(len(widths) - 1) // 2] > 1 or bool(known_names(lines[below[0]][1]))
    block = [width(cells) for _, cells in lines[position:after_gap]]
    return bool(after_gap) and (width(next_block) > max(block) or known_names(next_block) > 0)


def read_grid(reading: Reading, place: str, lines: Iterator[Line], options: FileOptions) -> None:
    """Add the rows under the header. Blank lines are passed over; ragged ones are an error."""
    opening = list(islice(lines, OPENING))
    while opening and not any(width(cells) for _, cells in opening):
        opening = list(islice(lines, OPENING))
    if not opening:
        return
    if options.columns:
        names, body = _with_no_header(reading, place, opening, options.columns)
    else:
        names, body = _under_header(reading, place, opening, options)

    def rows() -> Iterator[Line]:
        count = len(names)
        last = (0, names)
        for line in chain(body, lines):
            cells = line[1]
            if len(cells) == count and cells[0].strip():
                last = line
                yield last
            elif filled := width(cells):
                if filled > count or len(cells) < count:
                    found = max(filled, min(len(cells), count))
                    raise _ragged(f"{place}{line[0]}", found, count, options)
                last = (line[0], cells[:count])
                yield last
        if _is_totals(last[1]):
            raise UsageError(f"{place}{last[0]}: this looks like a row of totals. Remove it.")

    def to_batch(some: Sequence[list[str]]) -> Batch:
        batch = dict(zip(names, map(list, zip(*some, strict=True)), strict=True))
        for name, cells in batch.items():
            for value in sorted(_ERROR_VALUES.intersection(cells)):
                text = f'{place[:-1]}: "{name}" has {value}, a sheet\'s error value, read as text'
                if text not in reading.notes:
                    reading.notes.append(text)
        return batch

    reading.extend(place, rows(), to_batch)


def _with_no_header(
    reading: Reading, place: str, opening: list[Line], columns: Sequence[str]
) -> tuple[list[str], list[Line]]:
    """The given names, and the opening lines after any title: a lone cell above a blank line."""
    filled = [n for n, (_, cells) in enumerate(opening) if width(cells)]
    is_set_off = len(filled) > 1 and filled[1] > filled[0] + 1
    if is_set_off and width(opening[filled[0]][1]) == 1 < width(opening[filled[1]][1]):
        number, _ = opening[filled.pop(0)]
        reading.notes.append(f"{place}{number} is a title, and is left out")
    number, cells = opening[filled[0]]
    headers.check_is_no_header(f"{place}{number}", cells[: width(cells)], columns)
    return _names("the given columns", list(columns)), opening[filled[0] :]


def _under_header(
    reading: Reading, place: str, opening: list[Line], options: FileOptions
) -> tuple[list[str], list[Line]]:
    """The header's names, and the opening lines that follow it."""
    position = find_header(opening) or 0
    number, cells = opening[position]
    body = opening[position + 1 :]
    if not options.header:
        filled = [cells for _, cells in body if width(cells)]
        widest = max(map(width, [cells, *filled[:1]]))
        headers.check_header(f"{place}{number}", cells[:widest], [each[:widest] for each in filled])
    if any(width(cells) for _, cells in opening[:position]):
        reading.notes.append(f"{place}{number} is the header; the text above it is left out")
    if not known_names(cells) and not options.header:
        to_try = headers.columns_to_try(cells[: width(cells)])
        advice = Advice("If the file has no header, name its columns, as in {}.", "columns", to_try)
        reading.advice = advice.for_spec()
    return _names(f"{place}{number}", cells[: width(cells)]), body


def _is_totals(cells: list[str]) -> bool:
    """Such as `Total,,,1.75`, which would be run and scored as if it were a question."""
    label, *rest = [cell.strip() for cell in cells if cell.strip()]
    has_gaps = len(rest) + 1 < len(cells)
    return has_gaps and bool(_TOTALS.fullmatch(label)) and not re.search(r"[^\W\d]", "".join(rest))


def _names(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    seen: set[str] = set()
    for name in names:
        if folded(name) in seen:
            raise UsageError(f'{place}: the header has "{name}" twice. Rename one of them.')
        seen.add(folded(name))
    return names


def _ragged(place: str, found: int, wanted: int, options: FileOptions) -> ReadError:
    cause = "the separator" if found > wanted else "a line break"
    fix = "name the extra column" if found > wanted else "add separators for its empty cells"
    return ReadError(
        f"{place}: the row has {found} {'field' if found == 1 else 'fields'} and",
        Advice("{}", "columns") if options.columns else "the header",
        f"has {wanted}. Put quotes around a cell that holds {cause}, or {fix}.",
    )
