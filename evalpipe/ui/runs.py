"""The runs that the app can show, and what it keeps in memory of those last opened."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from evalpipe.core.errors import UsageError
from evalpipe.report import html
from evalpipe.report.rows.filters import Filters
from evalpipe.report.rows.ranking import Mask
from evalpipe.report.rows.rowset import RowSet
from evalpipe.results import store
from evalpipe.results.run import Run
from evalpipe.results.sweep import compared
from evalpipe.ui.search import rows_with

_KEPT_RUNS = 8
_KEPT_VIEWS = 3
_KEPT_SEARCHES = 4


class View:
    """One run, or several compared, with the summary and the filters of its page."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.sweep = compared(runs)
        self.rows = RowSet(self.sweep)
        self.filters = Filters(self.rows)
        self.summary = html.summary_of(self.filters)
        self.search = lru_cache(_KEPT_SEARCHES)(self._search)

    def _search(self, text: str) -> Mask:
        return self.rows.in_any_run(lambda run: rows_with(run, text))


class Runs:
    """The runs in the outputs folder. A link from there to anywhere else is not followed."""

    def __init__(self, outputs: Path) -> None:
        self.outputs = outputs
        self._open = lru_cache(_KEPT_RUNS)(store.open_run)
        self._view = lru_cache(_KEPT_VIEWS)(self._make_view)
        self._making = threading.Lock()

    def all(self) -> list[Run]:
        """Oldest first."""
        return [run for run in store.list_runs(self.outputs) if run.path and self.holds(run.path)]

    def run(self, run_id: str) -> Run:
        return self._open(self._folder(run_id))

    def view(self, ids: Sequence[str]) -> View:
        folders = tuple(map(self._folder, dict.fromkeys(ids)))
        with self._making:
            return self._view(folders)

    def holds(self, folder: Path) -> bool:
        """Whether the folder, and all that is in it, is inside the outputs folder."""
        inside = [folder, *folder.iterdir()] if folder.is_dir() else [folder]
        return all(path.resolve().is_relative_to(self.outputs.resolve()) for path in inside)

    def _make_view(self, folders: Sequence[Path]) -> View:
        return View(list(map(self._open, folders)))

    def _folder(self, run_id: str) -> Path:
        folders = (summary.parent for summary in self.outputs.glob("*/*/summary.json"))
        for folder in folders:
            if folder.name == run_id and self.holds(folder):
                return folder
        raise UsageError(f'There is no run "{run_id}". It may have been deleted.')
