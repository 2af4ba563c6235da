"""The summary of a run, a sweep or a comparison, made to fit 80 columns; and a list of runs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from evalpipe.cli.tables import Cell, console, line, table
from evalpipe.core.values import preview
from evalpipe.report import wording
from evalpipe.results import store
from evalpipe.results.run import Run, metric_names
from evalpipe.results.sweep import Sweep

_STYLES = {"better": "green", "worse": "red", "inconclusive": ""}
_MARKS = {"better": " ▲", "worse": " ▼", "inconclusive": ""}
_CAUSES = 3
_SLICES = 8
_VERDICTS = 12


def print_summary(sweep: Sweep) -> None:
    if len(sweep) == 1:
        _run(sweep[0])
    else:
        _sweep(sweep)
    for run, label in zip(sweep, sweep.labels, strict=True):
        _faults(run, f"{label}: " if len(sweep) > 1 else "")
    if told := wording.early_stop(sweep[-1]):
        line(told)
    path = sweep.report
    if not path and len(sweep) == 1 and sweep[0].path:
        path = sweep[0].path / "report.html"
    if path:
        line(("report ", "dim"), str(path), whole=True)


def _run(run: Run) -> None:
    facts = [wording.size(run), wording.duration(run.summary["seconds"]), wording.money(run)]
    facts.append(run.summary.get("note") or "")
    line((run.name, "bold"), "  ", " · ".join(filter(None, facts)))
    line()
    rows: list[list[Cell]] = []
    for name, figures in run.metrics.items():
        value, ends = wording.figure(run, name)
        counts = (wording.counts(figures), "red" if figures["errors"] else "")
        rows.append(
            [
                wording.title(run, name),
                (wording.number(value), "bold"),
                wording.interval(ends),
                counts,
            ]
        )
    table(["metric", "value", "95% interval", "counts"], rows, right=[1])
    for name in run.metrics:
        if told := wording.details(run, name):
            line((preview(f"{name}: {told}", console().width), "dim"))
    for column, slices in run.summary["slices"].items():
        _slices(run, column, slices)
    line()
    if told := wording.conversations(run):
        line((told, "dim"))
    _reuse([run])


def _slices(run: Run, column: str, slices: dict[str, Any]) -> None:
    names = []
    room = console().width - 26  # what the slice's name and its count leave
    for name in run.metrics:
        room -= max(len(name), 5) + 2
        if room >= 0:
            names.append(name)
    largest = sorted(slices, key=lambda value: -slices[value]["rows"])[:_SLICES]
    rows = [
        [preview(value, 18), f"{own['rows']:,}"]
        + [wording.number(wording.figure(run, name, own["metrics"][name])[0]) for name in names]
        for value, own in slices.items()
        if value in largest
    ]
    line()
    table([preview(column, 18), "rows", *names], rows, right=range(1, len(names) + 2))
    if len(slices) > _SLICES or len(names) < len(run.metrics):
        line(("The report has every slice and metric, with intervals.", "dim"))


def _reuse(runs: Sequence[Run]) -> None:
    computed: Counter[str] = Counter()
    reused: Counter[str] = Counter()
    for run in runs:
        for name, stage in run.summary["stages"].items():
            if name == "target" or stage["latency"] is not None:
                computed[name] += stage["computed"]
                reused[name] += stage["reused"]
    parts = [f"{name} {computed[name]:,} computed, {reused[name]:,} reused" for name in computed]
    if parts:
        line((" · ".join(parts), "dim"))
    counts = [run.summary["requests"] for run in runs if "requests" in run.summary]
    sent = sum(each["sent"] for each in counts)
    replayed = sum(each["replayed"] for each in counts)
    if sent or replayed:
        line((f"model requests: {sent:,} sent, {replayed:,} replayed", "dim"))


def _sweep(sweep: Sweep) -> None:
    spent = [run.summary["spent"] for run in sweep]
    total = None if None in spent else sum(filter(None, spent))
    money = "" if total == 0 else f" · spent {wording.dollars(total)}"
    stages = [stage for run in sweep for stage in run.summary["stages"].values()]
    if total is None and (known := sum(stage["spent"] or 0 for stage in stages)):
        money = f" · spent {wording.dollars(known)}, plus an unknown amount"
    line((sweep[0].name, "bold"), f"  {len(sweep)} runs · {wording.size(sweep[0])}{money}")
    line()
    _figures(sweep)
    _verdicts(sweep)
    line()
    table(None, ([each["metric"], wording.ranking(sweep, each)] for each in sweep.ranking))
    line()
    for run, label in zip(sweep, sweep.labels, strict=True):
        if told := wording.conversations(run):
            line((f"{label}: {told}", "dim"))
        partly_scored = [
            f"{name} {wording.counts(figures)}"
            for name, figures in run.metrics.items()
            if figures["skipped"] or figures["errors"]
        ]
        if partly_scored:
            line((preview(f"{label}: {'; '.join(partly_scored)}", 2 * console().width), "yellow"))
    _reuse(sweep.runs)


def _figures(sweep: Sweep) -> None:
    """Each run's value of each metric, with its interval if there is room, or else a mark."""
    names = metric_names(sweep)
    titles = [
        wording.title(next(run for run in sweep if name in run.metrics), name) for name in names
    ]
    verdicts = {(each["candidate"], each["metric"]): each["verdict"] for each in sweep.comparisons}
    runs_are_columns = len(sweep) <= max(3, len(names))
    columns, lines = (sweep.labels, titles) if runs_are_columns else (titles, sweep.labels)
    has_room = max(map(len, lines), default=0) + 22 * len(columns) <= console().width

    def cell(run: Run, name: str) -> Cell:
        value, ends = wording.figure(run, name) if name in run.metrics else (None, None)
        verdict = verdicts.get((run.id, name), "inconclusive")
        text = wording.number(value)
        if not has_room:
            text += _MARKS[verdict]
        elif ends:
            text += f" ({wording.number(ends[0])}–{wording.number(ends[1])})"
        return text, _STYLES[verdict]

    if runs_are_columns:
        cells = [[cell(run, name) for run in sweep] for name in names]
    else:
        cells = [[cell(run, name) for name in names] for run in sweep]
    rows = ([title, *own] for title, own in zip(lines, cells, strict=True))
    table(["metric" if runs_are_columns else "run", *columns], rows)


