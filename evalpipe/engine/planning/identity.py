"""An evaluator's identity: what makes it the same evaluator in another run or on another machine.

A baseline gates only the evaluator that wrote it. So the identity covers the evaluator's settings,
its judge, and the source and constants that its own code names, and nothing else of the project.
It plays no part in reuse.
"""

import ast
import dis
import functools
import importlib
import importlib.util
import inspect
import linecache
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from evalpipe.cache import project
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.secrets import scrubbed
from evalpipe.core.values import digest
from evalpipe.llm.model import Model
from evalpipe.llm.session import Session
from evalpipe.results.metric import OF_CODE

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def identity_of(evaluator: Evaluator, session: Session) -> tuple[str, list[Model]]:
    """The identity, and the models that the evaluator is seen to hold."""
    encoder = _Encoder()
    parts = {name: _hashed(encoder.encode(value)) for name, value in _definition(evaluator)}
    models = list(dict.fromkeys([*evaluator.models, *encoder.models]))
    judges = [[each.name, each.params] for each in (model.settings(session) for model in models)]
    identity = digest([sorted(parts.items()), scrubbed(judges)])[:16]
    return OF_CODE + identity if encoder.has_code else identity, models


def with_upstream(identity: str, upstream: Sequence[str]) -> str:
    """The identity of an evaluator that reads others: to redefine them is to redefine it."""
    if not upstream:
        return identity
    has_code = any(each.startswith(OF_CODE) for each in (identity, *upstream))
    return (OF_CODE if has_code else "") + digest([identity, sorted(upstream)])[:16]


def _definition(evaluator: Evaluator) -> Iterator[tuple[str, Any]]:
    yield "inputs", sorted(evaluator.inputs.items())
    yield "reduce", evaluator.reduce
    if evaluator.each:
        yield "each", evaluator.each
    if not evaluator.builtin:
        yield "function", (evaluator.fn, sorted(evaluator.params.items()))
        return
    prompter = getattr(evaluator.fn, "prompter", None)
    # A judge counts by its model's settings, and a recorded value is a result, not a setting.
    settings = {k: v for k, v in evaluator.settings.items() if k not in ("model", "value")}
    yield "built-in", (evaluator.builtin, sorted(settings.items()))
    yield "prompt", prompter and (prompter.template.text, prompter.function)


def _hashed(value: Any) -> str:
    return digest(scrubbed(value))


