"""A stand-in for a provider, on loopback, that counts what clients pay for.

It speaks OpenAI's protocol, and Anthropic's for a model named claude.

The benchmarks run it as a process, and the tests on a thread. Replies follow the request's JSON
schema or tool, so any client's judge works against it. GET /stats gives the counts.
"""

import argparse
import asyncio
import dataclasses
import heapq
import json
import math
import random
import re
import time
import zlib
from collections import Counter
from typing import Any

ROW_NUMBER = re.compile(r"Question (\d+):")
CONTENT_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")


@dataclasses.dataclass
class Behaviour:
    latency: float = 0.0  # median seconds for a reply
    spread: float = 0.0  # sigma of a log-normal latency
    rps: float = 0.0  # requests a second before 429
    slots: int = 0  # replies worked on at once; the others queue
    fail: float = 0.0  # share answered 429, 500 or 503
    text: str = ""  # the reply to requests that have no schema


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    at: float

    @classmethod
    def of(cls, head: bytes, body: bytes) -> "Request":
        first, *lines = head.decode().split("\r\n")
        headers = {name.lower(): value for name, _, value in (x.partition(": ") for x in lines)}
        method, path, _ = first.split()
        return cls(method, path, headers, body, time.monotonic())

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def prompt(self) -> str:
        return "\n".join(message["content"] for message in self.json["messages"])


@dataclasses.dataclass
class Answer:
    body: Any  # bytes, a tuple of bytes to stream, or anything else as JSON
    status: int = 200
    delay: float = 0.0
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    gap: float = 0.0  # seconds between the pieces of a stream


def instance_of(schema: dict, root: dict, seed: int) -> Any:
    """A value that fits the schema, the same for the same seed."""
    if "$ref" in schema:
        _, group, name = schema["$ref"].split("/")
        return instance_of(root[group][name], root, seed)
    if options := schema.get("enum"):
        return options[seed % len(options)]
    if "const" in schema:
        return schema["const"]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return instance_of(options[0], root, seed)
    match schema.get("type"):
        case "object":
            fields = schema.get("properties", {})
            return {name: instance_of(field, root, seed) for name, field in fields.items()}
        case "array":
            return [instance_of(schema.get("items", {}), root, seed)]
        case "boolean":
            return seed % 2 == 0
        case "integer" | "number":
            return int(schema.get("maximum", 1))
    return "The answer was compared with the reference."


def completion(content: Any, finish: str = "stop", **more: Any) -> dict:
    """A chat reply that used 100 tokens in and 20 out."""
    message = {"role": "assistant", "content": content, **more}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "stand-in",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120},
    }


def message(text: str, stop: str = "end_turn") -> dict:
    """The same in Anthropic's protocol."""
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "stand-in",
        "content": [{"type": "text", "text": text}],
        "stop_reason": stop,
        "usage": {"input_tokens": 100, "output_tokens": 20},
    }


def refusal(status: int, message: str = "failed", **error: Any) -> Answer:
    headers = {"retry-after": "1"} if status == 429 else {}
    return Answer({"error": {"message": message, **error}}, status, headers=headers)