def _verdicts(sweep: Sweep) -> None:
    every = sweep.comparisons
    decided = [each for each in every if each["verdict"] != "inconclusive"]
    shown = every if len(every) <= _VERDICTS else decided[:_VERDICTS]
    rows: list[list[Cell]] = []
    for number, each in enumerate(shown):
        if len(sweep) > 2 and (not number or each["candidate"] != shown[number - 1]["candidate"]):
            rows.append([(sweep.label(each["candidate"]), "bold"), "", "", "", ""])
        difference = wording.number(each["difference"], signed=True)
        facts = [difference, wording.interval(each["ci"], signed=True), wording.p_value(each["p"])]
        verdict = (wording.verdict(each).replace("needs ", ""), _STYLES[each["verdict"]])
        rows.append([(" " if len(sweep) > 2 else "") + each["metric"], *facts, verdict])
    line()
    candidate = f"{sweep.labels[1]} " if len(sweep) == 2 else ""
    line((f"{candidate}against {sweep.labels[0]}", "bold"))
    table(["metric", "change", "interval", "p", "verdict"], rows, right=[1, 3])
    if len(shown) < len(every):
        line((f"{len(every) - len(shown)} more verdicts are in the report and in --json.", "dim"))
    if told := wording.correction(sweep):
        line((told, "dim"))
    remarks: dict[str, list[str]] = {}
    for each in every:
        for remark in wording.remarks(each):
            remarks.setdefault(remark, []).append(each["metric"])
    for remark, names in list(remarks.items())[:6]:
        line((f"{', '.join(dict.fromkeys(names))}: {remark}", "yellow"))


def print_origins(sweep: Sweep) -> None:
    """What differs between runs that no sweep has labelled."""
    first_of = {each["candidate"]: each for each in sweep.comparisons}
    for run, label in zip(sweep, sweep.labels, strict=True):
        changes = wording.spec_changes(first_of[run.id]) if run.id in first_of else ""
        if told := " · ".join(filter(None, [wording.origin(run), changes])):
            line((f"{label}: {told}", "dim"))


def print_regressions(sweep: Sweep) -> None:
    """The rows that lost most, for each metric in which any did."""
    rows = [
        [
            (f"{sweep.label(each['candidate'])} " if len(sweep) > 2 else "") + each["metric"],
            f"{each['rows_worse']:,}",
            ", ".join(
                f"{r['row_id']} ({r['base']:.3g} → {r['candidate']:.3g})"
                for r in each["regressed"][:3]
            ),
        ]
        for each in sweep.comparisons
        if each.get("regressed")
    ]
    if rows:
        table(["metric", "worse", "rows that regressed most"], rows[:_VERDICTS], right=[1])
        line()


def _faults(run: Run, prefix: str) -> None:
    """Errors by cause, gates, and why the run is incomplete. A sweep shows only failed gates."""
    causes = run.summary["errors"]
    for cause in causes[:_CAUSES]:
        heading = f"{prefix}{wording.plural(cause['count'], 'error')} in {cause['stage']}"
        line((heading, "red"), f", such as row {cause['row_id']}: {preview(cause['error'], 240)}")
    if len(causes) > _CAUSES:
        line((f"More causes: evalpipe show {run.id} --errors", "dim"))
    for gate in run.summary["gates"]:
        if not gate["passed"]:
            line(("✗ ", "red"), f"{prefix}gate {gate['metric']} failed: {gate['reason']}")
        elif not prefix:
            line(("✓ ", "green"), f"gate {gate['metric']} passed: {gate['reason']}")
    if reason := run.summary["incomplete"]:
        line((f"{prefix}incomplete: ", "red"), preview(reason, 600))


def print_runs(runs: Sequence[Run], metric: str | None) -> None:
    if not runs:
        line("There are no such runs.")
    rows: list[list[Cell]] = []
    for run in runs:
        status = store.status_of(run)
        own: list[Cell] = [
            f"{run.summary['rows']:,}",
            (status, "" if status == "passed" else "red"),
        ]
        if metric:
            value, ends = wording.figure(run, metric)
            own = [wording.number(value), wording.interval(ends)]
        overrides = store.label(run.summary["overrides"])
        rows.append([run.id, run.name, *own, overrides, wording.origin(run)])
    middle = [metric, "95% interval"] if metric else ["rows", "status"]
    table(["id", "name", *middle, "overrides", "origin"], rows, right=[2])
