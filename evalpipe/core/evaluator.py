"""The one Evaluator type."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args, overload

from pydantic import BaseModel

from evalpipe.core.conversation_inputs import for_conversations
from evalpipe.core.errors import RowError, UsageError, at, suggest
from evalpipe.core.fields import (
    Field,
    call_with,
    checked_params,
    fields_of,
    fields_of_model,
    is_async,
    positional_only,
    takes_any,
)
from evalpipe.core.loop import USER, without_loop
from evalpipe.core.mapping import Arguments, Binding, Source, bind
from evalpipe.core.score import (
    Direction,
    Kind,
    RawScores,
    Score,
    column_scores,
    failure,
    listed,
    metric_name,
    to_raw_scores,
)
from evalpipe.core.template import Template
from evalpipe.core.turns import Reads, score_turns, score_turns_in_columns
from evalpipe.core.values import plain, unpacked

Scope = Literal["row", "batch", "frame", "dataset"]
Statistic = str | Callable[[list[float]], float]
"""A reducer or an aggregator: its name, or a function of the scores."""


@dataclass(frozen=True)
class Evaluator:
    """A function that scores rows, with the mapping of its inputs and how its scores add up.

    Make one with `@evalpipe.evaluator` or `evalpipe.builtin`. `scope` says what `fn` sees: one
    row's values by name, columns for some rows (`batch`), or the whole DataFrame, for which it
    gives a score per row (`frame`) or one for all (`dataset`).
    """

    fn: Callable[..., Any]
    name: str
    fields: tuple[Field, ...] = ()
    scope: Scope = "row"
    kind: Kind = "code"
    direction: Direction = "maximize"
    inputs: Mapping[str, Source] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    aggregate: tuple[Statistic, ...] = ("mean",)
    reduce: Statistic = "mean"
    version: str | int | float | None = None
    depends_on: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None
    """The lowest and highest possible score, where they are known."""
    scores: tuple[str, ...] | None = None
    """The names of its several scores; empty if it gives one; None if only running it can tell."""
    builtin: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The params that a built-in was made with."""
    cheap: bool = False
    """Quicker to compute than to look up: it runs in line and is not cached."""
    combine: Callable[[Any], Mapping[str, Any]] | None = None
    """With scope `dataset`, makes `fn` columnar: it gives a matrix with a line of statistics per
    row, and this turns their sums, shaped (..., statistics), into each named value."""
    in_batches: bool = False
    """Whether those statistics need no other row, and so can be made a batch at a time."""
    for_lists: "Evaluator | None" = None
    """What to use in its place where the rows hold lists."""
    models: tuple[Any, ...] = ()
    """The `Model` that a built-in asks, if it asks one."""
    has_completion_function: bool = False
    templates: tuple[Template, ...] = ()
    """A judge's prompt."""
    check_expected: Callable[[Iterable[Any]], None] | None = None
    """A check of its params against every row's `expected`, which raises UsageError."""
    choices: Mapping[str, float | None] | None = None
    """The labels that a judge picks from, with their scores."""
    reads: Reads | None = None
    """What a built-in is given of a conversation. Your function's `output: str` is its reply."""
    each: Literal["turn"] | None = None

    def __post_init__(self) -> None:
        for option, allowed in (("scope", Scope), ("direction", Direction), ("kind", Kind)):
            if (value := getattr(self, option)) not in get_args(allowed):
                hint = suggest(str(value), get_args(allowed))
                raise UsageError(f'has the unknown {option} "{value}".{hint}', (option,))
        if self.each not in (None, "turn"):
            raise UsageError(f'has `each: {self.each}`, which can only be "turn".', ("each",))
        if self.each and self.scope in ("frame", "dataset"):
            raise UsageError("scores all rows at once, so `each` can't take effect.", ("each",))
        if self.bounds and not self.bounds[0] < self.bounds[1]:
            raise UsageError("needs bounds from low to high, such as [1, 5].", ("bounds",))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself."""
        return self.fn(*args, **{**self.params, **kwargs})

    def invoke(self, arguments: dict[str, Any]) -> Any:
        """Call the function with its params and these inputs. Nothing else in evalpipe calls it."""
        if not self.each:
            return self._call(arguments)
        score = score_turns_in_columns if self.scope == "batch" else score_turns
        scoring = score(self._call, arguments)
        return scoring if self.is_async else without_loop(scoring)

    def _call(self, arguments: dict[str, Any]) -> Any:
        return call_with(self.fn, self._positional, {**self.params, **arguments})

    def read(self, returned: Any, count: int) -> list[RawScores]:
        """What the function returned, as the raw scores of each of the `count` rows of its call."""
        if self.scope in ("batch", "frame"):
            return column_scores(returned, count)
        return [to_raw_scores(returned)]

    def score_inline(self, arguments: Arguments, places: Sequence[int]) -> list[RawScores]:
        """The raw scores of the rows at these places, worked out here and now. Nothing raises."""
        if self.scope == "batch":
            try:
                return self.read(self.invoke(arguments.columns(places)), len(places))
            except Exception as error:
                return [[failure(error)]] * len(places)
        found = []
        for row in arguments.rows(places):
            try:
                found.append(to_raw_scores(self.invoke(row)))
            except Exception as error:
                found.append([failure(error)])
        return found

    @cached_property
    def _positional(self) -> tuple[str, ...]:
        return positional_only(self.fn)

    @property
    def is_async(self) -> bool:
        return is_async(self.fn)

    @property
    def runs_user_code(self) -> bool:
        return not self.builtin or self.has_completion_function

    @property
    def takes_frame(self) -> bool:
        """Whether the function is given a DataFrame."""
        return self.scope in ("frame", "dataset") and not self.combine

    def bind(self, inputs: Mapping[str, Source] | None = None, /, **more: Source) -> "Evaluator":
        """A copy that reads these inputs from a column, a JSONPath or a function of the row."""
        return replace(self, inputs={**self.inputs, **(inputs or {}), **more})

    def with_options(self, **options: Any) -> "Evaluator":
        """A copy with another name, aggregate, reduce, direction, version, params or the like."""
        for name in options.keys() & {"aggregate", "depends_on"}:
            several = isinstance(options[name], list | tuple)
            options[name] = tuple(options[name]) if several else (options[name],)
        if "params" in options:
            fields = self.fields or fields_of(self.fn)[1:]
            given = checked_params(fields, options["params"], takes_any(self.fn))
            options["params"] = {**self.params, **given}
        return replace(self, **options)

    def describe(self) -> dict[str, Any]:
        """Its name, kind, direction and scope, and the JSON Schema of its inputs."""
        inputs = [field for field in self.fields if field.name not in self.params]
        schema = {
            "type": "object",
            "properties": {field.alias or field.name: _schema(field) for field in inputs},
            "required": [field.alias or field.name for field in inputs if field.required],
        }
        facts = {name: getattr(self, name) for name in ("name", "kind", "direction", "scope")}
        return facts | {"input_schema": schema}

    def binding(self, columns: Sequence[str], parts: Collection[str] = ()) -> Binding:
        """Its inputs, tied to rows with these columns.

        `parts` are the keys of the output, if that is known to be a conversation.
        """
        fields = [field for field in self.fields if field.name not in self.params]
        fields, inputs = for_conversations(
            fields, self.inputs, columns, parts, self.reads, self.each
        )
        open_ended = self.takes_frame or (not self.builtin and takes_any(self.fn))
        return bind(fields, inputs, columns, open_ended)

    def suited_to(self, arguments: Arguments) -> "Evaluator":
        """Itself, or its form for lists if these rows hold them."""
        cells = (cell for column in arguments.typed.values() for cell in column)
        if not self.for_lists or not any(isinstance(unpacked(cell), list) for cell in cells):
            return self
        kept = ("name", "inputs", "aggregate", "reduce", "builtin", "settings", "reads", "each")
        return replace(self.for_lists, **{name: getattr(self, name) for name in kept})

    def evaluate(
        self, record: Mapping[str, Any], inputs: Mapping[str, Source] | None = None
    ) -> list[Score]:
        """Score one record, with `inputs` as a mapping for this call. Failures raise."""
        evaluator, returned = self.bind(inputs)._start(record)
        return evaluator._scores(USER.run(_awaited(returned)) if _pending(returned) else returned)

    async def aevaluate(
        self, record: Mapping[str, Any], inputs: Mapping[str, Source] | None = None
    ) -> list[Score]:
        """`evaluate` for async code."""
        evaluator, returned = self.bind(inputs)._start(record)
        return evaluator._scores(await returned if _pending(returned) else returned)

    def _start(self, record: Mapping[str, Any]) -> tuple["Evaluator", Any]:
        with at(subject=f'evaluator "{self.name}"'):
            if self.takes_frame or hasattr(record, "columns") or not hasattr(record, "items"):
                raise UsageError("scores many rows through evalpipe.evaluate(rows, [...]).")
            batch = {name: [_plain(value)] for name, value in record.items()}
            arguments = self.binding(list(batch)).arguments(batch)
        if (suited := self.suited_to(arguments)) is not self:
            return suited._start(record)
        if problem := arguments.problems.get(0):
            if "error" in problem:
                raise RowError(problem["error"])
            return self, Score(explanation=problem["explanation"])
        (given,) = arguments.rows([0])
        if self.scope != "row":
            given = {name: [value] for name, value in given.items()}
        return self, self.invoke(given)

    def _scores(self, returned: Any) -> list[Score]:
        if self.combine and not isinstance(returned, Score):
            values = self.combine(returned.sum(axis=0))
            returned = [Score(float(value), name=name or None) for name, value in values.items()]
        elif not isinstance(returned, Score):
            return self.to_scores(self.read(returned, 1)[0])
        return self.to_scores(to_raw_scores(returned))

    def to_scores(self, raw_scores: RawScores) -> list[Score]:
        """Stored raw scores as Scores under this evaluator's name. An error among them raises."""
        scores = []
        for raw in listed(raw_scores):
            if "error" in raw:
                raise RowError(raw["error"])
            said = (raw.get("score"), raw.get("label"), raw.get("explanation"))
            name = metric_name(self.name, raw)
            direction = raw.get("direction", self.direction)
            scores.append(Score(*said, name, raw.get("metadata", {}), self.kind, direction))
        return scores


