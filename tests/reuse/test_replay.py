"""Whose a request is, when it is replayed, and what happens when it fails."""

import asyncio
import queue
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import openai
import protocols
import pytest
from support import ROOT, everything_stored, questions

import evalpipe as ep
from benchmarks.provider import Answer, Behaviour, completion, refusal

APP = """
import os, openai
client = openai.OpenAI(base_url=os.environ["URL"], api_key="none")

def ask(text, **more):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="m", messages=messages, **more).choices[0].message.content

def answer(question):
    return ask(question)
"""


class App:
    def __init__(self, server):
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        self.models = {"m": server.model(price={"input": 10, "output": 0})}

    def ask(self, text, model="m", **more):
        messages = [{"role": "user", "content": text}]
        reply = self.client.chat.completions.create(model=model, messages=messages, **more)
        return reply.choices[0].message.content

    def answer(self, question):
        return self.ask(question)

    def or_sorry(self, question):
        try:
            return self.ask(question)
        except Exception:
            return "Sorry"

    def run(self, fn, rows=3, **settings):
        rows = questions(rows) if isinstance(rows, int) else rows
        return ep.evaluate(rows, ["tokens"], fn, **{"models": self.models} | settings)


@pytest.fixture
def app(server):
    server.script = protocols.varying(server)
    return App(server)


@pytest.fixture
def spec(project, server, monkeypatch):
    def write(rows, more="", **keys):
        project.write("app.py", APP + more)
        models = {"m": server.model(price={"input": 10, "output": 0})}
        keys = {"target": "app:answer", "models": models, "evaluators": ["tokens"]} | keys
        project.spec(dataset=questions(rows), **keys)

    monkeypatch.setenv("URL", f"{server.url}/v1")
    server.script = protocols.varying(server)
    return write


def outputs(run):
    return list(run.rows["output"])


def test_rows_trials_and_repeats_are_separate_samples_and_an_embedding_is_one(server, app):
    def fn(question):
        app.client.embeddings.create(model="m", input="the same", encoding_format="float")
        return [app.ask("the same") for _ in range(2)]

    cold, warm = (outputs(app.run(fn, ["a", "a", "b"], n_trials=2)) for _ in range(2))
    assert len({reply for replies in cold for reply in replies}) == 12
    assert (warm, len(server.requests)) == (cold, 13)


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("way", ["thread", "executor", "pool"])
def test_a_request_from_the_apps_own_threads_is_its_rows(server, app, way):
    def script(request):
        usage = {"prompt_tokens": 100 + int(request.prompt.split()[1]), "completion_tokens": 0}
        return Answer(completion(request.prompt) | {"usage": usage}, delay=0.01)

    server.script = script
    with ThreadPoolExecutor(4) as executor, ThreadPool(4) as pool:
        hand_over = {
            "thread": in_a_thread,
            "executor": lambda work: executor.submit(work).result(),
            "pool": pool.apply,
        }[way]
        runs = [app.run(lambda q: hand_over(lambda: app.ask(q)), 64) for _ in range(2)]
    assert [list(run.rows["target_tokens"]) for run in runs] == [list(range(100, 164))] * 2
    assert len(server.requests) == 64


def test_threads_that_make_the_same_request_get_their_own_samples_again(server, app):
    def vote(delays):
        def sample(delay):
            time.sleep(delay)
            return app.ask("the same")

        with ThreadPoolExecutor(4) as pool:
            return app.ask(str(list(pool.map(sample, delays))))

    app.run(lambda q: vote([0, 0.03, 0.06, 0.09]), 1)
    app.run(lambda q: vote([0.09, 0.06, 0.03, 0]), 1)
    assert len(server.requests) == 5


def test_a_request_of_no_known_row_counts_for_the_run_and_is_not_stored(server, app):
    tasks = queue.Queue()

    def serve():
        while task := tasks.get():
            task[1].put(app.ask(task[0]))

    def fn(question):
        tasks.put((question, reply := queue.Queue()))
        return reply.get()

    threading.Thread(target=serve, daemon=True).start()
    runs = [app.run(fn) for _ in range(2)]
    tasks.put(None)
    assert (len(server.requests), runs[1].summary["spent"]) == (6, pytest.approx(0.003))
    assert runs[1].metrics["tokens"]["skipped"] == 3
    assert "no known row" in runs[1].summary["notes"][0]


