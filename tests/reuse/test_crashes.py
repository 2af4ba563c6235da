"""Whatever ends a run, finished work is kept."""

import re
import resource
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, questions

import evalpipe as ep
from benchmarks.provider import Answer, Behaviour


@pytest.fixture
def spec(project, server):
    def write(rows, **settings):
        keys = {"model": server.model(concurrency=4) | settings, "target": {"prompt": "{input}"}}
        project.spec(dataset=questions(rows), evaluators=["exact_match"], **keys)

    return write


def hang_after(server, count):
    server.script = lambda request: Answer({}, delay=600) if len(server.requests) > count else None


def segments(kind):
    return sorted(Path("outputs/cache").glob(f"{kind}-*/*/*.parquet"))


@pytest.mark.parametrize("version", [1, None])
def test_after_a_kill_only_the_calls_in_flight_are_paid_again(project, server, spec, version):
    spec(60, version=version)
    hang_after(server, 30)
    process = project.start("run", "spec.yaml")
    server.wait_for(34)
    time.sleep(1.5)
    process.kill()
    process.communicate()
    server.script = lambda request: None
    server.take()
    stage = project.run(*["--resume"] * (version is None)).run["stages"]["target"]
    assert (len(server.requests), stage["reused"]) == (30, 30)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_keeps_all_finished_work_and_says_how_to_go_on(
    project, server, spec, number, code
):
    spec(40, version=None)
    hang_after(server, 20)
    process = project.start("run", "spec.yaml", "name=a b")
    server.wait_for(24)
    process.send_signal(number)
    _, err = process.communicate(timeout=30)
    assert (process.returncode, "Traceback" in err) == (code, False)
    server.script = lambda request: None
    server.take()
    project.cli(*shlex.split(re.search("evalpipe (run .*--resume)", err)[1]))
    assert len(server.take()) == 20
    project.run("name=a b", "--resume")
    assert len(server.take()) == 40


def test_an_interrupt_does_not_wait_for_a_function(project):
    project.write(
        "app.py",
        "import time\ndef answer(q):\n    open('started', 'w').close()\n    time.sleep(600)",
    )
    project.spec(dataset=questions(2), target="app:answer", evaluators=["exact_match"])
    process = project.start("run", "spec.yaml")
    while not Path("started").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=30)
    assert process.returncode == 130


def test_two_runs_share_one_folder(project, server, spec):
    spec(200)
    server.behaviour = Behaviour(latency=0.04)
    both = [project.start("run", "spec.yaml", f"dataset.limit={limit}") for limit in (150, 200)]
    assert [(process.communicate()[1], process.returncode) for process in both] == [("", 0)] * 2
    server.take()
    project.run()
    assert not server.requests
    assert len(project.cli("runs", "list", "--json").json["runs"]) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-20], lambda data: b"", lambda data: data.replace(b"reply", b"rxply")],
)
def test_a_damaged_segment_is_skipped_with_a_warning(project, server, spec, damage):
    spec(2)
    project.run("dataset.limit=1")
    (first,), (reply,) = segments("results"), segments("replies")
    ep.run_spec("spec.yaml")
    for path in (first, reply):
        path.write_bytes(damage(path.read_bytes()))
    server.take()
    said = project.run().err
    assert f"damaged cache file {first}" in said and f"damaged cache file {reply}" in said
    assert len(server.requests) == 1
    project.cli("cache", "prune")
    assert (first.exists(), project.run().err, len(server.requests)) == (False, "", 1)


def test_a_full_disk_stops_paid_calls(server, spec):
    spec(2000)
    server.behaviour = Behaviour(latency=0.02)
    finished = subprocess.run(
        [*COMMAND, "run", "spec.yaml"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 3
    assert "can't be saved in outputs: File too large" in finished.stderr
    assert len(server.requests) < 1000
    assert not list(Path("outputs").glob("spec/*"))


def test_segments_are_merged_and_the_latest_result_wins(server, spec):
    spec(8)
    for limit in range(1, 9):
        ep.run_spec("spec.yaml", [f"dataset.limit={limit}"])
    refreshed = [ep.run_spec("spec.yaml", refresh=True) for _ in range(4)][-1]
    assert max(len(segments("results")), len(segments("replies"))) < 4
    assert list(ep.run_spec("spec.yaml").rows["output"]) == list(refreshed.rows["output"])


def test_cache_info_and_prune(project, server, spec):
    spec(3)
    project.run()
    info = project.cli("cache", "info", "--json").json
    assert (info["results"], info["stages"][0]["stage"]) == (3, "spec: target")
    assert (info["replies"], info["models"][0]["model"]) == (3, "hosted_vllm/m")
    old = project.write("outputs/cache/v1/0123/old.parquet", "results of release 0.1")
    assert project.cli("cache", "prune", "--json").json["stages"] == 0
    assert not old.exists()
    assert project.cli("cache", "prune", "--all", "--json").json["bytes"] == info["bytes"]
    assert project.run().run["stages"]["target"]["computed"] == 3
