"""The files that `--junit` and `--markdown` ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evalpipe.cli.output import note

if TYPE_CHECKING:
    from evalpipe.results.sweep import Sweep

JunitFile = Annotated[
    Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write the gates as JUnit XML.")
]
MarkdownFile = Annotated[
    Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write a summary as Markdown.")
]


@dataclass(frozen=True)
class CiFiles:
    """Where a command writes its outcome for a CI system. None is a file that was not asked for."""

    junit: Path | None
    markdown: Path | None

    def write(self, sweep: "Sweep") -> None:
        if not self.junit and not self.markdown:
            return
        from evalpipe.report import ci

        if self.junit:
            _write(self.junit, ci.junit(sweep))
        if self.markdown:
            _write(self.markdown, ci.markdown(sweep))

    @contextmanager
    def reporting_errors(self, name: str) -> Iterator[None]:
        """If the block raises, the files give the error, and not some earlier command's result."""
        try:
            yield
        except KeyboardInterrupt:
            self._write_error(name, "The command was interrupted.")
            raise
        except Exception as error:
            self._write_error(name, str(error) or type(error).__name__)
            raise

    def _write_error(self, name: str, error: str) -> None:
        if not self.junit and not self.markdown:
            return
        from evalpipe.core.secrets import scrub
        from evalpipe.report import ci

        forms = ((self.junit, ci.junit_of_error), (self.markdown, ci.markdown_of_error))
        for path, form in forms:
            if path and not _is_input(path):
                try:
                    _write(path, form(scrub(name), scrub(error)))
                except OSError as failure:  # the command's own error matters more
                    note(f"{path} was not written: {failure}")


def _is_input(path: Path) -> bool:
    """Whether it is a spec or a dataset, as after the slip `run --markdown spec.yaml model=m`."""
    from evalpipe.data.readers.files import suffix_of
    from evalpipe.data.readers.sources import SUFFIXES

    return suffix_of(path) in (".yaml", ".yml", *SUFFIXES)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")
