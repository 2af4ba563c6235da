"""Draws a plan: its DAG, with what each stage would do."""

from typing import Any

from evalpipe.cli.tables import line
from evalpipe.report import wording
from evalpipe.results.store import label


def print_plan(forecasts: list[dict[str, Any]]) -> None:
    for each in forecasts:
        line((each["name"], "bold"), f"  {label(each)}".rstrip())
        _, *middle, _ = each["stages"]
        source = " ".join(
            f"{each['dataset'][key]}"
            for key in ("path", "name", "run", "loader")
            if key in each["dataset"]
        )
        trials = f" × {each['n_trials']} trials" * (each["n_trials"] > 1)
        line(
            ("load", "cyan"), f"  {wording.plural(each['rows'], 'row')}{trials}  ", (source, "dim")
        )
        indent = ""
        if middle and middle[0]["step"] == "run":
            _stage(middle.pop(0), "└─ ", "   │  ")
            indent = "   "
        for stage in middle:
            _stage(stage, f"{indent}├─ ", f"{indent}│     ")
        gates = f"  gates on {', '.join(each['gates'])}" * bool(each["gates"])
        line(f"{indent}└─ ", ("aggregate", "cyan"), gates)
        line()
    costs = [each["cost"] for each in forecasts]
    tokens = sum(each["tokens"] for each in forecasts)
    at_most = any(s.get("at_most") and s["tokens"] for each in forecasts for s in each["stages"])
    estimate = _estimate(tokens, None if None in costs else sum(costs), at_most)
    line(("In all: ", "bold"), estimate or "no paid call")


def _stage(stage: dict[str, Any], branch: str, below: str) -> None:
    reads = ", ".join(
        name if name == source else f"{name} ← {source}" for name, source in stage["reads"].items()
    )
    line(
        branch,
        (stage["step"], "cyan"),
        " ",
        (stage["name"], "bold"),
        "  ",
        (reads, "dim"),
        whole=True,
    )
    work = f"{stage['reusable']:,} reusable, {stage['to_compute']:,} to compute ({stage['why']})"
    estimate = _estimate(stage["tokens"], stage["cost"], stage.get("at_most", False))
    line(below, "; ".join(filter(None, [work, estimate])), whole=True)


def _estimate(tokens: int | None, cost: float | None, at_most: bool) -> str:
    about = "at most about" if at_most else "about"
    parts = [f"{about} {tokens:,} tokens"] if tokens else []
    if cost is None:
        parts.append("price unknown" if tokens else "the cost of any requests is not yet known")
    elif cost:
        parts.append(f"{about} {wording.dollars(cost)}")
    if at_most and tokens:
        parts.append("if each row asks as much as last time")
    return ", ".join(parts)
