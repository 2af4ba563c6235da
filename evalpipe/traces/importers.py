"""Reads spans from OTLP JSON, Jaeger JSON, and tables with OpenInference columns."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from evalpipe.core.columns import folded
from evalpipe.core.errors import UsageError
from evalpipe.core.table import rows_of
from evalpipe.core.times import nanoseconds
from evalpipe.core.values import as_text, preview, unpacked
from evalpipe.data.readers.advice import without_advice
from evalpipe.data.readers.files import FileOptions, opened, suffix_of
from evalpipe.data.readers.json_files import documents
from evalpipe.data.readers.sources import JSON, SUFFIXES, read_data
from evalpipe.traces.conventions import KIND, TOKEN_COUNTS, Span, first_of, kind_of
from evalpipe.traces.messages import DROPPED, from_events

_HEX = re.compile(r"[0-9a-fA-F]+")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
"""What a spreadsheet makes of a long id that has only digits."""
_OTHER_SIGNALS = {"resourceLogs", "resource_logs", "resourceMetrics", "resource_metrics"}
_FLAT_LISTS = ("llm.input_messages", "llm.output_messages", "retrieval.documents")
"""OpenInference gives each field of each item of these lists an attribute of its own."""
_WHOLE_LISTS = ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.retrieval.documents")
"""Each of these lists is one attribute."""
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError)


class _BadSpan(ValueError):
    """A span is of a known format, and has a value that can't be read."""


def read_spans(source: Any, passed_over: Counter[str]) -> Iterator[Span]:
    """The spans in a file or a DataFrame. Documents of logs or metrics are counted, and left."""
    is_file = isinstance(source, Path)
    if is_file and suffix_of(source) not in SUFFIXES:
        raise _unreadable(source, ValueError("its name should end in .json, .csv or the like"))
    with without_advice():
        if is_file and suffix_of(source) in JSON:
            yield from _from_json(source, passed_over)
        else:
            yield from _from_table(source)


def _unreadable(place: str | Path, error: Exception) -> UsageError:
    if isinstance(error, _BadSpan):
        return UsageError(f"{place}: {error}")
    fault = f"a span has no {error}" if isinstance(error, KeyError) else str(error)
    return UsageError(f"{place}: not OTLP JSON, Jaeger JSON or a table of spans: {fault}.")


def _from_json(path: Path, passed_over: Counter[str]) -> Iterator[Span]:
    with opened(path, FileOptions()) as file:
        for line, value in documents(file):
            try:
                for document in value if isinstance(value, list) else [value]:
                    if document.keys() <= _OTHER_SIGNALS:
                        passed_over.update(document.keys())
                    else:
                        yield from _from_document(document)
            except _MALFORMED as error:
                raise _unreadable(f"{path}:{line}" if line else path, error) from None


def _from_table(source: Any) -> Iterator[Span]:
    reading = read_data(source)
    # An attribute's name keeps its case, unless the whole header has been retyped.
    columns = (name for name in reading.table.columns if not name.startswith("attributes."))
    table = reading.table.renamed({name: folded(name) for name in columns})
    rows = (row for batch in table.batches() for row in rows_of(batch))
    for index, row in enumerate(rows):
        try:
            yield _from_row(row)
        except _MALFORMED as error:
            raise _unreadable(reading.locate(index), error) from None


def _from_document(document: dict[str, Any]) -> Iterator[Span]:
    resources = first_of(document, ("resourceSpans", "resource_spans", "batches"))
    if resources is not None:
        names = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
        for resource in resources:
            shared = _attributes(resource.get("resource") or {})
            for scope in first_of(resource, names) or ():
                yield from (_from_otlp(span, shared) for span in scope.get("spans") or ())
    elif "trace" in document:  # as Tempo wraps it
        yield from _from_document(document["trace"])
    elif "data" in document or "spans" in document:
        for trace in document.get("data") or [document]:
            yield from (_from_jaeger(span, trace) for span in trace.get("spans", ()))
    else:
        yield _from_row(document)


def _id(value: Any, digits: int) -> str | None:
    """Lower-case hex, from hex or from the base64 that protobuf's own JSON has."""
    text = as_text(value).strip().removeprefix("0x")
    if _HEX.fullmatch(text):
        return text.lower().zfill(digits) if text.strip("0") else None
    if _ROUNDED.fullmatch(text):
        raise _BadSpan(f"the id {text} has been rounded as a number. Export the ids as text.")
    is_base64 = text.endswith("=") and len(text) == {16: 12, 32: 24}[digits]
    return base64.b64decode(text).hex() if is_base64 else text or None


def _whole_number(name: str, value: Any) -> int:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise _BadSpan(f'"{name}" should be a whole number, not {preview(repr(value))}.') from None


def _span(
    *,
    trace_id: Any,
    span_id: Any,
    parent_id: Any,
    name: Any,
    start: int,
    end: int,
    error: str | None,
    attributes: dict[str, Any],
) -> Span:
    trace_id = _id(trace_id, 32)
    span_id = _id(span_id, 16)
    if not trace_id or not span_id:
        raise _BadSpan(f"a span has no {'span' if trace_id else 'trace'} id.")
    return {
        "trace_id": trace_id,
        "span_id": span_id,
        "parent_id": _id(parent_id, 16),
        "name": as_text(name),
        "kind": kind_of(attributes),
        "start": start,
        "end": end or start,
        "error": error,
        "attributes": attributes,
    }


