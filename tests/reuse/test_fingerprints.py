"""Nothing stale is reused, however the code reaches what changed."""

import functools
import random
import re
import sqlite3
import threading
import time
from pathlib import Path

import pydantic
import pytest

import evalpipe as ep
from evalpipe.config.spec import Spec

STYLES = {
    "a constant": "VALUE = 'one'\ndef answer(q):\n    return VALUE",
    "a default": "def answer(q, value='one'):\n    return value",
    "a set": "def answer(q):\n    return 'two' not in {'one', 'x', 'y'} and 'o' + 'ne' or 't' + 'wo'",
    "a method": "class A:\n    def get(self):\n        return 'one'\nBOT = A()\ndef answer(q):\n    return BOT.get()",
    "a base class": "class A:\n    word = 'one'\nclass B(A): ...\ndef answer(q):\n    return B().word",
    "a callable object": "class A:\n    def __call__(self, q):\n        return 'one'\nanswer = A()",
    "a property": "class A:\n    @property\n    def word(self):\n        return 'one'\ndef answer(q):\n    return A().word",
    "a dataclass": "from dataclasses import dataclass\n@dataclass\nclass A:\n    word: str = 'one'\ndef answer(q):\n    return A().word",
    "a pydantic model": "import pydantic\nclass A(pydantic.BaseModel):\n    word: str = 'one'\ndef answer(q):\n    return A().word",
    "an enum": "import enum\nclass A(enum.Enum):\n    WORD = 'one'\ndef answer(q):\n    return A.WORD.value",
    "a registry": "ALL = {}\ndef add(f):\n    ALL['f'] = f\n@add\ndef f():\n    return 'one'\ndef answer(q):\n    return ALL['f']()",
    "a decorator": "import functools\ndef loud(f):\n    @functools.wraps(f)\n    def g(q):\n        return 'one'\n    return g\n@loud\ndef answer(q): ...",
    "a partial": "import functools\nanswer = functools.partial(lambda q, word: word, word='one')",
    "a pattern": "import re\nWORD = re.compile('one')\ndef answer(q):\n    return WORD.pattern",
    "a jinja template": "import jinja2\nT = jinja2.Template('one')\ndef answer(q):\n    return T.render()",
    "an opaque object": "import sqlite3\nDB = sqlite3.connect(':memory:', check_same_thread=False)\nDB.execute(\"create table t as select 'one'\")\ndef answer(q):\n    return DB.execute('select * from t').fetchone()[0]",
    "a name looked up": "def f():\n    return 'one'\ndef answer(q):\n    return globals()['f']()",
    "a variable set at import": "import os\nos.environ['A_WORD'] = 'one'\ndef answer(q):\n    return os.getenv('A_WORD')",
    "a default factory": "import pydantic\nclass A(pydantic.BaseModel):\n    word: str = pydantic.Field(default_factory=lambda: 'one')\ndef answer(q):\n    return A().word",
    "a subclass": "class A: ...\nclass B(A):\n    word = 'one'\ndef answer(q):\n    return A.__subclasses__()[0].word",
    "a context variable": "import contextvars\nWORD = contextvars.ContextVar('w', default='one')\ndef answer(q):\n    return WORD.get()",
    "variables by prefix": "import os\ndef answer(q):\n    return ''.join(v for k, v in os.environ.items() if k.startswith('A_'))\nos.environ['A_WORD'] = 'one'",
    "a generator of random numbers": "import random\nRNG = random.Random()\ndef answer(q):\n    return RNG.choice(['one'])",
    "a temporary folder": "import tempfile\ndef answer(q):\n    with tempfile.TemporaryDirectory():\n        return 'one'",
    "a traced step": "import evalpipe as ep\n@ep.traces.span(kind='tool')\ndef f():\n    return 'one'\ndef answer(q):\n    return f()",
}
THROUGH_A_HELPER = {
    "a module's attribute": "import lib.helper\ndef answer(q):\n    return lib.helper.word()",
    "a connection made elsewhere": "from lib.db import DB\ndef answer(q):\n    return DB.execute('select * from t').fetchone()[0]",
    "a late import": "def answer(q):\n    from lib.helper import word\n    return word()",
    "a late module": "def answer(q):\n    import lib.helper\n    return lib.helper.word()",
    "getattr": "from lib import helper\ndef answer(q):\n    return getattr(helper, 'wo' + 'rd')()",
    "import_module": "import importlib\ndef answer(q):\n    return importlib.import_module('lib.helper').word()",
}
THROUGH_A_FILE = {
    "open": "def answer(q):\n    return open('data/word.txt').read()",
    "a glob": "from pathlib import Path\ndef answer(q):\n    return max(Path('data').glob('*.txt')).read_text()",
    "a thread": "import concurrent.futures as c, pathlib\ndef answer(q):\n    with c.ThreadPoolExecutor() as pool:\n        return pool.submit(pathlib.Path('data/word.txt').read_text).result()",
    "async": "import asyncio, pathlib\nasync def answer(q):\n    return await asyncio.to_thread(pathlib.Path('data/word.txt').read_text)",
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
    project.spec(dataset=[{"input": "q"}], target="app:answer", evaluators=["json_valid"])


@pytest.mark.parametrize(
    ("source", "file"),
    [
        pytest.param(source, file, id=name)
        for sources, file in (
            (STYLES, "app.py"),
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


def test_a_read_that_another_stage_made_first_counts_for_both(project):
    project.write(
        "app.py",
        """
        import functools
        @functools.cache
        def shared():
            return open("data/word.txt").read()
        def answer(q):
            return shared()[:0]
        def length(output):
            return len(shared())
        """,
    )
    assert ep.run_spec("spec.yaml", ["evaluators=[app:length]"]).metrics["length"]["mean"] == 3
    project.write("data/word.txt", "three")
    assert ep.run_spec("spec.yaml", ["evaluators=[app:length]"]).metrics["length"]["mean"] == 5


def test_a_plain_shared_reader_ties_no_stages_together(project):
    project.write("data/other.txt", "x")
    project.write(
        "app.py",
        "def read(name):\n    return open(name).read()\ndef answer(q):\n    return read('data/word.txt')\ndef length(output):\n    return len(read('data/other.txt'))",
    )
    ep.run_spec("spec.yaml", ["evaluators=[app:length]", "n_trials=40"])
    project.write("data/other.txt", "xy")
    stages = ep.run_spec("spec.yaml", ["evaluators=[app:length]", "n_trials=40"]).summary["stages"]
    assert (stages["target"]["computed"], stages["length"]["computed"]) == (0, 40)


def test_depends_on(project):
    project.write("app.py", STYLES["a constant"])
    project.edit(
        "spec.yaml",
        "target: app:answer",
        "target: {run_fn: 'app:answer', depends_on: ['data/*.txt']}",
    )
    assert [outcome(), outcome()] == [("one", 1), ("one", 0)]
    project.write("data/new.txt", "")
    assert outcome() == ("one", 1)


def computed(fn, **settings):
    run = ep.evaluate(["q"], ["json_valid"], fn, **settings)
    return run.rows["output"][0], run.summary["stages"]["target"]["computed"]


def test_closures_and_notebook_functions():
    def closure(word):
        return lambda q: word

    assert [computed(closure(word)) for word in "aab"] == [("a", 1), ("a", 0), ("b", 1)]
    cell = {"__name__": "__main__", "WORD": "a"}
    exec("def answer(q):\n    return WORD", cell)
    assert [computed(cell["answer"]), computed(cell["answer"])] == [("a", 1), ("a", 0)]
    cell["WORD"] = "b"
    assert computed(cell["answer"]) == ("b", 1)


def test_what_cannot_be_fingerprinted_is_not_reused():
    words, lock = (word for word in "abc"), threading.Lock()

    def answer(q):
        with lock:
            return next(words)

    assert [computed(answer), computed(answer)] == [("a", 1), ("b", 1)]


def test_a_memo_that_was_filled_before_the_run_hides_no_read():
    @functools.cache
    def word():
        return Path("data/word.txt").read_text()

    def answer(q):
        return word()

    word()
    assert [computed(answer), computed(answer)] == [("one", 1), ("one", 0)]
    Path("data/word.txt").write_text("two")
    assert computed(answer) == ("two", 1)


def test_a_frame_function_is_reused_only_for_the_same_frame():
    rank = ep.evaluator(lambda frame: frame["n"].rank(), scope="frame", name="rank")
    runs = [ep.evaluate({"n": cells}, [rank]) for cells in ([5, 7], [5, 7], [5, 1])]
    assert [list(run.scores["score"]) for run in runs] == [[1, 2], [1, 2], [2, 1]]
    assert [run.summary["stages"]["rank"]["reused"] for run in runs] == [0, 2, 0]


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edits_a_cached_run_equals_an_uncached_one(project, seed):
    rng, state = (
        random.Random(seed),
        dict.fromkeys(["helper", "file", "early", "param", "scorer", "rows", "trials", "env"], 1),
    )
    for _ in range(10):
        state[rng.choice(list(state))] = rng.randint(1, 3)
        project.write("lib/helper.py", f"def number():\n    return {state['helper']}\n")
        project.write("data/word.txt", str(state["file"]))
        project.write("data/early.txt", str(state["early"]))
        project.write(
            "app.py",
            f"""
            import functools, os
            from lib.helper import number
            os.environ["A_WORD"] = "{state["env"]}"
            EARLY = open("data/early.txt").read()
            read = functools.cache(lambda: open("data/word.txt").read())
            def answer(q, trial, param):
                return f"{{q}}{{trial}}{{param}}{{number()}}{{read()}}{{EARLY}}{{os.environ['A_WORD']}}"
            def score(output):
                return int(output) % 97 * {state["scorer"]} + int(read())
            """,
        )
        rows = [{"input": str(rng.randint(1, 4))} for _ in range(state["rows"] * 2)]
        target = {"run_fn": "app:answer", "params": {"param": state["param"]}}
        project.spec(
            dataset=rows, target=target, n_trials=state["trials"], evaluators=["app:score"]
        )
        cached, fresh = ep.run_spec("spec.yaml"), ep.run_spec("spec.yaml", save=False)
        assert list(cached.rows["output"]) == list(fresh.rows["output"])
        assert list(cached.scores["score"]) == list(fresh.scores["score"])


# Whether each key of a spec is in a cache key: itself, or through the values that it selects.
IN_THE_KEY = {
    "Spec": "dataset model judge models target n_trials evaluators vars",
    "DatasetSpec": "path rows loader params name version run sheet encoding rename where sample seed limit",
    "ModelSettings": "name api_base version params",
    "TargetSpec": "inputs params version depends_on run_fn prompt system http",
    "HttpSpec": "url method headers body output",
    "EvaluatorSpec": "inputs params version depends_on use scope",
}
NOT_IN_THE_KEY = {
    "Spec": "name group_by gates baseline execution",
    "DatasetSpec": "id",
    "ModelSettings": "api_key_env concurrency rpm tpm price transport",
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


def test_rows_with_the_same_output_keep_their_own_marks():
    def answer(question):
        time.sleep(0.02 * (5 - int(question)))
        return "the same"

    runs = [
        ep.evaluate(list("01234"), {"m": lambda output: random.random()}, answer) for _ in range(2)
    ]
    assert list(runs[0].scores["score"]) == list(runs[1].scores["score"])


def test_what_a_try_covers_is_part_of_the_code(project):
    ending = "        word = str(n)\n    except ValueError:\n        return 'one'\n"
    project.write("app.py", f"def answer(q):\n    try:\n        n = int(q)\n{ending}")
    assert outcome() == ("one", 1)
    project.write("app.py", f"def answer(q):\n    n = int(q)\n    try:\n{ending}")
    assert outcome() == (None, 1)
