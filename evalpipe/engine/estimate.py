"""What a plan would reuse, compute and cost, without making a call. `evalpipe plan`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evalpipe.cache.history import LastRun
from evalpipe.cache.store import Cache
from evalpipe.core.call import Freshness, Usage
from evalpipe.core.loop import ENGINE
from evalpipe.core.values import as_text
from evalpipe.engine import notes as advice
from evalpipe.engine.command import Command
from evalpipe.engine.environment import variables
from evalpipe.engine.execution import is_streamed, label_of, stations_of
from evalpipe.engine.planning.planner import Plan, Stage
from evalpipe.engine.planning.reuse import prompt_of
from evalpipe.engine.scheduler import Scheduler
from evalpipe.engine.stage_run import StageRun

_NEW_ROWS = "new or edited rows"
_CHARACTERS_A_TOKEN = 4
_REPLY_TOKENS = 100
"""A guess at an output or a verdict, for a stage that has never run."""


def estimate_plan(plan: Plan, command: Command, earlier: dict[str, Any]) -> dict[str, Any]:
    """The DAG, with each stage's counts, reason and estimate.

    `earlier` gathers the stages that a sweep's earlier runs will have computed by then.
    """
    plan = plan.replan() if plan.replan else plan
    cache = command.cache
    with variables(plan.env):
        stage_runs = {stage_run.stage.name: stage_run for stage_run in stations_of(plan, command)}
        for stage_run in stage_runs.values():
            if stage_run.shelf is not None:
                stage_run.shelf.open()
    scheduler = Scheduler(plan, list(filter(is_streamed, stage_runs.values())), None)
    ENGINE.run(scheduler.advance(len(plan.samples)))
    unknown = stage_runs["target"].stats.lacking if plan.target else 0
    stages, notes, total = [], list(plan.notes), Usage()
    for stage in plan.stages:
        entry: dict[str, Any] = {"name": stage.name, "step": stage.step, "after": stage.after}
        if stage.work:
            stage_run = stage_runs[stage.name]
            entry |= _work(stage_run, plan, cache, unknown * (stage.step == "score"), earlier)
            total.add(Usage(entry["tokens"] or 0, 0, entry["cost"]))
            notes += advice.of_live_stage(stage_run, plan)
        stages.append(entry | {"reads": _reads(stage)} if stage.work else entry)
    return {
        "name": plan.pipeline.name,
        "overrides": plan.pipeline.overrides,
        "dataset": plan.pipeline.dataset.source,
        "rows": len(plan.samples.numbers),
        "n_trials": plan.samples.trials,
        "stages": stages,
        "gates": list(plan.pipeline.gates),
        "tokens": total.tokens,
        "cost": total.cost,
        "notes": notes,
    }


def _reads(stage: Stage) -> dict[str, str]:
    sources = stage.binding.sources.items()
    return {name: getattr(source, "text", "a function") for name, source in sources}


def _work(
    stage_run: StageRun, plan: Plan, cache: Cache | None, unknown: int, earlier: dict[str, Any]
) -> dict[str, Any]:
    stage, stats, shelf = stage_run.stage, stage_run.stats, stage_run.shelf
    if stage.fingerprint is None:
        why = "quicker than the cache"
        return {"reusable": 0, "to_compute": stats.total, "why": why, "tokens": 0, "cost": 0.0}
    reusable, count = stats.reused, stats.lacking + unknown
    why = _why(stage_run, plan, cache) if cache else "the cache is off"
    upstream = plan.target and plan.target.fingerprint
    same = (
        id(plan.pipeline.dataset),
        plan.samples.trials,
        _reads(stage),
        upstream and upstream.key,
    )
    if not is_streamed(stage_run):
        count = stats.total
        why = why if shelf is None else "unless every row is unchanged"
    elif count and shelf is not None and same in earlier.setdefault(stage.fingerprint.key, []):
        reusable, count, why = reusable + count, 0, "shared with an earlier run of the sweep"
    elif not count:
        why = "nothing changed"
    elif not stats.lacking and why == _NEW_ROWS:
        why = "at most, where the output differs"
    earlier.setdefault(stage.fingerprint.key, []).append(same)
    last = cache.history.read(label_of(stage, plan)) if cache else LastRun()
    each = _typical(stage_run, plan, last.typical)
    changes = last.changes(stage.fingerprint) if stage.work.runs_user_code else []
    if each and each.tokens and any(name.startswith("model ") for name in changes):
        each = replace(each, cost=None)  # the last run's prices may not hold
    tokens = None if each is None and count else round(each.tokens * count) if each else 0
    cost = 0.0 if not count else None if each is None or each.cost is None else each.cost * count
    counts = {"reusable": reusable, "to_compute": count, "why": why}
    return counts | {"tokens": tokens, "cost": cost, "at_most": stage.work.runs_user_code}


def _why(stage_run: StageRun, plan: Plan, cache: Cache) -> str:
    """Why a stage lacks results."""
    stage, shelf = stage_run.stage, stage_run.shelf
    assert stage.fingerprint
    is_fresh = stage.freshness is not Freshness.ANY
    if shelf is None and stage.work.runs_user_code:
        replays = "are sent afresh" if is_fresh else "are replayed where they are stored"
        return f"a function runs every time, and its model requests {replays}"
    if shelf is None:
        return "its requests make the provider read something that may have changed"
    if stage.fingerprint.live:
        return f"live: {stage.fingerprint.live}"
    if is_fresh:
        return "refreshed"
    if shelf.size:
        return _NEW_ROWS
    last = cache.history.read(label_of(stage, plan))
    changed = shelf.changed or (last.changes(stage.fingerprint) if last.parts else [])
    return _changed(changed) if changed else "not run before"


def _changed(names: Sequence[str]) -> str:
    shown = [name.removeprefix("file:").replace("variable:", "$") for name in names]
    shown = list(dict.fromkeys(name.replace(":", " ", 1) for name in shown))
    shown = [name for name in shown if name != "the function"] or shown
    more = f" and {len(shown) - 2} more" if len(shown) > 2 else ""
    return f"{', '.join(shown[:2])}{more} changed"


def _typical(stage_run: StageRun, plan: Plan, last: Usage | None) -> Usage | None:
    """What one result will use: as last time, or from the length of its prompt. None if unknown."""
    stage = stage_run.stage
    if stage.work.runs_user_code:
        return last
    if not stage.models:
        return last or (None if stage.step == "run" else Usage())
    known = [
        n for n in stage.binding.sources if not (plan.target and stage.binding.reads_target(n))
    ]
    sample = stage.binding.only(known).arguments(next(plan.samples.batches(lambda: 200)))
    characters = sum(len(as_text(cell)) for cells in sample.raw.values() for cell in cells)
    wording = sum(map(len, prompt_of(stage.work)))
    read = (characters / sample.size + wording) / _CHARACTERS_A_TOKEN
    read += _REPLY_TOKENS * (len(stage.binding.sources) - len(known))
    wrote = last.output_tokens if last else _REPLY_TOKENS
    tokens = {
        "prompt_tokens": last.input_tokens if last else round(read),
        "completion_tokens": wrote,
    }
    return stage.models[0].settings(plan.session).usage(tokens)
