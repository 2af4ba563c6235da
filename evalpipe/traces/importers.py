"""Reads spans from OTLP JSON, Jaeger JSON, and tables with OpenInference columns."""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.table import Table, rows_of
from evalpipe.core.times import nanoseconds
from evalpipe.core.values import as_text, unpacked
from evalpipe.data.readers.files import FileOptions, opened, suffix_of
from evalpipe.data.readers.json_files import documents
from evalpipe.data.readers.sources import JSON, SUFFIXES, read_data
from evalpipe.traces.conventions import KIND, Span, first_of, kind_of
from evalpipe.traces.messages import DROPPED, from_events

_HEX = re.compile(r"[0-9a-fA-F]+")


_OTHER_SIGNALS = {"resourceLogs", "resource_logs", "resourceMetrics", "resource_metrics"}


def read_spans(source: Any, passed_over: Counter[str]) -> Iterator[Span]:
    """The spans in a file or a DataFrame. Documents of logs or metrics are counted, and left."""
    if isinstance(source, Path) and suffix_of(source) not in SUFFIXES:
        raise _unreadable(source, ValueError("its name should end in .json, .csv or the like"))
    if not isinstance(source, Path) or suffix_of(source) not in JSON:
        yield from _from_table(
            read_data(source).table, source if isinstance(source, Path) else "data"
        )
        return
    with opened(source, FileOptions()) as file:
        for line, value in documents(file):
            try:
                for document in value if isinstance(value, list) else [value]:
                    if document.keys() <= _OTHER_SIGNALS:
                        passed_over.update(document.keys())
                    else:
                        yield from _from_document(document)
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise _unreadable(f"{source}:{line}" if line else source, error) from None


def _unreadable(place: Any, error: Exception) -> UsageError:
    fault = f"a span has no {error}" if isinstance(error, KeyError) else str(error)
    return UsageError(f"{place}: not OTLP JSON, Jaeger JSON or a table of spans: {fault}.")


def _from_table(table: Table, place: Any) -> Iterator[Span]:
    rows = (row for batch in table.batches() for row in rows_of(batch))
    for number, row in enumerate(rows, 1):
        try:
            yield _from_row(row)
        except (LookupError, TypeError, ValueError) as error:
            raise _unreadable(f"{place}, row {number}", error) from None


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


def _id(text: Any, digits: int) -> Any:
    """Lower-case hex, from hex or from the base64 that protobuf's own JSON has."""
    text = as_text(text).removeprefix("0x")
    if _HEX.fullmatch(text):
        return text.lower().zfill(digits) if text.strip("0") else None
    is_base64 = text.endswith("=") and len(text) == {16: 12, 32: 24}[digits]
    return base64.b64decode(text).hex() if is_base64 else text or None


def _span(
    ids: tuple[Any, Any, Any], name: Any, times: tuple[int, int], error: Any, attributes: Any
) -> Span:
    trace_id, span_id = _id(ids[0], 32), _id(ids[1], 16)
    if not trace_id or not span_id:
        raise KeyError("trace id or span id")
    return {
        "trace_id": trace_id,
        "span_id": span_id,
        "parent_id": _id(ids[2], 16),
        "name": as_text(name),
        "kind": kind_of(attributes),
        "start": times[0],
        "end": times[1] or times[0],
        "error": error or None,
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
        return int(value) if kind.startswith("int") else value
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
        (span["traceId"], span["spanId"], span.get("parentSpanId")),
        span.get("name"),
        (int(span.get("startTimeUnixNano", 0)), int(span.get("endTimeUnixNano", 0))),
        failed and (status.get("message") or "error"),
        shared | from_events(events) | _attributes(span),
    )


def _from_jaeger(span: dict[str, Any], trace: dict[str, Any]) -> Span:
    process = (trace.get("processes") or {}).get(span.get("processID")) or span.get("process") or {}
    tags = {"service.name": process["serviceName"]} if "serviceName" in process else {}
    tags |= {tag["key"]: tag["value"] for tag in span.get("tags") or ()}
    logs = [{tag["key"]: tag["value"] for tag in log["fields"]} for log in span.get("logs") or ()]
    tags = from_events((as_text(fields.get("event")), fields) for fields in logs) | tags
    parents = [reference["spanID"] for reference in span.get("references") or ()]
    start = int(span["startTime"]) * 1000
    return _span(
        (span["traceID"], span["spanID"], next(iter(parents), span.get("parentSpanID"))),
        span.get("operationName"),
        (start, start + int(span.get("duration", 0)) * 1000),
        tags.get("error") is True and tags.get("otel.status_description", "error"),
        tags,
    )


def _from_row(row: dict[str, Any]) -> Span:
    flat = dict(_flattened("", row))
    attributes = {
        k.removeprefix("attributes."): v for k, v in flat.items() if k.startswith("attributes.")
    }
    if kind := flat.get("span_kind"):
        attributes.setdefault(KIND, kind)
    events = [each for each in unpacked(row.get("events")) or () if isinstance(each, dict)]
    named = ((event.get("name", ""), event.get("attributes") or {}) for event in events)
    attributes = from_events(named) | attributes
    ids = [first_of(flat, (f"context.{name}", name)) for name in ("trace_id", "span_id")]
    failed = "ERROR" in as_text(first_of(flat, ("status_code", "status.status_code")))
    return _span(
        (ids[0], ids[1], flat.get("parent_id")),
        flat.get("name"),
        (nanoseconds(flat.get("start_time", 0)), nanoseconds(flat.get("end_time", 0))),
        failed and flat.get("status_message", "error"),
        attributes,
    )


def _flattened(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Nested cells as dotted attributes. A CSV file has them as text, but a value stays a value."""
    if prefix.endswith(("messages.", "documents.", "attributes.")):
        value = unpacked(value)
    is_records = isinstance(value, list) and value and isinstance(value[0], dict)
    if (isinstance(value, dict) or is_records) and not prefix.endswith((".value.", ".metadata.")):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{prefix}{key}.", item)
    elif value is not None and value != "":
        yield prefix[:-1], value
