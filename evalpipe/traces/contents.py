"""What a whole trace says: its question and answer, and its conversation."""

from contextlib import suppress
from typing import Any

from evalpipe.core.messages import Message, UnknownShape
from evalpipe.core.transcripts import turns_of
from evalpipe.core.values import as_text
from evalpipe.traces.conventions import (
    Span,
    ancestors,
    first_of,
    input_of,
    of_the_app,
    output_of,
    tool_calls,
)
from evalpipe.traces.messages import messages_of

_SESSION_KEYS = (
    "session.id",
    "gen_ai.conversation.id",
    "traceloop.association.properties.session_id",
)
_NOT_SPEAKING = ("retriever", "tool", "embedding", "reranker")


def session_of(spans: list[Span]) -> str | None:
    found = (first_of(span["attributes"], _SESSION_KEYS) for span in spans)
    return next((as_text(each) for each in found if each is not None), None)


def question_and_answer(spans: list[Span]) -> tuple[Any, Any]:
    """A trace's question and answer. Of several turns, they are those of the last."""
    if not (turns := _turn_spans(of_the_app(spans))):
        return None, None
    first, last = turns[-1]
    return input_of(first), output_of(last)


def conversation(spans: list[Span]) -> list[Message]:
    """All that the user and the app said in a trace, with the app's calls and their results."""
    spans = of_the_app(spans)
    messages: list[Message] = []
    for first, last in _turn_spans(spans):
        messages = joined(messages, _turn(first, last, spans))
    return messages


def joined(earlier: list[Message], later: list[Message]) -> list[Message]:
    """Two conversations as one. The later may repeat some of the earlier as its history."""
    starts = [place for place, message in enumerate(later) if message.role == "user"]
    if not earlier or not starts:
        return earlier or later
    known = [message.text for message in earlier if message.role == "user"]
    texts = [later[place].text for place in starts]
    opened_at = max(place for place, message in enumerate(earlier) if message.role == "user")
    is_unfinished = earlier[-1].role != "assistant" or bool(earlier[-1].tool_calls)
    overlaps = (count for count in range(len(texts) - 1, 0, -1) if texts[:count] == known[-count:])
    overlap = next(overlaps, 0)
    if texts == known[-len(texts) :] and (is_unfinished or (len(texts) > 1 and not overlap)):
        return earlier[:opened_at] + later[starts[-1] :]  # the last turn goes on, or is tried again
    while (
        overlap < min(len(known), len(texts) - 1) and texts[: overlap + 1] == known[: overlap + 1]
    ):
        overlap += 1  # the user went back to an earlier turn
    return earlier + later[starts[overlap] :]


def _turn_spans(spans: list[Span]) -> list[tuple[Span, Span]]:
    """For each turn, the outermost span that has its question, and the one that has its answer."""
    by_id = {span["span_id"]: span for span in spans}
    asking = [span for span in spans if _speaks(span) and input_of(span) is not None]
    answering = {span["span_id"] for span in asking if output_of(span) is not None}
    outer = [
        span
        for span in sorted(asking, key=lambda span: span["start"])
        if not any(
            above["span_id"] in answering or above["kind"] == "tool"
            for above in ancestors(span, by_id)
        )
    ]
    turns: list[list[Span]] = []
    for span in [span for span in outer if span["kind"] in ("agent", "llm")] or outer:
        if not turns or _opens_turn(turns[-1], span):
            turns.append([])
        turns[-1].append(span)
    found = []
    for steps in turns:
        if answers := [span for span in steps if span["span_id"] in answering]:
            found.append((steps[0], max(answers, key=lambda span: span["end"])))
    return found


def _speaks(span: Span) -> bool:
    own = span["kind"] in ("chain", "agent", "llm") or "input.value" in span["attributes"]
    return own and span["kind"] not in _NOT_SPEAKING


def _opens_turn(steps: list[Span], span: Span) -> bool:
    """Whether the same chain or agent runs again, or a model gets a further question."""
    first = steps[0]
    if span["kind"] != "llm":
        return span["name"] == first["name"] and output_of(steps[-1]) is not None
    with suppress(UnknownShape):
        given = messages_of(span["attributes"], "input")
        turns = turns_of(given)
        is_history = bool(turns) and turns[-1].input == input_of(first) and bool(turns[-1].reply)
        return is_history and given[-1].role == "user"
    return False


def _turn(first: Span, last: Span, spans: list[Span]) -> list[Message]:
    """A turn's messages, from whichever records more: its last span, or a model's inside it."""
    asked = input_of(first)
    answer = output_of(last)
    during = [each for each in spans if first["start"] <= each["start"] <= last["end"]]
    models = [each for each in during if each["kind"] == "llm" and input_of(each) == asked]
    told = [_told(each) for each in (last, *models[-1:]) if input_of(each) == asked]
    messages = max(told, key=len, default=[]) or [Message("user", as_text(asked))]
    start = max(place for place, message in enumerate(messages) if message.role == "user") + 1
    own = messages[start:]
    if not any(message.tool_calls for message in own):
        made = []
        for call, result in tool_calls(during):
            made += [Message("assistant", "", [call]), Message("tool", result)]
        own = made + own
    is_reply = bool(own) and own[-1].role == "assistant"
    is_answered = is_reply and (own[-1].text == answer or bool(own[-1].tool_calls))
    if not is_answered:
        own = [each for each in own if each.role == "tool" or each.tool_calls]
        own.append(Message("assistant", as_text(answer)))
    return messages[:start] + own


def _told(span: Span) -> list[Message]:
    """A span's input and output messages. A chain's output often holds its input again."""
    given = messages_of(span["attributes"], "input")
    gave = messages_of(span["attributes"], "output")
    whole = gave if any(message.role == "user" for message in gave) else given + gave
    return whole if any(message.role == "user" for message in whole) else []
