"""A function runs every time. With a `version` it is reused, and nothing stale is."""

import random
import re
import sqlite3
import time
from pathlib import Path

import pydantic
import pytest
from support import questions

import evalpipe as ep
from evalpipe.config.spec import Spec

IN_THE_SOURCE = {
    "a constant": "VALUE = 'one'\ndef answer(q):\n    return VALUE",
    "an unpickled object": "import pickle\nclass A:\n    def get(self):\n        return 'one'\nDATA = pickle.dumps(A())\ndef answer(q):\n    return pickle.loads(DATA).get()",
    "a callable object": "class A:\n    def __call__(self, q):\n        return 'one'\nanswer = A()",
    "a validator": "import pydantic, typing\nclass A(pydantic.BaseModel):\n    word: typing.Annotated[str, pydantic.AfterValidator(lambda _: 'one')]\ndef answer(q):\n    return A(word=q).word",
    "a partial": "import functools\nanswer = functools.partial(lambda q, word: word, word='one')",
    "a temporary folder": "import tempfile\ndef answer(q):\n    with tempfile.TemporaryDirectory():\n        return 'one'",
}
THROUGH_A_HELPER = {
    "a module's attribute": "import lib.helper\ndef answer(q):\n    return lib.helper.word()",
    "a connection made elsewhere": "from lib.db import DB\ndef answer(q):\n    return DB.execute('select * from t').fetchone()[0]",
    "a late import": "def answer(q):\n    from lib.helper import word\n    return word()",
    "a late module": "def answer(q):\n    import lib.helper\n    return lib.helper.word()",
    "getattr": "from lib import helper\ndef answer(q):\n    return getattr(helper, 'wo' + 'rd')()",
    "a plugin by path": "import runpy\ndef answer(q):\n    return runpy.run_path('lib/helper.py')['word']()",
    "import_module": "import importlib\ndef answer(q):\n    return importlib.import_module('lib.helper').word()",
}
THROUGH_A_FILE = {
    "open": "def answer(q):\n    return open('data/word.txt').read()",
    "a glob": "from pathlib import Path\ndef answer(q):\n    return max(Path('data').glob('*.txt')).read_text()",
    "a thread": "import concurrent.futures as c, pathlib\ndef answer(q):\n    with c.ThreadPoolExecutor() as pool:\n        return pool.submit(pathlib.Path('data/word.txt').read_text).result()",
    "async": "import asyncio, pathlib\nasync def answer(q):\n    return await asyncio.to_thread(pathlib.Path('data/word.txt').read_text)",
    "a thread at import": "import threading\nWORDS = []\nLOADER = threading.Thread(target=lambda: WORDS.append(open('data/word.txt').read()))\nLOADER.start()\nLOADER.join()\ndef answer(q):\n    return WORDS[0]",
    "a global memo": "WORD = None\ndef answer(q):\n    global WORD\n    WORD = WORD or open('data/word.txt').read()\n    return WORD",
    "an opaque object": "import sqlite3\nDB = sqlite3.connect(':memory:', check_same_thread=False)\nDB.execute('create table t as select ?', [open('data/word.txt').read()])\ndef answer(q):\n    return DB.execute('select * from t').fetchone()[0]",
}


def outcome():
    run = ep.run_spec("spec.yaml")
    return run.rows["output"][0], run.summary["stages"]["target"]["computed"]


@pytest.fixture(autouse=True)
def spec(project, monkeypatch):
    monkeypatch.setenv("A_WORD", "")
    project.write("lib/helper.py", "def word():\n    return 'one'\n")
    project.write(
        "lib/db.py",
        "import sqlite3\nfrom .helper import word\nDB = sqlite3.connect(':memory:', check_same_thread=False)\nDB.execute('create table t as select ?', [word()])",
    )
    project.write("data/word.txt", "one")
    target = {"run_fn": "app:answer", "version": 1}
    project.spec(dataset=[{"input": "q"}], target=target, evaluators=["json_valid"])


