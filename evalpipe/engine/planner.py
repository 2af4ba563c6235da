"""Compiles a pipeline into its DAG of stages, making every check that needs no call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from evalpipe.cache.fingerprint import Fingerprint, fingerprint, identity
from evalpipe.cache.project import relative
from evalpipe.cache.states import state_of
from evalpipe.core.columns import TARGET_COLUMNS, usual_fields
from evalpipe.core.errors import UsageError, at
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import fields_of
from evalpipe.core.mapping import Binding
from evalpipe.core.paths import RowPath
from evalpipe.core.target import Target
from evalpipe.data.selection import column_named
from evalpipe.engine import checks
from evalpipe.engine.lines import Lines
from evalpipe.engine.pipeline import Options, Pipeline
from evalpipe.llm.session import Session, Shared
from evalpipe.results.aggregators import check_statistics
from evalpipe.results.baseline import Baseline
from evalpipe.results.summary import MOST_SLICES, slices_of

TARGET = "target"


@dataclass(frozen=True)
class Stage:
    """A node of the DAG. One that calls a function has a binding, and if cached a fingerprint."""

    name: str
    step: Literal["load", "run", "score", "aggregate"]
    after: tuple[str, ...]
    work: Any = None
    """The Target or the Evaluator."""
    binding: Any = None
    fingerprint: Fingerprint | None = None
    identity: str = ""
    fresh: bool = False
    """Whether it is computed again even if nothing has changed."""

    def located(self) -> AbstractContextManager[None]:
        """Places a UsageError at this stage in the spec."""
        return _located(None if self.step == "run" else self.name)


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    session: Session
    lines: Lines
    columns: list[str]
    """Those of the lines, and those that the target adds."""
    stages: list[Stage]
    fields: Mapping[str, str]
    group_by: list[str]
    baseline: Baseline | None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def target(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.step == "run"), None)

    @property
    def has_target(self) -> bool:
        """Whether the outputs are a target's, now or in the run that is rescored."""
        return bool(self.target or self.pipeline.dataset.source.get("has_target"))

    @property
    def scorers(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.step == "score"]


def _located(evaluator: str | None) -> AbstractContextManager[None]:
    if evaluator is None:
        return at(TARGET, subject="the target")
    return at("evaluators", evaluator, subject=f'evaluator "{evaluator}"')


def plan(pipeline: Pipeline, options: Options, shared: Shared) -> Plan:
    """Raises UsageError for anything that is wrong and can be known without a call."""
    execution, target = pipeline.execution, pipeline.target
    session = Session(
        pipeline.models, execution.retries, execution.timeout, execution.max_cost, shared=shared
    )
    lines = Lines.of(pipeline.dataset, pipeline.n_trials, target is not None)
    if options.until_decided:
        lines = lines.in_random_order(pipeline.dataset.seed)
    columns = [*lines.columns, *(TARGET_COLUMNS if target else ())]
    checks.check_names(pipeline.evaluators)
    scorers = []
    for evaluator in pipeline.evaluators:
        with _located(evaluator.name):
            scorers.append(_scorer(evaluator, pipeline, lines, columns, session, options))
    evaluators = [stage.work for stage in scorers]
    gated = checks.check_gates(pipeline.gates, evaluators, options.until_decided)
    stages = [Stage("load", "load", ())]
    if target:
        timed = any(
            s.name in gated.values() and _reads(s.binding, "target_latency") for s in scorers
        )
        with _located(None):
            stages.append(_runner(target, pipeline, lines, session, options, timed))
    stages += [*scorers, Stage("aggregate", "aggregate", tuple(s.name for s in scorers))]
    for stage in stages:
        if stage.fingerprint:
            checks.check_models(stage.name, stage.fingerprint, pipeline, session)
    checks.check_refresh(options.refresh, [s.name for s in stages if s.work])
    identities = {stage.name: stage.identity for stage in scorers}
    baseline = checks.check_baseline(pipeline, lines, gated, identities)
    fields = usual_fields(columns)
    notes = [*pipeline.notes, *pipeline.dataset.notes, *_stand_ins(fields, stages)]
    groups = _groups(pipeline, lines)
    return Plan(pipeline, session, lines, columns, stages, fields, groups, baseline, notes)


