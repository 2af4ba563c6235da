"""The providers' protocols: which requests are for a model, and what their replies say."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from evalpipe.core.values import as_text, loads, preview

Event = dict[str, Any]
"""A whole reply, or one event of a streamed one."""

_FAILED_FINISH = ("error", "insufficient_system_resource")
_SSE_START = re.compile(rb"\s*(data|event|id|retry)?:")
_TEXT_KEYS = ("content", "text", "delta", "response")


@dataclass(slots=True)
class Reading:
    """What a reply with the status 200 says. `usage` is in OpenAI's terms.

    `is_whole` means that it is complete, and that the provider reports no `failure` in it.
    """

    body: bytes
    events: list[Event]
    usage: dict[str, Any] | None = None
    is_whole: bool = False
    failure: str | None = None

    def texts(self) -> dict[str, str]:
        """All its texts, joined by the key that they stand under, as a stream's pieces belong."""
        joined: dict[str, list[str]] = defaultdict(list)
        for key, text in _leaves(self.events):
            joined[key].append(text)
        return {key: "".join(parts) for key, parts in joined.items()}

    @property
    def said(self) -> str:
        """The text of the answer, for a trace."""
        texts = self.texts()
        return next((texts[key] for key in _TEXT_KEYS if texts.get(key)), "")


def _leaves(value: Any, key: str = "") -> list[tuple[str, str]]:
    """The texts inside a dict or a list, in order, each with the key that it stands under."""
    items: Iterable[tuple[str, Any]] = ()
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list) and not (value and isinstance(value[0], float)):
        items = zip(itertools.repeat(key), value)
    found = []
    for name, item in items:
        if isinstance(item, str):
            found.append((name, item))
        elif isinstance(item, (dict, list)):
            found += _leaves(item, name)
    return found


@dataclass(frozen=True)
class Protocol:
    """A POST is a request in this protocol if its path fits `route` and its body has `fields`.

    `provider` is the one whose price list applies at a host that is not known.
    """

    route: str
    fields: tuple[str, ...]
    provider: str
    interpret: Callable[[Reading], None]
    is_embedding: bool = False
    streams: bool = False
    """Whether the reply is a stream unless the request says otherwise."""

    def read(self, body: bytes, is_cut_short: bool = False) -> Reading:
        """Read a reply. `is_cut_short` says that the client stopped before the end of the body."""
        reading = Reading(body, _events(body))
        try:
            self.interpret(reading)
        except (AttributeError, LookupError, TypeError):  # not this protocol's shape after all
            reading.is_whole = False
        if error := _last(reading.events, "error"):
            reading.failure = _message(error)
        lacks_end = is_cut_short and self.interpret is _chat and b"[DONE]" not in body[-32:]
        reading.is_whole = reading.is_whole and not reading.failure and not lacks_end
        return reading


def parsed(data: bytes) -> Any:
    """JSON, or None if it is none."""
    try:
        return loads(data)
    except (ValueError, RecursionError):
        pass
    try:  # a reply cut in the middle of an emoji holds half a surrogate pair, which json allows
        return json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def _events(body: bytes) -> list[Event]:
    """The objects in a JSON document, in server-sent events, or in lines of JSON."""
    if _SSE_START.match(body):
        found = [parsed(line[5:]) for line in body.splitlines() if line.startswith(b"data:")]
    elif (whole := parsed(body)) is None:
        found = list(map(parsed, body.splitlines()))
    else:
        found = whole if isinstance(whole, list) else [whole]
    return [event for event in found if isinstance(event, dict)]


def _message(error: Any) -> str:
    if not isinstance(error, dict) or "message" not in error:
        return preview(error, 2000)
    code = error.get("code")
    return f"{error['message']} ({code})" if code else as_text(error["message"])


def _last(events: list[Event], key: str) -> Any:
    for event in reversed(events):
        if value := event.get(key):
            return value
    return None


def _usage(
    read: int | None, wrote: int | None, cached: int | None = 0, written: int | None = 0
) -> dict[str, Any]:
    """`read` includes the tokens read from the provider's cache, and those `written` to it."""
    details = {"cached_tokens": cached, "cache_write_tokens": written}
    return {"prompt_tokens": read, "completion_tokens": wrote, "prompt_tokens_details": details}