def test_each_trial_has_its_own_seed_in_a_pool(server):
    model = ep.Model(**server.model(params={"seed": 0}))
    with ThreadPoolExecutor(8) as pool:
        ep.run(lambda q: pool.submit(model.complete, q).result(), ["q"], n_trials=8)
    assert sorted(request.json["seed"] for request in server.requests) == list(range(8))


def test_two_runs_at_once_keep_their_own_models(server):
    server.behaviour = Behaviour(latency=0.01)
    pool = ThreadPoolExecutor(8)

    def fn(question):
        return pool.submit(ep.Model("m").complete, question).result()

    async def both():
        runs = (
            ep.aevaluate(questions(40), ["tokens"], fn, name=name, models={"m": server.model(name)})
            for name in "ab"
        )
        return await asyncio.gather(*runs)

    assert [{text[-1] for text in outputs(run)} for run in asyncio.run(both())] == [{"a"}, {"b"}]


def test_tokens_that_only_spans_report_belong_to_their_rows():
    def fn(question):
        time.sleep(0.01)
        with ep.traces.span(kind="llm") as step:
            step.set_attribute("llm.token_count.prompt", 100)

    run = ep.evaluate(questions(64), ["tokens"], fn)
    assert (list(run.rows["target_tokens"]), run.summary["cost"]) == ([100] * 64, None)


def test_a_reply_with_no_usage_has_unknown_tokens(server, app):
    server.script = lambda request: Answer(completion("a") | {"usage": None})
    run = app.run(app.answer, gates={"tokens": {"max": 50}})
    assert (run.passed, run.metrics["tokens"]["skipped"], run.summary["cost"]) == (False, 3, None)


def test_an_own_endpoint_needs_a_version_and_a_note_shows_the_entry(server, app):
    runs = [app.run(lambda q: app.ask(q, "gpt-4o-mini"), models={}) for _ in range(2)]
    assert (len(server.requests), runs[1].summary["spent"]) == (6, pytest.approx(3 * 27e-6))
    entry = f'{{name: "openai/gpt-4o-mini", api_base: "{server.url}/v1", version: 1}}'
    assert entry in runs[1].summary["notes"][0]
    assert not list(Path("outputs/cache").rglob("*.parquet"))


def test_a_new_version_of_the_model_or_refresh_asks_again(server, app):
    app.run(app.answer)
    refreshed = outputs(app.run(app.answer, refresh=True))
    assert (outputs(app.run(app.answer)), len(server.take())) == (refreshed, 6)
    app.run(app.answer, models={"m": server.model(version=2)})
    assert len(server.take()) == 3


def test_requests_that_differ_for_no_edit_get_a_note(app):
    runs = [app.run(lambda q: app.ask(f"{time.time()} {q}")) for _ in range(2)]
    assert ["timestamp" in str(run.summary["notes"]) for run in runs] == [False, True]


@pytest.mark.parametrize(
    ("more", "sent"),
    [
        ({"web_search_options": {}}, 2),
        ({"tools": [{"type": "web_search"}]}, 2),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 1),
        ({"text": [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]}, 2),
        ({"text": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]}, 1),
        ({"text": [{"type": "file", "file": {"file_id": "file-1"}}]}, 2),
        ({"text": "Is https://example.com a URL?"}, 1),
    ],
)
def test_a_request_that_reads_something_unseen_is_always_sent(server, app, more, sent):
    for _ in range(2):
        app.run(lambda q: app.ask(**{"text": q} | more), 1)
    assert len(server.requests) == sent


def test_a_prompt_that_searches_is_always_sent(server):
    for _ in range(2):
        ep.evaluate(["q"], ["tokens"], prompt="{input}", model=server.model("sonar"))
    assert len(server.requests) == 2


