"""Calls a stage's function for one task, and makes data of what came of it."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from evalpipe.cache.reads import Reads
from evalpipe.core.call import CALL, Call, Freshness, Usage
from evalpipe.core.columns import TARGET_COLUMNS
from evalpipe.core.errors import RowError, Stop
from evalpipe.core.loop import USER, running_loop
from evalpipe.core.paths import NoMatch
from evalpipe.core.score import RawScores, error_in, failure, to_raw_scores
from evalpipe.core.secrets import holds_secret, scrub_json
from evalpipe.core.values import dumps
from evalpipe.llm.exchange import UNSEEN_CLIENT, Status, end_call, has_unanswered
from evalpipe.llm.session import Session
from evalpipe.traces import conventions, recording


class Outcome(msgspec.Struct, omit_defaults=True, gc=False):
    """One result as it is cached: a target's output, or an evaluator's raw scores."""

    value: Any = None
    seconds: float | None = None
    usage: Usage | None = None
    error: str | None = None
    traceback: str | None = None
    misfit: bool = False
    reasoning: str | None = None
    started: float | None = None
    trace_id: str | None = None
    trace: Any = None
    requests: int = 0
    """The model requests that it took."""
    all_replayed: bool = False
    any_replayed: bool = False
    had_failed_request: bool = False
    is_fallback: bool = False
    """Whether the function caught a request's failure, and returned all the same."""
    provider_seconds: float = 0.0
    """How long the call waited for requests that were sent."""

    def columns(self, is_target: bool) -> tuple[tuple[str, Any], ...]:
        """What it adds to its sample, in rows.parquet or beside the raw scores."""
        usage = self.usage
        tokens = usage.tokens if usage and usage.has_all_tokens else None
        cost = usage.cost if usage else None
        if not is_target:
            return ("duration", self.seconds), ("tokens", tokens), ("cost", cost)
        cells = (self.value, self.error, self.traceback, self.reasoning, self.started, self.seconds)
        return tuple(
            zip(TARGET_COLUMNS, (*cells, tokens, cost, self.trace_id, self.trace), strict=True)
        )


decode_outcome = msgspec.json.Decoder(Outcome).decode


def storable(data: bytes) -> bytes | None:
    """An Outcome's JSON for the cache, with its trace masked. None if its value holds a secret."""
    if not holds_secret(data):
        return data
    return None if holds_secret(dumps(decode_outcome(data).value)) else scrub_json(data)


class Task(NamedTuple):
    """One call. It serves `count` samples, which is more than one for a columnar function."""

    arguments: dict[str, Any]
    trial: int
    count: int  # type: ignore[assignment]
    row: bytes
    """The key of its sample, or of the first of them."""
    ticket: Any = None
    is_spot_check: bool = False


Results = list[tuple[bytes, bool]]
"""For each sample of a task: its Outcome as JSON, and whether that is fit to cache."""

_threads = threading.local()


