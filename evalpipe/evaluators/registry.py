"""Built-ins by name. Each module registers its members when it is imported."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from evalpipe.core.errors import UsageError, at, suggest
from evalpipe.core.evaluator import Evaluator, Scope
from evalpipe.core.fields import Field, checked_params, fields_of

F = TypeVar("F", bound=Callable[..., Any])

FAMILIES = (
    "matching", "overlap", "structure", "retrieval", "classification", "agents", "measured",
    "judges", "embeddings",
)  # fmt: skip
_MODULES = (
    "text.matching", "text.choices", "text.overlap", "structure", "agents", "retrieval",
    "classification", "measured", "judges.catalog", "embeddings",
)  # fmt: skip
OPTIONS = ("name", "inputs", "each", "aggregate", "reduce", "direction", "version", "depends_on")
"""What every evaluator takes beside its own params."""


@dataclass(frozen=True)
class Builtin:
    """How to make a built-in from its params, and what the reference says of it."""

    name: str
    make: Callable[..., Evaluator]
    params: tuple[Field, ...]
    defaults: dict[str, Any]
    doc: str
    family: str


_BUILTINS: dict[str, Builtin] = {}


@dataclass(frozen=True)
class Family:
    """A group of built-ins, as the reference lists them. Each module declares its own."""

    name: str

    def register(
        self,
        name: str,
        make: Callable[..., Evaluator],
        like: Callable[..., Any],
        doc: str | None = None,
    ) -> None:
        """Add a built-in. It has the docstring of `like`, and its keyword-only arguments."""
        keywords = {
            key: parameter.default
            for key, parameter in inspect.signature(like).parameters.items()
            if parameter.kind == parameter.KEYWORD_ONLY
        }
        params = tuple(field for field in fields_of(like) if field.name in keywords)
        defaults = {field.name: keywords[field.name] for field in params if not field.required}
        doc = doc or inspect.getdoc(like) or ""
        _BUILTINS[name] = Builtin(name, make, params, defaults, doc, self.name)

    def factory(self, make: F) -> F:
        """Register a function from keyword-only params to an Evaluator, under its own name."""
        self.register(make.__name__, make, make)
        return make

    def metric(self, scope: Scope = "row", **options: Any) -> Callable[[F], F]:
        """Register a code metric. Its keyword-only arguments are params, and the others inputs.

        Unless `options` say otherwise it is cheap, gives one score, and that lies in 0..1.
        """

        def decorate(fn: F) -> F:
            def make(**params: Any) -> Evaluator:
                return code_metric(fn, params, scope, **options)

            self.register(fn.__name__, make, fn)
            return fn

        return decorate


def code_metric(
    fn: Callable[..., Any], params: dict[str, Any], scope: Scope = "row", **options: Any
) -> Evaluator:
    """The Evaluator of a function written as `metric` describes."""
    parameters = inspect.signature(fn).parameters
    inputs = tuple(
        field
        for field in fields_of(fn, columnar=scope != "row")
        if parameters[field.name].kind != inspect.Parameter.KEYWORD_ONLY
    )
    options = {"cheap": True, "bounds": (0.0, 1.0), "scores": (), **options}
    return Evaluator(fn, fn.__name__, inputs, scope, params=params, **options)


@cache
def builtins() -> dict[str, Builtin]:
    """Every built-in, by name."""
    for module in _MODULES:
        importlib.import_module(f"evalpipe.evaluators.{module}")
    return _BUILTINS


def make_builtin(name: str, params: dict[str, Any]) -> Evaluator:
    """The built-in of this name, with checked params."""
    if name not in builtins():
        hint = suggest(name, builtins())
        message = f'names "{name}", which is no built-in.{hint} Your own is module:function.'
        raise UsageError(message, ("use",))
    entry = builtins()[name]
    given = {key: value for key, value in params.items() if value is not None}
    own = {field.name for field in entry.params}
    checked = checked_params(entry.params, {k: v for k, v in given.items() if k in own})
    if missing := [p.name for p in entry.params if p.required and p.name not in given]:
        checked_params(entry.params, given)  # a misspelt param is the likelier fault
        raise UsageError(f'needs the param "{missing[0]}".', ("params",))
    made = entry.make(**checked)
    inputs = made.fields if made.scope == "row" else ()  # an input may be the same for every row
    fixed = checked_params((*entry.params, *inputs), {k: given[k] for k in given if k not in own})
    params = {**made.params, **fixed}
    reads = made.reads or ("transcript" if made.templates else "reply")
    return replace(made, name=name, builtin=name, settings=given, params=params, reads=reads)


def builtin(name: str, /, **params: Any) -> Evaluator:
    """A built-in evaluator, as `evalpipe evaluators` lists them.

    Beside its own params it takes name, inputs, each, aggregate, reduce, direction, version and
    depends_on.
    """
    options = {key: params.pop(key) for key in OPTIONS if key in params}
    with at(subject=f'evaluator "{options.get("name", name)}"'):
        return make_builtin(name, params).with_options(**options)
