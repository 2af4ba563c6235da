"""The examples, the starter project, and what the docs say."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
from support import COMMAND, ROOT, launch

import evalpipe as ep
from benchmarks.provider import Answer
from evalpipe.config.yaml_files import YamlFile

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = [p for p in PAGES if p.stem != "tutorial" and p.parent.name != "guides"]


@pytest.fixture(autouse=True)
def checkout(server, monkeypatch):
    for folder in ("configs", "datasets", "examples"):
        shutil.copytree(ROOT / folder, folder)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)


def test_init_gives_a_project_that_runs_and_overwrites_nothing(project, monkeypatch):
    project.write("new/.gitignore", "mine")
    assert "left as it is" in project.cli("init", "new").err
    monkeypatch.chdir("new")
    assert Path(".gitignore").read_text() == "mine"
    assert project.cli("run", "configs/rag.yaml").err == ""
    assert (
        subprocess.run(["make", "eval", "sweep", f"EVALPIPE={shlex.join(COMMAND)}"]).returncode == 0
    )
    assert "passed" in Path("outputs/summary.md").read_text()
    assert subprocess.run(
        ["make", "eval", f"EVALPIPE={shlex.join(COMMAND)}", "ARGS=target.params.top_k=1"]
    ).returncode


def test_the_agent_example_has_a_clear_verdict(project, monkeypatch):
    project.cli("init", "new", "--agent")
    monkeypatch.chdir("new")
    sweep = ep.run_spec("configs/shop.yaml", ["target.params.memory=1,5"])
    assert [each["verdict"] for each in sweep.comparisons] == ["better", "better"]
    made = subprocess.run(["make", "-n", "sweep"], capture_output=True, text=True).stdout
    assert "configs/shop.yaml target.params.memory=1,5" in made


def test_the_simulated_agent_example(server):
    server.script = lambda request: "Hello" if "tools" in request.json else None
    overrides = ["dataset.limit=2", "model=openai/m", "conversation.max_turns=2", "~execution"]
    run = ep.run_spec("configs/shop_simulated.yaml", overrides)
    assert (run.is_complete, run.summary["stages"]["user"]["computed"]) == (True, 6)


def test_the_judged_example(server):
    run = ep.run_spec("configs/rag_judged.yaml", ["dataset.limit=5"])
    assert {name: figures["scored"] for name, figures in run.metrics.items()} == dict.fromkeys(
        run.metrics, 5
    )
    assert (len(run.metrics), len(server.requests)) == (7, 20)


def test_the_spreadsheet_example():
    found = ep.run_spec("examples/spreadsheet/spec.yaml").metrics
    assert (found["contains"]["mean"], found["rated"]["mean"]) == pytest.approx((4 / 6, 3.4))


def test_the_sweep_example(server):
    sweep = ep.run_spec(
        "examples/sweep/spec.yaml", ["prompt=plain,stepwise", "model=openai/a,openai/b"]
    )
    assert sweep.labels[-1] == "prompt=stepwise model=openai/b"
    assert sum("step by step" in request.prompt for request in server.requests) == 18


def test_the_service_example(server, monkeypatch):
    monkeypatch.setenv("SERVICE_URL", server.url)
    monkeypatch.setenv("SERVICE_TOKEN", "token-12345")
    server.script = lambda request: Answer({"reply": {"text": "It is 48 hours."}})
    assert ep.run_spec("examples/service/spec.yaml").metrics["contains"]["mean"] == 1 / 60
    assert server.requests[0].headers["authorization"] == "Bearer token-12345"


def test_the_regression_example():
    assert [
        run.passed
        for run in ep.run_spec("examples/regression/spec.yaml", ["target.params.top_k=3,1"])
    ] == [True, False]


def test_the_schema_is_current_and_takes_every_example(project):
    schema = project.cli("schema").json
    assert schema == json.loads(Path("configs/schema.json").read_bytes())
    for path in (*Path("configs").glob("*.yaml"), *Path("examples").glob("*/**/*.yaml")):
        jsonschema.validate(YamlFile.read(path).value, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"evaluaters": []}, schema)


def test_the_reference_page_is_current(project):
    assert project.cli("evaluators", "--markdown").out == (ROOT / "docs/builtins.md").read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", REFERENCE, ids=lambda page: page.name)
def test_a_pages_examples_work(project, page):
    """Its specs fit the schema, its Python runs, and its `console` commands exit 0 or 1."""
    schema = json.loads(Path("configs/schema.json").read_bytes())
    for text in blocks(page, "yaml"):
        if "runs-on" not in text:
            jsonschema.validate(YamlFile.read(project.write("block.yaml", text)).value, schema)
    scope = {"__name__": "__main__"}
    for text in blocks(page, "python"):
        exec(text, scope)
    for line in "".join(blocks(page, "console")).splitlines():
        if line.startswith("$ evalpipe "):
            finished = launch(shlex.split(line, comments=True)[2:])
            fails_a_gate = "✗" in finished.out and line.startswith("$ evalpipe run")
            assert finished.code == fails_a_gate, line + finished.err
            assert "Traceback" not in finished.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{name}#{anchor}"


def test_the_readme_shows_the_real_spec_and_its_real_verdicts(project):
    (shown,) = blocks(ROOT / "README.md", "yaml")
    assert shown in Path("configs/rag.yaml").read_text()
    printed = project.cli("run", "configs/rag.yaml", "target.params.sentences=1,3").out
    assert blocks(ROOT / "README.md", "text")[0] in printed