def test_an_expired_id_fails_no_row(server, app):
    known = set()

    def script(request):
        if request.json.get("previous_response_id", "") not in {"", *known}:
            return refusal(400, "Previous response not found", code="previous_response_not_found")
        answer = protocols.varying(server)(request)
        known.add(answer.body["id"])
        return answer

    def fn(question):
        first = app.client.responses.create(model="m", input=question)
        return app.client.responses.create(model="m", input="?", previous_response_id=first.id).id

    server.script = script
    app.run(fn, 1)
    assert app.run(fn, 1).summary["requests"] == {"sent": 1, "replayed": 1}
    known.clear()
    assert app.run(fn, 1).passed


def test_the_last_reply_before_an_error_is_asked_for_again(server, app):
    def fn(question):
        return app.ask(question) and int(app.ask("a number"))

    app.run(fn, 1)
    server.take()
    server.script = lambda request: "7"
    assert outputs(app.run(fn, 1)) == [7]
    assert [request.prompt for request in server.requests] == ["a number"]


def test_a_slip_in_the_function_loses_no_reply_that_was_paid_for(project, server, spec):
    spec(3)
    ep.run_spec("spec.yaml")
    project.edit("app.py", "return ask(question)", "return ask(question).stirp()")
    assert not ep.run_spec("spec.yaml").passed
    project.edit("app.py", "stirp", "strip")
    assert (ep.run_spec("spec.yaml").passed, len(server.take())) == (True, 3)
    project.edit("app.py", "ask(question).strip()", "int(ask(question))")
    server.script = lambda request: "7"
    assert [ep.run_spec("spec.yaml").passed for _ in range(2)] == [False, True]


def test_the_replies_before_a_failed_request_are_kept(server, app):
    def fn(question):
        return [app.ask(question), app.ask("then")]

    server.script = lambda request: refusal(400) if request.prompt == "then" else "ok"
    app.run(fn)
    server.take()
    server.script = lambda request: "ok"
    assert (app.run(fn).passed, len(server.requests)) == (True, 3)


@pytest.mark.parametrize(
    "failure",
    [
        refusal(500),
        Answer({"error": {"message": "upstream failed"}}),
        Answer(completion("half a rep", "error")),
        Answer(completion("", "insufficient_system_resource")),
        Answer({"choices": [{"message": {"content": ""}, "error": {"message": "failed"}}]}),
    ],
)
@pytest.mark.parametrize("own", [False, True])
def test_a_failure_is_retried_once_over_and_its_fallback_is_counted(server, app, failure, own):
    def through_evalpipe(question):
        try:
            return ep.Model("m").complete(question)
        except Exception:
            return "Sorry"

    fn = through_evalpipe if own else lambda question: app.or_sorry(question)
    server.script = lambda request: failure if request.prompt == "question 1" else "fine"
    run = app.run(fn, retries=1, version=1)
    assert (outputs(run), len(server.take())) == (["fine", "Sorry", "fine"], 4)
    assert run.summary["stages"]["target"]["fallbacks"] == 1
    assert "returned a fallback in 1 row" in run.summary["notes"][0]
    with pytest.raises(ep.UsageError, match="fallbacks"):
        run.as_baseline()
    server.script = lambda request: "back"
    assert (outputs(app.run(fn, version=1)), len(server.take())) == (["fine", "back", "fine"], 1)


def test_the_sdks_retries_do_not_multiply_ours_after_a_timeout(server, app):
    server.script = lambda request: Answer({}, delay=30)
    run = app.run(lambda q: app.ask(q, timeout=0.2), 1)
    assert ("APITimeoutError" in run.rows["target_error"][0], len(server.requests)) == (True, 2)


def test_a_limit_of_five_requests_a_second_loses_no_row(server, app):
    server.script, server.behaviour = lambda request: None, Behaviour(rps=5)
    assert (app.run(app.answer, 40).passed, server.counts["paid"]) == (True, 40)


def test_a_row_stopped_by_the_budget_is_not_scored_whatever_the_app_catches(server, app):
    run = app.run(app.or_sorry, 40, max_cost=0.01)
    assert (len(server.take()), run.summary["spent"]) == (10, pytest.approx(0.01))
    assert (run.metrics["tokens"]["scored"], "Sorry" in outputs(run)) == (10, False)
    replayed = app.run(app.or_sorry, questions(40)[::-1], max_cost=0)
    assert (replayed.metrics["tokens"]["scored"], len(server.requests)) == (10, 0)
    assert (app.run(app.or_sorry, 40, resume=True).passed, len(server.requests)) == (True, 30)


