"""litellm is the authority on names and params, also where requests do not go through it."""

import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from support import ROOT, questions, verdict

import evalpipe as ep
from benchmarks.provider import Answer, message
from evalpipe.llm import catalog
from evalpipe.llm.session import Session
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports.direct import BASES
from evalpipe.llm.transports.selection import transport_for
from evalpipe.llm.transports.through_litellm import LiteLLM

THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "s"}


def both_ways(server, name, params, evaluator="exact_match", reply=None):
    """What was sent and what came of it, directly and through litellm."""
    server.script = lambda request: reply and Answer(reply)
    base = server.url if name.startswith("anthropic") else f"{server.url}/v1"
    for transport in ("auto", "litellm"):
        model = {"name": name, "api_base": base, "api_key_env": "MY_KEY", "params": params}
        assert not isinstance(transport_for(ModelSettings(**model)), LiteLLM)
        model["transport"] = transport
        run = ep.evaluate(
            questions(1),
            [evaluator],
            prompt="{input}",
            system="Be brief.",
            model=model,
            judge=model,
        )
        headers = (
            "authorization",
            "x-api-key",
            "x-goog-api-key",
            "anthropic-version",
            "anthropic-beta",
        )
        sent = [
            (each.path, each.json | {"usage": None}, [each.headers.get(name) for name in headers])
            for each in server.take()
        ]
        kept = run.rows.filter(regex="output|reason|tokens|cost|error").to_dict()
        yield sent, kept, list(run.scores["status"])


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-test-4f9a7c1e22b84d0c")


@pytest.mark.parametrize("provider", BASES)
def test_a_direct_request_in_openais_protocol_equals_litellms(server, provider):
    name = "openai/gpt-6-luna" if provider == "openai" else f"{provider}/some-model"
    server.behaviour.text = "answer 0"
    params = {"max_tokens": 50} | ({} if provider == "deepinfra" else {"seed": 3})
    direct, translated = both_ways(server, name, params)
    assert direct == translated and direct[2] == ["ok"]
    assert catalog.import_litellm().get_llm_provider(name)[3] in (None, BASES[provider])


@pytest.mark.parametrize(
    ("params", "evaluator", "reply"),
    [
        ({}, "correctness", None),
        ({"max_tokens": 50, "stop": ["x"]}, "exact_match", message("a", "max_tokens")),
        ({}, "exact_match", message("a", "refusal")),
        ({}, "exact_match", message("a") | {"content": [THOUGHT, {"type": "text", "text": "a"}]}),
        ({"reasoning_effort": "low"}, "exact_match", None),
    ],
)
def test_a_direct_request_in_anthropics_protocol_equals_litellms(server, params, evaluator, reply):
    server.behaviour.text = "answer 0"
    direct, translated = both_ways(server, "anthropic/claude-haiku-5-5", params, evaluator, reply)
    assert direct == translated and direct[2] == ["ok"]


@pytest.mark.parametrize(
    ("params", "evaluator", "finish"),
    [
        ({}, "correctness", "STOP"),
        ({"max_tokens": 50, "stop": ["x"], "seed": 1}, "exact_match", "MAX_TOKENS"),
        ({}, "exact_match", "OTHER"),
    ],
)
def test_a_direct_request_in_geminis_protocol_equals_litellms(server, params, evaluator, finish):
    parts = [{"text": "hm", "thought": True}, {"text": verdict("correct")}]
    usage = {"promptTokenCount": 9, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}
    reply = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": finish}],
        "usageMetadata": usage | {"totalTokenCount": 16},
    }
    direct, translated = both_ways(server, "gemini/gemini-3.8-flash", params, evaluator, reply)
    assert direct == translated and direct[2] == ["ok"]


