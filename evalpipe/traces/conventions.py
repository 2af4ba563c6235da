"""What a span means, under the OpenInference and gen_ai conventions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from evalpipe.core.messages import ToolCall, UnknownShape
from evalpipe.core.values import as_text, unpacked
from evalpipe.traces.messages import Side, indexed, messages_of

KIND = "openinference.span.kind"
METERED = "evalpipe.counted"
"""Marks the span of a request that evalpipe saw, and whose tokens it has therefore counted."""

_OPERATIONS = {
    "chat": "llm",
    "text_completion": "llm",
    "generate_content": "llm",
    "embeddings": "embedding",
    "retrieval": "retriever",
    "execute_tool": "tool",
    "invoke_agent": "agent",
    "invoke_workflow": "chain",
}
_INPUT_TOKENS = (
    "llm.token_count.prompt",
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.prompt_tokens",
)
_OUTPUT_TOKENS = (
    "llm.token_count.completion",
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
)
TOKEN_COUNTS = (*_INPUT_TOKENS, *_OUTPUT_TOKENS)
_MODELS = (
    "llm.model_name",
    "gen_ai.request.model",
    "gen_ai.response.model",
    "embedding.model_name",
)
_SIGNS_OF_LLM = (
    "gen_ai.request.model",
    "gen_ai.input.messages",
    "gen_ai.prompt.0.content",
    "gen_ai.prompt",
    *_INPUT_TOKENS,
)
_CHECKING_KINDS = ("evaluator", "guardrail")
_QUESTION_KEYS = ("input", "question", "query", "prompt")
_ANSWER_KEYS = ("answer", "output", "response", "result")


class Span(TypedDict):
    """One step of a trace. Ids are lower-case hex, and times nanoseconds since 1970."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    kind: str
    start: int
    end: int
    error: str | None
    attributes: dict[str, Any]


def kind_of(attributes: Mapping[str, Any]) -> str:
    """llm, retriever, tool, agent, chain and so on; `other` for a span of no convention."""
    operation = str(attributes.get("gen_ai.operation.name"))
    if kind := attributes.get(KIND) or _OPERATIONS.get(operation):
        return str(kind).lower()
    return "llm" if any(key in attributes for key in _SIGNS_OF_LLM) else "other"