def test_a_budget_needs_a_price_before_anything_is_sent(server, app):
    run = app.run(app.answer, models={}, max_cost=1)
    assert ("price: {input" in run.summary["incomplete"], len(server.requests)) == (True, 0)


def test_a_replayed_request_counts_its_time_and_a_latency_gate_sends_it(server, app):
    server.script = protocols.varying(server, delay=0.3)

    def fn(question):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(app.ask, "abcd"))

    cold, warm = (app.run(fn, 1).rows["target_latency"][0] for _ in range(2))
    assert 0.29 < warm < cold + 0.45
    ep.evaluate(questions(1), ["latency"], fn, models=app.models, gates={"latency": {"max": 60}})
    assert len(server.requests) == 8


def test_a_provider_that_is_only_waited_for_gets_advice(server, app):
    server.script = protocols.varying(server, delay=0.3)
    assert "execution.n_jobs=8" in app.run(app.answer, 16, n_jobs=2).summary["notes"][0]


def test_a_batch_function_pays_only_for_new_rows(server, app):
    lengths = ep.evaluator(lambda input: [len(app.ask(q)) for q in input], scope="batch")
    for rows in (questions(70), questions(1, 99) + questions(70)):
        ep.evaluate(rows, [lengths], models=app.models)
    assert len(server.requests) == 71


def test_a_judges_own_function_is_replayed(server, app):
    server.script = lambda request: "yes"
    params = {"prompt": "Good? {input}", "choices": {"yes": 1, "no": 0}}
    judge = ep.builtin("classifier", completion_function=app.ask, **params)
    runs = [ep.evaluate(questions(3), [judge], models=app.models) for _ in range(2)]
    assert runs[1].summary["stages"]["classifier"]["requests"] == {"sent": 0, "replayed": 3}


INDEX = "\nINDEX = client.embeddings.create(model='m', input=['a', 'b'], encoding_format='float')"


def test_importing_is_part_of_the_run_and_plan_sends_nothing(project, server, spec):
    spec(2, INDEX)
    assert "import was cut short" in project.cli("plan", "spec.yaml").err
    assert not server.requests
    stages = [ep.run_spec("spec.yaml").summary["stages"]["target"] for _ in range(2)]
    assert [stage["requests"]["sent"] for stage in stages] == [3, 0]
    assert stages[0]["spent"] == stages[1]["cost"] == pytest.approx(0.0022)
    said = " ".join(project.cli("plan", "spec.yaml", "n_trials=5").out.split())
    assert "a function runs every time" in said and "at most about $0.01" in said
    assert len(server.requests) == 3


@pytest.mark.parametrize("backend", ["loky", "dask"])
def test_workers_share_the_replies_and_the_budget(project, server, spec, backend):
    spec(12, INDEX, execution={"backend": backend, "n_jobs": 2})
    stopped = project.run("execution.max_cost=0.0055", code=3)
    assert 0.004 < stopped.run["spent"] < 0.0065
    whole, warm = project.run(), project.run("execution.backend=threading")
    assert (len(server.requests), warm.run["requests"]) == (13, {"sent": 0, "replayed": 13})
    assert list(whole.table("rows")["target_tokens"]) == [120] * 12
    assert whole.table("rows")["output"].equals(warm.table("rows")["output"])


def test_after_a_kill_only_the_requests_in_flight_are_paid_again(project, server, spec):
    app = "\ndef answer(question):\n    return [ask(f'{question} {n}') for n in range(5)]"
    spec(40, app, models={"m": server.model(concurrency=16)})
    server.script = lambda request: Answer({}, delay=600) if len(server.requests) > 90 else "ok"
    process = project.start("run", "spec.yaml")
    server.wait_for(90 + 16)
    time.sleep(1)
    process.kill()
    process.communicate()
    server.take()
    server.script = lambda request: "ok"
    assert project.run().run["requests"] == {"sent": 110, "replayed": 90}


