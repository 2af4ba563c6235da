"""Where spans are kept: imported ones under outputs/traces, and a run's in its rows.parquet."""

import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalpipe.core.files import published
from evalpipe.core.table import Batch, Table, batch_of, rows_of
from evalpipe.core.times import moment
from evalpipe.core.values import as_text, dumps, loads, unpacked
from evalpipe.data.parquet import ParquetReader, without_secrets, write_table
from evalpipe.traces.conventions import KIND, Span

IMPORTED = "imported"
_OF_RUN = ("trace_id", "trace", "output", "target_started", "target_latency", "target_error")

Kept = dict[str, Any]
"""A Span with its `source`, and its attributes still as JSON text, to be read only if needed."""

Traces = list[tuple[list[Kept], list[Kept]]]
"""For each trace, all its spans and those that match a filter."""


def add_spans(spans: Iterable[Span], outputs: Path) -> dict[str, int]:
    """Store the spans that are not there yet."""
    known = {
        key
        for path in _files(outputs)
        for key in zip(*ParquetReader(path).read(["trace_id", "span_id"]).values(), strict=True)
    }
    before = len(known)
    traces = set()
    count = 0

    def new() -> Iterator[Kept]:
        nonlocal count
        for span in spans:
            count += 1
            if (key := (span["trace_id"], span["span_id"])) not in known:
                known.add(key)
                traces.add(span["trace_id"])
                yield _kept(span)

    table = Table()
    table.extend(new(), batch_of)
    if len(table):
        name = f"{time.time_ns():x}-{uuid.uuid4().hex[:8]}.parquet"
        with published(outputs / "traces" / name) as draft:
            write_table(draft, without_secrets(table))
    added = len(known) - before
    return {"spans": added, "traces": len(traces), "duplicates": count - added}


def _kept(span: Span) -> Kept:
    return {**span, "attributes": dumps(span["attributes"]).decode()}


def opened(kept: Kept) -> Span:
    return {**kept, "attributes": loads(kept["attributes"])}  # type: ignore[typeddict-item]


def _files(outputs: Path) -> list[Path]:
    return sorted((outputs / "traces").glob("*.parquet"))


def has_imported(outputs: Path) -> bool:
    return bool(_files(outputs))


def row_spans(row: Mapping[str, Any], name: str, asked: Any) -> list[Span]:
    """The trace of a line of rows.parquet: the call, which the line describes, and its steps."""
    trace_id = row["trace_id"]
    start = int((row.get("target_started") or 0) * 1e9)
    sides = {"input": asked, "output": row.get("output")}
    attributes: dict[str, Any] = {KIND: "CHAIN"}
    attributes |= {f"{side}.value": value for side, value in sides.items() if value is not None}
    steps: list[Span] = (row.get("trace") or {}).get("spans", [])
    end = max([start + int((row.get("target_latency") or 0) * 1e9), *(s["end"] for s in steps)])
    root: Span = {
        "trace_id": trace_id,
        "span_id": trace_id[:16],
        "parent_id": None,
        "name": name,
        "kind": "chain",
        "start": start,
        "end": end,
        "error": row.get("target_error"),
        "attributes": attributes,
    }
    own = {step["span_id"] for step in steps}
    spans = [root]
    for step in steps:
        parent_id = step["parent_id"] if step["parent_id"] in own else root["span_id"]
        spans.append(step | {"trace_id": trace_id, "parent_id": parent_id})
    return spans


@dataclass
class Filter:
    """What a span must have. A trace is chosen if one of its spans has it all.

    `ids` are of traces or spans, whole or their start. `since` and `until` are times, ISO texts or
    the like of "7d". `source` is "imported", or the name or id of a run.
    """

    ids: Sequence[str] | str = ()
    kind: str | None = None
    since: Any = None
    until: Any = None
    contains: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None

    def __post_init__(self) -> None:
        ids = [self.ids] if isinstance(self.ids, str) else self.ids or ()
        self._ids = {variant for text in ids for variant in (text, text.lower())}
        self._id_lengths = set(map(len, self._ids))
        self._since = moment(self.since, 0)
        self._until = moment(self.until, 2**63)
        if re.fullmatch(r"\d{4}-\d\d-\d\d", str(self.until)):  # all of that day
            self._until += 86400 * 10**9 - 1
        self._needle = dumps(self.contains or "").decode()[1:-1].casefold()

    def has_id(self, text: str | None) -> bool:
        """Whether an id starts with one of `ids`."""
        return text is not None and any(text[:length] in self._ids for length in self._id_lengths)

    @property
    def has_only_trace_ids(self) -> bool:
        """Whether there are `ids`, and all are too long for a span's."""
        return bool(self._ids) and min(self._id_lengths) > 16

    def matches(self, span: Kept) -> bool:
        if not self._since <= span["start"] <= self._until:
            return False
        if self.kind and span["kind"] != self.kind.lower():
            return False
        if self._ids and not (self.has_id(span["trace_id"]) or self.has_id(span["span_id"])):
            return False
        if self._needle and not self._has_text(span):
            return False
        own = loads(span["attributes"]) if self.attributes else {}
        return all(k in own and as_text(own[k]) == as_text(v) for k, v in self.attributes.items())

    def _has_text(self, span: Kept) -> bool:
        if self._needle in f"{span['name']}\n{span['attributes']}".casefold():
            return True
        # An attribute may itself be JSON text, in which accents and quotes are escaped once more.
        may_be_escaped = not self._needle.isascii() or "\\" in self._needle
        if not may_be_escaped or "\\\\" not in span["attributes"]:
            return False
        values = [unpacked(value) for value in loads(span["attributes"]).values()]
        return self._needle in dumps(values).decode().casefold()


def find_traces(chosen: Filter, outputs: Path) -> Traces:
    """Each trace with a matching span, the newest first: all its spans, and those that match."""
    traces: dict[str, dict[str, Kept]] = defaultdict(dict)
    if chosen.source in (None, IMPORTED):
        for path in _files(outputs):
            for batch in ParquetReader(path).batches():
                for span in rows_of(batch | {"source": [IMPORTED] * len(batch["name"])}):
                    traces[span["trace_id"]][span["span_id"]] = span
    if chosen.source != IMPORTED:
        for summary in sorted(outputs.glob("*/*/summary.json")):
            if chosen.source in (None, summary.parent.name, summary.parent.parent.name):
                for span in _of_run(summary, chosen):
                    traces[span["trace_id"]][span["span_id"]] = span
    ordered = (sorted(spans.values(), key=lambda span: span["start"]) for spans in traces.values())
    found = [(spans, hits) for spans in ordered if (hits := list(filter(chosen.matches, spans)))]
    return sorted(found, key=lambda trace: -trace[0][0]["start"])


def _of_run(summary: Path, chosen: Filter) -> Iterator[Kept]:
    facts = loads(summary.read_bytes())
    rows = ParquetReader(summary.with_name("rows.parquet"))
    if "target" not in facts["stages"] or "trace_id" not in rows.columns:
        return
    asked = facts["fields"].get("input")
    columns = [*_OF_RUN, asked] if asked else _OF_RUN
    batches: Iterable[Batch]
    if chosen.has_only_trace_ids:
        ids = rows.read(["trace_id"])["trace_id"]
        batches = [rows.take((n for n, text in enumerate(ids) if chosen.has_id(text)), columns)]
    else:
        batches = rows.batches(columns)
    for row in (row for batch in batches for row in rows_of(batch) if row["trace_id"]):
        for span in row_spans(row, facts["name"], row.get(asked)):
            yield _kept(span) | {"source": facts["name"]}