_pending = inspect.isawaitable


async def _awaited(work: Any) -> Any:
    return await work


def _plain(value: Any) -> Any:
    try:
        return plain(value)
    except TypeError:  # a record may hold objects that only a mapping function looks at
        return value


def _schema(field: Field) -> dict[str, Any]:
    try:
        schema = field.adapter.json_schema()
    except TypeError:
        schema = {}
    return schema | ({"description": field.description} if field.description else {})


@dataclass(frozen=True)
class _Validated:
    """A function whose inputs a pydantic model checks and gives defaults."""

    fn: Callable[..., Any]
    model: type[BaseModel]

    def __call__(self, **values: Any) -> Any:
        own = self.model.model_fields
        given = {own[name].alias or name: values.pop(name) for name in own.keys() & values.keys()}
        return self.fn(**dict(self.model.model_validate(given)), **values)


@overload
def evaluator(fn: Callable[..., Any], /, **options: Any) -> Evaluator: ...
@overload
def evaluator(**options: Any) -> Callable[[Callable[..., Any]], Evaluator]: ...
def evaluator(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make an Evaluator of a function, sync or async. Use it bare or with options.

    The inputs come from the signature, or from a pydantic model given as `input_schema`. Other
    options: name, scope, kind, direction, bounds, inputs, params, each, aggregate, reduce, version
    and depends_on.
    """
    if fn is None:
        return lambda fn: evaluator(fn, **options)
    if isinstance(fn, Evaluator):
        if options.get("scope", fn.scope) == fn.scope:
            return fn.with_options(**options)
        kept = {name: getattr(fn, name) for name in ("name", "direction", "inputs", "params")}
        return evaluator(fn.fn, **kept | options)
    scope = options.pop("scope", "row")
    model = options.pop("input_schema", None)
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__).strip("<>")
    returns = getattr(fn, "__annotations__", {}).get("return")
    returns = getattr(returns, "__name__", returns)
    single = returns in ("bool", "int", "float", "str")
    if returns == "bool":
        options.setdefault("bounds", (0.0, 1.0))
    fields = () if scope in ("frame", "dataset") else fields_of(fn, columnar=scope == "batch")
    if model:
        fn = _Validated(fn, model)
        fields = fields_of_model(model)
    return Evaluator(fn, name, fields, scope, scores=() if single else None).with_options(**options)
