"""The planner's checks of names, mappings, gates and the baseline."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evalpipe.core.dataset import Dataset
from evalpipe.core.errors import RowError, UsageError, at, suggest
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import Field
from evalpipe.core.mapping import Binding
from evalpipe.core.paths import RowPath, steps_in
from evalpipe.core.target import Target
from evalpipe.engine.pipeline import Pipeline
from evalpipe.engine.planning.edges import evaluator_of, known_metrics
from evalpipe.engine.samples import Samples
from evalpipe.llm.model import Model
from evalpipe.llm.session import JUDGE
from evalpipe.results.baseline import Baseline
from evalpipe.results.gates import Gate
from evalpipe.results.metric import can_compare
from evalpipe.targets.conversations.target import ConversationTarget


def check_names(evaluators: Sequence[Evaluator], own_stages: Sequence[str]) -> None:
    seen = set(own_stages)
    for evaluator in evaluators:
        if (name := evaluator.name) in seen:
            fault = "is the name of a stage" if name in own_stages else "names two evaluators"
            raise UsageError(f'"{name}" {fault}. Give it another name.', ("evaluators", name))
        seen.add(name)


def check_refresh(refresh: bool | Sequence[str], stages: Sequence[str]) -> None:
    for name in () if isinstance(refresh, bool) else refresh:
        if name not in stages:
            raise UsageError(f'There is no stage "{name}" to refresh.{suggest(name, stages)}')


def check_models(stage: str, models: Sequence[Model], pipeline: Pipeline) -> None:
    """Each of a stage's models must be fit to call.

    Their clients are made here, so that `target.env` has no say in where a judge's requests go.
    """
    for model in models:
        own: tuple[str, ...]
        own = ("target",) if stage == "target" else ("evaluators", stage, "params", "model")
        keys = {pipeline.model: ("model",), JUDGE: ("judge",)}
        subject = "the target" if stage == "target" else f'evaluator "{stage}"'
        simulator = getattr(pipeline.target, "simulator", None) if stage == "target" else None
        if simulator and model is simulator.model:
            if model.name == JUDGE and JUDGE not in pipeline.session.models:
                message = "The simulated user needs a model. Set `conversation.model`, or `judge`."
                raise UsageError(message, ("conversation", "user"))
            own = ("conversation", "model")
            subject = "the simulated user"
        with at(*keys.get(model.name, own), subject=subject):
            model.client(pipeline.session)


def check_frame_function(fields: Sequence[Field], params: Mapping[str, Any]) -> None:
    missing = [field.name for field in fields[1:] if field.required and field.name not in params]
    if missing or not fields:
        raise UsageError("has a scope in which it takes one argument, the DataFrame.", ("scope",))


def misfit(binding: Binding, name: str, reason: str, things: str) -> UsageError:
    """The error for an input that none of the rows or outputs can fill."""
    source = binding.sources[name]
    key = ("inputs", name)
    if not isinstance(source, RowPath):
        return UsageError(
            f'maps "{name}" with a function that fails on every {things}: {reason}', key
        )
    if not reason.startswith(f'"{name}" got'):
        return UsageError(f'reads "{source.text}", which no {things} has. {reason}', key)
    hint = (
        f" Map a part of it: inputs: {{{name}: {source.text}.KEY}}." if "a dict" in reason else ""
    )
    return UsageError(f"fits no {things}: {reason}.{hint}", key)


def check_fit(binding: Binding, samples: Samples, names: Sequence[str]) -> None:
    """Each of these inputs must be there, and of a usable type, in at least one row."""
    reasons = dict.fromkeys(names, "")
    sizes = iter([16, 256])
    for batch in samples.batches(lambda: next(sizes, 4096), binding.only(names).columns):
        arguments = binding.only(list(reasons)).arguments(batch)
        reasons = {
            name: reason or next(iter(arguments.misfits[name].values()))
            for name, reason in reasons.items()
            if len(arguments.misfits.get(name, ())) == arguments.size
        }
        if not reasons:
            return
    for name, reason in reasons.items():
        raise misfit(binding, name, reason, "row")


def check_every_row(
    binding: Binding, samples: Samples, checks: Mapping[str, Callable[[Any], object]]
) -> None:
    """A script, a history or an image that can't be sent is found before anything is paid for."""
    if not (names := [name for name in checks if name in binding.sources]):
        return
    checked = binding.only(names)
    for batch in replace(samples, trials=1).batches(lambda: 4096, checked.columns):
        for name, cells in checked.arguments(batch).raw.items():
            for row_id, cell in zip(batch["row_id"], cells, strict=True):
                try:
                    checks[name](cell)
                except RowError as error:
                    source = getattr(binding.sources[name], "text", name)
                    raise UsageError(f'can\'t use "{source}" of row {row_id}: {error}.') from None


def cells_of(binding: Binding, name: str, samples: Samples) -> Iterator[Any]:
    """What each row has for one input."""
    own = binding.only([name])
    for batch in samples.batches(lambda: 4096, own.columns):
        yield from own.arguments(batch).raw[name]


def check_not_nested(binding: Binding, dataset: Dataset) -> None:
    """A path through the questions inside a row would score them all as one."""
    inside, _ = steps_in(f".{dataset.nested}")
    for name, path in binding.sources.items():
        if dataset.nested and isinstance(path, RowPath):
            steps = [path.column, *path.steps]
            if steps[: len(inside)] == inside or (path.rest and path.column == inside[0]):
                message = (
                    f'reads "{path.text}", which is many questions in one row. {dataset.advice}'
                )
                raise UsageError(message, ("inputs", name))


