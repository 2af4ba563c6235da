"""One suite that both transports pass."""

import pytest
from support import everything_stored, questions, verdict

import evalpipe as ep
from benchmarks.provider import Answer, completion, refusal

KEY = "sk-test-4f9a7c1e22b84d0c"


@pytest.fixture(params=["auto", "litellm"])
def model(request, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return server.model(transport=request.param) | {"name": "openai/gpt-6-luna"}


def ask(model, count=1, **settings):
    return ep.evaluate(questions(count), ["exact_match"], prompt="{input}", model=model, **settings)


def judged(model, count=1):
    judge = ep.builtin("classifier", prompt="{input}", choices={"good": 1, "bad": 0})
    return ep.evaluate(questions(count), [judge], judge=model | {"concurrency": 1})


def test_the_request_has_only_what_the_user_set(server, model):
    ask(model)
    (request,) = server.requests
    assert request.path == "/v1/chat/completions"
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert request.json == {
        "model": "gpt-6-luna",
        "messages": [{"role": "user", "content": "question 0"}],
    }


def test_params_are_sent_and_a_seed_is_offset_by_the_trial(server, model):
    params = {
        "temperature": 1,
        "seed": 7,
        "extra_body": {"top_k": 2},
        "extra_headers": {"X-A": "b"},
    }
    ask(model | {"params": params}, n_trials=3)
    assert sorted(request.json["seed"] for request in server.requests) == [7, 8, 9]
    request = server.requests[0]
    assert (request.json["temperature"], request.json["top_k"], request.headers["x-a"]) == (
        1,
        2,
        "b",
    )


def test_tokens_and_list_prices(model):
    stage = ask(model, 10).summary["stages"]["target"]
    assert (stage["input_tokens"], stage["output_tokens"]) == (1000, 200)
    assert stage["cost"] == pytest.approx(1000 * 0.1e-6 + 200 * 0.5e-6)


def test_no_known_price_is_unknown_and_not_zero(model):
    summary = ask(model | {"name": "openai/private"}, 2).summary
    assert (summary["cost"], summary["spent"], summary["tokens"]) == (None, None, 240)
    priced = ask(model | {"name": "openai/other", "price": {"input": 1, "output": 10}})
    assert priced.summary["cost"] == pytest.approx(300e-6)


def test_there_is_one_retry_layer(server, model):
    server.script = lambda request: refusal(500)
    result = ask(model, retries=2)
    assert len(server.requests) == 3
    assert "500" in result.rows["target_error"][0]


def test_a_bad_request_is_not_retried(server, model):
    server.script = lambda request: refusal(400, "context too long")
    assert "context too long" in ask(model).rows["target_error"][0]
    assert len(server.requests) == 1


def test_retry_after_holds_back_the_whole_pool(server, model):
    server.script = lambda request: refusal(429) if len(server.requests) == 3 else None
    assert ask(model | {"concurrency": 1}, 6).passed
    assert server.requests[3].at - server.requests[2].at >= 1


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (refusal(401, f"Incorrect API key: {KEY}"), "refused the key. Check OPENAI_API_KEY"),
        (
            refusal(429, "You exceeded your current quota", code="insufficient_quota"),
            "out of quota. Check OPENAI_API_KEY",
        ),
        (refusal(404, "no such model"), "was not found"),
    ],
)
def test_a_refusal_that_will_not_pass_stops_the_run(server, model, answer, said):
    server.script = lambda request: answer
    result = ask(model, 300)
    assert said in result.summary["incomplete"]
    assert len(server.requests) <= 32
    assert result.metrics["exact_match"]["errors"] == 300
    assert KEY not in everything_stored()


def test_a_row_that_never_answers_times_out(server, model):
    server.script = lambda r: Answer({}, delay=60) if r.prompt == "question 1" else None
    result = ask(model, 3, timeout=1, retries=0)
    assert list(result.scores["status"]) == ["ok", "error", "ok"]
    assert "timeout" in result.rows["target_error"][1]


def test_an_error_in_a_200_is_never_an_output(server, model):
    server.script = lambda request: Answer({"error": {"message": "overloaded"}})
    assert not ask(model, retries=0).passed
    server.script = lambda request: "answer 0"
    assert ask(model).metrics["exact_match"]["mean"] == 1


def test_a_server_that_is_down_is_an_error(server, model):
    server.close()
    assert "gpt-6-luna" in ask(model, retries=0).rows["target_error"][0]


def test_reasoning_is_split_off(server, model):
    server.script = lambda request: "<think>hm</think>\n\nanswer 0"
    assert list(ask(model).rows.loc[0, ["output", "target_reasoning"]]) == ["answer 0", "hm"]


