"""One stage while it runs: what the scheduler asks of the target and the evaluators alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from evalpipe.cache.keys import Keys
from evalpipe.cache.reads import Reads
from evalpipe.cache.results import StageCache
from evalpipe.core.columns import MISSING_TRIAL
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.mapping import Arguments
from evalpipe.core.score import (
    RawScore,
    RawScores,
    error_in,
    of_failed_target,
    of_failed_upstream,
    upstream_score,
)
from evalpipe.core.table import Batch, Table, pick
from evalpipe.core.target import Target
from evalpipe.engine.chunk import Chunk, Slot
from evalpipe.engine.command import Command
from evalpipe.engine.invoke import EvaluatorJob, Job, TargetJob
from evalpipe.engine.plan import SCORES, AnyStage, Plan, Stage
from evalpipe.engine.planning.edges import PARTS, parts_read
from evalpipe.engine.spot_check import SpotCheck
from evalpipe.engine.stats import StageStats
from evalpipe.engine.tasks import Outcome, Task, storable
from evalpipe.results.record import Scored
from evalpipe.targets.conversations.users import USER

RAW_SCORES = "raw_scores"

_NOT_RECORDED: RawScore = {"explanation": "this trial was not recorded"}
_BATCH = 64
"""Samples in one call of a batch function that is not cheap."""


class StageRun(ABC):
    """A stage in progress: its job, its cache and its counts, and where its results go."""

    job: Job[Any]

    def __init__(self, stage: AnyStage, plan: Plan, command: Command) -> None:
        self.stage = stage
        self.plan = plan
        self.label = f"{plan.pipeline.name}: {stage.name}"
        self.stats = StageStats(len(plan.samples), plan.session.ledger.accounts[stage.name])
        self.keys = Keys()
        self.cache: StageCache | None = None
        self.reads: Reads | None = None
        self.spot_check: SpotCheck | None = None
        if command.cache and stage.reuse and stage.reuse.is_cached:
            if stage.work.runs_user_code:
                self.reads = command.reads_of(stage.name)
                self.spot_check = SpotCheck()
            self.cache = command.cache.stage(
                self.label, stage.reuse.fingerprint, self.reads or Reads(), stage.freshness
            )
            for model in stage.models:
                command.cache.replies.keep_alive(model.client(plan.session).endpoint.group)

    @property
    def all_stats(self) -> dict[str, StageStats]:
        """Its counts under its name, and those of any stage that runs inside it."""
        return {self.stage.name: self.stats}

    def prepare(self, chunk: Chunk) -> None:  # noqa: B027
        """Make room in a new chunk for this stage's results."""

    def blocked(self, chunk: Chunk, indices: Sequence[int]) -> dict[int, RawScore]:
        """Of these samples, those that get no call because of a stage before this one."""
        return {}

    def inputs(self, chunk: Chunk, indices: Sequence[int]) -> Batch:
        """The columns that its inputs are read from, for these samples."""
        names = self.stage.binding.columns
        return chunk.part(indices, self.plan.columns if names is None else ["trial", *names])

    def identifying(self, chunk: Chunk, indices: Sequence[int], arguments: Arguments) -> Batch:
        """The values that tell one of these samples from another."""
        return arguments.raw

    @abstractmethod
    def compute_inline(self, chunk: Chunk, indices: Sequence[int], arguments: Arguments) -> None:
        """Work out a cheap stage's results here and now, for the samples with no problem."""

    @abstractmethod
    def store(self, chunk: Chunk, index: int, outcome: Outcome) -> bool:
        """Put a call's result in its place, and say whether it is an error."""

    @abstractmethod
    def store_problem(self, chunk: Chunk, index: int, problem: RawScore) -> None:
        """Put in its place the skip or the error of a sample that got no call."""

    def collect(self, chunk: Chunk) -> None:  # noqa: B027
        """Take what is this stage's from a finished chunk."""

    def slots(self, chunk: Chunk, indices: Sequence[int], arguments: Arguments) -> dict[int, Slot]:
        """A slot for each sample that has no problem, by its place in `arguments`."""
        places = arguments.sound_places()
        values = self.identifying(chunk, indices, arguments)
        if arguments.problems:
            values = pick(values, places)
        keys = self.keys.of(values, [chunk.batch["trial"][indices[place]] for place in places])
        return {p: Slot(chunk, indices[p], key) for p, key in zip(places, keys, strict=True)}

    def tasks(self, arguments: Arguments, slots: dict[int, Slot]) -> list[Task]:
        """The calls for these samples. A user's function gets copies, since it may change them."""
        places = list(slots)
        if self.stage.work.scope == "batch":
            groups = (places[start : start + _BATCH] for start in range(0, len(places), _BATCH))
            return [
                Task.of(_copied(arguments.columns(group)), [slots[place] for place in group])
                for group in groups
            ]
        rows = arguments.rows(places)
        if self.stage.work.runs_user_code and arguments.has_containers():
            rows = _copied(rows)
        return [Task.of(row, [slot]) for row, slot in zip(rows, slots.values(), strict=True)]

    def count(self, outcome: Outcome, is_cached: bool, is_error: bool) -> None:
        """A prompt's or a judge's result is also reused if all its requests were replayed."""
        is_reused = is_cached or (outcome.all_replayed and not self.stage.work.runs_user_code)
        self.stats.count(outcome, is_reused, is_error)
        if is_cached:
            self.stats.reused_requests += outcome.requests

    def keep(self, key: bytes, data: bytes) -> None:
        """Cache a result, if the stage's results are cached. Safe from any thread."""
        if self.cache and (masked := storable(data)):
            self.cache.put(key, masked)


