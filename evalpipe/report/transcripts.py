"""A sample's conversation, as `show`, exports and the report present it."""

import re
from typing import Any, NamedTuple

from evalpipe.core.messages import Message, UnknownShape
from evalpipe.core.table import Row
from evalpipe.core.transcripts import entries, messages_in, read_conversation, written_out

_IN_TURN = re.compile(r"turn (\d+): ")


class Line(NamedTuple):
    """One message, call or result. `turn` counts the user's turns from 1."""

    speaker: str
    text: str
    turn: int


def messages_of(sample: Row, output_column: str | None) -> list[Message] | None:
    """Its output if that is a conversation, or what there was of one that failed.

    One that is malformed is no transcript, and is shown as the data that it is.
    """
    items = sample.get("target_messages") or messages_in(sample.get(output_column or ""))
    try:
        return read_conversation(items) if items else None
    except UnknownShape:
        return None


def lines_of(sample: Row, output_column: str | None) -> list[Line] | None:
    if not (messages := messages_of(sample, output_column)):
        return None
    lines: list[Line] = []
    turn = 0
    for speaker, text in entries(messages):
        if speaker == "user" and not (lines and lines[-1].speaker == "user"):
            turn += 1
        lines.append(Line(speaker, text, turn))
    return lines


def failed_turn(sample: Row) -> int | None:
    """The turn in which the agent failed, if it did."""
    match = _IN_TURN.match(sample.get("target_error") or "")
    return int(match[1]) if match else None


def as_text(sample: Row, output_column: str | None) -> str | None:
    if not (messages := messages_of(sample, output_column)):
        return None
    error: Any = sample.get("target_error")
    return written_out([*messages, Message("failed", error)] if error else messages)
