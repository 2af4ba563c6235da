"""The app's pages, and the rows that a run's page asks for."""

from typing import Any
from urllib.parse import urlencode

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.report import html
from evalpipe.report.rows.details import details_of
from evalpipe.results import store
from evalpipe.results.run import Run
from evalpipe.ui import history
from evalpipe.ui.labelling import Labelling
from evalpipe.ui.runs import Runs

_PACKAGES = (*html.REPORT, "evalpipe.ui")
_MOST_ROWS = 200


class Pages:
    """The pages of one server. Each method is given a request's query."""

    def __init__(self, runs: Runs, labelling: Labelling, token: str) -> None:
        self.runs = runs
        self.labelling = labelling
        self.token = token

    def link(self, path: str, **query: Any) -> str:
        return f"{path}?{urlencode({**query, 'token': self.token}, doseq=True)}"

    def index(self, query: Any) -> str:
        specs: dict[str, list[Run]] = {}
        for run in reversed(self.runs.all()):
            specs.setdefault(run.name, []).insert(0, run)
        shown = {"history": history, "store": store, "outputs": self.runs.outputs}
        return self._render("runs.html", {}, specs=specs, **shown)

    def report(self, query: Any) -> str:
        view = self.runs.view(query.getall("id"))
        data = html.page_data(view.filters)
        data["labelling"] = self.labelling.settings(view.sweep.runs)
        return self._render("report.html", data, sweep=view.sweep, summary=view.summary)

    def queue(self, query: Any) -> str:
        run = self.runs.run(query["id"])
        data = {"run": run.id, "labelling": self.labelling.settings([run])}
        return self._render("label.html", data, run=run)

    def rows(self, query: Any) -> dict[str, Any]:
        """A page of the rows that match, with how many do; or with `index`, that one row."""
        view = self.runs.view(query.getall("id"))
        if "index" in query:
            indices = np.array([int(query["index"])])
            indices = indices[(indices >= 0) & (indices < view.rows.size)]
            return {"count": len(indices), "rows": details_of(view.rows, indices)}
        matches = np.ones(view.rows.size, bool)
        for key in query.getall("filter", []):
            if key not in view.filters.known:
                raise UsageError(f'These runs have no filter "{key}".')
            matches &= view.filters.mask(key)
        if text := query.get("search"):
            matches &= view.search(text)
        order = view.rows.order(query.get("sort", ""), "reversed" in query)
        found = order[matches[order]]
        offset = int(query.get("offset", 0))
        limit = min(int(query.get("limit", 50)), _MOST_ROWS)
        return {"count": len(found), "rows": details_of(view.rows, found[offset : offset + limit])}

    def _render(self, template: str, data: dict[str, Any], **values: Any) -> str:
        return html.render(template, _PACKAGES, app=self, data=data, **values)