def test_resume_takes_no_other_commands_replies(server, spec):
    spec(4, models={})
    server.script = lambda request: refusal(400) if request.prompt == "question 3" else "first"
    ep.run_spec("spec.yaml", ["n_trials=1"])
    server.script = lambda request: "second"
    assert outputs(ep.run_spec("spec.yaml", resume=True)) == ["second"] * 4
    resumed = ep.run_spec("spec.yaml", ["n_trials=1", "execution.retries=1"], resume=True)
    assert outputs(resumed) == ["first"] * 3 + ["second"]


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_a_sweep_over_env_imports_the_app_for_each_run(project, spec, backend):
    project.write("settings.py", "import os\nTOP_K = int(os.environ['TOP_K'])")
    more = """
import settings
open("index", "w").write(str(settings.TOP_K))
def answer(question):
    return [settings.TOP_K, open("index").read()]
"""
    spec(1, more, execution={"backend": backend, "n_jobs": 1})
    sweep = ep.run_spec("spec.yaml", ["target.env.TOP_K=1,3"])
    assert [outputs(run) for run in sweep] == [[[1, "1"]], [[3, "3"]]]
    with pytest.raises(ep.UsageError, match="KeyError"):
        ep.run_spec("spec.yaml")


def test_stored_replies_of_format_1_are_replayed(project):
    shutil.copytree(ROOT / "tests/data/replies_1", ".", dirs_exist_ok=True)
    Path("stored").rename("outputs")
    finished = project.run("execution.max_cost=0")
    assert finished.run["requests"] == {"sent": 0, "replayed": 6}
    assert finished.metrics["exact_match"]["mean"] == 1


SECRET = "BLUE-FALCON-42"


def test_evaluators_see_a_secret_that_no_file_holds():
    rows = [{"input": "q", "expected": SECRET}]
    echo = ep.evaluator(lambda output: ep.Score(1, output, output), name="echo")
    settings = {"params": {"secret": SECRET}, "gates": {"contains": {"max": 0}}, "version": 1}
    for _ in range(2):
        run = ep.evaluate(rows, ["contains", echo], lambda q, secret: f"It is {secret}", **settings)
        assert (run.passed, run.metrics["contains"]["mean"]) == (False, 1)
    assert SECRET not in everything_stored()


def test_a_number_and_a_short_name_can_be_secrets(monkeypatch):
    monkeypatch.setenv("CARD_SECRET", "4242424242424242")
    run = ep.run(lambda q, pwd: [4242424242424242, pwd], ["q"], params={"pwd": "hunter2-x9"})
    assert run["output"][0] == ["[secret]", "[secret]"]
    assert not any(text in everything_stored() for text in ("42424242", "hunter2"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_holds_a_secret_is_not_stored(server, app, monkeypatch, stream):
    def fn(question):
        messages = [{"role": "user", "content": f"{question} {SECRET}"}]
        reply = app.client.chat.completions.create(model="m", messages=messages, stream=stream)
        return len(list(reply))

    monkeypatch.setenv("APP_SECRET", SECRET)
    server.script = lambda r: protocols.answer(r, SECRET if "question 1" in r.prompt else "no")
    app.run(fn)
    assert app.run(fn).summary["requests"] == {"sent": 1, "replayed": 2}
    assert SECRET not in everything_stored()


def test_the_entry_that_a_note_shows_is_enough_for_an_app_and_its_judge(
    project, server, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    project.write(
        "app.py",
        """
        import openai

        def answer(question):
            messages = [{"role": "user", "content": question}]
            return openai.OpenAI(api_key="none").chat.completions.create(model="m", messages=messages).id
        """,
    )
    spec = project.spec(
        dataset=questions(2), target="app:answer", judge="openai/m", evaluators=["qa"]
    )
    (entry,) = {
        "models:" + note.partition("models:")[2]
        for note in ep.run_spec(spec)[0].summary["notes"]
        if "models:" in note
    }
    spec.write_text(f"{spec.read_text()}{entry}\n")
    ep.run_spec(spec)
    server.take()
    assert ep.run_spec(spec).passed
    assert server.requests == []
