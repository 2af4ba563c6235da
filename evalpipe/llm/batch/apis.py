"""The batch APIs of OpenAI, which Azure, Groq and Together follow, and of Anthropic."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any, NamedTuple

from evalpipe.core.errors import RowError
from evalpipe.core.values import as_text, dumps, loads
from evalpipe.llm.failures import Rejected
from evalpipe.llm.prices import BATCH
from evalpipe.llm.protocols import parsed
from evalpipe.llm.transports import anthropic
from evalpipe.llm.transports.direct import Direct
from evalpipe.llm.transports.http import fetch

Results = dict[str, bytes | RowError]
"""For each request's id, its reply in OpenAI's format, or its error."""

_MEGABYTE = 1_000_000


class State(NamedTuple):
    """How a batch stands. `batch` is the provider's own description of it."""

    has_ended: bool
    status: str
    done: int
    batch: dict[str, Any]
    failure: str = ""


class BatchApi(ABC):
    """One provider's batch API, with its limits on the requests and bytes of a batch."""

    most_requests: int
    most_bytes: int

    def __init__(self, transport: Direct) -> None:
        self.base = transport.base
        self.provider = transport.settings.provider
        self.headers = transport.headers | transport.settings.params.get("extra_headers", {})

    @abstractmethod
    def line(self, request_id: str, body: dict[str, Any]) -> bytes: ...

    @abstractmethod
    async def prepare(self, lines: Sequence[bytes]) -> str:
        """Do what costs nothing, and give a marker by which `find` can tell the batch."""

    @abstractmethod
    async def create(self, marker: str, lines: Sequence[bytes]) -> str: ...

    @abstractmethod
    async def find(self, marker: str, size: int, others: Collection[str]) -> str | None:
        """The id of the batch that `create` made, if it made one. It is none of `others`."""

    @abstractmethod
    async def state(self, batch_id: str) -> State: ...

    @abstractmethod
    async def results(self, state: State) -> Results: ...

    async def _get(self, path: str) -> bytes:
        return await fetch("GET", self.base + path, self.headers, None)

    async def _post(self, path: str, body: bytes) -> Any:
        return loads(await fetch("POST", self.base + path, self.headers, body))

    async def _newest_first(self, path: str, cursor: str) -> AsyncIterator[dict[str, Any]]:
        after = ""
        while True:
            page = loads(await self._get(f"{path}?limit=100{after}"))
            batches = page if isinstance(page, list) else page["data"]
            for batch in batches:
                yield batch
            if isinstance(page, list) or not page.get("has_more"):
                return
            after = f"&{cursor}={batches[-1]['id']}"


class OpenAiBatches(BatchApi):
    """A batch API that takes a file of requests. The marker is the file's id."""

    most_requests = 50_000
    _ENDS = ("completed", "failed", "expired", "cancelled")
    _ROUTE = "/v1/chat/completions"

    def __init__(self, transport: Direct) -> None:
        super().__init__(transport)
        self.most_bytes = (200 if self.provider in ("openai", "azure") else 100) * _MEGABYTE

    def line(self, request_id: str, body: dict[str, Any]) -> bytes:
        return dumps({"custom_id": request_id, "method": "POST", "url": self._ROUTE, "body": body})

    async def prepare(self, lines: Sequence[bytes]) -> str:
        import aiohttp

        is_together = self.provider == "together_ai"
        form = aiohttp.FormData({"purpose": "batch-api" if is_together else "batch"})
        if is_together:
            form.add_field("file_name", "evalpipe.jsonl")
        form.add_field("file", b"\n".join(lines) + b"\n", filename="evalpipe.jsonl")
        headers = {name: text for name, text in self.headers.items() if name != "Content-Type"}
        url = self.base + ("/files/upload" if is_together else "/files")
        return str(loads(await fetch("POST", url, headers, form))["id"])

    async def create(self, marker: str, lines: Sequence[bytes]) -> str:
        body = {"input_file_id": marker, "endpoint": self._ROUTE, "completion_window": "24h"}
        made = await self._post("/batches", dumps(body))
        return str(made.get("job", made)["id"])  # Together wraps it

    async def find(self, marker: str, size: int, others: Collection[str]) -> str | None:
        async for batch in self._newest_first("/batches", "after"):
            if batch.get("input_file_id") == marker and batch["id"] not in others:
                return str(batch["id"])
        return None

    async def state(self, batch_id: str) -> State:
        batch = loads(await self._get(f"/batches/{batch_id}"))
        status = batch["status"].lower()
        counts = batch.get("request_counts") or {}
        done = counts.get("completed", 0) + counts.get("failed", 0)
        errors = (batch.get("errors") or {}).get("data") or []
        said = [f"{error.get('message')} ({error.get('code')})" for error in errors[:1]]
        failure = said[0] if said else as_text(batch.get("error") or "")
        return State(status in self._ENDS, status, done, batch, failure)

    async def results(self, state: State) -> Results:
        found: Results = {}
        for key in ("error_file_id", "output_file_id"):
            if file := state.batch.get(key):
                lines = _lines(await self._get(f"/files/{file}/content"))
                found |= {line["custom_id"]: self._result(line) for line in lines}
        return found

    def _result(self, line: dict[str, Any]) -> bytes | RowError:
        if not (response := line.get("response")):
            return RowError(f"the batch gave no reply: {Rejected.of(0, dumps(line))}")
        if (status := response.get("status_code", 200)) != 200:
            return Rejected.of(status, dumps(response.get("body")))
        return dumps(response["body"] | {"service_tier": BATCH})