def _attributes(holder: dict[str, Any], key: str = "attributes") -> dict[str, Any]:
    return {item["key"]: _value(item.get("value") or {}) for item in holder.get(key) or ()}


def _value(wrapped: dict[str, Any]) -> Any:
    for kind, value in wrapped.items():
        if kind.startswith("array"):
            return [_value(item) for item in value.get("values", ())]
        if kind.startswith("kvlist"):
            return _attributes(value, "values")
        return _whole_number(kind, value) if kind.startswith("int") else value
    return None


def _from_otlp(span: dict[str, Any], shared: dict[str, Any]) -> Span:
    if "traceId" not in span:  # protobuf's field names
        span = {re.sub("_(.)", lambda m: m[1].upper(), key): item for key, item in span.items()}
    status = span.get("status") or {}
    failed = status.get("code") in (2, "STATUS_CODE_ERROR")
    events = ((each.get("name", ""), _attributes(each)) for each in span.get("events") or ())
    if dropped := span.get("droppedAttributesCount"):
        shared = shared | {DROPPED: int(dropped)}
    return _span(
        trace_id=span["traceId"],
        span_id=span["spanId"],
        parent_id=span.get("parentSpanId"),
        name=span.get("name"),
        start=_whole_number("startTimeUnixNano", span.get("startTimeUnixNano", 0)),
        end=_whole_number("endTimeUnixNano", span.get("endTimeUnixNano", 0)),
        error=(status.get("message") or "error") if failed else None,
        attributes=shared | from_events(events) | _attributes(span),
    )


def _from_jaeger(span: dict[str, Any], trace: dict[str, Any]) -> Span:
    process = (trace.get("processes") or {}).get(span.get("processID")) or span.get("process") or {}
    tags = {"service.name": process["serviceName"]} if "serviceName" in process else {}
    tags |= {tag["key"]: tag["value"] for tag in span.get("tags") or ()}
    logs = [{tag["key"]: tag["value"] for tag in log["fields"]} for log in span.get("logs") or ()]
    tags = from_events((as_text(fields.get("event")), fields) for fields in logs) | tags
    parents = [reference["spanID"] for reference in span.get("references") or ()]
    start = _whole_number("startTime", span["startTime"]) * 1000
    failed = tags.get("error") is True
    return _span(
        trace_id=span["traceID"],
        span_id=span["spanID"],
        parent_id=parents[0] if parents else span.get("parentSpanID"),
        name=span.get("operationName"),
        start=start,
        end=start + _whole_number("duration", span.get("duration", 0)) * 1000,
        error=(tags.get("otel.status_description") or "error") if failed else None,
        attributes=tags,
    )


def _from_row(row: dict[str, Any]) -> Span:
    """A row of a table, or a span as OpenTelemetry's console exporter prints it."""
    flat = dict(_flattened("", row))
    trace_id = first_of(flat, ("context.trace_id", "trace_id"))
    span_id = first_of(flat, ("context.span_id", "span_id"))
    if trace_id is None and span_id is None:
        raise ValueError(f"there is no trace_id or span_id, only {preview(', '.join(flat))}")
    failed = "ERROR" in as_text(first_of(flat, ("status_code", "status.status_code")))
    message = first_of(flat, ("status_message", "status.description"))
    return _span(
        trace_id=trace_id,
        span_id=span_id,
        parent_id=flat.get("parent_id"),
        name=flat.get("name"),
        start=_time(flat, "start_time"),
        end=_time(flat, "end_time"),
        error=(message or "error") if failed else None,
        attributes=_row_attributes(flat, unpacked(row.get("events")) or ()),
    )


def _time(flat: dict[str, Any], name: str) -> int:
    try:
        return nanoseconds(flat.get(name, 0))
    except _MALFORMED:
        raise _BadSpan(
            f'"{name}" should be a time such as 2025-06-30T12:00:00, not "{preview(flat[name])}".'
        ) from None


def _row_attributes(flat: dict[str, Any], events: Iterable[Any]) -> dict[str, Any]:
    attributes = {
        name.removeprefix("attributes."): value
        for name, value in flat.items()
        if name.startswith("attributes.")
    }
    _check_cells(attributes)
    if kind := flat.get("span_kind"):
        attributes.setdefault(KIND, kind)
    named = (
        (event.get("name", ""), event.get("attributes") or {})
        for event in events
        if isinstance(event, dict)
    )
    return from_events(named) | attributes


def _check_cells(attributes: dict[str, Any]) -> None:
    """Messages, documents or tokens that can't be read would otherwise count as none."""
    for name in _FLAT_LISTS:
        if isinstance(cell := attributes.get(name), str):
            raise _BadSpan(
                f'"{name}" is no list that can be read, and may be cut short: {preview(cell)}. '
                "Export the spans as Parquet or JSON Lines."
            )
    for name in TOKEN_COUNTS:
        if isinstance(cell := attributes.get(name), str):
            try:
                float(cell)
            except ValueError:
                raise _BadSpan(f'"{name}" should be a number, not "{preview(cell)}".') from None


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Nested cells under dotted names. A CSV file has them as text."""
    is_whole = name.endswith((".value", ".metadata", *_WHOLE_LISTS))
    if not is_whole and name.endswith(("messages", "documents", "attributes", ".gen_ai")):
        value = unpacked(value)
    is_records = isinstance(value, list) and value and isinstance(value[0], dict)
    if not is_whole and (isinstance(value, dict) or is_records):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}.{key}" if name else str(key), item)
    elif value is not None and value != "":
        yield name, value
