"""Turns the lines of a CSV file or a sheet into rows: finds the header, and checks the rest."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from evalpipe.core.columns import OTHER_NAMES, folded
from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch
from evalpipe.data.readers.reading import Reading

Line = tuple[int, list[str]]
"""A line's number and its cells."""

OPENING = 40
"""How many lines are looked at to find the header."""

_TOTALS = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_KNOWN = {"id", *OTHER_NAMES, *chain.from_iterable(OTHER_NAMES.values())}


def width(cells: list[str]) -> int:
    """The number of cells up to the last that is not blank."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def known_names(cells: list[str]) -> int:
    """How many cells are the usual names of columns."""
    return len(_KNOWN.intersection(folded(cell) for cell in cells if len(cell) < 40))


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


def read_grid(reading: Reading, place: str, lines: Iterator[Line]) -> None:
    """Add the rows under the header. Blank lines are passed over; ragged ones are an error."""
    opening = list(islice(lines, OPENING))
    while opening and not any(width(cells) for _, cells in opening):
        opening = list(islice(lines, OPENING))
    position = find_header(opening)
    if position is None:
        return
    number, cells = opening[position]
    if any(width(cells) for _, cells in opening[:position]):
        reading.notes.append(f"{place}{number} is the header; the text above it is left out")
    names = _names(f"{place}{number}", cells[: width(cells)])

    def rows() -> Iterator[Line]:
        count, last = len(names), opening[position]
        for line in chain(opening[position + 1 :], lines):
            cells = line[1]
            if len(cells) == count and cells[0].strip():
                yield (last := line)
            elif filled := width(cells):
                if filled > count or len(cells) < count:
                    raise _ragged(f"{place}{line[0]}", max(filled, min(len(cells), count)), count)
                yield (last := (line[0], cells[:count]))
        if _is_totals(last[1]):
            raise UsageError(f"{place}{last[0]}: this looks like a row of totals. Remove it.")

    def to_batch(some: Sequence[list[str]]) -> Batch:
        return dict(zip(names, map(list, zip(*some, strict=True)), strict=True))

    reading.extend(place, rows(), to_batch)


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


def _ragged(place: str, found: int, wanted: int) -> UsageError:
    cause = "the separator" if found > wanted else "a line break"
    fix = "name the extra column" if found > wanted else "add separators for its empty cells"
    return UsageError(
        f"{place}: the row has {found} {'field' if found == 1 else 'fields'} "
        f"and the header has {wanted}. "
        f"Put quotes around a cell that holds {cause}, or {fix}."
    )
