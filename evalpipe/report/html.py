"""report.html: one file, with its styles, script and data inside."""

from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from evalpipe import __version__
from evalpipe.core.files import published
from evalpipe.core.values import dumps
from evalpipe.report import charts, ranking, wording
from evalpipe.report.rows import report_rows
from evalpipe.results.sweep import Sweep


def _file(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


@cache
def _template() -> Any:
    import jinja2

    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "optimized": False}
    environment = jinja2.Environment(autoescape=True, **options)
    return environment.from_string(_file("report.html"))


def write_report(sweep: Sweep, path: Path) -> Path:
    """The report of one run, or of several that are compared with the first."""
    labels = sweep.labels
    names = list(dict.fromkeys(name for run in sweep for name in run.metrics))
    by_row = {metric.name: metric for run in sweep for metric in ranking.row_metrics(run)}
    signs = {name: metric.definition.sign for name, metric in by_row.items()}
    data = report_rows(sweep) | {"labels": labels, "metrics": list(signs.items())}
    page = _template().render(
        sweep=sweep,
        labels=labels,
        numbers={run.id: number for number, run in enumerate(sweep)},
        axes={name: charts.axis(sweep, name) for name in names},
        say=wording,
        charts=charts,
        version=__version__,
        style=_file("report.css"),
        script=_file("rows.js"),
        data=dumps(data).decode().replace("<", "\\u003c"),  # so that no text can end the element
    )
    with published(path) as draft:
        draft.write_text(page, encoding="utf-8")
    return path
