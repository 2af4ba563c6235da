"""What a plan would reuse, compute and cost, without making a call. `evalpipe plan`."""

from typing import Any

from evalpipe.cache.store import Cache
from evalpipe.core.call import Usage
from evalpipe.core.loop import ENGINE
from evalpipe.core.values import as_text
from evalpipe.engine.execution import is_streamed, live_note, stations_of
from evalpipe.engine.planner import Plan, Stage
from evalpipe.engine.scheduler import Scheduler
from evalpipe.engine.station import Station

_CHARACTERS_A_TOKEN = 4
_REPLY_TOKENS = 100
"""A guess at an output or a verdict, for a stage that has never run."""


def forecast(plan: Plan, cache: Cache | None, earlier: dict[str, Any]) -> dict[str, Any]:
    """The DAG, with each stage's counts, reason and estimate.

    `earlier` gathers the stages that a sweep's earlier runs will have computed by then.
    """
    stations = {station.stage.name: station for station in stations_of(plan, cache)}
    for station in stations.values():
        if station.shelf is not None:
            station.shelf.open()
    scheduler = Scheduler(plan, list(filter(is_streamed, stations.values())), None)
    ENGINE.run(scheduler.advance(len(plan.lines)))
    unknown = stations["target"].tally.lacking if plan.target else 0
    stages, notes, total = [], list(plan.notes), Usage()
    for stage in plan.stages:
        entry: dict[str, Any] = {"name": stage.name, "step": stage.step, "after": stage.after}
        if stage.work:
            station = stations[stage.name]
            entry |= _work(station, plan, cache, unknown * (stage.step == "score"), earlier)
            total.add(Usage(entry["tokens"] or 0, 0, entry["cost"]))
            if station.shelf is not None and (cause := station.shelf.live):
                notes.append(live_note(stage, cause))
        stages.append(entry | {"reads": _reads(stage)} if stage.work else entry)
    return {
        "name": plan.pipeline.name,
        "overrides": plan.pipeline.overrides,
        "dataset": plan.pipeline.dataset.source,
        "rows": len(plan.lines.numbers),
        "n_trials": plan.lines.trials,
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
    station: Station, plan: Plan, cache: Cache | None, unknown: int, earlier: dict[str, Any]
) -> dict[str, Any]:
    stage, tally, shelf = station.stage, station.tally, station.shelf
    if stage.fingerprint is None:
        why = "quicker than the cache"
        return {"reusable": 0, "to_compute": tally.total, "why": why, "tokens": 0, "cost": 0.0}
    reusable, count = tally.reused, tally.lacking + unknown
    why = cache.why(shelf) if cache and shelf is not None else "the cache is off"
    upstream = plan.target and plan.target.fingerprint
    same = (id(plan.pipeline.dataset), plan.lines.trials, _reads(stage), upstream and upstream.key)
    if not is_streamed(station):
        count, why = tally.total, "unless every row is unchanged"
    elif count and cache and same in earlier.setdefault(stage.fingerprint.key, []):
        reusable, count, why = reusable + count, 0, "shared with an earlier run of the sweep"
    elif not count:
        why = "nothing changed"
    elif not tally.lacking and why == "new or edited rows":
        why = "at most, where the output differs"
    earlier.setdefault(stage.fingerprint.key, []).append(same)
    each = _typical(station, plan, cache.typical(shelf) if cache and shelf is not None else None)
    tokens = None if each is None and count else round(each.tokens * count) if each else 0
    cost = 0.0 if not count else None if each is None or each.cost is None else each.cost * count
    return {"reusable": reusable, "to_compute": count, "why": why, "tokens": tokens, "cost": cost}


def _typical(station: Station, plan: Plan, last: Usage | None) -> Usage | None:
    """What one result will use: as last time, or from the length of its prompt. None if unknown."""
    stage, mark = station.stage, station.stage.fingerprint
    assert mark
    if station.job.reads is not None or not mark.models:
        return last or (None if mark.names_models or mark.live else Usage())
    known = [
        n for n in stage.binding.sources if not (plan.target and stage.binding.reads_target(n))
    ]
    sample = stage.binding.only(known).arguments(next(plan.lines.batches(lambda: 200)))
    characters = sum(len(as_text(cell)) for cells in sample.raw.values() for cell in cells)
    wording = max(map(len, mark.reach.texts), default=0)
    read = (characters / sample.size + wording) / _CHARACTERS_A_TOKEN
    read += _REPLY_TOKENS * (len(stage.binding.sources) - len(known))
    wrote = last.output_tokens if last else _REPLY_TOKENS
    tokens = {
        "prompt_tokens": last.input_tokens if last else round(read),
        "completion_tokens": wrote,
    }
    return mark.models[0].usage(tokens)
