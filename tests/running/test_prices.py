from datetime import UTC, datetime

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import questions

import evalpipe as ep
from benchmarks.provider import Answer, completion, message
from evalpipe.llm.prices import Pricing

LUNA, HAIKU = "openai/gpt-6-luna", "anthropic/claude-haiku-5-5"


def chat(read, wrote, tier=None, **usage):
    counts = {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
    return completion("a") | {"usage": counts | usage, "service_tier": tier}


def claude(read, wrote, **usage):
    return message("a") | {"usage": {"input_tokens": read, "output_tokens": wrote, **usage}}


@pytest.mark.parametrize("transport", ["auto", "litellm"])
@pytest.mark.parametrize(
    ("name", "reply", "cost"),
    [
        (HAIKU, claude(150_000, 1000), 0.0775),
        (LUNA, chat(300_000, 1000), 0.06075),
        (LUNA, chat(100_000, 0, "flex"), 0.005),
        (LUNA, chat(100_000, 0, "priority"), 0.02),
        (LUNA, chat(100_000, 0, prompt_tokens_details={"cached_tokens": 100_000}), 0.001),
        (LUNA, chat(0, 1000, total_tokens=3000), 0.0015),
        (HAIKU, claude(0, 0, cache_creation_input_tokens=10_000), 0.00125),
        (
            HAIKU,
            claude(
                0,
                0,
                cache_creation_input_tokens=10_000,
                cache_creation={"ephemeral_1h_input_tokens": 10_000},
            ),
            0.002,
        ),
        ("openrouter/some/model", chat(10, 10, cost=0.25), 0.25),
    ],
)
def test_a_reply_costs_what_the_provider_charges(server, monkeypatch, transport, name, reply, cost):
    monkeypatch.setenv("OPENROUTER_API_KEY", "k")
    server.script = lambda request: Answer(reply)
    base = server.url if name == HAIKU else f"{server.url}/v1"
    model = {"name": name, "api_base": base, "transport": transport}
    run = ep.evaluate(questions(1), ["exact_match"], prompt="{input}", model=model)
    assert run.summary["cost"] == pytest.approx(cost)


def test_an_apps_own_long_prompt_is_priced_alike(server):
    import anthropic

    def answer(question):
        client = anthropic.Anthropic(base_url=server.url, api_key="k")
        messages = [{"role": "user", "content": question}]
        client.messages.create(model="claude-haiku-5-5", max_tokens=9, messages=messages)
        return "a"

    server.script = lambda request: Answer(claude(150_000, 1000))
    run = ep.evaluate(questions(1), ["exact_match"], run_fn=answer)
    assert run.summary["cost"] == pytest.approx(0.0775)


@given(
    st.sampled_from([LUNA, HAIKU, "google/gemini-2.5-pro", "perplexity/sonar", "x-ai/grok-4"]),
    st.sampled_from([0, 128_000, 100_000, 200_000, 272_000]),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
)
def test_rates_that_are_resolved_once_give_the_librarys_price(name, near, counts):
    provider, model = name.split("/")
    more, wrote, cached, written = counts
    read = near - 1 + more if near else 5
    usage = genai_prices.Usage(
        input_tokens=read, output_tokens=wrote, cache_read_tokens=cached, cache_write_tokens=written
    )
    details = {"cached_tokens": cached, "cache_write_tokens": written}
    reported = {"prompt_tokens": read, "completion_tokens": wrote, "prompt_tokens_details": details}
    listed = genai_prices.calc_price(usage, model, provider_id=provider).total_price
    assert Pricing(provider, model, None).usage(reported).cost == pytest.approx(float(listed))


def test_off_peak_hours_are_cheaper():
    pricing = Pricing("deepseek", "deepseek-flash", None)
    hours = [datetime(2027, 1, 5, hour, tzinfo=UTC).timestamp() for hour in (2, 20)]
    peak, off_peak = (pricing.usage({"prompt_tokens": 1000}, at).cost for at in hours)
    assert off_peak == pytest.approx(peak / 2)


def test_a_model_that_the_user_serves_has_no_list_price():
    assert Pricing("hosted_vllm", "gpt-6-luna", None).usage({"prompt_tokens": 9}).cost is None
