"""What hosted providers really answer, to evalpipe's own requests and to an app's SDK."""

import time

import pytest
from support import questions, verdict

import evalpipe as ep
from benchmarks.provider import Answer, completion, refusal
from evalpipe.llm import health


@pytest.fixture(params=["own", "sdk"])
def ask(request, server):
    """Runs some rows through a prompt, or through an app that uses the openai SDK."""

    def run(rows, model=(), **settings):
        rows = questions(rows) if isinstance(rows, int) else rows
        models = {"m": server.model(**dict(model))}
        if request.param == "own":
            settings |= {"prompt": "{input}", "model": "m"}
        else:
            import openai

            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k")

            def answer(question):
                messages = [{"role": "user", "content": question}]
                reply = client.chat.completions.create(model="m", messages=messages)
                return reply.choices[0].message.content

            settings["run_fn"] = answer
        return ep.evaluate(rows, ["exact_match"], models=models, **settings)

    return run


def number(request):
    return int(request.prompt.split()[1])


def errors(run):
    return run.metrics["exact_match"]["errors"]


def gemini(details):
    message = "You exceeded your current quota, please check your plan and billing details."
    error = {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": [details]}
    return Answer({"error": error}, 429)


def test_requests_that_are_too_large_fail_at_once_and_alone(server, ask):
    large = refusal(429, "Request too large for m on tokens per min (TPM): Limit 30000")
    server.script = lambda request: large if number(request) % 100 == 3 else None
    assert errors(ask(400)) == 4
    assert len(server.requests) == 400


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (refusal(429, "No", type="insufficient_quota", code="credit_balance_exhausted"), "quota"),
        (refusal(429, "No", code="project_spend_limit_exceeded"), "quota"),
        (refusal(429, "No", details={"error_code": "enforced_spend_limit_reached"}), "quota"),
        (gemini({"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]}), "quota"),
        (refusal(400, "You have reached your specified API usage limits."), "quota"),
        (refusal(402, "Insufficient credits"), "quota"),
        (refusal(400, "API key not valid. Please pass a valid API key."), "refused the key"),
        (refusal(400, "The model `m` is gone", code="model_decommissioned"), "not found"),
        (refusal(400, "Words that nobody has seen before"), "keeps failing"),
    ],
)
def test_a_failure_of_every_request_stops_the_run_early(server, ask, answer, said):
    server.script = lambda request: answer
    assert said in ask(400).summary["incomplete"]
    assert len(server.requests) <= 64


@pytest.mark.parametrize(
    "answer",
    [
        gemini({"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "1.5s"}),
        Answer({"error": {"message": "In-flight budget"}}, 402, headers={"retry-after": "1.5"}),
        Answer(
            {"error": {"message": "Slow down"}},
            429,
            headers={
                "x-ratelimit-limit-tokens": "900",
                "x-ratelimit-remaining-tokens": "0",
                "x-ratelimit-reset-tokens": "1s500ms",
            },
        ),
    ],
)
def test_a_wait_is_honoured_however_it_is_asked_for(server, ask, answer):
    server.script = lambda request: answer if len(server.requests) == 1 else None
    assert errors(ask(1)) == 0
    assert server.requests[1].at - server.requests[0].at >= 1.5


@pytest.mark.parametrize("transport", ["auto", "litellm"])
def test_geminis_own_errors_are_read_in_its_protocol(server, monkeypatch, transport):
    monkeypatch.setenv("GEMINI_API_KEY", "k")
    wait = gemini({"retryDelay": "1.5s"})
    empty = gemini({"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]})
    server.script = lambda request: wait if len(server.requests) == 1 else empty
    model = {"name": "gemini/gemini-3.8-flash", "api_base": server.url, "transport": transport}
    run = ep.evaluate(questions(1), ["exact_match"], prompt="{input}", model=model)
    first, second = server.requests
    assert second.at - first.at >= 1.5 and "out of quota" in run.summary["incomplete"]


def test_an_allowance_that_is_used_up_slows_the_run_before_any_429(server, ask):
    left = {"limit": "10", "remaining": "0", "reset": "2s"}
    headers = {f"x-ratelimit-{name}-requests": value for name, value in left.items()}
    server.script = lambda request: Answer(completion("a"), headers=headers)
    ask(6, {"concurrency": 1})
    assert server.requests[-1].at - server.requests[0].at >= 0.7


def test_moderation_is_the_rows_error_also_when_it_is_the_first_request(server, ask):
    flagged = refusal(403, "This model requires moderation. Your input was flagged.")
    server.script = lambda request: flagged if number(request) == 2 else None
    for _ in range(2):
        run = ask(5, max_error_rate=0.5)
        assert (errors(run), run.summary["incomplete"]) == (1, None)


def test_a_stretch_of_rows_that_fail_does_not_keep_the_others_from_finishing(server, ask):
    server.script = lambda request: refusal(500) if 50 <= number(request) < 90 else None
    for _ in range(2):
        assert errors(ask(200, {"concurrency": 4}, retries=1)) == 40


@pytest.mark.parametrize("ask", ["own"], indirect=True)
@pytest.mark.parametrize("seconds", [1.5, pytest.param(60, marks=pytest.mark.large)])
def test_an_outage_longer_than_the_retries_loses_no_row(server, ask, monkeypatch, seconds):
    if seconds < 60:
        monkeypatch.setattr("evalpipe.llm.channel.RETRIES", 1)
    assert seconds < health.OUTAGE_SECONDS

    def script(request):
        is_out = len(server.requests) > 20 and time.monotonic() < server.requests[20].at + seconds
        return refusal(503) if is_out else None

    server.script = script
    assert errors(ask(100, retries=1 if seconds < 60 else 6)) == 0


@pytest.mark.parametrize(
    "failure",
    [
        {"error": {"code": 502, "message": "Upstream"}},
        {"finish_reason": "error"},
        {"finish_reason": "insufficient_system_resource"},
    ],
)
def test_a_failure_inside_a_200_is_retried_and_never_kept(server, ask, failure):
    reply = completion("half an ans")
    reply["choices"][0] |= failure
    server.script = lambda request: Answer(reply)
    assert errors(ask(1, retries=1)) == 1
    assert len(server.take()) == 2
    server.script = lambda request: "answer 0"
    assert ask(1).metrics["exact_match"]["mean"] == 1


def test_long_rows_after_short_ones_keep_to_the_budget(server, ask):
    def script(request):
        usage = {"prompt_tokens": len(request.prompt) // 4, "completion_tokens": 5}
        return Answer(completion("a") | {"usage": usage}, delay=0.02)

    server.script = script
    long = [{"input": f"question {n} " + "word " * 3000, "expected": "a"} for n in range(200)]
    run = ask(questions(20) + long, {"price": {"input": 1, "output": 1}}, max_cost=0.01)
    assert "budget" in run.summary["incomplete"]
    assert 0.005 < run.summary["spent"] <= 0.01


def test_a_reply_that_was_cut_off_or_refused_is_scored_and_counted(server):
    replies = [completion("answer 0"), completion("ans", "length"), completion("", "length")]
    replies += [completion(None, refusal="No."), completion("", "content_filter")]
    server.script = lambda request: Answer(replies[number(request)])
    for _ in range(2):
        run = ep.evaluate(questions(5), ["exact_match"], prompt="{input}", model=server.model())
        assert (run.metrics["exact_match"]["mean"], errors(run)) == (0.2, 0)
        reasons = ["stop", "length", "length", "refusal", "content_filter"]
        assert list(run.rows["target_finish_reason"]) == reasons
        stage = run.summary["stages"]["target"]
        assert (stage["cut_off"], stage["refused"]) == (2, 2)
        assert any("cut off in 2 rows" in note for note in run.summary["notes"])


def test_a_schema_refused_while_many_requests_are_in_flight_loses_no_row(server):
    def script(request):
        if "response_format" not in request.json:
            return verdict("good")
        body = {"error": {"message": "This response_format type is unavailable now"}}
        return Answer(body, 400, delay=0.1 + 0.01 * number(request))

    server.script = script
    judge = ep.builtin("classifier", prompt="{input}", choices={"good": 1, "bad": 0})
    run = ep.evaluate(questions(60), [judge], judge=server.model(concurrency=40))
    assert run.metrics["classifier"]["scored"] == 60


def test_logprobs_that_are_forbidden_are_done_without(server):
    forbidden = refusal(403, "You are not allowed to request logprobs from this model")
    server.script = lambda request: forbidden if "logprobs" in request.json else None
    judge = ep.builtin("criteria", criteria="Good", logprobs=True)
    run = ep.evaluate([{"input": "q", "output": "a"}], [judge], judge=server.model())
    assert run.metrics["criteria"]["scored"] == 1


def test_no_request_embeds_more_than_100_texts(server):
    def script(request):
        if len(texts := request.json["input"]) > 100:
            return refusal(400, "at most 100 requests can be in one batch")
        data = [{"index": n, "embedding": [1, int(t.split()[1])]} for n, t in enumerate(texts)]
        return Answer({"data": data, "usage": {"prompt_tokens": 1}})

    server.script = script
    rows = [{"output": f"a {n}", "expected": f"b {n}"} for n in range(300)]
    similar = ep.builtin("embedding_similarity", model="e")
    run = ep.evaluate(rows, [similar], models={"e": server.model()})
    assert list(run.scores["score"]) == pytest.approx([1] * 300)


@pytest.mark.parametrize("client", ["own", "sdk"])
def test_a_prompt_that_ollama_cut_is_an_error(server, client):
    def script(request):
        read = min(len(request.prompt) // 4, 4096)
        reply = {"model": "m", "message": {"role": "assistant", "content": "a"}, "done": True}
        return Answer(reply | {"prompt_eval_count": read, "eval_count": 1})

    def answer(question):
        import ollama

        messages = [{"role": "user", "content": question}]
        return ollama.Client(server.url).chat("m", messages).message.content

    server.script = script
    model = {"name": "ollama_chat/m", "api_base": server.url}
    target = {"run_fn": answer} if client == "sdk" else {"prompt": "{input}", "model": model}
    rows = [{"input": "words " * count, "expected": "a"} for count in (2000, 3000, 9000)]
    run = ep.evaluate(rows, ["exact_match"], **target)
    assert ["num_ctx" in str(error) for error in run.rows["target_error"]] == [False, True, True]
