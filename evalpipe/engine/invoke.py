"""Calls a stage's function for one task, and makes data of what came of it."""

import asyncio
import inspect
import math
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Generic, Self

from evalpipe.cache.reads import Reads
from evalpipe.core.call import CALL, Call, Freshness, Usage
from evalpipe.core.errors import RowError, Stop
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.loop import wait
from evalpipe.core.paths import NoMatch
from evalpipe.core.score import USER_FAILED, error_in, failure
from evalpipe.core.target import Target
from evalpipe.core.values import dumps
from evalpipe.engine.plan import Stage, Work
from evalpipe.engine.tasks import Outcome, Result, Results, Task
from evalpipe.llm.call_requests import UNSEEN_CLIENT, end_call, unanswered_failure
from evalpipe.llm.ledger import Status
from evalpipe.llm.seen_calls import seen_calls
from evalpipe.llm.session import Session
from evalpipe.traces import conventions, recording


@dataclass
class Job(ABC, Generic[Work]):
    """All that it takes to make a stage's calls, on any thread or in a worker process."""

    stage: str
    work: Work
    session: Session
    reads: Reads | None
    """Where the files that it opens are noted, if its results are cached."""
    freshness: Freshness
    fingerprint: str

    @classmethod
    def of(cls, stage: Stage[Work], session: Session, reads: Reads | None) -> Self:
        fingerprint = stage.reuse.fingerprint.key if stage.reuse else ""
        return cls(stage.name, stage.work, session, reads, stage.freshness, fingerprint)

    def call(self, task: Task) -> Call:
        call = Call(self.session, self.stage, task.trial, task.row, self.reads, self.freshness)
        call.code = self.fingerprint
        call.is_spot_check = task.is_spot_check
        call.start_clock()
        return call

    def refusal(self, task: Task) -> Results | None:
        """The results of a task that is not to start, since the run has stopped.

        A run that only replays goes on, for the replies that are stored.
        """
        session = self.session
        if not session.stopped or (session.only_replays and session.replies):
            return None
        return self.results(Stop(session.stopped), task, self.call(task))

    def run(self, task: Task, call: Call) -> Results:
        began = self._begin()
        token = CALL.set(call)
        try:
            with recording.root_span(call, task.arguments) as root:
                returned = self.work.invoke(task.arguments)
                if inspect.isawaitable(returned):
                    returned = wait(returned)
                values = self._read(returned, task, root)
        except BaseException as error:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and isinstance(error, KeyboardInterrupt):
                raise
            values = error
        finally:
            CALL.reset(token)
        if _starts_over(call):
            return self.run(task, call)
        return self._end(values, task, call, began)

    async def arun(self, task: Task, call: Call) -> Results:
        began = self._begin()
        token = CALL.set(call)
        try:
            with recording.root_span(call, task.arguments) as root:
                values = self._read(await self.work.invoke(task.arguments), task, root)
        except BaseException as error:
            worker = asyncio.current_task()
            if worker and worker.cancelling():
                end_call(call, is_error=False)
                raise
            values = error
        finally:
            CALL.reset(token)
        if _starts_over(call):
            return await self.arun(task, call)
        return self._end(values, task, call, began)

    def results(self, values: Any, task: Task, call: Call, seconds: float | None = None) -> Results:
        """Outcomes of a value for each sample, or of the exception that came instead."""
        call.is_stopped = call.is_stopped or isinstance(values, Stop)
        try:
            return self._results(values, task, call, seconds)
        except Exception as error:  # every task must be answered, or the run would wait for ever
            call.spans = []
            call.dialogue = None
            return self.results(RowError(f"its result can't be stored: {error}"), task, call)

    def _begin(self) -> tuple[float, int]:
        return time.perf_counter(), len(self.session.failures_outside_rows)

    def _end(self, values: Any, task: Task, call: Call, began: tuple[float, int]) -> Results:
        seconds = time.perf_counter() - began[0]
        meanwhile = (
            self.session.failures_outside_rows[began[1] :] if self.work.runs_user_code else []
        )
        call.is_stopped = call.is_stopped or Status.REFUSED in meanwhile
        if call.exchanges:
            end_call(call, self._is_error(values))
        call.has_ended = True
        if call.is_stopped:  # whatever the function made of that is not its answer
            values = Stop(self.session.stopped)
        if call.spans or call.unseen_requests:
            self._pay_for_unseen(call)
        results = self.results(values, task, call, seconds)
        call.release()
        return [Result(data, False) for data, _ in results] if meanwhile else results

    @abstractmethod
    def _results(self, values: Any, task: Task, call: Call, seconds: float | None) -> Results: ...

    def _is_error(self, values: Any) -> bool:
        return isinstance(values, BaseException)

    def _outcome(self, call: Call, seconds: float | None, count: int) -> tuple[Outcome, bool]:
        """What the samples of a call have in common, and whether that lets them be cached."""
        if math.isnan(call.replayed_seconds):  # a reply came through a batch
            seconds = None
        if seconds is not None:
            seconds = round((max(seconds - call.waited, 0) + call.replayed_seconds) / count, 6)
        outcome = Outcome(None, seconds, call.usage, was_stopped=call.is_stopped)
        if not call.exchanges:
            outcome.had_failed_request = call.is_stopped
            return outcome, True
        statuses = [exchange.status for exchange in call.exchanges]
        outcome.requests = statuses.count(Status.ANSWERED) + statuses.count(Status.REPLAYED)
        outcome.all_replayed = set(statuses) == {Status.REPLAYED}
        outcome.any_replayed = Status.REPLAYED in statuses
        outcome.had_failed_request = call.is_stopped or Status.FAILED in statuses
        if outcome.had_failed_request:
            outcome.fallback = unanswered_failure(call)
        outcome.provider_seconds = round(call.flight_clock, 6)
        reads_remotely = any(exchange.request.reads_remotely for exchange in call.exchanges)
        is_cacheable = not outcome.had_failed_request and (
            self.work.runs_user_code or not reads_remotely
        )
        return outcome, is_cacheable

    def _read(self, returned: Any, task: Task, root: Any) -> Any:
        values = self.work.read(returned, task.samples)
        if root and recording.is_exporting():
            root.set_output(values[0])
        return values

    def _pay_for_unseen(self, call: Call) -> None:
        """Count the tokens that the app's spans report of requests that evalpipe did not handle."""
        call.spans, uncounted = conventions.reconciled(call.spans)
        recording.export_requests(call.spans)
        for span in uncounted:
            model = conventions.model_of(span)
            usage = self.session.reported_usage(model, *conventions.tokens_of(span))
            why = (
                f"{model} has no known price" if model else "a span has tokens and no model's name"
            )
            self.session.pay_for_unseen(call, usage, why)
        if call.unseen_requests > len(uncounted):
            self.session.pay_for_unseen(call, Usage.unknown(), UNSEEN_CLIENT)


