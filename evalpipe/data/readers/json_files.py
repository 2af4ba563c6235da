"""JSON and JSON Lines files."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.table import batch_of, rows_of
from evalpipe.core.values import loads, preview
from evalpipe.data.readers.reading import LONGEST, Reading, open_text, too_deep, too_long


def documents(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Each line's value with its number, or the whole file's if it is one document."""
    with open_text(path, encoding) as file:
        started = False
        for number, line in enumerate(iter(partial(file.readline, LONGEST + 1), ""), 1):
            try:
                value = loads(line)
            except (ValueError, RecursionError):
                if line.isspace():
                    continue
                opens = line.rstrip()[-1:] in "[{," or path.suffix.lower() == ".json"
                if not started and opens:
                    file.seek(0)
                    yield 0, _parse(file.read(), path, 1)
                    return
                if len(line) > LONGEST:
                    raise too_long(f"{path}:{number}: the line") from None
                value = _parse(line.rstrip(), path, number)
            started = True
            yield number, value


def _parse(text: str, path: Path, first: int) -> Any:
    """Python's parser gives a position, and takes the NaN and lone surrogates that it writes."""
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(f"{path}:{first}: a value") from None
    except json.JSONDecodeError as error:
        place = f"{path}:{first + error.lineno - 1}"
        near = preview(text[max(0, error.pos - 30) : error.pos + 30])
        raise UsageError(f"{place}: not valid JSON. {error.msg}, near: {near}") from None
    except ValueError as error:
        raise UsageError(f"{path}:{first}: {error}") from None


def read_json(reading: Reading, path: Path, encoding: str | None) -> None:
    """Add an object a line, or the rows in a document: a list, an object's one list, or columns."""
    found = documents(path, encoding)
    opening = [item for item in (next(found, None), next(found, None)) if item]
    rows = _rows_in(opening[0][1], path) if len(opening) == 1 else None
    if rows is None:
        add_records(reading, f"{path}:", (item for part in (opening, found) for item in part))
    else:
        add_records(reading, f"{path}, item ", enumerate(rows, 1))


def _rows_in(document: Any, path: Path) -> list[Any] | None:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if path.suffix.lower() != ".json":
        return None
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    if len(lists) == len(document) > 1 and len(set(map(len, lists.values()))) == 1:
        return rows_of(lists)
    tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if len(tables) > 1:
        raise UsageError(f"{path} holds several lists of rows: {', '.join(tables)}. Keep one.")
    if not tables and document and all(isinstance(value, dict) for value in document.values()):
        raise UsageError(f'{path} should be a list of rows. From pandas, use orient="records".')
    return lists[tables[0]] if tables else None


def add_records(reading: Reading, place: str, records: Iterator[tuple[int, Any]]) -> None:
    """Add dicts, pydantic models or dataclasses as rows. A lone text is a row's `input`."""

    def rows() -> Iterator[tuple[int, Any]]:
        for item in records:
            yield item if type(item[1]) is dict and item[1] else (item[0], _row(place, *item))

    reading.extend(place, rows(), batch_of)


def _row(place: str, number: int, record: Any) -> dict[str, Any]:
    if isinstance(record, str):
        return {"input": record}
    if hasattr(record, "model_dump") or hasattr(record, "__dataclass_fields__"):
        fields = getattr(type(record), "model_fields", None) or record.__dataclass_fields__
        return {name: getattr(record, name) for name in fields}
    if isinstance(record, Mapping) and record:
        return dict(record)
    found = preview(repr(record), 40)
    raise UsageError(f"{place}{number}: a row should be an object with fields, not {found}.")
