"""`each: turn`: scores every reply of a conversation, and averages within the conversation."""

import inspect
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from evalpipe.core.errors import Misfit, RowError
from evalpipe.core.score import RawScore, RawScores, Score, column_scores, listed, to_raw_scores
from evalpipe.core.table import Batch, Row, batch_of, rows_of
from evalpipe.core.transcripts import (
    Turn,
    answered_turns,
    in_chat_format,
    messages_in,
    written_out,
)
from evalpipe.core.values import preview, unpacked

Reads = Literal["reply", "transcript", "messages"]
"""What an evaluator is given of a conversation, or of one turn."""

OF_THE_TURN = ("input", "history")
"""The inputs that each turn fills, beside `output`."""


@dataclass(frozen=True)
class TurnSplitter:
    """The reader of `output` that makes each turn's inputs. `names` are those that are wanted."""

    reads: Reads
    names: Collection[str]

    def __call__(self, conversation: Any) -> dict[str, Any]:
        if (items := messages_in(conversation)) is None:
            raise Misfit(f'"output" got {preview(repr(conversation))}, which has no turns')
        answered = answered_turns(items)
        asked = [turn for turn in answered if turn.asked] or answered  # a greeting answers nothing
        turns = [{name: self._value(name, turn) for name in self.names} for turn in asked]
        is_cut_short = isinstance(conversation, dict) and conversation.get("ended") == "max_turns"
        return {"turns": turns, "is_cut_short": is_cut_short}

    def _value(self, name: str, turn: Turn) -> Any:
        if name == "input":
            return turn.input
        if name == "history":
            earlier = turn.earlier
            return written_out(earlier) if self.reads == "transcript" else in_chat_format(earlier)
        if self.reads == "messages":
            return in_chat_format(turn.answered)
        return turn.reply if self.reads == "reply" else "\n\n".join(turn.texts)


async def score_turns(call: Callable[[Row], Any], arguments: Row) -> list[Score] | RowError:
    """One conversation's scores. The turns go in order, so a failure is that of the last call."""
    scored: list[RawScores] = []
    for own in _arguments_of_turns(arguments):
        try:
            returned = call(own)
            returned = await returned if inspect.isawaitable(returned) else returned
        except RowError as error:
            error.args = (f"turn {len(scored) + 1}: {error}",)
            raise
        scored.append(to_raw_scores(returned))
    return _averaged(scored)


async def score_turns_in_columns(call: Callable[[Batch], Any], columns: Batch) -> list[Any]:
    """The same for a columnar function, which gets the turns of all the rows in one call."""
    rows: list[list[Row] | RowError] = []
    for row in rows_of(columns):
        try:
            rows.append(_arguments_of_turns(row))
        except RowError as error:
            rows.append(error)
    turns = [turn for row in rows if isinstance(row, list) for turn in row]
    returned = call(batch_of(turns)) if turns else []
    returned = await returned if inspect.isawaitable(returned) else returned
    scored = iter(column_scores(returned, len(turns)))
    return [
        _averaged([next(scored) for _ in row]) if isinstance(row, list) else row for row in rows
    ]


def _arguments_of_turns(arguments: Row) -> list[Row]:
    """A list of references has one for each turn. Those of turns never reached are not used."""
    turns: list[Row] = [arguments | own for own in arguments["output"]["turns"]]
    expected = unpacked(arguments.get("expected"))
    if not isinstance(expected, list) or not expected:
        return turns
    has_spare = len(expected) > len(turns) and not arguments["output"]["is_cut_short"]
    if has_spare or len(expected) < len(turns):
        raise RowError(
            f'"expected" is a list of {len(expected)}, for {len(turns)} turns. '
            "With `each: turn` it needs an item for each turn, which may be null."
        )
    return [turn | {"expected": own} for turn, own in zip(turns, expected, strict=False)]


def _averaged(turns: list[RawScores]) -> list[Score] | RowError:
    by_name: dict[str, dict[int, RawScore]] = {}
    for number, raw_scores in enumerate(turns, 1):
        for raw in listed(raw_scores):
            if "error" in raw:
                return RowError(f"turn {number}: {raw['error']}")
            if "score" in raw:
                by_name.setdefault(raw.get("name", ""), {})[number] = raw
            elif "label" in raw:
                return RowError(f"turn {number} got a label and no score, which has no average")
    scores = [_mean(name, own) for name, own in by_name.items()]
    return scores or [Score(explanation="no turn has a score")]


def _mean(name: str, turns: dict[int, RawScore]) -> Score:
    details = [
        {"turn": number, **{key: raw.get(key) for key in ("score", "label", "explanation")}}
        for number, raw in turns.items()
    ]
    lines = []
    for number, raw in turns.items():
        said = raw.get("explanation") or raw.get("label")
        lines.append(f"turn {number}: {raw['score']:.3g}" + (f" ({said})" if said else ""))
    first = next(iter(turns.values()))
    return Score(
        statistics.fmean(raw["score"] for raw in turns.values()),
        explanation="\n".join(lines),
        name=name or None,
        metadata={"turns": details},
        direction=first.get("direction"),
    )
