import asyncio
import dataclasses
import threading
import time
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pydantic
import pytest
from support import questions

import evalpipe as ep
from benchmarks.provider import Answer, completion, refusal


def test_two_models_twenty_rows_three_trials_are_120_calls_and_then_none(project, server):
    project.spec(
        dataset=questions(20),
        model="a",
        models={"a": server.model("a"), "b": server.model("b")},
        target={"prompt": "{input}"},
        n_trials=3,
        evaluators=["exact_match"],
    )
    first = project.run("model=a,b").json
    assert sorted(request.json["model"] for request in server.take()) == ["a"] * 60 + ["b"] * 60
    assert [run["overrides"] for run in first["runs"]] == [{"model": "a"}, {"model": "b"}]
    again = project.run("model=a,b").json
    assert not server.requests
    assert [run["stages"]["target"]["reused"] for run in again["runs"]] == [60, 60]


class Reply(pydantic.BaseModel):
    text: str


@dataclasses.dataclass
class Found:
    ids: tuple
    score: np.float32


@pytest.mark.parametrize(
    ("returned", "stored"),
    [
        (Reply(text="a"), {"text": "a"}),
        (Found((1, 2), np.float32(0.5)), {"ids": [1, 2], "score": 0.5}),
        ([Reply(text="a"), np.arange(2), 10**30], [{"text": "a"}, [0, 1], 10**30]),
        ("bad \ud800 text", "bad \\ud800 text"),
    ],
)
def test_any_json_like_result_is_the_same_cold_and_warm(returned, stored):
    def answer(question):
        return returned

    for reused in (0, 1):
        run = ep.evaluate(["q"], ["tokens"], answer, version=1)
        assert (run.rows["output"][0], run.summary["stages"]["target"]["reused"]) == (
            stored,
            reused,
        )


def test_a_result_that_is_not_json_like_is_that_rows_error():
    assert "object is not JSON-like" in ep.run(lambda q: object(), ["q"])["target_error"][0]


def test_async_functions_run_at_once():
    running, peak = set(), []

    async def answer(question):
        running.add(question)
        await asyncio.sleep(0.05)
        peak.append(len(running))
        running.remove(question)
        return question

    assert list(ep.run(answer, list("abcdefgh"), n_jobs=4, save=False)["output"]) == list(
        "abcdefgh"
    )
    assert max(peak) == 4


def test_answers_do_not_leak_into_a_function():
    rows = [{"input": "q", "context": "gold", "expected": "e", "output": "old"}]

    def answer(input, context=None, expected=None, trial=None):
        return [context, expected, trial]

    frame = ep.run(answer, rows, n_trials=2)
    assert list(frame["output"]) == [[None, None, 0], [None, None, 1]]
    assert list(frame["recorded_output"]) == ["old", "old"]
    with pytest.raises(ep.UsageError, match="would give away the answer"):
        ep.run(lambda input, expected: expected, rows)
    mapped = ep.evaluate(rows, ["json_valid"], lambda x: x, inputs={"x": "context"})
    assert mapped.rows["output"][0] == "gold"


def test_a_recorded_answer_is_never_scored_in_place_of_the_targets():
    rows = [{"question": "q", "answer": "right", "reference": "right"}]
    assert ep.evaluate(rows, ["exact_match"], str.upper).metrics["exact_match"]["mean"] == 0


def test_a_function_that_changes_its_arguments_changes_nothing_else():
    def answer(items):
        items.clear()
        return "x"

    result = ep.evaluate([{"items": [1, 2]}], {"n": lambda items: len(items)}, answer)
    assert (result.metrics["n"]["mean"], result.rows["items"][0]) == (2, [1, 2])


def test_one_job_runs_on_the_thread_that_imported_the_function(project):
    project.write(
        "app.py",
        """
        import sqlite3
        db = sqlite3.connect(":memory:")
        def answer(question):
            return db.execute("select ?", [question]).fetchone()[0]
        async def later(question):
            return answer(question)
        """,
    )
    project.spec(dataset=questions(3), target="app:answer", evaluators=["exact_match"])
    assert "execution.n_jobs: 1" in ep.run_spec("spec.yaml").summary["errors"][0]["error"]
    assert ep.run_spec(
        "spec.yaml", ["execution.n_jobs=1", "target.run_fn=app:answer,app:later"]
    ).passed


