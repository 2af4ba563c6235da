"""What a plan would reuse, compute and cost, without making a call. `evalpipe plan`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evalpipe.cache.history import LastRun
from evalpipe.core.call import Freshness, Usage
from evalpipe.core.values import as_text
from evalpipe.engine import notes
from evalpipe.engine.command import Command
from evalpipe.engine.execution import Execution
from evalpipe.engine.plan import AGGREGATE, LOAD, Plan, Reuse, Step
from evalpipe.engine.planning.edges import inputs_in_the_data
from evalpipe.engine.stage_run import StageRun
from evalpipe.llm.exchange import CHARACTERS_A_TOKEN
from evalpipe.llm.prices import BATCH
from evalpipe.llm.settings import ModelSettings
from evalpipe.targets.conversations.users import USER

_REPLY_TOKENS = 100
"""A guess at an output or a verdict, for a stage that has never run."""

_ENDS = {LOAD: Step.LOAD, AGGREGATE: Step.AGGREGATE}


@dataclass
class Estimator:
    """The estimates of one command's plans. A later plan may reuse what an earlier one computes."""

    command: Command
    _earlier: list[Any] = field(default_factory=list)

    def estimate(self, plan: Plan) -> dict[str, Any]:
        """The DAG, with each stage's counts, reason and estimate."""
        if plan.replan:
            plan = plan.replan()
        dry_run = Execution(plan, self.command, None)
        dry_run.advance(plan.samples.rows)
        runs = {run.stage.name: run for run in dry_run.stages}
        stages = []
        total = Usage()
        for name, after in plan.edges.items():
            entry: dict[str, Any] = {
                "name": _ENDS.get(name, name),
                "step": _ENDS.get(name) or runs[name].stage.step,
                "after": [_ENDS.get(node, node) for node in after],
            }
            if run := runs.get(name):
                entry |= self._work(run, is_looked_up=run in dry_run.first_pass)
                total.add(Usage(entry["tokens"] or 0, 0, entry["cost"]))
            if run and run.stage.conversation and run.stage.conversation.simulator:
                entry[USER] = self._user(run, entry["to_compute"])
                total.add(Usage(entry[USER]["tokens"] or 0, 0, entry[USER]["cost"]))
            stages.append(entry)
        return {
            "name": plan.pipeline.name,
            "overrides": plan.pipeline.overrides,
            "dataset": plan.pipeline.dataset.source,
            "rows": plan.samples.rows,
            "n_trials": plan.samples.trials,
            "stages": stages,
            "gates": list(plan.pipeline.gates),
            "tokens": total.tokens,
            "cost": total.cost,
            "notes": [*plan.notes, *(n for run in runs.values() for n in notes.of_live_stage(run))],
        }

    def _work(self, run: StageRun, is_looked_up: bool) -> dict[str, Any]:
        stage = run.stage
        if stage.reuse is None:
            reusable = 0
            count = run.stats.total
            why = "cheap, so it is never cached"
            each: Usage | None = Usage()
        else:
            last = self.command.cache.history.read(run.label) if self.command.cache else LastRun()
            reusable, count, why = self._counts(run, stage.reuse, last, is_looked_up)
            each = _typical(run, stage.reuse, last) if count else Usage()
        return {
            "reusable": reusable,
            "to_compute": count,
            "why": why,
            **_times(each, count),
            "at_most": stage.work.runs_user_code
            or bool(stage.upstream_metrics or stage.conversation),
            "batch": stage.is_batched,
            "reads": _reads(run),
        }

    def _user(self, run: StageRun, count: int) -> dict[str, Any]:
        """What a simulated user would use, going by the last run."""
        cache = self.command.cache
        last = cache.history.read(f"{run.label}: {USER}") if cache else LastRun()
        each = last.typical if count else Usage()
        if each and each.tokens:
            each = _priced(each, run.stage.models[-1].settings(run.plan.session))
        return _times(each, count)

    def _counts(
        self, run: StageRun, reuse: Reuse, last: LastRun, is_looked_up: bool
    ) -> tuple[int, int, str]:
        """How many results are reusable, how many are to be computed, and why those are."""
        stats = run.stats
        plan = run.plan
        count = stats.missing + stats.unknown if is_looked_up else stats.total
        if not self.command.cache:
            return 0, count, "the cache is off"
        if run.cache is None:
            return 0, count, _why_never_cached(run)
        if not is_looked_up:
            return 0, count, "unless every row is unchanged"
        upstream = [
            s.reuse and s.reuse.fingerprint.key for s in plan.stages if s.name in run.stage.after
        ]
        same_work = (
            *(reuse.fingerprint.key, upstream, _reads(run)),
            *(id(plan.pipeline.dataset), plan.samples.trials),
        )
        was_planned = same_work in self._earlier
        self._earlier.append(same_work)
        if not count:
            return stats.reused, 0, "nothing changed"
        if was_planned:
            return stats.reused + count, 0, "shared with an earlier run of the sweep"
        return stats.reused, count, _why_missing(run, reuse, last)