@dataclass
class Job:
    """`gives` says what the function returns: an output, scores, or a column of scores."""

    stage: str
    fn: Callable[..., Any]
    params: Mapping[str, Any]
    positional: tuple[str, ...]
    gives: Literal["output", "raw_scores", "column"]
    session: Session
    runs_user_code: bool
    reads: Reads | None
    """Where the files that it opens are noted, if its results are cached."""
    freshness: Freshness
    code: str
    _reply_keys: set[bytes] = field(default_factory=set, init=False)

    @property
    def goes_on_after_stop(self) -> bool:
        """Whether its rows are still worth starting, for the replies that are stored."""
        return self.session.only_replays and self.session.replies is not None

    def call(self, task: Task) -> Call:
        call = Call(self.session, self.stage, task.trial, task.row, self.reads, self.freshness)
        call.code = self.code
        call.is_spot_check = task.is_spot_check
        if self.gives == "output":
            call.trace_id = recording.new_trace_id()
        elif self.gives == "column":
            # Which rows share a batch changes with the dataset, so samples belong to the stage.
            call.row = b"any row"
            if not task.is_spot_check:
                call.reply_keys = self._reply_keys
        return call

    def run(self, task: Task, call: Call) -> Results:
        began = self._begin()
        token = CALL.set(call)
        try:
            with recording.root_span(call, task.arguments) as root:
                returned = self._invoke(task)
                if inspect.isawaitable(returned):
                    returned = _wait(returned)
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
                values = self._read(await self._invoke(task), task, root)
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
            if self.gives == "output":
                return [self._output(values, call, seconds)]
            return self._raw_scores(values, task, call, seconds)
        except Exception as error:  # every task must be answered, or the run would wait for ever
            call.spans = []
            return self.results(RowError(f"its result can't be stored: {error}"), task, call)

    def _begin(self) -> tuple[float, int]:
        return time.perf_counter(), len(self.session.failures_outside_rows)

    def _end(self, values: Any, task: Task, call: Call, began: tuple[float, int]) -> Results:
        seconds = time.perf_counter() - began[0]
        meanwhile = self.session.failures_outside_rows[began[1] :] if self.runs_user_code else []
        call.is_stopped = call.is_stopped or Status.REFUSED in meanwhile
        if call.exchanges:
            end_call(call, self._is_error(values))
        call.has_ended = True
        if call.is_stopped:  # whatever the function made of that is not its answer
            values = Stop(self.session.stopped)
        if call.spans or call.unseen_requests:
            self._pay_for_unseen(call)
        results = self.results(values, task, call, seconds)
        return [(data, False) for data, _ in results] if meanwhile else results

    def _is_error(self, values: Any) -> bool:
        if isinstance(values, BaseException):
            return True
        return self.gives != "output" and any(map(error_in, values))

    def _outcome(self, call: Call, seconds: float | None, count: int) -> tuple[Outcome, bool]:
        """What the samples of a call have in common, and whether that lets them be cached."""
        if seconds is not None:
            seconds = round((max(seconds - call.waited, 0) + call.replayed_seconds) / count, 6)
        outcome = Outcome(None, seconds, call.usage)
        if not call.exchanges:
            outcome.had_failed_request = call.is_stopped
            return outcome, True
        statuses = [exchange.status for exchange in call.exchanges]
        outcome.requests = statuses.count(Status.ANSWERED) + statuses.count(Status.REPLAYED)
        outcome.all_replayed = set(statuses) == {Status.REPLAYED}
        outcome.any_replayed = Status.REPLAYED in statuses
        outcome.had_failed_request = call.is_stopped or Status.FAILED in statuses
        outcome.is_fallback = outcome.had_failed_request and has_unanswered(call)
        outcome.provider_seconds = round(call.flight_clock, 6)
        reads_remotely = any(exchange.request.reads_remotely for exchange in call.exchanges)
        is_sound = not outcome.had_failed_request and (self.runs_user_code or not reads_remotely)
        return outcome, is_sound

    def _raw_scores(self, values: Any, task: Task, call: Call, seconds: float | None) -> Results:
        if isinstance(values, BaseException):
            values = [[failure(values)]] * task.count
        outcome, is_sound = self._outcome(call, seconds, task.count)
        results = []
        for raw_scores, usage in zip(values, _split(call.usage, task.count), strict=True):
            outcome.value, outcome.usage = raw_scores, usage
            is_scored = type(raw_scores) is float or error_in(raw_scores) is None
            results.append((dumps(outcome), is_sound and is_scored))
            outcome.requests = 0  # a batch's requests count with its first sample
        return results

    def _invoke(self, task: Task) -> Any:
        arguments = {**self.params, **task.arguments} if self.params else task.arguments
        if not self.positional:
            return self.fn(**arguments)
        named = dict(arguments)
        return self.fn(*[named.pop(name) for name in self.positional if name in named], **named)

    def _read(self, returned: Any, task: Task, root: Any) -> Any:
        if self.gives == "output":
            if inspect.isasyncgen(returned):
                raise RowError("the function streams its answer. Return it whole.")
            if inspect.isgenerator(returned):  # a stream of text is that text
                parts: list[Any] = list(returned)
                returned = "".join(parts) if all(isinstance(p, str) for p in parts) else parts
            values = [returned]
        else:
            values = (
                column_scores(returned, task.count)
                if self.gives == "column"
                else [to_raw_scores(returned)]
            )
        if root and recording.is_exporting():
            root.set_output(values[0])
        return values

    def _output(self, values: Any, call: Call, seconds: float | None) -> tuple[bytes, bool]:
        outcome, is_sound = self._outcome(call, seconds, 1)
        outcome.reasoning = call.reasoning
        if call.spans:
            recorded = sorted(call.spans, key=lambda span: span["start"])
            outcome.trace = {"spans": recorded, "documents": conventions.retrieved(recorded)}
        if seconds is not None:
            outcome.started = round(time.time() - seconds, 6)
            outcome.trace_id = call.linked_trace or call.trace_id
        if not isinstance(values, BaseException):
            outcome.value = values[0]
            return dumps(outcome), is_sound
        raw = failure(values)
        outcome.error, outcome.traceback = raw["error"], raw.get("traceback")
        outcome.misfit = isinstance(values, NoMatch)
        return dumps(outcome), False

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


