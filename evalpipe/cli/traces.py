"""The commands for traces."""

from collections import Counter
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
    ids: list[str] | None,
    kind: str | None,
    since: str | None,
    until: str | None,
    contains: str | None,
    attributes: list[str] | None,
    source: str | None,
) -> dict[str, Any]:
    """The filters that were given, as keywords of `ep.traces`."""
    if any("=" not in pair for pair in attributes or ()):
        raise UsageError("--attribute takes KEY=VALUE.")
    given = {
        "ids": ids,
        "kind": kind,
        "since": since,
        "until": until,
        "contains": contains,
        "attributes": dict(pair.split("=", 1) for pair in attributes or ()),
        "source": source,
    }
    return {key: value for key, value in given.items() if value}


def traces_import(
    files: Annotated[list[str], typer.Argument(metavar="FILE...")],
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Store the spans of OTLP JSON, Jaeger JSON, or a table as Phoenix exports."""
    from evalpipe.traces import api

    counts = Counter[str]()
    for file in files:
        counts.update(api.import_file(file, outputs))
    if others := counts.get("not_spans"):
        note(f"documents of logs or metrics, which were left out: {others:,}")
    known = f"; {counts['duplicates']:,} were there already" if counts["duplicates"] else ""
    told = f"Imported {counts['spans']:,} spans of {counts['traces']:,} traces{known}."
    report(dict(counts), json, told)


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

    filters = filters_of(ids, kind, since, until, contains, attributes, source)
    records = api.records(events, outputs, **filters)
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
