"""Walks from a function to all the project code and data that it can reach.

The walk is over the objects in memory, so what is hashed is what runs, in a notebook too.
"""

import ast
import copyreg
import functools
import importlib
import importlib.util
import io
import os
import random
import re
import sys
from collections.abc import Hashable, Mapping
from contextvars import Context, ContextVar
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

from evalpipe.cache import code, project
from evalpipe.cache.reads import watch
from evalpipe.core.secrets import scrubbed
from evalpipe.core.values import digest
from evalpipe.llm.model import Model

SAFE_PACKAGES = frozenset(
    """annotated_types attr attrs dateutil dotenv jinja2 jsonschema markupsafe msgspec numpy
    openinference opentelemetry orjson pydantic pydantic_core rank_bm25 rapidfuzz regex rich
    rouge_score sacrebleu scipy sklearn tenacity tqdm typing_extensions yaml""".split()  # noqa: SIM905
)
"""Known to read files and sockets only through Python, where they are seen."""

_INERT = frozenset(
    """_abc _asyncio _contextvars _thread _weakrefset asyncio concurrent logging opentelemetry
    threading weakref""".split()  # noqa: SIM905
)
_CLASS_NOISE = re.compile(r"__(dict|weakref|module|firstlineno|signature|slotnames)__|__pydantic_")
_LRU = type(functools.cache(len))