class TargetRun(StageRun):
    """The target in progress. Its results become columns of the samples."""

    def __init__(self, stage: Stage[Target], plan: Plan, command: Command) -> None:
        super().__init__(stage, plan, command)
        self.job = TargetJob.of(stage, plan.session, self.reads)
        self.may_hide_calls = any(each.work.reads == "messages" for each in plan.evaluators)
        """Whether calls are scored, and every row so far has shown nothing but text."""
        self.has_output = False
        self.user_stats: StageStats | None = None
        if stage.conversation and stage.conversation.simulator:
            self.user_stats = StageStats(len(plan.samples), plan.session.ledger.accounts[USER])

    @property
    def all_stats(self) -> dict[str, StageStats]:
        return super().all_stats | ({USER: self.user_stats} if self.user_stats else {})

    def count(self, outcome: Outcome, is_cached: bool, is_error: bool) -> None:
        user = outcome.user
        is_users_error = bool(user and user.error)
        super().count(outcome, is_cached, is_error and not is_users_error)
        if self.stage.conversation and not is_error:
            self.stats.endings[outcome.value["ended"]] += 1
            self.stats.turns += outcome.value["turns"]
        self.has_output = self.has_output or not is_error
        if self.may_hide_calls and not is_error:
            shown = outcome.value["tool_calls"] if self.stage.conversation else outcome.value
            is_text = not shown or isinstance(shown, str)
            self.may_hide_calls = is_text and not (outcome.trace and outcome.trace["spans"])
        if user and self.user_stats:
            self.user_stats.count(user, is_cached or user.all_replayed, is_users_error)
            self.user_stats.reused_requests += user.requests if is_cached else 0

    def prepare(self, chunk: Chunk) -> None:
        chunk.batch["output"] = [None] * chunk.size

    def compute_inline(self, chunk: Chunk, indices: Sequence[int], arguments: Arguments) -> None:
        raise TypeError("a target is never cheap")

    def store(self, chunk: Chunk, index: int, outcome: Outcome) -> bool:
        cells = {
            "output": outcome.value,
            "target_error": outcome.error,
            "target_traceback": outcome.traceback,
            "target_reasoning": outcome.reasoning,
            "target_finish_reason": outcome.finish_reason,
            "target_fallback": outcome.fallback if outcome.error is None else None,
            "target_started": outcome.started,
            "target_messages": outcome.messages,
            "target_latency": outcome.seconds,
            "target_first_token": outcome.first_token,
            "target_tokens": outcome.tokens,
            "target_cost": outcome.cost,
            "trace_id": outcome.trace_id,
            "trace": outcome.trace,
        }
        for name, cell in cells.items():
            if cell is not None:
                chunk.put(chunk.batch, name, index, cell)
        return outcome.error is not None

    def store_problem(self, chunk: Chunk, index: int, problem: RawScore) -> None:
        reason = problem.get("error", problem.get("explanation"))
        chunk.put(chunk.batch, "target_error", index, reason)