def check_has_state(evaluator: Evaluator, target: Target | None) -> None:
    is_unmapped = evaluator.builtin == "state_match" and "state" not in evaluator.inputs
    if is_unmapped and target and not getattr(target, "environment", None):
        raise UsageError(
            "needs the state that the target leaves. Set `target.environment` to one that has a "
            "method state(), or map it: inputs: {state: output.KEY}."
        )


def check_conversation_paths(evaluator: Evaluator, binding: Binding, target: Target | None) -> None:
    """What a conversation's output has is known before there is one."""
    is_streamed = target and getattr(target.fn, "stream", None)
    if evaluator.reads == "messages" and is_streamed and binding.reads("output"):
        raise UsageError("scores tool calls, but only the text of a service's stream is read.")
    if not isinstance(target, ConversationTarget):
        if evaluator.each and target and target.kind == "prompt":
            raise UsageError("has `each: turn`, but the spec has no `conversation`.", ("each",))
        return
    for name, path in binding.sources.items():
        if not isinstance(path, RowPath) or path.column != "output" or not path.steps:
            continue
        if (part := str(path.steps[0])) not in target.parts:
            hint = " Set `target.environment`." if part == "state" else suggest(part, target.parts)
            message = f'reads "{path.text}", which the conversation does not have.{hint}'
            raise UsageError(message, ("inputs", name))


def check_gates(
    gates: Mapping[str, Gate], evaluators: Sequence[Evaluator], sequential: bool
) -> dict[str, str]:
    """The evaluator behind each gated metric."""
    owners = {}
    for name in gates:
        if (owner := evaluator_of(name, evaluators)) is None:
            hint = suggest(name, known_metrics(evaluators))
            raise UsageError(
                f'There is a gate on "{name}", but no such metric.{hint}', ("gates", name)
            )
        if owner.builtin and owner.kind == "llm" and not owner.bounds:
            message = (
                f'"{name}" has labels and no scores. Give them some: choices: {{yes: 1, no: 0}}.'
            )
            raise UsageError(message, ("gates", name))
        drop = gates[name].max_drop
        if drop and owner.bounds and drop > owner.bounds[1] - owner.bounds[0]:
            raise UsageError(
                f'The gate on "{name}" could never fail: max_drop is in the metric\'s own units, '
                f"which run from {owner.bounds[0]:g} to {owner.bounds[1]:g}.",
                ("gates", name, "max_drop"),
            )
        if sequential:
            check_declares_bounds(owner)
        low, high = owner.bounds or (-math.inf, math.inf)
        testable = owner.aggregate[:1] == ("mean",) and high - low < math.inf
        if sequential and not (testable and owner.scope in ("row", "batch")):
            message = f'--until-decided needs the mean of a bounded score, and "{name}" is none.'
            raise UsageError(message, ("gates", name))
        owners[name] = owner.name
    return owners


def check_declares_bounds(evaluator: Evaluator) -> None:
    """Stopping early is sound only if no row that is left out could lie outside the bounds."""
    is_labels = evaluator.builtin and evaluator.kind == "llm"
    if not evaluator.bounds and not is_labels and evaluator.scope in ("row", "batch"):
        raise UsageError(
            f'--until-decided needs a bounded score, and "{evaluator.name}" declares no bounds. '
            "Give it its lowest and highest possible score, such as bounds: [0, 1].",
            ("evaluators", evaluator.name),
        )


def check_baseline(
    pipeline: Pipeline,
    samples: Samples,
    owners: Mapping[str, str],
    identities: Mapping[str, str],
    notes: list[str],
) -> Baseline | None:
    """The baseline, if a gate needs one, once it is known to be comparable."""
    gates = {name: gate for name, gate in pipeline.gates.items() if gate.max_drop is not None}
    if not gates:
        return None
    path = pipeline.baseline
    renew = f"run with baseline=null, then: evalpipe baseline {pipeline.name} {path or 'FILE'}"
    if path is None:
        name = next(iter(gates))
        message = (
            f'The gate on "{name}" has max_drop, but no `baseline` is named. To make one, {renew}'
        )
        raise UsageError(message, ("gates", name, "max_drop"))
    with at("baseline"):
        if not path.is_file():
            raise UsageError(f"There is no baseline {path}. To make it, {renew}")
        baseline = Baseline.read(path)
        paired = len(
            baseline.pair_with(samples.keys(baseline.by_id), baseline.inputs and samples.inputs())
        )
        for name, gate in gates.items():
            if name not in baseline.metrics:
                raise UsageError(f'The baseline has no metric "{name}". To renew it, {renew}')
            stored = baseline.metrics[name].definition.identity
            identity = identities[owners[name]]
            if identity and not can_compare(stored, identity):
                notes.append(
                    f"an earlier release wrote the baseline, so an edit to the evaluator of "
                    f'"{name}" can\'t be checked. The gate still holds. To renew it, {renew}'
                )
            elif identity and stored != identity:
                raise UsageError(
                    f'The evaluator of "{name}" differs from the baseline\'s in its settings, '
                    f"prompt or code, so their scores don't compare. To renew it, {renew}"
                )
            if not paired or paired < gate.min_scored * samples.rows:
                raise UsageError(
                    f"Only {paired} of {samples.rows} rows pair with the baseline's. "
                    f"To renew it, {renew}"
                )
    return baseline
