"""Puts the commands together, and turns what they raise into a message and an exit code."""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated, Any

import typer

from evalpipe import __version__
from evalpipe.cli import cache, datasets, labels, project, results, running, traces, ui
from evalpipe.cli.output import Exit, Interrupted, flush, note
from evalpipe.core.errors import Stop, UsageError

_EXAMPLES = """\b
Examples:
  evalpipe init && evalpipe run configs/rag.yaml
  evalpipe run configs/rag.yaml target.params.sentences=1,2,3
  evalpipe view rag
\b
Exit codes: 0 passed, 1 a gate failed, 2 the spec, data or command is wrong,
3 incomplete, 130 or 143 interrupted."""

_STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(
    epilog=_EXAMPLES,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    **_STYLE,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"evalpipe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find out whether a change made your LLM or RAG app better."""


for _command in (
    project.init,
    running.run,
    running.plan,
    results.show,
    results.view,
    ui.ui,
    results.export,
    results.compare,
    results.baseline,
    results.calibrate,
    project.evaluators,
    project.schema,
):
    app.command()(_command)

for _name, _help, _commands in (
    ("runs", "List and delete stored runs.", results.RUNS),
    ("labels", "Label rows in a spreadsheet, and keep the labels.", labels.COMMANDS),
    ("cache", "See and prune the cache.", cache.COMMANDS),
    ("datasets", "Keep versioned test sets.", datasets.COMMANDS),
    ("traces", "Import, search and read traces.", traces.COMMANDS),
):
    _group = typer.Typer(help=_help, **_STYLE)
    app.add_typer(_group, name=_name)
    for _verb, _command in _commands.items():
        _group.command(_verb)(_command)


def _with_refresh_values(arguments: list[str]) -> list[str]:
    """`--refresh` may stand alone, for every stage. Typer has no option with an optional value."""
    fixed = list(arguments)
    for index, (argument, after) in enumerate(zip(arguments, [*arguments[1:], "-"], strict=False)):
        is_stage = not (
            after.startswith(("-", "~")) or "=" in after or after.endswith((".yaml", ".yml"))
        )
        if argument == "--refresh" and not is_stage and arguments[0] in ("run", "plan"):
            fixed[index] = f"--refresh={running.EVERY_STAGE}"
    return fixed


def _interrupt(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut short the saving
    raise Interrupted(128 + number)


def _restore_signals() -> None:
    """A child that the app forks is ended by signals as usual, and they are not the command's."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":  # then no variable or path could hold an accent
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    try:
        _main()
    except SystemExit as exit_:
        if Exit.may_leave_threads:
            atexit._run_exitfuncs()
            flush()
            os._exit(exit_.code if isinstance(exit_.code, int) else 0)
        raise


def _main() -> None:
    gc.set_threshold(100_000, 20, 100)  # rows make many small objects, and hardly any cycles
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_restore_signals)
    try:
        app(_with_refresh_values(sys.argv[1:]), prog_name="evalpipe")
    except UsageError as error:
        note(str(error), "error")
        sys.exit(2)
    except BrokenPipeError:
        os._exit(0)
    except (Stop, OSError) as error:
        note(str(error), "error")
        sys.exit(3)
    except SystemExit as exit_:
        if isinstance(exit_.__context__, Interrupted) or exit_.code in (130, 143):
            flush()
            os._exit(Interrupted.code)  # not waiting for users' threads, which may be mid-call
        raise
    finally:
        gc.freeze()  # spares a last collection on the way out