@pytest.mark.parametrize(
    ("name", "params", "said"),
    [
        ("openai/gpt-6-luna", {"temperature": 0}, "temperature=0"),
        ("anthropic/claude-haiku-5-5", {"temperature": 0}, "temperature=0"),
        ("gemini/gemini-3.8-flash", {"temperature": 0}, "temperature"),
        ("gemini/gemini-3.8-flash", {"max_token": 9}, 'Did you mean "max_tokens"'),
        ("gemini/gemini-3.8-flash", {"colour": "red"}, "extra_body"),
        ("hosted_vllm/m", {"temprature": 0}, 'Did you mean "temperature"'),
    ],
)
def test_a_param_that_is_refused_or_misspelt_costs_nothing(server, name, params, said):
    judge = {"name": name, "api_base": server.url, "api_key_env": "MY_KEY", "params": params}
    with pytest.raises(ep.UsageError, match=said):
        ep.evaluate(
            questions(3), ["correctness"], prompt="{input}", model=server.model(), judge=judge
        )
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("gemini-3.8-flash", {"max_tokens": 9}),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", {"max_tokens": 9, "aws_region_name": "x"}),
        ("azure/gpt-4o-mini", {"max_tokens": 9, "api_version": "2025-04-01-preview"}),
        ("openai/gpt-6-luna", {"temperature": 0, "reasoning_effort": "none", "metadata": {}}),
        ("openai/gpt-6-luna", {"temperature": 0, "drop_params": True}),
        ("openrouter/openai/gpt-6-luna", {"provider": {"order": ["openai"]}, "top_k": 3}),
        ("openai/text-embedding-3-small", {"dimensions": 256}),
    ],
)
def test_settings_that_are_right_pass_the_check(name, params):
    session, settings = Session(), ModelSettings(name=name, params=params)
    session.check_with_provider(settings)
    assert not session.ledger.notes


def test_a_retired_model_is_refused_and_one_about_to_be_gets_a_note(server, monkeypatch):
    def run(days, **settings):
        ends = datetime.now(UTC).date() + timedelta(days)
        entry = catalog.entry("openai", "gpt-4o-mini")
        monkeypatch.setitem(entry, "deprecation_date", ends.isoformat())
        model = server.model() | {"name": "openai/gpt-4o-mini"}
        return ep.evaluate(questions(1), ["exact_match"], prompt="{input}", model=model, **settings)

    assert any("successor is gpt-6-luna" in note for note in run(10).summary["notes"])
    with pytest.raises(ep.UsageError, match=r"was retired on .*gpt-6-luna"):
        run(-1)
    assert run(-1, max_cost=0).metrics["exact_match"]["scored"] == 1
    assert len(server.requests) == 1


def test_a_replayed_run_with_params_never_imports_litellm(project, server):
    app = """
    import atexit, sys

    atexit.register(lambda: print("litellm" in sys.modules))

    def ok(output):
        return 1
    """
    project.write("app.py", app)
    model = server.model(params={"max_tokens": 9}) | {"name": "openai/gpt-6-luna"}
    target = {"prompt": "{input}"}
    project.spec(dataset=questions(2), model=model, target=target, evaluators=["app:ok"])
    assert [project.run().err.strip() for _ in range(2)] == ["True", "False"]
    assert server.requests[0].json["max_completion_tokens"] == 9


def test_the_docs_and_examples_use_current_models_and_params_that_they_take():
    listing = ["git", "ls-files", "README.md", "docs/*.md", "configs/*.yaml", "examples"]
    files = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True).stdout.split()
    named = 0
    for file in files:
        text = (ROOT / file).read_text()
        for block in text.split("```"):
            settings = re.findall(r"\b(temperature|top_p|seed|max_tokens)\W{1,3}(\d+)", block)
            for name in re.findall(r"\b(?:openai|anthropic|gemini)/[\w.-]*\w", block):
                params = {key: int(value) for key, value in settings}
                model, session = ModelSettings(name=name, params=params), Session()
                session.check_with_provider(model)
                assert model.listed and not session.ledger.notes, (file, name)
                named += 1
    assert named > 10
