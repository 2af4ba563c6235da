"""JSON and JSON Lines files."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch, Row, batch_of, rows_of
from evalpipe.core.values import dumps, loads, preview
from evalpipe.data.readers.files import DataFile
from evalpipe.data.readers.headers import known_names
from evalpipe.data.readers.nested import path_to_questions, records_in
from evalpipe.data.readers.reading import LONGEST, Reading, too_deep, too_long

_MOST_SPARSE_COLUMNS = 500


def documents(source: DataFile) -> Iterator[tuple[int, Any]]:
    """Each line's value with its number, or the whole file's if it is one document."""
    path = source.path
    with source.open_text() as file:
        started = False
        for number, line in enumerate(iter(partial(file.readline, LONGEST + 1), ""), 1):
            if line.isspace():
                continue
            try:
                value = loads(line)
            except (ValueError, RecursionError):
                opens = line.rstrip()[-1:] in "[{," or source.suffix == ".json"
                if not started and opens:
                    file.seek(0)
                    yield from _whole_documents(file.read(), path)
                    return
                if len(line) > LONGEST:
                    raise too_long(f"{path}:{number}: the line") from None
                value = _parse(line.rstrip(), path, number)
            else:
                if not _has_every_key(line, value):
                    _parse(line, path, number)
            started = True
            yield number, value


def _whole_documents(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """One document, or several indented ones in a row, as jq and span exporters print them."""
    pieces = re.split(r"(?<=\n\})\s*\n(?=\{\r?\n)", text) if text.lstrip()[:1] == "{" else [text]
    line = 1
    for piece in pieces:
        yield line if len(pieces) > 1 else 0, _parse(piece, path, line)
        line += piece.count("\n") + 1


def _has_every_key(text: str, value: Any) -> bool:
    """A key that the quick parser dropped took a colon with it. False may be a false alarm."""
    colons = text.count(":")
    if type(value) is dict and colons == len(value):
        return True
    return "\\u003" not in text and dumps(value).count(b":") == colons


class _RepeatedKey(ValueError):
    """An object has this key twice."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0], found)
    return found


def _parse(text: str, path: Path, first: int) -> Any:
    """Python's parser gives a position, and takes the NaN and lone surrogates that it writes."""
    try:
        return json.loads(text, object_pairs_hook=_object)
    except RecursionError:
        raise too_deep(f"{path}:{first}: a value") from None
    except json.JSONDecodeError as error:
        place = f"{path}:{first + error.lineno - 1}"
        near = preview(text[max(0, error.pos - 30) : error.pos + 30])
        raise UsageError(f"{place}: not valid JSON. {error.msg}, near: {near}") from None
    except _RepeatedKey as error:
        key, holder = error.args
        place = str(path) if "\n" in text.strip() else f"{path}:{first}"
        raise UsageError(
            f'{place}: the key "{key}" is there twice, in {preview(holder)}. Keep one of them.'
        ) from None
    except ValueError as error:
        raise UsageError(f"{path}:{first}: {error}") from None


def read_json(reading: Reading, source: DataFile) -> None:
    """Add an object a line, or the rows in a document: a list, an object's one list, or columns."""
    path, found = source.path, documents(source)
    if records := source.options.records:
        places = ((f"{path}:{line}: $" if line else f"{path}: $", value) for line, value in found)
        picked = (row for place, value in places for row in records_in(value, records, place))
        add_records(reading, f"{path}, item ", enumerate(picked, 1))
        return
    opening = list(islice(found, 2))
    rows, outer = _rows_in(opening[0][1], source) if len(opening) == 1 else (None, "")
    if rows is None:
        add_records(reading, f"{path}:", chain(opening, found))
    else:
        add_records(reading, f"{path}, item ", enumerate(rows, 1))
    first = rows[0] if rows else opening[0][1] if opening else None
    if outer is not None and (inner := path_to_questions(first)):
        reading.nested = inner.removeprefix(".")
        reading.advice = (
            f"{path} has its questions inside other objects. For a row for each, set "
            f'`records: "{(outer + inner).removeprefix(".")}"`.'
        )


def _rows_in(document: Any, source: DataFile) -> tuple[list[Any] | None, str | None]:
    """The rows, if it is more than one row, and the `records` path to them if there is one."""
    if not isinstance(document, dict):
        return (document, "[*]") if isinstance(document, list) else (None, "")
    if source.suffix != ".json":
        return None, ""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if document.keys() - {"index"} == {"columns", "data"}:
        raise UsageError(f'{source.path} is in pandas\' orient "split". Use orient="records".')
    is_columns = len(lists) == len(document) > 1 and len(set(map(len, lists.values()))) == 1
    if is_columns and len(tables) < len(lists):
        return rows_of(lists), None
    if len(tables) > 1:
        longest = max(tables, key=lambda key: len(lists[key]))
        raise UsageError(
            f"{source.path} holds several lists of rows: {', '.join(tables)}. "
            f'Choose one, as in `records: "{longest}[*]"`.'
        )
    if not tables and document and all(isinstance(value, dict) for value in document.values()):
        labels = {tuple(own) for own in document.values()}
        if known_names(list(document)) and len(labels) == 1:  # columns, as pandas writes them
            return rows_of({name: list(own.values()) for name, own in document.items()}), None
        inner = (path_to_questions(document) or ".*").removeprefix(".")
        raise UsageError(
            f"{source.path} is no list of rows. If its values are the rows, or hold them, set "
            f'`records: "{inner}"`. From pandas, use orient="records".'
        )
    return (lists[tables[0]], f"{tables[0]}[*]") if tables else (None, "")


def add_records(reading: Reading, place: str, records: Iterator[tuple[int, Any]]) -> None:
    """Add dicts, pydantic models or dataclasses as rows. A lone text is a row's `input`."""

    def rows() -> Iterator[tuple[int, Any]]:
        for item in records:
            yield item if type(item[1]) is dict and item[1] else (item[0], _row(place, *item))

    def to_batch(some: Sequence[Row]) -> Batch:
        names = set(reading.table.columns).union(*some)
        if len(names) > max(_MOST_SPARSE_COLUMNS, 10 * max(map(len, some))):
            file = place.removesuffix(" item ").rstrip(":, ")
            raise UsageError(
                f"{file}: the rows have over {len(names) - 1:,} "
                "different keys, and each has only a few. If each row stands under a key of its "
                'own, set `records: "*"`, or in a list `records: "[*].*"`.'
            )
        return batch_of(some)

    reading.extend(place, rows(), to_batch)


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
