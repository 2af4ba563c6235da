"""The commands for stored datasets."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evalpipe.cli.output import Json, Limit, Outputs, check_is_new, note, option, report
from evalpipe.cli.traces import Attributes, Contains, Ids, Since, Source, Until, filters_of
from evalpipe.core.errors import UsageError

if TYPE_CHECKING:
    from evalpipe.generate.writing import Order

Tags = Annotated[list[str] | None, option("A tag to add. May be repeated.", "--tag")]
FromRun = Annotated[str | None, option("Take a run's rows and outputs.", metavar="RUN")]
Sheet = Annotated[str | None, option("Which sheet of a workbook to read.")]
Encoding = Annotated[str | None, option("A text file's encoding. Default: UTF-8.")]
Columns = Annotated[str | None, option("Column names, for a table with no header.", metavar="A,B")]
Header = Annotated[bool, option("Take the first line for the header.", "--header")]
Records = Annotated[str | None, option("The path to a JSON document's rows.", metavar="PATH")]
Version = Annotated[int | None, option("Default: the latest.")]

_DEFAULT_ROWS = 100
_SHOWN_COLUMNS = 6


def _store(
    write: Callable[..., dict[str, Any]],
    name: str,
    file: str | None,
    from_run: str | None,
    reading: dict[str, Any],
    tags: Sequence[str],
    outputs: Path | None,
) -> dict[str, Any]:
    """Store the rows of a file or a run. `write` is `datasets.create` or `datasets.add`."""
    from evalpipe.data.readers.advice import advice_as_options
    from evalpipe.data.readers.files import FILE_KEYS
    from evalpipe.results.store import find_run

    if (file is None) == (from_run is None):
        raise UsageError("Give one source of rows: a FILE, or an option such as --from-run.")
    if from_run and reading:
        raise UsageError(f"--{next(iter(reading))} goes with a FILE, and not with --from-run.")
    rows = find_run(from_run, outputs, sure=True) if from_run else file
    with advice_as_options(FILE_KEYS):
        return write(name, rows, tags, outputs, **reading)


def _report_stored(info: dict[str, Any], json: bool) -> None:
    for text in info.get("notes", ()):
        note(text)
    report(info, json, f"{info['name']} version {info['version']} has {info['rows']:,} rows.")


def datasets_create(
    name: str,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]", help="A file of rows, or a glob.")
    ] = None,
    tags: Tags = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    columns: Columns = None,
    header: Header = False,
    records: Records = None,
    from_run: FromRun = None,
    from_documents: Annotated[
        list[str] | None, option("Have a model write rows from these files.", metavar="GLOB")
    ] = None,
    model: Annotated[str | None, option("The model that writes them.")] = None,
    api_base: Annotated[
        str | None, option("Its address, if it is your own server.", metavar="URL")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many it is to write.")] = _DEFAULT_ROWS,
    max_cost: Annotated[float | None, typer.Option(min=0, help="In dollars.")] = None,
    plan: Annotated[bool, option("Only estimate the cost.", "--plan")] = False,
    refresh: Annotated[bool, option("Ask for new replies.", "--refresh")] = False,
    kind: Annotated[
        list[str] | None,
        option("From documents: question, unanswerable or goal. From traces: a span's kind."),
    ] = None,
    from_traces: Annotated[bool, option("A row for each matching trace.", "--from-traces")] = False,
    from_events: Annotated[bool, option("A row for each matching span.", "--from-events")] = False,
    conversations: Annotated[
        bool, option("A row for each session of traces.", "--conversations")
    ] = False,
    ids: Ids = None,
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
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Store rows as a dataset, or as its next version.

    \b
      evalpipe datasets create support questions.xlsx --tag golden
      evalpipe datasets create faq --from-documents "docs/**/*.md" --model openai/gpt-6-luna
      evalpipe datasets create production --from-traces --since 7d --sample 0.1 --unique
    """
    files = files or []
    tags = tags or []
    kinds = [each for text in kind or () for each in text.split(",")]
    reading = _reading(sheet, encoding, columns, header, records)
    filters = filters_of(ids, None, since, until, contains, attributes, source)
    is_of_traces = from_traces or from_events
    for_traces = (filters, sample != 1, unique, limit, expected, conversations)
    for_documents = (model, api_base, rows != _DEFAULT_ROWS, max_cost is not None, plan, refresh)
    if any(for_traces) and not is_of_traces:
        raise UsageError("Filters go with --from-traces or --from-events.")
    if any(for_documents) and not from_documents:
        raise UsageError("--model, --rows and the like go with --from-documents.")
    if sum(map(bool, (from_documents, is_of_traces, from_run, reading))) > 1:
        own = "".join(f" --{key} goes with a FILE." for key in reading)
        raise UsageError(f"Give one source of rows.{own}")

    if from_documents:
        from evalpipe.generate.writing import Order

        documents = [*from_documents, *files]  # a shell may have expanded the glob into arguments
        order = Order(
            documents, _writer(model, api_base), rows, kinds or ["question"], seed, max_cost
        )
        info = _generate(name, order, tags, plan, refresh, outputs)
    elif is_of_traces:
        from evalpipe.traces import api

        if files or len(kinds) > 1:
            raise UsageError("Traces take no FILE, and one --kind.")
        if from_events and (from_traces or conversations):
            raise UsageError("--from-events can't go with --from-traces or --conversations.")
        if kinds:
            filters["kind"] = kinds[0]
        info = api.to_dataset(
            name,
            events=from_events,
            rate=sample,
            seed=seed,
            unique=unique,
            limit=limit,
            expected=expected,
            tags=tags,
            outputs=outputs,
            conversations=conversations,
            **filters,
        )
    else:
        from evalpipe.data import datasets

        if len(files) > 1:
            raise UsageError("Give one FILE, or a glob in quotes.")
        if kinds:
            raise UsageError("--kind goes with --from-documents, --from-traces or --from-events.")
        file = files[0] if files else None
        info = _store(datasets.create, name, file, from_run, reading, tags, outputs)

    if plan:
        report(info, json, "Nothing was sent.")
    else:
        _report_stored(info, json)


