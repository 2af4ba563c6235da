"""The system under test."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from evalpipe.core import streams
from evalpipe.core.columns import OTHER_NAMES, candidates, folded
from evalpipe.core.errors import UsageError
from evalpipe.core.fields import (
    Field,
    call_with,
    checked_params,
    fields_of,
    is_async,
    positional_only,
    takes_any,
)
from evalpipe.core.mapping import Binding, Source, bind
from evalpipe.core.template import Template

_ANSWERS = {
    *("expected", *OTHER_NAMES["expected"]),
    *("output", "recorded_output", *OTHER_NAMES["output"]),
    "relevant_ids",
}


@dataclass(frozen=True)
class Target:
    """A function from a row's values to its output. Prompts and services are such functions too."""

    fn: Callable[..., Any]
    fields: tuple[Field, ...]
    kind: Literal["run_fn", "prompt", "http"] = "run_fn"
    inputs: Mapping[str, Source] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    version: str | int | float | None = None
    depends_on: tuple[str, ...] = ()
    concurrency: int | None = None
    rpm: float | None = None
    env: Mapping[str, str | None] = field(default_factory=dict)
    """Variables that are set, or with None unset, while the app is imported and run."""
    models: tuple[Any, ...] = ()
    """The `Model` that a prompt is sent to."""
    templates: tuple[Template, ...] = ()
    """Those of a prompt or a service."""
    checks: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    """For some inputs, a function that raises RowError for a value that can't be sent."""

    scope: ClassVar[Literal["row"]] = "row"

    def invoke(self, arguments: dict[str, Any]) -> Any:
        """Call the function with its params and these inputs. A stream of text gives that text."""
        returned = call_with(self.fn, self._positional, {**self.params, **arguments})
        if self.kind != "run_fn":
            return returned
        return streams.awhole(returned) if streams.is_pending(returned) else streams.whole(returned)

    def read(self, returned: Any, count: int) -> list[Any]:
        """What the function returned, as its one row's output."""
        return [returned]

    def for_rows(self, columns: Collection[str]) -> "Target":
        """Itself, ready for rows with these columns."""
        return self

    @property
    def is_async(self) -> bool:
        return is_async(self.fn)

    @cached_property
    def _positional(self) -> tuple[str, ...]:
        return positional_only(self.fn)

    @property
    def runs_user_code(self) -> bool:
        return self.kind == "run_fn"

    @classmethod
    def of(cls, fn: Callable[..., Any], params: Mapping[str, Any], **options: Any) -> "Target":
        """A `run_fn`, with fixed arguments that it is known to take."""
        fields = fields_of(fn)
        return cls(fn, fields, params=checked_params(fields, params, takes_any(fn)), **options)

    def binding(self, columns: Collection[str]) -> Binding:
        """Its inputs, tied to rows with these columns.

        A function is given by name only what it can't do without, and never an answer.
        """
        fields = [field for field in self.fields if field.name not in self.params]
        if self.kind != "run_fn":
            return bind(fields, self.inputs, columns)
        inputs = dict(self.inputs)
        open_ = [f.name for f in fields if f.required and f.name not in (*inputs, "trial")]
        for name in open_:
            if folded(name) in _ANSWERS and (candidates(name, columns) or name == "output"):
                raise UsageError(
                    f'asks for "{name}", which would give away the answer. If you mean it to, '
                    f"map it: inputs: {{{name}: COLUMN}}."
                )
        lone = (
            len(open_) == 1 and not candidates(open_[0], columns) and "input" not in inputs.values()
        )
        if lone and (found := candidates("input", columns)):
            inputs[open_[0]] = found[0] if len(found) == 1 else "input"
        wanted = [f for f in fields if f.required or f.name in (*inputs, "trial")]
        known = fields if inputs.keys() - {field.name for field in fields} else wanted
        binding = bind(known, inputs, columns, takes_any(self.fn))
        return binding.only([n for n in binding.sources if n in (*inputs, *open_, "trial")])
