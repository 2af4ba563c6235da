"""A run as one table in a file: the user's columns, and then the scores."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.files import published
from evalpipe.core.table import Table, rows_of, size_of
from evalpipe.core.transcripts import may_hold_conversations
from evalpipe.core.values import dumps
from evalpipe.data.parquet import write_table
from evalpipe.report import transcripts
from evalpipe.results.run import Run
from evalpipe.results.tables import row_columns, score_columns

_SHEET_ROWS = 1_048_575
_SHEET_CHARACTERS = 32_767
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+]?(\d[\d,]*\.?\d*|\.\d+)?([eE][-+]?\d+)?%?\s*")


def export(run: Run, path: Path) -> list[str]:
    """Write a run's rows and scores. Gives notes for the user."""
    if path.resolve() in (Path(file).resolve() for file in run.summary["dataset"].get("files", ())):
        raise UsageError(f"{path} is the run's own dataset. Export to another name.")
    _writer(path)  # a wrong extension is reported before the run is read
    return write_table_file(_table(run), path)


def write_table_file(table: Table, path: Path) -> list[str]:
    """Write CSV, TSV, xlsx, JSON Lines or Parquet, by the extension. Gives notes for the user."""
    write = _writer(path)
    with published(path) as draft:
        return write(table, draft, path.suffix.lower()) or []


def _writer(path: Path) -> Callable[[Table, Path, str], list[str] | None]:
    writers = {
        ".csv": _csv,
        ".tsv": _csv,
        ".xlsx": _sheet,
        ".jsonl": _json_lines,
        ".parquet": _parquet,
    }
    if path.suffix.lower() not in writers:
        raise UsageError(f"{path} should end in one of: {', '.join(writers)}.")
    return writers[path.suffix.lower()]


def _table(run: Run) -> Table:
    """Of a metric's details, those that no row has are left out."""
    details = score_columns(run)
    table = Table()
    used = [
        n
        for n in details.column_names
        if n.endswith("_score") or details[n].null_count < len(details)
    ]
    output = run.summary["fields"].get("output")
    for batch in run.reader("rows").batches(row_columns(run)):
        if "target_messages" in batch or may_hold_conversations(batch.get(output or "", [""])):
            texts = [transcripts.as_text(sample, output) for sample in rows_of(batch)]
            if any(texts):
                batch["transcript_text" if "transcript" in batch else "transcript"] = texts
        own = {f"data_{name}" if name in used else name: cells for name, cells in batch.items()}
        table.add(own | details.select(used).slice(len(table), size_of(batch)).to_pydict())
    return table


def _cells(table: Table) -> Iterator[list[Any]]:
    """The header and the rows. A list or a dict is JSON, and so is read back as it was."""
    yield list(table.columns)
    for batch in table.batches():
        for row in zip(*batch.values(), strict=True):
            yield [dumps(cell).decode() if isinstance(cell, list | dict) else cell for cell in row]


def _csv(table: Table, path: Path, suffix: str) -> None:
    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
        writer.writerows(map(inert, cells) for cells in _cells(table))


def _sheet(table: Table, path: Path, _: str) -> list[str]:
    import xlsxwriter

    if len(table) > _SHEET_ROWS:
        raise UsageError(
            f"A sheet holds {_SHEET_ROWS:,} rows, and there are {len(table):,}. Use .csv."
        )
    cut = 0
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet("results")
        bold = book.add_format({"bold": True})
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(table.columns) - 1, 22)
        for row, cells in enumerate(_cells(table)):
            for column, cell in enumerate(cells):
                if isinstance(cell, str) or (isinstance(cell, int) and abs(cell) >= 10**15):
                    text = str(cell)
                    if len(text) > _SHEET_CHARACTERS:
                        cut += 1
                    sheet.write_string(row, column, text[:_SHEET_CHARACTERS], None if row else bold)
                elif cell is not None:
                    sheet.write(row, column, cell)
    told = f"{cut} cells were cut to the {_SHEET_CHARACTERS:,} characters that a sheet holds"
    return [f"{told}; the other formats keep them whole"] if cut else []


def _json_lines(table: Table, path: Path, _: str) -> None:
    with path.open("wb") as file:
        for batch in table.batches():
            file.writelines(dumps(row) + b"\n" for row in rows_of(batch))


def _parquet(table: Table, path: Path, _: str) -> None:
    write_table(path, table)
