"""Real models on the CPU. One this small tests the protocol, and says nothing of a judge's quality."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest
from rag_app import RagApp
from support import ROOT

import evalpipe as ep

pytestmark = pytest.mark.models


@contextmanager
def llama_server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-c",
        "4096",
        "--jinja",
        "--offline",
        "--no-webui",
    ]
    process = subprocess.Popen(
        ["llama-server", "-m", ROOT / ".models/smol.gguf", *options], stderr=subprocess.DEVNULL
    )
    try:
        for _ in range(600):
            assert process.poll() is None
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def endpoint():
    with llama_server() as url:
        yield url


@pytest.fixture(params=["auto", "litellm"])
def model(request, endpoint):
    params = {"temperature": 0, "max_tokens": 300, "repeat_penalty": 1.3}
    return {
        "name": "hosted_vllm/smol",
        "api_base": endpoint,
        "version": 1,
        "transport": request.param,
        "params": params,
    }


def test_a_real_model_answers_and_judges(project, model):
    cities = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    rows = [
        {"input": f"What is the capital of {land}?", "expected": city}
        for land, city in cities.items()
    ]
    target = {"prompt": "{input} Answer in one short sentence.", "params": {"max_tokens": 20}}
    judge = {
        "use": "classifier",
        "params": {"prompt": "Does this name a city? {output}", "choices": {"yes": 1, "no": 0}},
    }
    project.spec(
        dataset=rows,
        model="smol",
        judge="smol",
        models={"smol": model},
        target=target,
        evaluators={"contains": None, "city": judge},
    )
    finished = project.run()
    assert finished.metrics["contains"]["mean"] >= 2 / 3
    assert sum(finished.metrics["city"]["labels"].values()) == 3
    assert finished.run["stages"]["city"]["output_tokens"] > 10
    assert [
        stage["computed"]
        for name, stage in project.run().run["stages"].items()
        if name != "contains"
    ] == [0, 0]


def test_real_logprobs_weight_a_score(model):
    polite = ep.builtin(
        "criteria", criteria="Is polite", template="{criteria}: {text}", scale=(1, 5), logprobs=True
    )
    (line,) = ep.evaluate([{"output": "Thank you!"}], [polite], judge=model).scores.itertuples()
    assert json.loads(line.metadata)["weighted"]
    assert 0 < line.score < 1


def test_local_embeddings():
    outputs = [
        "The train leaves at eight.",
        "The train departs at 8 o'clock.",
        "Bananas are yellow.",
        "",
    ]
    rows = [{"output": output, "expected": outputs[0]} for output in outputs]
    same, close, far, empty = ep.evaluate(rows, ["embedding_similarity"]).scores["score"]
    assert (same, empty) == (pytest.approx(1), 0)
    assert far < 0.2 < 0.7 < close


def test_a_real_app_is_replayed_with_its_model_stopped(project, server):
    app = RagApp(project, server, rows=6)
    with llama_server() as url:
        project.edit(".env", f"RAG_CHAT_URL={server.url}/v1", f"RAG_CHAT_URL={url}")
        changes = [
            f"models.chat.api_base={url}",
            "models.chat.concurrency=2",
            "~evaluators.correct",
        ]
        live = project.run(*changes)
    replayed = project.run(*changes)
    assert replayed.run["requests"] == {
        "sent": 0,
        "replayed": 12,
    }  # an embedding and an answer a row
    assert list(replayed.table("rows")["output"]) == list(live.table("rows")["output"])
    assert live.run["stages"]["target"]["output_tokens"] > len(app.questions)


def test_a_real_model_plays_both_the_agent_and_the_user(endpoint):
    params = {"temperature": 0, "max_tokens": 200, "repeat_penalty": 1.3}
    smol = {"name": "hosted_vllm/smol", "api_base": endpoint, "version": 1, "params": params}
    settings = {
        "model": smol,
        "prompt": "{input}",
        "params": {"max_tokens": 25},
        "conversation": {"user": "You want to know {topic}.", "model": smol, "max_turns": 2},
    }
    rows = [{"topic": "the capital of France"}, {"topic": "how to boil an egg"}]
    evaluators = [ep.builtin("regex", pattern=r"\w", each="turn")]
    first, second = (ep.evaluate(rows, evaluators, **settings) for _ in range(2))
    assert (first.is_complete, first.metrics["regex"]["mean"]) == (True, 1), first.summary["errors"]
    assert all(first.summary["stages"][name]["output_tokens"] for name in ("target", "user"))
    assert second.summary["requests"]["sent"] == 0
    assert list(second.rows["output"]) == list(first.rows["output"])


def test_a_real_model_writes_a_test_set(project, endpoint):
    facts = {"Norway": "Oslo", "Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima", "Egypt": "Cairo"}
    text = "The capital of {} is {}. The government and the parliament are there."
    project.write("a.jsonl", [{"text": text.format(*pair)} for pair in facts.items()])
    params = {"temperature": 0.7, "seed": 1, "max_tokens": 120}
    model = {"name": "hosted_vllm/smol", "api_base": endpoint, "params": params}
    made = ep.datasets.generate("faq", "a.jsonl", model, rows=5)
    assert made["dropped"]["failed"] == 0
    assert made["rows"] + sum(made["dropped"].values()) == made["requests"]["sent"] == 5
