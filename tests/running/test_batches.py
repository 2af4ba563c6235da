"""`batch: true`, in OpenAI's protocol and in Anthropic's."""

import json
import re
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import questions, verdict

from benchmarks.batch_apis import AnthropicBatches, Batches, OpenAiBatches
from evalpipe.llm.batch.queue import split

JUDGE = {"use": "classifier", "params": {"prompt": "Is {output} ok?", "choices": {"y": 1, "n": 0}}}
HALF_PRICE = (100 * 0.1e-6 + 20 * 0.5e-6) / 2


def answer(body):
    kind, number = re.search(r"(question|answer) (\d+)", json.dumps(body["messages"])).groups()
    return f"answer {number}" if kind == "question" else verdict("yn"[int(number) % 2])


@pytest.fixture(params=[OpenAiBatches, AnthropicBatches])
def api(request, project, server):
    server.script = made = request.param(answer)
    model = server.model(batch=True) | {"name": made.name}
    project.spec(
        dataset=questions(20),
        model=model,
        judge=model,
        target={"prompt": "{input}"},
        evaluators={"exact_match": None, "judged": JUDGE},
    )
    return made


openai_only = pytest.mark.parametrize("api", [OpenAiBatches], indirect=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_target_and_a_judge_take_two_rounds_at_half_price(project, server, api):
    assert "at the batch price" in project.cli("plan", "spec.yaml").out
    finished = project.run()
    assert api.sizes == [20, 20]
    assert finished.metrics["exact_match"]["mean"] == 1
    scores = finished.table("scores")
    assert list(scores[scores["metric"] == "judged"]["score"]) == [1, 0] * 10
    assert finished.run["spent"] == pytest.approx(40 * HALF_PRICE)
    assert finished.run["stages"]["target"]["latency"] is None
    server.take()
    again = project.run("judge.batch=false")
    assert again.run["spent"] == 0 and not server.requests
    assert again.run["cost"] == pytest.approx(40 * HALF_PRICE)
    assert not list(Path("outputs/cache/batches").rglob("*.json"))


def test_failed_and_expired_requests_are_errors_of_their_rows_and_go_again(project, api):
    fates = {"answer 3": Batches.FAILS, "answer 7": Batches.EXPIRES}
    api.outcome = lambda body: fates.get(answer(body), answer(body))
    errors = project.run("evaluators=[exact_match]", code=3).table("rows")["target_error"].dropna()
    assert list(errors.index) == [3, 7]
    assert "too long" in errors[3] and "expired" in errors[7]
    api.outcome = answer
    assert project.run("evaluators=[exact_match]").metrics["exact_match"]["mean"] == 1
    assert api.sizes == [20, 2]


@pytest.mark.parametrize("moment", ["while waiting", "before the batch's id came"])
def test_after_sigkill_nothing_is_submitted_twice(project, api, moment):
    api.is_held = True
    api.creation_delay = 0 if moment == "while waiting" else 30
    process = project.start("run", "spec.yaml", "model.version=null")
    try:
        wait_until(lambda: api.batches)
        if moment == "while waiting":
            assert re.match(r"batch batch_0 of .*submitted, 20 requests", process.stderr.readline())
            assert "stop this command and run it again" in process.stderr.readline()
    finally:
        process.kill()
        process.communicate()
    api.is_held, api.creation_delay = False, 0
    assert project.run("model.version=null").metrics["judged"]["scored"] == 20
    assert api.sizes == [20, 20]


def test_a_submission_whose_reply_was_lost_is_found_and_not_repeated(project, api):
    api.lost_replies = 1
    project.run("evaluators=[exact_match]")
    assert api.sizes == [20]


@openai_only
def test_a_full_queue_is_met_with_smaller_batches(project, api):
    api.most_queued = 10
    assert project.run("evaluators=[exact_match]").metrics["exact_match"]["mean"] == 1
    assert api.sizes == [20, 10, 10]


@openai_only
def test_a_slow_function_feeds_one_batch(project, api):
    app = """
    import time

    def answer(question):
        time.sleep(0.6)
        return question.replace("question", "answer")
    """
    project.write("app.py", app)
    project.run("target=app:answer", "execution.n_jobs=7")
    assert api.sizes == [20]


@openai_only
def test_a_batch_that_could_pass_the_budget_is_not_submitted(project, api):
    run = project.run(
        "execution.max_cost=0.001", "model.params.max_tokens=900", "judge.batch=false", code=3
    ).run
    assert "budget" in run["incomplete"]
    assert not api.batches and run["requests"]["sent"] == 0


@openai_only
def test_a_waiting_batch_is_noted_never_dropped_and_needs_no_budget(project, api):
    arguments = ["evaluators=[exact_match]", "model.params.max_tokens=900"]
    api.is_held = True
    process = project.start("run", "spec.yaml", *arguments)
    try:
        assert "submitted" in process.stderr.readline()
    finally:
        process.kill()
        process.communicate()
    api.is_held = False
    notes = project.run(*arguments, "target.prompt=So {input}").run["notes"]
    assert any("batch_0" in note and "20 replies" in note for note in notes)
    batches, api.batches = api.batches, {}
    assert "same account" in project.run(*arguments, code=3).run["incomplete"]
    api.batches = batches
    assert not project.run(*arguments, "execution.max_cost=0.001").run["notes"]
    assert api.sizes == [20, 20]


@openai_only
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["model.name=hosted_vllm/m"], "only these providers"),
        (["evaluators=[latency]"], "latency"),
        (["execution.max_cost=1"], "max_tokens"),
        (["--no-cache"], "cache is off"),
        (["--until-decided", "gates.exact_match.min=0.5"], "--until-decided"),
        (["target=app:answer"], "your own code"),
    ],
)
def test_what_cannot_be_batched_is_refused_with_the_reason(project, server, api, arguments, reason):
    app = """
    import evalpipe as ep

    def answer(question):
        return ep.Model("judge").complete(question)
    """
    project.write("app.py", app)
    assert reason in project.cli("run", "spec.yaml", *arguments, code=2).err
    assert not server.requests


