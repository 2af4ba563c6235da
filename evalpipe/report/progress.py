"""Progress on stderr: a live line for each stage, or plain lines when that is not a terminal."""

import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from evalpipe.report import wording

_PLAIN_SECONDS = 10
_MAY_STOP = "You may stop this command and run it again later. It will pick up the same batches."


class Progress:
    """A display of each stage's progress.

    It only reads the stages' stats, from its own thread, and so costs the run nothing.
    """

    def __init__(self, is_shown: bool) -> None:
        self.is_shown = is_shown
        self._label = ""
        self._began = time.monotonic()
        self._all_stats: Mapping[str, Any] = {}
        self._batches: Callable[[], list[str]] = list
        self._done = threading.Event()
        self._live: Any = None

    def watch(
        self, label: str, all_stats: Mapping[str, Any], batches: Callable[[], list[str]]
    ) -> None:
        self._batches = batches
        if all_stats != self._all_stats:
            self._label = label
            self._all_stats = all_stats
            self._began = time.monotonic()

    def __enter__(self) -> Self:
        if self.is_shown and sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            options: dict[str, Any] = {"transient": True, "refresh_per_second": 6}
            self._live = Live(console=Console(stderr=True), get_renderable=self._bars, **options)
            self._live.start()
        elif self.is_shown:
            threading.Thread(target=self._print_lines, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._live:
            self._live.stop()

    def _facts(self, stats: Any) -> list[str]:
        """The count, the rate, errors, spend and time left."""
        rate = stats.computed / max(time.monotonic() - self._began, 1e-3)
        left = stats.total - stats.done
        return [
            f"{stats.done:,}/{stats.total:,}",
            f"{rate:,.{0 if rate >= 10 else 1}f}/s" if rate else "",
            wording.plural(stats.errors, "error") if stats.errors else "",
            wording.dollars(stats.account.spent.cost) if stats.account.spent.cost else "",
            f"{wording.duration(left / rate)} left" if rate and left else "",
        ]

    def _bars(self) -> Any:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        grid = Table.grid(padding=(0, 1))
        grid.title = Text(wording.printable(self._label)) or None
        grid.title_justify = "left"
        for name, stats in self._all_stats.items():
            styles = ("", "dim", "red", "", "dim")
            facts = map(Text, self._facts(stats), styles)
            grid.add_row(Text(name[:18]), ProgressBar(stats.total, stats.done, 14), *facts)
        if not (batches := self._batches()):
            return grid
        return Group(grid, *(Text(wording.printable(line)) for line in [*batches, _MAY_STOP]))

    def _print_lines(self) -> None:
        """The stages now and then. While batches are waited for, only a change in one of those."""
        shown: set[str] = set()
        due = time.monotonic() + _PLAIN_SECONDS
        while not self._done.wait(0.5):
            lines = []
            if batches := self._batches():
                lines = [line for line in [*batches, _MAY_STOP] if line not in shown]
                shown.update(lines)
            elif time.monotonic() >= due:
                due = time.monotonic() + _PLAIN_SECONDS
                lines = [
                    " ".join(filter(None, [self._label, f"{name}:", *self._facts(stats)]))
                    for name, stats in self._all_stats.items()
                    if stats.done < stats.total
                ]
            for line in lines:
                print(wording.printable(line), file=sys.stderr, flush=True)
