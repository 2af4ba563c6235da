"""Each SDK's requests are measured, sent once and replayed, with no change to the app."""

import gzip
import json
import time
import urllib.request

import anthropic
import boto3
import httpx
import ollama
import openai
import protocols
import pytest
import requests
from google import genai

import evalpipe as ep
from benchmarks.provider import Answer, completion
from evalpipe.llm.catalog import import_litellm

USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def ask(question):
    return {"model": "m", "messages": [{"role": "user", "content": question}]}


def deltas(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


async def gathered(stream):
    return [item async for item in await stream]


class Apps:
    """A function for each way to call a model."""

    def __init__(self, url):
        self.url = url
        self.own = {"base_url": f"{url}/v1", "api_key": "none"}

    def openai_chat(self, q):
        return (
            openai.OpenAI(**self.own).chat.completions.create(**ask(q)).choices[0].message.content
        )

    def openai_stream(self, q):
        return deltas(openai.OpenAI(**self.own).chat.completions.create(**ask(q), **USAGE))

    async def openai_async(self, q):
        reply = await openai.AsyncOpenAI(**self.own).chat.completions.create(**ask(q))
        return reply.choices[0].message.content

    async def openai_async_stream(self, q):
        client = openai.AsyncOpenAI(**self.own)
        return deltas(await gathered(client.chat.completions.create(**ask(q), **USAGE)))

    async def openai_on_aiohttp(self, q):
        async with openai.AsyncOpenAI(
            **self.own, http_client=openai.DefaultAioHttpClient()
        ) as client:
            return (await client.chat.completions.create(**ask(q))).choices[0].message.content

    def openai_responses(self, q):
        return openai.OpenAI(**self.own).responses.create(model="m", input=q).output_text

    def openai_responses_stream(self, q):
        events = openai.OpenAI(**self.own).responses.create(model="m", input=q, stream=True)
        return "".join(getattr(event, "delta", "") for event in events)

    def anthropic_messages(self, q):
        client = anthropic.Anthropic(base_url=self.url, api_key="none")
        return client.messages.create(**ask(q), max_tokens=9).content[0].text

    async def anthropic_async_stream(self, q):
        client = anthropic.AsyncAnthropic(base_url=self.url, api_key="none")
        async with client.messages.stream(**ask(q), max_tokens=9) as stream:
            return await stream.get_final_text()

    def gemini_content(self, q):
        client = genai.Client(api_key="none", http_options={"base_url": self.url})
        return client.models.generate_content(model="m", contents=q).text

    async def gemini_async_stream(self, q):
        client = genai.Client(api_key="none", http_options={"base_url": self.url})
        chunks = await gathered(client.aio.models.generate_content_stream(model="m", contents=q))
        return "".join(chunk.text or "" for chunk in chunks)

    def ollama_chat(self, q):
        return ollama.Client(self.url).chat(**ask(q)).message.content

    async def ollama_async_stream(self, q):
        chunks = await gathered(ollama.AsyncClient(self.url).chat(**ask(q), stream=True))
        return "".join(chunk.message.content for chunk in chunks)

    def litellm_completion(self, q):
        reply = import_litellm().completion(**ask(q) | {"model": "openai/m"}, **self.own)
        return reply.choices[0].message.content

    async def litellm_async(self, q):
        options = {"model": "anthropic/m", "api_base": self.url, "api_key": "none"}
        return (await import_litellm().acompletion(**ask(q) | options)).choices[0].message.content

    def plain_requests(self, q):
        reply = requests.post(f"{self.url}/v1/chat/completions", json=ask(q))
        return reply.json()["choices"][0]["message"]["content"]

    def bedrock_converse(self, q):
        messages = [{"role": "user", "content": [{"text": q}]}]
        reply = self._bedrock().converse(modelId="m", messages=messages)
        return reply["output"]["message"]["content"][0]["text"]

    def bedrock_invoke(self, q):
        body = json.dumps({"anthropic_version": "1", "messages": ask(q)["messages"]})
        reply = self._bedrock().invoke_model(modelId="m", body=body)
        return json.load(reply["body"])["content"][0]["text"]

    def _bedrock(self):
        keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
        session = boto3.Session(region_name="us-east-1", **keys)
        return session.client("bedrock-runtime", endpoint_url=self.url)


@pytest.fixture
def run(server):
    server.script = protocols.varying(server)

    def run(fn, rows=("a", "b"), **settings):
        models = {"m": server.model(price={"input": 10, "output": 100}, **settings.pop("m", {}))}
        return ep.evaluate(list(rows), ["tokens"], fn, models=models, **settings)

    return run


@pytest.mark.parametrize("way", [name for name in vars(Apps) if name[0] != "_"])
def test_a_request_is_paid_for_once(server, run, way):
    cold, warm = (run(getattr(Apps(server.url), way)) for _ in range(2))
    assert sorted(cold.rows["output"]) == ["reply number 1", "reply number 2"]
    assert list(warm.rows["output"]) == list(cold.rows["output"])
    assert len(server.requests) == 2
    assert cold.summary["stages"]["target"]["requests"] == {"sent": 2, "replayed": 0}
    assert warm.summary["stages"]["target"]["requests"] == {"sent": 0, "replayed": 2}
    assert [each.summary["spent"] for each in (cold, warm)] == [pytest.approx(0.006), 0]
    assert (warm.summary["cost"], warm.metrics["tokens"]["mean"]) == (pytest.approx(0.006), 120)
    (span,) = warm.rows["trace"][0]["spans"]
    assert span["attributes"]["llm.input_messages.0.message.content"] == "a"
    assert span["attributes"]["llm.output_messages.0.message.content"] == warm.rows["output"][0]


def test_outside_a_run_nothing_is_replayed(server, run):
    app = Apps(server.url).openai_chat
    run(app, ["a"])
    assert [app("a"), app("a")] == ["reply number 2", "reply number 3"]


def test_other_traffic_passes_untouched(server, run):
    server.script = lambda request: Answer({"n": len(server.requests)}, 503)

    def app(q):
        lookalike = httpx.post(f"{server.url}/v1/messages", json={"to": "ann", "text": q})
        return [lookalike.status_code, httpx.post(f"{server.url}/search", json=ask(q)).json()]

    results = [run(app, ["a"]) for _ in range(2)]
    assert [each.rows["output"][0] for each in results] == [[503, {"n": 2}], [503, {"n": 4}]]
    assert results[1].summary["cost"] == 0


def test_a_live_stream_arrives_in_pieces_and_holds_its_place(server, run):
    server.script = protocols.varying(server, gap=0.1)
    client = openai.OpenAI(**Apps(server.url).own)

    def app(q):
        moments = [time.monotonic() for _ in client.chat.completions.create(**ask(q), **USAGE)]
        return moments[-1] - moments[0]

    assert min(run(app, m={"concurrency": 1}).rows["output"]) > 0.2
    assert server.counts["peak"] == 1


def test_a_request_made_while_reading_a_stream_does_not_wait_for_it(server, run):
    apps = Apps(server.url)

    def app(q):
        stream = openai.OpenAI(**apps.own).chat.completions.create(**ask(q), **USAGE)
        return [apps.openai_chat(f"{q}?"), deltas(stream)]

    assert run(app, m={"concurrency": 1}, max_cost=1).passed


def test_a_blocking_request_in_async_code_waits_for_no_coroutine(server, run):
    server.script = protocols.varying(server, delay=0.05)
    apps = Apps(server.url)

    async def app(q):
        return [await apps.openai_async(q), apps.openai_chat(q), ep.Model("m").complete(q)]

    assert run(app, "abcd", m={"concurrency": 1}, max_cost=1).passed


@pytest.mark.parametrize("ending", ["abandoned", "dropped", "unfinished", "an error"])
def test_a_stream_that_is_not_whole_is_not_stored(server, run, ending):
    def script(request):
        whole = protocols.chat(request.json, "a long enough reply")
        error = protocols.events([{"error": {"message": "overloaded"}}])
        ends = {"dropped": (None, b"x"), "unfinished": (), "an error": (*error, whole[-1])}
        return Answer(whole[:2] + ends.get(ending, whole[2:]), gap=0.05)

    def app(q):
        try:
            with openai.OpenAI(**Apps(server.url).own).chat.completions.create(
                **ask(q), **USAGE
            ) as s:
                return deltas([next(s)] if ending == "abandoned" else s)
        except Exception:
            return "sorry"

    server.script = script
    summaries = [run(app, ["a"]).summary for _ in range(2)]
    assert (len(server.requests), summaries[1]["spent"]) == (2, None)
    assert summaries[1]["stages"]["target"]["fallbacks"] == (ending != "abandoned")


def test_a_compressed_reply_is_stored_decoded(server, run):
    body = gzip.compress(json.dumps(completion("packed")).encode())
    server.script = lambda request: Answer(body, headers={"content-encoding": "gzip"})
    outputs = [run(Apps(server.url).openai_chat, ["a"]).rows["output"][0] for _ in range(2)]
    assert (outputs, len(server.requests)) == (["packed", "packed"], 1)


def test_a_client_that_cannot_be_measured_costs_unknown_and_ends_a_budget(server, run):
    def app(q):
        sent = urllib.request.Request(
            f"{server.url}/v1/chat/completions", json.dumps(ask(q)).encode()
        )
        with urllib.request.urlopen(sent) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    result = run(app)
    assert (result.summary["spent"], result.metrics["tokens"]["skipped"]) == (None, 2)
    stopped = run(app, "abcdef", max_cost=1, n_jobs=1).summary["incomplete"]
    assert "max_cost can't be kept" in stopped
    assert len(server.requests) == 3
