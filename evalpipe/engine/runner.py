"""Runs the plans of one command, in one process, so that they share limits and cached stages."""

import math
import random
import shutil
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from evalpipe.core.errors import Stop, UsageError
from evalpipe.engine.command import Command, watch_user_code
from evalpipe.engine.execution import Execution
from evalpipe.engine.executors.caller import Caller
from evalpipe.engine.executors.selection import Executors
from evalpipe.engine.planning import checks
from evalpipe.engine.planning.planner import Plan
from evalpipe.report import html
from evalpipe.report.progress import Progress
from evalpipe.results import deciding, store
from evalpipe.results.build import build_run, write_summary
from evalpipe.results.compare import compare_runs
from evalpipe.results.pairing import Pairs
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep
from evalpipe.traces import recording

_FIRST_ROUND = 20
_TURNS = 16


def execute(plans: list[Plan], command: Command, caller: Caller | None = None) -> Sweep:
    """Whatever ends it, every reply and result that came is in the cache afterwards."""
    options, cache = command.options, command.cache
    if options.until_decided and len(plans) == 1 and not plans[0].pipeline.gates:
        raise UsageError("--until-decided needs something to decide: a gate, or a sweep.")
    if options.until_decided and plans[0].replan:
        raise UsageError("--until-decided takes runs in turns, so it can't sweep `target.env`.")
    for plan in plans if options.until_decided and len(plans) > 1 else ():
        for stage in plan.scorers:
            checks.check_declares_bounds(stage.work)
    executors = Executors(caller or Caller(), plans)

    def start(plan: Plan) -> Execution:
        plan = plan.replan() if plan.replan else plan
        functions = [
            stage.work.fn for stage in plan.stages if stage.work and stage.work.runs_user_code
        ]
        if functions:
            watch_user_code()
        recording.prepare(functions)
        return Execution(plan, command, executors)

    def advance(execution: Execution, rows: int) -> None:
        label = store.label({"overrides": execution.plan.pipeline.overrides})
        progress.watch(label, {s.stage.name: s.stats for s in execution.stage_runs})
        execution.advance(rows)
        if cache:
            cache.flush(command.disk_failed)

    sweep_id, runs = store.new_id() if len(plans) > 1 else None, []
    with ExitStack() as stack:
        stack.callback(recording.flush)
        stack.callback(executors.close)
        try:
            if options.save:
                options.outputs.mkdir(parents=True, exist_ok=True)
            if cache and any(stage.reuse for plan in plans for stage in plan.stages):
                cache.begin()
        except OSError as error:
            raise Stop(command.unsaved(error)) from error
        progress = stack.enter_context(Progress(options.progress))
        if options.until_decided:
            executions = list(map(start, plans))
            _until_decided(executions, advance)
            runs = [_conclude(execution, sweep_id) for execution in executions]
        elif len(plans) > 1 and any(plan.timings for plan in plans) and not plans[0].replan:
            executions = list(map(start, plans))
            _in_turns(executions, advance)
            runs = [_conclude(execution, sweep_id) for execution in executions]
        else:
            for execution in map(start, plans):
                advance(execution, len(execution.plan.samples.numbers))
                runs.append(_conclude(execution, sweep_id))
    if cache:
        cache.flush(command.disk_failed)
        has_fallbacks = any(s["fallbacks"] for run in runs for s in run.summary["stages"].values())
        cache.finish(is_complete=all(run.is_complete for run in runs) and not has_fallbacks)
    sweep = Sweep(runs, compare_runs(runs, strict=False))
    if sweep_id and runs[0].path:
        sweep.report = html.write_report(sweep, runs[0].path.parent / f"sweep-{sweep_id}.html")
    return sweep


def _conclude(execution: Execution, sweep_id: str | None) -> Run:
    options = execution.options
    record, run_id = execution.finish(), store.new_id()
    record.facts |= {"sweep": sweep_id} if sweep_id else {}
    record.facts |= execution.command.git_state | {"note": options.note}
    if options.until_decided:
        left = len(execution.plan.samples) - len(record.rows)
        calling = sum(bool(stage_run.stage.fingerprint) for stage_run in execution.stage_runs)
        record.facts |= {"sequential": True, "stopped_early": left > 0 and not record.stopped}
        record.facts |= {"rows_in_dataset": len(execution.plan.samples.numbers)}
        record.facts |= {"calls_saved": left * calling}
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
            raise Stop(execution.command.unsaved(error)) from error
        raise
    return run


def _in_turns(executions: list[Execution], advance: Callable[[Execution, int], None]) -> None:
    """Take a few rows of each run at a time, in a random order, so that their timings compare."""
    most = max(len(execution.plan.samples.numbers) for execution in executions)
    step, order = math.ceil(most / _TURNS), random.Random()
    for rows in range(step, most + step, step):
        for execution in order.sample(executions, len(executions)):
            execution.rows_a_turn = step
            advance(execution, rows)


def _until_decided(executions: list[Execution], advance: Callable[[Execution, int], None]) -> None:
    """Take a tenth more rows at a time, in step, and look only when a round is whole."""
    rows, most = 0, max(len(execution.plan.samples.numbers) for execution in executions)
    keys = [execution.plan.samples.keys(by_id=True) for execution in executions]
    inputs = [execution.plan.samples.inputs() for execution in executions]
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
        pairs = [
            Pairs.of(keys[0][:rows], own[:rows]).of_the_same_input(inputs[0], asked)
            for own, asked in zip(keys, inputs, strict=True)
        ]
        if gates_are_settled and deciding.comparisons_are_settled(metrics, pairs):
            return


def _baseline_scores(plan: Plan) -> dict[str, np.ndarray]:
    """The baseline's score for each of the plan's rows, in their order."""
    if not plan.baseline:
        return {}
    pairs, scores = (
        plan.baseline.pair_with(plan.samples.keys(plan.baseline.by_id), plan.samples.inputs()),
        {},
    )
    for name, metric in plan.baseline.metrics.items():
        scores[name] = np.full(len(plan.samples.numbers), np.nan)
        scores[name][pairs.candidate] = metric.values[pairs.base]
    return scores
