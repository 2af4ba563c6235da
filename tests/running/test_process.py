"""Whatever the user's code does, the run ends, and ends rightly."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, questions

import evalpipe as ep

STUCK = """
import asyncio, concurrent.futures, re, time
pool = concurrent.futures.ThreadPoolExecutor(4)

def wait(question):
    time.sleep(600 if question == "question 1" else 0)
    return question

def in_a_pool(question):
    return pool.submit(wait, question).result()

async def blocking(question):
    await asyncio.sleep(0.05)
    return wait(question)

async def blocking_task(question):
    return await asyncio.create_task(blocking(question))

def stubborn(question):
    try:
        return wait(question)
    except BaseException:
        return wait(question)

def backtracking(question):
    open("started", "w").close()
    return bool(re.match(r"^(\\w+\\s?)+$", "a" * 60 + "!" if question == "question 1" else ""))

def deaf(question):
    while True:
        try:
            time.sleep(0.1)
        except BaseException:
            pass

def whole(frame):
    time.sleep(600)
"""


@pytest.fixture
def stuck(project):
    project.write("app.py", STUCK)
    project.spec(dataset=questions(4), evaluators=["json_valid"], execution={"timeout": 1})


@pytest.mark.parametrize(
    ("function", "n_jobs"),
    [
        ("in_a_pool", 4),
        ("blocking", 4),
        ("wait", 1),
        ("blocking", 1),
        ("stubborn", 1),
        ("backtracking", 1),
    ],
)
def test_only_the_stuck_row_times_out(project, stuck, function, n_jobs):
    rows = project.run(f"target=app:{function}", f"execution.n_jobs={n_jobs}", code=3).table("rows")
    assert ["timeout" in str(error) for error in rows["target_error"]] == [
        False,
        True,
        False,
        False,
    ]


def test_a_blocked_task_and_a_function_of_the_whole_dataset_time_out(project, stuck):
    whole = "evaluators.whole={use:'app:whole',scope:dataset}"
    assert project.run(whole, "target=app:blocking_task", code=3).metrics["whole"]["errors"] == 4


@pytest.mark.parametrize("ending", ["timeout", "SIGTERM"])
def test_code_that_holds_the_interpreter_is_ended(project, stuck, ending):
    timeout = "execution.timeout=1" if ending == "timeout" else "execution.timeout=null"
    process = project.start("run", "spec.yaml", "target=app:backtracking", timeout)
    if ending == "SIGTERM":
        while not Path("started").exists():
            time.sleep(0.05)
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
    assert "can't be interrupted" in process.communicate(timeout=60)[1]


def test_a_function_that_will_not_give_way_is_ended(project, stuck):
    assert (
        "can't be interrupted" in project.run("target=app:deaf", "execution.n_jobs=1", code=-9).err
    )


def test_an_input_function_and_an_aggregator_time_out(project, stuck):
    mapped = "evaluators.json_valid.inputs.output.fn=app:whole"
    assert "timeout" in project.run(mapped, "dataset.limit=1", code=2).err
    changes = ["target=app:wait", "dataset.limit=1", "evaluators.json_valid.aggregate=app:whole"]
    assert "timeout" in project.run(*changes, code=3).run["incomplete"]


def test_a_pattern_that_backtracks_ends():
    rows = [{"output": "a" * 40 + "!"}, {"output": '"' + "a" * 60 + '!"'}]
    schema = ep.builtin("json_schema", schema={"pattern": "^(a|aa)+$"})
    run = ep.evaluate(rows, [ep.builtin("regex", pattern=r"^(\w+\s?)+$"), schema])
    assert not run.scores["score"].any()


def test_an_installed_app_keeps_its_timeout(project, stuck):
    project.write("site-packages/installed.py", STUCK)
    finished = project.run("target=installed:wait", env={"PYTHONPATH": "site-packages"}, code=3)
    assert "timeout" in finished.run["errors"][0]["error"]


def test_changing_the_folder_moves_nothing(project, server):
    project.write("home/word.txt", "mine")
    project.write(
        "app.py",
        """
        import os, evalpipe as ep
        os.chdir("home")
        def answer(question):
            return ep.Model("m").complete(open("word.txt").read())
        """,
    )
    project.write("rows.jsonl", questions(2))
    project.spec(
        dataset="rows.jsonl",
        target="app:answer",
        evaluators=["tokens"],
        models={"m": server.model()},
    )
    for _ in range(2):
        project.run("--junit", "junit.xml")
    assert (
        [path.name for path in Path("home").iterdir()],
        Path("junit.xml").exists(),
        len(server.requests),
    ) == (
        ["word.txt"],
        True,
        2,
    )


def test_an_exit_in_a_task_is_that_rows_error(project):
    project.write(
        "twice.py",
        """
        import asyncio, sys, evalpipe as ep
        async def leave():
            sys.exit(1)
        async def answer(question):
            await asyncio.create_task(leave())
        for _ in range(2):
            assert "SystemExit" in ep.run(answer, ["q"])["target_error"][0]
        """,
    )
    project.python("twice.py")


def test_a_model_works_in_a_forked_child(project, server):
    project.write(
        "app.py",
        """
        import multiprocessing, evalpipe as ep
        def ask(question):
            return ep.Model("m").complete(question)
        def answer(question):
            ask(question)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(ask, [question])
        """,
    )
    project.spec(
        dataset=questions(1),
        target="app:answer",
        evaluators=["tokens"],
        models={"m": server.model()},
    )
    assert project.run().table("rows")["output"][0] == "reply 2 from m"


@pytest.mark.parametrize(("limit", "code"), [(0, 0), (1, 1)])
def test_a_closed_pipe_changes_neither_the_exit_code_nor_the_files(project, limit, code):
    project.spec(
        dataset=[{"score": 0.5}], evaluators=["recorded"], gates={"recorded": {"min": limit}}
    )
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, "run", "spec.yaml", "--junit", "junit.xml"]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == code
    os.close(writing)
    assert Path("junit.xml").exists()


def test_an_accent_in_dotenv_under_an_ascii_locale(project):
    project.write(".env", "GREETING=café\n")
    project.write("app.py", "import os\ndef answer(question):\n    return os.environ['GREETING']")
    project.spec(dataset=questions(1), target="app:answer", evaluators=["json_valid"])
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert project.run(env=ascii_only).table("rows")["output"][0] == "café"


@pytest.mark.parametrize(
    ("value", "values"),
    [
        ("shuffle(1,2)", [1, 2]),
        ("null,[a,b]", [None, ["a", "b"]]),
        ("interval(0,1)", None),
        ("range(a,b)", None),
    ],
)
def test_an_override_is_read_whole_or_refused(project, value, values):
    project.write("app.py", "def answer(question, x):\n    return [x]")
    project.spec(dataset=questions(1), target="app:answer", evaluators=["json_valid"])
    if values is None:
        with pytest.raises(ep.UsageError, match=value[:5]):
            ep.run_spec("spec.yaml", [f"target.params.x={value}"])
    else:
        found = [
            run.rows["output"][0][0]
            for run in ep.run_spec("spec.yaml", [f"target.params.x={value}"])
        ]
        assert sorted(found, key=str) == sorted(values, key=str)


@pytest.mark.parametrize(
    ("error", "resumes"), [("KeyError('thread_id')", False), ("ConnectionError()", True)]
)
def test_advice_is_given_only_where_it_helps(project, error, resumes):
    project.write("app.py", f"def answer(question):\n    raise {error}")
    project.spec(dataset=questions(1), target="app:answer", evaluators=["json_valid"])
    finished = project.run(code=3)
    assert ("--resume" in finished.err, "n_jobs" in finished.out) == (resumes, False)


def test_a_package_under_src_gets_a_hint(project):
    project.write("src/shop/app.py", "def answer(question): ...")
    project.spec(dataset=questions(1), target="shop.app:answer", evaluators=["json_valid"])
    with pytest.raises(ep.UsageError, match="under src/"):
        ep.run_spec("spec.yaml")


def test_an_object_with_invoke_is_a_target():
    class Chain:
        def invoke(self, input, config=None):
            return input.upper()

    assert ep.run(Chain(), ["q"])["output"][0] == "Q"


def test_a_setting_that_cannot_take_effect_is_refused():
    with pytest.raises(ep.UsageError, match="can't take effect"):
        ep.evaluate(
            [{"output": "a", "expected": "a"}], [ep.builtin("corpus_bleu", aggregate="p90")]
        )
