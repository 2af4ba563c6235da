"""Metrics of structured outputs: JSON and tool calls."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalpipe.core.errors import RowError, UsageError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import Field
from evalpipe.core.score import Score
from evalpipe.core.values import loads, preview, unpacked
from evalpipe.evaluators.matching import same
from evalpipe.evaluators.registry import factory, metric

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


@metric()
def json_valid(output: Any, *, allow_fence: bool = False) -> Score | bool:
    """1 if the output is JSON. `allow_fence` accepts it inside a Markdown code block."""
    try:
        _parsed(output, allow_fence)
    except ValueError as error:
        return Score(0, explanation=str(error))
    return True


@dataclass(frozen=True)
class _FitsSchema:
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
        return kind(self.schema, registry=referencing.Registry())  # so no $ref is fetched

    def __call__(self, output: Any) -> Score | bool:
        try:
            value = _parsed(output, self.allow_fence)
        except ValueError as error:
            return Score(0, explanation=str(error))
        fault = next(self.validator.iter_errors(value), None)
        return Score(0, explanation=f"{fault.json_path}: {fault.message[:300]}") if fault else True


@factory
def json_schema(*, schema: dict[str, Any], allow_fence: bool = False) -> Evaluator:
    """1 if the output is JSON that fits `schema`. The explanation names the first fault."""
    fits = _FitsSchema(schema, allow_fence)
    assert fits.validator
    return Evaluator(fits, "", (Field("output"),), bounds=(0, 1), scores=(), cheap=True)


def _calls(value: Any) -> list[tuple[str, Any]] | None:
    """Names and arguments from OpenAI's, Anthropic's or a plain form. None if there is no call."""
    value = unpacked(value)
    if isinstance(value, dict) and "tool_calls" in value:
        value = value["tool_calls"] or []
    if not isinstance(value, list | dict):
        return None
    calls = []
    for item in value if isinstance(value, list) else [value]:
        item = {"name": item} if isinstance(item, str) else item
        call = item.get("function", item) if isinstance(item, dict) else None
        if isinstance(call, dict) and "name" in call:
            given = (
                call[key] for key in ("arguments", "args", "input", "parameters") if key in call
            )
            calls.append((call["name"], unpacked(next(given, None))))
    return calls


@metric()
def tool_calls_match(
    output: Any, expected: Any, *, ordered: bool = False, check_arguments: bool = True
) -> Score | bool | None:
    """1 if the output makes the expected calls and no other, in any order unless `ordered`.

    An expected call with no arguments matches by name. An expected `[]` means that none is due.
    """
    if expected is None or expected == "":
        return None
    wanted = _calls([expected] if isinstance(unpacked(expected), str) else expected)
    if wanted is None or (not wanted and unpacked(expected)):
        raise RowError(f'"expected" holds no tool calls: {preview(expected)}')
    if output is None or output == "":
        return Score(0, explanation="the output is empty")
    made = _calls(output) or []
    for name, arguments in wanted if ordered else sorted(wanted, key=lambda call: call[1] is None):
        loose = arguments is None or not check_arguments
        fitting = (
            call
            for call in (made[:1] if ordered else made)
            if call[0] == name and (loose or same(call[1] or {}, arguments))
        )
        if (call := next(fitting, None)) is None:
            return Score(0, explanation=f"no matching call of {name}")
        made.remove(call)
    return Score(0, explanation=f"an extra call of {made[0][0]}") if made else True
