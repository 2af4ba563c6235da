"""Which of an evaluator's inputs come from a conversation, and what each is given of it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from evalpipe.core.columns import candidates, folded
from evalpipe.core.errors import UsageError
from evalpipe.core.fields import Field
from evalpipe.core.mapping import Source
from evalpipe.core.transcripts import CONVERSATION_COLUMNS, last_reply, transcript, users_side
from evalpipe.core.turns import OF_THE_TURN, Reads, TurnSplitter

_ANSWERS = ("output", "expected", "other")


def recorded_conversations(columns: Collection[str]) -> str | None:
    """The column that stands in for `output` in rows that have none."""
    named = [column for column in columns if folded(column) in CONVERSATION_COLUMNS]
    named = [column for column in named if folded(column) != "turns"] or named  # often a count
    return named[0] if len(named) == 1 and not candidates("output", columns) else None


def for_conversations(
    fields: list[Field],
    mapped: Mapping[str, Source],
    columns: Collection[str],
    parts: Collection[str],
    reads: Reads | None,
    each: str | None,
) -> tuple[list[Field], dict[str, Source]]:
    """The inputs with their views, and the mappings with those that go without saying."""
    by_name = {field.name: field for field in fields}
    inputs = dict(mapped)
    recorded = recorded_conversations(columns)
    if recorded and "output" in by_name:
        inputs.setdefault("output", recorded)
    for name in by_name.keys() & parts:
        if name == "state" or not candidates(name, columns):  # a row's own `state` is the start
            inputs.setdefault(name, f"output.{name}")
    if each:
        return _by_turn(by_name, inputs, reads), inputs
    if reads == "transcript" and "input" in by_name and by_name["input"].required:
        is_missing = "input" not in inputs and not candidates("input", columns)
        if is_missing and (parts or recorded):
            inputs["input"] = recorded or "output"
            by_name["input"] = replace(by_name["input"], view=users_side, views_all=True)
    return [_with_view(field, reads) for field in by_name.values()], inputs


def _with_view(field: Field, reads: Reads | None) -> Field:
    if field.view:
        return field
    if reads == "transcript":
        return replace(field, view=transcript)
    if field.name in _ANSWERS and (reads == "reply" or (reads is None and field.is_text)):
        return replace(field, view=last_reply)
    return field


def _by_turn(
    by_name: dict[str, Field], inputs: Mapping[str, Source], reads: Reads | None
) -> list[Field]:
    if "output" not in by_name:
        raise UsageError(
            "has `each: turn`, but no input `output` to give each reply to.", ("each",)
        )
    own = [name for name in OF_THE_TURN if name in by_name and name not in inputs]
    splitter = TurnSplitter(reads or "reply", ["output", *own])
    output = replace(by_name["output"], annotation=Any, view=splitter, views_all=True)
    # A trace is of the whole conversation, whose messages have each turn's calls already.
    left_out = ("output", *own, *(["trace"] if reads == "messages" else []))
    return [output, *(field for field in by_name.values() if field.name not in left_out)]
