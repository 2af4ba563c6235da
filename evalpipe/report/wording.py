"""How figures are put into words, the same in the terminal, in Markdown and on the page."""

import re
from typing import Any

from evalpipe.core.values import as_text, dumps, preview
from evalpipe.results.ranking import costs_of
from evalpipe.results.run import Run
from evalpipe.results.summary import main_figure
from evalpipe.results.sweep import Sweep

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")

ENDINGS = {
    "user": "ended by the user",
    "script": "ran to the script's end",
    "max_turns": "reached max_turns",
    "error": "failed",
}


def printable(text: object) -> str:
    """Without the characters that would drive a terminal, or that XML forbids."""
    return _CONTROLS.sub("\ufffd", str(text))


def number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "–"
    size = abs(value)
    sign = "+" if signed else ""
    if size >= 1000:
        return f"{value:{sign},.0f}"
    if 1e-12 < size < 0.0005:
        return f"{value:{sign}.2g}"
    decimals = 3
    if size >= 100:
        decimals = 1
    elif size >= 10:
        decimals = 2
    return f"{value:{sign}z.{decimals}f}"


def interval(ends: Any, signed: bool = False) -> str:
    return f"{number(ends[0], signed)} to {number(ends[1], signed)}" if ends else ""


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if not amount:
        return "$0"
    if amount < 0.0001:
        return "<$0.0001"
    if amount < 0.01:
        return f"${amount:.4f}".rstrip("0")
    if amount < 0.1:
        return f"${amount:.3f}".removesuffix("0")
    return f"${amount:,.2f}"


def duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
    if seconds < 60:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def p_value(p: float | None) -> str:
    if p is None:
        return ""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def counts(figures: dict[str, Any]) -> str:
    """Such as "2 of 4 scored, 2 errors"."""
    scored, skipped, errors = (figures[key] for key in ("scored", "skipped", "errors"))
    parts = [f"{scored:,} of {scored + skipped + errors:,} scored"]
    if skipped:
        parts.append(f"{skipped:,} skipped")
    if errors:
        parts.append(plural(errors, "error"))
    return ", ".join(parts)


def figure(run: Run, name: str, figures: dict[str, Any] | None = None) -> tuple[float | None, Any]:
    """The number that a metric goes by, and its interval."""
    aggregate = run.summary["definitions"][name]["aggregate"]
    return main_figure(figures or run.summary["metrics"][name], aggregate)


def title(run: Run, name: str) -> str:
    """A metric's name, with its figure if that is not the mean, and an arrow if lower is better."""
    definition = run.summary["definitions"][name]
    is_plain = definition["aggregate"] == "mean" or definition["scope"] == "dataset"
    arrow = " ↓" if definition["direction"] == "minimize" else ""
    return f"{name}{'' if is_plain else ' ' + definition['aggregate']}{arrow}"


def other_aggregates(run: Run, name: str) -> list[str]:
    """Such as "p10 0.250", for each figure but the one that the metric goes by."""
    main = (run.summary["definitions"][name]["aggregate"], "value")
    return [
        f"{key} {number(value)}"
        for key, value in run.summary["metrics"][name].items()
        if isinstance(value, float) and key not in main
    ]


def details(run: Run, name: str) -> str:
    """What else there is to say of a metric: its other aggregates, labels and flaky rows."""
    figures = run.summary["metrics"][name]
    parts = other_aggregates(run, name)
    parts += [f"{label} {count:,}" for label, count in list(figures.get("labels", {}).items())[:4]]
    if short := figures.get("too_few_trials"):
        parts.append(f"{plural(short, 'row')} left out for too few scored trials")
    if flaky := figures.get("flaky"):
        ids = ", ".join(figures["flaky_rows"][:3]) + (", …" if flaky > 3 else "")
        parts.append(f"{plural(flaky, 'flaky row')} ({ids})")
    return " · ".join(parts)


def size(run: Run) -> str:
    return rows_and_trials(run.summary["rows"], run.n_trials)


def rows_and_trials(rows: int, n_trials: int) -> str:
    trials = f" × {n_trials} trials" if n_trials > 1 else ""
    return plural(rows, "row") + trials


def source(dataset: dict[str, Any]) -> str:
    """Where a run's rows came from. It is empty for rows that were given in the spec or call."""
    keys = ("path", "name", "run", "loader")
    return " ".join(as_text(dataset[key]) for key in keys if key in dataset)


