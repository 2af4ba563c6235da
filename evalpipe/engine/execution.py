"""One plan being carried out, from its first line to its record."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from evalpipe.cache.reads import Reads
from evalpipe.cache.store import Cache
from evalpipe.core.call import Usage
from evalpipe.core.score import listed, metric_name
from evalpipe.engine.lanes import Deliver, Lane
from evalpipe.engine.pipeline import Options
from evalpipe.engine.planner import Plan, Stage
from evalpipe.engine.scheduler import Chunk, Scheduler
from evalpipe.engine.staffing import Staff, job_of
from evalpipe.engine.station import Station, Tally
from evalpipe.engine.whole import score_whole
from evalpipe.results.metric import Metric
from evalpipe.results.record import Record, Scored
from evalpipe.results.scoring import metrics_of


def stations_of(plan: Plan, cache: Cache | None) -> list[Station]:
    """A station for each stage that calls a function."""

    def station(stage: Stage) -> Station:
        shelf = None
        if cache and stage.fingerprint:
            label = f"{plan.pipeline.name}: {stage.name}"
            shelf = cache.shelf(label, stage.fingerprint, plan.session, stage.fresh)
        job = job_of(stage, plan, Reads() if shelf is None else shelf.reads)
        return Station(stage, job, shelf, Tally(len(plan.lines)))

    return [station(stage) for stage in plan.stages if stage.work]


def is_streamed(station: Station) -> bool:
    return getattr(station.stage.work, "scope", "row") in ("row", "batch")


class Execution:
    def __init__(self, plan: Plan, cache: Cache | None, staff: Staff, options: Options) -> None:
        self.plan, self.staff, self.options = plan, staff, options
        self.stations = stations_of(plan, cache)
        self.shelves = [station.shelf for station in self.stations if station.shelf is not None]
        streamed = list(filter(is_streamed, self.stations))
        self.scheduler = Scheduler(plan, streamed, self._hire, options.on_result and self._announce)
        self.seconds = 0.0

    def advance(self, rows: int) -> None:
        """Run and score the first `rows` rows."""
        began, lines = time.perf_counter(), self.plan.lines
        for shelf in self.shelves:
            shelf.open()
        try:
            self.staff.caller.wait(self.scheduler.advance(min(rows * lines.trials, len(lines))))
        finally:
            self.scheduler.close()
        self.seconds += time.perf_counter() - began

    def metrics(self) -> dict[str, Metric]:
        """The metrics of the rows so far."""
        scored = [self._scored(station) for station in self.scheduler.scorers]
        found = (pair for each in scored for pair in metrics_of(each, self.plan.lines.trials, []))
        return {metric.name: metric for _, metric in found}

    def finish(self) -> Record:
        """Score what needs every row, and hand over."""
        plan, pipeline, rows = self.plan, self.plan.pipeline, self.scheduler.rows
        began, scored = time.perf_counter(), []
        for station in self.stations[bool(plan.target) :]:
            scored.append(self._scored(station))
            if not is_streamed(station):
                score_whole(station, plan, rows, scored[-1])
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
        judges = [model.name for model in stage.fingerprint.models] if stage.fingerprint else []
        return Scored(stage.work, stage.identity, judges, station.lines)

    def _facts(self) -> dict[str, Any]:
        stages, notes, spent, usage = {}, list(self.plan.notes), Usage(), Usage()
        for station in self.stations:
            name, tally, shelf = station.stage.name, station.tally, station.shelf
            stages[name] = tally.facts()
            spent.add(tally.spent)
            usage.add(tally.usage)
            if shelf is None:
                continue
            shelf.close()
            shelf.typical = tally.typical()
            notes += [f"skipped the damaged cache file {path}" for path in sorted(shelf.damaged)]
            if cause := shelf.live:
                stages[name]["live"] = cause
                notes.append(live_note(station.stage, cause))
        return {
            "overrides": self.plan.pipeline.overrides,
            "stages": stages,
            "cost": usage.cost,
            "spent": spent.cost,
            "tokens": usage.tokens,
            "seconds": round(self.seconds, 3),
            "created": datetime.now(UTC).isoformat(timespec="microseconds"),
            "dataset": self.plan.pipeline.dataset.source,
            "notes": notes,
        }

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
            self.staff.caller.post(partial(self.options.on_result, line))


def live_note(stage: Stage, cause: str) -> str:
    owner = "target" if stage.step == "run" else "evaluator"
    owner = "model" if cause.startswith("the model") else owner
    return (
        f"{stage.name} is live, so it runs afresh each time: {cause}. "
        f"To reuse it, give the {owner} a `version`."
    )
