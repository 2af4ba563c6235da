"""Stand-ins for OpenAI's and Anthropic's batch APIs.

The tests use them as their server's script. The benchmarks run this file, which serves Anthropic's.
"""

import asyncio
import email
import json
from urllib.parse import urlsplit

from benchmarks.provider import (
    Answer,
    Behaviour,
    Provider,
    Request,
    completion,
    message,
    refusal,
    serve,
)


class Batches:
    """`outcome` gives a request's reply text, or FAILS or EXPIRES. A batch ends unless `is_held`."""

    FAILS, EXPIRES = object(), object()

    def __init__(self, outcome):
        self.outcome = outcome
        self.batches = {}
        self.is_held = False
        self.creation_delay = 0.0
        self.lost_replies = 0

    @property
    def sizes(self):
        return [len(batch["requests"]) for batch in self.batches.values()]

    def add(self, requests, **more):
        if len(requests) > self.most or len({r["custom_id"] for r in requests}) < len(requests):
            return refusal(400, "too many requests, or a repeated custom_id")
        assert all(len(request["custom_id"]) <= 64 for request in requests)
        name = f"batch_{len(self.batches)}"
        self.batches[name] = {"requests": requests, **more}
        if self.lost_replies:
            self.lost_replies -= 1
            return refusal(502)
        return Answer(self.describe(name, is_new=True), delay=self.creation_delay)

    def listed(self):
        data = [self.describe(name) for name in reversed(self.batches)]
        return Answer({"object": "list", "data": data, "has_more": False})

    def outcomes(self, name, key):
        """Last first, since results come in any order."""
        requests = reversed(self.batches[name]["requests"])
        return [(each["custom_id"], self.outcome(each[key])) for each in requests]


def jsonl(lines):
    body = "".join(json.dumps(line) + "\n" for line in lines).encode()
    return Answer(body, headers={"content-type": "application/binary"})


class OpenAiBatches(Batches):
    name, most = "openai/gpt-6-luna", 50_000
    most_queued = most

    def __init__(self, outcome):
        super().__init__(outcome)
        self.files = {}

    def __call__(self, request):
        match request.method, urlsplit(request.path).path.split("/")[2:]:
            case "POST", ["files"]:
                head = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
                parts = {
                    part.get_param("name", header="content-disposition"): part.get_payload()
                    for part in email.message_from_bytes(head + request.body).get_payload()
                }
                assert parts["purpose"] == "batch"
                self.files[name := f"file-{len(self.files)}"] = parts["file"]
                return Answer({"id": name, "object": "file", "purpose": "batch"})
            case "POST", ["batches"]:
                file = request.json["input_file_id"]
                lines = [json.loads(line) for line in self.files[file].splitlines()]
                assert {line["url"] for line in lines} == {request.json["endpoint"]}
                return self.add(lines, file=file)
            case "GET", ["batches"]:
                return self.listed()
            case "GET", ["batches", name] if name in self.batches:
                return Answer(self.describe(name))
            case "GET", ["files", file, "content"]:
                kind, _, name = file.partition("-")
                lines = [self.result(*each) for each in self.outcomes(name, "body")]
                return jsonl(line for is_ok, line in lines if is_ok == (kind == "output"))
        return refusal(404, "not found")

    def describe(self, name, is_new=False):
        batch = self.batches[name]
        total = len(batch["requests"])
        described = {"id": name, "object": "batch", "input_file_id": batch["file"]}
        described["request_counts"] = {"total": total, "completed": 0, "failed": 0}
        if self.is_held or is_new:
            return described | {"status": "in_progress"}
        if total > self.most_queued:
            error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}
            return described | {"status": "failed", "errors": {"data": [error]}}
        described["request_counts"]["completed"] = total
        files = {"output_file_id": f"output-{name}", "error_file_id": f"errors-{name}"}
        return described | files | {"status": "completed"}

    def result(self, custom_id, outcome):
        line = {"custom_id": custom_id, "response": None, "error": None}
        if outcome is self.EXPIRES:
            return False, line | {"error": {"code": "batch_expired", "message": "It expired."}}
        if outcome is self.FAILS:
            body = {"error": {"message": "prompt is too long", "type": "invalid_request_error"}}
            return False, line | {"response": {"status_code": 400, "body": body}}
        return True, line | {"response": {"status_code": 200, "body": completion(outcome)}}


class AnthropicBatches(Batches):
    name, most = "anthropic/claude-haiku-5-5", 100_000

    def __call__(self, request):
        self.origin = f"http://{request.headers['host']}"
        match request.method, urlsplit(request.path).path.split("/")[2:]:
            case "POST", ["messages", "batches"]:
                requests = request.json["requests"]
                assert all("max_tokens" in each["params"] for each in requests)
                return self.add(requests)
            case "GET", ["messages", "batches"]:
                return self.listed()
            case "GET", ["messages", "batches", name] if name in self.batches:
                return Answer(self.describe(name))
            case "GET", ["messages", "batches", name, "results"]:
                outcomes = self.outcomes(name, "params")
                return jsonl({"custom_id": id, "result": self.result(o)} for id, o in outcomes)
        return refusal(404, "not found")

    def describe(self, name, is_new=False):
        is_open = self.is_held or is_new
        counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
        counts["processing" if is_open else "succeeded"] = len(self.batches[name]["requests"])
        return {
            "id": name,
            "type": "message_batch",
            "processing_status": "in_progress" if is_open else "ended",
            "request_counts": counts,
            "results_url": None if is_open else f"{self.origin}/v1/messages/batches/{name}/results",
        }

    def result(self, outcome):
        if outcome is self.EXPIRES:
            return {"type": "expired"}
        if outcome is self.FAILS:
            error = {"type": "invalid_request_error", "message": "prompt is too long"}
            return {"type": "errored", "error": {"type": "error", "error": error}}
        return {"type": "succeeded", "message": message(outcome)}


class BatchProvider(Provider):
    def __init__(self):
        super().__init__(Behaviour())
        self.api = AnthropicBatches(lambda request: "A reply")

    def receive(self, head, body):
        request = Request.of(head, body)
        return self.api(request) if "/batches" in request.path else super().receive(head, body)


if __name__ == "__main__":
    asyncio.run(serve(BatchProvider()))