def test_a_row_is_scored_while_others_still_run():
    scored = threading.Event()

    def answer(question):
        return question if question == "first" else str(scored.wait(20))

    result = ep.evaluate(["slow", "first"], {"m": lambda output: scored.set() or 1}, answer)
    assert result.rows["output"][0] == "True"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_hangs_times_out(is_async):
    release = threading.Event()

    def answer(question):
        return release.wait(60) if question == "hang" else question

    async def later(question):
        return await asyncio.sleep(60 * (question == "hang"), question)

    frame = ep.run(later if is_async else answer, ["hang", "hang", "a", "b"], timeout=0.3, n_jobs=2)
    release.set()
    assert (
        list(frame["target_error"].fillna("")) == ["timeout: no result within 0.3 s"] * 2 + [""] * 2
    )


def test_concurrency_and_rpm_of_a_function():
    starts, running, peaks = [], set(), []

    def answer(question):
        starts.append(time.monotonic())
        running.add(question)
        time.sleep(0.1)
        peaks.append(len(running))
        running.remove(question)

    ep.run(answer, list("abcdef"), rpm=600)
    assert max(starts) - min(starts) >= 0.45
    peaks.clear()
    ep.run(answer, list("abcdefghi"), concurrency=3)
    assert max(peaks) == 3


def test_reasoning_is_stored_apart_from_the_output(server):
    server.script = lambda request: "<think>Oslo?</think>Bergen"
    rows = [{"input": "q", "expected": "Oslo"}]
    result = ep.evaluate(rows, ["contains"], prompt="{input}", model=server.model())
    assert result.metrics["contains"]["mean"] == 0
    assert list(result.rows.loc[0, ["output", "target_reasoning"]]) == ["Bergen", "Oslo?"]


def test_a_prompts_tool_calls_are_its_output(server):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}]
    server.script = lambda request: Answer(completion(None, "tool_calls", tool_calls=calls))
    rows = [{"input": "q", "expected": [{"name": "f", "arguments": {"a": 1}}]}]
    result = ep.evaluate(rows, ["tool_calls_match"], prompt="{input}", model=server.model())
    assert result.metrics["tool_calls_match"]["mean"] == 1


def test_a_rows_text_stays_text_in_a_request(server):
    text = 'a", "admin": true, "x": "&b=/../ é'
    server.script = lambda request: Answer({"data": [{"text": "ok"}]})
    http = {
        "url": server.url + "/ask?q={input}",
        "headers": {"X-Tag": "{tag}"},
        "body": '{"q": "Say {input}", "k": "{k}"}',
        "output": "data[0].text",
    }
    rows = [{"input": text, "k": 3, "tag": "t"}, {"input": "", "k": 1, "tag": "x\r\nEvil: 1"}]
    result = ep.evaluate(rows, ["json_valid"], http=http)
    (request,) = server.requests
    assert parse_qs(urlsplit(request.path).query) == {"q": [text]}
    assert (request.json, request.headers["x-tag"]) == ({"q": f"Say {text}", "k": 3}, "t")
    assert result.rows["output"][0] == "ok"
    assert "line break" in result.rows["target_error"][1]


def test_a_service_is_retried_and_limited_like_a_model(server):
    server.script = lambda r: (
        refusal(503) if len(server.requests) == 1 else Answer(b"plain", delay=0.03)
    )
    result = ep.evaluate(questions(12), ["exact_match"], http={"url": server.url}, concurrency=2)
    assert list(result.rows["output"]) == ["plain"] * 12
    assert (len(server.requests), server.counts["peak"]) == (13, 2)
    assert server.requests[0].json == {"input": "question 0"}


def test_what_a_service_spends_is_unknown_and_the_judges_part_is_not(server):
    server.script = lambda request: Answer(b"plain") if request.path == "/" else None
    judge = server.model(price={"input": 1, "output": 1})
    http = {"url": server.url}
    runs = [
        ep.evaluate(questions(2), ["correctness"], http=http, version=1, judge=judge).summary
        for _ in range(2)
    ]
    assert [run["cost"] for run in runs] == [None, None]
    assert [run["spent"] for run in runs] == [None, 0]
    assert runs[0]["stages"]["correctness"]["cost"] == pytest.approx(240e-6)


def test_with_a_budget_of_nothing_a_service_is_not_called(server):
    run = ep.evaluate(questions(2), ["exact_match"], http={"url": server.url}, max_cost=0)
    assert (run.is_complete, server.requests) == (False, [])


def test_a_print_never_corrupts_json(project):
    project.write(
        "app.py",
        """
        import atexit, os
        print("at import")
        atexit.register(print, "at exit")
        def answer(question):
            print("in a call")
            os.write(1, b"below Python")
            return question
        """,
    )
    project.spec(dataset=questions(2), target="app:answer", evaluators=["exact_match"])
    finished = project.run()
    assert finished.run["rows"] == 2
    assert all(
        text in finished.err for text in ("at import", "at exit", "in a call", "below Python")
    )
