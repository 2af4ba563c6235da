"""Streams lines through the stages, in a window that is bounded in lines and in bytes.

A line is scored as soon as its output exists. All of this runs on the engine's loop.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from evalpipe.core.score import NOT_RUN, TARGET_FAILED, Marks
from evalpipe.core.table import Batch, Table, pick, size_of
from evalpipe.core.values import dumps
from evalpipe.engine.job import Outcome, Results, Task, decode_outcome
from evalpipe.engine.lanes import TICK, Deliver, Lane
from evalpipe.engine.planner import Plan
from evalpipe.engine.probe import Probe
from evalpipe.engine.spot_check import Finding, Hit
from evalpipe.engine.station import Station

_CHUNK_LINES, _CHUNK_BYTES = 2048, 8 << 20
_OPEN_TASKS, _OPEN_BYTES = 4096, 128 << 20
_UNSEEN_OUTPUT = 64 << 10
"""The size that an output is taken to have until one has been seen."""


@dataclass(eq=False)
class Chunk:
    """Consecutive lines, held until every stage is done with them all."""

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
    """`stations` starts with the target's, if there is one. `hire` makes a station's lane.

    With no `hire` nothing is computed, and the tallies show what the cache lacks.
    """

    def __init__(
        self,
        plan: Plan,
        stations: list[Station],
        hire: Callable[[Station, Deliver], Lane] | None,
        on_scored: Callable[[Chunk, Sequence[int]], None] | None = None,
    ) -> None:
        self.plan, self.stations, self.hire, self.on_scored = plan, stations, hire, on_scored
        self.target = stations[0] if plan.target else None
        self.scorers = stations[1:] if plan.target else stations
        self.rows, self.probe = Table(), Probe(plan)
        self._admitted = self._open_lines = self._open_tasks = self._limit = 0
        self._outputs, self._output_bytes = 0, 0
        self._batches: Iterator[Batch] = plan.lines.batches(self._chunk_lines)
        self._inbox: deque[tuple[Station, Task, Results]] = deque()
        self._is_roused = False

    async def advance(self, limit: int) -> None:
        """Finish the first `limit` lines."""
        self._limit, self._loop, self._roused = limit, asyncio.get_running_loop(), asyncio.Event()
        clock = self._loop.create_task(self._keep_time())
        try:
            while self._admitted < limit or self._open_lines:
                if self._admitted < limit and self._has_room():
                    self._admit(next(self._batches))
                    await asyncio.sleep(0)
                    await self._let_the_disk_catch_up()
                else:
                    await self._roused.wait()
                self._collect()
            if limit == len(self.plan.lines):
                self.probe.finish()
        finally:
            clock.cancel()
            self.close()

    def close(self) -> None:
        for station in self.stations:
            if lane := station.lane:
                station.lane = None
                lane.close()

    async def _keep_time(self) -> None:
        while self.plan.session.timeout:
            await asyncio.sleep(TICK)
            for lane in filter(None, (station.lane for station in self.stations)):
                lane.expire()

    def _line_bytes(self) -> int:
        table = self.plan.lines.table
        output = self._output_bytes // self._outputs if self._outputs else _UNSEEN_OUTPUT
        return 1 + table.nbytes // len(table) + (output if self.target else 0)

    def _chunk_lines(self) -> int:
        return min(_CHUNK_LINES, _CHUNK_BYTES // self._line_bytes(), self._limit - self._admitted)

    def _has_room(self) -> bool:
        within = self._open_lines * self._line_bytes() < _OPEN_BYTES
        return not self._open_lines or (within and self._open_tasks < _OPEN_TASKS)

    async def _let_the_disk_catch_up(self) -> None:
        shelf = self.target.shelf if self.target else None
        while shelf is not None and shelf.unsaved * self._line_bytes() > _OPEN_BYTES:
            if self.plan.session.stopped:
                return
            await asyncio.sleep(0.02)

    def _admit(self, batch: Batch) -> None:
        size = size_of(batch)
        chunk = Chunk(self._admitted, batch, size, size * len(self.stations) + 1)
        chunk.results = {station.stage.name: {"marks": [None] * size} for station in self.scorers}
        self._admitted, self._open_lines = self._admitted + size, self._open_lines + size
        if self.target:
            batch["output"] = [None] * size
            self._feed(self.target, chunk, range(size))
        else:
            self._score(chunk, range(size))
        self._settled(chunk, 1)

    def _feed(self, station: Station, chunk: Chunk, indices: Sequence[int]) -> None:
        """Settle what needs no call, and hand the rest to the station's lane."""
        names = station.stage.binding.columns
        arguments = station.stage.binding.arguments(self._part(chunk, indices, names))
        places: Sequence[int] = range(len(indices))
        if problems := arguments.problems:
            places = [place for place in places if place not in problems]
            self._refuse(station, chunk, [(indices[at], mark) for at, mark in problems.items()])
        if not places:
            return
        if station.stage.fingerprint is None:
            marks = station.compute(arguments, places) if self.hire else [0.0] * len(places)
            self._mark(station, chunk, [indices[place] for place in places], marks)
            return
        trials = [chunk.batch["trial"][index] for index in indices]
        if station is not self.target and self.plan.has_target and "input" in self.plan.fields:
            # Outputs come in any order: of rows with the same one, the input tells which is which.
            arguments.raw[""] = [chunk.batch[self.plan.fields["input"]][index] for index in indices]
        hits, misses = station.look_up(arguments, places, trials)

        def tasks_for(lines: list[tuple[int, bytes]]) -> list[Task]:
            return station.tasks(arguments, trials, lines, lambda p, k: (chunk, indices[p], k))

        if hits and self.hire and station.spot_check and not station.spot_check.is_done:
            held = [Hit(tasks_for([(place, key)])[0], outcome) for place, key, outcome in hits]
            self._open_tasks += len(held)
            self._submit(station, station.spot_check.hold(held))
        elif hits:
            outcomes = [(indices[place], outcome) for place, _, outcome in hits]
            self._settle(station, chunk, outcomes, reused=True)
        if not self.hire:
            self._refuse(
                station, chunk, [(indices[p], {"error": NOT_RUN}) for p, _ in misses], True
            )
        elif misses:
            tasks = tasks_for(misses)
            self._open_tasks += len(tasks)
            self._start(station, tasks)

    def _start(self, station: Station, tasks: list[Task]) -> None:
        self._submit(station, self.probe.release(tasks) if station is self.target else tasks)

    def _checked(self, station: Station, task: Task, fresh: Outcome) -> None:
        """A cached row has been run again. Once no check is running, the held hits go on."""
        check = station.spot_check
        assert check and station.shelf
        was_stale = check.finding is Finding.STALE
        self._submit(station, check.compare(task, fresh))
        if check.finding is Finding.STALE and not was_stale:
            station.shelf.discard()
        hits = check.release()
        if check.finding is Finding.STALE:
            self._start(station, [hit.task for hit in hits])
            return
        self._open_tasks -= len(hits)
        by_chunk: dict[Chunk, list[tuple[int, Outcome]]] = defaultdict(list)
        for hit in hits:
            ((chunk, index, _),) = hit.task.ticket
            by_chunk[chunk].append((index, hit.cached))
        for chunk, outcomes in by_chunk.items():
            self._settle(station, chunk, outcomes, reused=True)

    def _part(self, chunk: Chunk, indices: Sequence[int], names: list[str] | None) -> Batch:
        names = self.plan.columns if names is None else ["trial", *names]
        columns = {name: chunk.batch.get(name) or [None] * chunk.size for name in names}
        return columns if isinstance(indices, range) else pick(columns, indices)

    def _submit(self, station: Station, tasks: list[Task]) -> None:
        if tasks and self.hire:
            station.lane = station.lane or self.hire(station, partial(self._deliver, station))
            station.lane.submit(tasks)

    def _deliver(self, station: Station, task: Task, results: Results) -> None:
        """Called by workers. A result is kept at once, whatever becomes of the loop."""
        if station.shelf is not None and not task.is_spot_check:
            for (_, _, key), (data, is_sound) in zip(task.ticket, results, strict=True):
                if is_sound:
                    station.keep(key, data)
        self._inbox.append((station, task, results))
        if not self._is_roused:
            self._is_roused = True
            self._loop.call_soon_threadsafe(self._roused.set)

    def _collect(self) -> None:
        self._roused.clear()
        self._is_roused = False
        groups: dict[tuple[int, Chunk], list[tuple[int, Outcome]]] = defaultdict(list)
        for _ in range(len(self._inbox)):
            station, task, results = self._inbox.popleft()
            if task.is_spot_check:
                self._checked(station, task, decode_outcome(results[0][0]))
                continue
            self._open_tasks -= 1
            for (chunk, index, _), (data, _) in zip(task.ticket, results, strict=True):
                groups[id(station), chunk].append((index, outcome := decode_outcome(data)))
                if station is self.target and not self.probe.is_open:
                    self.probe.returned(outcome)
        stations = {id(station): station for station in self.stations}
        for (number, chunk), outcomes in groups.items():
            self._settle(stations[number], chunk, outcomes, reused=False)
        if self.target:
            self._submit(self.target, self.probe.release([]))

    def _refuse(
        self, station: Station, chunk: Chunk, reasons: list[tuple[int, Any]], lacking: bool = False
    ) -> None:
        """Settle lines that get no call, each with a skip or an error."""
        station.tally.done += len(reasons)
        station.tally.lacking += len(reasons) * lacking
        if station is not self.target:
            self._mark(station, chunk, [index for index, _ in reasons], [[m] for _, m in reasons])
        elif reasons:
            for index, mark in reasons:
                chunk.put(
                    chunk.batch, "target_error", index, mark.get("error", mark.get("explanation"))
                )
            self._score(chunk, [index for index, _ in reasons])
            self._settled(chunk, len(reasons))

    def _settle(
        self, station: Station, chunk: Chunk, outcomes: list[tuple[int, Outcome]], reused: bool
    ) -> None:
        is_target = station is self.target
        columns = chunk.batch if is_target else chunk.results[station.stage.name]
        for index, outcome in outcomes:
            station.count(outcome, reused)
            for name, value in outcome.columns(is_target):
                chunk.put(columns, name, index, value)
        indices = [index for index, _ in outcomes]
        if not is_target:
            self._mark(station, chunk, indices, [outcome.value for _, outcome in outcomes])
            return
        self._output_bytes += len(dumps(outcomes[0][1])) * len(outcomes)
        self._outputs += len(outcomes)
        self._score(chunk, indices)
        self._settled(chunk, len(indices))

    def _score(self, chunk: Chunk, indices: Sequence[int]) -> None:
        """Pass lines that the target is done with to every evaluator."""
        if self.on_scored and not self.scorers:
            self.on_scored(chunk, indices)
        if self.plan.has_target and (errors := chunk.batch.get("target_error")):
            failed = [(i, {"error": blame(errors[i])}) for i in indices if errors[i]]
            indices = [index for index in indices if not errors[index]]
            for station in self.scorers if failed else ():
                self._refuse(station, chunk, failed)
        if indices and not self.probe.is_open:
            self.probe.see(self._part(chunk, indices, None))
        for station in self.scorers if indices else ():
            self._feed(station, chunk, indices)

    def _mark(
        self, station: Station, chunk: Chunk, indices: Sequence[int], marks: Sequence[Marks]
    ) -> None:
        column = chunk.results[station.stage.name]["marks"]
        for index, each in zip(indices, marks, strict=True):
            column[index] = each
        if self.on_scored:
            columns = [results["marks"] for results in chunk.results.values()]
            self.on_scored(chunk, [i for i in indices if all(c[i] is not None for c in columns)])
        self._settled(chunk, len(indices))

    def _settled(self, chunk: Chunk, count: int) -> None:
        chunk.unsettled -= count
        if count and not chunk.unsettled:
            self._open_lines -= chunk.size
            if self.hire:
                self.rows.add(chunk.batch, chunk.start)
                for station in self.scorers:
                    station.lines.add(chunk.results[station.stage.name], chunk.start)


def blame(target_error: str) -> str:
    """An evaluator's error for a line that has no output."""
    return target_error if target_error.startswith(NOT_RUN) else TARGET_FAILED + target_error