def _chat(reading: Reading) -> None:
    events = reading.events
    reading.usage = _last(events, "usage") or (_last(events, "x_groq") or {}).get("usage")
    if reading.usage and (tier := _last(events, "service_tier")):
        reading.usage = reading.usage | {"service_tier": tier}
    for choice in (choice for event in events for choice in event.get("choices") or ()):
        # litellm turns a finish reason that it does not know into "stop", and keeps it here.
        native = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
        finish = native or choice.get("finish_reason")
        if choice.get("error"):
            reading.failure = _message(choice["error"])
        elif finish in _FAILED_FINISH:
            reading.failure = f'the provider ended the reply with "{finish}"'
        if finish or "message" in choice:
            reading.is_whole = True
    if not reading.is_whole and b"[DONE]" in reading.body[-32:] and _last(events, "choices"):
        reading.is_whole = True


def _embeddings(reading: Reading) -> None:
    (reply,) = reading.events or [{}]
    reading.usage = reply.get("usage")
    reading.is_whole = bool(reply.get("data"))


def _responses(reading: Reading) -> None:
    last = reading.events[-1]
    reply = last.get("response", last)
    if usage := reply.get("usage"):
        reading.usage = usage | _usage(usage.get("input_tokens"), usage.get("output_tokens"))
        reading.usage["prompt_tokens_details"] = usage.get("input_tokens_details")
        reading.usage["service_tier"] = reply.get("service_tier")
    if reply.get("status") == "failed" or last.get("type") == "error":
        reading.failure = _message(reply.get("error") or reply)
    status = reply.get("status") or "completed"
    reading.is_whole = "output" in reply and status in ("completed", "incomplete")


def _messages(reading: Reading) -> None:
    counts: dict[str, Any] = {}
    for event in reading.events:
        usage = event.get("message", event).get("usage") or {}
        counts |= {name: count for name, count in usage.items() if count is not None}
    last = reading.events[-1]
    reading.is_whole = last.get("type") == "message_stop" or isinstance(last.get("content"), list)
    if reading.is_whole:  # before that, the count of output tokens is only the first one's
        cached = counts.get("cache_read_input_tokens", 0)
        written = counts.get("cache_creation_input_tokens", 0)
        read = counts.get("input_tokens", 0) + cached + written
        usage = _usage(read, counts.get("output_tokens"), cached, written)
        usage["prompt_tokens_details"]["cache_creation_token_details"] = counts.get(
            "cache_creation"
        )
        reading.usage = usage | {key: counts.get(key) for key in ("service_tier", "speed")}


def _gemini(reading: Reading) -> None:
    if usage := _last(reading.events, "usageMetadata"):
        wrote = usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0)
        cached = usage.get("cachedContentTokenCount")
        reading.usage = _usage(usage.get("promptTokenCount"), wrote, cached)
    candidates = [each for event in reading.events for each in event.get("candidates", ())]
    is_blocked = (_last(reading.events, "promptFeedback") or {}).get("blockReason")
    has_vectors = _last(reading.events, "embedding") or _last(reading.events, "embeddings")
    is_finished = any(candidate.get("finishReason") for candidate in candidates)
    reading.is_whole = bool(is_finished or is_blocked or has_vectors)


def _ollama(reading: Reading) -> None:
    last = reading.events[-1]
    reading.usage = _usage(last.get("prompt_eval_count"), last.get("eval_count"))
    reading.is_whole = bool(last.get("done") or last.get("embeddings") or last.get("embedding"))


def _converse(reading: Reading) -> None:
    reply = reading.events[0]
    if usage := reply.get("usage"):
        cached = usage.get("cacheReadInputTokens", 0)
        written = usage.get("cacheWriteInputTokens", 0)
        read = usage.get("inputTokens", 0) + cached + written
        reading.usage = _usage(read, usage.get("outputTokens"), cached, written)
    reading.is_whole = "output" in reply


def _titan(reading: Reading) -> None:
    reply = reading.events[0]
    reading.usage = _usage(reply.get("inputTextTokenCount"), 0)
    reading.is_whole = "embedding" in reply


_AZURE = r"(/deployments/(?P<model>[^/]+))?"
_GOOGLE = r"/models/(?P<model>[^/:]+):"
_BEDROCK = r"/model/(?P<model>.+)/"