@pytest.mark.parametrize(
    ("source", "file"),
    [
        pytest.param(source, file, id=name)
        for sources, file in (
            (IN_THE_SOURCE, "app.py"),
            (THROUGH_A_HELPER, "lib/helper.py"),
            (THROUGH_A_FILE, "data/word.txt"),
        )
        for name, source in sources.items()
    ],
)
def test_it_is_reused_until_the_edit(project, source, file):
    project.write("app.py", source)
    assert [outcome(), outcome()] == [("one", 1), ("one", 0)]
    project.write(file, re.sub(r"\bone\b", "two", Path(file).read_text()))
    assert outcome() == ("two", 1)
    assert ep.load("spec").summary["notes"] == []  # the key saw it, and not the spot check


@pytest.mark.parametrize(
    "source",
    [
        THROUGH_A_FILE["a glob"],
        "from pathlib import Path\nD = Path(__file__).parent / 'data'\ndef answer(q):\n    return 'two' if (D / 'x.txt').exists() else 'one'",
        "import os\ndef answer(q):\n    return 'two' if os.path.exists('data/x.txt') else 'one'",
        "def answer(q):\n    try:\n        return open('data/x.txt').read()\n    except OSError:\n        return 'one'",
    ],
)
def test_a_file_that_appears_is_a_change(project, source):
    project.write("app.py", source)
    assert [outcome(), outcome()] == [("one", 1), ("one", 0)]
    project.write("data/x.txt", "two")
    assert outcome() == ("two", 1)


def test_a_database_is_a_file_like_any_other(project):
    project.write(
        "app.py",
        "import sqlite3\ndef answer(q):\n    return sqlite3.connect('a.db').execute('select max(w) from t').fetchone()[0]",
    )
    with sqlite3.connect("a.db", isolation_level=None) as db:
        db.execute("create table t as select 'one' as w")
        assert [outcome(), outcome()] == [("one", 1), ("one", 0)]
        db.execute("insert into t values ('two')")
    assert outcome() == ("two", 1)


def test_logs_and_temporary_files_are_no_reads(project):
    project.write(
        "app.py",
        """
        import logging, tempfile
        log = logging.getLogger(__name__)
        def answer(q):
            log.warning("called")
            with open("calls.log", "a") as calls, tempfile.NamedTemporaryFile() as scratch:
                calls.write(open(scratch.name).read() + "x")
            return "one"
        """,
    )
    assert [outcome(), outcome()] == [("one", 1), ("one", 0)]


def test_depends_on(project):
    project.write("app.py", IN_THE_SOURCE["a constant"])
    project.edit("spec.yaml", "version: 1", "version: 1\n  depends_on: ['data/*.txt']")
    assert [outcome(), outcome()] == [("one", 1), ("one", 0)]
    project.write("data/new.txt", "")
    assert outcome() == ("one", 1)


@pytest.mark.parametrize(
    ("variable", "source"),
    [
        ("PROMPT_KEY", "import os\ndef answer(q):\n    return os.environ['PROMPT_KEY']"),
        ("A_STYLE", "import os\ndef answer(q):\n    return os.getenv('a_style'.upper())"),
        (
            "APP_STYLE",
            """
            import functools, pydantic_settings
            class Settings(pydantic_settings.BaseSettings, env_prefix="app_"):
                style: str
            settings = functools.lru_cache(Settings)
            def answer(q):
                return settings().style
            """,
        ),
    ],
)
def test_a_named_variable_counts_and_others_do_not(project, monkeypatch, variable, source):
    project.write("app.py", source)
    monkeypatch.setenv(variable, "help-v1-2024")
    assert outcome() == ("help-v1-2024", 1)
    monkeypatch.setenv("UN" + "NAMED", "x")  # this file is one of the project's too
    assert outcome() == ("help-v1-2024", 0)
    monkeypatch.setenv(variable, "help-v2-2025")
    assert outcome() == ("help-v2-2025", 1)
    assert ep.load("spec").summary["notes"] == []


def test_plan_names_what_changed(project):
    def why(**env):
        return project.cli("plan", "spec.yaml", "--json", env=env).json["runs"][0]["stages"][1][
            "why"
        ]

    project.write("app.py", THROUGH_A_FILE["open"] + "  # or STYLE")
    project.run()
    assert why(STYLE="terse") == "$STYLE changed"
    project.write("data/word.txt", "two")
    assert why() == "data/word.txt changed"


