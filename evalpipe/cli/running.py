"""The commands that take a spec: run and plan."""

import gc
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evalpipe.cli.ci_files import CiFiles, JunitFile, MarkdownFile
from evalpipe.cli.output import Exit, Json, Outputs, note, print_json, results

if TYPE_CHECKING:
    from evalpipe.engine.pipeline import Options
    from evalpipe.results.run import Run
    from evalpipe.results.sweep import Sweep

EVERY_STAGE = "*"
_TEMPORARY = re.compile(
    r"(HTTP|code:) (200|408|409|429|5\d\d)|time(d )?out|no reply|connection|rate ?limit|unavailable"
    r"|worker died|reply is unreadable",
    re.IGNORECASE,
)

SpecFile = Annotated[
    Path,
    typer.Argument(metavar="SPEC", help="A YAML file, or a data file with overrides for the rest."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OVERRIDE]...", help="key=value. Several values, as key=a,b, make a sweep."
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with this command's unfinished run.")]
Refresh = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[STAGE]", help="Compute this stage again, or every stage, with new replies."
    ),
]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")]


def _options(outputs: Path | None, refresh: list[str] | None, **more: Any) -> "Options":
    from evalpipe.core.files import outputs_folder
    from evalpipe.engine.pipeline import Options

    results()  # before any of the user's code can print
    stages = [name for names in refresh or () for name in names.split(",")]
    return Options(outputs_folder(outputs), refresh=EVERY_STAGE in stages or stages, **more)


def run(
    spec: SpecFile,
    overrides: Overrides = None,
    json: Json = False,
    outputs: Outputs = None,
    resume: Resume = False,
    refresh: Refresh = None,
    no_cache: NoCache = False,
    until_decided: Annotated[
        bool,
        typer.Option("--until-decided", help="Stop once the gates, or the sweep, are settled."),
    ] = False,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    run_note: Annotated[
        str | None, typer.Option("--note", metavar="TEXT", help="What this run is trying.")
    ] = None,
) -> None:
    """Run a spec, paying only for what changed.

    \b
      evalpipe run configs/rag.yaml
      evalpipe run configs/rag.yaml model=openai/gpt-6-luna,anthropic/claude-haiku-5-5
      evalpipe run configs/rag.yaml dataset.limit=10 n_trials=3 --json
      evalpipe run answers.csv evaluators=correctness judge=openai/gpt-6-luna
    """
    ci_files = CiFiles(junit, markdown)
    again = _resuming_command(sys.argv[1:])
    try:
        with ci_files.reporting_errors(spec.stem):
            options = _options(
                outputs,
                refresh,
                resume=resume,
                cache=not no_cache,
                until_decided=until_decided,
                progress=True,
                note=run_note,
            )
            sweep = _execute(spec, overrides or [], options)
    except KeyboardInterrupt:
        kept = "" if no_cache else f". Finished work is kept; to go on: {again}"
        note(f"interrupted{kept}")
        raise
    ci_files.write(sweep)
    print_sweep(sweep, json)
    if options.cache and any(map(_may_finish, sweep)):
        note(f"finished work is kept; to do the rest: {again}")
    raise typer.Exit(_exit_code(sweep))


def _execute(spec: Path, overrides: list[str], options: "Options") -> "Sweep":
    """Run the spec. The notes of its plans are shown at the start, and the others at the end."""
    from evalpipe.cli import watchdog
    from evalpipe.config.loading import command_for, load_plans
    from evalpipe.engine.runner import execute

    gc.freeze()  # what those imports made is there to stay, so no collection need look at it
    with command_for(spec, overrides, options) as command:
        plans, places = load_plans(spec, overrides, command)
        early_notes = [text for each in plans for text in each.notes]
        _note_once(early_notes)
        timeouts = [each.pipeline.execution.timeout for each in plans]
        if any(stage.work.runs_user_code for each in plans for stage in each.stages):
            longest = None if None in timeouts else max(filter(None, timeouts))
            watchdog.watch(longest, lambda: command.caller.is_stuck)
        Exit.may_leave_threads = any(timeouts)
        with places.named():
            sweep = execute(plans, command)
    _note_once(text for each in sweep for text in each.summary["notes"] if text not in early_notes)
    return sweep


def _note_once(texts: Iterable[str]) -> None:
    for text in dict.fromkeys(texts):
        note(text)


def _exit_code(sweep: "Sweep") -> int:
    if not all(each.is_complete for each in sweep):
        return 3
    return 0 if sweep.passed else 1


def _may_finish(run: "Run") -> bool:
    """Whether running it again could complete it, with at most a key or a limit changed."""
    causes = (cause["error"] for cause in run.summary["errors"])
    return not run.is_complete and (run.summary["stopped"] or any(map(_TEMPORARY.search, causes)))


def _resuming_command(arguments: list[str]) -> str:
    """The command as it was typed, with `--resume` and without its secrets."""
    from evalpipe.config.interpolation import masked

    pairs = (argument.partition("=") for argument in arguments if argument != "--resume")
    shown = [key + equals + masked(value, tuple(key.split("."))) for key, equals, value in pairs]
    return f"evalpipe {shlex.join(shown)} --resume"


def print_sweep(sweep: "Sweep", json: bool) -> None:
    if json:
        print_json(sweep.to_dict())
    else:
        from evalpipe.cli.summary import print_summary

        print_summary(sweep)


def plan(
    spec: SpecFile,
    overrides: Overrides = None,
    json: Json = False,
    outputs: Outputs = None,
    resume: Resume = False,
    refresh: Refresh = None,
    no_cache: NoCache = False,
) -> None:
    """Check a spec, and show what would run, why, and at what cost.

    It draws the stages and makes no paid call.
    """
    from evalpipe.cli.plans import print_plan
    from evalpipe.config.loading import command_for, load_plans
    from evalpipe.core.secrets import scrubbed
    from evalpipe.engine.estimate import Estimator

    options = _options(outputs, refresh, resume=resume, cache=not no_cache, dry_run=True)
    with command_for(spec, overrides or [], options) as command:
        plans, places = load_plans(spec, overrides or [], command)
        with places.named():
            estimates = scrubbed(list(map(Estimator(command).estimate, plans)))
    _note_once(text for each in estimates for text in each["notes"])
    if json:
        print_json({"runs": estimates})
    else:
        print_plan(estimates)
