"""The commands that read stored runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from evalpipe.cli.ci_files import CiFiles, JunitFile, MarkdownFile
from evalpipe.cli.output import Json, Limit, Outputs, RunName, WordMap, note, print_json, report
from evalpipe.cli.running import print_sweep
from evalpipe.core.errors import UsageError


def show(
    run: RunName,
    metric: Annotated[str | None, typer.Option(help="Rank the rows by this metric alone.")] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Show the rows with errors.")] = False,
    limit: Limit = 5,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Print a run's summary and its worst rows."""
    from evalpipe.cli.rows import print_rows
    from evalpipe.report.rows.worst import worst_rows
    from evalpipe.results.store import find_runs
    from evalpipe.results.sweep import compared

    runs = find_runs(run, outputs)
    sweep = compared(runs)
    rows = worst_rows(runs[-1], metric, errors, limit)
    if json:
        print_json(runs[-1].summary | sweep.to_dict() | {"worst_rows": rows})
        return
    print_sweep(sweep, json=False)
    of_run = f" of {sweep.labels[-1]}" if len(runs) > 1 else ""
    print_rows(rows, f"{'Rows with errors' if errors else 'Worst rows'}{of_run}", errors)


def view(run: RunName, json: Json = False, outputs: Outputs = None) -> None:
    """Open a run's report in the browser. A spec's name opens its latest run or sweep."""
    import webbrowser

    from evalpipe.report.html import write_report
    from evalpipe.results.store import find_runs
    from evalpipe.results.sweep import compared

    runs = find_runs(run, outputs)
    folder = Path(str(runs[0].path))
    sweep = runs[0].summary.get("sweep")
    path = folder.with_name(f"sweep-{sweep}.html") if len(runs) > 1 else folder / "report.html"
    if not path.is_file():
        write_report(compared(runs), path)
    report({"path": str(path)}, json, str(path))
    if not webbrowser.open(path.resolve().as_uri()):
        note("no browser was found: open that file yourself")


def export(run: RunName, file: Path, json: Json = False, outputs: Outputs = None) -> None:
    """Write a run's rows and scores to a table.

    FILE ends in .csv, .tsv, .xlsx, .jsonl or .parquet.
    """
    from evalpipe.report.export import export as write
    from evalpipe.results.store import find_run

    found = find_run(run, outputs, sure=True)
    for text in write(found, file):
        note(text)
    lines = found.summary["rows"] * found.n_trials
    report({"path": str(file), "rows": lines}, json, f"Wrote {lines:,} rows to {file}.")


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="The first is the base.")],
    json: Json = False,
    outputs: Outputs = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
) -> None:
    """Say whether runs are better or worse than a base.

    \b
      evalpipe compare before after
      evalpipe compare 20250630-091500-3f9a1c rag --markdown verdict.md
    """
    from evalpipe.cli.summary import print_origins, print_regressions
    from evalpipe.core.values import digest
    from evalpipe.report.html import write_report
    from evalpipe.results.store import find_run, find_runs
    from evalpipe.results.sweep import compared

    ci_files = CiFiles(junit, markdown)
    with ci_files.reporting_errors("compare"):
        if len(runs) == 1:
            found = find_runs(runs[0], outputs)
        else:
            found = [find_run(reference, outputs, sure=True) for reference in runs]
        if len(found) < 2:
            raise UsageError("compare needs a base and at least one other run.")
        sweep = compared(found, strict=True)
    name = f"compare-{digest([run.id for run in found])[:12]}.html"
    try:
        sweep.report = write_report(sweep, Path(str(found[-1].path)).with_name(name))
    except OSError as error:
        note(f"the report was not written: {error}")
    ci_files.write(sweep)
    print_sweep(sweep, json)
    if not json:
        print_regressions(sweep)
        print_origins(sweep)


def baseline(run: RunName, file: Path, json: Json = False, outputs: Outputs = None) -> None:
    """Write a run's row scores to a small file, for max_drop gates."""
    from evalpipe.report.wording import number
    from evalpipe.results.store import find_run

    found = find_run(run, outputs, sure=True)
    found.as_baseline().write(file)
    facts = {"path": str(file), "run": found.id, "rows": found.summary["rows"]}
    for gate in found.summary["gates"]:
        if not gate["passed"]:
            note(f"this run failed its gate on {gate['metric']}: {gate['reason']}")
    means = (
        f"{name} {number(own['mean'])}" for name, own in found.metrics.items() if "mean" in own
    )
    told = f"Wrote {file} from {found.id} ({', '.join(means)})."
    report(facts, json, f"{told} Commit it, and name it as `baseline` in the spec.")


def calibrate(
    run: RunName,
    metric: str,
    labels: Annotated[
        str, typer.Option(metavar="NAME", help="A label set, or a column of labels.")
    ],
    against: Annotated[
        str | None,
        typer.Option(
            metavar="OTHER", help="A metric to compare with, or RUN:METRIC of another run."
        ),
    ] = None,
    word_map: WordMap = None,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Measure how far a judge agrees with people."""
    from evalpipe.cli.calibration import print_calibration
    from evalpipe.results.calibration import calibrate as measure
    from evalpipe.results.labels.words import read_mapping
    from evalpipe.results.store import find_run

    mapping = read_mapping(word_map or [])
    found = measure(find_run(run, outputs, sure=True), metric, labels, against, mapping, outputs)
    for text in found["notes"]:
        note(text)
    if json:
        print_json(found)
    else:
        print_calibration(found)


def runs_list(
    name: Annotated[str | None, typer.Argument(help="Only the runs of this spec.")] = None,
    metric: Annotated[str | None, typer.Option(help="Show this metric's history.")] = None,
    since: Annotated[str | None, typer.Option(help="A date, a time, or such as 7d.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only runs with this override.")
    ] = None,
    status: Annotated[str | None, typer.Option(help="passed, failed or incomplete.")] = None,
    limit: Limit = 30,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """List the latest runs, oldest first."""
    from evalpipe.cli.summary import print_runs
    from evalpipe.results.store import choose_runs

    runs = choose_runs(outputs, name, metric, since, where or [], status)
    shown = runs[-limit:] if limit else runs
    if len(shown) < len(runs):
        note(f"{len(runs) - len(shown)} earlier runs are left out; --limit 0 shows all")
    if json:
        print_json({"runs": [run.summary for run in shown]})
    else:
        print_runs(shown, metric)


def runs_delete(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...")],
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Delete runs. The cache keeps their results."""
    from evalpipe.results.store import delete_run, find_run

    found = {run.id: run for run in (find_run(name, outputs, sure=True) for name in runs)}
    for run in found.values():
        delete_run(run)
    report({"deleted": list(found)}, json, f"Deleted {', '.join(found)}.")


RUNS: dict[str, Any] = {"list": runs_list, "delete": runs_delete}