@pytest.mark.parametrize("name", ["model_key", "index_key", "password_policy"])
def test_a_param_that_sounds_like_a_secret_counts(project, name):
    project.write("app.py", f"def answer(q, {name}):\n    return {name}")
    sweep = ep.run_spec("spec.yaml", [f"target.params.{name}=gpt-6-luna,claude-haiku-5-5"])
    assert [run.rows["output"][0] for run in sweep] == ["gpt-6-luna", "claude-haiku-5-5"]


class Outside:
    """Stands for what no key can see, such as the date or an index behind a native library."""

    def __init__(self):
        self.values, self.calls = ["one"], []

    def run(self, **settings):
        def answer(question):
            self.calls.append(question)
            return self.values[-1]() if callable(self.values[-1]) else self.values[-1]

        self.calls.clear()
        run = ep.evaluate(questions(10), ["json_valid"], answer, **settings)
        self.notes = " ".join(run.summary["notes"])
        return set(run.rows["output"]), run.summary["stages"]["target"]["reused"]


def test_without_a_version_a_function_runs_every_time_and_none_is_advised():
    app = Outside()
    assert [app.run(), app.run()] == [({"one"}, 0)] * 2
    assert (len(app.calls), app.notes) == (10, "")


def test_three_rows_are_checked_and_the_rest_are_reused_on_the_users_word():
    app = Outside()
    app.run(version=1)
    assert (app.run(version=1), len(set(app.calls)), len(app.calls)) == (({"one"}, 10), 3, 3)
    assert "The other 7 were reused on your word" in app.notes
    assert app.run(version=2) == ({"one"}, 0)


def test_a_check_that_differs_twice_alike_recomputes_the_stage():
    app = Outside()
    app.run(version=1)
    app.values.append("two")
    assert (app.run(version=1), "computed again" in app.notes) == (({"two"}, 0), True)
    assert app.run(version=1) == ({"two"}, 10)


def test_a_function_that_is_not_repeatable_is_reused():
    app = Outside()
    app.values.append(random.random)
    first, _ = app.run(version=1)
    assert (app.run(version=1), len(app.calls)) == ((first, 10), 6)
    assert "not repeatable" in app.notes


def test_an_evaluator_is_checked_as_its_outputs_come():
    bonus = [0]
    score = ep.evaluator(lambda output: len(output) + bonus[0], name="score", version=1)

    def run():
        result = ep.evaluate(questions(9), [score], lambda q: time.sleep(0.01) or q, n_jobs=2)
        return result.metrics["score"]["mean"], result.summary["stages"]["score"]["reused"]

    assert [run(), run()] == [(10, 0), (10, 9)]
    bonus[0] = 1
    assert run() == (11, 0)


def test_closures_differ_and_a_notebooks_function_always_runs():
    def computed(fn):
        run = ep.evaluate(["q"], ["json_valid"], fn, version=1)
        return run.rows["output"][0], run.summary["stages"]["target"]["computed"]

    def closure(word):
        return lambda q: word

    assert [computed(closure(word)) for word in "aaba"] == [("a", 1), ("a", 0), ("b", 1), ("a", 0)]
    cell = {"__name__": "__main__", "WORD": "a"}
    exec("def answer(q):\n    return WORD", cell)
    assert [computed(cell["answer"]), computed(cell["answer"])] == [("a", 1), ("a", 1)]


def test_a_frame_function_is_reused_only_for_the_same_frame():
    rank = ep.evaluator(lambda frame: frame["n"].rank(), scope="frame", name="rank", version=1)
    runs = [ep.evaluate({"n": cells}, [rank]) for cells in ([5, 7], [5, 7], [5, 1])]
    assert [list(run.scores["score"]) for run in runs] == [[1, 2], [1, 2], [2, 1]]
    assert [run.summary["stages"]["rank"]["reused"] for run in runs] == [0, 2, 0]


