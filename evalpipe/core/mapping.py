"""Input mappings: where in a row each argument of a function comes from."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from evalpipe.core.columns import TARGET_COLUMNS, candidates, usual_fields
from evalpipe.core.errors import MissingColumn, RowError, UsageError, at, suggest
from evalpipe.core.fields import Blank, Field
from evalpipe.core.paths import NoMatch, RowPath, parse_path
from evalpipe.core.score import RawScore, failure
from evalpipe.core.table import Batch, Row, pick, rows_of, size_of
from evalpipe.core.transcripts import may_hold_conversations
from evalpipe.core.values import plain

Source = str | Callable[[Row], Any]
"""A column, a JSONPath, or a function of the row."""

_OUTPUTS = ("output", "retrieved_ids")
"""The inputs that hold what the app gave, wherever they are mapped from."""

ABSENT: Any = ...
"""Stands in a column of arguments where an optional input is left to its default."""


@dataclass
class Arguments:
    """The arguments for some rows, and why the others have none.

    `raw` is what the rows hold, and `typed` what the function takes. `problems` has a skip or an
    error for each row that can't be called, and `misfits` says which inputs were at fault.
    """

    raw: Batch
    typed: Batch
    size: int
    problems: dict[int, RawScore] = field(default_factory=dict)
    misfits: dict[str, dict[int, str]] = field(default_factory=dict)
    has_gaps: bool = False

    def sound_places(self) -> Sequence[int]:
        """The places of the rows that can be called."""
        every = range(self.size)
        return [place for place in every if place not in self.problems] if self.problems else every

    def has_containers(self) -> bool:
        """Whether any argument is a list or a dict, which a function could change."""
        return any(not {list, dict}.isdisjoint(map(type, cells)) for cells in self.typed.values())

    def columns(self, places: Sequence[int]) -> Batch:
        """The arguments of a columnar function, for the rows at these places."""
        columns = self.typed if len(places) == self.size else pick(self.typed, places)
        if not self.has_gaps:
            return columns
        return {
            name: [None if c is ABSENT else c for c in cells] for name, cells in columns.items()
        }

    def rows(self, places: Sequence[int]) -> list[Row]:
        """The keyword arguments of the rows at these places."""
        columns = self.typed if len(places) == self.size else pick(self.typed, places)
        rows = rows_of(columns) if columns else [{} for _ in places]
        if self.has_gaps:
            return [{name: v for name, v in row.items() if v is not ABSENT} for row in rows]
        return rows


@dataclass(frozen=True)
class Binding:
    """A function's inputs, each tied to its place in rows that have known columns."""

    fields: Mapping[str, Field]
    sources: Mapping[str, RowPath | Callable[[Row], Any]]
    usual: Mapping[str, str]

    @property
    def columns(self) -> list[str] | None:
        """The columns that are read. None if a function is given the whole row."""
        paths = [source for source in self.sources.values() if isinstance(source, RowPath)]
        return [path.column for path in paths] if len(paths) == len(self.sources) else None

    def reads(self, column: str) -> bool:
        """Whether a path of its inputs starts at this column."""
        return any(getattr(source, "column", None) == column for source in self.sources.values())

    def reads_target(self, name: str) -> bool:
        """Whether this input reads, or may read, what a target adds to the row."""
        source = self.sources[name]
        return not isinstance(source, RowPath) or source.column in TARGET_COLUMNS

    def only(self, names: Collection[str]) -> "Binding":
        """The binding of some of the inputs."""
        return Binding(self.fields, {name: self.sources[name] for name in names}, self.usual)

    def arguments(self, batch: Batch) -> Arguments:
        """Read and convert the inputs of every row in the batch."""
        found = Arguments({}, {}, size_of(batch))
        for name, source in self.sources.items():
            cells = found.raw[name] = self._read(name, source, batch, found)
            cells = self._viewed(name, cells, found)
            as_is = self.fields[name].takes_as_is(cells) and name not in found.misfits
            found.typed[name] = cells if as_is else self._convert(name, cells, found)
        return found

    def _read(self, name: str, source: Any, batch: Batch, found: Arguments) -> list[Any]:
        read: Callable[[Any], Any]
        if isinstance(source, RowPath):
            if not source.steps and not source.rest:
                return batch[source.column]
            read = source.follow
            items = batch[source.column]
        else:
            whole = batch | {usual: batch[column] for usual, column in self.usual.items()}
            read = partial(_mapped_by, source)
            items = rows_of(whole)
        cells: list[Any] = [None] * len(items)
        for index, item in enumerate(items):
            try:
                cells[index] = read(item)
            except NoMatch as error:
                found.misfits.setdefault(name, {})[index] = str(error)
                message = f'nothing at "{source.text}". {error}'
                if self.fields[name].required:  # a gap in the data is a skip; in an output, a fault
                    fault = name in _OUTPUTS or source.column == self.usual.get("output")
                    problem: RawScore = {"error": message} if fault else {"explanation": message}
                    _note(found, index, problem)
            except Exception as error:
                self._fail(name, index, error, found)
        return cells

    def _viewed(self, name: str, cells: list[Any], found: Arguments) -> list[Any]:
        field = self.fields[name]
        if not field.view or not (field.views_all or may_hold_conversations(cells)):
            return cells
        viewed = list(cells)
        for index, cell in enumerate(cells):
            try:
                if index not in found.misfits.get(name, ()):
                    viewed[index] = field.view(cell)
            except RowError as error:
                self._fail(name, index, error, found)
        return viewed

    def _convert(self, name: str, cells: list[Any], found: Arguments) -> list[Any]:
        field = self.fields[name]
        source = self.sources[name]
        is_output = name in _OUTPUTS or (
            isinstance(source, RowPath) and source.column == self.usual.get("output")
        )
        unread = set(found.misfits.get(name, ()))
        typed: list[Any] = [ABSENT] * len(cells)
        for index, cell in enumerate(cells):
            if index in unread:
                continue
            try:
                # Skipping the rows that an app answered with nothing would flatter it.
                typed[index] = field.convert(
                    _or_empty(field) if cell is None and is_output else cell
                )
            except Blank:
                if field.required:
                    reason = f'"{name}" is empty'
                    _note(found, index, {"error": reason} if is_output else {"explanation": reason})
            except Exception as error:
                self._fail(name, index, error, found)
        found.has_gaps = found.has_gaps or any(cell is ABSENT for cell in typed)
        return typed

    def _fail(self, name: str, index: int, error: Exception, found: Arguments) -> None:
        raw = failure(error)
        found.misfits.setdefault(name, {})[index] = raw["error"]
        _note(found, index, raw)


