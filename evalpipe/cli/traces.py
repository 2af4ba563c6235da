"""The commands for traces."""

from itertools import islice
from typing import Annotated, Any

import typer

from evalpipe.cli.output import Json, Limit, Outputs, note, option, print_json, report
from evalpipe.core.errors import UsageError

Ids = Annotated[list[str] | None, option("A trace's or span's id, or its start.", "--id")]
Kind = Annotated[str | None, option("llm, retriever, tool, agent, chain, ...")]
Since = Annotated[str | None, option("A date, a time in UTC, or such as 7d.")]
Until = Annotated[str | None, option("Likewise.")]
Contains = Annotated[str | None, option("Text in a span's name or attributes.")]
Attributes = Annotated[
    list[str] | None, option("A span's attribute.", "--attribute", metavar="KEY=VALUE")
]
Source = Annotated[str | None, option('"imported", or the name or id of a run.')]


def filters_of(
    ids: Any, kind: Any, since: Any, until: Any, contains: Any, attributes: Any, source: Any
) -> Any:
    if any("=" not in pair for pair in attributes or ()):
        raise UsageError("--attribute takes KEY=VALUE.")
    pairs = dict(pair.split("=", 1) for pair in attributes or ())
    given = {"ids": ids, "kind": kind, "since": since, "until": until, "contains": contains}
    return {
        key: value
        for key, value in (given | {"attributes": pairs, "source": source}).items()
        if value
    }


def traces_import(
    files: Annotated[list[str], typer.Argument(metavar="FILE...")],
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Store the spans of OTLP JSON, Jaeger JSON, or a table as Phoenix exports."""
    from evalpipe.traces import api

    each = [api.import_file(file, outputs) for file in files]
    counts = {key: sum(found.get(key, 0) for found in each) for own in each for key in own}
    if others := counts.get("not_spans"):
        note(f"documents of logs or metrics, which were left out: {others:,}")
    known = f"; {counts['duplicates']:,} were there already" if counts["duplicates"] else ""
    report(
        counts, json, f"Imported {counts['spans']:,} spans of {counts['traces']:,} traces{known}."
    )


def traces_list(
    events: Annotated[
        bool, option("List the matching spans, not their traces.", "--events")
    ] = False,
    ids: Ids = None,
    kind: Kind = None,
    since: Since = None,
    until: Until = None,
    contains: Contains = None,
    attributes: Attributes = None,
    source: Source = None,
    limit: Limit = 50,
    page: Annotated[int, typer.Option(min=1, help="Which page of --limit lines.")] = 1,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """List traces or their events, the newest first."""
    from evalpipe.cli.tables import table
    from evalpipe.core.values import preview
    from evalpipe.traces import api

    records = api.records(
        events, outputs, **filters_of(ids, kind, since, until, contains, attributes, source)
    )
    found = list(islice(records, (page - 1) * limit, page * limit or None))
    if next(records, None):
        note(f"there are more: --page {page + 1}, or --limit 0 for all")
    if json or not found:
        report({"events" if events else "traces": found}, json, "Nothing matches.")
        return
    key, other = ("span_id", "kind") if events else ("trace_id", "spans")
    rows = (
        [
            each[key][:16],
            f"{each['start']:%Y-%m-%d %H:%M}",
            str(each[other]),
            preview(each["input"] or each["name"], 32),
        ]
        for each in found
    )
    table([key, "start (UTC)", other, "input"], rows)


def traces_show(id: str, json: Json = False, outputs: Outputs = None) -> None:
    """Draw a trace as a tree."""
    from evalpipe.cli.tables import line
    from evalpipe.core.values import preview
    from evalpipe.traces import api, conventions

    steps = [
        (depth, api.event(step)) for depth, step in conventions.tree(api.spans_of(id, outputs))
    ]
    if json:
        print_json({"trace_id": steps[0][1]["trace_id"], "spans": [step for _, step in steps]})
        return
    for depth, step in steps:
        indent = "│ " * min(depth, 20)
        tokens = f" · {step['tokens']:,} tokens" if step["tokens"] else ""
        facts = f"  {step['kind']} · {step['seconds']:.3f} s{tokens}"
        line(
            (indent[:-2] + ("├ " if depth else ""), "dim"),
            (step["name"], "bold"),
            (facts, "dim"),
            whole=True,
        )
        for key in ("input", "context", "output", "error"):
            if step[key] is not None:
                line(
                    (f"{indent}│ {key}: ", "dim"),
                    preview(step[key], max(30, 68 - len(indent))),
                    whole=True,
                )


COMMANDS: dict[str, Any] = {"import": traces_import, "list": traces_list, "show": traces_show}
