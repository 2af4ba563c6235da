"""An exchange: one model request of a call, from its key to its stored reply, cost and span."""

import asyncio
import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

from xxhash import xxh3_128_digest

from evalpipe.cache.replies import Miss, StoredReply
from evalpipe.core.call import BRANCH, Call, Freshness, Usage
from evalpipe.core.errors import RowError, Stop
from evalpipe.core.secrets import has_secrets, holds_secret
from evalpipe.core.values import dumps
from evalpipe.llm.endpoint import Endpoint
from evalpipe.llm.ledger import UNATTRIBUTED, Status
from evalpipe.llm.protocols import Reading, text_of
from evalpipe.traces import recording

_AT_IMPORT = (
    "the app asks a model for a reply while it loads. That belongs to no row, so it is paid for "
    "every time, as is any request that holds it. Only embeddings are replayed there."
)
_POLL_SECONDS = 0.01
CHARACTERS_A_TOKEN = 4
_INLINE_FILE = re.compile(rb"[A-Za-z0-9+/]{2000,}")
_OLLAMA_CONTEXTS = [2**power for power in range(11, 19)]
_SAMPLES = threading.Lock()
"""Guards `Call.reply_keys`, which the calls of a batch function share."""


@dataclass(slots=True)
class Request:
    """A request to a model.

    `content` is all that can change the reply, and is what the key hashes.
    """

    content: bytes
    messages: Sequence[dict[str, Any]] = ()
    is_embedding: bool = False
    is_stream: bool = False
    reads_remotely: bool = False
    blocks_loop: bool = False
    """Whether it is a blocking call made on an event loop, which must wait for no other."""
    is_batched: bool = False
    context_size: int | None = None
    """The `num_ctx` that it sets for Ollama."""
    tool_messages: Sequence[Any] | None = None
    """If it offers the model tools, its messages in the provider's own shape."""


