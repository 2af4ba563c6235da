"""The commands for stored datasets and for traces."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from evalpipe.cli.output import Json, Outputs, note, print_json, report
from evalpipe.cli.results import Limit
from evalpipe.core.errors import UsageError


def _text(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


File = Annotated[str | None, typer.Argument(metavar="[FILE]", help="A file of rows, or a glob.")]
Tags = Annotated[list[str] | None, _text("A tag to add. May be repeated.", "--tag")]
FromRun = Annotated[str | None, _text("Take a run's rows and outputs.", metavar="RUN")]
Sheet = Annotated[str | None, _text("Of a workbook that has several.")]
Encoding = Annotated[str | None, _text("Of a text file that is not UTF-8.")]
Ids = Annotated[list[str] | None, _text("A trace's or span's id, or its start.", "--id")]
Kind = Annotated[str | None, _text("llm, retriever, tool, agent, chain, ...")]
Since = Annotated[str | None, _text("A date, a time in UTC, or such as 7d.")]
Until = Annotated[str | None, _text("Likewise.")]
Contains = Annotated[str | None, _text("Text in a span's name or attributes.")]
Attributes = Annotated[
    list[str] | None, _text("A span's attribute.", "--attribute", metavar="KEY=VALUE")
]
Source = Annotated[str | None, _text('"imported", or the name or id of a run.')]


def _filters(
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


def _rows(file: str | None, from_run: str | None, outputs: Path | None) -> Any:
    from evalpipe.results.store import find_run

    if (file is None) == (from_run is None):
        raise UsageError("Give one source of rows: a FILE, or an option such as --from-run.")
    return find_run(from_run, outputs, sure=True) if from_run else file


def _stored(info: dict[str, Any], json: bool) -> None:
    for text in info.get("notes", ()):
        note(text)
    report(info, json, f"{info['name']} version {info['version']} has {info['rows']:,} rows.")


def datasets_create(
    name: str,
    file: File = None,
    tags: Tags = None,
    from_run: FromRun = None,
    from_traces: Annotated[bool, _text("A row for each matching trace.", "--from-traces")] = False,
    from_events: Annotated[bool, _text("A row for each matching span.", "--from-events")] = False,
    ids: Ids = None,
    kind: Kind = None,
    since: Since = None,
    until: Until = None,
    contains: Contains = None,
    attributes: Attributes = None,
    source: Source = None,
    sample: Annotated[float, _text("The share of the traces to take.", metavar="RATE")] = 1.0,
    seed: int = 0,
    unique: Annotated[bool, _text("Keep one row for each input.", "--unique")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many, the newest.")] = None,
    expected: Annotated[Path | None, _text("Answers, by trace_id.", metavar="FILE")] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Store rows as a dataset, or as its next version.

    \b
      evalpipe datasets create support questions.xlsx --tag golden
      evalpipe datasets create production --from-traces --since 7d --sample 0.1 --unique
    """
    from evalpipe.data import datasets, traces

    filters = _filters(ids, kind, since, until, contains, attributes, source)
    if (from_traces or from_events) and not (file or from_run):
        choice = (from_events, sample, seed, unique, limit, expected)
        _stored(traces.to_dataset(name, *choice, tags or (), outputs, **filters), json)
    elif from_traces or from_events or filters or sample != 1 or unique or limit or expected:
        raise UsageError("Filters go with --from-traces or --from-events, and those take no FILE.")
    else:
        rows = _rows(file, from_run, outputs)
        _stored(
            datasets.create(name, rows, tags or (), outputs, sheet=sheet, encoding=encoding), json
        )


def datasets_add(
    name: str,
    file: File = None,
    tags: Tags = None,
    from_run: FromRun = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Make a new version with more rows."""
    from evalpipe.data import datasets

    rows = _rows(file, from_run, outputs)
    _stored(datasets.add(name, rows, tags or (), outputs, sheet=sheet, encoding=encoding), json)


def datasets_list(
    tag: Annotated[str | None, _text("Only those with this tag.")] = None,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """List the stored datasets."""
    from evalpipe.cli.tables import table
    from evalpipe.data import datasets

    found = datasets.infos(tag, outputs)
    if json or not found:
        report({"datasets": found}, json, "There are no such datasets.")
        return
    rows = (
        [e["name"], str(e["version"]), f"{e['rows']:,}", ", ".join(e["tags"]), e["created"]]
        for e in found
    )
    table(["name", "version", "rows", "tags", "created"], rows, right=[1, 2])


def datasets_show(
    name: str,
    version: Annotated[int | None, _text("Default: the latest.")] = None,
    limit: Limit = 10,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Show a dataset's first rows."""
    from evalpipe.cli.tables import table
    from evalpipe.core.table import rows_of
    from evalpipe.core.values import preview
    from evalpipe.data import datasets
    from evalpipe.data.parquet import ParquetReader

    info, stored = (
        datasets.info(name, version, outputs),
        ParquetReader(datasets.path_of(name, version, outputs)),
    )
    rows = rows_of(stored.take(range(min(limit or len(stored), len(stored)))))
    _stored(info | {"data": rows}, json)
    if not json:
        table(
            info["columns"][:6],
            ([preview(cell, 60) for cell in list(row.values())[:6]] for row in rows),
        )


def datasets_delete(name: str, json: Json = False, outputs: Outputs = None) -> None:
    """Delete a dataset with all its versions."""
    from evalpipe.data import datasets

    datasets.delete(name, outputs)
    report({"deleted": name}, json, f"Deleted {name}.")


def traces_import(
    files: Annotated[list[str], typer.Argument(metavar="FILE...")],
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Store the spans of OTLP JSON, Jaeger JSON, or a table as Phoenix exports."""
    from evalpipe.data import traces

    each = [traces.import_file(file, outputs) for file in files]
    counts = {key: sum(found[key] for found in each) for key in each[0]}
    known = f"; {counts['duplicates']:,} were there already" * bool(counts["duplicates"])
    report(
        counts, json, f"Imported {counts['spans']:,} spans of {counts['traces']:,} traces{known}."
    )


def traces_list(
    events: Annotated[
        bool, _text("List the matching spans, not their traces.", "--events")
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
    from evalpipe.data import traces

    records = traces.records(
        events, outputs, **_filters(ids, kind, since, until, contains, attributes, source)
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
    from evalpipe.data import spans, traces

    steps = [
        (depth, traces.event(step)) for depth, step in spans.tree(traces.spans_of(id, outputs))
    ]
    if json:
        print_json({"trace_id": steps[0][1]["trace_id"], "spans": [step for _, step in steps]})
        return
    for depth, step in steps:
        indent = "│ " * min(depth, 20)
        tokens = f" · {step['tokens']:,} tokens" if step["tokens"] else ""
        facts = f"  {step['kind']} · {step['seconds']:.3f} s{tokens}"
        line(
            (indent[:-2] + "├ " * bool(depth), "dim"),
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


DATASETS: dict[str, Any] = {
    "create": datasets_create,
    "add": datasets_add,
    "list": datasets_list,
    "show": datasets_show,
    "delete": datasets_delete,
}
TRACES: dict[str, Any] = {"import": traces_import, "list": traces_list, "show": traces_show}