def money(run: Run) -> str:
    """What the command spent and, if that differs, what the results cost in all."""
    summary = run.summary
    if not summary["tokens"] and summary["cost"] == 0:
        return ""
    if summary["cost"] is not None:
        return _paid(summary["spent"], summary["cost"])
    known = [stage for stage in summary["stages"].values() if stage["cost"]]
    unknown = [name for name, stage in summary["stages"].items() if stage["cost"] is None]
    if not known or not unknown:
        return (
            f"{summary['tokens']:,} tokens, cost unknown" if summary["tokens"] else "cost unknown"
        )
    spent = sum(stage["spent"] or 0 for stage in known)
    cost = sum(stage["cost"] or 0 for stage in known)
    return f"{_paid(spent, cost)}, plus an unknown amount for {' and '.join(unknown)}"


def _paid(spent: float | None, cost: float) -> str:
    if dollars(spent) == dollars(cost):
        return f"spent {dollars(spent)}"
    return f"spent now {dollars(spent)}, cost of these results {dollars(cost)}"


def conversations(run: Run) -> str:
    """Such as "30 conversations of 2.4 turns on average: 28 ended by the user, 2 at max_turns"."""
    if not (found := run.summary.get("conversations")):
        return ""
    words = ENDINGS | ({"error": "failed or were stopped"} if run.summary.get("stopped") else {})
    ended = ", ".join(f"{count:,} {words[way]}" for way, count in found["ended"].items() if count)
    length = f" of {found['turns']:.1f} turns on average" if found["turns"] else ""
    return f"{plural(sum(found['ended'].values()), 'conversation')}{length}: {ended}"


def early_stop(run: Run) -> str:
    summary = run.summary
    if not summary.get("stopped_early"):
        return ""
    rows = f"{summary['rows']:,} of {summary['rows_in_dataset']:,} rows"
    saved = plural(summary["calls_saved"], "call")
    return f"Stopped early: decided after {rows}, which saved up to {saved}."


def remarks(comparison: dict[str, Any]) -> list[str]:
    """What a reader of a verdict should also know."""
    found = list(comparison["notes"])
    if comparison["unpaired"]:
        found.append(f"{plural(comparison['unpaired'], 'row')} did not pair")
    return found


def verdict(comparison: dict[str, Any]) -> str:
    if comparison["paired"] and comparison.get("rows_better") == comparison.get("rows_worse") == 0:
        return "identical (where both are scored)" if comparison["unscored"] else "identical"
    if needed := comparison.get("rows_needed"):
        return f"inconclusive (needs ~{needed:,} rows)"
    return str(comparison["verdict"])


def correction(sweep: Sweep) -> str:
    """What the verdicts allow for, if there are several candidates."""
    if len(sweep) < 3:
        return ""
    return f"p and verdicts are corrected for {len(sweep) - 1} candidates; the intervals are not."


def ranking(sweep: Sweep, entry: dict[str, Any]) -> str:
    """Such as "k=3 is best, but not clearly better than k=5; k=3 is the cheapest of those"."""
    if entry["evaluator_differs"]:
        return "not ranked, since the evaluator differs; see calibrate --against"
    best = sweep.label(entry["best"])
    tied = list(map(sweep.label, entry["tied"]))
    if not tied:
        return f"{best} is best"
    more = f" and {len(tied) - 4} more" if len(tied) > 4 else ""
    others = ", ".join(tied[:4]) + more
    alike = [run for run in sweep if run.id in (entry["best"], *entry["tied"])]
    if len({figure(run, entry["metric"])[0] for run in alike}) == 1:
        told = f"{best} has the same score as {others}"
    else:
        told = f"{best} is best, but not clearly better than {others}"
    costs = {costs_of(run) for run in alike}
    if entry["cheapest"] and len(costs) > 1:
        told += f"; {sweep.label(entry['cheapest'])} is the cheapest of those"
    return told


def spec_changes(comparison: dict[str, Any]) -> str:
    """Such as "target.params.top_k 1 → 3"."""

    def shown(value: Any) -> str:
        return "unset" if value is None else preview(dumps(value).decode().strip('"'), 40)

    changes = [each for each in comparison["differences"] if each["key"] != "name"]
    told = [f"{c['key']} {shown(c['base'])} → {shown(c['candidate'])}" for c in changes[:4]]
    return ", ".join(told) + (f" and {len(changes) - 4} more" if len(changes) > 4 else "")


def commit(run: Run) -> str:
    short = (run.summary.get("commit") or "")[:7]
    return f"{short} with edits" if short and run.summary["dirty"] else short


def origin(run: Run) -> str:
    """Its commit and its note, as far as it has them."""
    made_at = f"commit {commit(run)}" if commit(run) else ""
    return " · ".join(filter(None, [made_at, run.summary.get("note")]))
