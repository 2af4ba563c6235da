"""What a finished execution adds to its run's summary: counts, cost, time and notes."""

from datetime import UTC, datetime

from evalpipe.cache.history import History, LastRun
from evalpipe.cache.project import relative
from evalpipe.core.call import Freshness, Usage
from evalpipe.core.values import digest
from evalpipe.engine import notes
from evalpipe.engine.execution import Execution
from evalpipe.engine.pipeline import TARGET
from evalpipe.engine.stage_run import StageRun
from evalpipe.llm.ledger import UNATTRIBUTED
from evalpipe.results.summary_types import ErrorCause, RequestCounts, RunFacts, StageSummary
from evalpipe.targets.conversations.users import USER


def facts_of(execution: Execution, rows_a_turn: int | None) -> RunFacts:
    """`rows_a_turn` is given if it took turns with the other runs of its sweep."""
    plan = execution.plan
    target = execution.target
    stages = {name: each for run in execution.stages for name, each in _summaries(run).items()}
    usage = Usage()
    spent = Usage()
    requests: RequestCounts = {"sent": 0, "replayed": 0}
    for stats in (stats for run in execution.stages for stats in run.all_stats.values()):
        usage.add(stats.total_usage())
        requests["replayed"] += stats.reused_requests
    for name, account in plan.session.ledger.accounts.items():
        spent.add(account.spent)
        requests["sent"] += account.sent
        requests["replayed"] += account.replayed
        if name not in stages:
            usage.add(account.outside_rows)
    is_afresh = target is not None and target.stats.is_measured_afresh
    fallbacks = _fallbacks(execution)
    commit, is_dirty = execution.command.git_state
    facts: RunFacts = {
        "overrides": plan.pipeline.overrides,
        "stages": stages,
        "requests": requests,
        "timings": {"evaluators": plan.timings, "rows_a_turn": rows_a_turn if is_afresh else None},
        "cost": usage.cost,
        "spent": spent.cost,
        "tokens": usage.tokens,
        "seconds": round(execution.seconds, 3),
        "created": datetime.now(UTC).isoformat(timespec="microseconds"),
        "dataset": plan.pipeline.dataset.source,
        "notes": list(dict.fromkeys([*_notes(execution), *map(notes.of_fallbacks, fallbacks)])),
        "fallbacks": fallbacks,
        "commit": commit,
        "dirty": is_dirty,
        "note": execution.command.options.note,
    }
    if target and target.stage.conversation:
        facts["conversations"] = target.stats.conversations()
    return facts


def _fallbacks(execution: Execution) -> list[ErrorCause]:
    """For each stage that gave any. Outputs that are rescored keep those of their target."""
    found = []
    rows = execution.rows
    if execution.plan.has_target and not execution.target and "target_fallback" in rows.columns:
        failures = zip(rows.column("row_id"), rows.column("target_fallback"), strict=True)
        if rescored := [(row_id, error) for row_id, error in failures if error]:
            row_id, error = rescored[0]
            found.append(ErrorCause(stage=TARGET, count=len(rescored), row_id=row_id, error=error))
    for run in execution.stages:
        if count := run.stats.fallbacks:
            row_id, error = run.stats.a_fallback
            found.append(ErrorCause(stage=run.stage.name, count=count, row_id=row_id, error=error))
    return found


def _summaries(run: StageRun) -> dict[str, StageSummary]:
    summaries = {name: stats.summary() for name, stats in run.all_stats.items()}
    if run.cache and run.stage.reuse and (live := run.stage.reuse.fingerprint.live):
        summaries[run.stage.name]["live"] = live
    return summaries


def _notes(execution: Execution) -> list[str]:
    plan = execution.plan
    cache = execution.command.cache
    found = list(plan.notes)
    for run in execution.stages:
        found += notes.of_stage(run)
        for model in run.stage.models:
            found += model.client(plan.session).waiting_batches()
        if cache and _remember(run, cache.history):
            found += notes.of_varying_requests(run)
    found += notes.of_unattributed(plan.session.ledger.accounts[UNATTRIBUTED], plan.session)
    if execution.target:
        found += notes.of_n_jobs(execution.target, execution.seconds, execution.cpu_seconds)
    found += plan.session.ledger.notes
    if cache:
        found += [f"skipped the damaged cache file {relative(p)}" for p in sorted(cache.damaged)]
    return found


def _remember(run: StageRun, history: History) -> bool:
    """Record the stage for the next plan. True if it is a function that is just as it last was."""
    stage = run.stage
    stats = run.stats
    if stage.reuse is None:
        return False
    fingerprint = stage.reuse.fingerprint
    last = history.read(run.label)
    # The rows count too, since an evaluator's hold the target's outputs, which may rightly differ.
    state = digest([fingerprint.key, str(run.keys.checksum)])
    is_settled = not (stats.errors or stats.fallbacks or run.plan.session.stopped)
    typical = stats.typical() or last.typical
    history.write(run.label, LastRun(fingerprint.outline(), typical, state if is_settled else None))
    if (user := run.all_stats.get(USER)) and stage.conversation and user.typical():
        history.write(f"{run.label}: {USER}", LastRun(fingerprint.outline(), user.typical(), None))
    return stage.work.runs_user_code and last.settled == state and stage.freshness is Freshness.ANY
