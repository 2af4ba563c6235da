"""Metrics of structured outputs: JSON, and its schema."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import Field
from evalpipe.core.score import Score
from evalpipe.core.values import loads
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text.matching import search

family = Family("structure")

_FENCED = re.compile(r"\s*```\w*\s*(.*?)```\s*", re.DOTALL)


def _parsed(output: Any, allow_fence: bool) -> Any:
    """Raises ValueError. An output that is already a list, a dict or a number is itself."""
    if output is None:
        raise ValueError("the output is empty")
    if not isinstance(output, str):
        return output
    fenced = _FENCED.fullmatch(output) if allow_fence else None
    try:
        return loads(fenced[1] if fenced else output)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


@family.metric()
def json_valid(output: Any, *, allow_fence: bool = False) -> Score | bool:
    """1 if the output is JSON. `allow_fence` accepts it inside a Markdown code block."""
    try:
        _parsed(output, allow_fence)
    except ValueError as error:
        return Score(0, explanation=str(error))
    return True


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """The keyword `pattern`, with a limit on its time."""
    from jsonschema import ValidationError

    if isinstance(value, str) and not search(re.compile(pattern), value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


@dataclass(frozen=True)
class _FitsSchema:
    """A check of outputs against one JSON Schema."""

    schema: dict[str, Any]
    allow_fence: bool

    @cached_property
    def validator(self) -> Any:
        import jsonschema
        import referencing

        kind = jsonschema.validators.validator_for(self.schema)
        try:
            kind.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise UsageError(f"has a bad schema: {error.message}", ("params", "schema")) from None
        kind = jsonschema.validators.extend(kind, {"pattern": _check_pattern})
        return kind(self.schema, registry=referencing.Registry())  # so no $ref is fetched

    def __call__(self, output: Any) -> Score | bool:
        try:
            value = _parsed(output, self.allow_fence)
        except ValueError as error:
            return Score(0, explanation=str(error))
        fault = next(self.validator.iter_errors(value), None)
        return Score(0, explanation=f"{fault.json_path}: {fault.message[:300]}") if fault else True


@family.factory
def json_schema(*, schema: dict[str, Any], allow_fence: bool = False) -> Evaluator:
    """1 if the output is JSON that fits `schema`, apart from any `format` in it.

    The explanation names the first fault.
    """
    fits = _FitsSchema(schema, allow_fence)
    _ = fits.validator  # so that a bad schema is reported before the run
    return Evaluator(fits, "", (Field("output"),), bounds=(0, 1), scores=(), cheap=True)
