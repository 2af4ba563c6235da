"""The commands that run things: run, plan and cache."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from evalpipe.cli.output import Exit, Json, Outputs, note, print_json, report, results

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
JunitFile = Annotated[
    Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write the gates as JUnit XML.")
]
MarkdownFile = Annotated[
    Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write a summary as Markdown.")
]


def _options(outputs: Path | None, refresh: list[str] | None, **more: Any) -> Any:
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
    from evalpipe.cli import watchdog
    from evalpipe.config.loading import command_for, load_plans
    from evalpipe.engine.runner import execute

    more = {"resume": resume, "cache": not no_cache, "until_decided": until_decided}
    options = _options(outputs, refresh, progress=True, note=run_note, **more)
    again = f"evalpipe {shlex.join(_unresumed(sys.argv[1:]))} --resume"
    try:
        with command_for(spec, overrides or [], options) as command:
            plans, places = load_plans(spec, overrides or [], command)
            for text in dict.fromkeys(text for plan in plans for text in plan.notes):
                note(text)
            timeouts = [plan.pipeline.execution.timeout for plan in plans]
            if any(stage.work.runs_user_code for p in plans for stage in p.stages):
                longest = None if None in timeouts else max(filter(None, timeouts))
                watchdog.watch(longest, lambda: command.caller.is_stuck)
            Exit.may_leave_threads = any(timeouts)
            with places.named():
                sweep = execute(plans, command)
    except KeyboardInterrupt:
        kept = f". Finished work is kept; to go on: {again}" if options.cache else ""
        note(f"interrupted{kept}")
        raise
    known = {text for plan in plans for text in plan.notes}
    for text in dict.fromkeys(t for each in sweep for t in each.summary["notes"] if t not in known):
        note(text)
    print_sweep(sweep, json, junit, markdown)
    is_complete = all(each.is_complete for each in sweep)
    if options.cache and any(map(_may_finish, sweep)):
        note(f"finished work is kept; to do the rest: {again}")
    raise typer.Exit(0 if sweep.passed else 1 if is_complete else 3)


def _may_finish(run: Any) -> bool:
    """Whether running it again could complete it, with at most a key or a limit changed."""
    causes = (cause["error"] for cause in run.summary["errors"])
    return not run.is_complete and (run.summary["stopped"] or any(map(_TEMPORARY.search, causes)))


def _unresumed(arguments: list[str]) -> list[str]:
    from evalpipe.config.interpolation import masked

    pairs = (argument.partition("=") for argument in arguments if argument != "--resume")
    return [key + equals + masked(value, tuple(key.split("."))) for key, equals, value in pairs]


def print_sweep(sweep: Any, json: bool, junit: Path | None, markdown: Path | None) -> None:
    for path, form in ((junit, "junit"), (markdown, "markdown")):
        if path:
            from evalpipe.report import ci

            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(getattr(ci, form)(sweep), encoding="utf-8")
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
    for text in dict.fromkeys(text for each in estimates for text in each["notes"]):
        note(text)
    print_json({"runs": estimates}) if json else print_plan(estimates)


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def cache_info(json: Json = False, outputs: Outputs = None) -> None:
    """Show how many replies and results the cache holds."""
    from evalpipe.cache.maintenance import info
    from evalpipe.cli.tables import table
    from evalpipe.core.files import outputs_folder

    found = info(outputs_folder(outputs))
    damage = f", and {found['damaged']} damaged files" if found["damaged"] else ""
    held = f"{found['replies']:,} replies and {found['results']:,} results"
    report(found, json, f"{found['path']}: {held} in {_size(found['bytes'])}{damage}")
    for owner, kind in (("model", "replies"), ("stage", "results")):
        rows = [[e[owner], f"{e[kind]:,}", _size(e["bytes"])] for e in found[f"{owner}s"]]
        if rows and not json:
            table([owner, kind, "size"], rows, right=[1, 2])


def cache_prune(
    older_than: Annotated[
        float, typer.Option(metavar="DAYS", min=0, help="Remove what is unused for this long.")
    ] = 30,
    everything: Annotated[
        bool, typer.Option("--all", help="Remove every reply and result.")
    ] = False,
    json: Json = False,
    outputs: Outputs = None,
) -> None:
    """Remove old and damaged replies and results. Runs and datasets are not touched."""
    from evalpipe.cache.maintenance import prune
    from evalpipe.core.files import outputs_folder

    found = prune(outputs_folder(outputs), 0 if everything else older_than)
    removed = f"the replies of {found['models']} models and the results of {found['stages']} stages"
    report(found, json, f"Removed {removed}, and freed {_size(found['bytes'])}.")


CACHE: dict[str, Any] = {"info": cache_info, "prune": cache_prune}