def _mapped_by(function: Callable[[Row], Any], row: Row) -> Any:
    return plain(function(row))


def _note(found: Arguments, index: int, problem: RawScore) -> None:
    if "error" not in found.problems.get(index, {}):
        found.problems[index] = problem


def _or_empty(field: Field) -> Any:
    try:
        return field.convert(None)
    except (Blank, RowError):
        return ""


def bind(
    fields: Sequence[Field],
    inputs: Mapping[str, Source],
    columns: Collection[str],
    open_ended: bool = False,
) -> Binding:
    """Tie each input to its mapping, or else to the column of its name."""
    by_name = {field.name: field for field in fields}
    for name in [name for name in inputs if name not in by_name]:
        if not open_ended:
            raise UsageError(f'has no input "{name}".{suggest(name, by_name)}', ("inputs", name))
        by_name[name] = Field(name)
    sources: dict[str, RowPath | Callable[[Row], Any]] = {}
    for name, wanted in by_name.items():
        if (source := inputs.get(name)) is not None:
            with at("inputs", name):
                sources[name] = parse_path(source, columns) if isinstance(source, str) else source
        elif path := _by_name(wanted, columns):
            sources[name] = path
    return Binding(by_name, sources, usual_fields(columns))


def _by_name(wanted: Field, columns: Collection[str]) -> RowPath | None:
    for name in filter(None, (wanted.alias, wanted.name)):
        if candidates(name, columns) or not name.isidentifier():
            return parse_path(name, columns)
    if not wanted.required:
        return None
    name = wanted.name
    own = [column for column in columns if column == "output" or column not in TARGET_COLUMNS]
    raise MissingColumn(
        f'needs "{name}", but the rows have no such column.{suggest(name, own)} '
        f"To read it from elsewhere, map it: inputs: {{{name}: COLUMN or output.KEY}}.",
        (f"{{{name}}}",),
    )
