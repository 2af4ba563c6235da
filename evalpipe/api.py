"""The Python entry points."""

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalpipe.config import forms, interpolation
from evalpipe.config.literals import rewritten
from evalpipe.config.loading import command_for, load_plans
from evalpipe.config.names import Names
from evalpipe.config.objects import Builder
from evalpipe.config.spec import TargetSpec
from evalpipe.core.errors import Key, UsageError
from evalpipe.core.fields import is_async
from evalpipe.core.files import outputs_folder
from evalpipe.core.secrets import load_environment
from evalpipe.engine.command import Command
from evalpipe.engine.executors.caller import Caller
from evalpipe.engine.pipeline import ExecutionSettings, Options
from evalpipe.engine.planning.planner import plan
from evalpipe.engine.runner import execute
from evalpipe.llm.model import Model
from evalpipe.results import calibration, store
from evalpipe.results.compare import compare_runs
from evalpipe.results.run import Run
from evalpipe.results.sweep import Comparisons, Sweep

if TYPE_CHECKING:
    import pandas as pd

Outputs = str | Path | None
RunLike = str | Path | Run | Sweep

_OPTIONS = Options.__dataclass_fields__.keys() - {"dry_run"}


def evaluate(
    data: Any,
    evaluators: Sequence[Any] | Mapping[str, Any],
    run_fn: Callable[..., Any] | None = None,
    **settings: Any,
) -> Run:
    """Score a DataFrame, a list of rows or a file, after calling `run_fn` on each row if given.

    `evaluators` holds Evaluators, plain functions and names of built-ins, in a list or by name.
    `settings` are a spec's keys (name, n_trials, conversation, judge, gates, ...), those of
    its `target` (inputs, params, environment, ...) and `execution` (n_jobs, max_cost, ...), and the
    options of `run_spec`. Rows that fail are counted in the result, and raise nothing.
    """
    return _evaluate(data, _some(evaluators), run_fn, settings, Caller())


async def aevaluate(
    data: Any,
    evaluators: Sequence[Any] | Mapping[str, Any],
    run_fn: Callable[..., Any] | None = None,
    **settings: Any,
) -> Run:
    """`evaluate` for async code. Your async functions run on your own loop."""
    caller = Caller(asyncio.get_running_loop())
    try:
        return await asyncio.to_thread(_evaluate, data, _some(evaluators), run_fn, settings, caller)
    except asyncio.CancelledError as cancelled:
        caller.interrupt(cancelled)
        raise


def run(run_fn: Callable[..., Any], inputs: Any, **settings: Any) -> "pd.DataFrame":
    """Call `run_fn` on texts, rows or a DataFrame, as a traced run. Adds the column `output`."""
    return _evaluate(inputs, [], run_fn, settings, Caller()).to_pandas()


def run_spec(path: str | Path, overrides: Sequence[str] = (), **options: Any) -> Sweep:
    """Run a spec file, as `evalpipe run` does. The result has a Run for each.

    `options`: outputs, save, cache, resume, refresh, until_decided, progress and on_result, which
    is called with a dict for each row and trial as soon as it is scored.
    """
    chosen = _options(options)
    for name in options:
        raise UsageError(f'run_spec has no option "{name}". Set a key of the spec by an override.')
    texts = [overrides] if isinstance(overrides, str) else overrides
    with command_for(Path(path), texts, chosen) as command:
        plans, places = load_plans(Path(path), texts, command)
        with places.named():
            return execute(plans, command)


def load(run: RunLike, outputs: Outputs = None) -> Run:
    """A stored run, by its folder, its id, or a spec's name for its latest."""
    return run[-1] if isinstance(run, Sweep) else store.find_run(run, outputs)


def compare(base: RunLike, *candidates: RunLike, outputs: Outputs = None) -> Comparisons:
    """For each candidate and metric: the paired difference, its interval, p and a verdict."""
    if not candidates:
        raise UsageError("compare needs a base and at least one candidate.")
    runs = [load(each, outputs) for each in (base, *candidates)]
    return Sweep(runs, compare_runs(runs)).comparisons


