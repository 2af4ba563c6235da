"""The commands for stored datasets."""

from pathlib import Path
from typing import Annotated, Any

import typer

from evalpipe.cli.output import Json, Limit, Outputs, note, option, report
from evalpipe.cli.traces import Attributes, Contains, Ids, Kind, Since, Source, Until, filters_of
from evalpipe.core.errors import UsageError

File = Annotated[str | None, typer.Argument(metavar="[FILE]", help="A file of rows, or a glob.")]
Tags = Annotated[list[str] | None, option("A tag to add. May be repeated.", "--tag")]
FromRun = Annotated[str | None, option("Take a run's rows and outputs.", metavar="RUN")]
Sheet = Annotated[str | None, option("Of a workbook that has several.")]
Encoding = Annotated[str | None, option("Of a text file that is not UTF-8.")]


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
    from_traces: Annotated[bool, option("A row for each matching trace.", "--from-traces")] = False,
    from_events: Annotated[bool, option("A row for each matching span.", "--from-events")] = False,
    ids: Ids = None,
    kind: Kind = None,
    since: Since = None,
    until: Until = None,
    contains: Contains = None,
    attributes: Attributes = None,
    source: Source = None,
    sample: Annotated[float, option("The share of the traces to take.", metavar="RATE")] = 1.0,
    seed: int = 0,
    unique: Annotated[bool, option("Keep one row for each input.", "--unique")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many, the newest.")] = None,
    expected: Annotated[Path | None, option("Answers, by trace_id.", metavar="FILE")] = None,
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
    from evalpipe.data import datasets
    from evalpipe.traces import api

    filters = filters_of(ids, kind, since, until, contains, attributes, source)
    if (from_traces or from_events) and not (file or from_run):
        choice = (from_events, sample, seed, unique, limit, expected)
        _stored(api.to_dataset(name, *choice, tags or (), outputs, **filters), json)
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
    tag: Annotated[str | None, option("Only those with this tag.")] = None,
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
    version: Annotated[int | None, option("Default: the latest.")] = None,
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


COMMANDS: dict[str, Any] = {
    "create": datasets_create,
    "add": datasets_add,
    "list": datasets_list,
    "show": datasets_show,
    "delete": datasets_delete,
}