def test_a_judge_asks_for_the_explanation_before_the_label(server, model):
    assert judged(model).passed
    schema = server.requests[0].json["response_format"]["json_schema"]["schema"]
    assert list(schema["properties"]) == ["explanation", "label"]
    assert schema["properties"]["label"]["enum"] == ["good", "bad"]


def test_a_rejected_response_format_goes_in_the_prompt(server, model):
    def script(request):
        if "response_format" in request.json:
            return refusal(400, "unsupported parameter")
        return "no idea" if "question 2" in request.prompt else verdict("good")

    server.script = script
    assert list(judged(model, 3).scores["status"]) == ["ok", "ok", "error"]
    assert ["response_format" in request.json for request in server.requests] == [True] + [
        False
    ] * 4
    assert '"enum": ["good", "bad"]' in server.requests[1].prompt


def test_a_cut_off_verdict_is_not_repaired_and_its_tokens_count(server, model):
    server.script = lambda request: Answer(completion('{"label":"go', "length"))
    result = judged(model)
    assert "cut off" in result.scores["error"][0]
    assert (len(server.requests), result.summary["tokens"]) == (1, 120)


def test_embeddings(server, model):
    def script(request):
        data = [
            {"index": n, "embedding": [1, len(text)]}
            for n, text in enumerate(request.json["input"])
        ]
        return Answer(
            {"object": "list", "data": data, "usage": {"prompt_tokens": 7, "total_tokens": 7}}
        )

    server.script = script
    rows = [
        {"output": "a", "expected": ["abc", "b"]},
        {"output": "a", "expected": "ab"},
        {"output": "", "expected": "a"},
    ]
    similar = ep.builtin("embedding_similarity", model="e")
    result = ep.evaluate(
        rows, [similar], models={"e": model | {"name": "openai/text-embedding-3-small"}}
    )
    assert list(result.scores["score"]) == pytest.approx([1, 3 / 10**0.5, 0])
    assert (server.requests[0].path, result.summary["tokens"]) == ("/v1/embeddings", 7)


def test_litellm_translates_for_other_providers(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    reply = {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "stop_reason": "end_turn",
    }
    reply |= {
        "content": [{"type": "text", "text": "answer 0"}],
        "usage": {"input_tokens": 5, "output_tokens": 2},
    }
    server.script = lambda request: Answer(reply)
    result = ask({"name": "anthropic/claude-haiku-5-5", "api_base": server.url})
    assert (result.metrics["exact_match"]["mean"], result.summary["tokens"]) == (1, 7)
    assert (server.requests[0].path, server.requests[0].headers["x-api-key"]) == (
        "/v1/messages",
        KEY,
    )


def test_an_own_endpoint_and_a_cached_run_need_no_litellm(project, server):
    project.write(".env", f"MY_KEY={KEY}\n")
    project.write(
        "app.py",
        "import atexit, sys\natexit.register(lambda: print('litellm' in sys.modules))\nok = lambda output: 1",
    )
    model = server.model(api_key_env="MY_KEY")
    project.spec(
        dataset=questions(2), model=model, target={"prompt": "{input}"}, evaluators=["app:ok"]
    )
    assert project.run().err.strip() == "False"
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert project.run("model.transport=litellm").err.strip() == "False"
    assert project.run("model.transport=litellm", "--refresh").err.endswith("True\n")


@pytest.mark.parametrize(
    ("settings", "variables", "gets_key"),
    [
        ({}, {}, False),
        ({"transport": "litellm"}, {}, False),
        ({"api_key_env": "OPENAI_API_KEY"}, {}, True),
        ({}, {"OPENAI_BASE_URL": "http://vendor.test/v1"}, True),
        ({}, {"OPENAI_BASE_URL": "https://vendor.test/v1"}, False),
    ],
)
def test_openais_key_goes_to_another_host_only_if_the_user_says_so(
    project, server, settings, variables, gets_key
):
    """The server stands in as a proxy, so that the host need not exist."""
    model = {"name": "openai/gpt-6-luna", "api_base": "http://vendor.test/v1"} | settings
    server.script = lambda request: refusal(401, "no")
    target = {"prompt": "{input}"}
    project.spec(dataset=questions(1), target=target, model=model, evaluators=["exact_match"])
    proxy = {"HTTP_PROXY": server.url, "http_proxy": server.url}
    finished = project.run(code=3, env={"OPENAI_API_KEY": KEY} | proxy | variables)
    (request,) = server.requests
    assert (KEY in request.headers.get("authorization", "")) == gets_key
    assert ("api_key_env" in finished.out + finished.err) != gets_key
