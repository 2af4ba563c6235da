"""The commands for those who label in a spreadsheet."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from evalpipe.cli.output import (
    Json,
    Outputs,
    RunName,
    WordMap,
    check_is_new,
    note,
    print_json,
    report,
)


def sample(
    run: RunName,
    file: Path,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to draw.")] = 50,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Write a random sample of a run to a sheet, with an empty column `label` and no scores."""
    from evalpipe.report.export import write_table_file
    from evalpipe.results.labels.sampling import note_drawn
    from evalpipe.results.labels.sheets import sample_sheet
    from evalpipe.results.store import find_run

    found = find_run(run, outputs, sure=True)
    check_is_new(file, "labels")
    sheet = sample_sheet(found, rows)
    for text in write_table_file(sheet, file):
        note(text)
    note_drawn(found, len(sheet), outputs)
    then = f"evalpipe labels import {found.id} {file} --name NAME"
    told = f"Wrote {len(sheet):,} rows to {file}. Fill in `label`, and then: {then}"
    report({"path": str(file), "run": found.id, "rows": len(sheet)}, json, told)


def import_(
    run: RunName,
    file: Path,
    name: Annotated[str, typer.Option(help="The label set to add to.")],
    word_map: WordMap = None,
    choices: Annotated[
        str, typer.Option(metavar="A,B", help="Labels of your own, which no judge gives.")
    ] = "",
    who: Annotated[
        str | None,
        typer.Option(help="Who labelled. Default: the column `who`, or else your user name."),
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="Which tab of a workbook to read.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="That of a text file, such as cp1252. Default: UTF-8.")
    ] = None,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Add a sheet's labels to a set. It reads `row_id`, `label`, and any `trial`, `note`, `who`."""
    from evalpipe.core.secrets import load_environment
    from evalpipe.data.readers.files import FileOptions
    from evalpipe.results.labels.importing import ImportOptions, read_sheet
    from evalpipe.results.labels.store import LabelSet
    from evalpipe.results.labels.words import read_mapping
    from evalpipe.results.store import find_run

    load_environment()
    found = find_run(run, outputs, sure=True)
    label_set = LabelSet(name, outputs)
    options = ImportOptions(
        file=FileOptions(sheet=sheet, encoding=encoding),
        mapping=read_mapping(word_map or []),
        choices=[choice.strip() for choice in choices.split(",") if choice.strip()],
        who=who,
    )
    read = read_sheet(found, file, label_set, options, outputs)
    label_set.add(read.entries)
    for text in read.notices:
        note(text)
    imported = sum(bool(entry.label) for entry in read.entries)
    notes_only = len(read.entries) - imported
    told = f'Added {imported:,} {"label" if imported == 1 else "labels"} to "{name}".'
    if notes_only:
        told += f" Notes kept from lines with no label: {notes_only:,}."
    if read.blank:
        told += f" Lines left blank: {read.blank:,}."
    for person, count in read.replaced.items():
        told += f"\n{count:,} of them replaced a different label by {person}."
    if read.replaced:
        told += " If two people labelled, import each one's sheet again with their own --who."
    facts = {"name": name, "imported": imported, "notes_only": notes_only, "blank": read.blank}
    report(facts | {"replaced": sum(read.replaced.values())}, json, told)


def list_(json: Json = False, outputs: Outputs = None) -> None:
    """List the label sets."""
    from evalpipe.cli.tables import line, table
    from evalpipe.results.labels.store import LabelSet, set_names

    sets: list[dict[str, Any]] = []
    for name in set_names(outputs):
        labels = LabelSet(name, outputs).labels()
        counts = dict(Counter(label.label for label in labels).most_common())
        people = sorted({label.who for label in labels})
        updated = max((label.when for label in labels), default=None)
        sets.append(
            {
                "name": name,
                "labels": len(labels),
                "counts": counts,
                "who": people,
                "updated": updated,
            }
        )
    if json:
        print_json({"sets": sets})
        return
    if not sets:
        line("There are no labels yet. Make some with `evalpipe ui` or `evalpipe labels sample`.")
    rows = (
        [
            each["name"],
            f"{each['labels']:,}",
            ", ".join(f"{label} {count:,}" for label, count in each["counts"].items()),
            ", ".join(each["who"]),
            (each["updated"] or "")[:10],
        ]
        for each in sets
    )
    table(["name", "labels", "of which", "by", "updated"], rows, right=[1])


def export(name: str, file: Path, json: Json = False, outputs: Outputs = None) -> None:
    """Write a set's labels and notes to a table, with what was labelled, by whom and when."""
    from evalpipe.core.table import Table
    from evalpipe.report.export import write_table_file
    from evalpipe.results.labels.store import LabelSet

    labels = LabelSet.existing(name, outputs).entries()
    check_is_new(file, "labels")
    columns = ("row_id", "trial", "input", "output", "label", "note", "who", "when", "run")
    table = Table([{column: [getattr(label, column) for label in labels] for column in columns}])
    for text in write_table_file(table, file):
        note(text)
    count = sum(bool(label.label) for label in labels)
    told = f"Wrote {count:,} labels to {file}."
    if count < len(labels):
        told += f" Notes with no label: {len(labels) - count:,}."
    report({"path": str(file), "labels": count}, json, told)


COMMANDS: dict[str, Any] = {"sample": sample, "import": import_, "list": list_, "export": export}