def _times(each: Usage | None, count: int) -> dict[str, Any]:
    return {
        "tokens": None if each is None else each.tokens * count,
        "cost": None if each is None or each.cost is None else each.cost * count,
    }


def _priced(usage: Usage, settings: ModelSettings, is_batched: bool = False) -> Usage:
    tier = BATCH if is_batched else settings.params.get("service_tier")
    tokens = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
    return settings.pricing().usage({**tokens, "service_tier": tier})


def _reads(run: StageRun) -> dict[str, str]:
    sources = run.stage.binding.sources.items()
    return {name: getattr(source, "text", "a function") for name, source in sources}


def _why_never_cached(run: StageRun) -> str:
    if getattr(run.stage.work.fn, "has_images", False):
        return "its images are read every time, and its requests are replayed where they are stored"
    if not run.stage.work.runs_user_code:
        return "its requests make the provider read something that may have changed"
    if run.stage.freshness is Freshness.ANY:
        return (
            "a function runs every time, and its model requests are replayed where they are stored"
        )
    return "a function runs every time, and its model requests are sent afresh"


def _why_missing(run: StageRun, reuse: Reuse, last: LastRun) -> str:
    assert run.cache
    if reuse.fingerprint.live:
        return f"live: {reuse.fingerprint.live}"
    if run.stage.freshness is not Freshness.ANY:
        return "refreshed"
    if run.cache.size:
        return "new or edited rows" if run.stats.missing else "at most, where its inputs differ"
    changed = run.cache.changed or (last.changes(reuse.fingerprint) if last.parts else [])
    return _changed(changed) if changed else "not run before"


def _changed(names: Sequence[str]) -> str:
    shown = [name.removeprefix("file:").replace("variable:", "$") for name in names]
    shown = list(dict.fromkeys(name.replace(":", " ", 1) for name in shown))
    shown = [name for name in shown if name != "the function"] or shown
    more = f" and {len(shown) - 2} more" if len(shown) > 2 else ""
    return f"{', '.join(shown[:2])}{more} changed"


def _typical(run: StageRun, reuse: Reuse, last: LastRun) -> Usage | None:
    """What one result will use: as last time, or from the length of its prompt. None if unknown."""
    stage = run.stage
    usage = last.typical
    if stage.work.runs_user_code:
        models_changed = any(name.startswith("model ") for name in last.changes(reuse.fingerprint))
        if usage and usage.tokens and models_changed:
            return replace(usage, cost=None)  # the last run's prices may not hold
        return usage
    if not stage.work.models:
        return usage or (None if stage.step is Step.RUN else Usage())
    is_of_turns = stage.conversation or getattr(stage.work, "each", None)
    if is_of_turns and not usage:
        return None  # nobody knows yet how many turns there will be
    usage = usage or Usage(_prompt_tokens(run), _REPLY_TOKENS)
    return _priced(usage, stage.models[0].settings(run.plan.session), stage.is_batched)


def _prompt_tokens(run: StageRun) -> int:
    stage = run.stage
    plan = run.plan
    known = inputs_in_the_data(stage.binding, plan.pipeline, bool(stage.upstream_metrics))
    sample = stage.binding.only(known).arguments(next(plan.samples.batches(lambda: 200)))
    values = (
        sum(len(as_text(cell)) for cells in sample.raw.values() for cell in cells) / sample.size
    )
    wording = sum(len(template.text) for template in stage.work.templates)
    unknown = len(stage.binding.sources) - len(known)
    return round((values + wording) / CHARACTERS_A_TOKEN) + unknown * _REPLY_TOKENS
