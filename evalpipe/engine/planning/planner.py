"""Compiles a pipeline into its DAG of stages, making every check that needs no call."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from evalpipe.cache.fingerprint import Fingerprint
from evalpipe.core.call import Freshness
from evalpipe.core.columns import TARGET_COLUMNS, usual_fields
from evalpipe.core.errors import UsageError, at
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import fields_of
from evalpipe.core.mapping import Binding
from evalpipe.core.paths import RowPath
from evalpipe.core.target import Target
from evalpipe.data.selection import column_named
from evalpipe.engine.command import Command
from evalpipe.engine.environment import variables
from evalpipe.engine.pipeline import TARGET, Options, Pipeline, unimported
from evalpipe.engine.planning import checks
from evalpipe.engine.planning.identity import identity_of
from evalpipe.engine.planning.reuse import Reuse, named_models, reuse_of
from evalpipe.engine.planning.time_limits import with_time_limits
from evalpipe.engine.samples import Samples
from evalpipe.llm.model import Model
from evalpipe.llm.session import Session
from evalpipe.results.aggregators import check_statistics
from evalpipe.results.baseline import Baseline
from evalpipe.results.summary import MOST_SLICES, slices_of


@dataclass(frozen=True)
class Stage:
    """A node of the DAG. One that calls a function has a binding, and unless cheap a `reuse`."""

    name: str
    step: Literal["load", "run", "score", "aggregate"]
    after: tuple[str, ...]
    work: Any = None
    """The Target or the Evaluator."""
    binding: Any = None
    reuse: Reuse | None = None
    models: tuple[Model, ...] = ()
    """Those that it is known to call through evalpipe's own client."""
    identity: str = ""
    freshness: Freshness = Freshness.ANY

    @property
    def fingerprint(self) -> Fingerprint | None:
        return self.reuse.fingerprint if self.reuse else None

    @property
    def is_timing(self) -> bool:
        """Whether it scores how long the target took."""
        return self.step == "score" and _reads(self.binding, "target_latency")

    def located(self) -> AbstractContextManager[None]:
        """Places a UsageError at this stage in the spec."""
        return _located(None if self.step == "run" else self.name)


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    session: Session
    samples: Samples
    columns: list[str]
    """Those of the samples, and those that the target adds."""
    stages: list[Stage]
    fields: Mapping[str, str]
    group_by: list[str]
    baseline: Baseline | None
    notes: list[str] = field(default_factory=list)
    replan: "Callable[[], Plan] | None" = None
    """In a sweep over `target.env`: imports the app for this run, and plans it again."""

    @property
    def timings(self) -> list[str]:
        """The evaluators that score how long the target took."""
        return [stage.name for stage in self.stages if stage.is_timing]

    @property
    def env(self) -> Mapping[str, str | None]:
        return self.pipeline.target.env if self.pipeline.target else {}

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


