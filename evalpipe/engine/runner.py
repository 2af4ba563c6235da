"""Runs the plans of one command, in one process, so that they share limits and cached stages."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from evalpipe.cache.store import Cache
from evalpipe.core.errors import Stop, UsageError
from evalpipe.data import tracing
from evalpipe.engine.caller import Caller
from evalpipe.engine.execution import Execution
from evalpipe.engine.pipeline import Options
from evalpipe.engine.planner import Plan
from evalpipe.engine.staffing import Staff
from evalpipe.report import html
from evalpipe.report.progress import Progress
from evalpipe.results import deciding, store
from evalpipe.results.build import build_run, write_summary
from evalpipe.results.compare import compare_runs
from evalpipe.results.pairing import Pairs
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep

_FIRST_ROUND = 20


def open_cache(plans: Sequence[Plan], options: Options) -> Cache | None:
    is_needed = any(stage.fingerprint for plan in plans for stage in plan.stages)
    return Cache(options.outputs, options.resume) if options.cache and is_needed else None


def execute(plans: list[Plan], options: Options, caller: Caller | None = None) -> Sweep:
    """Whatever ends it, every result that was finished is in the cache afterwards."""
    if options.until_decided and len(plans) == 1 and not plans[0].pipeline.gates:
        raise UsageError("--until-decided needs something to decide: a gate, or a sweep.")
    cache, staff = open_cache(plans, options), Staff(caller or Caller(), plans)
    marks = [stage.fingerprint for plan in plans for stage in plan.stages if stage.fingerprint]
    tracing.prepare(name for mark in marks for name in mark.reach.names)

    def disk_failed(error: OSError) -> None:
        for plan in plans:
            plan.session.stop(_unsaved(error, options))

    def advance(execution: Execution, rows: int) -> None:
        label = store.label({"overrides": execution.plan.pipeline.overrides})
        progress.watch(label, {s.stage.name: s.tally for s in execution.stations})
        execution.advance(rows)
        if cache:
            cache.flush(disk_failed)

    sweep_id, runs = store.new_id() if len(plans) > 1 else None, []
    executions = [Execution(plan, cache, staff, options) for plan in plans]
    with ExitStack() as stack:
        stack.callback(tracing.flush)
        stack.callback(staff.close)
        try:
            if options.save:
                options.outputs.mkdir(parents=True, exist_ok=True)
            if cache:
                stack.enter_context(cache.saving(disk_failed))
        except OSError as error:
            raise Stop(_unsaved(error, options)) from error
        progress = stack.enter_context(Progress(options.progress))
        if options.until_decided:
            _until_decided(executions, advance)
        while executions:
            execution = executions.pop(0)
            if not options.until_decided:
                advance(execution, len(execution.plan.lines.numbers))
            runs.append(_conclude(execution, options, sweep_id))
    if cache:
        cache.finish(complete=all(run.is_complete for run in runs))
    sweep = Sweep(runs, compare_runs(runs, strict=False))
    if sweep_id and runs[0].path:
        sweep.report = html.write_report(sweep, runs[0].path.parent / f"sweep-{sweep_id}.html")
    return sweep


def _conclude(execution: Execution, options: Options, sweep_id: str | None) -> Run:
    record, run_id = execution.finish(), store.new_id()
    record.facts |= {"sweep": sweep_id} if sweep_id else {}
    if options.until_decided:
        left = len(execution.plan.lines) - len(record.rows)
        calling = sum(bool(station.stage.fingerprint) for station in execution.stations)
        record.facts |= {"sequential": True, "stopped_early": left > 0 and not record.stopped}
        record.facts |= {"rows_in_dataset": len(execution.plan.lines.numbers)}
        record.facts |= {"calls_saved": left * calling}
    folder = options.outputs / store.folder_name(record.name) / run_id if options.save else None
    try:
        run = build_run(record, run_id, folder)
        for table in (record.rows, *(scored.lines for scored in record.scored)):
            table.close()
        if folder:
            html.write_report(Sweep([run]), folder / "report.html")
            write_summary(run)
    except BaseException as error:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise Stop(_unsaved(error, options)) from error
        raise
    return run


def _unsaved(error: OSError, options: Options) -> str:
    cause = os.strerror(error.errno) if error.errno else error
    return f"results can't be saved in {options.outputs}: {cause}"


def _until_decided(executions: list[Execution], advance: Callable[[Execution, int], None]) -> None:
    """Take a tenth more rows at a time, in step, and look only when a round is whole."""
    rows, most = 0, max(len(execution.plan.lines.numbers) for execution in executions)
    keys = [execution.plan.lines.keys(by_id=True) for execution in executions]
    baselines = [_baseline_scores(execution.plan) for execution in executions]
    while rows < most and not any(execution.plan.session.stopped for execution in executions):
        rows += max(_FIRST_ROUND, rows // 10)
        for execution in executions:
            advance(execution, rows)
        metrics = [execution.metrics() for execution in executions]
        gates_are_settled = all(
            deciding.gate_is_settled(gate, found.get(name), baseline.get(name))
            for execution, found, baseline in zip(executions, metrics, baselines, strict=True)
            for name, gate in execution.plan.pipeline.gates.items()
        )
        pairs = [Pairs.of(keys[0][:rows], own[:rows]) for own in keys]
        if gates_are_settled and deciding.comparisons_are_settled(metrics, pairs):
            return


def _baseline_scores(plan: Plan) -> dict[str, np.ndarray]:
    """The baseline's score for each of the plan's rows, in their order."""
    if not plan.baseline:
        return {}
    pairs, scores = Pairs.of(plan.baseline.keys, plan.lines.keys(plan.baseline.by_id)), {}
    for name, metric in plan.baseline.metrics.items():
        scores[name] = np.full(len(plan.lines.numbers), np.nan)
        scores[name][pairs.candidate] = metric.values[pairs.base]
    return scores