def _starts_over(call: Call) -> bool:
    """If the provider no longer knows the id in a replayed reply, reset the call to go again."""
    if not call.exchanges or not any(exchange.names_expired_id for exchange in call.exchanges):
        return False
    end_call(call, is_error=False)
    for exchange in call.exchanges:
        call.reply_keys.discard(exchange.key or b"")
    call.freshness = Freshness.SENT_NOW
    call.exchanges, call.spans, call.usage = [], [], None
    call.waited = call.replayed_seconds = 0.0
    return True


def column_scores(returned: Any, count: int) -> list[RawScores]:
    """Each sample's scores, from a list, an array, a Series, or columns of several scores."""
    if hasattr(returned, "iloc"):
        labels = returned.index.get_level_values(-1)
        if labels.inferred_type == "integer" and sorted(labels) == list(range(count)):
            returned = returned.iloc[labels.argsort()]  # the frame's own rows, in another order
    if hasattr(returned, "columns"):
        returned = returned.to_dict("records")
    elif isinstance(returned, Mapping):
        rows = zip(*returned.values(), strict=True)
        returned = [dict(zip(returned, row, strict=True)) for row in rows]
    elif hasattr(returned, "tolist"):
        returned = returned.tolist()
    if isinstance(returned, str) or not hasattr(returned, "__iter__"):
        raise RowError("returned one value, where its scope asks for a score for each row")
    if len(raw_scores := list(map(to_raw_scores, returned))) != count:
        raise RowError(f"returned {len(raw_scores)} scores for {count} rows")
    return raw_scores


def _split(usage: Usage | None, count: int) -> list[Usage | None]:
    """A batch's usage over its samples, so that the parts add up to it."""
    if usage is None or count == 1:
        return [usage] * count
    read, wrote = usage.input_tokens, usage.output_tokens
    cost = usage.cost and usage.cost / count
    known = usage.has_all_tokens
    return [Usage((read + n) // count, (wrote + n) // count, cost, known) for n in range(count)]


def _wait(work: Any) -> Any:
    """Run a coroutine on this thread, on a loop that lasts, as the clients it uses expect."""

    async def awaited() -> Any:
        return await work

    if running_loop() or threading.current_thread() is not threading.main_thread():
        return USER.run(awaited())
    if not hasattr(_threads, "loop"):
        _threads.loop = asyncio.new_event_loop()
    return _threads.loop.run_until_complete(awaited())
