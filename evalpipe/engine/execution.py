"""One plan being carried out, from its first sample to its record."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from evalpipe.cache.history import History, LastRun
from evalpipe.cache.project import relative
from evalpipe.cache.reads import Reads
from evalpipe.core.call import Freshness, Usage
from evalpipe.core.score import listed, metric_name
from evalpipe.core.secrets import scrubbed
from evalpipe.core.values import digest
from evalpipe.engine import notes as advice
from evalpipe.engine.command import Command
from evalpipe.engine.dataset_level import score_whole
from evalpipe.engine.environment import variables
from evalpipe.engine.executors.executor import TICK, Deliver, Executor
from evalpipe.engine.executors.selection import Executors, job_of
from evalpipe.engine.invoke import Results, Task
from evalpipe.engine.planning.planner import Plan, Stage
from evalpipe.engine.scheduler import Chunk, Scheduler
from evalpipe.engine.spot_check import SpotCheck
from evalpipe.engine.stage_run import StageRun, StageStats
from evalpipe.llm.ledger import UNATTRIBUTED
from evalpipe.results.metric import Metric
from evalpipe.results.record import Record, Scored
from evalpipe.results.scoring import metrics_of, with_lone_labels_flagged


def stations_of(plan: Plan, command: Command) -> list[StageRun]:
    """A station for each stage that calls a function."""
    return [_station(stage, plan, command) for stage in plan.stages if stage.work]


def _station(stage: Stage, plan: Plan, command: Command) -> StageRun:
    shelf = reads = spot_check = None
    if command.cache and stage.reuse and stage.reuse.is_cached:
        if stage.work.runs_user_code:
            reads, spot_check = command.reads_of(stage.name), SpotCheck()
        fingerprint = stage.reuse.fingerprint
        shelf = command.cache.stage(
            label_of(stage, plan), fingerprint, reads or Reads(), stage.freshness
        )
        for model in stage.models:
            command.cache.replies.keep_alive(model.client(plan.session).endpoint.group)
    stats = StageStats(len(plan.samples), plan.session.ledger.accounts[stage.name])
    return StageRun(stage, job_of(stage, plan, reads), shelf, stats, spot_check)


def label_of(stage: Stage, plan: Plan) -> str:
    return f"{plan.pipeline.name}: {stage.name}"


def is_streamed(stage_run: StageRun) -> bool:
    return getattr(stage_run.stage.work, "scope", "row") in ("row", "batch")


class Execution:
    def __init__(self, plan: Plan, command: Command, executors: Executors) -> None:
        options = command.options
        self.plan, self.executors, self.options, self.command = plan, executors, options, command
        with variables(plan.env):
            self.stage_runs = stations_of(plan, command)
        self.shelves = [
            stage_run.shelf for stage_run in self.stage_runs if stage_run.shelf is not None
        ]
        streamed = list(filter(is_streamed, self.stage_runs))
        self.scheduler = Scheduler(plan, streamed, self._hire, options.on_result and self._announce)
        self.seconds = 0.0
        self.cpu_seconds = 0.0
        self.rows_a_turn: int | None = None
        """Set if it takes turns with the other runs of its sweep."""

    def advance(self, rows: int) -> None:
        """Run and score the first `rows` rows."""
        began, samples = time.perf_counter(), self.plan.samples
        cpu_before = time.process_time()
        with variables(self.plan.env), self.command.running(self.plan.session):
            for shelf in self.shelves:
                shelf.open()
            try:
                self.executors.caller.wait(
                    self.scheduler.advance(min(rows * samples.trials, len(samples)))
                )
            finally:
                self.scheduler.close()
        self.seconds += time.perf_counter() - began
        self.cpu_seconds += time.process_time() - cpu_before

    def metrics(self) -> dict[str, Metric]:
        """The metrics of the rows so far."""
        scored = [self._scored(stage_run) for stage_run in self.scheduler.scorers]
        scored = [replace(each, samples=with_lone_labels_flagged(each)) for each in scored]
        found = (pair for each in scored for pair in metrics_of(each, self.plan.samples.trials, []))
        return {metric.name: metric for _, metric in found}

    def finish(self) -> Record:
        """Score what needs every row, and hand over."""
        plan, pipeline, rows = self.plan, self.plan.pipeline, self.scheduler.rows
        began, scored = time.perf_counter(), []
        for stage_run in self.stage_runs[bool(plan.target) :]:
            scored.append(self._scored(stage_run))
            if not is_streamed(stage_run):
                with variables(plan.env), self.command.running(plan.session):
                    score_whole(
                        stage_run, plan, rows, scored[-1], partial(self._perform, stage_run)
                    )
        self.seconds += time.perf_counter() - began
        rows.columns.sort(key=plan.columns.index)
        return Record(
            pipeline.name,
            rows,
            plan.samples.trials,
            plan.samples.id_column,
            plan.fields,
            scored,
            plan.has_target,
            plan.group_by,
            pipeline.gates,
            plan.baseline,
            pipeline.execution.max_error_rate,
            plan.session.stopped,
            pipeline.spec,
            self._facts(),
        )

    def _scored(self, stage_run: StageRun) -> Scored:
        stage = stage_run.stage
        judges = [model.settings(self.plan.session).name for model in stage.models]
        return Scored(stage.work, stage.identity, judges, stage_run.samples)

    def _facts(self) -> dict[str, Any]:
        plan, ledger, cache = self.plan, self.plan.session.ledger, self.command.cache
        stages, notes, spent, usage = {}, list(plan.notes), Usage(), Usage()
        for stage_run in self.stage_runs:
            stage = stage_run.stage
            stages[stage.name] = stage_run.stats.facts()
            usage.add(stage_run.stats.whole_usage())
            if stage_run.shelf is not None:
                stage_run.shelf.close()
                if stage.fingerprint and stage.fingerprint.live:
                    stages[stage.name]["live"] = stage.fingerprint.live
            notes += advice.of_stage(stage_run, plan)
            if cache and stage.fingerprint:
                notes += self._remember(stage_run, cache.history)
        requests = Counter({"sent": 0, "replayed": 0})
        for name, account in ledger.accounts.items():
            spent.add(account.spent)
            if name in stages:
                requests.update(stages[name]["requests"])
            else:
                requests.update(sent=account.sent, replayed=account.replayed)
                usage.add(account.outside_rows)
        notes += advice.of_unattributed(ledger.accounts[UNATTRIBUTED], plan.session)
        if plan.target:
            notes += advice.of_n_jobs(self.stage_runs[0], plan, self.seconds, self.cpu_seconds)
        notes += ledger.notes
        notes += [
            f"skipped the damaged cache file {relative(p)}"
            for p in sorted(cache.damaged if cache else ())
        ]
        return {
            "overrides": self.plan.pipeline.overrides,
            "stages": stages,
            "requests": dict(requests),
            "timings": {"evaluators": plan.timings, "rows_a_turn": self._fair_turn()},
            "cost": usage.cost,
            "spent": spent.cost,
            "tokens": usage.tokens,
            "seconds": round(self.seconds, 3),
            "created": datetime.now(UTC).isoformat(timespec="microseconds"),
            "dataset": self.plan.pipeline.dataset.source,
            "notes": list(dict.fromkeys(notes)),
        }

    def _fair_turn(self) -> int | None:
        """The rows of a turn, if the target was measured afresh and in turns."""
        is_afresh = self.plan.target is not None and self.stage_runs[0].stats.is_measured_afresh
        return self.rows_a_turn if is_afresh else None

    def _remember(self, stage_run: StageRun, history: History) -> list[str]:
        """Record the stage for the next plan, and say if it paid again though nothing changed."""
        stage, stats, fingerprint = stage_run.stage, stage_run.stats, stage_run.stage.fingerprint
        assert fingerprint
        label = label_of(stage, self.plan)
        last = history.read(label)
        # An evaluator's rows hold the target's outputs, which may rightly differ.
        state = digest([fingerprint.key, str(stage_run.keys.checksum)])
        is_settled = not (stats.errors or stats.fallbacks or self.plan.session.stopped)
        typical = stats.typical() or last.typical
        history.write(label, LastRun(fingerprint.outline(), typical, state if is_settled else None))
        if stage.work.runs_user_code and last.settled == state and stage.freshness is Freshness.ANY:
            return advice.of_varying_requests(stage_run)
        return []

    def _perform(self, stage_run: StageRun, task: Task) -> Results:
        """One call of a function of the whole dataset."""
        execution, job = self.plan.pipeline.execution, stage_run.job
        if not job.runs_user_code or (execution.backend == "threading" and not execution.timeout):
            return job.run(task, job.call(task))
        done: Future[Results] = Future()

        async def watch() -> None:
            executor = self._hire(stage_run, lambda _, results: done.set_result(results))
            executor.submit([task])
            try:
                while not (await asyncio.wait([asyncio.wrap_future(done)], timeout=TICK))[0]:
                    executor.expire()
            finally:
                executor.close()

        self.executors.caller.wait(watch())
        return done.result()

    def _hire(self, stage_run: StageRun, deliver: Deliver) -> Executor:
        return self.executors.executor(stage_run.stage, self.plan, stage_run.job, deliver)

    def _announce(self, chunk: Chunk, indices: Sequence[int]) -> None:
        """Give `on_result` each finished sample, in the shape of a sample of `to_pandas()`."""
        assert self.options.on_result
        for index in indices:
            sample = {name: cells[index] for name, cells in chunk.batch.items() if name != "trace"}
            for evaluator, results in chunk.results.items():
                for raw in listed(results["raw_scores"][index]):
                    name = metric_name(evaluator, raw)
                    for key in ("score", "label", "explanation", "error"):
                        sample[f"{name}_{key}"] = raw.get(key)
            self.executors.caller.post(partial(self.options.on_result, scrubbed(sample)))
