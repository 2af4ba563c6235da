"""The system under test."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from evalpipe.core.columns import OTHER_NAMES, candidates, folded
from evalpipe.core.errors import RowError, UsageError
from evalpipe.core.fields import (
    Field,
    call_with,
    checked_params,
    fields_of,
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

    scope: ClassVar[Literal["row"]] = "row"

    def invoke(self, arguments: dict[str, Any]) -> Any:
        """Call the function with its params and these inputs."""
        return call_with(self.fn, self._positional, {**self.params, **arguments})

    def read(self, returned: Any, count: int) -> list[Any]:
        """What the function returned, as its one row's output. A stream of text is that text."""
        if inspect.isasyncgen(returned):
            raise RowError("the function streams its answer. Return it whole.")
        if not inspect.isgenerator(returned):
            return [returned]
        parts: list[Any] = list(returned)
        return ["".join(parts) if all(isinstance(part, str) for part in parts) else parts]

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
