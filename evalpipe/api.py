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
from evalpipe.results.run import Run
from evalpipe.results.store import Outputs
from evalpipe.results.sweep import Comparisons, Sweep, compared

if TYPE_CHECKING:
    import pandas as pd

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
    return _evaluate(data, _as_collection(evaluators), run_fn, settings, Caller())


async def aevaluate(
    data: Any,
    evaluators: Sequence[Any] | Mapping[str, Any],
    run_fn: Callable[..., Any] | None = None,
    **settings: Any,
) -> Run:
    """`evaluate` for async code. Your async functions run on your own loop."""
    caller = Caller(asyncio.get_running_loop())
    try:
        return await asyncio.to_thread(
            _evaluate, data, _as_collection(evaluators), run_fn, settings, caller
        )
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
    chosen = _pop_options(options)
    if options:
        name = next(iter(options))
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
    return compared(runs, strict=True).comparisons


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
    if not outputs and found.path:
        outputs = found.path.parent.parent
    other = against if against is None or isinstance(against, str) else load(against, outputs)
    return calibration.calibrate(found, metric, labels, other, mapping, outputs)


def _as_collection(evaluators: Any) -> Any:
    """The evaluators as a list or a dict, however they were given."""
    if isinstance(evaluators, set):
        evaluators = sorted(evaluators, key=str)
    if not evaluators:
        raise UsageError("There are no evaluators, so nothing would be scored.")
    if isinstance(evaluators, Mapping):
        return dict(evaluators)
    return list(evaluators) if isinstance(evaluators, list | tuple) else [evaluators]


def _pop_options(settings: dict[str, Any]) -> Options:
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
    options = _pop_options(settings)
    load_environment()
    document = _document(data, evaluators, run_fn, settings)
    stored = rewritten(document, _storable)
    interpolation.remember_secrets(stored)
    spec = forms.validated(document)
    stored = interpolation.masked(stored)
    identity = [spec.name, stored.get("target"), list(spec.evaluators)]
    with Command(options, identity, caller) as command:
        pipeline = Builder(Names(Path()), command).pipeline(spec, spec=stored)
        (result,) = execute([plan(pipeline, command)], command)
    if hasattr(data, "iloc") and hasattr(data, "columns") and not options.until_decided:
        result.frame = data.copy()
    return result


def _document(data: Any, evaluators: Any, run_fn: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The spec that the call amounts to."""
    document = {"dataset": _dataset(data), "evaluators": evaluators}
    if run_fn is not None:
        settings = settings | {"run_fn": run_fn}
    for name, value in settings.items():
        if isinstance(value, Model):
            value = {"name": value.name, **value.options}
        if name in TargetSpec.fields_by_key() or name in ExecutionSettings.model_fields:
            block = "target" if name in TargetSpec.fields_by_key() else "execution"
            document[block] = document.get(block, {}) | {name: value}
        else:
            document[name] = str(value) if isinstance(value, Path) else value
    return forms.with_named_models(forms.expanded(document))


def _dataset(data: Any) -> dict[str, Any]:
    """The spec's `dataset`. A dict of lists is a table's columns, and any other is that block."""
    if isinstance(data, Run):
        return {"run": data}
    if isinstance(data, str | Path):
        return {"path": str(data)}
    if isinstance(data, dict) and not all(isinstance(value, list) for value in data.values()):
        return data
    return {"rows": data}


def _storable(key: Key, value: Any) -> Any:
    """A value as spec.yaml holds it, where a Python object is there by its name."""
    if key == ("dataset", "rows"):
        return "given in Python"
    if value is None or isinstance(value, str | int | float | list | dict):
        return value
    if isinstance(value, Run):
        return value.id
    if getattr(value, "builtin", None):
        return value.builtin
    value = getattr(value, "fn", value)
    name = getattr(value, "__qualname__", type(value).__name__)
    return f"{getattr(value, '__module__', '')}:{name}"
