"""Gathers one model's requests into batches, submits each once, and hands out the results."""

import asyncio
import contextvars
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar

from evalpipe.core.errors import RowError, Stop
from evalpipe.core.values import digest
from evalpipe.llm.batch.apis import BatchApi, Results
from evalpipe.llm.batch.journal import Entry, Journal
from evalpipe.llm.channel import Channel
from evalpipe.llm.failures import Action, Rejected, classify

T = TypeVar("T")
Lines = dict[str, bytes]
"""Requests as the batch API takes them, by their ids."""

_FIRST_POLL = 1.0
_LONGEST_POLL = 60.0
_TRIES = 14
_CALL_SECONDS = 1800
_QUEUE_IS_FULL = "token_limit_exceeded"
_SMALLEST_SPLIT = 2
_KEPT_SECONDS = 29 * 86400
"""How long providers keep a batch's results."""


class BatchQueue:
    """The batched requests of one run to one model. It runs on the engine's loop.

    `status` has a line for each batch that is being waited for. `stored_at` gives the time
    of the stored reply under a key, or 0.
    """

    def __init__(
        self, api: BatchApi, journal: Journal, channel: Channel, stored_at: Callable[[bytes], float]
    ) -> None:
        self.api = api
        self.journal = journal
        self.channel = channel
        self.stored_at = stored_at
        self.status: dict[str, str] = {}
        self._earlier = {name: entry for entry in journal.entries() for name in entry.requests}
        self._earlier_keys = set(map(_key_of, self._earlier))
        self._unsent: Lines = {}
        self._waiters: dict[str, list[asyncio.Future[bytes]]] = defaultdict(list)
        self._used: set[str] = set()
        self._is_growing = False
        self._submitting = asyncio.Lock()
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def request(self, key: bytes, body: dict[str, Any]) -> bytes:
        """The reply, once its batch has ended. `key` is the one that it will be stored under."""
        request_id = f"{key.hex()}-{digest(body)[:8]}"
        if request_id not in self._waiters:
            self._unsent[request_id] = self.api.line(request_id, body)
            self._is_growing = True
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiters[request_id].append(reply)
        return await reply

    def is_submitted(self, key: bytes | None) -> bool:
        """Whether an earlier command has submitted the request, and so has paid for it."""
        return key in self._earlier_keys

    def left_waiting(self) -> dict[str, int]:
        """The batches of earlier commands, with how many of their replies nothing has fetched."""
        unused = (entry for name, entry in self._earlier.items() if not self._is_fetched(name))
        return Counter(entry.batch_id or "with no id yet" for entry in unused)

    def submit_if_settled(self) -> None:
        """Send off what has gathered, unless more has come since the last time."""
        if self._is_growing or not self._unsent:
            self._is_growing = False
            return
        new = self._unsent
        self._unsent = {}
        resumed: dict[str, Lines] = defaultdict(dict)
        for request_id in new.keys() & self._earlier.keys():
            resumed[self._earlier[request_id].name][request_id] = new.pop(request_id)
        for lines in resumed.values():
            self._start(lines, self._resume(lines, self._earlier[next(iter(lines))]))
        for lines in split(new, self.api.most_requests, self.api.most_bytes):
            self._start(lines, self._submit_and_wait(lines))

    def close(self) -> None:
        """Stop waiting. The batches go on at the provider."""
        for task in self._tasks:
            task.cancel()

    def finish(self) -> None:
        """Every reply that was handed out is on disk, so the journal need not hold it."""
        self.journal.strike(self._used | set(filter(self._is_fetched, self._earlier)))

    def _is_fetched(self, request_id: str) -> bool:
        submitted = self._earlier[request_id].submitted
        return request_id in self._used or self.stored_at(_key_of(request_id)) > submitted

    def _start(self, lines: Lines, work: Coroutine[Any, Any, Results]) -> None:
        task = asyncio.create_task(self._hand_out(lines, work), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _hand_out(self, lines: Lines, work: Awaitable[Results]) -> None:
        results: dict[str, Any] = {}
        reason = ""
        try:
            results = await work
            self._used.update(lines)
        except Stop as stop:
            reason = str(stop)
        except Exception as error:  # the journal still has whatever was submitted
            said = error if isinstance(error, RowError) else repr(error)
            reason = str(
                self.channel.switch.stop(f"a batch for {self.channel.name} failed: {said}")
            )
        for request_id in lines:
            result = results.get(request_id) or Stop(reason)
            for waiter in self._waiters.pop(request_id):
                if waiter.done():
                    continue
                if isinstance(result, bytes):
                    waiter.set_result(result)
                else:
                    waiter.set_exception(result)

    async def _resume(self, lines: Lines, entry: Entry) -> Results:
        """Take up a batch of an earlier command. If the provider has no such batch, submit one."""
        is_certain = entry.batch_id is not None
        wrong: set[str] = set()
        while batch_id := entry.batch_id or await self._find(entry, wrong):
            try:
                results, failure = await self._wait(batch_id, entry.size, "picked up again")
            except Rejected as error:
                if error.status != 404:
                    raise
                if time.time() - entry.submitted > _KEPT_SECONDS:
                    break
                raise RowError(
                    f"the provider does not know {batch_id}, which an earlier command submitted. "
                    "Is this the same account? To submit its requests again, delete "
                    f"{self.journal.path(entry)}"
                ) from None
            if _QUEUE_IS_FULL in failure:
                break
            if is_certain or not results or not results.keys().isdisjoint(entry.requests):
                return _for_each(lines, results, failure)
            wrong.add(batch_id)
        self.journal.remove(entry)
        return await self._submit_and_wait(lines)

    async def _find(self, entry: Entry, wrong: set[str]) -> str | None:
        async with self._submitting:
            others = wrong | self.journal.batch_ids()
            return await self._patiently(partial(self.api.find, entry.marker, entry.size, others))

    async def _submit_and_wait(self, lines: Lines, is_alone: bool = False) -> Results:
        entry = await self._submit(lines)
        assert entry.batch_id
        results, failure = await self._wait(entry.batch_id, entry.size, "submitted")
        if _QUEUE_IS_FULL not in failure or (is_alone and len(lines) < _SMALLEST_SPLIT):
            return _for_each(lines, results, failure)
        # The account may queue only so many tokens. Nothing ran, so go again in smaller turns.
        self.journal.remove(entry)
        halves = list(split(lines, (len(lines) + 1) // 2, self.api.most_bytes))
        if is_alone:
            return await self._in_turn(halves)
        async with self._one_at_a_time:
            return await self._in_turn(halves)

    async def _in_turn(self, parts: list[Lines]) -> Results:
        results: Results = {}
        for part in parts:
            results |= await self._submit_and_wait(part, is_alone=True)
        return results

    async def _submit(self, lines: Lines) -> Entry:
        data = list(lines.values())
        has_tried = False

        async def create() -> str:
            nonlocal has_tried
            if has_tried:  # the last try may have got through, and its reply been lost
                others = self.journal.batch_ids()
                if found := await self.api.find(entry.marker, entry.size, others):
                    return found
            has_tried = True
            return await self.api.create(entry.marker, data)

        async with self._submitting:
            try:
                marker = await self._patiently(partial(self.api.prepare, data))
            except Rejected as error:
                if error.status not in (404, 405):
                    raise
                raise RowError(
                    f"{self.api.base} has no batch API. Remove `batch`. {error}"
                ) from None
            entry = Entry(list(lines), len(lines), marker)
            self.journal.write(entry)
            entry.batch_id = await self._patiently(create)
            self.journal.write(entry)
        return entry

    async def _wait(self, batch_id: str, size: int, how: str) -> tuple[Results, str]:
        """A batch's results once it has ended, and why a request might have none."""
        pause = _FIRST_POLL
        name = f"batch {batch_id} of {self.channel.name}"
        self.status[batch_id] = f"{name}: {how}, {size:,} requests"
        try:
            while True:
                await asyncio.sleep(pause)
                state = await self._patiently(partial(self.api.state, batch_id))
                self.status[batch_id] = f"{name}: {state.status}, {state.done:,}/{size:,}"
                if state.has_ended:
                    results = await self._patiently(partial(self.api.results, state))
                    return results, f"its status is {state.status}. {state.failure}".strip()
                pause = min(pause * 1.3, _LONGEST_POLL)
        finally:
            self.status.pop(batch_id, None)

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """What a call to the batch API gives, through some minutes of temporary errors."""
        for attempt in range(_TRIES):
            self.channel.switch.check()
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    return await call()
            except TimeoutError:
                failure = Rejected(0, "the batch API did not answer")
            except Rejected as error:
                failure = error
            ruling = classify(failure, has_answered=False, is_model=False)
            if ruling.action is Action.STOP:
                raise self.channel.stop(ruling, failure)
            if ruling.action is Action.FAIL_ROW:
                break
            await asyncio.sleep(failure.retry_after or min(0.5 * 2**attempt, _LONGEST_POLL))
        raise failure


def _key_of(request_id: str) -> bytes:
    return bytes.fromhex(request_id.partition("-")[0])


def _for_each(lines: Lines, results: Results, failure: str) -> Results:
    missing = f"the batch gave no reply: {failure}"
    return {request_id: results.get(request_id) or RowError(missing) for request_id in lines}


def split(lines: Lines, most_requests: int, most_bytes: int) -> Iterator[Lines]:
    """The lines in order, in as few parts as the limits allow."""
    part: Lines = {}
    size = 0
    for request_id, line in lines.items():
        if part and (len(part) == most_requests or size + len(line) + 1 > most_bytes):
            yield part
            part = {}
            size = 0
        part[request_id] = line
        size += len(line) + 1
    if part:
        yield part
