"""Checks on the first outputs what could not be checked before there were any."""

from collections.abc import Collection, Sequence
from typing import Any

from evalpipe.core.errors import Misfit, UsageError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.paths import RowPath
from evalpipe.core.table import Batch, size_of
from evalpipe.core.target import Target
from evalpipe.engine.chunk import Chunk
from evalpipe.engine.pipeline import TARGET
from evalpipe.engine.plan import Plan, Stage
from evalpipe.engine.planning.checks import misfit
from evalpipe.engine.tasks import Outcome, Task
from evalpipe.targets.http import ServiceCall

FIRST = 8
"""How many outputs a mapping gets to fit. No more calls are made until it has."""


class Probe:
    """The check of mappings into the output. Until they fit, it holds back the target's calls."""

    def __init__(self, plan: Plan, stages: Collection[str]) -> None:
        target = plan.target if TARGET in stages else None
        self._columns = plan.columns
        self._stages = {stage.name: stage for stage in plan.evaluators}
        self._unproven: dict[tuple[str, str], str] = {
            (stage.name, name): ""
            for stage in plan.evaluators
            for name in stage.binding.sources
            if target and stage.binding.reads_target(name) and not _is_certain(target, stage, name)
        }
        self._target = target if target and _has_reply_path(target.work) else None
        """A service whose path into the reply has yet to find anything."""
        self._held: list[Task] = []
        self._seen = 0
        self._missed = 0
        self._running = 0
        self._miss = ""

    @property
    def is_open(self) -> bool:
        return not self._unproven and not self._target

    @property
    def holds_tasks(self) -> bool:
        return bool(self._held)

    def release(self, stage: str, tasks: list[Task]) -> list[Task]:
        """Of these and the held calls of a stage, those that may be made now."""
        if stage != TARGET or (self.is_open and not self._held):
            return tasks
        self._held += tasks
        count = len(self._held)
        if not self.is_open:
            count = max(0, FIRST - self._seen - self._missed - self._running)
        released = self._held[:count]
        self._held = self._held[count:]
        self._running += len(released)
        return released

    def returned(self, stage: str, outcomes: Sequence[Outcome]) -> None:
        """Some calls of a stage have ended."""
        if stage != TARGET or self.is_open:
            return
        self._running -= len(outcomes)
        for outcome in outcomes:
            if outcome.misfit and self._target:
                self._missed += 1
                self._miss = outcome.error or ""
        if self._target:
            self._judge(self._missed >= FIRST)

    def see(self, stage: str, chunk: Chunk, indices: Sequence[int]) -> None:
        """A stage is done with some samples. Try each unproven input on those with an output."""
        if stage != TARGET or self.is_open:
            return
        errors = chunk.batch.get("target_error")
        if not (sound := [index for index in indices if not (errors and errors[index])]):
            return
        outputs = chunk.part(sound, self._columns)
        self._seen += len(sound)
        self._missed = 0
        self._target = None
        for (evaluator, name), reason in list(self._unproven.items()):
            misfits = _misfits(self._stages[evaluator], name, outputs)
            if len(misfits) < size_of(outputs):
                del self._unproven[evaluator, name]
            else:
                self._unproven[evaluator, name] = reason or next(iter(misfits.values()))
        self._judge(self._seen >= FIRST)

    def finish(self) -> None:
        self._judge(True)

    def _judge(self, is_enough: bool) -> None:
        if is_enough and self._target and self._missed:
            with self._target.located():
                raise UsageError(
                    f"finds no output: {self._miss}",
                    ("http", "stream" if "stream" in self._miss else "output"),
                )
        if is_enough and self._seen:
            for (stage, name), reason in self._unproven.items():
                with self._stages[stage].located():
                    raise misfit(self._stages[stage].binding, name, reason, "output")


def _has_reply_path(target: Target) -> bool:
    return isinstance(target.fn, ServiceCall) and bool(target.fn.output or target.fn.stream)


def _is_free(stage: Stage[Evaluator], name: str) -> bool:
    """Whether the evaluator itself can be asked, at no cost, if it can use this input."""
    is_quick = stage.work.cheap and stage.work.scope == "row" and not stage.upstream_metrics
    return is_quick and name == "output"


def _misfits(stage: Stage[Evaluator], name: str, outputs: Batch) -> dict[int, str]:
    binding = stage.binding.only([name]) if stage.upstream_metrics else stage.binding
    arguments = binding.arguments(outputs)
    misfits: dict[int, str] = arguments.misfits.get(name, {})
    if not _is_free(stage, name):
        return misfits
    places = arguments.sound_places()
    for place, row in zip(places, arguments.rows(places), strict=True):
        try:
            stage.work.invoke(row)
            break
        except Misfit as error:
            misfits[place] = str(error)
        except Exception:  # that row's own error, which scoring will report
            break
    return misfits


def _is_certain(target: Stage[Target], stage: Stage[Evaluator], name: str) -> bool:
    """Whether the input fits whatever the target gives."""
    source = stage.binding.sources[name]
    field = stage.binding.fields[name]
    if not isinstance(source, RowPath) or source.rest:
        return False
    if target.conversation and source.column == "output":
        is_viewed = field.view and source.steps in ((), ("messages",))
        is_reply = source.steps == ("reply",) and field.takes_as_is([""])
        return bool(is_viewed or is_reply or (field.annotation is Any and len(source.steps) < 2))
    if source.steps:
        return False
    if source.column != "output":
        return True
    if target.work.kind == "prompt":
        return bool(field.takes_as_is([""]))
    return bool(field.takes_as_is([{}, ""])) and not _is_free(stage, name)