class TargetJob(Job[Target]):
    """The job of a target, each of whose calls gives an output and a trace."""

    def call(self, task: Task) -> Call:
        call = super().call(task)
        call.trace_id = recording.new_trace_id()
        return call

    def _results(self, values: Any, task: Task, call: Call, seconds: float | None) -> Results:
        outcome, is_cacheable = self._outcome(call, seconds, 1)
        outcome.reasoning = call.reasoning
        outcome.finish_reason = call.finish_reason
        if call.spans:
            recorded = sorted(call.spans, key=lambda span: span["start"])
            outcome.trace = {"spans": recorded, "documents": conventions.retrieved(recorded)}
            outcome.trace_id = call.linked_trace or call.trace_id
            is_hidden = self.work.runs_user_code and not call.dialogue
            if traced := conventions.tool_calls(recorded) or (
                is_hidden and seen_calls(call.exchanges)
            ):
                calls = [{"name": each.name, "arguments": each.arguments} for each, _ in traced]
                outcome.trace["tool_calls"] = calls
        measured = [seconds for seconds in call.first_tokens if seconds is not None]
        if measured and measured == call.first_tokens:
            outcome.first_token = round(sum(measured) / len(measured), 6)
        if call.dialogue and (user := call.dialogue.user):
            outcome.user, is_users_cacheable = self._outcome(user.call, user.seconds, 1)
            is_cacheable = is_cacheable and is_users_cacheable
        if seconds is not None:
            outcome.started = round(time.time() - seconds, 6)
            outcome.trace_id = call.linked_trace or call.trace_id
        if not isinstance(values, BaseException):
            outcome.value = values[0]
            return [Result(dumps(outcome), is_cacheable)]
        raw = failure(values)
        outcome.error = raw["error"]
        outcome.traceback = raw.get("traceback")
        outcome.misfit = isinstance(values, NoMatch)
        if dialogue := call.dialogue:
            outcome.messages = dialogue.messages or None
            if dialogue.step and not isinstance(values, Stop):
                outcome.error = f"{dialogue.step}: {raw['error']}"
            if outcome.user and (outcome.error or "").startswith(USER_FAILED):
                outcome.user.error = outcome.error
        return [Result(dumps(outcome), False)]


@dataclass
class EvaluatorJob(Job[Evaluator]):
    """The job of an evaluator, each of whose calls gives raw scores for one sample or several."""

    _reply_keys: set[bytes] = field(default_factory=set, init=False)

    def call(self, task: Task) -> Call:
        call = super().call(task)
        if self.work.scope == "batch":
            # Which rows share a batch changes with the dataset, so replies belong to the stage.
            call.row = b"any row"
            if not task.is_spot_check:
                call.reply_keys = self._reply_keys
        return call

    def _is_error(self, values: Any) -> bool:
        return super()._is_error(values) or any(map(error_in, values))

    def _results(self, values: Any, task: Task, call: Call, seconds: float | None) -> Results:
        if isinstance(values, BaseException):
            values = [[failure(values)]] * task.samples
        outcome, is_cacheable = self._outcome(call, seconds, task.samples)
        results = []
        for raw_scores, usage in zip(values, _split(call.usage, task.samples), strict=True):
            outcome.value = raw_scores
            outcome.usage = usage
            is_scored = type(raw_scores) is float or error_in(raw_scores) is None
            results.append(Result(dumps(outcome), is_cacheable and is_scored))
            outcome.requests = 0  # a batch's requests count with its first sample
        return results


def _starts_over(call: Call) -> bool:
    """If the provider no longer knows the id in a replayed reply, reset the call to go again."""
    if not call.exchanges or not any(exchange.names_expired_id for exchange in call.exchanges):
        return False
    end_call(call, is_error=False)
    for exchange in call.exchanges:
        call.reply_keys.discard(exchange.key or b"")
    call.freshness = Freshness.SENT_NOW
    call.exchanges = []
    call.spans = []
    call.usage = None
    call.waited = call.replayed_seconds = 0.0
    call.first_tokens = []
    call.start_clock()
    return True


def _split(usage: Usage | None, count: int) -> list[Usage | None]:
    """A batch's usage over its samples, so that the parts add up to it."""
    if usage is None or count == 1:
        return [usage] * count
    read = usage.input_tokens
    wrote = usage.output_tokens
    cost = usage.cost and usage.cost / count
    known = usage.has_all_tokens
    return [Usage((read + n) // count, (wrote + n) // count, cost, known) for n in range(count)]
