"""Checks on the first outputs what could not be checked before there were any."""

from evalpipe.core.errors import Misfit, UsageError
from evalpipe.core.paths import RowPath
from evalpipe.core.table import Batch, size_of
from evalpipe.engine.invoke import Outcome, Task
from evalpipe.engine.planning.checks import misfit
from evalpipe.engine.planning.planner import Plan, Stage

FIRST = 8
"""How many outputs a mapping gets to fit. No more calls are made until it has."""


class Probe:
    def __init__(self, plan: Plan) -> None:
        target = plan.target
        self._unproven: dict[tuple[str, str], str] = {
            (stage.name, name): ""
            for stage in (plan.scorers if target else ())
            for name in stage.binding.sources
            if target and stage.binding.reads_target(name) and not _is_certain(target, stage, name)
        }
        self._stages = {stage.name: stage for stage in plan.scorers}
        self._target = target if target and getattr(target.work.fn, "output", None) else None
        self._held: list[Task] = []
        self._seen = self._missed = self._out = 0
        self._miss = ""

    @property
    def is_open(self) -> bool:
        return not self._unproven and not self._target

    def release(self, tasks: list[Task]) -> list[Task]:
        """Of these and the held calls of the target, those that may be made now."""
        if self.is_open and not self._held:
            return tasks
        self._held += tasks
        count = len(self._held) if self.is_open else FIRST - self._seen - self._missed - self._out
        released, self._held = self._held[: max(0, count)], self._held[max(0, count) :]
        self._out += len(released)
        return released

    def returned(self, outcome: Outcome) -> None:
        """A call of the target has ended."""
        self._out -= 1
        if outcome.misfit and self._target:
            self._missed, self._miss = self._missed + 1, outcome.error or ""
            self._judge(self._missed >= FIRST)

    def see(self, outputs: Batch) -> None:
        """Try each unproven input on samples that have an output."""
        self._seen, self._missed, self._target = self._seen + size_of(outputs), 0, None
        for (stage, name), reason in list(self._unproven.items()):
            misfits = _misfits(self._stages[stage], name, outputs)
            if len(misfits) < size_of(outputs):
                del self._unproven[stage, name]
            else:
                self._unproven[stage, name] = reason or next(iter(misfits.values()))
        self._judge(self._seen >= FIRST)

    def finish(self) -> None:
        self._judge(True)

    def _judge(self, is_enough: bool) -> None:
        if is_enough and self._target and self._missed:
            with self._target.located():
                raise UsageError(f"finds no output: {self._miss}", ("http", "output"))
        for (stage, name), reason in self._unproven.items() if is_enough and self._seen else ():
            with self._stages[stage].located():
                raise misfit(self._stages[stage].binding, name, reason, "output")


def _is_free(stage: Stage, name: str) -> bool:
    """Whether the evaluator itself can be asked, at no cost, if it can use this input."""
    return bool(stage.work.cheap and stage.work.scope == "row" and name == "output")


def _misfits(stage: Stage, name: str, outputs: Batch) -> dict[int, str]:
    arguments = stage.binding.arguments(outputs)
    misfits: dict[int, str] = arguments.misfits.get(name, {})
    if not _is_free(stage, name):
        return misfits
    places = [place for place in range(arguments.size) if place not in arguments.problems]
    for place, row in zip(places, arguments.rows(places), strict=True):
        try:
            stage.work(**row)
            break
        except Misfit as error:
            misfits[place] = str(error)
        except Exception:  # that row's own error, which scoring will report
            break
    return misfits


def _is_certain(target: Stage, stage: Stage, name: str) -> bool:
    """Whether the input fits whatever the target gives."""
    source, field = stage.binding.sources[name], stage.binding.fields[name]
    if not isinstance(source, RowPath) or source.steps or source.rest:
        return False
    if source.column != "output":
        return True
    if target.work.kind == "prompt":
        return bool(field.takes_as_is([""]))
    return bool(field.takes_as_is([{}, ""])) and not _is_free(stage, name)
