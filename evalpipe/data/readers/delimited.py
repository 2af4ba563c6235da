"""CSV and TSV files. Every cell is text, exactly as written."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from evalpipe.core.errors import UsageError
from evalpipe.data.readers import grid
from evalpipe.data.readers.files import DataFile
from evalpipe.data.readers.headers import known_names
from evalpipe.data.readers.reading import LONGEST, Reading, too_long

_SAMPLE = 1 << 20
_STATED_SEPARATOR = re.compile(r"sep=(.)\s*")
"""A first line that Excel understands."""


def read_delimited(reading: Reading, source: DataFile) -> None:
    """Add the rows of a file whose cells are set apart by commas, semicolons, tabs or bars."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST))
    path = source.path
    options = source.options
    with source.open_text() as file:
        sample = list(islice(io.StringIO(file.read(_SAMPLE), newline=""), 2000))
        if sample and "\0" in sample[0]:
            raise source.not_text()
        file.seek(0)
        if source.suffix == ".txt" and len(options.columns or ()) == 1:
            lines = ((number, [line.rstrip("\r\n")]) for number, line in enumerate(file, 1))
            grid.read_grid(reading, f"{path}:", lines, options)
            return
        stated = None
        if sample and (match := _STATED_SEPARATOR.fullmatch(sample[0])):
            stated = match[1]
            del sample[0]
            file.readline()
        dialect = _dialect(sample, stated, source)
        if dialect["delimiter"] == "\t" and not stated and _has_stray_quotes(file):
            dialect["quoting"] = csv.QUOTE_NONE
            reading.notes.append(f"{path} has quotes that enclose no cell, so all are kept as text")
        first_line = 2 if stated else 1
        grid.read_grid(reading, f"{path}:", _lines(path, file, dialect, first_line), options)


def _lines(path: Path, text: Iterable[str], dialect: Any, first: int) -> Iterator[grid.Line]:
    reader = csv.reader(text, strict=True, **dialect)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + first
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}:{number}: a cell") from None
        raise UsageError(
            f"{path}:{number}: a quoted cell is not closed properly ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from None


def _dialect(sample: list[str], stated: str | None, source: DataFile) -> dict[str, Any]:
    """The separator that splits the opening lines most evenly, under a header of several names."""
    usual = "\t" if source.suffix in (".tsv", ".tab") else ","
    columns = source.options.columns
    fits = {}
    is_spaced = {}
    for delimiter in [stated] if stated else dict.fromkeys([usual, ",", ";", "\t", "|"]):
        lines = list(enumerate(islice(csv.reader(sample, delimiter=delimiter), grid.OPENING)))
        position = 0 if columns else grid.find_header(lines) or 0
        body = [cells for _, cells in lines[position:] if grid.width(cells)] or [[]]
        even = sum(len(cells) == len(body[0]) for cells in body) / len(body)
        several = grid.width(body[0]) > 1 or len(body[0]) > 1
        spaced = all(any(cell.startswith(" ") for cell in cells[1:]) for cells in body)
        spaced = spaced and all(cell.startswith(" ") for cell in body[0][1:])
        names = len(body[0]) == len(columns) if columns else known_names(body[0])
        fits[delimiter] = (names, several, even if several else 0)
        is_spaced[delimiter] = spaced and delimiter != "\t"
    best = max(fits, key=lambda delimiter: fits[delimiter])
    return {"delimiter": best, "skipinitialspace": is_spaced[best]}


def _has_stray_quotes(file: TextIO) -> bool:
    """Spreadsheets quote the cells of a TSV file, and most programs don't."""
    try:
        for _ in csv.reader(file, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return True
    else:
        return False
    finally:
        file.seek(0)
