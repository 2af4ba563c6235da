"""Carries out one plan, from its first sample to its record."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from evalpipe.core.score import listed, metric_name
from evalpipe.core.secrets import scrubbed
from evalpipe.core.table import Batch, Table, size_of
from evalpipe.engine.chunk import Chunk
from evalpipe.engine.command import Command
from evalpipe.engine.dataset_level import DatasetLevel
from evalpipe.engine.environment import variables
from evalpipe.engine.executors.executor import TICK, Deliver, Executor
from evalpipe.engine.executors.selection import Executors
from evalpipe.engine.plan import LOAD, Plan
from evalpipe.engine.scheduler import Scheduler
from evalpipe.engine.stage_run import RAW_SCORES, EvaluatorRun, StageRun, TargetRun
from evalpipe.engine.tasks import Results, Task
from evalpipe.results.metric import Metric
from evalpipe.results.record import Record
from evalpipe.results.scoring import metrics_of, with_lone_labels_flagged
from evalpipe.results.summary_types import RunFacts


class Execution:
    """A plan in progress. Without `executors` it is a dry run, which only looks in the cache.

    Most plans take one pass of the scheduler. A dataset-level stage waits for the pass that
    finishes its inputs, and the stages that read its scores get a further pass.
    """

    def __init__(self, plan: Plan, command: Command, executors: Executors | None) -> None:
        self.plan = plan
        self.command = command
        self.executors = executors
        self.rows = Table()
        self.seconds = 0.0
        self.cpu_seconds = 0.0
        with variables(plan.pipeline.env):
            self.target = TargetRun(plan.target, plan, command) if plan.target else None
            self.evaluators = [EvaluatorRun(stage, plan, command) for stage in plan.evaluators]
        self.stages: list[StageRun] = [self.target] if self.target else []
        self.stages += self.evaluators
        self._done = {LOAD}
        self.first_pass = self._next_pass()
        self._scheduler = Scheduler(
            plan,
            self.first_pass,
            lambda most: _chunks(plan.samples.batches(most), {}),
            self._make_executor if executors else None,
            self.rows if executors else None,
            self._announce if command.options.on_result else None,
        )

    def advance(self, rows: int) -> None:
        """Take the first `rows` rows through the first pass."""
        with self._running():
            for run in self.stages:
                if run.cache:
                    run.cache.open()
            samples = self.plan.samples
            self._wait_for(self._scheduler, min(rows * samples.trials, len(samples)))

    def metrics(self) -> dict[str, Metric]:
        """The metrics of the rows so far."""
        found: dict[str, Metric] = {}
        for run in self.evaluators:
            if run in self.first_pass:
                scored = replace(run.scored, samples=with_lone_labels_flagged(run.scored))
                found |= {m.name: m for _, m in metrics_of(scored, self.plan.samples.trials, [])}
        return found

    def finish(self) -> None:
        """Run the stages that come after the first pass."""
        with self._running():
            while waiting := [run for run in self.evaluators if run.stage.name not in self._done]:
                if stages := self._next_pass():
                    self._run_later_pass(stages)
                else:
                    ready = (run for run in waiting if self._done.issuperset(run.stage.after))
                    self._run_dataset_level(next(ready))
        for run in self.stages:
            if run.cache:
                run.cache.close()

    def record(self, facts: RunFacts) -> Record:
        plan = self.plan
        pipeline = self.plan.pipeline
        self.rows.columns.sort(key=plan.columns.index)
        return Record(
            pipeline.name,
            self.rows,
            plan.samples.trials,
            plan.samples.id_column,
            plan.fields,
            [run.scored for run in self.evaluators],
            plan.has_target,
            facts,
            plan.group_by,
            pipeline.gates,
            plan.baseline,
            pipeline.execution.max_error_rate,
            plan.session.stopped,
            pipeline.spec,
        )

    def _next_pass(self) -> list[StageRun]:
        """Take the stages that can work a sample at a time on what is done, and on each other."""
        by_name = {run.stage.name: run for run in self.stages}
        taken = []
        for name, after in self.plan.edges.items():
            is_open = name in by_name and name not in self._done
            if (
                is_open
                and not by_name[name].stage.is_dataset_level
                and self._done.issuperset(after)
            ):
                taken.append(by_name[name])
                self._done.add(name)
        return taken

    def _run_later_pass(self, stages: list[StageRun]) -> None:
        upstream = self._upstream_of(stages)
        scheduler = Scheduler(
            self.plan, stages, lambda _: _chunks(self.rows.batches(), upstream), self._make_executor
        )
        self._wait_for(scheduler, len(self.rows))

    def _run_dataset_level(self, run: EvaluatorRun) -> None:
        work = DatasetLevel(run, partial(self._perform, run))
        batches: Iterable[Batch] = self.rows.batches(work.columns)
        if not run.evaluator.in_batches:
            batches = [{name: self.rows.column(name) for name in work.columns}]
        work.score(_chunks(batches, self._upstream_of([run])), len(self.rows))
        self._done.add(run.stage.name)

    def _upstream_of(self, stages: Sequence[StageRun]) -> Batch:
        """The raw scores that these stages read of evaluators that have finished."""
        names = {name for run in stages for name in run.stage.upstream_metrics.values()}
        finished = (run for run in self.evaluators if run.stage.name in names and run not in stages)
        return {run.stage.name: run.scored.samples.column(RAW_SCORES) for run in finished}

    @contextmanager
    def _running(self) -> Iterator[None]:
        began = time.perf_counter()
        cpu_before = time.process_time()
        with variables(self.plan.pipeline.env), self.command.running(self.plan.session):
            yield
        self.seconds += time.perf_counter() - began
        self.cpu_seconds += time.process_time() - cpu_before

    def _wait_for(self, scheduler: Scheduler, samples: int) -> None:
        try:
            self.command.caller.wait(scheduler.advance(samples))
        finally:
            scheduler.close()

    def _make_executor(self, run: StageRun, deliver: Deliver) -> Executor:
        assert self.executors
        return self.executors.make(run.stage, self.plan, run.job, deliver)

    def _perform(self, run: StageRun, task: Task) -> Results:
        """Call a dataset-level function: on this thread, unless a timeout or backend is set."""
        execution = self.plan.pipeline.execution
        is_plain = execution.backend == "threading" and not execution.timeout
        if is_plain or not run.stage.work.runs_user_code:
            return run.job.refusal(task) or run.job.run(task, run.job.call(task))
        done: Future[Results] = Future()

        async def watch() -> None:
            executor = self._make_executor(run, lambda _, results: done.set_result(results))
            executor.submit([task])
            try:
                while not done.done():
                    await asyncio.wait([asyncio.wrap_future(done)], timeout=TICK)
                    executor.expire()
            finally:
                executor.close()

        self.command.caller.wait(watch())
        return done.result()

    def _announce(self, chunk: Chunk, indices: Sequence[int]) -> None:
        """Give `on_result` each finished sample, in the shape of a row of `to_pandas()`."""
        on_result: Callable[..., object] | None = self.command.options.on_result
        assert on_result
        for index in indices:
            sample = {name: cells[index] for name, cells in chunk.batch.items() if name != "trace"}
            for evaluator, results in chunk.results.items():
                for raw in listed(results[RAW_SCORES][index]):
                    for key in ("score", "label", "explanation", "error"):
                        sample[f"{metric_name(evaluator, raw)}_{key}"] = raw.get(key)
            self.command.caller.post(partial(on_result, scrubbed(sample)))


def _chunks(batches: Iterable[Batch], upstream: Batch) -> Iterator[Chunk]:
    """Each batch as a chunk, with its part of the raw scores of evaluators that have finished."""
    start = 0
    for batch in batches:
        end = start + size_of(batch)
        results = {name: {RAW_SCORES: column[start:end]} for name, column in upstream.items()}
        yield Chunk(start, end - start, batch, results)
        start = end