EDITED_APP = """
import functools, os, pickle, random, runpy, sqlite3, threading, typing
from pathlib import Path
import pydantic
import evalpipe as ep
from lib.helper import number

random.seed({seed})
DRAWN = random.randint(0, 999)
EARLY = []
loader = threading.Thread(target=lambda: EARLY.append(open("data/early.txt").read()))
loader.start()
loader.join()
read = functools.cache(lambda: open("data/word.txt").read())

class Pickled:
    def get(self):
        return {method}

class Checked(pydantic.BaseModel):
    value: typing.Annotated[int, pydantic.AfterValidator(lambda value: value + {validator})]

def attached():
    db = sqlite3.connect(":memory:")
    db.execute("attach 'other.db' as other")
    return db.execute("select n from other.t").fetchone()[0]

def answer(q, trial, model_key):
    parts = [q, trial, model_key, number(), read(), EARLY, DRAWN, attached()]
    parts += [os.getenv("a_word".upper()), Path("current/p").resolve().read_text()]
    parts += [pickle.loads(pickle.dumps(Pickled())).get(), Checked(value=0).value]
    parts += [runpy.run_path("plugin.py")["N"], os.environ["FROM_SPEC"]]
    return ep.Model("m").complete(str(parts))

def score(output):
    return len(output) * {scorer} + int(read())
"""
EDITS = """helper file early param scorer rows trials variable seed method validator attached link
plugin env""".split()  # noqa: SIM905


@pytest.mark.parametrize(("seed", "version"), [(0, None), (0, 1), (1, 1)])
def test_after_any_edits_a_cached_run_equals_an_uncached_one(
    project, server, monkeypatch, seed, version
):
    rng, state = random.Random(seed), dict.fromkeys(EDITS, 1)
    server.script = lambda request: request.prompt
    for edit in rng.sample(EDITS, len(EDITS)):
        state[edit] += 1
        project.write("lib/helper.py", f"def number():\n    return {state['helper']}\n")
        project.write("data/word.txt", str(state["file"]))
        project.write("data/early.txt", str(state["early"]))
        project.write("plugin.py", f"N = {state['plugin']}")
        project.write(f"release{state['link']}/p", str(state["link"]))
        Path("current").unlink(missing_ok=True)
        Path("current").symlink_to(f"release{state['link']}")
        with sqlite3.connect("other.db") as db:
            db.executescript(
                f"drop table if exists t; create table t as select {state['attached']} n"
            )
        monkeypatch.setenv("A_WORD", str(state["variable"]))
        project.write("app.py", EDITED_APP.format(**state))
        project.spec(
            dataset=[{"input": str(rng.randint(1, 4))} for _ in range(state["rows"] * 3)],
            target={
                "run_fn": "app:answer",
                "params": {"model_key": f"model-{state['param']}-mini"},
                "env": {"FROM_SPEC": state["env"]},
                "version": version,
            },
            models={"m": server.model()},
            n_trials=state["trials"],
            evaluators={"score": {"use": "app:score", "version": version}},
        )
        cached, fresh = ep.run_spec("spec.yaml"), ep.run_spec("spec.yaml", save=False)
        assert cached.passed
        assert list(cached.rows["output"]) == list(fresh.rows["output"]), edit
        assert list(cached.scores["score"]) == list(fresh.scores["score"]), edit


# Whether each key of a spec is in a cache key: itself, or through the values that it selects.
IN_THE_KEY = {
    "Spec": "dataset model judge models target conversation n_trials evaluators vars",
    "DatasetSpec": "path rows loader params name version run sheet encoding columns header records trial rename where sample seed limit",
    "ModelSettings": "name api_base version params",
    "TargetSpec": "inputs params version depends_on run_fn prompt system messages tools schema http environment env",
    "ConversationSpec": "user turns model max_turns",
    "StreamSpec": "text done",
    "HttpSpec": "url method headers body output stream",
    "EvaluatorSpec": "inputs params version depends_on use scope each",
}
NOT_IN_THE_KEY = {
    "Spec": "name group_by gates baseline execution",
    "DatasetSpec": "id",
    "ModelSettings": "api_key_env concurrency rpm tpm price transport batch",
    "Price": "input output",
    "TargetSpec": "concurrency rpm",
    "EvaluatorSpec": "direction bounds aggregate reduce",
    "Gate": "min max max_drop significant min_scored",
    "ExecutionSettings": "backend n_jobs address retries timeout max_error_rate max_cost",
}


