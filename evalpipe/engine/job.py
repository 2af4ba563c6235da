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
from evalpipe.core.call import CALL, OPEN, Call, Usage
from evalpipe.core.columns import TARGET_COLUMNS
from evalpipe.core.errors import RowError
from evalpipe.core.loop import USER, running_loop
from evalpipe.core.paths import NoMatch
from evalpipe.core.score import Marks, error_in, failure, to_marks
from evalpipe.core.secrets import scrub_json
from evalpipe.core.values import dumps
from evalpipe.data import spans, tracing
from evalpipe.llm.session import Session


class Outcome(msgspec.Struct, omit_defaults=True, gc=False):
    """One result as it is cached: a target's output, or an evaluator's marks."""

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

    def columns(self, is_target: bool) -> tuple[tuple[str, Any], ...]:
        """What it adds to its line, in rows.parquet or beside the marks."""
        tokens, cost = (self.usage.tokens, self.usage.cost) if self.usage else (None, None)
        if not is_target:
            return ("duration", self.seconds), ("tokens", tokens), ("cost", cost)
        cells = (self.value, self.error, self.traceback, self.reasoning, self.started, self.seconds)
        return tuple(
            zip(TARGET_COLUMNS, (*cells, tokens, cost, self.trace_id, self.trace), strict=True)
        )


decode_outcome = msgspec.json.Decoder(Outcome).decode


class Task(NamedTuple):
    """One call. It serves `count` lines, which is more than one for a columnar function."""

    arguments: dict[str, Any]
    trial: int
    count: int  # type: ignore[assignment]
    ticket: Any = None


Results = list[tuple[bytes, bool]]
"""For each line of a task: its Outcome as JSON, and whether that is fit to cache."""

_threads = threading.local()


@dataclass
class Job:
    """`gives` says what the function returns: an output, marks, or marks for each of many lines."""

    stage: str
    fn: Callable[..., Any]
    params: Mapping[str, Any]
    positional: tuple[str, ...]
    gives: Literal["output", "marks", "column"]
    session: Session
    reads: Reads | None
    has_paid: bool = field(default=False, init=False)

    def call(self, task: Task) -> Call:
        trace_id = tracing.new_trace_id() if self.gives == "output" else None
        return Call(self.session, self.stage, task.trial, self.reads, trace_id=trace_id)

    def run(self, task: Task, call: Call) -> Results:
        token, began = _enter(call), time.perf_counter()
        try:
            with tracing.root_span(call, task.arguments) as root:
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
            OPEN.pop(id(call), None)
        return self.results(values, task, call, time.perf_counter() - began)

    async def arun(self, task: Task, call: Call) -> Results:
        token, began = _enter(call), time.perf_counter()
        try:
            with tracing.root_span(call, task.arguments) as root:
                values = self._read(await self._invoke(task), task, root)
        except BaseException as error:
            worker = asyncio.current_task()
            if worker and worker.cancelling():
                raise
            values = error
        finally:
            CALL.reset(token)
            OPEN.pop(id(call), None)
        return self.results(values, task, call, time.perf_counter() - began)

    def results(self, values: Any, task: Task, call: Call, seconds: float | None = None) -> Results:
        """Outcomes of a value for each line, or of the exception that came instead."""
        seconds = seconds and round(max(seconds - call.waited, 0) / task.count, 6)
        try:
            if self.gives == "output":
                return [self._output(values, call, seconds)]
            return self._marks(values, task, call, seconds)
        except Exception as error:  # every task must be answered, or the run would wait for ever
            call.spans = []
            return self.results(RowError(f"its result can't be stored: {error}"), task, call)

    def _marks(self, values: Any, task: Task, call: Call, seconds: float | None) -> Results:
        if isinstance(values, BaseException):
            values = [[failure(values)]] * task.count
        self.has_paid = self.has_paid or call.usage is not None
        results = []
        for marks, usage in zip(values, _split(call.usage, task.count), strict=True):
            data = dumps(Outcome(marks, seconds, usage))
            sound = type(marks) is float or error_in(marks) is None
            results.append((scrub_json(data), sound))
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
                column_marks(returned, task.count)
                if self.gives == "column"
                else [to_marks(returned)]
            )
        if root and tracing.is_exporting():
            root.set_output(values[0])
        return values

    def _output(self, values: Any, call: Call, seconds: float | None) -> tuple[bytes, bool]:
        trace = self._trace(call) if call.spans else None
        self.has_paid = self.has_paid or call.usage is not None
        outcome = Outcome(None, seconds, call.usage, reasoning=call.reasoning, trace=trace)
        if seconds is not None:
            outcome.started = round(time.time() - seconds - call.waited, 6)
            outcome.trace_id = call.linked_trace or call.trace_id
        if not isinstance(values, BaseException):
            outcome.value = values[0]
            return scrub_json(dumps(outcome)), True
        mark = failure(values)
        outcome.error, outcome.traceback = mark["error"], mark.get("traceback")
        outcome.misfit = isinstance(values, NoMatch)
        return scrub_json(dumps(outcome)), False

    def _trace(self, call: Call) -> dict[str, Any]:
        """The call's spans. Tokens that the app's own spans report count as its usage."""
        recorded = sorted(call.spans, key=lambda span: span["start"])
        by_id = {span["span_id"]: span for span in recorded}
        for span in spans.billed(recorded):
            above = (span, *spans.ancestors(span, by_id))
            if not any(tracing.OWN_USAGE in each["attributes"] for each in above):
                model, (read, wrote) = spans.model_of(span) or "", spans.tokens_of(span)
                call.add_usage(self.session.pay_for(model, read, wrote))
        return {"spans": recorded, "documents": spans.retrieved(recorded)}


def _enter(call: Call) -> Any:
    if call.reads is not None:
        OPEN[id(call)] = call
    return CALL.set(call)


def column_marks(returned: Any, count: int) -> list[Marks]:
    """The marks of each line, from a list, an array, a Series, or columns of several scores."""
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
    if len(marks := list(map(to_marks, returned))) != count:
        raise RowError(f"returned {len(marks)} scores for {count} rows")
    return marks


def _split(usage: Usage | None, count: int) -> list[Usage | None]:
    """A batch's usage over its lines, so that the parts add up to it."""
    if usage is None or count == 1:
        return [usage] * count
    read, wrote = usage.input_tokens, usage.output_tokens
    cost = usage.cost and usage.cost / count
    return [Usage((read + n) // count, (wrote + n) // count, cost) for n in range(count)]


def _wait(work: Any) -> Any:
    """Run a coroutine on this thread, on a loop that lasts, as the clients it uses expect."""

    async def awaited() -> Any:
        return await work

    if running_loop() or threading.current_thread() is not threading.main_thread():
        return USER.run(awaited())
    if not hasattr(_threads, "loop"):
        _threads.loop = asyncio.new_event_loop()
    return _threads.loop.run_until_complete(awaited())
