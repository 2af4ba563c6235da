import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import questions

import evalpipe as ep
from benchmarks.provider import Behaviour

APP = """
import os, time, zlib
import evalpipe as ep
from lib.helper import twist

async def answer(question, trial):
    if os.path.getsize("fail") and question.endswith("3"):
        raise RuntimeError("not now")
    return {"text": twist(question) + open("word.txt").read() + str(trial)}

def score(output):
    return zlib.crc32(output["text"].encode()) % 100 / 100

def crash(question):
    with open("tries", "a") as tries:
        tries.write(question + "\\n")
    if question == "question 5":
        os.kill(os.getpid(), 9)
    return question

def ask(question):
    with open("pids", "a") as pids:
        pids.write(f"{os.getpid()}\\n")
    return ep.Model("m").complete(question)

def hang(question):
    time.sleep(600 * (question == "question 1"))
    return question
"""


@pytest.fixture(autouse=True)
def spec(project, server):
    project.write("app.py", APP)
    project.write("lib/helper.py", "def twist(text):\n    return text[::-1]\n")
    project.write("word.txt", "a")
    project.write("fail", "")
    models = {"m": server.model(concurrency=2, price={"input": 10, "output": 0})}
    keys = {"target": "app:answer", "evaluators": ["app:score"], "execution": {"n_jobs": 2}}
    project.spec(dataset=questions(20), n_trials=2, models=models, **keys)


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler and two workers, in a folder from which the project can't be imported."""
    folder = tmp_path_factory.mktemp("cluster")
    dask, file = [sys.executable, "-m", "dask"], folder / "scheduler.json"
    common = [
        "--host",
        "127.0.0.1",
        "--scheduler-file",
        file,
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    worker = [*dask, "worker", "--nthreads", "1", "--no-nanny", *common]
    commands = [[*dask, "scheduler", "--port", "0", *common], worker, worker]
    processes = [
        subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) for command in commands
    ]
    try:
        deadline = time.monotonic() + 60
        while not (file.exists() and file.read_text().strip().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield json.loads(file.read_text())["address"]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def scores(finished):
    return list(finished.table("scores")["score"])


@pytest.mark.parametrize("backend", ["threading", "loky", "cluster"])
def test_cold_resumed_and_warm_runs_agree(project, request, backend):
    where = [f"execution.backend={backend}"]
    if backend == "cluster":
        where = [
            "execution.backend=dask",
            f"execution.address={request.getfixturevalue('cluster')}",
        ]
    where.append("target.version=1")
    expected = ep.run_spec("spec.yaml", save=False)
    project.write("fail", "x")
    assert project.run(*where, code=3).metrics["score"]["errors"] == 4
    project.write("fail", "")
    resumed, warm = project.run(*where, "--resume"), project.run(*where)
    assert [run.run["stages"]["target"]["computed"] for run in (resumed, warm)] == [4, 0]
    assert scores(resumed) == scores(warm) == list(expected.scores["score"])
    project.write("word.txt", "b")
    project.edit("app.py", "% 100 / 100", "% 10 / 10")
    assert scores(project.run(*where)) == list(ep.run_spec("spec.yaml", save=False).scores["score"])


@pytest.mark.parametrize("backend", ["loky", "dask"])
def test_a_worker_that_dies_costs_its_row_one_retry(project, backend):
    finished = project.run(
        f"execution.backend={backend}",
        "target=app:crash",
        "n_trials=1",
        "evaluators=[json_valid]",
        code=3,
    )
    rows = finished.table("rows")
    assert list(rows[rows["target_error"].notna()]["input"]) == ["question 5"]
    assert "worker died" in rows["target_error"][5]
    assert Path("tries").read_text().splitlines().count("question 5") == 2


def test_a_process_that_hangs_times_out(project):
    changes = ["execution.backend=loky", "target=app:hang", "execution.timeout=2", "n_trials=1"]
    finished = project.run(*changes, "evaluators=[json_valid]", code=3)
    assert [cause["count"] for cause in finished.run["errors"] if "timeout" in cause["error"]] == [
        1
    ]


def test_workers_share_a_models_limit_and_report_its_cost(project, server):
    server.behaviour = Behaviour(latency=0.03)
    run = project.run("execution.backend=loky", "target=app:ask", "evaluators=[json_valid]").run
    assert (server.counts["peak"], run["spent"]) == (2, pytest.approx(0.04))
    changes = ["execution.backend=loky", "target=app:ask", "evaluators=[json_valid]", "--refresh"]
    assert project.run(*changes, "execution.max_cost=0.01", code=3).run["spent"] < 0.014


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.skipif(not Path("/proc").exists(), reason="needs /proc")
@pytest.mark.parametrize(
    ("backend", "number"),
    [("loky", signal.SIGTERM), ("loky", signal.SIGKILL), ("dask", signal.SIGINT)],
)
def test_no_worker_is_left_behind(project, server, backend, number):
    server.behaviour = Behaviour(latency=0.5)
    process = project.start("run", "spec.yaml", f"execution.backend={backend}", "target=app:ask")
    server.wait_for(3)
    process.send_signal(number)
    process.communicate(timeout=60)
    pids = set(Path("pids").read_text().split())
    assert pids and str(process.pid) not in pids
    assert not list(filter(is_running, pids))


def test_a_closure_runs_in_other_processes():
    word = "x"
    frame = ep.run(
        lambda question: [question + word, os.getpid()], ["a", "b"], backend="loky", n_jobs=1
    )
    assert [(text, pid == os.getpid()) for text, pid in frame["output"]] == [
        ("ax", False),
        ("bx", False),
    ]