def _runner(
    target: Target,
    pipeline: Pipeline,
    lines: Lines,
    session: Session,
    options: Options,
    timed: bool,
) -> Stage:
    binding = target.binding(lines.columns)
    checks.check_fit(binding, lines, list(binding.sources))
    live = "it is a service over HTTP" if target.kind == "http" else None
    mark = _fingerprint(target, binding, pipeline, session, live)
    fresh = timed or _is_refreshed(TARGET, options)
    return Stage(TARGET, "run", ("load",), target, binding, mark, fresh=fresh)


def _scorer(
    evaluator: Evaluator,
    pipeline: Pipeline,
    lines: Lines,
    columns: list[str],
    session: Session,
    options: Options,
) -> Stage:
    check_statistics(evaluator, lines.trials)
    binding = evaluator.binding(columns)
    if evaluator.builtin and binding.fields and not binding.sources:
        names = ", ".join(binding.fields)
        raise UsageError(f"finds none of its inputs ({names}). Map one under `inputs`.")
    if evaluator.takes_frame:
        checks.check_frame_function(fields_of(evaluator.fn), evaluator.params)
    known = [
        name for name in binding.sources if not (pipeline.target and binding.reads_target(name))
    ]
    if evaluator.for_lists:
        sample = binding.only(known).arguments(next(lines.batches(lambda: 64)))
        evaluator = evaluator.suited_to(sample)
        binding = evaluator.binding(columns)
    checks.check_fit(binding, lines, known)
    mark = None if evaluator.cheap else _fingerprint(evaluator, binding, pipeline, session)
    signature = identity(dict(_definition(evaluator)), mark.models if mark else [])
    after = (TARGET if pipeline.target else "load",)
    fresh = _is_refreshed(evaluator.name, options)
    return Stage(evaluator.name, "score", after, evaluator, binding, mark, signature, fresh)


def _fingerprint(
    work: Target | Evaluator,
    binding: Binding,
    pipeline: Pipeline,
    session: Session,
    live: str | None = None,
) -> Fingerprint:
    settings = {f"param {name}": value for name, value in work.params.items()}
    settings["the inputs"] = [sorted(binding.sources), getattr(work, "scope", None)]
    mark = fingerprint(work.fn, settings, session, work.version, work.depends_on, live)
    for path in pipeline.files.get(getattr(work, "name", TARGET), ()):
        mark.hints[f"file:{relative(path)}"] = state_of(f"file:{path}")
    return mark


def _definition(evaluator: Evaluator) -> Iterator[tuple[str, Any]]:
    """What makes it the same evaluator in another run, on another machine or release."""
    yield "inputs", sorted(evaluator.inputs.items())
    yield "reduce", evaluator.reduce
    if not evaluator.builtin:
        yield "function", (evaluator.fn, sorted(evaluator.params.items()))
        return
    asker = getattr(evaluator.fn, "asker", None)
    # A judge counts by its model's settings, and a recorded value is a result, not a setting.
    settings = {k: v for k, v in evaluator.settings.items() if k not in ("model", "value")}
    yield "built-in", (evaluator.builtin, sorted(settings.items()))
    yield "prompt", asker and (asker.template.text, asker.function)


def _is_refreshed(name: str, options: Options) -> bool:
    return options.refresh if isinstance(options.refresh, bool) else name in options.refresh


def _reads(binding: Binding, column: str) -> bool:
    sources: list[RowPath | Callable[..., Any]] = list(binding.sources.values())
    return any(isinstance(source, RowPath) and source.column == column for source in sources)


def _stand_ins(fields: Mapping[str, str], stages: list[Stage]) -> list[str]:
    serving = [
        f'"{column}" as {name}'
        for name, column in fields.items()
        if column.lower() != name and any(s.work and _reads(s.binding, column) for s in stages)
    ]
    return [f"using the column {', '.join(serving)}"] if serving else []


def _groups(pipeline: Pipeline, lines: Lines) -> list[str]:
    columns = []
    for number, name in enumerate(pipeline.group_by):
        columns.append(column := column_named(name, lines.table, "group_by", number))
        if (count := len(slices_of(lines.table.column(column)))) > MOST_SLICES:
            message = f'"{name}" has {count:,} different values, and the limit is {MOST_SLICES}.'
            raise UsageError(message, ("group_by", number))
    return columns