def calibrate(
    run: RunLike,
    metric: str,
    labels: Any,
    outputs: Outputs = None,
    *,
    against: RunLike | None = None,
    mapping: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """How far a metric agrees with people, and with `against` whether better than another does.

    `labels` names a label set or a column, or is a Series or a dict by row id. `mapping` turns
    people's words into the metric's labels or scores. `against` is another metric of the run,
    `RUN:METRIC`, or a run that has a metric of the same name.
    """
    found = load(run, outputs)
    outputs = outputs or (found.path and found.path.parent.parent)
    other = against if against is None or isinstance(against, str) else load(against, outputs)
    return calibration.calibrate(found, metric, labels, other, mapping, outputs)


def _some(evaluators: Any) -> Any:
    if isinstance(evaluators, set):
        evaluators = sorted(evaluators, key=str)
    if not evaluators:
        raise UsageError("There are no evaluators, so nothing would be scored.")
    if isinstance(evaluators, Mapping):
        return dict(evaluators)
    return list(evaluators) if isinstance(evaluators, list | tuple) else [evaluators]


def _options(settings: dict[str, Any]) -> Options:
    """Takes the options out of `settings`."""
    given = {name: settings.pop(name) for name in settings.keys() & _OPTIONS}
    given["outputs"] = outputs_folder(given.get("outputs"))
    given.setdefault("cache", given.get("save", True))
    given.setdefault("progress", sys.stderr.isatty())
    if is_async(given.get("on_result")):
        raise UsageError("on_result should be a plain function, not an async one.")
    if isinstance(given.get("refresh"), str):
        given["refresh"] = [given["refresh"]]
    return Options(**given)


def _evaluate(
    data: Any, evaluators: Any, run_fn: Any, settings: dict[str, Any], caller: Caller
) -> Run:
    options = _options(settings)
    load_environment()
    document = _document(data, evaluators, run_fn, settings)
    stored = rewritten(document, _storable)
    interpolation.remember_secrets(stored)
    spec, stored = forms.validated(document), interpolation.masked(stored)
    with Command(
        options, [spec.name, stored.get("target"), list(spec.evaluators)], caller
    ) as command:
        pipeline = Builder(Names(Path()), command).pipeline(spec, spec=stored)
        (result,) = execute([plan(pipeline, command)], command)
    if hasattr(data, "iloc") and hasattr(data, "columns") and not options.until_decided:
        result.frame = data.copy()
    return result


def _document(data: Any, evaluators: Any, run_fn: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The spec that the call amounts to."""
    if isinstance(data, Run):
        data = {"run": data}
    is_block = isinstance(data, dict) and not all(isinstance(v, list) for v in data.values())
    dataset = (
        data
        if is_block
        else {"path": str(data)}
        if isinstance(data, str | Path)
        else {"rows": data}
    )
    document = {"dataset": dataset, "evaluators": evaluators}
    settings = settings | ({"run_fn": run_fn} if run_fn is not None else {})
    for name, value in settings.items():
        if isinstance(value, Model):
            value = {"name": value.name, **value.options}
        if name in TargetSpec.fields_by_key() or name in ExecutionSettings.model_fields:
            block = "target" if name in TargetSpec.fields_by_key() else "execution"
            document[block] = document.get(block, {}) | {name: value}
        else:
            document[name] = str(value) if isinstance(value, Path) else value
    return forms.with_named_models(forms.expanded(document))


def _storable(key: Key, value: Any) -> Any:
    if key == ("dataset", "rows"):
        return "given in Python"
    if value is None or isinstance(value, str | int | float | list | dict):
        return value
    if isinstance(value, Run):
        return value.id
    if getattr(value, "builtin", None):
        return value.builtin
    value = getattr(value, "fn", value)
    return (
        f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', type(value).__name__)}"
    )
