"""Change something, run the command again, and count the calls at the server."""

import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from support import questions, verdict

from benchmarks.provider import Answer

APP = '''
import functools, os
from pathlib import Path
import evalpipe as ep
from helper import polish

OPENING = Path("prompts/opening.txt").read_text()

@functools.lru_cache
def closing():
    return Path("prompts/closing.txt").read_text()

def answer(question):
    """Answers."""
    style = os.environ.get("STYLE", "plain")
    return ep.Model("app").complete(f"{OPENING} {style} {polish(question)} {closing()}")

def graded(output):
    return len(ep.Model("own").complete(f"grade {output}"))

def unrelated():
    return 1
'''
EVERYTHING = {"app": 5, "tone": 5, "own": 5}


class Scene:
    def __init__(self, project, server):
        self.project, self.server = project, server
        project.write("app.py", APP)
        project.write("helper.py", "def polish(text):\n    return text.strip()\n")
        project.write("prompts/opening.txt", "Hello")
        project.write("prompts/closing.txt", "Bye")
        project.write("prompts/tone.txt", "Polite? {output}")
        project.write("rows.jsonl", questions(5))
        tone = {"prompt": {"file": "prompts/tone.txt"}, "choices": {"yes": 1, "no": 0}}
        project.spec(
            dataset="rows.jsonl",
            judge="tone",
            models={name: server.model(name, api_key_env="APP_KEY") for name in EVERYTHING},
            target="app:answer",
            evaluators={"polite": {"use": "classifier", "params": tone}, "mine": "app:graded"},
            gates={"polite": {"min": 0}},
        )
        server.script = self.reply

    def reply(self, request):
        """The app's answer depends on its question alone, so an edit changes no output."""
        if request.json["model"] == "tone":
            return verdict("yes")
        return (
            "re " + request.prompt.partition("question")[2].split()[0]
            if request.json["model"] == "app"
            else "ok"
        )

    def paid(self, *arguments, env=None):
        self.last = self.project.run(*arguments, env={"APP_KEY": "sk-first-0001"} | (env or {}))
        return Counter(request.json["model"] for request in self.server.take())

    def why(self, *arguments, env=None):
        env = {"APP_KEY": "sk-first-0001"} | (env or {})
        (plan,) = self.project.cli("plan", "spec.yaml", "--json", *arguments, env=env).json["runs"]
        assert not self.server.requests
        return {
            s["name"]: (s["reusable"], s["to_compute"], s["why"])
            for s in plan["stages"]
            if "why" in s
        }


@pytest.fixture
def scene(project, server):
    made = Scene(project, server)
    assert made.paid(env={"PYTHONHASHSEED": "1"}) == EVERYTHING
    return made


def test_what_bears_on_no_result_costs_nothing(project, scene):
    project.write("rows.jsonl", random.Random(0).sample(questions(5), 5))
    project.edit("spec.yaml", "polite", "kind")
    project.edit("spec.yaml", "min: 0", "min: 0.5")
    project.edit("app.py", "return 1", "return 2")
    project.edit(
        "app.py",
        '    style = os.environ.get("STYLE", "plain")',
        "    # A comment.\n\n    style = os.environ.get(\n        'STYLE', 'plain'\n    )",
    )
    changes = [
        "execution.n_jobs=3",
        "models.app.concurrency=2",
        "evaluators.mine.aggregate=max",
        "name=other",
    ]
    assert scene.paid(*changes, env={"PYTHONHASHSEED": "2", "APP_KEY": "sk-second-0002"}) == {}
    target = scene.last.run["stages"]["target"]
    assert (target["computed"], target["requests"]) == (5, {"sent": 0, "replayed": 5})
    assert scene.last.run["stages"]["kind"]["requests"] == {"sent": 0, "replayed": 5}


def test_more_trials_and_more_rows_cost_only_those(project, scene):
    assert scene.why("n_trials=3")["target"][:2] == (0, 15)
    assert scene.paid("n_trials=3") == dict.fromkeys(EVERYTHING, 10)
    project.write("rows.jsonl", [{"input": "question edited"}, *questions(14, start=1)])
    assert scene.paid() == dict.fromkeys(EVERYTHING, 11)


def test_an_evaluators_change_costs_that_evaluator(project, scene):
    project.edit("prompts/tone.txt", "Polite", "Kind")
    assert scene.why()["polite"] == (0, 5, "prompts/tone.txt changed")
    assert scene.paid() == {"tone": 5}
    project.edit("app.py", "grade {", "grate {")  # the same size, within a second
    assert scene.paid() == {"own": 5}