CHAT = Protocol(_AZURE + "/chat/completions", ("messages",), "openai", _chat)
EMBEDDINGS = Protocol(_AZURE + "/embeddings", ("input",), "openai", _embeddings, is_embedding=True)
MESSAGES = Protocol("/messages", ("messages", "max_tokens"), "anthropic", _messages)
GENERATE_CONTENT = Protocol(_GOOGLE + "generateContent", ("contents",), "gemini", _gemini)
_PROTOCOLS = (
    CHAT,
    Protocol("/api/chat", ("messages",), "ollama_chat", _ollama, streams=True),
    Protocol("/api/generate", ("prompt",), "ollama", _ollama, streams=True),
    Protocol("/api/embed", ("input",), "ollama", _ollama, is_embedding=True),
    Protocol("/api/embeddings", ("prompt",), "ollama", _ollama, is_embedding=True),
    EMBEDDINGS,
    Protocol("/responses", ("input",), "openai", _responses),
    Protocol("/responses", ("prompt",), "openai", _responses),
    Protocol(_AZURE + "/completions", ("prompt",), "openai", _chat),
    MESSAGES,
    Protocol(_GOOGLE + "(streamR|r)awPredict", ("anthropic_version",), "vertex_ai", _messages),
    GENERATE_CONTENT,
    Protocol(_GOOGLE + "streamGenerateContent", ("contents",), "gemini", _gemini, streams=True),
    Protocol(_GOOGLE + "embedContent", ("content",), "gemini", _gemini, is_embedding=True),
    Protocol(_GOOGLE + "batchEmbedContents", ("requests",), "gemini", _gemini, is_embedding=True),
    Protocol(_BEDROCK + "converse", ("messages",), "bedrock", _converse),
    Protocol(_BEDROCK + "invoke", ("anthropic_version",), "bedrock", _messages),
    Protocol(_BEDROCK + "invoke", ("inputText",), "bedrock", _titan, is_embedding=True),
)
_ROUTES = [(re.compile(f"{protocol.route}/?$"), protocol) for protocol in _PROTOCOLS]
_BEDROCK_ROUTE = re.compile(_BEDROCK + r"(converse|invoke)[\w-]*$")


@dataclass(frozen=True)
class Recognised:
    """A model request: its protocol, the path before the route, its model and its parsed body."""

    protocol: Protocol
    base_path: str
    model: str
    body: dict[str, Any]

    @property
    def is_stream(self) -> bool:
        return bool(self.body.get("stream", self.protocol.streams))

    @property
    def context_size(self) -> int | None:
        options = self.body.get("options")
        return options.get("num_ctx") if isinstance(options, dict) else None

    @property
    def has_ids(self) -> bool:
        """Whether later requests can name this one's reply by an id."""
        return self.protocol.interpret is _responses

    @property
    def tool_messages(self) -> list[Any] | None:
        """If it offers the model tools, its messages as they are."""
        if not any(map(self.body.get, ("tools", "functions", "toolConfig"))):
            return None
        given = (self.body.get(key) for key in ("messages", "input", "contents"))
        return next((each for each in given if isinstance(each, list)), [])

    def messages(self) -> list[dict[str, Any]]:
        """The role and the text of each message, for a trace."""
        body = self.body
        found = []
        for field in ("system", "instructions", "systemInstruction"):
            if body.get(field):
                found.append({"role": "system", "content": body[field]})
        sent = (
            body.get("messages") or body.get("contents") or body.get("input") or body.get("prompt")
        )
        for item in sent if isinstance(sent, list) else [sent]:
            message = item if isinstance(item, dict) else {"content": item}
            found.append({"role": message.get("role", "user"), "content": message})
        return found


def text_of(content: Any) -> str:
    """The text in a message's content, without its images and the like."""
    if isinstance(content, str):
        return content
    return "\n".join(text for key, text in _leaves(content) if key in ("content", "text"))


def is_model_route(path: str) -> bool:
    return any(route.search(path) for route, _ in _ROUTES) or is_bedrock_route(path)


def is_bedrock_route(path: str) -> bool:
    """Whether a POST here runs a model on Bedrock, even in a form that can't be read."""
    return bool(_BEDROCK_ROUTE.search(path))


def recognise(path: str, data: bytes) -> Recognised | None:
    """The model request that a POST is, if it is one."""
    matches = [(match, protocol) for route, protocol in _ROUTES if (match := route.search(path))]
    body = parsed(data) if matches else None
    if not isinstance(body, dict):
        return None
    for match, protocol in matches:
        model = match.groupdict().get("model") or body.get("model")
        if protocol is CHAT and model is None:  # a server with one model needs no name
            model = "default"
        if isinstance(model, str) and all(field in body for field in protocol.fields):
            return Recognised(protocol, path[: match.start()], unquote(model), body)
    return None
