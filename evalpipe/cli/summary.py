"""The summary of a run, a sweep or a comparison, made to fit one screen of 80 columns."""

from typing import Any

from evalpipe.cli.tables import Cell, console, line, table
from evalpipe.core.values import preview
from evalpipe.report import wording
from evalpipe.results.run import Run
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
    path = sweep.report or (sweep[0].path and len(sweep) == 1 and sweep[0].path / "report.html")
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
    names, room = [], console().width - 26
    for name in run.metrics:
        if (room := room - max(len(name), 5) - 2) >= 0:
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


def _reuse(runs: Any) -> None:
    totals: dict[str, list[int]] = {}
    for name, stage in (item for run in runs for item in run.summary["stages"].items()):
        if name == "target" or stage["latency"] is not None:
            computed, reused = totals.get(name, (0, 0))
            totals[name] = [computed + stage["computed"], reused + stage["reused"]]
    parts = [
        f"{name} {made:,} computed, {reused:,} reused" for name, (made, reused) in totals.items()
    ]
    if parts:
        line((" · ".join(parts), "dim"))
    counts = [run.summary.get("requests", {}) for run in runs]
    sent, replayed = (sum(each.get(key, 0) for each in counts) for key in ("sent", "replayed"))
    if sent or replayed:
        line((f"model requests: {sent:,} sent, {replayed:,} replayed", "dim"))


def _sweep(sweep: Sweep) -> None:
    spent = [run.summary["spent"] for run in sweep]
    known = [each for each in spent if each is not None]
    total = sum(known) if known == spent else None
    money = "" if total == 0 else (f" · spent {wording.dollars(total)}")
    line((sweep[0].name, "bold"), f"  {len(sweep)} runs · {wording.size(sweep[0])}{money}")
    line()
    names = list(dict.fromkeys(name for run in sweep for name in run.metrics))
    titles = [
        wording.title(next(run for run in sweep if name in run.metrics), name) for name in names
    ]
    verdicts = {(each["candidate"], each["metric"]): each["verdict"] for each in sweep.comparisons}
    is_across = len(sweep) <= max(3, len(names))
    columns = len(sweep) if is_across else len(names)
    has_room = (
        max(map(len, titles if is_across else sweep.labels)) + 22 * columns <= console().width
    )

    def cell(run: Run, name: str) -> Cell:
        value, ends = wording.figure(run, name) if name in run.metrics else (None, None)
        shown = (
            f" ({wording.number(ends[0])}–{wording.number(ends[1])})" if ends and has_room else ""
        )
        verdict = verdicts.get((run.id, name), "inconclusive")
        return wording.number(value) + shown + _MARKS[verdict] * (not has_room), _STYLES[verdict]

    if is_across:
        rows = [
            [title, *(cell(run, name) for run in sweep)]
            for name, title in zip(names, titles, strict=True)
        ]
        table(["metric", *sweep.labels], rows)
    else:
        table(
            ["run", *titles],
            ([sweep.label(run.id), *(cell(run, name) for name in names)] for run in sweep),
        )
    _verdicts(sweep)
    line()
    ranks = ([each["metric"], wording.ranking(sweep, each)] for each in sweep.ranking)
    table(None, ranks)
    line()
    for run in sweep:
        partial = (
            f"{n} {wording.counts(f)}" for n, f in run.metrics.items() if f["skipped"] + f["errors"]
        )
        if told := wording.conversations(run):
            line((f"{sweep.label(run.id)}: {told}", "dim"))
        if told := "; ".join(partial):
            line((preview(f"{sweep.label(run.id)}: {told}", 2 * console().width), "yellow"))
    _reuse(sweep)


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
    causes, gates = run.summary["errors"], run.summary["gates"]
    for cause in causes[:_CAUSES]:
        heading = f"{prefix}{wording.plural(cause['count'], 'error')} in {cause['stage']}"
        line((heading, "red"), f", such as row {cause['row_id']}: {preview(cause['error'], 240)}")
    if len(causes) > _CAUSES:
        line((f"More causes: evalpipe show {run.id} --errors", "dim"))
    for gate in gates:
        mark, outcome = (("✓ ", "green"), "passed") if gate["passed"] else (("✗ ", "red"), "failed")
        if not (prefix and gate["passed"]):
            line(mark, f"{prefix}gate {gate['metric']} {outcome}: {gate['reason']}")
    if reason := run.summary["incomplete"]:
        line((f"{prefix}incomplete: ", "red"), preview(reason, 600))
