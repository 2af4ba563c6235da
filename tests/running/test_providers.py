"""Providers under stress, and the budget."""

import asyncio

import pytest
from support import everything_stored, questions

import evalpipe as ep
from benchmarks.provider import Answer, Behaviour, refusal


@pytest.fixture
def spec(project, server):
    def write(rows, execution=None, **settings):
        project.write("rows.jsonl", questions(rows))
        keys = {"model": server.model(**settings), "target": {"prompt": "{input}"}}
        project.spec(dataset="rows.jsonl", evaluators=["exact_match"], execution=execution, **keys)

    return write


def test_random_failures_lose_no_row_and_concurrency_does_not_collapse(project, server, spec):
    spec(150)
    server.behaviour = Behaviour(latency=0.1, fail=0.2)
    assert project.run().metrics["exact_match"]["scored"] == 150
    assert server.counts["paid"] == 150
    assert server.counts["peak"] >= 30


def test_a_rate_limit_is_found_and_kept(project, server, spec):
    spec(250)
    server.behaviour = Behaviour(latency=0.1, rps=50)
    assert project.run().metrics["exact_match"]["scored"] == 250
    assert server.counts["throttled"] <= 100


def test_a_limit_on_requests_in_flight_loses_no_row(project, server, spec):
    spec(40)
    server.behaviour = Behaviour(latency=0.1)
    server.script = lambda request: refusal(429) if server.in_flight >= 4 else None
    assert project.run().metrics["exact_match"]["scored"] == 40


def test_concurrency_grows_while_latency_does_not(project, server, spec):
    spec(900)
    server.behaviour = Behaviour(latency=0.6, spread=0.3)
    project.run()
    assert server.counts["peak"] > 100


def test_a_server_that_queues_is_not_buried_and_no_row_times_out(project, server, spec):
    spec(120, {"timeout": 0.6, "retries": 0})
    server.behaviour = Behaviour(latency=0.04, slots=1)
    depths = []
    server.script = lambda request: depths.append(server.in_flight)
    assert project.run().metrics["exact_match"]["scored"] == 120
    assert max(depths[-40:]) <= 20  # it starts at 32, and would otherwise grow


def test_a_dead_provider_stops_the_run_early(project, server, spec):
    spec(500, {"retries": 2})
    server.script = lambda request: refusal(500)
    assert "keeps failing" in project.run(code=3).run["incomplete"]
    prompts = [request.prompt for request in server.requests]
    assert max(map(prompts.count, prompts)) == 3
    assert len(set(prompts)) <= 320 and len(prompts) <= 450


def test_rows_that_always_fail_do_not_stop_the_others(project, server, spec):
    spec(100, {"retries": 1, "max_error_rate": 0.1})
    server.script = lambda request: refusal(500) if request.prompt.endswith("7") else None
    for _ in range(2):
        assert project.run().metrics["exact_match"]["errors"] == 10


@pytest.mark.parametrize("limit", [{"rpm": 600}, {"tpm": 36_000, "concurrency": 1}])
def test_limits_a_minute_are_kept(project, server, spec, limit):
    spec(12, **limit)
    project.run()
    assert server.requests[-1].at - server.requests[0].at >= 1


def test_a_sweeps_target_and_judges_share_one_limit(project, server):
    server.behaviour = Behaviour(latency=0.02)
    keys = {"model": "m", "judge": "m", "models": {"m": server.model(concurrency=3)}}
    project.spec(
        dataset=questions(20),
        target={"prompt": "{input}"},
        evaluators=["correctness", "qa"],
        **keys,
    )
    project.run("n_trials=1,2")
    assert (server.counts["peak"], server.counts["paid"]) == (3, 120)


def test_a_budget_stops_the_run_so_that_it_can_go_on(project, server, spec):
    spec(50, {"max_cost": 0.2}, price={"input": 100, "output": 0}, version=None)
    server.behaviour = Behaviour(latency=0.02)
    stopped = project.run(code=3)
    assert len(server.take()) == 20
    assert "budget is reached" in stopped.run["incomplete"]
    assert "--resume" in stopped.err
    resumed = project.run("--resume", "execution.max_cost=1").run
    assert len(server.take()) == 30
    assert (resumed["spent"], resumed["cost"]) == pytest.approx((0.3, 0.5))
    assert "spent now $0.30, cost of these results $0.50" in project.cli("show", "spec").out


