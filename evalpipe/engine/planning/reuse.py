"""Decides whether a stage's results are reused, and under which fingerprint.

evalpipe knows all that a prompt, a judge or a service is sent, so their results are reused. Nobody
can know what a user's function will do, so it runs every time unless it has a `version`.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any

import msgspec

from evalpipe.cache import project
from evalpipe.cache.fingerprint import Fingerprint, declared_parts, own_code, project_parts
from evalpipe.cache.states import state_of
from evalpipe.core.call import Freshness
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.mapping import Binding
from evalpipe.core.secrets import without_credentials
from evalpipe.core.target import Target
from evalpipe.core.values import digest
from evalpipe.engine.environment import variables
from evalpipe.engine.pipeline import TARGET, Pipeline
from evalpipe.engine.plan import Reuse
from evalpipe.llm.model import Model
from evalpipe.llm.settings import ModelSettings
from evalpipe.targets.conversations.target import ConversationTarget


def reuse_of(work: Target | Evaluator, binding: Binding, pipeline: Pipeline) -> Reuse:
    name = getattr(work, "name", TARGET)
    parts = declared_parts(work.depends_on) | {
        "version": digest(None if work.version is None else str(work.version)),
        "the inputs": digest([sorted(binding.sources), work.scope]),
    }
    if isinstance(work, Evaluator) and work.builtin:
        settings = {key: value for key, value in work.settings.items() if key != "model"}
        parts["the evaluator"] = _hash_of([work.builtin, settings])
    if isinstance(work, Evaluator) and work.each:
        parts["each"] = work.each
    if isinstance(work, ConversationTarget):
        return _of_conversation(work, parts, pipeline)
    if work.runs_user_code:
        return _of_function(name, work, parts, pipeline)
    return _of_requests(name, work, parts, pipeline)


def _of_requests(
    name: str, work: Target | Evaluator, parts: dict[str, str], pipeline: Pipeline
) -> Reuse:
    hints = {
        f"file:{project.relative(path)}": state_of(f"file:{path}")
        for path in pipeline.files.get(name, ())
    }
    parts |= {f"param {key}": _hash_of(value) for key, value in work.params.items()}
    if isinstance(work, Target) and work.kind == "http":
        parts["the request"] = digest(work.fn.identity)  # type: ignore[attr-defined]
        live = "it is a service over HTTP" if work.version is None else None
        return Reuse(Fingerprint(parts, live), is_cached=True)
    models = [model.settings(pipeline.session) for model in work.models]
    parts["the prompt"] = digest(getattr(work.fn, "identity", [t.text for t in work.templates]))
    parts["the model"] = digest(list(map(_model_hash, models)))
    parts["evalpipe"] = own_code()
    live = next(filter(None, (model.live for model in models)), None)
    fingerprint = Fingerprint(parts, live if work.version is None else None, hints)
    # An image can change under the same path, so each request is made and then looked up.
    reads_more = getattr(work.fn, "has_images", False) or any(m.reads_remotely for m in models)
    return Reuse(fingerprint, is_cached=not reads_more)


def _of_conversation(work: ConversationTarget, parts: dict[str, str], pipeline: Pipeline) -> Reuse:
    """As for its agent, and also only while the user and the environment are the same."""
    paths = {name: path.text for name, path in work.turn_inputs.items()}
    parts["the conversation"] = digest([work.max_turns, paths, own_code()])
    if work.environment:
        parts["the environment"] = _hash_of(_description(work.environment))
    user = work.simulator and work.simulator.model.settings(pipeline.session)
    if work.simulator and user:
        parts["the simulated user"] = digest([work.simulator.template.text, _model_hash(user)])
    if work.kind != "run_fn":
        reuse = _of_requests(TARGET, work, parts, pipeline)
    if work.runs_user_code:
        reuse = _of_function(TARGET, work, parts, pipeline)
    if not work.simulator or not user:
        return reuse
    live = reuse.fingerprint.live or (user.live if work.version is None else None)
    is_fresh = user.reads_remotely or work.simulator.freshness is not Freshness.ANY
    is_cached = reuse.is_cached and not is_fresh
    return replace(reuse, fingerprint=replace(reuse.fingerprint, live=live), is_cached=is_cached)


def _of_function(
    name: str, work: Target | Evaluator, parts: dict[str, str], pipeline: Pipeline
) -> Reuse:
    fn = user_function(work)
    env = pipeline.env
    with variables(env):
        parts |= project_parts()
    parts |= {f"target.env.{key}": digest(value) for key, value in env.items()}
    parts |= {f"model {key}": _model_hash(each) for key, each in pipeline.session.models.items()}
    parts["the function"] = _hash_of(_description(fn))
    if work.version is None:
        parts |= {f"param {key}": _hash_of(value) for key, value in work.params.items()}
        return Reuse(Fingerprint(parts), is_cached=False)
    why_not = None if _has_source(fn) else "it has no source file in which an edit would show"
    for key, value in work.params.items():
        try:
            parts[f"param {key}"] = _hash_of(value, by_content=True)
        except Exception:
            why_not = f'its param "{key}" can\'t be hashed'
    note = why_not and f"{name} runs every time despite its `version`, because {why_not}"
    return Reuse(Fingerprint(parts), is_cached=not why_not, note=note)


def user_function(work: Target | Evaluator) -> Any:
    """The user's function in a stage: the stage's, an environment or a `completion_function`."""
    if isinstance(work, ConversationTarget) and work.kind != "run_fn":
        return work.environment
    prompter = getattr(work.fn, "prompter", None)
    return prompter.function if prompter else work.fn


def _model_hash(settings: ModelSettings) -> str:
    return digest([settings.identity, settings.price])


def _hash_of(value: Any, by_content: bool = False) -> str:
    """A hash of real values. An object counts by its type, or `by_content` by its pickle."""

    def stand_in(item: Any) -> Any:
        if isinstance(item, Model):
            return [item.name, without_credentials(item.options)]
        if by_content:
            import joblib

            return joblib.hash(item)
        return getattr(item, "__qualname__", type(item).__qualname__)

    try:
        return digest(msgspec.json.encode(value, enc_hook=stand_in))
    except (TypeError, ValueError, RecursionError):  # keys that JSON has no place for
        return digest(repr(value))


def _description(fn: Any) -> Any:
    """Which function it is, with the plain values that are bound to it."""
    if isinstance(fn, functools.partial):
        return [_description(fn.func), _plain([*fn.args, *fn.keywords.items()])]
    owner = getattr(fn, "__self__", fn)
    attributes = _plain(list(getattr(owner, "__dict__", {}).items()))
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if code is None:
        return [type(fn).__qualname__, attributes]
    cells = [cell for cell in getattr(fn, "__closure__", None) or () if "empty>" not in repr(cell)]
    bound = _plain([cell.cell_contents for cell in cells])
    place = [getattr(fn, "__module__", None), code.co_qualname]
    return [place, code.co_code, _plain(list(code.co_consts)), code.co_names, attributes, bound]


def _plain(values: list[Any]) -> list[Any]:
    """Those that are texts or numbers, alone or in a pair with their name."""
    scalars = (str, int, float, bool)
    return [v for v in values if type(v[-1] if type(v) is tuple and v else v) in scalars]


def _has_source(fn: Callable[..., Any]) -> bool:
    """Whether it is written in a file, or made by one. In a notebook it is neither."""
    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, FunctionType):
        code = getattr(inspect.unwrap(owner), "__code__", None)
        return code is not None and Path(code.co_filename).is_file()
    if hasattr(sys.modules["__main__"], "__file__"):  # a script or the command made the object
        return not isinstance(fn, functools.partial) or _has_source(fn.func)
    modules = [*project.loaded_modules(), sys.modules.get(getattr(fn, "__module__", ""))]
    in_files = (module for module in modules if hasattr(module, "__file__"))
    return any(item is owner for module in in_files for item in vars(module).values())


def named_models(
    work: Target | Evaluator, known: Mapping[str, Any], model: str | None
) -> list[Model]:
    """The `ep.Model`s that a user's function is seen to name, to check before the run."""
    fn = inspect.unwrap(getattr(user_function(work), "func", user_function(work)))
    scope = getattr(fn, "__globals__", {})
    code = getattr(fn, "__code__", None)
    names = code.co_names if code else ()
    held = [*work.params.values(), *(scope[name] for name in names if name in scope)]
    found = [value for value in held if isinstance(value, Model)]
    if code and "Model" in names:
        texts = {value for value in (*held, *code.co_consts) if isinstance(value, str)}
        found += [Model(name) for name in texts if name in known or (name == model and "/" in name)]
    return found
