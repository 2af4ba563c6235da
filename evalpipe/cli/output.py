"""Where output goes: results to stdout, and everything else to stderr."""

import io
import os
import sys
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from evalpipe.core.errors import UsageError

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Outputs = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The folder of all state. [default: outputs, or EVALPIPE_OUTPUTS]"
    ),
]
Limit = Annotated[int, typer.Option("--limit", "-n", min=0, help="How many to show; 0 for all.")]
RunName = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A run's folder, its id, or a spec's name for its latest."),
]


WordMap = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="WORD=LABEL", help="Read people's word as this label or score."),
]


def option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


class Interrupted(KeyboardInterrupt):
    """An interruption by Ctrl-C or SIGTERM."""

    code = 130

    def __init__(self, code: int) -> None:
        Interrupted.code = code


class Exit:
    """How the process is to end."""

    may_leave_threads = False
    """Whether a call may have timed out, so that waiting for its threads could take for ever."""


class _Pipe(io.FileIO):
    """A reader that has gone, as `head` does, changes neither the run nor its exit code."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


@cache
def results() -> TextIO:
    """The real stdout. From the first call on, whatever else prints goes to stderr instead."""
    sys.stdout.flush()
    encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
    kept = io.TextIOWrapper(io.BufferedWriter(_Pipe(os.dup(1), "w")), encoding, "replace")
    os.dup2(2, 1)
    errors = _Pipe(2, "w", closefd=False)
    sys.stderr.flush()
    sys.stdout = sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(errors), sys.stderr.encoding, "backslashreplace", line_buffering=True
    )
    return kept


def flush() -> None:
    results().flush()
    sys.stderr.flush()


def note(text: str, kind: str = "note") -> None:
    from evalpipe.core.secrets import scrub

    colour = {"error": "red", "note": "yellow"}[kind]
    shown = "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in scrub(text))
    typer.echo(f"{typer.style(f'{kind}:', fg=colour, bold=True)} {shown}", err=True)


def print_json(value: Any) -> None:
    import msgspec

    from evalpipe.core.values import dumps

    print(msgspec.json.format(dumps(value)).decode(), file=results(), flush=True)


def report(value: Any, as_json: bool, sentence: str) -> None:
    """For a command whose result is one sentence."""
    if as_json:
        print_json(value)
    else:
        print(sentence, file=results(), flush=True)


def check_is_new(file: Path, may_hold: str) -> None:
    """A file that people fill in is never written over."""
    if file.exists():
        raise UsageError(f"{file} is there already, and may hold {may_hold}. Choose another name.")