class EvaluatorRun(StageRun):
    """An evaluator in progress. Its results gather in `scored`."""

    def __init__(self, stage: Stage[Evaluator], plan: Plan, command: Command) -> None:
        super().__init__(stage, plan, command)
        self.evaluator = stage.work
        self.job = EvaluatorJob.of(stage, plan.session, self.reads)
        judges = [model.settings(plan.session).name for model in stage.models]
        self.scored = Scored(stage.work, stage.identity, judges, Table())

    def prepare(self, chunk: Chunk) -> None:
        chunk.results[self.stage.name] = {RAW_SCORES: [None] * chunk.size}

    def blocked(self, chunk: Chunk, indices: Sequence[int]) -> dict[int, RawScore]:
        found: dict[int, RawScore] = {}
        if self.plan.has_target and (errors := chunk.batch.get("target_error")):
            found = {index: of_failed_target(errors[index]) for index in indices if errors[index]}
        if gaps := chunk.batch.get(MISSING_TRIAL):
            found |= {index: _NOT_RECORDED for index in indices if gaps[index] is True}
        for metric in self.stage.upstream_metrics:
            parts = parts_read(self.stage.binding, metric)
            for index in indices:
                problem = of_failed_upstream(metric, self._upstream(chunk, metric, index), parts)
                if problem and "error" not in found.get(index, {}):
                    found[index] = problem
        return found

    def inputs(self, chunk: Chunk, indices: Sequence[int]) -> Batch:
        batch = super().inputs(chunk, indices)
        if self.stage.upstream_metrics:
            batch[SCORES] = [self._upstream_scores(chunk, index) for index in indices]
        return batch

    def identifying(self, chunk: Chunk, indices: Sequence[int], arguments: Arguments) -> Batch:
        if not self.plan.has_target or "input" not in self.plan.fields:
            return arguments.raw
        # Outputs come in any order. Of samples with the same one, the input tells which is which.
        inputs = chunk.batch[self.plan.fields["input"]]
        return arguments.raw | {"": [inputs[index] for index in indices]}

    def compute_inline(self, chunk: Chunk, indices: Sequence[int], arguments: Arguments) -> None:
        places = arguments.sound_places()
        computed = self.evaluator.score_inline(arguments, places)
        self.stats.computed += len(computed)
        self.stats.done += len(computed)
        if list in set(map(type, computed)):
            self.stats.errors += sum(error_in(each) is not None for each in computed)
        column = chunk.results[self.stage.name][RAW_SCORES]
        if len(computed) == chunk.size and indices == range(chunk.size):
            column[:] = computed
        else:
            for place, raw_scores in zip(places, computed, strict=True):
                column[indices[place]] = raw_scores

    def store(self, chunk: Chunk, index: int, outcome: Outcome) -> bool:
        columns = chunk.results[self.stage.name]
        columns[RAW_SCORES][index] = outcome.value
        chunk.put(columns, "duration", index, outcome.seconds)
        if outcome.usage:
            chunk.put(columns, "tokens", index, outcome.tokens)
            chunk.put(columns, "cost", index, outcome.cost)
        return type(outcome.value) is list and error_in(outcome.value) is not None

    def store_problem(self, chunk: Chunk, index: int, problem: RawScore) -> None:
        chunk.results[self.stage.name][RAW_SCORES][index] = [problem]

    def collect(self, chunk: Chunk) -> None:
        self.scored.samples.add(chunk.results[self.stage.name], chunk.start)

    def _upstream(self, chunk: Chunk, metric: str, index: int) -> RawScore:
        evaluator = self.stage.upstream_metrics[metric]
        raw_scores: RawScores = chunk.results[evaluator][RAW_SCORES][index]
        return upstream_score(raw_scores, metric, evaluator)

    def _upstream_scores(self, chunk: Chunk, index: int) -> dict[str, Any]:
        results = {name: self._upstream(chunk, name, index) for name in self.stage.upstream_metrics}
        return {name: {part: raw.get(part) for part in PARTS} for name, raw in results.items()}


def _copied(value: Any) -> Any:
    if type(value) is list:
        return list(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value
