"""A calibration, as the terminal shows it."""

from typing import Any

from evalpipe.cli.tables import line, table
from evalpipe.core.values import preview
from evalpipe.report import wording

_FIGURES = {
    "accuracy": "accuracy",
    "kappa": "kappa",
    "spearman": "spearman",
    "pearson": "pearson",
    "judge_mean": "judge's mean, all rows",
}
_DISAGREEMENTS = 8


def print_calibration(found: dict[str, Any]) -> None:
    rows = wording.plural(found["n"], "row")
    line((found["metric"], "bold"), f" against {found['labels']}, on {rows}")
    line()
    _figures(found)
    if against := found.get("against"):
        line()
        _against(against, found["run"])
    if confusion := found.get("confusion"):
        line()
        counts = ([person, *(f"{n:,}" for n in row.values())] for person, row in confusion.items())
        table(["people ↓  judge →", *confusion], counts, right=range(1, len(confusion) + 1))
    if found["disagreeing"] is not None:
        line()
        _disagreements(found)


def _figures(found: dict[str, Any]) -> None:
    figures = [
        (title, found[key], found.get(f"{key}_ci"))
        for key, title in _FIGURES.items()
        if key in found
    ]
    if corrected := found.get("corrected"):
        figures.append(("corrected mean", corrected["mean"], corrected["ci"]))
    rows = ([title, wording.number(value), wording.interval(ci)] for title, value, ci in figures)
    table(None, rows, right=[1])


def _against(against: dict[str, Any], run_id: str) -> None:
    other = against["metric"]
    if against["run"] != run_id:
        other += f" of {against['run']}"
    both = f"{wording.number(against['own'])} against {wording.number(against['other'])}"
    change = wording.number(against["difference"], signed=True)
    change += f", {wording.interval(against['ci'], signed=True)}"
    told = f" against {other}: {against['figure']} {both} ({change}) on {against['n']:,} rows"
    line((against["verdict"], "bold"), told)


def _disagreements(found: dict[str, Any]) -> None:
    told = f"{wording.plural(found['disagreeing'], 'row')} where they disagree"
    if found["disagreeing"] > _DISAGREEMENTS:
        told += f"; here are {_DISAGREEMENTS}, and --json has up to 500"
    line(told)
    rows = (
        [
            row["row_id"],
            row["human"],
            row["label"] or wording.number(row["score"]),
            preview(row["explanation"], 100),
        ]
        for row in found["disagreements"][:_DISAGREEMENTS]
    )
    table(["row", "people", "judge", "explanation"], rows)
