"""Writes workbooks, and reads any file as rows."""

import openpyxl

from evalpipe.core.table import rows_of
from evalpipe.data.readers.files import FileOptions
from evalpipe.data.readers.sources import read_data


def read(path, **options):
    table = read_data(path, FileOptions(**options)).table
    return [row for batch in table.batches() for row in rows_of(batch)]


def sheet(name, *tables):
    book = openpyxl.Workbook()
    for number, rows in enumerate(tables):
        page = book.create_sheet(f"page{number}")
        for row in rows:
            page.append(row)
    book.save(name)
    return name
