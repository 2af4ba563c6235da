"""The page of a run or a comparison. It is one file, with its styles and scripts inside."""

import base64
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from evalpipe import __version__
from evalpipe.core.files import published
from evalpipe.core.values import dumps
from evalpipe.report import charts, diagnosis, overview, wording
from evalpipe.report.rows.embedded import embedded_rows
from evalpipe.report.rows.filters import Filters
from evalpipe.report.rows.rowset import RowSet
from evalpipe.results.run import metric_names
from evalpipe.results.sweep import Sweep

REPORT = ("evalpipe.report",)
"""The packages whose folder `page` a report is made from."""


def write_report(sweep: Sweep, path: Path) -> Path:
    """The report of one run, or of several that are compared with the first."""
    filters = Filters(RowSet(sweep))
    summary = summary_of(filters)
    counts = [[key, filters.count(key)] for key in filters.known]
    data = page_data(filters) | {"embedded": embedded_rows(filters), "counts": counts}
    page = render("report.html", REPORT, sweep=sweep, summary=summary, data=data)
    with published(path) as draft:
        draft.write_text(page, encoding="utf-8")
    return path


def summary_of(filters: Filters) -> str:
    """The part of the page above the rows. Each link in it adds its filter to `filters`."""
    sweep = filters.sweep

    return render(
        "summary.html",
        REPORT,
        sweep=sweep,
        links=filters,
        numbers={run.id: number for number, run in enumerate(sweep)},
        axes={name: charts.axis(sweep, name) for name in metric_names(sweep)},
        ranks={entry["metric"]: entry for entry in sweep.ranking} if len(sweep) > 1 else {},
    )


def page_data(filters: Filters) -> dict[str, Any]:
    """What the script needs, whichever source its rows come from. Counts are of the whole run."""
    sweep = filters.sweep
    return {
        "runs": [{"id": run.id, "label": sweep.label(run.id)} for run in sweep],
        "metrics": filters.rows.metrics,
        "total": filters.rows.size,
        "filters": [
            {"key": key, "menu": each.menu, "count": filters.count(key)}
            for key, each in filters.known.items()
            if each.menu
        ],
    }


def render(template: str, packages: Sequence[str], **values: Any) -> str:
    """A template from the folder `page` of one of these packages. Every value is escaped."""
    return str(environment_of(tuple(packages)).get_template(template).render(values))


@cache
def environment_of(packages: tuple[str, ...]) -> Any:
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package, "page") for package in packages])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, optimized=False
    )
    environment.globals |= {"say": wording, "charts": charts, "overview": overview}
    environment.globals |= {"diagnosis": diagnosis, "version": __version__, "as_json": _as_json}
    environment.globals["style"] = "\n".join(_files(packages, "styles").values())
    environment.globals["modules"] = {
        "imports": {
            f"evalpipe/{name.removesuffix('.js')}": _data_url(source)
            for name, source in _files(packages, "scripts").items()
        }
    }
    return environment


def _files(packages: Sequence[str], folder: str) -> dict[str, str]:
    folders = (resources.files(package) / "page" / folder for package in packages)
    files = (file for each in folders for file in sorted(each.iterdir(), key=lambda f: f.name))
    return {file.name: file.read_text(encoding="utf-8") for file in files}


def _data_url(source: str) -> str:
    """An import map of these lets modules import each other inside one file."""
    return f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"


def _as_json(value: Any) -> str:
    return dumps(value).decode().replace("<", "\\u003c")  # so that no text can end the element
