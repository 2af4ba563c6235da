"""A function's inputs, and how a cell becomes the type that one asks for."""

import inspect
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from evalpipe.core.errors import RowError, UsageError, suggest
from evalpipe.core.values import as_text, preview, unpacked

_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Blank(Exception):
    """The cell is empty, and the input's type has no place for that."""


@dataclass(frozen=True)
class Field:
    """One input of a function. `alias` is the column to look for, if not `name`."""

    name: str
    annotation: Any = Any
    required: bool = True
    description: str | None = None
    alias: str | None = None
    view: Callable[[Any], Any] | None = None
    """What it makes of a cell that holds a conversation, before that is converted."""
    views_all: bool = False
    """Whether every cell must hold one."""

    @property
    def is_text(self) -> bool:
        """Whether it asks for a text, and takes no list or dict."""
        return str in self._options and set(self._options) <= {str, type(None)}

    def takes_as_is(self, cells: list[Any]) -> bool:
        """Whether no cell needs converting, which is the usual case and quick to see."""
        return self.annotation is Any or self._exact.issuperset(map(type, cells))

    def convert(self, value: Any) -> Any:
        """`value` as this input's type. Raises Blank or RowError where it can't be."""
        if self.annotation is Any or type(value) in self._exact:
            return value
        if value is None or (isinstance(value, str) and not value.strip()):
            if type(None) in self._options:
                return None
            if value is None or not self._wants(_LISTS):
                raise Blank
            value = []
        if self._wants((*_LISTS, dict, abc.Mapping, BaseModel)):
            value = unpacked(value)
            if self._wants(_LISTS) and not isinstance(value, list | dict | tuple | set):
                value = value if str in self._options and isinstance(value, str) else [value]
        elif str in self._options and _reads_as_text(value):
            value = as_text(value)
        try:
            return self.adapter.validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{step}: " for step in problem["loc"])
            got = f"a dict with keys {', '.join(value)}" if isinstance(value, dict) else repr(value)
            message = f"{where}{problem['msg'].removeprefix('Value error, ')}"
            raise RowError(f'"{self.name}" got {preview(got)}. {message}') from None

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        try:
            return TypeAdapter(self.annotation, config=config)
        except PydanticUserError:  # models, dataclasses and TypedDicts bring their own config
            return TypeAdapter(self.annotation)

    @cached_property
    def _options(self) -> tuple[Any, ...]:
        return _options(self.annotation)

    @cached_property
    def _exact(self) -> frozenset[type]:
        if any(
            get_origin(each) is Annotated for each in (self.annotation, *get_args(self.annotation))
        ):
            return frozenset()
        exact = {str, int, float, bool, list, dict, type(None)}.intersection(
            option for option in self._options if isinstance(option, type)
        )
        return frozenset(exact - {str} if self._wants(_LISTS) else exact)

    def _wants(self, kinds: tuple[type, ...]) -> bool:
        origins = [get_origin(option) or option for option in self._options]
        return any(
            origin in kinds or (BaseModel in kinds and _is_record(origin)) for origin in origins
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _options(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(option for member in get_args(annotation) for option in _options(member))
    return (annotation,)


def _is_record(kind: Any) -> bool:
    return any(
        hasattr(kind, mark) for mark in ("model_fields", "__dataclass_fields__", "__total__")
    )


def _reads_as_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [""]
    return not isinstance(value, dict) and all(isinstance(item, str) for item in items)


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:  # some of Python's own, such as str, declare none
        return [inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)]


def fields_of(fn: Callable[..., Any], columnar: bool = False) -> tuple[Field, ...]:
    """The inputs in a signature. A columnar function's `list[str]` is an input of `str`."""
    scope = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__globals__", None)
    scope = scope or getattr(inspect.getmodule(fn), "__dict__", {})
    fields = []
    for parameter in _parameters(fn):
        if parameter.kind in _VARIADIC:
            continue
        annotation = _resolved(parameter.annotation, scope)
        if annotation is Any and type(parameter.default) is bool:
            annotation = bool  # or `rerank: no` would arrive as a text, which is true
        if columnar and parameter.kind != parameter.KEYWORD_ONLY:
            column = _options(annotation)[0]
            if get_origin(column) in _LISTS:
                annotation = get_args(column)[0]
            elif column is list:
                annotation = Any
        notes = [getattr(note, "description", note) for note in get_args(annotation)[1:]]
        described = get_origin(annotation) is Annotated
        description = next((n for n in notes if described and isinstance(n, str)), None)
        required = parameter.default is parameter.empty
        fields.append(Field(parameter.name, annotation, required, description))
    return tuple(fields)


def _resolved(annotation: Any, scope: dict[str, Any]) -> Any:
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, scope)
        except (NameError, AttributeError):  # a name imported only for type checkers
            return Any
    return Any if annotation in (inspect.Parameter.empty, object) else annotation


def fields_of_model(model: type[BaseModel]) -> tuple[Field, ...]:
    """The inputs that a pydantic model declares, with its descriptions and aliases."""
    return tuple(
        Field(name, info.annotation, info.is_required(), info.description, info.alias)
        for name, info in model.model_fields.items()
    )


def takes_any(fn: Callable[..., Any]) -> bool:
    """Whether the function has `**kwargs`."""
    parameters = _parameters(fn)
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def positional_only(fn: Callable[..., Any]) -> tuple[str, ...]:
    """The arguments that can't be given by name."""
    parameters = _parameters(fn)
    return tuple(p.name for p in parameters if p.kind == p.POSITIONAL_ONLY)


def call_with(
    fn: Callable[..., Any], positional: tuple[str, ...], arguments: dict[str, Any]
) -> Any:
    """Call a function with arguments by name, of which the `positional` ones go by position."""
    if not positional:
        return fn(**arguments)
    named = dict(arguments)
    return fn(*[named.pop(name) for name in positional if name in named], **named)


def is_async(fn: Any) -> bool:
    """Whether calling it gives a coroutine or an async stream, as far as its definition shows."""
    fn = getattr(fn, "func", fn)
    kinds = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(is_kind(fn) or is_kind(type(fn).__call__) for is_kind in kinds)


def checked_params(
    fields: tuple[Field, ...], params: Mapping[str, Any], open_ended: bool = False
) -> dict[str, Any]:
    """Fixed arguments, each known to the function and converted to the type that it asks for."""
    by_name = {field.name: field for field in fields}
    checked = dict(params)
    for name, value in params.items():
        if name not in by_name:
            if open_ended:
                continue
            raise UsageError(f'has no param "{name}".{suggest(name, by_name)}', ("params", name))
        try:
            checked[name] = by_name[name].convert(value)
        except Blank:
            checked[name] = value
        except RowError as error:
            raise UsageError(f"param {error}.", ("params", name)) from None
    return checked