def first_of(attributes: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((attributes[key] for key in keys if attributes.get(key) not in (None, "")), None)


def model_of(span: Span) -> str | None:
    return first_of(span["attributes"], _MODELS) or None


def tokens_of(span: Span) -> tuple[int, int]:
    """Input and output tokens. Where old and new attributes are both there, one counts."""
    attributes = span["attributes"]
    return _count(first_of(attributes, _INPUT_TOKENS)), _count(first_of(attributes, _OUTPUT_TOKENS))


def _count(value: Any) -> int:
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0


def billed(spans: list[Span]) -> list[Span]:
    """The spans whose tokens count: the innermost, since wrappers repeat their children's."""
    by_id = {span["span_id"]: span for span in spans}
    counting = [span for span in spans if any(tokens_of(span))]
    wrappers = {above["span_id"] for span in counting for above in ancestors(span, by_id)}
    return [span for span in counting if span["span_id"] not in wrappers]


def reconciled(spans: list[Span]) -> tuple[list[Span], list[Span]]:
    """A call's spans with each request once, and the app's spans whose tokens are not yet counted.

    An app's span is of a request that evalpipe saw if it was open when that request began, or
    reports the same tokens. The app's span is the one that stays.
    """
    metered = [span for span in spans if METERED in span["attributes"]]
    if len(metered) == len(spans):
        return spans, []
    repeated = set()
    uncounted = []
    for span in billed([span for span in spans if METERED not in span["attributes"]]):
        during = [own for own in metered if span["start"] <= own["start"] <= span["end"]]
        alike = [own for own in during or metered if tokens_of(own) == tokens_of(span)]
        if twin := next((own for own in alike if own["span_id"] not in repeated), None):
            repeated.add(twin["span_id"])
            if input_of(span) is None:
                messages = {k: v for k, v in twin["attributes"].items() if "_messages." in k}
                span["attributes"] |= messages
        elif not during:
            uncounted.append(span)
    return [span for span in spans if span["span_id"] not in repeated], uncounted


def ancestors(span: Span, by_id: Mapping[str, Span]) -> Iterator[Span]:
    """The span's parent, that one's, and so on."""
    seen = {span["span_id"]}
    while (parent := span["parent_id"]) in by_id and parent not in seen:
        assert parent
        seen.add(parent)
        span = by_id[parent]
        yield span


def tree(spans: list[Span]) -> Iterator[tuple[int, Span]]:
    """Each span with its depth: a parent before its children, and those in order of time."""
    ids = {span["span_id"] for span in spans}
    children = defaultdict(list)
    for span in sorted(spans, key=lambda span: span["start"], reverse=True):
        children[span["parent_id"] if span["parent_id"] in ids else None].append(span)
    while children:  # after the roots, any spans that are their own ancestors
        top = None if None in children else next(iter(children))
        stack = [(0, span) for span in children.pop(top)]
        while stack:
            depth, span = stack.pop()
            yield depth, span
            stack += [(depth + 1, child) for child in children.pop(span["span_id"], ())]


def of_the_app(spans: list[Span]) -> list[Span]:
    """Without the spans of judges and guardrails, and all that is inside those."""
    if not any(span["kind"] in _CHECKING_KINDS for span in spans):
        return spans
    by_id = {span["span_id"]: span for span in spans}
    return [
        span
        for span in spans
        if not any(each["kind"] in _CHECKING_KINDS for each in (span, *ancestors(span, by_id)))
    ]


def _said(attributes: Mapping[str, Any], side: Side) -> Any:
    """The last thing that the user said, or the reply: its text, or else its calls."""
    if kind_of(attributes) == "tool":
        return None
    try:
        messages = messages_of(attributes, side)
    except UnknownShape:
        return None
    for message in reversed(messages):
        if side == "input" and message.role == "user" and message.text:
            return message.text
        if side == "output" and message.role == "assistant":
            calls = [
                {"name": call.name, "arguments": call.arguments} for call in message.tool_calls
            ]
            if message.text or calls:
                return message.text or calls
    return None


def _value(attributes: Mapping[str, Any], side: str, keys: tuple[str, ...]) -> Any:
    """`input.value` or `output.value`. Of a chain's dict, the one question or answer in it."""
    value = attributes.get(f"{side}.value")
    if "json" in str(attributes.get(f"{side}.mime_type")):
        value = unpacked(value)
    if isinstance(value, dict) and kind_of(attributes) != "tool":
        texts = [value[key] for key in keys if isinstance(value.get(key), str)]
        return texts[0] if len(texts) == 1 else value
    return None if value == "" else value


def input_of(span: Span) -> Any:
    """What the step was asked: for a model or an agent, the last user message."""
    attributes = span["attributes"]
    said = _said(attributes, "input")
    others = ("gen_ai.tool.call.arguments", "gen_ai.retrieval.query.text", "gen_ai.prompt")
    return said or _value(attributes, "input", _QUESTION_KEYS) or first_of(attributes, others)


def output_of(span: Span) -> Any:
    """What the step gave: for a model or an agent, the text of its reply, or its calls."""
    attributes = span["attributes"]
    if said := _said(attributes, "output"):
        return said
    others = ("gen_ai.tool.call.result", "gen_ai.completion")
    value = _value(attributes, "output", _ANSWER_KEYS)
    return first_of(attributes, others) if value is None else value


def documents_of(span: Span) -> list[dict[str, Any]]:
    """What a retriever found, each with its `text`, `id` and `score`."""
    if span["kind"] != "retriever":
        return []
    found = unpacked(span["attributes"].get("gen_ai.retrieval.documents"))
    if not isinstance(found, list):
        found = indexed(span["attributes"], "retrieval.documents")
    return [document(item) for item in found]


def document(item: Any) -> dict[str, Any]:
    """A retrieved text, dict or object in one shape."""
    if not isinstance(item, dict):
        return {"id": None, "text": as_text(item), "score": None}
    texts = ("document.content", "text", "content", "page_content")
    return {
        "id": first_of(item, ("document.id", "id")),
        "text": as_text(first_of(item, texts)),
        "score": first_of(item, ("document.score", "score")),
    }


def retrieved(spans: list[Span]) -> list[dict[str, Any]]:
    """The documents of a trace's outermost retrievers, in order, each once."""
    by_id = {span["span_id"]: span for span in spans}
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for span in sorted(spans, key=lambda span: span["start"]):
        if (documents := documents_of(span)) and not any(map(documents_of, ancestors(span, by_id))):
            found |= {(str(item["id"]), item["text"]): item for item in documents}
    return list(found.values())


def tool_calls(spans: list[Span]) -> list[tuple[ToolCall, str]]:
    """The calls of a trace's outermost tool spans, in order, each with its result."""
    if not (tools := [span for span in spans if span["kind"] == "tool"]):
        return []
    by_id = {span["span_id"]: span for span in spans}
    found = []
    for span in sorted(tools, key=lambda span: span["start"]):
        if not any(above["kind"] == "tool" for above in ancestors(span, by_id)):
            name = first_of(span["attributes"], ("tool.name", "gen_ai.tool.name")) or span["name"]
            call = ToolCall(name, unpacked(input_of(span)) or {})
            found.append((call, span["error"] or as_text(output_of(span))))
    return found
