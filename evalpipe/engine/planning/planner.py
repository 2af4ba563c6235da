"""Compiles a pipeline into its DAG of stages, making every check that needs no call."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from evalpipe.core.call import Freshness
from evalpipe.core.columns import TARGET_COLUMNS, usual_fields
from evalpipe.core.conversation_inputs import recorded_conversations
from evalpipe.core.errors import MissingColumn, UsageError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import fields_of
from evalpipe.core.target import Target
from evalpipe.data.selection import column_named
from evalpipe.engine.command import Command
from evalpipe.engine.environment import variables
from evalpipe.engine.pipeline import TARGET, Pipeline, unimported
from evalpipe.engine.plan import LOAD, SCORES, AnyStage, Plan, Stage, located
from evalpipe.engine.planning import batching, checks, edges
from evalpipe.engine.planning.identity import identity_of, with_upstream
from evalpipe.engine.planning.reuse import named_models, reuse_of
from evalpipe.engine.planning.time_limits import with_time_limits
from evalpipe.engine.samples import Samples
from evalpipe.llm.model import Model
from evalpipe.results.aggregators import check_statistics
from evalpipe.results.summary import MOST_SLICES, slices_of
from evalpipe.targets.conversations.target import ConversationTarget
from evalpipe.targets.conversations.users import USER


def plan(pipeline: Pipeline, command: Command) -> Plan:
    """Raises UsageError for anything that is wrong and can be known without a call."""
    try:
        return _compiled(pipeline, command)
    except MissingColumn as error:
        if pipeline.dataset.nested:  # mapping it by a path would make one row of many
            error.args = (str(error).partition(" To read it from elsewhere")[0],)
        error.args = (f"{error} {pipeline.dataset.advice}".rstrip(),)
        raise


def _compiled(pipeline: Pipeline, command: Command) -> Plan:
    options = command.options
    samples = Samples.of(pipeline.dataset, pipeline.n_trials, pipeline.target is not None)
    if options.until_decided:
        samples = samples.in_random_order(pipeline.dataset.seed)
    columns = [*samples.columns, *(TARGET_COLUMNS if pipeline.target else ())]
    own_stages = [TARGET, USER] if getattr(pipeline.target, "simulator", None) else [TARGET]
    checks.check_names(pipeline.evaluators, own_stages)

    evaluators = []
    for evaluator in pipeline.evaluators:
        with located(evaluator.name):
            evaluators.append(_evaluator_stage(evaluator, pipeline, samples, columns, command))
    evaluators = _with_upstream_identities(evaluators)
    gated = checks.check_gates(
        pipeline.gates, [stage.work for stage in evaluators], options.until_decided
    )

    target = None
    if pipeline.target:
        is_timed = any(stage.name in gated.values() and stage.is_timing for stage in evaluators)
        freshness = Freshness.SENT_NOW if is_timed else options.freshness(TARGET)
        with located(TARGET):
            target = _target_stage(pipeline.target, pipeline, samples, freshness)

    stages: list[AnyStage] = [target, *evaluators] if target else list(evaluators)
    for stage in stages:
        with stage.located():
            checks.check_not_nested(stage.binding, pipeline.dataset)
        checks.check_models(stage.name, stage.models, pipeline)
    evaluators = [batching.marked(stage, pipeline, options) for stage in evaluators]
    if target:
        target = batching.marked(target, pipeline, options)
        batching.check_untimed(target, evaluators)
    checks.check_refresh(options.refresh, [*(stage.name for stage in stages), *own_stages[1:]])
    fields = usual_fields(columns)
    if recorded := recorded_conversations(columns):
        fields["output"] = recorded
    notes = _notes(pipeline, stages, fields)
    identities = {stage.name: stage.identity for stage in evaluators}
    baseline = checks.check_baseline(pipeline, samples, gated, identities, notes)
    groups = _groups(pipeline, samples)
    return Plan(pipeline, samples, columns, target, evaluators, fields, groups, baseline, notes)


def _target_stage(
    target: Target, pipeline: Pipeline, samples: Samples, freshness: Freshness
) -> Stage[Target]:
    for template in target.templates:
        template.check_against([*samples.table.columns, *target.params])
    target = with_time_limits(target, pipeline.execution.timeout)
    target = target.for_rows(samples.columns)
    binding = target.binding(samples.columns)
    checks.check_fit(binding, samples, list(binding.sources))
    checks.check_every_row(binding, samples, target.checks)
    reuse = reuse_of(target, binding, pipeline)
    return Stage(TARGET, target, binding, (LOAD,), reuse, freshness, _models(target, pipeline))


def _evaluator_stage(
    as_written: Evaluator,
    pipeline: Pipeline,
    samples: Samples,
    columns: list[str],
    command: Command,
) -> Stage[Evaluator]:
    for template in as_written.templates:
        template.check_against(columns)
    evaluator = with_time_limits(as_written, pipeline.execution.timeout)
    reads_scores = edges.reads_scores(evaluator, columns)
    if reads_scores:
        columns = [*columns, SCORES]
    parts = pipeline.target.parts if isinstance(pipeline.target, ConversationTarget) else []
    checks.check_has_state(evaluator, pipeline.target)
    binding = evaluator.binding(columns, parts)
    checks.check_conversation_paths(evaluator, binding, pipeline.target)
    upstream = (
        edges.upstream_metrics(evaluator, binding, pipeline.evaluators) if reads_scores else {}
    )
    if evaluator.builtin and binding.fields and not binding.sources:
        names = ", ".join(binding.fields)
        raise UsageError(f"finds none of its inputs ({names}). Map one under `inputs`.")
    if evaluator.takes_frame:
        checks.check_frame_function(fields_of(evaluator.fn), evaluator.params)

    in_the_data = binding.only(edges.inputs_in_the_data(binding, pipeline, bool(upstream)))
    if evaluator.for_lists:
        evaluator = evaluator.suited_to(in_the_data.arguments(next(samples.batches(lambda: 64))))
        binding = evaluator.binding(columns, parts)
    check_statistics(evaluator, samples.trials)
    checks.check_fit(binding, samples, list(in_the_data.sources))

    if evaluator.check_expected and "expected" in in_the_data.sources:
        evaluator.check_expected(checks.cells_of(binding, "expected", samples))
    identity, held_models = _identity(as_written, pipeline, command)
    return Stage(
        evaluator.name,
        evaluator,
        binding,
        after=(TARGET if pipeline.target else LOAD, *dict.fromkeys(upstream.values())),
        reuse=None if evaluator.cheap else reuse_of(evaluator, binding, pipeline),
        freshness=command.options.freshness(evaluator.name),
        models=tuple(dict.fromkeys([*held_models, *_models(evaluator, pipeline)])),
        identity=identity,
        upstream_metrics=upstream,
    )


def _with_upstream_identities(stages: list[Stage[Evaluator]]) -> list[Stage[Evaluator]]:
    done: dict[str, Stage[Evaluator]] = {}
    for stage in edges.in_running_order(stages):
        upstream = [done[name].identity for name in stage.after if name in done]
        done[stage.name] = replace(stage, identity=with_upstream(stage.identity, upstream))
    return [done[stage.name] for stage in stages]


def _identity(
    evaluator: Evaluator, pipeline: Pipeline, command: Command
) -> tuple[str, list[Model]]:
    if evaluator.fn is unimported:
        return "", []
    # Reading the evaluator's code imports what it would import late.
    importing = command.importing(pipeline.session, evaluator.name)
    with variables(pipeline.env), importing if evaluator.runs_user_code else nullcontext():
        return identity_of(evaluator, pipeline.session)


def _models(work: Target | Evaluator, pipeline: Pipeline) -> tuple[Model, ...]:
    models = work.all_models if isinstance(work, ConversationTarget) else work.models
    if not work.runs_user_code:
        return models
    return (*named_models(work, pipeline.session.models, pipeline.model), *models)


def _notes(pipeline: Pipeline, stages: Sequence[AnyStage], fields: Mapping[str, str]) -> list[str]:
    notes = [*pipeline.notes, *pipeline.dataset.notes, *pipeline.session.ledger.notes]
    stand_ins = [
        f'"{column}" as {name}'
        for name, column in fields.items()
        if column.lower() != name and any(stage.binding.reads(column) for stage in stages)
    ]
    if stand_ins:
        notes.append(f"using the column {', '.join(stand_ins)}")
    notes += [stage.reuse.note for stage in stages if stage.reuse and stage.reuse.note]
    execution = pipeline.execution
    if pipeline.target and pipeline.target.kind == "http" and execution.max_cost:
        notes.append("max_cost can't hold for the target: what a service spends is not seen")
    has_functions = any(stage.work.runs_user_code for stage in stages)
    if not has_functions and (execution.n_jobs or execution.backend != "threading"):
        notes.append(
            "execution.backend and n_jobs are for your own functions, and this run has none. "
            "To limit requests, set `concurrency` on the model or the target."
        )
    return notes


def _groups(pipeline: Pipeline, samples: Samples) -> list[str]:
    columns = []
    for number, name in enumerate(pipeline.group_by):
        column = column_named(name, samples.table, "group_by", number)
        if (count := len(slices_of(samples.table.column(column)))) > MOST_SLICES:
            message = f'"{name}" has {count:,} different values, and the limit is {MOST_SLICES}.'
            raise UsageError(message, ("group_by", number))
        columns.append(column)
    return columns