@pytest.mark.parametrize(
    ("file", "old", "new", "paid"),
    [
        ("helper.py", "text.strip()", "text + ' ?'", {"app": 5}),
        ("helper.py", "strip", "lower", {}),
        ("prompts/opening.txt", "Hello", "Howdy", {"app": 5}),
        ("prompts/closing.txt", "Bye", "Ciao", {"app": 5}),
        ("spec.yaml", "hosted_vllm/app", "hosted_vllm/app\n    params: {top_p: 1}", {"app": 5}),
    ],
)
def test_only_a_changed_request_is_paid_for_and_reverting_is_free(
    project, scene, file, old, new, paid
):
    project.edit(file, old, new)
    assert scene.paid() == paid
    project.edit(file, new, old)
    assert scene.paid() == {}


def test_evaluators_pay_only_for_outputs_that_differ(server, scene):
    server.script = lambda r: (
        "new" if r.json["model"] == "app" and "question 3" in r.prompt else scene.reply(r)
    )
    assert scene.paid(f"models.app.api_base={server.url}/v2") == {"app": 5, "tone": 1, "own": 1}


def test_refresh_and_no_cache(scene):
    assert scene.paid("--refresh", "polite") == {"tone": 5}
    assert scene.paid("--refresh", "n_trials=1") == EVERYTHING
    before = sorted(Path("outputs/cache").rglob("*"))
    assert scene.paid("--no-cache") == EVERYTHING
    assert sorted(Path("outputs/cache").rglob("*")) == before


def test_rescoring_calls_no_target_and_keeps_trials(project, scene):
    scene.paid("n_trials=2")
    run, project_files = scene.last, ("app.py", "helper.py")
    assert scene.paid(f"dataset.run={run.run['id']}") == {}
    for name in project_files:
        os.remove(name)  # noqa: PTH107
    project.spec(dataset={"run": run.run["id"]}, evaluators=["contains", "tokens"])
    again = project.run()
    assert (again.run["rows"], again.run["n_trials"], again.metrics["tokens"]["mean"]) == (
        5,
        2,
        120,
    )
    assert again.table("rows").equals(run.table("rows"))


def test_a_latency_gate_runs_the_target_again(scene):
    assert scene.paid("evaluators.latency={}") == {}
    assert scene.paid("evaluators.latency={}", "gates.latency.max=60") == {"app": 5}


def test_a_model_with_no_version_at_ones_own_endpoint_is_live(scene):
    for _ in range(2):
        assert scene.paid("~models.app.version") == {"app": 5}
        (note,) = scene.last.err.splitlines()
        assert "hosted_vllm/app is at your own endpoint" in note
        assert "`version`" in note


def test_a_mended_parser_or_an_upgrade_costs_nothing(scene):
    shutil.rmtree(next(Path("outputs/cache").glob("results-*")))
    assert scene.paid() == {}
    assert scene.last.run["stages"]["polite"]["reused"] == 5


def test_a_service_is_live(project, server):
    server.script = lambda request: Answer("ok")
    project.spec(
        dataset=questions(3), target={"http": {"url": server.url}}, evaluators=["exact_match"]
    )
    for arguments, calls in [
        ([], 3),
        (["--resume"], 3),
        (["target.version=1"], 3),
        (["target.version=1"], 0),
    ]:
        project.run(*arguments)
        assert len(server.take()) == calls


def test_an_error_is_not_cached(project, server):
    server.script = lambda r: (
        Answer({"error": {"message": "busy"}}) if r.prompt == "question 2" else None
    )
    keys = {"model": server.model(), "target": {"prompt": "{input}"}, "execution": {"retries": 0}}
    project.spec(dataset=questions(5), evaluators=["exact_match"], **keys)
    project.run(code=3)
    server.take()
    server.script = lambda request: None
    project.run()
    assert [request.prompt for request in server.requests] == ["question 2"]


def test_identical_rows_and_trials_are_separate_samples(project, server):
    keys = {
        "model": server.model(price={"input": 10, "output": 0}),
        "target": {"prompt": "{input}"},
    }
    project.spec(dataset=questions(1) * 3, n_trials=2, evaluators=["exact_match"], **keys)
    cold, warm = (list(project.run().table("rows")["output"]) for _ in range(2))
    assert len(set(cold)) == len(server.requests) == 6
    assert warm == cold
    (plan,) = project.cli("plan", "spec.yaml", "--json", "n_trials=4").json["runs"]
    assert (plan["tokens"], plan["cost"]) == (720, pytest.approx(0.006))
