"""Streams samples through the stages, in a window that is bounded in samples and in bytes.

A sample is scored as soon as its output exists. All of this runs on the engine's loop.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from evalpipe.core.score import NOT_RUN, TARGET_FAILED, RawScores
from evalpipe.core.table import Batch, Table, pick, size_of
from evalpipe.core.values import dumps
from evalpipe.engine.executors.executor import TICK, Deliver, Executor
from evalpipe.engine.invoke import Outcome, Results, Task, decode_outcome
from evalpipe.engine.planning.planner import Plan
from evalpipe.engine.probe import Probe
from evalpipe.engine.spot_check import Finding, Hit
from evalpipe.engine.stage_run import StageRun

_CHUNK_SAMPLES, _CHUNK_BYTES = 2048, 8 << 20
_OPEN_TASKS, _OPEN_BYTES = 4096, 128 << 20
_UNSEEN_OUTPUT = 64 << 10
"""The size that an output is taken to have until one has been seen."""


@dataclass(eq=False)
class Chunk:
    """Consecutive samples, held until every stage is done with them all."""

    start: int
    batch: Batch
    size: int
    unsettled: int
    results: dict[str, Batch] = field(default_factory=dict)

    def put(self, columns: Batch, name: str, index: int, value: Any) -> None:
        if value is not None:
            if name not in columns:
                columns[name] = [None] * self.size
            columns[name][index] = value


class Scheduler:
    """`stations` starts with the target's, if there is one. `hire` makes a station's executor.

    With no `hire` nothing is computed, and the stats show what the cache lacks.
    """

    def __init__(
        self,
        plan: Plan,
        stage_runs: list[StageRun],
        hire: Callable[[StageRun, Deliver], Executor] | None,
        on_scored: Callable[[Chunk, Sequence[int]], None] | None = None,
    ) -> None:
        self.plan, self.stage_runs, self.hire, self.on_scored = plan, stage_runs, hire, on_scored
        self.target = stage_runs[0] if plan.target else None
        self.scorers = stage_runs[1:] if plan.target else stage_runs
        self.rows, self.probe = Table(), Probe(plan)
        self._admitted = self._open_samples = self._open_tasks = self._limit = 0
        self._outputs, self._output_bytes = 0, 0
        self._batches: Iterator[Batch] = plan.samples.batches(self._chunk_lines)
        self._inbox: deque[tuple[StageRun, Task, Results]] = deque()
        self._is_roused = False

    async def advance(self, limit: int) -> None:
        """Finish the first `limit` samples."""
        self._limit, self._loop, self._roused = limit, asyncio.get_running_loop(), asyncio.Event()
        clock = self._loop.create_task(self._keep_time())
        try:
            while self._admitted < limit or self._open_samples:
                if self._admitted < limit and self._has_room():
                    self._admit(next(self._batches))
                    await asyncio.sleep(0)
                    await self._let_the_disk_catch_up()
                else:
                    await self._roused.wait()
                self._collect()
            if limit == len(self.plan.samples):
                self.probe.finish()
        finally:
            clock.cancel()
            self.close()

    def close(self) -> None:
        for stage_run in self.stage_runs:
            if executor := stage_run.executor:
                stage_run.executor = None
                executor.close()

    async def _keep_time(self) -> None:
        while self.plan.session.timeout:
            await asyncio.sleep(TICK)
            for executor in filter(None, (stage_run.executor for stage_run in self.stage_runs)):
                executor.expire()

    def _line_bytes(self) -> int:
        table = self.plan.samples.table
        output = self._output_bytes // self._outputs if self._outputs else _UNSEEN_OUTPUT
        return 1 + table.nbytes // len(table) + (output if self.target else 0)

    def _chunk_lines(self) -> int:
        return min(_CHUNK_SAMPLES, _CHUNK_BYTES // self._line_bytes(), self._limit - self._admitted)

    def _has_room(self) -> bool:
        within = self._open_samples * self._line_bytes() < _OPEN_BYTES
        return not self._open_samples or (within and self._open_tasks < _OPEN_TASKS)

    async def _let_the_disk_catch_up(self) -> None:
        shelf = self.target.shelf if self.target else None
        while shelf is not None and shelf.unsaved * self._line_bytes() > _OPEN_BYTES:
            if self.plan.session.stopped:
                return
            await asyncio.sleep(0.02)

    def _admit(self, batch: Batch) -> None:
        size = size_of(batch)
        chunk = Chunk(self._admitted, batch, size, size * len(self.stage_runs) + 1)
        chunk.results = {
            stage_run.stage.name: {"raw_scores": [None] * size} for stage_run in self.scorers
        }
        self._admitted, self._open_samples = self._admitted + size, self._open_samples + size
        if self.target:
            batch["output"] = [None] * size
            self._feed(self.target, chunk, range(size))
        else:
            self._score(chunk, range(size))
        self._settled(chunk, 1)

    def _feed(self, stage_run: StageRun, chunk: Chunk, indices: Sequence[int]) -> None:
        """Settle what needs no call, and hand the rest to the station's executor."""
        names = stage_run.stage.binding.columns
        arguments = stage_run.stage.binding.arguments(self._part(chunk, indices, names))
        places: Sequence[int] = range(len(indices))
        if problems := arguments.problems:
            places = [place for place in places if place not in problems]
            self._refuse(stage_run, chunk, [(indices[at], raw) for at, raw in problems.items()])
        if not places:
            return
        if stage_run.stage.fingerprint is None:
            raw_scores = stage_run.compute(arguments, places) if self.hire else [0.0] * len(places)
            self._raw_score(stage_run, chunk, [indices[place] for place in places], raw_scores)
            return
        trials = [chunk.batch["trial"][index] for index in indices]
        if stage_run is not self.target and self.plan.has_target and "input" in self.plan.fields:
            # Outputs come in any order: of rows with the same one, the input tells which is which.
            arguments.raw[""] = [chunk.batch[self.plan.fields["input"]][index] for index in indices]
        hits, misses = stage_run.look_up(arguments, places, trials)

        def tasks_for(samples: list[tuple[int, bytes]]) -> list[Task]:
            return stage_run.tasks(arguments, trials, samples, lambda p, k: (chunk, indices[p], k))

        if hits and self.hire and stage_run.spot_check and not stage_run.spot_check.is_done:
            held = [Hit(tasks_for([(place, key)])[0], outcome) for place, key, outcome in hits]
            self._open_tasks += len(held)
            self._submit(stage_run, stage_run.spot_check.hold(held))
        elif hits:
            outcomes = [(indices[place], outcome) for place, _, outcome in hits]
            self._settle(stage_run, chunk, outcomes, reused=True)
        if not self.hire:
            self._refuse(
                stage_run, chunk, [(indices[p], {"error": NOT_RUN}) for p, _ in misses], True
            )
        elif misses:
            tasks = tasks_for(misses)
            self._open_tasks += len(tasks)
            self._start(stage_run, tasks)

    def _start(self, stage_run: StageRun, tasks: list[Task]) -> None:
        self._submit(stage_run, self.probe.release(tasks) if stage_run is self.target else tasks)

    def _checked(self, stage_run: StageRun, task: Task, fresh: Outcome) -> None:
        """A cached row has been run again. Once no check is running, the held hits go on."""
        check = stage_run.spot_check
        assert check and stage_run.shelf
        was_stale = check.finding is Finding.STALE
        self._submit(stage_run, check.compare(task, fresh))
        if check.finding is Finding.STALE and not was_stale:
            stage_run.shelf.discard()
        hits = check.release()
        if check.finding is Finding.STALE:
            self._start(stage_run, [hit.task for hit in hits])
            return
        self._open_tasks -= len(hits)
        by_chunk: dict[Chunk, list[tuple[int, Outcome]]] = defaultdict(list)
        for hit in hits:
            ((chunk, index, _),) = hit.task.ticket
            by_chunk[chunk].append((index, hit.cached))
        for chunk, outcomes in by_chunk.items():
            self._settle(stage_run, chunk, outcomes, reused=True)

    def _part(self, chunk: Chunk, indices: Sequence[int], names: list[str] | None) -> Batch:
        names = self.plan.columns if names is None else ["trial", *names]
        columns = {name: chunk.batch.get(name) or [None] * chunk.size for name in names}
        return columns if isinstance(indices, range) else pick(columns, indices)

    def _submit(self, stage_run: StageRun, tasks: list[Task]) -> None:
        if tasks and self.hire:
            stage_run.executor = stage_run.executor or self.hire(
                stage_run, partial(self._deliver, stage_run)
            )
            stage_run.executor.submit(tasks)

    def _deliver(self, stage_run: StageRun, task: Task, results: Results) -> None:
        """Called by workers. A result is kept at once, whatever becomes of the loop."""
        if stage_run.shelf is not None and not task.is_spot_check:
            for (_, _, key), (data, is_sound) in zip(task.ticket, results, strict=True):
                if is_sound:
                    stage_run.keep(key, data)
        self._inbox.append((stage_run, task, results))
        if not self._is_roused:
            self._is_roused = True
            self._loop.call_soon_threadsafe(self._roused.set)

    def _collect(self) -> None:
        self._roused.clear()
        self._is_roused = False
        groups: dict[tuple[int, Chunk], list[tuple[int, Outcome]]] = defaultdict(list)
        for _ in range(len(self._inbox)):
            stage_run, task, results = self._inbox.popleft()
            if task.is_spot_check:
                self._checked(stage_run, task, decode_outcome(results[0][0]))
                continue
            self._open_tasks -= 1
            for (chunk, index, _), (data, _) in zip(task.ticket, results, strict=True):
                groups[id(stage_run), chunk].append((index, outcome := decode_outcome(data)))
                if stage_run is self.target and not self.probe.is_open:
                    self.probe.returned(outcome)
        stage_runs = {id(stage_run): stage_run for stage_run in self.stage_runs}
        for (number, chunk), outcomes in groups.items():
            self._settle(stage_runs[number], chunk, outcomes, reused=False)
        if self.target:
            self._submit(self.target, self.probe.release([]))

    def _refuse(
        self,
        stage_run: StageRun,
        chunk: Chunk,
        reasons: list[tuple[int, Any]],
        lacking: bool = False,
    ) -> None:
        """Settle samples that get no call, each with a skip or an error."""
        stage_run.stats.done += len(reasons)
        stage_run.stats.lacking += len(reasons) * lacking
        if stage_run is not self.target:
            self._raw_score(
                stage_run, chunk, [index for index, _ in reasons], [[m] for _, m in reasons]
            )
        elif reasons:
            for index, raw in reasons:
                chunk.put(
                    chunk.batch, "target_error", index, raw.get("error", raw.get("explanation"))
                )
            self._score(chunk, [index for index, _ in reasons])
            self._settled(chunk, len(reasons))

    def _settle(
        self, stage_run: StageRun, chunk: Chunk, outcomes: list[tuple[int, Outcome]], reused: bool
    ) -> None:
        is_target = stage_run is self.target
        columns = chunk.batch if is_target else chunk.results[stage_run.stage.name]
        for index, outcome in outcomes:
            stage_run.count(outcome, reused)
            for name, value in outcome.columns(is_target):
                chunk.put(columns, name, index, value)
        indices = [index for index, _ in outcomes]
        if not is_target:
            self._raw_score(stage_run, chunk, indices, [outcome.value for _, outcome in outcomes])
            return
        self._output_bytes += len(dumps(outcomes[0][1])) * len(outcomes)
        self._outputs += len(outcomes)
        self._score(chunk, indices)
        self._settled(chunk, len(indices))

    def _score(self, chunk: Chunk, indices: Sequence[int]) -> None:
        """Pass samples that the target is done with to every evaluator."""
        if self.on_scored and not self.scorers:
            self.on_scored(chunk, indices)
        if self.plan.has_target and (errors := chunk.batch.get("target_error")):
            failed = [(i, {"error": blame(errors[i])}) for i in indices if errors[i]]
            indices = [index for index in indices if not errors[index]]
            for stage_run in self.scorers if failed else ():
                self._refuse(stage_run, chunk, failed)
        if indices and not self.probe.is_open:
            self.probe.see(self._part(chunk, indices, None))
        for stage_run in self.scorers if indices else ():
            self._feed(stage_run, chunk, indices)

    def _raw_score(
        self,
        stage_run: StageRun,
        chunk: Chunk,
        indices: Sequence[int],
        raw_scores: Sequence[RawScores],
    ) -> None:
        column = chunk.results[stage_run.stage.name]["raw_scores"]
        for index, each in zip(indices, raw_scores, strict=True):
            column[index] = each
        if self.on_scored:
            columns = [results["raw_scores"] for results in chunk.results.values()]
            self.on_scored(chunk, [i for i in indices if all(c[i] is not None for c in columns)])
        self._settled(chunk, len(indices))

    def _settled(self, chunk: Chunk, count: int) -> None:
        chunk.unsettled -= count
        if count and not chunk.unsettled:
            self._open_samples -= chunk.size
            if self.hire:
                self.rows.add(chunk.batch, chunk.start)
                for stage_run in self.scorers:
                    stage_run.samples.add(chunk.results[stage_run.stage.name], chunk.start)


def blame(target_error: str) -> str:
    """An evaluator's error for a sample that has no output."""
    return target_error if target_error.startswith(NOT_RUN) else TARGET_FAILED + target_error