class Provider:
    def __init__(self, behaviour: Behaviour) -> None:
        self.behaviour, self.random = behaviour, random.Random(0)
        self.counts: Counter[str] = Counter()
        self.in_flight = 0
        self.free_at: list[float] = []
        self.allowance, self.refilled = math.inf, time.monotonic()

    def receive(self, head: bytes, body: bytes) -> Answer:
        if head.startswith(b"GET /stats"):
            return Answer(self.counts)
        return self.serve(json.loads(body))

    def serve(self, request: dict) -> Answer:
        self.counts["requests"] += 1
        if not self._admits():
            self.counts["throttled"] += 1
            return refusal(429, "Rate limit reached", code="rate_limit_exceeded")
        if self.random.random() < self.behaviour.fail:
            self.counts["failed"] += 1
            return refusal(self.random.choice([429, 500, 503]))
        self.counts["paid"] += 1
        work = self.behaviour.latency * self.random.lognormvariate(0, self.behaviour.spread)
        if request.get("stream") == "words":
            events = (b'data: {"text": "word "}\n\n',) * 20
            return Answer(events, headers={"content-type": "text/event-stream"})
        return Answer(self._reply(request), delay=self._queued(work))

    def _reply(self, request: dict) -> dict:
        prompt = str(request["messages"])
        # A benchmark's row gets the same verdict whichever tool's prompt it comes in.
        seed = int(row[1]) if (row := ROW_NUMBER.search(prompt)) else zlib.crc32(prompt.encode())
        if request.get("model", "").startswith("claude"):
            return self._message(request, seed)
        if schema := (request.get("response_format") or {}).get("json_schema", {}).get("schema"):
            reply = instance_of(schema, schema, seed)
            if "question" in reply:  # a test set drops questions that are alike
                reply["question"] = f"What of {zlib.crc32(prompt.encode())}?"
            return completion(json.dumps(reply))
        if request.get("tools"):
            tool = request["tools"][0]["function"]
            arguments = json.dumps(instance_of(tool["parameters"], tool["parameters"], seed))
            call = {"name": tool["name"], "arguments": arguments}
            calls = [{"id": "call_1", "type": "function", "function": call}]
            return completion(None, "tool_calls", tool_calls=calls)
        # A sampled reply differs from call to call, as trials must.
        return completion(
            self.behaviour.text or f"reply {self.counts['paid']} from {request['model']}"
        )

    def _message(self, request: dict, seed: int) -> dict:
        shape = request.get("output_format") or request.get("output_config", {}).get("format")
        if shape:
            return message(json.dumps(instance_of(shape["schema"], shape["schema"], seed)))
        if request.get("tools"):
            tool = request["tools"][0]
            arguments = instance_of(tool["input_schema"], tool["input_schema"], seed)
            call = {"type": "tool_use", "id": "toolu_1", "name": tool["name"], "input": arguments}
            return message("", "tool_use") | {"content": [call]}
        return message(self.behaviour.text or f"reply {self.counts['paid']}")

    def _admits(self) -> bool:
        """A token bucket that holds one second of requests."""
        if not (rate := self.behaviour.rps):
            return True
        now = time.monotonic()
        self.allowance = min(rate, self.allowance + (now - self.refilled) * rate)
        self.refilled = now
        if self.allowance < 1:
            return False
        self.allowance -= 1
        return True

    def _queued(self, work: float) -> float:
        """Seconds until a reply that takes `work` is ready, with its wait for a slot."""
        if not self.behaviour.slots:
            return work
        self.free_at, now = self.free_at or [0.0] * self.behaviour.slots, time.monotonic()
        heapq.heapreplace(self.free_at, ready := max(now, self.free_at[0]) + work)
        return ready - now


class Connection(asyncio.Protocol):
    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.buffer = bytearray()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        while (end := self.buffer.find(b"\r\n\r\n")) >= 0:
            length = CONTENT_LENGTH.search(self.buffer, 0, end)
            size = end + 4 + (int(length[1]) if length else 0)
            if len(self.buffer) < size:
                return
            head = bytes(self.buffer[:end])
            body = bytes(self.buffer[end + 4 : size])
            del self.buffer[:size]
            provider = self.provider
            answer = provider.receive(head, body)
            provider.in_flight += 1
            provider.counts["peak"] = max(provider.counts["peak"], provider.in_flight)
            asyncio.get_running_loop().call_later(answer.delay, self.send, answer)

    def send(self, answer: Answer) -> None:
        if isinstance(answer.body, tuple):
            headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
            self.write_head(answer, headers)
            self.stream([*answer.body, b""], answer.gap)
            return
        self.provider.in_flight -= 1
        if not self.transport.is_closing():
            body = (
                answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
            )
            headers = {"content-type": "application/json", "content-length": len(body)}
            self.write_head(answer, headers, body)

    def write_head(self, answer: Answer, headers: dict, body: bytes = b"") -> None:
        lines = "".join(
            f"{name}: {value}\r\n" for name, value in (headers | answer.headers).items()
        )
        self.transport.write(f"HTTP/1.1 {answer.status} -\r\n{lines}\r\n".encode() + body)

    def stream(self, pieces: list[bytes | None], gap: float) -> None:
        """A piece that is None drops the connection."""
        if pieces[0] is None:
            self.transport.close()
        if len(pieces) <= 2 or self.transport.is_closing():
            self.provider.in_flight -= 1
            pieces = [] if self.transport.is_closing() else pieces
            self.transport.write(b"".join(b"%x\r\n%s\r\n" % (len(p), p) for p in pieces))
            return
        self.transport.write(b"%x\r\n%s\r\n" % (len(pieces[0]), pieces[0]))
        asyncio.get_running_loop().call_later(gap, self.stream, pieces[1:], gap)


async def listen(provider: Provider) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: Connection(provider), "127.0.0.1", 0, backlog=4096)


async def serve(provider: Provider) -> None:
    """Print the port, for the process that started this one. End even if that forgets to."""
    server = await listen(provider)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(3600)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Behaviour):
        parser.add_argument(f"--{field.name}", type=field.type, default=field.default)
    asyncio.run(serve(Provider(Behaviour(**vars(parser.parse_args())))))