class Reach:
    """`parts` has a hash for each function, class and global. `sources` has the same from source
    text, for comparing across machines. `unseen` lists the objects that could not be hashed."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.sources: dict[str, str] = {}
        self.names: set[str] = set()
        self.builtins: set[str] = set()
        self.texts: set[str] = set()
        self.packages: set[str] = set()
        self.own_files: set[str] = set()
        self.modules: dict[str, ModuleType] = {}
        self.models: list[Model] = []
        self.keepers: set[Hashable] = set()
        self.memoised: list[Any] = []
        self.unseen: list[str] = []
        self._tokens: dict[int, tuple[Any, str, list[str]]] = {}
        self._set_up: set[tuple[str, bool]] = set()
        self._root = os.getcwd()  # noqa: PTH109

    def add(self, label: str, value: Any, scope: dict[str, Any] | None = None) -> None:
        """Hash a value as the part `label`. `scope` is the module whose global it is."""
        if label in self.parts:
            return
        self.parts[label], before = "", len(self.unseen)
        try:
            token = self.token(value, is_top=True)
        except RecursionError:
            token = self._unseen(value)
        self._record(label, token)
        if scope is not None and len(self.unseen) > before:
            # The statements that built it, and what they read, can stand for what can't be hashed.
            holders = project.holders_of(value)
            if holders and all(map(project.is_fresh, holders)):
                del self.unseen[before:]
                for module in holders:
                    self._setup(module, whole=True)

    def token(self, value: Any, is_top: bool = False) -> Any:
        """A JSON-like stand-in for a value."""
        kind = type(value)
        if kind is str:
            self.texts.add(value)
            return value.replace(self._root + os.sep, "")
        if value is None or kind in (bool, int):
            return value
        if kind is float:
            return [repr(value)]
        if kind in (bytes, bytearray):
            return [xxhash.xxh3_128_hexdigest(value)]
        if kind in (tuple, frozenset):
            return self._describe(value)
        if kind is FunctionType and not is_top:  # behind a decorator or on an object
            self.keepers.add(value.__code__)
        if id(value) in self._tokens:
            self.unseen += self._tokens[id(value)][2]
        else:
            self._tokens[id(value)], before = (value, "cycle", []), len(self.unseen)
            described = digest(scrubbed(self._describe(value)))
            self._tokens[id(value)] = (value, described, self.unseen[before : before + 1])
        return self._tokens[id(value)][1]

    def _record(self, label: str, token: Any) -> None:
        self.parts[label] = self.sources[label] = digest(scrubbed(token))

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return [kind.__name__, *map(self.token, value)]
        if kind in (set, frozenset):
            return ["set", *sorted(digest(self.token(item)) for item in value)]
        if kind in (dict, MappingProxyType):
            return [[self.token(key), self.token(item)] for key, item in list(value.items())]
        if issubclass(kind, ModuleType):
            return self._module(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if kind is _LRU:
            self.memoised.append(value)
            return self.token(value.__wrapped__)
        if kind in (MethodType, BuiltinFunctionType):
            return self._bound(value)
        if kind in (staticmethod, classmethod, property, functools.cached_property):
            slots = ("__func__", "fget", "fset", "func")
            return [self.token(getattr(value, slot, None)) for slot in slots]
        return self._instance(value)

    def _bound(self, method: Any) -> Any:
        owner = method.__self__
        if owner is getattr(random.random, "__self__", None):  # `from random import choice`
            return method.__name__
        self.names.add(method.__name__)
        return [self.token(owner), self.token(getattr(method, "__func__", method.__name__))]

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if kind is Model:
            self.models.append(value)
            return "model"
        if value is os.environ:
            self.names.add("environ")
            return "environ"
        if isinstance(value, PurePath):
            self.texts.add(str(value))
            return project.relative(value) if value.is_absolute() else str(value)
        if kind is random.Random:  # its state is new in each process, unless its source seeds it
            return self._unseen(value)
        if kind is ContextVar:
            return self.token(Context().run(_default_of, value))
        if package in _INERT or (isinstance(value, io.IOBase) and _only_writes(value)):
            return kind.__name__
        token, from_library = self.token(kind), not project.is_project(_module_of(kind))
        if from_library and package not in (*SAFE_PACKAGES, *sys.stdlib_module_names, "evalpipe"):
            return self._unseen(value)
        try:
            reducer: Any = copyreg.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(recipe, str):
                return [token, recipe, self.token(getattr(value, "__wrapped__", None))]
            items = [list(more or ()) for more in recipe[3:5]]
        except Exception:
            return [token, self._unseen(value)]
        return [token, self.token((*recipe[1:3], *items))]

    def _unseen(self, value: Any) -> str:
        self.unseen.append(name := f"{type(value).__module__}.{type(value).__name__}")
        return name

    def _library(self, module: str) -> None:
        self.names.update(module.split("."))
        package = module.partition(".")[0]
        if package == "evalpipe":
            self.own_files.add(getattr(sys.modules.get(module), "__file__", None) or "")
        elif package and package not in sys.stdlib_module_names:
            self.packages.add(package)

    def _module(self, module: ModuleType) -> str:
        if not project.is_project(module):
            self._library(module.__name__)
            return module.__name__
        for name in [name for name in vars(module) if not name.startswith("__")]:
            self._global(vars(module), [name])
        return module.__name__

    def _class(self, kind: type) -> Any:
        label = f"{kind.__module__}.{kind.__qualname__}"
        if not project.is_project(module := _module_of(kind)):
            self._library(kind.__module__)
            self.names.add(kind.__name__)
            return label
        self._annotations(getattr(kind, "__annotations__", {}), vars(module))
        members = {name: item for name, item in vars(kind).items() if not _CLASS_NOISE.match(name)}
        declared = [
            [
                name,
                _without_addresses([f.metadata, f.alias, f.description, f.annotation]),
                self.token((f.default, f.default_factory)),
            ]
            for name, f in getattr(kind, "__pydantic_fields__", {}).items()
        ]
        label = self._free(label)
        self._record(label, [self.token(kind.__bases__), self.token(members), declared])
        # What dataclasses, enums and the like add to a class differs between versions of Python.
        written = {name: item for name, item in members.items() if not name.startswith("_")}
        self.sources[label] = digest(scrubbed([self.token(written), declared]))
        return label

    def _function(self, fn: FunctionType) -> Any:
        scope, body = fn.__globals__, fn.__code__
        label = f"{scope.get('__name__')}.{body.co_qualname}"
        cells = tuple(_contents(cell) for cell in fn.__closure__ or ())
        if project.is_library(body.co_filename):
            self._library(scope.get("__name__", ""))
            self.names.add(fn.__name__)
            wraps = "<locals>" in body.co_qualname
            return [label, self.token((cells, vars(fn)))] if wraps else label
        label, uses = self._free(label), code.uses_of(body)
        self.names |= uses.names
        self.texts |= uses.texts
        read = [self._global(scope, chain) for chain in uses.chains]
        if uses.stores or cells or any(map(_can_change, read)):
            self.keepers.add(body)
        for name, level, taken in uses.imports:
            self._import(name, level, taken, scope)
        self._setup(
            sys.modules.get(scope.get("__name__", ""), sys.modules["__main__"]), whole=False
        )
        types = self._annotations(fn.__annotations__, scope)
        held = self.token((fn.__defaults__, fn.__kwdefaults__, cells, vars(fn), fn.__doc__))
        self._record(label, [uses.steps, held, types])
        if source := code.source_digest(body):
            self.sources[label] = digest([source, held if cells else None])
        elif body.co_filename == "<string>":  # written by a dataclass or the like
            del self.sources[label]
        else:
            self.sources[label] = digest(
                [sorted(uses.names), sorted(uses.texts), held, _numbers(fn)]
            )
        return label

    def _free(self, label: str) -> str:
        """A label that no other lambda or closure of the same name has."""
        label = f"{label}()"
        while label in self.parts:
            label += "'"
        self.parts[label] = ""
        return label

    def _annotations(self, annotations: Mapping[str, Any], scope: dict[str, Any]) -> list[str]:
        """Types convert values, so the project's own count. Naming a library's is not using it."""
        texts = list(map(_without_addresses, annotations.values()))
        for name in re.findall(r"\w+", " ".join(texts)):
            if isinstance(kind := scope.get(name), type) and project.is_project(_module_of(kind)):
                self._global(scope, [name])
        return texts

    def _global(self, scope: dict[str, Any], chain: list[str]) -> Any:
        name, *attributes = chain
        if name not in scope:
            self.builtins.add(name)
            return self._global(scope, ["__getattr__"]) if "__getattr__" in scope else None
        value = scope[name]
        if attributes and isinstance(value, ModuleType) and project.is_project(value):
            self._setup(value, whole=False)
            self._record(f"{scope.get('__name__')}.{name}", value.__name__)
            return self._global(vars(value), attributes)
        self.add(f"{scope.get('__name__')}.{name}", value, scope)
        return value

    def _import(self, name: str, level: int, taken: tuple[str, ...], scope: dict[str, Any]) -> None:
        try:
            name = importlib.util.resolve_name("." * level + name, scope.get("__package__"))
            spec = importlib.util.find_spec(name.partition(".")[0])
            place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
            if not place or place in ("built-in", "frozen") or project.is_library(place):
                self._library(name)
                self.names.update(taken)
                return
            watch()
            with project.importing():
                module = __import__(name, fromlist=taken or ("__name__",))
        except Exception:  # the function will meet the same error, and may handle it
            self._record(f"import {name}", "fails")
            return
        self._setup(module, whole=False)
        for attribute in taken:
            self._global(vars(module), [attribute])
        if not taken:
            self.token(module)

    def _setup(self, module: ModuleType, whole: bool) -> None:
        """Add what a module does at import. `whole` takes in all it assigns, names and reads."""
        self.modules[name := module.__name__] = module
        source = project.watched_source(module)
        if source is None or (name, whole) in self._set_up:
            return
        self._set_up.add((name, whole))
        tree = ast.parse(source)
        for imported in code.imported_names(tree, module.__package__):
            if project.is_fresh(other := sys.modules.get(imported)):
                self._setup(other, whole=False)  # type: ignore[arg-type]
        statements = list(code.setup_statements(tree, whole))
        if statements:
            self._record(f"the top level of {name}{' ' * whole}", code.shape(statements))
        if whole:
            self.keepers.add(module.__file__)
            for node in (node for statement in statements for node in ast.walk(statement)):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                    self._global(vars(module), [node.id])
                elif isinstance(node, ast.Attribute) and node.attr in ("environ", "getenv"):
                    self.names.add(node.attr)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    self.texts.add(node.value)


def _without_addresses(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", str(value))


def _module_of(kind: type) -> Any:
    return sys.modules.get(kind.__module__)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _default_of(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None


def _only_writes(file: io.IOBase) -> bool:
    return file.closed or not file.readable()


def _numbers(fn: FunctionType) -> list[Any]:
    return [value for value in fn.__code__.co_consts if isinstance(value, int | float)]


def _can_change(value: Any) -> bool:
    fixed = (str, int, float, bytes, tuple, frozenset, type, PurePath, ModuleType, re.Pattern)
    return not (value is None or callable(value) or isinstance(value, fixed))
