"""Import, search and read traces, and make test sets of them. `evalpipe.traces`.

Filters are keywords: ids, kind, since, until, contains, attributes and source.
"""

import builtins
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalpipe.core.columns import candidates
from evalpipe.core.errors import UsageError
from evalpipe.core.files import outputs_folder
from evalpipe.core.messages import Message, UnknownShape
from evalpipe.core.secrets import load_environment
from evalpipe.core.table import Row, batch_of
from evalpipe.core.transcripts import in_chat_format
from evalpipe.core.values import as_text, digest
from evalpipe.data import datasets
from evalpipe.data.frames import to_frame
from evalpipe.data.readers.sources import matching, read_data
from evalpipe.traces import contents, conventions
from evalpipe.traces.conventions import Span
from evalpipe.traces.importers import read_spans
from evalpipe.traces.recording import link, span
from evalpipe.traces.store import (
    IMPORTED,
    Filter,
    Kept,
    Traces,
    add_spans,
    find_traces,
    has_imported,
    opened,
)

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["events", "get", "import_file", "link", "list", "pages", "span", "to_dataset"]

Outputs = str | Path | None

_Candidate = tuple[str, Callable[[], Row | None]]
"""The id of a possible row, and the function that makes it."""


def import_file(source: Any, outputs: Outputs = None) -> dict[str, int]:
    """Store the spans of a file, a glob or a DataFrame. Those that are there already are left."""
    load_environment()
    sources = matching(Path(source).expanduser()) if isinstance(source, str | Path) else [source]
    if not sources:
        raise UsageError(f"There is no file {source}.")
    passed_over = Counter[str]()
    spans = (each for source in sources for each in read_spans(source, passed_over))
    counts = add_spans(spans, outputs_folder(outputs))
    if not any(counts.values()):
        raise UsageError(f"There are no spans in {source}.")
    return counts | ({"not_spans": passed_over.total()} if passed_over else {})


def list(limit: int | None = None, outputs: Outputs = None, **filters: Any) -> "pd.DataFrame":
    """The traces that have a matching span, a line each, the newest first."""
    return to_frame(batch_of([*islice(records(False, outputs, **filters), limit)]))


def events(limit: int | None = None, outputs: Outputs = None, **filters: Any) -> "pd.DataFrame":
    """The matching spans, a line each."""
    return to_frame(batch_of([*islice(records(True, outputs, **filters), limit)]))


def pages(
    size: int = 100, events: bool = False, outputs: Outputs = None, **filters: Any
) -> Iterator["pd.DataFrame"]:
    """`list`, or with `events` the spans, in DataFrames of `size` lines."""
    found = records(events, outputs, **filters)
    while page := [*islice(found, size)]:
        yield to_frame(batch_of(page))


def get(id: str, outputs: Outputs = None) -> "pd.DataFrame":
    """Every span of the trace that has this id, or a span with it."""
    return to_frame(batch_of([event(each) for each in spans_of(id, outputs)]))


def spans_of(id: str, outputs: Outputs = None) -> builtins.list[Span]:
    found = find_traces(Filter(ids=id), outputs_folder(outputs))
    if len(found) != 1:
        raise UsageError(f'{len(found) or "No"} traces have an id that starts with "{id}".')
    return [opened(kept) for kept in found[0][0]]


def records(of_events: bool, outputs: Outputs = None, **filters: Any) -> Iterator[Row]:
    """A dict for each matching trace or event, made as it is asked for."""
    for whole, hits in find_traces(Filter(**filters), outputs_folder(outputs)):
        if of_events:
            yield from (event(opened(kept)) | {"source": kept["source"]} for kept in hits)
        else:
            yield _trace([opened(kept) for kept in whole]) | {"source": whole[0]["source"]}


def _times(start: int, end: int) -> Row:
    return {"start": datetime.fromtimestamp(start / 1e9, UTC), "seconds": (end - start) / 1e9}


def event(step: Span) -> Row:
    """A span with what it means spelt out."""
    own: Row = {key: step.get(key) for key in ("trace_id", "span_id", "parent_id", "name", "kind")}
    return (
        own
        | _times(step["start"], step["end"])
        | {
            "input": conventions.input_of(step),
            "output": conventions.output_of(step),
            "context": [document["text"] for document in conventions.documents_of(step)] or None,
            "tokens": sum(conventions.tokens_of(step)) or None,
            "error": step["error"],
            "attributes": step["attributes"],
        }
    )


def _trace(steps: builtins.list[Span]) -> Row:
    ids = {step["span_id"] for step in steps}
    asked, answer = contents.question_and_answer(steps)
    root = next((step for step in steps if step["parent_id"] not in ids), steps[0])
    return {
        "trace_id": root["trace_id"],
        "name": root["name"],
        **_times(steps[0]["start"], max(step["end"] for step in steps)),
        "spans": len(steps),
        "input": asked,
        "output": answer,
        "context": [
            document["text"] for document in conventions.retrieved(conventions.of_the_app(steps))
        ]
        or None,
        "tokens": sum(sum(conventions.tokens_of(step)) for step in conventions.billed(steps))
        or None,
        "error": next((step["error"] for step in steps if step["error"]), None),
    }