class _Encoder:
    """An encoder of values as JSON that is the same on every machine, for baselines to hash."""

    def __init__(self) -> None:
        self.models: list[Model] = []
        self.has_code = False
        self._seen: dict[Any, tuple[Any, str]] = {}
        self._folder = f"{Path.cwd()}{os.sep}"

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return value.replace(self._folder, "")
        if value is None or kind in (bool, int):
            return value
        if kind is float:
            return [repr(value)]
        if kind is tuple:
            return ["tuple", *map(self.encode, value)]
        key = (id(value.__self__), value.__func__) if kind is MethodType else id(value)
        if key not in self._seen:
            self._seen[key] = (value, "cycle")
            self._seen[key] = (value, _hashed(self._describe(value)))
        return self._seen[key][1]

    def _describe(self, value: Any) -> Any:
        if type(value) is list:
            return ["list", *map(self.encode, value)]
        if type(value) in (set, frozenset):
            return ["set", *sorted(digest(self.encode(item)) for item in value)]
        if type(value) is dict:
            return [[self.encode(key), self.encode(item)] for key, item in list(value.items())]
        self.has_code = True
        if isinstance(value, Model):
            self.models.append(value)
            return "a model"
        if isinstance(value, PurePath | Enum | re.Pattern):
            return self.encode(getattr(value, "pattern", None) or str(value))
        if isinstance(value, Evaluator):
            return self.encode(
                (value.builtin or value.fn, dict(value.settings), dict(value.params))
            )
        if isinstance(value, functools.partial):
            return self.encode((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self._function(value.__func__, value.__self__)
        if isinstance(value, FunctionType):
            return self._function(value, None)
        if isinstance(value, ModuleType):
            return value.__name__.partition(".")[0]
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value)

    def _instance(self, value: Any) -> Any:
        attributes = getattr(value, "__dict__", {})
        if "__wrapped__" in attributes or isinstance(value, staticmethod | classmethod):
            return self.encode(value.__wrapped__)
        if isinstance(value, property):
            return self.encode(value.fget)
        if _is_project(type(value)):
            return self.encode((type(value), attributes))
        if type(value).__module__.startswith("evalpipe."):  # our own names are free to change
            return self.encode(list(attributes.values()))
        return type(value).__name__

    def _class(self, kind: type) -> Any:
        if not _is_project(kind):
            return kind.__name__
        members = vars(kind).items()
        written = {k: v for k, v in members if k[0] != "_" or isinstance(v, FunctionType)}
        try:
            source = _shape(ast.parse(textwrap.dedent(inspect.getsource(kind))))
        except (OSError, TypeError, SyntaxError):
            source = None
        return [source, self.encode(kind.__bases__), self.encode(written)]

    def _function(self, fn: Any, owner: Any) -> Any:
        code = getattr(fn, "__code__", None)
        if (
            code is None
            or project.is_library(code.co_filename)
            or "__create_fn__" in code.co_qualname
        ):
            return [fn.__name__, self.encode(getattr(fn, "__wrapped__", None))]
        tree = _tree(fn.__globals__, code.co_filename)
        nodes = [n for n in ast.walk(tree) if isinstance(n, _FUNCTIONS) and _is_of(n, code)]
        globals_ = {
            name: fn.__globals__[name] for name in _global_names(code) & fn.__globals__.keys()
        }
        scope = globals_ | _closure(fn) | _late_imports(nodes, fn.__globals__)
        if owner is not None and code.co_argcount:
            scope[code.co_varnames[0]] = owner
        if nodes:
            source = [_shape([node.args, node.body]) for node in nodes]
            chains = {chain for node in nodes for chain in _chains(node)}
        else:  # typed into a console, where there is no source
            source = [repr(item) for item in code.co_consts if not isinstance(item, CodeType)]
            source += code.co_names
            chains = {(name,) for name in scope}
        named = [
            self._named(chain, scope, tree, fn) for chain in sorted(chains) if chain[0] in scope
        ]
        return [source, self.encode((fn.__defaults__, fn.__kwdefaults__)), named]

    def _named(self, chain: tuple[str, ...], scope: dict[str, Any], tree: ast.AST, fn: Any) -> Any:
        """What `a.b.c` stands for. Of a module or an object of the project's, only that part."""
        value = scope[chain[0]]
        for name in chain[1:]:
            is_module = isinstance(value, ModuleType) and project.is_project(value)
            if not is_module and not _is_project(value if isinstance(value, type) else type(value)):
                break
            member = inspect.getattr_static(value, name, None)
            is_method = isinstance(member, FunctionType) and not isinstance(
                value, ModuleType | type
            )
            value = MethodType(member, value) if is_method else member
        if value is not scope[chain[0]] or not _is_opaque(value):
            return self.encode(value)
        return self._assignment(chain[0], tree, fn)

    def _assignment(self, name: str, tree: ast.AST, fn: Any) -> Any:
        """A library's object, such as a chain or a client, counts by the lines that made it."""
        if (key := (id(tree), name)) in self._seen:
            return name
        self._seen[key] = (tree, name)
        values = [
            node.value
            for node in getattr(tree, "body", ())
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
            if name in map(ast.unparse, getattr(node, "targets", None) or [node.target])  # type: ignore[union-attr]
        ]
        scope = fn.__globals__
        chains = sorted({chain for node in values for chain in _chains(node) if chain[0] in scope})
        return [_shape(values), [self._named(chain, scope, tree, fn) for chain in chains]]


def _is_project(kind: type) -> bool:
    return project.is_project(sys.modules.get(kind.__module__))


def _is_opaque(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    known = package == "evalpipe" or package in sys.stdlib_module_names
    return not known and not isinstance(value, type) and not _is_project(type(value))


def _tree(scope: dict[str, Any], file: str) -> ast.AST:
    source = project.watched_source(sys.modules.get(scope.get("__name__", "")))
    if source is None:
        linecache.checkcache(file)
    return _parsed(source or "".join(linecache.getlines(file)))


@functools.lru_cache(64)
def _parsed(source: str | bytes) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook's cell with a magic in it
        return ast.parse("")


def _is_of(node: Any, code: CodeType) -> bool:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return bool(first == code.co_firstlineno) and getattr(node, "name", "<lambda>") == code.co_name


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return names.union(*map(_global_names, inner))


def _closure(fn: FunctionType) -> dict[str, Any]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if "empty>" not in repr(cell)}


def _late_imports(nodes: list[Any], scope: dict[str, Any]) -> dict[str, Any]:
    """What the function imports from the project when it is called."""
    found: dict[str, Any] = {}
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = ["." if node.level else node.module or ""]
        else:
            continue
        try:
            if all(map(_is_project_name, modules)):
                exec(ast.unparse(node), dict(scope), found)
        except Exception:  # the function will meet the same error, and may handle it
            continue
    return found


def _is_project_name(module: str) -> bool:
    if module == ".":
        return True
    spec = importlib.util.find_spec(module.partition(".")[0])
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    return (
        bool(place) and place not in ("built-in", "frozen") and not project.is_library(str(place))
    )


def _chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Each name that the code reads, with the attributes that follow it."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *attributes)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _chains(child)


def _shape(node: Any) -> Any:
    """A syntax tree without comments or layout, the same under every version of Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        parts = [[name, _shape(part)] for name, part in ast.iter_fields(node) if part]
        return [type(node).__name__, *parts]
    return [_shape(item) for item in node] if isinstance(node, list) else node