class Exchange:
    """One model request, from its key to its reply.

    It ends in `replay`, `answer` or `fail`. As a context manager, an exception fails it.
    """

    def __init__(self, call: Call, endpoint: Endpoint, request: Request) -> None:
        self.call = call
        self.endpoint = endpoint
        self.request = request
        self.status = Status.OPEN
        self.digest = xxh3_128_digest(endpoint.group.name.encode() + request.content)
        self.branch = BRANCH.get()
        self.key = self._take_key()
        self.stored: StoredReply | None = None
        self.error: str | None = None
        self.failure: Any = None
        """What the app was given, if the request failed."""
        self.whole_reply: Sequence[Any] = ()
        """The reply to a request with tools, unless it came as a stream."""
        self.gives_id = False
        self.names_expired_id = False
        self.close_stream: Callable[[], None] | None = None
        """Set while its reply is a stream that the app has not finished."""
        self.free_place: Callable[[], None] | None = None
        self._began = time.time_ns()
        self._sent_at: float | None = None
        self._is_waiting = True
        if call.row is not None:
            call.exchanges.append(self)
        call.count_requests(opened=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)

    @property
    def is_replayed(self) -> bool:
        return self.status is Status.REPLAYED

    @property
    def estimated_tokens(self) -> float:
        """Its tokens in and out, roughly, for a limit on tokens."""
        return len(self.request.content) / CHARACTERS_A_TOKEN + self.endpoint.output_tokens

    def place(self) -> AbstractAsyncContextManager[None]:
        request = self.request
        return self.endpoint.place(self._input_tokens, request.blocks_loop, request.is_batched)

    def _input_tokens(self) -> int:
        """From the bytes of its texts. An image's bytes say little about its tokens."""
        size = len(_INLINE_FILE.sub(b"", self.request.content))
        return size // CHARACTERS_A_TOKEN

    def _cut_prompt(self, reading: Reading) -> str | None:
        """An error if Ollama cut the prompt to fit its context, which it does without a word."""
        if not self.endpoint.is_ollama or self.request.is_embedding:
            return None
        read = (reading.usage or {}).get("prompt_tokens") or 0
        size = self.request.context_size
        sizes = [size] if size else _OLLAMA_CONTEXTS
        words = sum(len(text_of(each.get("content")).split()) for each in self.request.messages)
        is_full = any(each - 1 <= read <= each for each in sizes)
        if not is_full and not min(sizes) / 2 <= read < words:  # a word is a token or more
            return None
        return (
            f"Ollama read only {read:,} tokens of the prompt, and cut the rest to fit its context. "
            "Raise num_ctx in the model's params."
        )

    def look_up(self) -> StoredReply | Miss:
        call = self.call
        replies = call.session.replies
        if self.key is None or replies is None:
            return Miss.ABSENT
        if call.freshness is Freshness.SENT_NOW:
            return Miss.ABSENT
        request = self.request
        claim = not (request.is_stream or request.blocks_loop or request.is_batched)
        found = replies.find(self.endpoint.group, self.key, call.freshness, call.code, claim)
        if isinstance(found, StoredReply):
            self.stored = found
        return found

    async def wait_for_stored(self) -> StoredReply | None:
        """The stored reply, if there is one or if the same request is being answered just now."""
        while self.look_up() is Miss.ON_ITS_WAY:
            await asyncio.sleep(_POLL_SECONDS)
        return self.stored

    def replay(self, reading: Reading) -> None:
        assert self.stored
        call = self.call
        usage = self.endpoint.pricing.usage(reading.usage, self.stored.time)
        call.add_usage(usage, self.stored.seconds)
        if not call.is_repeat:
            call.session.ledger.count_replayed(call.stage, usage, call.row is not None)
        self._end(Status.REPLAYED, reading, usage)

    def begin_attempt(self) -> None:
        self._sent_at = self.call.count_requests()

    def stop_waiting(self) -> None:
        """From here on the time is the app's own, as while it reads a stream."""
        if self._is_waiting:
            self._is_waiting = False
            self.call.count_requests(opened=-1)

    def answer(self, reading: Reading, content_type: str) -> str | None:
        """A reply came with the status 200. It is paid for, and stored if it is whole.

        Gives what is wrong with it, if anything is.
        """
        if cut := self._cut_prompt(reading):
            reading = replace(reading, is_whole=False, failure=cut)
        call = self.call
        endpoint = self.endpoint
        replies = self.call.session.replies
        usage = endpoint.pricing.usage(reading.usage)
        is_batched = self.request.is_batched  # and so its latency is unknown
        is_kept = False
        if replies and self.key and reading.is_whole and not _holds_secret(reading):
            seconds = math.nan if is_batched else call.count_requests() - (self._sent_at or 0.0)
            self.stored = StoredReply(reading.body, content_type, seconds, time.time(), self.branch)
            replies.put(endpoint.group, self.key, self.stored)
            is_kept = not endpoint.live
        if (bucket := endpoint.channel.limiter.tokens) and usage.tokens:
            bucket.level += self.estimated_tokens - usage.tokens
        endpoint.output_tokens = usage.output_tokens
        call.add_usage(usage, math.nan if is_batched else 0.0)
        call.session.ledger.count_sent(call.stage, usage, call.row is not None, is_kept)
        # A model that the spec names without a price has been checked, and is no news.
        if usage.cost is None and (endpoint.is_undeclared or not usage.has_all_tokens):
            call.session.cannot_measure(self._why_unpriced(usage))
        status = Status.FAILED if reading.failure else Status.ANSWERED
        self._end(status, reading, usage, reading.failure)
        return reading.failure

    def redirect(self) -> None:
        self._end(Status.REDIRECTED, None, None)

    def fail(self, error: BaseException) -> None:
        if self.status is not Status.OPEN:
            return
        call = self.call
        if self._sent_at is not None:
            call.session.ledger.count_sent(call.stage, None, call.row is not None, False)
        if isinstance(error, Stop):
            call.is_stopped = True
        status = Status.REFUSED if isinstance(error, Stop) else Status.FAILED
        self._end(status, None, None, _described(error))

    def _take_key(self) -> bytes | None:
        """An embedding depends on the request alone. A sample also belongs to its row and turn."""
        call = self.call
        request = self.request
        if request.reads_remotely or (call.is_spot_check and self.endpoint.live):
            return None
        if request.is_embedding:
            return self.digest
        if call.row is None:
            if call.stage != UNATTRIBUTED:
                call.session.ledger.note(_AT_IMPORT)
            return None
        key = self._key_of_branch() if self.branch else None
        with _SAMPLES:
            if key is None or key in call.reply_keys:
                key = next(self._free_keys())
            call.reply_keys.add(key)
        return key

    def _free_keys(self) -> Iterator[bytes]:
        for ordinal in itertools.count():
            key = xxh3_128_digest(b"%s%s%d" % (self.digest, self.call.row or b"", ordinal))
            if key not in self.call.reply_keys:
                yield key

    def _key_of_branch(self) -> bytes | None:
        """Threads that make the same request race, so each looks for the sample that it had."""
        call = self.call
        replies = call.session.replies
        if replies:
            for key in self._free_keys():
                found = replies.find(self.endpoint.group, key, call.freshness, "", False)
                if not isinstance(found, StoredReply):
                    break
                if found.branch == self.branch:
                    return key
        return None

    def _end(
        self, status: Status, reading: Reading | None, usage: Usage | None, error: str | None = None
    ) -> None:
        call = self.call
        session = call.session
        self.status = status
        self.error = error
        self.stop_waiting()
        if reading and self.request.tool_messages is not None and not self.request.is_stream:
            self.whole_reply = reading.events[:1]
        if self.key and not self.stored and session.replies:
            session.replies.release(self.key)
        if status in (Status.FAILED, Status.REFUSED):
            call.reply_keys.discard(self.key or b"")
            if call.row is None:
                session.failures_outside_rows.append(status)
        elif self.endpoint.live and session.replies:
            self.endpoint.note_live()
        kind = "embedding" if self.request.is_embedding else "llm"
        recording.record_request(
            call,
            self.endpoint.settings.name,
            kind,
            self._began,
            lambda: self._attributes(reading, usage),
            error,
        )

    def _attributes(self, reading: Reading | None, usage: Usage | None) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        if not self.request.is_embedding:
            said = [{"role": "assistant", "content": reading.said}] if reading else []
            sides = (("input", self.request.messages, self._already_traced()), ("output", said, 0))
            for side, messages, first in sides:
                for number, message in enumerate(messages[first:], first):
                    name = f"llm.{side}_messages.{number}.message"
                    attributes[f"{name}.role"] = message.get("role")
                    attributes[f"{name}.content"] = text_of(message.get("content"))
        if usage and usage.has_all_tokens:
            attributes["llm.token_count.prompt"] = usage.input_tokens
            attributes["llm.token_count.completion"] = usage.output_tokens
        return attributes

    def _already_traced(self) -> int:
        """How many of its messages the last span has. Repeated, they would grow as a square."""
        call = self.call
        messages = self.request.messages
        if not call.dialogue or recording.has_collector():
            return 0
        earlier = call.traced_messages
        call.traced_messages = messages
        is_continued = len(earlier) < len(messages) and messages[: len(earlier)] == earlier
        return len(earlier) if is_continued else 0

    def _why_unpriced(self, usage: Usage) -> str:
        settings = self.endpoint.settings
        if usage.has_all_tokens:
            return self.endpoint.lacks_price()
        if self.request.is_stream:
            return (
                f"a stream from {settings.name} had no token count. Read it to its end, and in "
                'OpenAI\'s format ask for stream_options={"include_usage": True}'
            )
        return f"a reply from {settings.name} had no token count"


def _described(error: BaseException) -> str:
    return str(error) if isinstance(error, RowError) else f"{type(error).__name__}: {error}"


def _holds_secret(reading: Reading) -> bool:
    """A stream may split a secret among its pieces, so those are joined first."""
    return has_secrets() and holds_secret(dumps(reading.texts()))