def to_dataset(
    name: str,
    events: bool = False,
    rate: float = 1.0,
    seed: int = 0,
    unique: bool = False,
    limit: int | None = None,
    expected: Any = None,
    tags: Sequence[str] = (),
    outputs: Outputs = None,
    conversations: bool = False,
    **filters: Any,
) -> dict[str, Any]:
    """Store a dataset with a row for each matching trace, or with `events` for each span.

    With `conversations`, a row is the `messages` of a trace, or of all that share a session.
    `rate` is the share to sample, and `unique` keeps one row for each input. `expected` is a file
    or DataFrame with `trace_id` and `expected`. Where any traces were imported, those of
    evalpipe's own runs are left out unless `source` names them.
    """
    if not 0 < rate <= 1:
        raise UsageError(f"The sampling rate should be above 0 and at most 1, not {rate:g}.")
    if has_imported(outputs_folder(outputs)):
        filters["source"] = filters.get("source") or IMPORTED
    rows: dict[str, Row] = {}
    skipped = 0
    chosen = Filter(**filters)
    folder = outputs_folder(outputs)
    if conversations and not events:
        candidates = _sessions(find_traces(Filter(source=chosen.source), folder), chosen)
    else:
        candidates = _candidates(find_traces(chosen, folder), events)
    for own_id, make_row in candidates:
        if int(digest([seed, own_id])[:8], 16) / 16**8 >= rate or len(rows) == limit:
            continue
        if row := make_row():
            key = digest(row.get("input") or row["messages"]) if unique else own_id
            rows.setdefault(key, {"id": own_id} | row)
        else:
            skipped += 1
    reason = "no agent or model span has both an input and an output that can be read"
    if not rows:
        raise UsageError(f"{skipped} matched, but {reason}." if skipped else "No trace matches.")
    notes = [f"skipped {skipped}: {reason}"] if skipped else []
    if expected is not None:
        notes.append(_attach(builtins.list(rows.values()), expected))
    if not any(row.get("context") for row in rows.values()):
        rows = {key: {k: v for k, v in row.items() if k != "context"} for key, row in rows.items()}
    return datasets.create(name, rows.values(), tags, outputs) | {
        "skipped": skipped,
        "notes": notes,
    }


def _candidates(traces: Traces, events: bool) -> Iterator[_Candidate]:
    for whole, hits in traces:
        if events:
            for kept in hits:
                yield f"{kept['trace_id']}:{kept['span_id']}", partial(_row_of_event, kept)
        else:
            yield whole[0]["trace_id"], partial(_row_of_trace, whole)


def _sessions(every: Traces, chosen: Filter) -> Iterator[_Candidate]:
    """Each session that has a matching span, with all its traces."""
    sessions = defaultdict(builtins.list)
    for whole, _ in every:
        session = contents.session_of([opened(kept) for kept in whole])
        sessions[session or whole[0]["trace_id"]].append(whole)
    for key, own in sessions.items():
        if any(chosen.matches(kept) for whole in own for kept in whole):
            yield key, partial(_row_of_session, own[::-1])


def _row_of(record: Row) -> Row | None:
    row = {key: record[key] for key in ("input", "output", "context", "trace_id")}
    return None if row["input"] is None or row["output"] is None else row


def _row_of_event(kept: Kept) -> Row | None:
    record = event(opened(kept))
    return _row_of(record | {"output": record["context"]} if record["output"] is None else record)


def _row_of_trace(whole: builtins.list[Kept]) -> Row | None:
    """A trace of several turns has them all in `messages`, beside the last question and answer."""
    spans = [opened(kept) for kept in whole]
    row = _row_of(_trace(spans))
    talk = _messages([spans]) if row else []
    if row and sum(message["role"] == "user" for message in talk) > 1:
        row["messages"] = talk
    return row


def _row_of_session(traces: Sequence[builtins.list[Kept]]) -> Row | None:
    talk = _messages([[opened(kept) for kept in whole] for whole in traces])
    return {"messages": talk, "trace_id": traces[-1][0]["trace_id"]} if talk else None


def _messages(traces: Sequence[builtins.list[Span]]) -> builtins.list[Row]:
    """What was said in these traces, in the chat format. Nothing, if it can't be read."""
    messages: builtins.list[Message] = []
    try:
        for spans in traces:
            messages = contents.joined(messages, contents.conversation(spans))
    except UnknownShape:
        return []
    return in_chat_format(messages)


def _attach(rows: builtins.list[Row], answers: Any) -> str:
    table = read_data(answers).table
    columns = [candidates(name, table.columns) for name in ("trace_id", "expected")]
    if any(len(found) != 1 for found in columns):
        raise UsageError("The expected answers need the columns trace_id and expected.")
    ids = [as_text(cell).strip().lower() for cell in table.column(columns[0][0])]
    by_trace = dict(zip(ids, table.column(columns[1][0]), strict=True))
    if len(by_trace) < len(ids):
        raise UsageError("The expected answers name a trace twice.")
    for row in rows:
        row["expected"] = by_trace.get(row["trace_id"].lower())
    found = sum(row["expected"] is not None for row in rows)
    if not found:
        raise UsageError("None of the expected answers has the trace_id of one of these traces.")
    return f"{found} of {len(rows)} rows have an expected answer"