def plan(pipeline: Pipeline, command: Command) -> Plan:
    """Raises UsageError for anything that is wrong and can be known without a call."""
    options, session, target = command.options, pipeline.session, pipeline.target
    samples = Samples.of(pipeline.dataset, pipeline.n_trials, target is not None)
    if options.until_decided:
        samples = samples.in_random_order(pipeline.dataset.seed)
    columns = [*samples.columns, *(TARGET_COLUMNS if target else ())]
    checks.check_names(pipeline.evaluators)
    scorers = []
    for evaluator in pipeline.evaluators:
        with _located(evaluator.name):
            scorers.append(_scorer(evaluator, pipeline, samples, columns, command))
    evaluators = [stage.work for stage in scorers]
    gated = checks.check_gates(pipeline.gates, evaluators, options.until_decided)
    stages = [Stage("load", "load", ())]
    if target:
        timed = any(stage.name in gated.values() and stage.is_timing for stage in scorers)
        with _located(None):
            stages.append(_runner(target, pipeline, samples, _freshness(TARGET, options, timed)))
    stages += [*scorers, Stage("aggregate", "aggregate", tuple(s.name for s in scorers))]
    for stage in stages:
        checks.check_models(stage.name, stage.models, pipeline)
    checks.check_refresh(options.refresh, [s.name for s in stages if s.work])
    identities = {stage.name: stage.identity for stage in scorers}
    fields = usual_fields(columns)
    notes = [*pipeline.notes, *pipeline.dataset.notes, *_stand_ins(fields, stages)]
    notes += [stage.reuse.note for stage in stages if stage.reuse and stage.reuse.note]
    if target and target.kind == "http" and session.max_cost is not None:
        notes.append("max_cost can't hold for the target: what a service spends is not seen")
    has_functions = any(stage.work.runs_user_code for stage in stages if stage.work)
    if not has_functions and (
        pipeline.execution.n_jobs or pipeline.execution.backend != "threading"
    ):
        notes.append(
            "execution.backend and n_jobs are for your own functions, and this run has none. "
            "To limit requests, set `concurrency` on the model or the target."
        )
    baseline = checks.check_baseline(pipeline, samples, gated, identities, notes)
    groups = _groups(pipeline, samples)
    return Plan(pipeline, session, samples, columns, stages, fields, groups, baseline, notes)


def _runner(target: Target, pipeline: Pipeline, samples: Samples, fresh: Freshness) -> Stage:
    for template in getattr(target.fn, "templates", ()) if not target.runs_user_code else ():
        template.check_against([*samples.table.columns, *target.params])
    target = with_time_limits(target, pipeline.execution.timeout)
    binding = target.binding(samples.columns)
    checks.check_fit(binding, samples, list(binding.sources))
    reuse = reuse_of(target, binding, pipeline)
    return Stage(
        TARGET, "run", ("load",), target, binding, reuse, _models(target, pipeline), "", fresh
    )


def _scorer(
    evaluator: Evaluator,
    pipeline: Pipeline,
    samples: Samples,
    columns: list[str],
    command: Command,
) -> Stage:
    if evaluator.builtin and (prompter := getattr(evaluator.fn, "prompter", None)):
        prompter.template.check_against(columns)
    as_written, evaluator = evaluator, with_time_limits(evaluator, pipeline.execution.timeout)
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
        sample = binding.only(known).arguments(next(samples.batches(lambda: 64)))
        evaluator = evaluator.suited_to(sample)
        binding = evaluator.binding(columns)
    check_statistics(evaluator, samples.trials)
    checks.check_fit(binding, samples, known)
    name, session = evaluator.name, pipeline.session
    # Reading the evaluator's code imports what it would import late.
    importing = command.importing(session, name) if evaluator.runs_user_code else nullcontext()
    with variables(pipeline.target.env if pipeline.target else {}), importing:
        identity, held = identity_of(as_written, session)
    if evaluator.fn is unimported:
        identity = ""
    reuse = None if evaluator.cheap else reuse_of(evaluator, binding, pipeline)
    models = tuple(dict.fromkeys([*held, *_models(evaluator, pipeline)]))
    after = (TARGET if pipeline.target else "load",)
    fresh = _freshness(name, command.options, False)
    return Stage(name, "score", after, evaluator, binding, reuse, models, identity, fresh)


def _freshness(name: str, options: Options, is_timed: bool) -> Freshness:
    return Freshness.SENT_NOW if is_timed else options.freshness(name)


def _models(work: Target | Evaluator, pipeline: Pipeline) -> tuple[Model, ...]:
    if not work.runs_user_code:
        return work.models
    return tuple(named_models(work, pipeline.session.models, pipeline.model))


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


def _groups(pipeline: Pipeline, samples: Samples) -> list[str]:
    columns = []
    for number, name in enumerate(pipeline.group_by):
        columns.append(column := column_named(name, samples.table, "group_by", number))
        if (count := len(slices_of(samples.table.column(column)))) > MOST_SLICES:
            message = f'"{name}" has {count:,} different values, and the limit is {MOST_SLICES}.'
            raise UsageError(message, ("group_by", number))
    return columns
