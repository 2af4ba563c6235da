"""Moves samples through the plan's stages, along its edges.

A stage starts on a sample as soon as every stage before it is done with that sample. The window of
samples in progress is bounded in tasks and in bytes. All of this runs on the engine's loop.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from evalpipe.core.mapping import Arguments
from evalpipe.core.score import RawScore, not_run
from evalpipe.core.table import Table
from evalpipe.engine.chunk import Chunk, Slot
from evalpipe.engine.executors.executor import TICK, Deliver, Executor
from evalpipe.engine.plan import AGGREGATE, LOAD, Plan
from evalpipe.engine.probe import Probe
from evalpipe.engine.spot_check import Finding, Hit
from evalpipe.engine.stage_run import StageRun
from evalpipe.engine.tasks import Outcome, Results, Task, decode_outcome

MakeExecutor = Callable[[StageRun, Deliver], Executor]
ChunkSource = Callable[[Callable[[], int]], Iterator[Chunk]]
"""Gives the chunks in order. Its argument says how many samples the next one may have."""

_CHUNK_SAMPLES = 2048
_CHUNK_BYTES = 8 << 20
_OPEN_TASKS = 4096
_OPEN_BYTES = 128 << 20
_OPEN_IN_BATCHES = 250_000
"""A batch may take hours, so as many samples as memory allows should wait at once."""
_BATCH_TICK = 0.25
_UNSEEN_OUTPUT = 64 << 10
"""The size that an output is taken to have until one has been seen."""


class Scheduler:
    """One pass of the samples through some of a plan's stages. The others must be done or later.

    Finished samples go to `rows`, if that is given. Without `make_executor` this is a dry run:
    nothing is called, and the stages' stats show what the cache lacks.
    """

    def __init__(
        self,
        plan: Plan,
        stages: Sequence[StageRun],
        source: ChunkSource,
        make_executor: MakeExecutor | None,
        rows: Table | None = None,
        on_finished: Callable[[Chunk, Sequence[int]], None] | None = None,
    ) -> None:
        self.plan = plan
        self.stages = {run.stage.name: run for run in stages}
        self.make_executor = make_executor
        self.rows = rows
        self.on_finished = on_finished
        self.probe = Probe(plan, list(self.stages))
        self._before = _edges_among(plan.edges, list(self.stages))
        self._next = {
            name: [node for node, before in self._before.items() if name in before]
            for name in (LOAD, *self.stages)
        }
        self._chunks = source(self._next_chunk_size)
        self._executors: dict[StageRun, Executor] = {}
        self._inbox: deque[tuple[StageRun, Task, Results]] = deque()
        self._is_woken = False
        self._limit = 0
        self._admitted = 0
        self._open_samples = 0
        self._open_tasks = 0
        self._has_batches = any(run.stage.is_batched for run in stages) and bool(make_executor)
        self._unbatched_tasks = 0
        self._results = 0
        self._result_bytes = 0

    async def advance(self, limit: int) -> None:
        """Finish the first `limit` samples."""
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        clock = self._loop.create_task(self._expire_calls())
        batches = self._loop.create_task(self._submit_batches())
        try:
            while self._admitted < limit or self._open_samples:
                if self._admitted < limit and self._has_room():
                    self._admit(next(self._chunks))
                    await asyncio.sleep(0)
                    await self._let_the_disk_catch_up()
                else:
                    await self._woken.wait()
                self._read_inbox()
            if limit == len(self.plan.samples):
                self.probe.finish()
        finally:
            clock.cancel()
            batches.cancel()
            for queue in self.plan.session.batch_queues.values():
                queue.close()
            self.close()

    def close(self) -> None:
        executors = self._executors
        self._executors = {}
        for executor in executors.values():
            executor.close()

    # Along the edges

    def _admit(self, chunk: Chunk) -> None:
        self._admitted += chunk.size
        self._open_samples += chunk.size
        for run in self.stages.values():
            run.prepare(chunk)
        self._pass_on(LOAD, chunk, range(chunk.size))

    def _pass_on(self, done: str, chunk: Chunk, indices: Sequence[int]) -> None:
        """A node is done with these samples, so start each next node on those that are ready."""
        if not indices:
            return
        self.probe.see(done, chunk, indices)
        for node in self._next[done]:
            if ready := chunk.arrived(node, indices, len(self._before[node])):
                if node == AGGREGATE:
                    self._finish(chunk, ready)
                else:
                    self._start(self.stages[node], chunk, ready)

    def _start(self, run: StageRun, chunk: Chunk, indices: Sequence[int]) -> None:
        """Settle what needs no call, and hand the rest to the stage's executor."""
        if blocked := run.blocked(chunk, indices):
            indices = [index for index in indices if index not in blocked]
            run.stats.unknown += sum(each.get("origin") == "stop" for each in blocked.values())
            self._settle_problems(run, chunk, blocked)
            if not indices:
                return
        arguments = run.stage.binding.arguments(run.inputs(chunk, indices))
        problems = {indices[place]: problem for place, problem in arguments.problems.items()}
        if len(problems) < len(indices):
            if run.stage.reuse is None:
                self._compute_inline(run, chunk, indices, arguments)
            else:
                self._look_up(run, arguments, run.slots(chunk, indices, arguments))
        self._settle_problems(run, chunk, problems)

    def _finish(self, chunk: Chunk, indices: Sequence[int]) -> None:
        if self.on_finished:
            self.on_finished(chunk, indices)
        chunk.finished += len(indices)
        if chunk.finished == chunk.size:
            self._open_samples -= chunk.size
            if self.rows is not None:
                self.rows.add(chunk.batch, chunk.start)
            if self.make_executor:
                for run in self.stages.values():
                    run.collect(chunk)

    # Within a stage

    def _compute_inline(
        self, run: StageRun, chunk: Chunk, indices: Sequence[int], arguments: Arguments
    ) -> None:
        name = run.stage.name
        if self.make_executor or self._next[name] != [AGGREGATE]:  # or nobody would read them
            run.compute_inline(chunk, indices, arguments)
        if arguments.problems:
            indices = [indices[place] for place in arguments.sound_places()]
        self._pass_on(name, chunk, indices)

    def _look_up(self, run: StageRun, arguments: Arguments, slots: dict[int, Slot]) -> None:
        hits: dict[int, tuple[Slot, Outcome]] = {}
        if run.cache:
            found = run.cache.get([slot.key for slot in slots.values()])
            for place, data in zip(list(slots), found, strict=True):
                if data:
                    hits[place] = (slots.pop(place), self._decoded(data))
        if hits and self.make_executor and run.spot_check and not run.spot_check.is_done:
            held = [
                Hit(run.tasks(arguments, {place: slot})[0], outcome)
                for place, (slot, outcome) in hits.items()
            ]
            self._open_tasks += len(held)
            self._submit(run, run.spot_check.hold(held))
        else:
            self._settle(run, list(hits.values()), is_cached=True)
        if slots and self.make_executor:
            tasks = run.tasks(arguments, slots)
            self._open_tasks += len(tasks)
            self._submit(run, self.probe.release(run.stage.name, tasks))
        elif slots:
            run.stats.missing += len(slots)
            chunk = next(iter(slots.values())).chunk
            self._settle_problems(run, chunk, {slot.place: not_run("") for slot in slots.values()})

    def _submit(self, run: StageRun, tasks: list[Task]) -> None:
        if not tasks:
            return
        if run not in self._executors:
            assert self.make_executor
            self._executors[run] = self.make_executor(run, partial(self._deliver, run))
        if not run.stage.is_batched:
            self._unbatched_tasks += len(tasks)
        self._executors[run].submit(tasks)

    def _deliver(self, run: StageRun, task: Task, results: Results) -> None:
        """Called by workers. A result is kept at once, whatever becomes of the loop."""
        if run.cache and not task.is_spot_check:
            for slot, result in zip(task.slots, results, strict=True):
                if result.is_cacheable:
                    run.keep(slot.key, result.data)
        self._inbox.append((run, task, results))
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._woken.set)

    def _read_inbox(self) -> None:
        self._woken.clear()
        self._is_woken = False
        arrived: dict[StageRun, list[tuple[Slot, Outcome]]] = defaultdict(list)
        for _ in range(len(self._inbox)):
            run, task, results = self._inbox.popleft()
            if not run.stage.is_batched:
                self._unbatched_tasks -= 1
            if task.is_spot_check:
                self._spot_checked(run, task, decode_outcome(results[0].data))
                continue
            self._open_tasks -= 1
            for slot, result in zip(task.slots, results, strict=True):
                arrived[run].append((slot, self._decoded(result.data)))
        for run, outcomes in arrived.items():
            self.probe.returned(run.stage.name, [outcome for _, outcome in outcomes])
            self._settle(run, outcomes, is_cached=False)
        if self.probe.holds_tasks:
            for name, run in self.stages.items():
                self._submit(run, self.probe.release(name, []))

    def _spot_checked(self, run: StageRun, task: Task, fresh: Outcome) -> None:
        """A cached sample has been run again. Once no check is running, the held hits go on."""
        check = run.spot_check
        assert check and run.cache
        was_stale = check.finding is Finding.STALE
        self._submit(run, check.compare(task, fresh))
        if check.finding is Finding.STALE and not was_stale:
            run.cache.discard()
        hits = check.release()
        if check.finding is Finding.STALE:
            self._submit(run, self.probe.release(run.stage.name, [hit.task for hit in hits]))
        else:
            self._open_tasks -= len(hits)
            self._settle(run, [(hit.task.slots[0], hit.cached) for hit in hits], is_cached=True)

    def _settle(self, run: StageRun, outcomes: list[tuple[Slot, Outcome]], is_cached: bool) -> None:
        by_chunk: dict[Chunk, list[int]] = defaultdict(list)
        for (chunk, index, _), outcome in outcomes:
            is_error = run.store(chunk, index, outcome)
            run.count(outcome, is_cached, is_error)
            if outcome.fallback and not is_error:
                run.stats.a_fallback = (chunk.batch["row_id"][index], outcome.fallback)
            by_chunk[chunk].append(index)
        for chunk, indices in by_chunk.items():
            self._pass_on(run.stage.name, chunk, indices)

    def _settle_problems(self, run: StageRun, chunk: Chunk, problems: dict[int, RawScore]) -> None:
        run.stats.done += len(problems)
        for index, problem in problems.items():
            run.store_problem(chunk, index, problem)
        self._pass_on(run.stage.name, chunk, list(problems))

    # The window

    def _decoded(self, data: bytes) -> Outcome:
        self._results += 1
        self._result_bytes += len(data)
        return decode_outcome(data)

    def _sample_bytes(self) -> int:
        """About how much memory a sample takes, with its results."""
        table = self.plan.samples.table
        if self._results:
            results = self._result_bytes * len(self.stages) // self._results
        else:
            results = _UNSEEN_OUTPUT if self.plan.target else 0
        return 1 + table.nbytes // len(table) + results

    def _next_chunk_size(self) -> int:
        fitting = _CHUNK_BYTES // self._sample_bytes()
        return min(_CHUNK_SAMPLES, fitting, self._limit - self._admitted)

    def _has_room(self) -> bool:
        if self._has_batches:
            return self._open_samples < _OPEN_IN_BATCHES and self._unbatched_tasks < _OPEN_TASKS
        is_small = self._open_samples * self._sample_bytes() < _OPEN_BYTES
        return not self._open_samples or (is_small and self._open_tasks < _OPEN_TASKS)

    async def _let_the_disk_catch_up(self) -> None:
        caches = [run.cache for run in self.stages.values() if run.cache]
        while any(cache.unsaved * self._sample_bytes() > _OPEN_BYTES for cache in caches):
            if self.plan.session.stopped:
                return
            await asyncio.sleep(0.02)

    async def _submit_batches(self) -> None:
        """A batch goes when nothing that is still at work could add to it."""
        while self._has_batches:
            await asyncio.sleep(_BATCH_TICK)
            is_all_in = self._admitted >= self._limit or not self._has_room()
            if is_all_in and not self._unbatched_tasks and not self._inbox:
                for queue in self.plan.session.batch_queues.values():
                    queue.submit_if_settled()

    async def _expire_calls(self) -> None:
        while self.plan.session.timeout:
            await asyncio.sleep(TICK)
            for executor in list(self._executors.values()):
                executor.expire()


def _edges_among(edges: Mapping[str, Sequence[str]], names: list[str]) -> dict[str, list[str]]:
    """The edges of one pass. What an earlier pass finished comes in with the load."""
    among = {name: [node for node in edges[name] if node in names] or [LOAD] for name in names}
    is_followed = {node for before in among.values() for node in before}
    return among | {AGGREGATE: [name for name in names if name not in is_followed] or [LOAD]}
