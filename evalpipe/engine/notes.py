"""What a run tells its user about reuse, failed requests and speed."""

import math

from evalpipe.engine.executors.selection import N_JOBS
from evalpipe.engine.stage_run import StageRun, TargetRun
from evalpipe.llm.endpoint import live_note
from evalpipe.llm.ledger import Account, Status
from evalpipe.llm.session import Session
from evalpipe.report import wording
from evalpipe.results.summary_types import ErrorCause

_MORE_JOBS = 4


def of_stage(run: StageRun) -> list[str]:
    name = run.stage.name
    stats = run.stats
    notes = of_live_stage(run)
    if isinstance(run, TargetRun) and run.may_hide_calls and run.has_output:
        notes.append(
            "the target gave only text, and no request or span of it was seen, so it counts as "
            "calling no tool. If it does call tools, have it return its messages."
        )
    if cut_short := stats.endings["max_turns"]:
        talks = wording.plural(cut_short, "conversation")
        notes.append(f"{talks} reached max_turns, and count in the scores as they stood then.")
    if stats.cut_off:
        rows = wording.plural(stats.cut_off, "row")
        notes.append(f"the reply was cut off in {rows}, and is scored as it is. Raise max_tokens.")
    if stats.refused:
        rows = wording.plural(stats.refused, "row")
        notes.append(f"the reply was refused or filtered in {rows}, and is scored as it is.")
    if run.spot_check and run.spot_check.checked:
        notes += filter(None, [run.spot_check.note(name, stats.reused)])
    elif run.spot_check and stats.reused:
        notes.append(f"{name} was reused on your word, its `version`.")
    return notes


def of_fallbacks(found: ErrorCause) -> str:
    return (
        f"{found['stage']} caught a failed model request and returned a fallback in "
        f"{wording.plural(found['count'], 'row')}, which count in the scores, such as row "
        f"{found['row_id']}: {found['error']}. Run the app again to retry them."
    )


def of_live_stage(run: StageRun) -> list[str]:
    stage = run.stage
    if not (run.cache and stage.reuse and (live := stage.reuse.fingerprint.live)):
        return []
    models = (model.settings(run.plan.session) for model in stage.models)
    if model := next((each for each in models if each.live == live), None):
        return [live_note(model)]
    return [f"{stage.name} is called afresh each time, because {live}."]


def of_varying_requests(run: StageRun) -> list[str]:
    """For a function whose code, settings and rows are those of its last run."""
    if (count := run.stats.account.sent_again) < max(1, run.stats.computed / 2):
        return []
    return [
        f"{run.stage.name} sent {wording.plural(count, 'request')} that differ from the last "
        "run's, though its code, settings and rows are the same. Unless you changed a file or an "
        "index, something in them varies from run to run, such as a timestamp, a random id, the "
        "order of a set, or a reply that rows share, and they will be paid for every time."
    ]


def of_unattributed(account: Account, session: Session) -> list[str]:
    notes = []
    if count := account.sent + account.replayed:
        notes.append(
            f"{wording.plural(count, 'model request')} came from a thread that works for no known "
            "row. They count for the run as a whole, and only embeddings among them are replayed. "
            "Start the thread inside the function, or use a ThreadPoolExecutor."
        )
    if failed := session.failures_outside_rows.count(Status.FAILED):
        notes.append(f"{wording.plural(failed, 'model request')} failed outside any known row.")
    return notes


def of_n_jobs(run: StageRun, seconds: float, cpu_seconds: float) -> list[str]:
    """How much quicker the run would be with more calls at once, if the provider held it up."""
    plan = run.plan
    stats = run.stats
    assert plan.target
    work = plan.target.work
    execution = plan.pipeline.execution
    if not work.runs_user_code or work.rpm or execution.backend != "threading":
        return []
    limiters = plan.session.shared.limiters.values()
    if any(each.was_throttled or each.window.is_fixed or each.requests for each in limiters):
        return []
    jobs = work.concurrency or execution.n_jobs or N_JOBS
    more = min(jobs * _MORE_JOBS, stats.computed)
    waiting = stats.provider_seconds / jobs
    if more <= jobs or waiting < seconds / 2:
        return []
    rounds = math.ceil(stats.computed / more)
    quicker = max(seconds - waiting + rounds * stats.provider_seconds / stats.computed, cpu_seconds)
    if seconds - quicker < 1 or seconds < 1.5 * quicker:
        return []
    setting = "target.concurrency" if work.concurrency else "execution.n_jobs"
    return [
        "the target spent its time waiting for a provider that never throttled it. With "
        f"{setting}={more} this run would take about {wording.duration(quicker)} instead of "
        f"{wording.duration(seconds)}."
    ]
