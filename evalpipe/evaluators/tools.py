"""Metrics of the tool calls that an output makes."""

from typing import Any

from evalpipe.core.errors import RowError
from evalpipe.core.messages import ToolCall, UnknownShape, read_tool_calls
from evalpipe.core.score import Score
from evalpipe.core.values import preview, unpacked
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text.matching import same

family = Family("structure")


def _expected_calls(expected: Any) -> list[ToolCall]:
    value = unpacked(expected)
    try:
        calls = read_tool_calls([value] if isinstance(value, str) else value)
    except UnknownShape as error:
        raise RowError(f'"expected" can\'t be read: {error}') from None
    items = value if isinstance(value, list) else [value]
    if len([item for item in items if isinstance(item, str)]) > len(calls):
        raise RowError(f'"expected" holds no tool calls: {preview(expected)}')
    return calls


def _made_calls(output: Any) -> list[ToolCall]:
    try:
        return read_tool_calls(output)
    except UnknownShape as error:
        raise UnknownShape(f'"output" got no tool calls that can be read: {error}') from None


@family.metric()
def tool_calls_match(
    output: Any, expected: Any, *, ordered: bool = False, check_arguments: bool = True
) -> Score | bool | None:
    """1 if the output makes the expected calls and no other, in any order unless `ordered`.

    The output is a provider's reply, messages or calls. An expected call with no arguments matches
    by name. An expected `[]` means that none is due.
    """
    if expected is None or expected == "":
        return None
    wanted = _expected_calls(expected)
    if output is None or output == "":
        return Score(0, explanation="the output is empty")
    made = _made_calls(output)
    if not ordered:  # a call that matches by name must not take the place of an exact one
        wanted.sort(key=lambda call: call.arguments is None)
    for due in wanted:
        by_name = due.arguments is None or not check_arguments
        fitting = (
            call
            for call in (made[:1] if ordered else made)
            if call.name == due.name and (by_name or same(call.arguments or {}, due.arguments))
        )
        if (call := next(fitting, None)) is None:
            return Score(0, explanation=f"no matching call of {due.name}")
        made.remove(call)
    return Score(0, explanation=f"an extra call of {made[0].name}") if made else True