@openai_only
def test_code_that_turns_out_to_use_a_batched_model_stops_and_does_not_hang(project, api):
    app = """
    import evalpipe as ep

    def echo(question):
        return question

    def grounded(output):
        return ep.builtin("toxicity").evaluate({"output": output})[0].score
    """
    project.write("app.py", app)
    run = project.run("evaluators=[app:grounded]", "target=app:echo", code=3).run
    assert "can't wait for a batch" in run["incomplete"] and not api.batches


@pytest.mark.large
def test_120_000_requests_are_split_to_the_providers_limit(project, api):
    project.write("rows.jsonl", questions(120_000))
    finished = project.run("dataset=rows.jsonl", "evaluators=[exact_match]")
    assert api.sizes == ([100_000, 20_000] if api.most == 100_000 else [50_000, 50_000, 20_000])
    assert finished.metrics["exact_match"]["mean"] == 1
    assert finished.run["spent"] == pytest.approx(120_000 * HALF_PRICE)


@given(st.lists(st.binary(max_size=9)), st.integers(1, 5), st.integers(10, 30))
def test_a_split_keeps_every_line_in_order_within_both_limits(lines, count, size):
    parts = list(split({str(n): line for n, line in enumerate(lines)}, count, size))
    assert [line for part in parts for line in part.values()] == lines
    assert all(0 < len(part) <= count and len(b"\n".join(part.values())) < size for part in parts)


def test_the_openai_sdk_can_use_the_stand_in(server):
    import openai

    server.script = OpenAiBatches(answer)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k")
    route, body = "/v1/chat/completions", {"messages": [{"content": "question 4"}]}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": route, "body": body})
    file = client.files.create(file=("a.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h")
    assert [each.input_file_id for each in client.batches.list()] == [file.id]
    results = client.files.content(client.batches.retrieve(batch.id).output_file_id).json()
    assert results["response"]["body"]["choices"][0]["message"]["content"] == "answer 4"


def test_the_anthropic_sdk_can_use_the_stand_in(server):
    import anthropic

    server.script = AnthropicBatches(answer)
    batches = anthropic.Anthropic(base_url=server.url, api_key="k").messages.batches
    params = {"model": "m", "max_tokens": 9, "messages": [{"content": "question 4"}]}
    batch = batches.create(requests=[{"custom_id": "a", "params": params}])
    assert [each.request_counts.succeeded for each in batches.list()] == [1]
    (line,) = batches.results(batch.id)
    assert (line.custom_id, line.result.message.content[0].text) == ("a", "answer 4")