def test_calls_inside_a_function_count_as_the_targets_apart_from_the_judges(project, server):
    project.write(
        "app.py",
        """
        from concurrent.futures import ThreadPoolExecutor
        import evalpipe as ep
        def answer(question):
            with ThreadPoolExecutor(2) as pool:
                return " ".join(pool.map(ep.Model("m").complete, [question, question]))
        async def blocking(question):
            return ep.Model("m").complete(question) + await ep.Model("m").acomplete(question)
        """,
    )
    server.behaviour = Behaviour(latency=0.05)
    models = {"m": server.model(price={"input": 10, "output": 0}, concurrency=1)}
    evaluators = ["correctness", "cost", "tokens", "latency"]
    project.spec(
        dataset=questions(4), target="app:answer", judge="m", models=models, evaluators=evaluators
    )
    for run in project.run("target.run_fn=app:answer,app:blocking").json["runs"]:
        assert (run["stages"]["target"]["tokens"], run["stages"]["correctness"]["tokens"]) == (
            960,
            480,
        )
        assert run["metrics"]["cost"]["mean"] == pytest.approx(0.002)
        assert run["metrics"]["tokens"]["mean"] == 240
    assert run["metrics"]["latency"]["mean"] >= 0.1


def test_a_setting_that_is_only_named_like_a_secret_is_data(monkeypatch):
    monkeypatch.setenv("S3_KEY", "reports/2024.csv")
    rows = [{"input": "reports/2024.csv", "expected": "invoice_2024_q2"}]
    runs = [
        ep.evaluate(
            rows,
            ["exact_match"],
            lambda q, index_key: index_key,
            params={"index_key": f"invoice_2024_q{n}"},
        )
        for n in (1, 2)
    ]
    assert [run.metrics["exact_match"]["mean"] for run in runs] == [0, 1]
    assert runs[1].rows["input"][0] == "reports/2024.csv"


def test_a_password_in_a_variables_url_is_masked(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url := "postgres://u:Hunter2pw99@127.0.0.1/db")
    ep.evaluate(["q"], ["json_valid"], lambda q: int(url))
    assert "Hunter2pw99" not in everything_stored()


def test_secrets_reach_no_file_and_no_output(project, server):
    secrets = {"OPENAI_API_KEY": "sk-live-0a1b2c3d4e5f", "SERVICE": "hunter2-hunter2-xyz"}
    typed = "typed-0123456789abcdef"
    server.script = lambda r: (
        refusal(400, str(r.headers)) if "chat" in r.path else Answer(r.headers)
    )
    headers = {"X-Auth": "${oc.env:SERVICE}", "Authorization": "set by an override"}
    project.spec(
        dataset=questions(2),
        target={"http": {"url": server.url + "/?token=${oc.env:SERVICE}", "headers": headers}},
        judge=server.model() | {"name": "openai/x"},
        evaluators=["correctness"],
    )
    override = f"target.http.headers.Authorization=Bearer {typed}"
    runs = [
        project.cli(*words, "spec.yaml", override, env=secrets, code=code)
        for words, code in ((["run"], 3), (["run", "--json"], 3), (["plan"], 0))
    ]
    assert secrets["SERVICE"] in server.requests[0].path
    written = everything_stored() + "".join(run.out + run.err for run in runs)
    assert not [secret for secret in (*secrets.values(), typed) if secret in written]
    assert "${oc.env:SERVICE}" in written


def test_latency_leaves_out_queues_once_however_many_requests_wait(server):
    async def answer(question):
        await asyncio.sleep(0.3)
        await asyncio.gather(*(ep.Model("m").acomplete(question) for _ in range(8)))

    server.behaviour = Behaviour(latency=0.05)
    result = ep.evaluate(["q"], ["latency"], answer, models={"m": server.model(concurrency=2)})
    assert result.metrics["latency"]["mean"] >= 0.5


@pytest.mark.parametrize("body", [{"error": "busy"}, {"error": None}, ["busy"], b"<html>busy"])
def test_a_status_counts_whatever_the_body(server, body):
    server.script = lambda request: Answer(body, 503) if len(server.requests) == 1 else None
    assert ep.evaluate(["q"], ["json_valid"], prompt="{input}", model=server.model()).passed