class AnthropicBatches(BatchApi):
    """A batch API that takes requests in line. The marker is the id of the batch before."""

    most_requests = 100_000
    most_bytes = 255 * _MEGABYTE
    _PATH = "/messages/batches"

    def __init__(self, transport: Direct) -> None:
        super().__init__(transport)
        self.headers = anthropic.SCHEMA_BETA | self.headers

    def line(self, request_id: str, body: dict[str, Any]) -> bytes:
        return dumps({"custom_id": request_id, "params": body})

    async def prepare(self, lines: Sequence[bytes]) -> str:
        newest = loads(await self._get(f"{self._PATH}?limit=1"))["data"]
        return str(newest[0]["id"]) if newest else ""

    async def create(self, marker: str, lines: Sequence[bytes]) -> str:
        return str((await self._post(self._PATH, b'{"requests":[%s]}' % b",".join(lines)))["id"])

    async def find(self, marker: str, size: int, others: Collection[str]) -> str | None:
        """A batch has no label, so this is the first since the marker that has the right size."""
        found = None
        async for batch in self._newest_first(self._PATH, "after_id"):
            if batch["id"] == marker:
                break
            if sum(batch["request_counts"].values()) == size and batch["id"] not in others:
                found = str(batch["id"])
        return found

    async def state(self, batch_id: str) -> State:
        batch = loads(await self._get(f"{self._PATH}/{batch_id}"))
        status = batch["processing_status"]
        counts = batch["request_counts"]
        return State(status == "ended", status, sum(counts.values()) - counts["processing"], batch)

    async def results(self, state: State) -> Results:
        lines = _lines(await self._get(f"{self._PATH}/{state.batch['id']}/results"))
        return {line["custom_id"]: self._result(line["result"]) for line in lines}

    def _result(self, result: dict[str, Any]) -> bytes | RowError:
        if result["type"] == "succeeded":
            message = result["message"]
            message["usage"] = message.get("usage", {}) | {"service_tier": BATCH}
            return anthropic.as_completion(dumps(message))
        if result["type"] == "errored":
            kind = result["error"].get("error", {}).get("type")
            status = 400 if kind == "invalid_request_error" else 500
            return Rejected.of(status, dumps(result["error"]))
        return RowError(f"the batch gave no reply: the request is {result['type']}")


def _lines(data: bytes) -> list[dict[str, Any]]:
    lines = [parsed(line) for line in data.split(b"\n") if line.strip()]
    if not all(isinstance(line, dict) and "custom_id" in line for line in lines):
        raise Rejected(200, "the batch's results are not JSON Lines with a custom_id on each")
    return lines


def api_for(transport: Direct) -> BatchApi:
    is_anthropic = transport.settings.provider == "anthropic"
    return AnthropicBatches(transport) if is_anthropic else OpenAiBatches(transport)
