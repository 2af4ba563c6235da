"""Metrics of what an agent did: the tools that it called, and the state that it left."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Literal

from evalpipe.core.errors import RowError, UsageError, suggest
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import Field
from evalpipe.core.messages import ToolCall, UnknownShape, read_tool_calls
from evalpipe.core.score import Score
from evalpipe.core.transcripts import call_text, messages_in, read_conversation
from evalpipe.core.values import dumps, preview, unpacked
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text.matching import same

family = Family("agents")

Arguments = Literal["exact", "subset", "ignore"]

_NAMED_PATHS = 8


def differences(found: Any, due: Any, is_subset: bool, path: str = "") -> Iterator[tuple[str, str]]:
    """Each path at which a value is not as it is due, with what is wrong there."""
    if isinstance(due, dict) and list(due) == ["any_of"] and isinstance(due["any_of"], list):
        if all(any(differences(found, option, is_subset)) for option in due["any_of"]):
            yield path, f"{_shown(found)}, expected one of {_shown(due['any_of'])}"
    elif isinstance(found, dict) and isinstance(due, dict):
        for key in due if is_subset else due | found:
            inner = f"{path}.{key}" if path else key
            if key not in found:
                yield inner, f"missing, expected {_shown(due[key])}"
            elif key not in due:
                yield inner, f"{_shown(found[key])}, expected nothing"
            else:
                yield from differences(found[key], due[key], is_subset, inner)
    elif isinstance(found, list) and isinstance(due, list) and len(found) == len(due):
        for index, (one, other) in enumerate(zip(found, due, strict=True)):
            yield from differences(one, other, is_subset, f"{path}[{index}]")
    elif not same(found, due):
        yield path, f"{_shown(found)}, expected {_shown(due)}"


def _is_empty(value: Any) -> bool:
    return value is None or value == ""


def _shown(value: Any) -> str:
    return preview(dumps(value).decode(), 80)  # as JSON, so that 1 and "1" can be told apart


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


def _made_calls(output: Any, trace: Any) -> list[ToolCall]:
    """The calls in the output, or if it has none, those that the trace has tool spans for."""
    traced = trace.get("tool_calls", []) if isinstance(trace, dict) else []
    try:
        if items := messages_in(output):
            read_conversation(items)
        return read_tool_calls(output) or read_tool_calls(traced)
    except UnknownShape as error:
        if traced and not items:
            return read_tool_calls(traced)
        raise UnknownShape(f'"output" got no tool calls that can be read: {error}') from None


def _is_among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class _Calls:
    """The comparison of the calls that were made with those that were due."""

    arguments: Arguments
    only: Sequence[str] | None
    forbid: Sequence[str] = ()
    ordered: bool = False
    allow_extra: bool = False

    def match(self, output: Any, expected: Any = None, trace: Any = None) -> Score | bool | None:
        has_expected = not _is_empty(expected)
        if not has_expected and not self.forbid:
            return None
        wanted = self._counted(_expected_calls(expected)) if has_expected else []
        made = _made_calls(output, trace)
        if not made and _is_empty(output):
            return Score(0, explanation="the output is empty")
        for call in made:
            if _is_among(call.name, self.forbid):
                return Score(0, explanation=f"a forbidden call of {call.name}")
        if has_expected and (fault := self._fault(self._counted(made), wanted)):
            return Score(0, explanation=fault)
        return True

    def f1(self, output: Any, expected: Any, trace: Any = None) -> Score | None:
        if _is_empty(expected):
            return None
        wanted = self._counted(_expected_calls(expected))
        made = _made_calls(output, trace)
        if not made and _is_empty(output):
            return Score(0, explanation="the output is empty")
        made = self._counted(made)
        right = len(self._pairs(made, wanted))
        told = f"{right} of {len(made)} calls match, of {len(wanted)} that were expected"
        score = 2 * right / (len(made) + len(wanted)) if made or wanted else 1
        return Score(score, explanation=told)

    def check_only(self, expected: Iterable[Any]) -> None:
        """A misspelt name in `only` would leave out the very calls that are to be checked."""
        names: set[str] = set()
        for cell in expected:
            with suppress(RowError):
                names.update(call.name for call in _expected_calls(cell))
        left_out = sorted(name for name in names if not _is_among(name, self.only or ()))
        for pattern in self.only or ():
            is_unused = not any(fnmatchcase(name, pattern) for name in names)
            is_slip = get_close_matches(pattern, left_out, 1, 0.85) or len(left_out) == len(names)
            if names and is_unused and is_slip:
                message = f'has "{pattern}" in `only`, which no expected call has as its name.'
                raise UsageError(message + suggest(pattern, left_out), ("params", "only"))

    def _counted(self, calls: list[ToolCall]) -> list[ToolCall]:
        return [call for call in calls if not self.only or _is_among(call.name, self.only)]

    def _differences(self, call: ToolCall, due: ToolCall) -> Iterator[tuple[str, str]]:
        if due.arguments is not None and self.arguments != "ignore":
            yield from differences(call.arguments or {}, due.arguments, self.arguments == "subset")

    def _fits(self, call: ToolCall, due: ToolCall) -> bool:
        return call.name == due.name and not any(self._differences(call, due))

    def _fault(self, made: list[ToolCall], wanted: list[ToolCall]) -> str | None:
        pairs = self._pairs(made, wanted)
        spare = [call for place, call in enumerate(made) if place not in pairs]
        for place, due in enumerate(wanted):
            if place not in pairs.values():
                faults = (
                    list(self._differences(call, due)) for call in spare if call.name == due.name
                )
                nearest = min(faults, key=len, default=[])[:3]
                told = "".join(f"; {path or 'the arguments'} is {fault}" for path, fault in nearest)
                return f"no matching call of {due.name}{told}"
        if spare and not self.allow_extra:
            return f"an extra call of {preview(call_text(spare[0]), 200)}"
        if self.ordered:
            rest = iter(made)  # each search goes on from where the last one stopped
            for due in wanted:
                if not any(self._fits(call, due) for call in rest):
                    return f"the call of {due.name} is out of order"
        return None

    def _pairs(self, made: list[ToolCall], wanted: list[ToolCall]) -> dict[int, int]:
        """A largest matching: from the index of a call that was made to that of an expected one."""
        fitting = [[n for n, call in enumerate(made) if self._fits(call, due)] for due in wanted]
        pairs: dict[int, int] = {}

        def place(due: int, tried: set[int]) -> bool:
            for call in sorted(fitting[due], key=pairs.__contains__):
                if call not in tried:
                    tried.add(call)
                    if call not in pairs or place(pairs[call], tried):
                        pairs[call] = due
                        return True
            return False

        for due in range(len(wanted)):
            place(due, set())
        return pairs


def _of_calls(calls: _Calls, fn: Any, needs_expected: bool = True) -> Evaluator:
    fields = (
        Field("output"),
        Field("expected", required=needs_expected),
        Field("trace", required=False),
    )
    made = Evaluator(fn, "", fields, bounds=(0, 1), scores=(), cheap=True, reads="messages")
    return replace(made, check_expected=calls.check_only) if calls.only else made


@family.factory
def tool_calls_match(
    *,
    ordered: bool = False,
    allow_extra: bool = False,
    arguments: Arguments = "exact",
    only: list[str] | None = None,
    forbid: list[str] | None = None,
    check_arguments: bool = True,
) -> Evaluator:
    """1 if the expected calls are made, in any order unless `ordered`.

    Any other call scores 0, unless `allow_extra` is set.
    `only` names the tools that count, and a call of one in `forbid` scores 0; both take patterns
    such as `update_*`. `arguments: subset` lets a call have more arguments than expected, and
    `ignore`, like `check_arguments: false`, goes by name. So does an expected call with no
    arguments. An expected value may be `{any_of: [...]}`, and `[]` means that no call is due.
    """
    calls = _Calls(arguments, only, forbid or (), ordered, allow_extra)
    if not check_arguments and arguments == "subset":
        raise UsageError("has `arguments: subset`, but `check_arguments` is off.", ("params",))
    if not check_arguments:
        calls = replace(calls, arguments="ignore")
    return _of_calls(calls, calls.match, needs_expected=not forbid)


@family.factory
def tool_calls_f1(*, arguments: Arguments = "exact", only: list[str] | None = None) -> Evaluator:
    """The F1 of the calls against the expected ones, which gives credit for getting some right.

    Calls match as in `tool_calls_match`. If none is due and none is made, the score is 1.
    """
    calls = _Calls(arguments, only)
    return _of_calls(calls, calls.f1)


@family.metric()
def state_match(
    state: Any, expected_state: Any, *, subset: bool = False, ignore: list[str] | None = None
) -> Score | bool | None:
    """1 if the final state is the expected one. The explanation names the paths that differ.

    With `subset`, keys that are not expected don't count. `ignore` lists paths to leave out, such
    as `*.updated_at`. An expected value may be `{any_of: [...]}`.
    """
    if _is_empty(expected_state):
        return None
    if _is_empty(state):
        raise RowError('"state" is empty. An environment gives it with a method state()')
    # As patterns for fnmatch: each path, with its brackets escaped, and whatever is inside it.
    left_out = [each.replace("[", "[[]") + end for each in ignore or () for end in ("", "[.[]*")]
    found = differences(unpacked(state), unpacked(expected_state), subset)
    faults = [
        f"{path or 'the state'}: {fault}" for path, fault in found if not _is_among(path, left_out)
    ]
    if len(faults) > _NAMED_PATHS:
        faults[_NAMED_PATHS:] = [f"and {len(faults) - _NAMED_PATHS} more"]
    return Score(0, explanation="\n".join(faults)) if faults else True
