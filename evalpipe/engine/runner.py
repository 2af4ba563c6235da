"""Runs the plans of one command, in one process, so that they share limits and the cache."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from evalpipe.core.errors import Stop, UsageError
from evalpipe.engine import rounds
from evalpipe.engine.command import Command, watch_user_code
from evalpipe.engine.execution import Execution
from evalpipe.engine.executors.selection import Executors
from evalpipe.engine.facts import facts_of
from evalpipe.engine.plan import Plan
from evalpipe.engine.planning import checks
from evalpipe.report import html
from evalpipe.report.progress import Progress
from evalpipe.results import store
from evalpipe.results.build import build_run, write_summary
from evalpipe.results.record import Record
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep, compared
from evalpipe.targets.conversations.dialogue import give_up_all
from evalpipe.traces import recording


def execute(plans: list[Plan], command: Command) -> Sweep:
    """Whatever ends it, every reply and result that came is in the cache afterwards."""
    if command.options.until_decided:
        _check_decidable(plans)
    sweep_id = store.new_id() if len(plans) > 1 else None
    with ExitStack() as stack:
        executors = Executors(command.caller, plans)
        stack.callback(recording.flush)
        stack.callback(executors.close)
        stack.callback(give_up_all, command.shared)
        _make_folders(plans, command)
        progress = stack.enter_context(Progress(command.options.progress))
        runs = _Runner(command, executors, progress, sweep_id).run(plans)
    if cache := command.cache:
        cache.flush(command.disk_failed)
        if not command.has_unsaved:
            command.finish_batches()
        cache.finish(is_complete=all(run.is_complete and not run.fallbacks for run in runs))
    sweep = compared(runs)
    if sweep_id and runs[0].path:
        sweep.report = html.write_report(sweep, runs[0].path.parent / f"sweep-{sweep_id}.html")
    return sweep


def _check_decidable(plans: Sequence[Plan]) -> None:
    if len(plans) == 1 and not plans[0].pipeline.gates:
        raise UsageError("--until-decided needs something to decide: a gate, or a sweep.")
    if plans[0].replan:
        raise UsageError("--until-decided takes runs in turns, so it can't sweep `target.env`.")
    if len(plans) > 1:
        for stage in (stage for plan in plans for stage in plan.evaluators):
            checks.check_declares_bounds(stage.work)


def _make_folders(plans: Sequence[Plan], command: Command) -> None:
    """If nothing can be saved, that should show before anything is paid for."""
    try:
        if command.options.save:
            command.options.outputs.mkdir(parents=True, exist_ok=True)
        if command.cache and any(stage.reuse for plan in plans for stage in plan.stages):
            command.cache.begin()
    except OSError as error:
        raise Stop(command.unsaved(error)) from error


class _Runner:
    """The loop over a command's plans, which starts, advances and stores each."""

    def __init__(
        self, command: Command, executors: Executors, progress: Progress, sweep_id: str | None
    ) -> None:
        self.command = command
        self.executors = executors
        self.progress = progress
        self.sweep_id = sweep_id

    def run(self, plans: Sequence[Plan]) -> list[Run]:
        if self.command.options.until_decided:
            executions = list(map(self._start, plans))
            rounds.until_decided(executions, self._advance)
            return [self._conclude(execution, None) for execution in executions]
        if len(plans) > 1 and any(plan.timings for plan in plans) and not plans[0].replan:
            executions = list(map(self._start, plans))
            rows_a_turn = rounds.in_turns(executions, self._advance)
            return [self._conclude(execution, rows_a_turn) for execution in executions]
        runs = []
        for plan in plans:
            execution = self._start(plan)
            self._advance(execution, execution.plan.samples.rows)
            runs.append(self._conclude(execution, None))
        return runs

    def _start(self, plan: Plan) -> Execution:
        if plan.replan:
            plan = plan.replan()
        functions = [stage.work.fn for stage in plan.stages if stage.work.runs_user_code]
        if functions:
            watch_user_code()
        recording.prepare(functions)
        for stage in plan.stages:
            if stage.is_batched:
                plan.session.batched_stages.add(stage.name)
        return Execution(plan, self.command, self.executors)

    def _advance(self, execution: Execution, rows: int) -> None:
        label = store.label(execution.plan.pipeline.overrides)
        stats = {run.stage.name: run.stats for run in execution.stages}
        self.progress.watch(label, stats, execution.plan.session.batch_status)
        execution.advance(rows)
        if self.command.cache:
            self.command.cache.flush(self.command.disk_failed)

    def _conclude(self, execution: Execution, rows_a_turn: int | None) -> Run:
        execution.finish()
        plan = execution.plan
        facts = facts_of(execution, rows_a_turn)
        if self.sweep_id:
            facts["sweep"] = self.sweep_id
        if self.command.options.until_decided:
            left = len(plan.samples) - len(execution.rows)
            facts["sequential"] = True
            facts["stopped_early"] = left > 0 and not plan.session.stopped
            facts["rows_in_dataset"] = plan.samples.rows
            facts["calls_saved"] = left * sum(stage.reuse is not None for stage in plan.stages)
        return self._store(execution.record(facts))

    def _store(self, record: Record) -> Run:
        options = self.command.options
        run_id = store.new_id()
        folder = options.outputs / store.folder_name(record.name) / run_id if options.save else None
        try:
            run = build_run(record, run_id, folder)
            for table in (record.rows, *(scored.samples for scored in record.scored)):
                table.close()
            if folder:
                html.write_report(Sweep([run]), folder / "report.html")
                write_summary(run)
        except BaseException as error:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OSError):
                raise Stop(self.command.unsaved(error)) from error
            raise
        return run
