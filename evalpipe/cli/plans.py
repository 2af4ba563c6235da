"""Draws a plan: its DAG, with what each stage would do."""

from typing import Any

from evalpipe.cli.tables import line
from evalpipe.report import wording
from evalpipe.results.store import label


def print_plan(estimates: list[dict[str, Any]]) -> None:
    for each in estimates:
        line((each["name"], "bold"), f"  {label(each['overrides'])}".rstrip())
        size = wording.rows_and_trials(each["rows"], each["n_trials"])
        line(("load", "cyan"), f"  {size}  ", (wording.source(each["dataset"]), "dim"))
        _draw(each["stages"], 0, "", each["gates"])
        line()
    costs = [each["cost"] for each in estimates]
    tokens = sum(each["tokens"] for each in estimates)
    at_most = any(s.get("at_most") and s["tokens"] for each in estimates for s in each["stages"])
    estimate = _estimate(tokens, None if None in costs else sum(costs), at_most)
    line(("In all: ", "bold"), estimate or "no paid call")


def _draw(stages: list[dict[str, Any]], parent: int, indent: str, gates: list[str]) -> None:
    """Each stage hangs from the last of those that it comes after, and names any others."""
    children = [place for place in range(1, len(stages)) if _parent(stages, place) == parent]
    for place in children:
        stage = stages[place]
        is_last = place == children[-1]
        branch = indent + ("└─ " if is_last else "├─ ")
        below = indent + ("   " if is_last else "│  ")
        if stage["step"] == "aggregate":
            line(branch, ("aggregate", "cyan"), f"  gates on {', '.join(gates)}" if gates else "")
        else:
            has_children = any(_parent(stages, other) == place for other in range(1, len(stages)))
            _stage(stage, branch, below + ("│  " if has_children else "   "))
            _draw(stages, place, below, gates)


def _parent(stages: list[dict[str, Any]], place: int) -> int:
    """The aggregate follows every evaluator, and is drawn last among those that read no other."""
    if stages[place]["step"] == "aggregate":
        has_target = stages[1]["step"] == "run"
        return 1 if has_target else 0
    return max(n for n in range(place) if stages[n]["name"] in stages[place]["after"])


def _stage(stage: dict[str, Any], branch: str, below: str) -> None:
    reads = ", ".join(
        name if name == source else f"{name} ← {source}" for name, source in stage["reads"].items()
    )
    if len(stage["after"]) > 1:
        reads += f"  (after {', '.join(stage['after'][1:])})"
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
    if estimate and stage.get("batch"):
        estimate += " at the batch price" if stage["cost"] else " in a batch"
    line(below, "; ".join(filter(None, [work, estimate])), whole=True)
    if user := stage.get("user"):
        told = _estimate(user["tokens"], user["cost"], True) or "no paid call"
        line(below, f"with a simulated user: {told}", whole=True)


def _estimate(tokens: int | None, cost: float | None, at_most: bool) -> str:
    about = "at most about" if at_most else "about"
    parts = [f"{about} {tokens:,} tokens"] if tokens else []
    if cost is None:
        parts.append("price unknown" if tokens else "the cost of any requests is unknown")
    elif cost:
        parts.append(f"{about} {wording.dollars(cost)}")
    if at_most and tokens:
        parts.append("if each row asks as much as last time")
    return ", ".join(parts)