def test_every_key_of_a_spec_is_declared_in_or_out_of_the_cache_key():
    schema = pydantic.TypeAdapter(Spec).json_schema()
    found = {
        name: sorted(block["properties"])
        for name, block in (schema["$defs"] | {"Spec": schema}).items()
    }
    names = IN_THE_KEY | NOT_IN_THE_KEY
    assert found == {
        n: sorted(f"{IN_THE_KEY.get(n, '')} {NOT_IN_THE_KEY.get(n, '')}".split()) for n in names
    }


CHANGES = {
    "target.inputs.input=expected": 2,
    "target.params.top_p=1": 2,
    "target.prompt=Say {input}": 2,
    "target.system=Hello": 2,
    "target.concurrency=3": 0,
    "target.rpm=9000": 0,
    "n_trials=2": 2,
    "dataset.id=expected": 0,
    "name=other": 0,
    "group_by=expected": 0,
    "gates.exact_match.min=0": 0,
    "execution.retries=1": 0,
    "evaluators.exact_match.reduce=max": 0,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_key_of_the_spec_costs_requests_only_if_it_is_declared_to(project, server, change):
    keys = {"model": server.model(), "target": {"prompt": "{input}"}}
    project.spec(dataset=questions(2), evaluators=["exact_match"], **keys)
    ep.run_spec("spec.yaml")
    server.take()
    ep.run_spec("spec.yaml", [change])
    assert len(server.requests) == CHANGES[change]


@pytest.mark.parametrize(
    "change",
    [
        "version=2",
        "params.word=b",
        "env.A_WORD=b",
        "inputs.q=expected",
        "depends_on=spec.yaml",
        "rpm=9000",
    ],
)
def test_a_functions_settings_count_as_declared(project, change):
    project.write("app.py", "def answer(q, word='a'):\n    return 'one'")
    project.edit("spec.yaml", "- input: q", "- {input: q, expected: e}")
    outcome()
    computed = ep.run_spec("spec.yaml", [f"target.{change}"]).summary["stages"]["target"][
        "computed"
    ]
    assert computed == (re.split("[.=]", change)[0] in IN_THE_KEY["TargetSpec"].split())


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        *[
            ("name", "hosted_vllm/other"),
            ("api_base", "URL/v2"),
            ("version", 2),
            ("params", {"top_p": 1}),
        ],
        *[("concurrency", 2), ("rpm", 999), ("tpm", 1e6), ("price", {"input": 1})],
    ],
)
def test_a_models_settings_count_as_declared(server, setting, value):
    value = value.replace("URL", server.url) if isinstance(value, str) else value
    for model in (server.model(), server.model() | {setting: value}):
        ep.evaluate(["q"], ["json_valid"], prompt="{input}", model=model)
    assert len(server.requests) == 1 + (setting in IN_THE_KEY["ModelSettings"].split())


def test_rows_with_the_same_output_keep_their_own_replies(server):
    def answer(question):
        time.sleep(0.02 * (5 - int(question)))
        return "the same"

    def label(output):
        return ep.Model("m").complete(output)

    models = {"m": server.model()}
    runs = [ep.evaluate(list("01234"), [label], answer, models=models) for _ in range(2)]
    assert list(runs[0].scores["label"]) == list(runs[1].scores["label"])
    assert len(set(runs[0].scores["label"])) == len(server.requests) == 5


def test_a_search_for_installed_packages_is_no_read_of_the_projects_folder(project):
    app = """
    import importlib.metadata

    importlib.metadata.version("pytest")

    def answer(question):
        return question
    """
    project.write("app.py", app)
    target = {"run_fn": "app:answer", "version": 1}
    project.spec(dataset=questions(5), target=target, evaluators=["exact_match"])
    project.run()
    project.write("notes.txt", "new")
    assert project.run().run["stages"]["target"]["reused"] == 5


def test_an_upgraded_package_is_named_by_plan(project):
    project.write("app.py", "def answer(question):\n    return question\n")
    installed = project.write("site-packages/retriever-1.0.dist-info/METADATA", "").parent
    env = {"PYTHONPATH": str(installed.parent.absolute())}
    project.run(env=env)
    installed.rename(installed.with_name("retriever-1.1.dist-info"))
    (planned,) = project.cli("plan", "spec.yaml", "--json", env=env).json["runs"]
    assert planned["stages"][1]["why"] == "the package retriever changed"
