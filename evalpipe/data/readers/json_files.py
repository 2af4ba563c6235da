"""JSON and JSON Lines files."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from evalpipe.core.errors import UsageError
from evalpipe.core.table import Batch, Row, batch_of, rows_of
from evalpipe.core.values import dumps, loads, preview
from evalpipe.data.readers.advice import Advice, ReadError
from evalpipe.data.readers.files import DataFile
from evalpipe.data.readers.headers import known_names
from evalpipe.data.readers.nested import choose_records, paths_to_questions, records_in, step_to
from evalpipe.data.readers.reading import LONGEST, Reading, too_deep, too_long

_MOST_SPARSE_COLUMNS = 500
_BETWEEN_DOCUMENTS = re.compile(r"(?<=\n\})\s*\n(?=\{[ \t]*\r?\n)")


def documents(source: DataFile) -> Iterator[tuple[int, Any]]:
    """Each line's value with its number. A file that is one indented document has the number 0."""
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
    pieces = _BETWEEN_DOCUMENTS.split(text) if text.lstrip()[:1] == "{" else [text]
    line = 1
    for piece in pieces:
        yield line if len(pieces) > 1 else 0, _parse(piece, path, line)
        line += piece.count("\n") + 1


def _has_every_key(text: str, value: Any) -> bool:
    """Whether the quick parser, which drops a repeated key, surely dropped none.

    A dropped key leaves the value with fewer colons than the text, unless one was escaped.
    """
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
    path = source.path
    found = documents(source)
    if records := source.options.records:
        places = ((f"{path}:{line}: $" if line else f"{path}: $", value) for line, value in found)
        picked = (row for place, value in places for row in records_in(value, records, place))
        add_records(reading, f"{path}, item ", enumerate(picked, 1))
        return
    opening = list(islice(found, 2))
    if not opening:
        return
    first = opening[0][1]
    listed = _rows_in(first, source) if len(opening) == 1 else None
    if listed is None:
        add_records(reading, f"{path}:", chain(opening, found))
        _advise_if_nested(reading, path, first, "")
    else:
        add_records(reading, f"{path}, item ", enumerate(listed.rows, 1))
        if listed.rows and listed.path is not None:
            _advise_if_nested(reading, path, listed.rows[0], listed.path)


def _advise_if_nested(reading: Reading, file: Path, row: Any, path_to_row: str) -> None:
    if inner := paths_to_questions(row):
        paths = [path_to_row + path for path in inner]
        advice = choose_records("For a row for each, set {}.", paths)
        reading.advice = f"{file} has its questions inside other objects. {advice.for_spec()}"
        reading.nested = inner[0].removeprefix(".")


class _Listed(NamedTuple):
    """The rows of one document, with their `records` path. Rows stored as columns have none."""

    rows: list[Any]
    path: str | None


def _rows_in(document: Any, source: DataFile) -> _Listed | None:
    """None if the document is itself one row."""
    if isinstance(document, list):
        return _Listed(document, "[*]")
    if not isinstance(document, dict) or source.suffix != ".json":
        return None
    if document.keys() - {"index"} == {"columns", "data"}:
        raise UsageError(f'{source.path} is in pandas\' orient "split". Use orient="records".')
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
    is_columns = len(lists) == len(document) > 1 and len(set(map(len, lists.values()))) == 1
    if is_columns and len(tables) < len(lists):
        return _Listed(rows_of(lists), None)
    paths = [f"{step_to(key)}[*]" for key in tables]
    if len(tables) > 1:
        raise ReadError(
            f"{source.path} holds several lists of rows: {', '.join(tables)}.",
            choose_records("Choose one, with {}.", paths),
        )
    if tables:
        return _Listed(lists[tables[0]], paths[0])
    if document and all(isinstance(value, dict) for value in document.values()):
        labels = {tuple(own) for own in document.values()}
        if known_names(list(document)) and len(labels) == 1:  # columns, as pandas writes them
            columns = {name: list(own.values()) for name, own in document.items()}
            return _Listed(rows_of(columns), None)
        paths = paths_to_questions(document) or ["*"]
        raise ReadError(
            f"{source.path} is no list of rows.",
            choose_records("If its values are the rows, or hold them, set {}.", paths),
            'From pandas, use orient="records".',
        )
    return None


def add_records(reading: Reading, place: str, records: Iterator[tuple[int, Any]]) -> None:
    """Add dicts, pydantic models or dataclasses as rows. A lone text is a row's `input`."""

    def rows() -> Iterator[tuple[int, Any]]:
        for number, record in records:
            is_row = type(record) is dict and record
            yield number, record if is_row else _row(place, number, record)

    def to_batch(some: Sequence[Row]) -> Batch:
        names = set(reading.table.columns).union(*some)
        if len(names) > max(_MOST_SPARSE_COLUMNS, 10 * max(map(len, some))):
            file = place.removesuffix(" item ").rstrip(":, ")
            raise ReadError(
                f"{file}: the rows have over {len(names) - 1:,} different keys, and each has only "
                "a few.",
                Advice("If each row stands under a key of its own, set {},", "records", "*"),
                Advice("or in a list {}.", "records", "[*].*"),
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
