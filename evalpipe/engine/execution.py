"""One plan being carried out, from its first line to its record."""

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
from evalpipe.engine.environment import variables
from evalpipe.engine.job import Results, Task
from evalpipe.engine.lanes import TICK, Deliver, Lane
from evalpipe.engine.planner import Plan, Stage
from evalpipe.engine.scheduler import Chunk, Scheduler
from evalpipe.engine.spot_check import SpotCheck
from evalpipe.engine.staffing import Staff, job_of
from evalpipe.engine.station import Station, Tally
from evalpipe.engine.whole import score_whole
from evalpipe.llm.ledger import UNATTRIBUTED
from evalpipe.results.metric import Metric
from evalpipe.results.record import Record, Scored
from evalpipe.results.scoring import metrics_of, with_lone_labels_flagged


def stations_of(plan: Plan, command: Command) -> list[Station]:
    """A station for each stage that calls a function."""
    return [_station(stage, plan, command) for stage in plan.stages if stage.work]


def _station(stage: Stage, plan: Plan, command: Command) -> Station:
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
    tally = Tally(len(plan.lines), plan.session.ledger.accounts[stage.name])
    return Station(stage, job_of(stage, plan, reads), shelf, tally, spot_check)


def label_of(stage: Stage, plan: Plan) -> str:
    return f"{plan.pipeline.name}: {stage.name}"


def is_streamed(station: Station) -> bool:
    return getattr(station.stage.work, "scope", "row") in ("row", "batch")


class Execution:
    def __init__(self, plan: Plan, command: Command, staff: Staff) -> None:
        options = command.options
        self.plan, self.staff, self.options, self.command = plan, staff, options, command
        with variables(plan.env):
            self.stations = stations_of(plan, command)
        self.shelves = [station.shelf for station in self.stations if station.shelf is not None]
        streamed = list(filter(is_streamed, self.stations))
        self.scheduler = Scheduler(plan, streamed, self._hire, options.on_result and self._announce)
        self.seconds = 0.0
        self.cpu_seconds = 0.0
        self.rows_a_turn: int | None = None
        """Set if it takes turns with the other runs of its sweep."""

    def advance(self, rows: int) -> None:
        """Run and score the first `rows` rows."""
        began, lines = time.perf_counter(), self.plan.lines
        cpu_before = time.process_time()
        with variables(self.plan.env), self.command.running(self.plan.session):
            for shelf in self.shelves:
                shelf.open()
            try:
                self.staff.caller.wait(self.scheduler.advance(min(rows * lines.trials, len(lines))))
            finally:
                self.scheduler.close()
        self.seconds += time.perf_counter() - began
        self.cpu_seconds += time.process_time() - cpu_before

    def metrics(self) -> dict[str, Metric]:
        """The metrics of the rows so far."""
        scored = [self._scored(station) for station in self.scheduler.scorers]
        scored = [replace(each, lines=with_lone_labels_flagged(each)) for each in scored]
        found = (pair for each in scored for pair in metrics_of(each, self.plan.lines.trials, []))
        return {metric.name: metric for _, metric in found}

    def finish(self) -> Record:
        """Score what needs every row, and hand over."""
        plan, pipeline, rows = self.plan, self.plan.pipeline, self.scheduler.rows
        began, scored = time.perf_counter(), []
        for station in self.stations[bool(plan.target) :]:
            scored.append(self._scored(station))
            if not is_streamed(station):
                with variables(plan.env), self.command.running(plan.session):
                    score_whole(station, plan, rows, scored[-1], partial(self._perform, station))
        self.seconds += time.perf_counter() - began
        rows.columns.sort(key=plan.columns.index)
        return Record(
            pipeline.name,
            rows,
            plan.lines.trials,
            plan.lines.id_column,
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

    def _scored(self, station: Station) -> Scored:
        stage = station.stage
        judges = [model.settings(self.plan.session).name for model in stage.models]
        return Scored(stage.work, stage.identity, judges, station.lines)

    def _facts(self) -> dict[str, Any]:
        plan, ledger, cache = self.plan, self.plan.session.ledger, self.command.cache
        stages, notes, spent, usage = {}, list(plan.notes), Usage(), Usage()
        for station in self.stations:
            stage = station.stage
            stages[stage.name] = station.tally.facts()
            usage.add(station.tally.whole_usage())
            if station.shelf is not None:
                station.shelf.close()
                if stage.fingerprint and stage.fingerprint.live:
                    stages[stage.name]["live"] = stage.fingerprint.live
            notes += advice.of_stage(station, plan)
            if cache and stage.fingerprint:
                notes += self._remember(station, cache.history)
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
            notes += advice.of_n_jobs(self.stations[0], plan, self.seconds, self.cpu_seconds)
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
        is_afresh = self.plan.target is not None and self.stations[0].tally.is_measured_afresh
        return self.rows_a_turn if is_afresh else None

    def _remember(self, station: Station, history: History) -> list[str]:
        """Record the stage for the next plan, and say if it paid again though nothing changed."""
        stage, tally, fingerprint = station.stage, station.tally, station.stage.fingerprint
        assert fingerprint
        label = label_of(stage, self.plan)
        last = history.read(label)
        # An evaluator's rows hold the target's outputs, which may rightly differ.
        state = digest([fingerprint.key, str(station.keys.checksum)])
        is_settled = not (tally.errors or tally.fallbacks or self.plan.session.stopped)
        typical = tally.typical() or last.typical
        history.write(label, LastRun(fingerprint.outline(), typical, state if is_settled else None))
        if stage.work.runs_user_code and last.settled == state and stage.freshness is Freshness.ANY:
            return advice.of_varying_requests(station)
        return []

    def _perform(self, station: Station, task: Task) -> Results:
        """One call of a function of the whole dataset."""
        execution, job = self.plan.pipeline.execution, station.job
        if not job.runs_user_code or (execution.backend == "threading" and not execution.timeout):
            return job.run(task, job.call(task))
        done: Future[Results] = Future()

        async def watch() -> None:
            lane = self._hire(station, lambda _, results: done.set_result(results))
            lane.submit([task])
            try:
                while not (await asyncio.wait([asyncio.wrap_future(done)], timeout=TICK))[0]:
                    lane.expire()
            finally:
                lane.close()

        self.staff.caller.wait(watch())
        return done.result()

    def _hire(self, station: Station, deliver: Deliver) -> Lane:
        return self.staff.lane(station.stage, self.plan, station.job, deliver)

    def _announce(self, chunk: Chunk, indices: Sequence[int]) -> None:
        """Give `on_result` each finished line, in the shape of a line of `to_pandas()`."""
        assert self.options.on_result
        for index in indices:
            line = {name: cells[index] for name, cells in chunk.batch.items() if name != "trace"}
            for evaluator, results in chunk.results.items():
                for mark in listed(results["marks"][index]):
                    name = metric_name(evaluator, mark)
                    for key in ("score", "label", "explanation", "error"):
                        line[f"{name}_{key}"] = mark.get(key)
            self.staff.caller.post(partial(self.options.on_result, scrubbed(line)))
