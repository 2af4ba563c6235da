"""Excel and OpenDocument workbooks. Every cell is text, as it would be in a CSV export."""

import datetime
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)
from xlsxwriter.utility import xl_rowcol_to_cell

from evalpipe.core.errors import UsageError, suggest
from evalpipe.data.readers import grid
from evalpipe.data.readers.advice import Advice, ReadError
from evalpipe.data.readers.files import DataFile
from evalpipe.data.readers.headers import known_names
from evalpipe.data.readers.reading import Reading

_NO_VALUE = re.compile(rb'<c r="([A-Z]+)(\d+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_workbook(reading: Reading, file: DataFile) -> None:
    """Add the rows of the named sheet, or of the only one that holds a table."""
    path = file.path
    sheet = file.options.sheet
    try:
        with CalamineWorkbook.from_path(file.content) as book:
            if sheet is None:
                sheet = _only_sheet(book, path, reading)
            elif sheet not in book.sheet_names:
                hint = suggest(sheet, book.sheet_names)
                raise UsageError(f'{path} has no sheet "{sheet}".{hint}', ("sheet",))
            place = f"{path}[{sheet}]:"
            errors: list[str] = []
            _check_formulas(file, book.sheet_names.index(sheet), place)
            lines = _lines(book, sheet, errors, has_merges=file.suffix != ".ods")
            grid.read_grid(reading, place, lines, file.options)
    except (CalamineError, OSError) as error:
        raise UsageError(f"{path} can't be read as a workbook: {error}") from None
    if errors:
        more = f", and {len(errors) - 1:,} more cells have such a value" if len(errors) > 1 else ""
        raise UsageError(f"{place}{errors[0]}{more}. Mend the formula, or clear the cell.")


def _check_formulas(file: DataFile, position: int, place: str) -> None:
    """A script can save a formula with no value, which would be read as an empty cell."""
    if file.suffix not in (".xlsx", ".xlsm"):
        return
    with suppress(KeyError, BadZipFile), ZipFile(file.content) as archive:
        xml = archive.read(f"xl/worksheets/sheet{position + 1}.xml")
        if b"</f>" in xml and (match := _NO_VALUE.search(xml)):
            column, line = match[1].decode(), match[2].decode()
            raise UsageError(
                f"{place}{line}: the cell {column}{line} has a formula with no value. Open the "
                "file in a spreadsheet program and save it, so that the values are computed."
            )


def _only_sheet(book: CalamineWorkbook, path: Path, reading: Reading) -> str:
    names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if len(names) == 1:
        return names[0]
    openings = {name: list(islice(_lines(book, name, []), grid.OPENING)) for name in names}
    filled = [name for name in names if any(grid.width(cells) for _, cells in openings[name])]
    usual = [name for name in filled if any(known_names(c) > 1 for _, c in openings[name])]
    if len(filled) < 2:
        return (filled or names)[0]
    if len(usual) != 1:
        choose = Advice("Set {} to one of: " + ", ".join(filled) + ".", "sheet")
        raise ReadError(f"{path} has several sheets, and only one can be read.", choose)
    reading.notes.append(f'{path}: only the sheet "{usual[0]}" is read')
    return usual[0]


def _lines(
    book: CalamineWorkbook, name: str, errors: list[str], has_merges: bool = False
) -> Iterator[grid.Line]:
    """Each error value, such as #N/A, is added to `errors` with its line and cell."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
    if not sheet.start:
        return
    lines: Any = sheet.iter_rows(preserve_errors=True)
    merged = _merged_down(sheet, sheet.start[1]) if has_merges else {}
    above: list[Any] = []
    for number, cells in enumerate(lines, 1):
        for column in merged.get(number, ()):
            cells[column] = above[column]
        above = cells
        if CellError in map(type, cells):
            found = ((n, cell) for n, cell in enumerate(cells) if isinstance(cell, CellError))
            for column, cell in found:
                address = xl_rowcol_to_cell(number - 1, sheet.start[1] + column)
                errors.append(f"{number}: the cell {address} has the error value {cell.value}")
        yield number, [cell if type(cell) is str else _text(cell) for cell in cells]


def _merged_down(sheet: CalamineSheet, first_column: int) -> dict[int, list[int]]:
    """For each line, the places of the cells that are merged with the one above."""
    found = defaultdict(list)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        if left == right and 0 <= left - first_column < sheet.width:
            for row in range(top + 1, min(bottom, sheet.total_height) + 1):
                found[row + 1].append(left - first_column)
    return found


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):  # a sheet keeps 15 digits, and holds 42 as 42.0
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e18 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ")
    return str(cell)