def _writer(model: str | None, api_base: str | None) -> dict[str, str]:
    """The settings of the model that writes a test set."""
    if not model:
        raise UsageError("--from-documents needs a --model, such as openai/gpt-6-luna.")
    return {"name": model, "api_base": api_base} if api_base else {"name": model}


def _generate(
    name: str,
    order: "Order",
    tags: Sequence[str],
    is_plan: bool,
    refresh: bool,
    outputs: Path | None,
) -> dict[str, Any]:
    from evalpipe.core.files import outputs_folder
    from evalpipe.engine.pipeline import Options
    from evalpipe.generate.writing import write_test_set

    options = Options(
        outputs_folder(outputs), save=False, refresh=refresh, progress=True, dry_run=is_plan
    )
    return write_test_set(name, order, tags, options, note)


def _reading(
    sheet: str | None, encoding: str | None, columns: str | None, header: bool, records: str | None
) -> dict[str, Any]:
    names = columns and [name.strip() for name in columns.strip("[]").split(",")]
    given = {
        "sheet": sheet,
        "encoding": encoding,
        "columns": names,
        "header": header,
        "records": records,
    }
    return {key: value for key, value in given.items() if value}


def datasets_add(
    name: str,
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="A file of rows, or a glob.")
    ] = None,
    tags: Tags = None,
    from_run: FromRun = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    columns: Columns = None,
    header: Header = False,
    records: Records = None,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Make a new version with more rows."""
    from evalpipe.data import datasets

    reading = _reading(sheet, encoding, columns, header, records)
    info = _store(datasets.add, name, file, from_run, reading, tags or (), outputs)
    _report_stored(info, json)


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
    version: Version = None,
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

    info = datasets.info(name, version, outputs)
    stored = ParquetReader(datasets.path_of(name, version, outputs))
    rows = rows_of(stored.take(range(min(limit or len(stored), len(stored)))))
    _report_stored(info | {"data": rows}, json)
    if not json:
        shown = info["columns"][:_SHOWN_COLUMNS]
        table(shown, ([preview(row[column], 60) for column in shown] for row in rows))


def datasets_export(
    name: str,
    file: Path,
    version: Version = None,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Write a dataset to a CSV, xlsx, JSON Lines or Parquet file, to read or to edit."""
    from evalpipe.data import datasets
    from evalpipe.data.readers.sources import read_files
    from evalpipe.report.export import write_table_file

    check_is_new(file, "your edits")
    table = read_files([datasets.path_of(name, version, outputs)]).table
    for text in write_table_file(table, file):
        note(text)
    report({"path": str(file), "rows": len(table)}, json, f"Wrote {len(table):,} rows to {file}.")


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
    "export": datasets_export,
    "delete": datasets_delete,
}
