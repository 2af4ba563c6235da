"""An app that knows nothing of evalpipe pays for exactly the requests that an edit changed."""

import pandas as pd
import pytest
from rag_app import RagApp


def test_each_edit_costs_the_requests_that_it_changed(project, server):
    app = RagApp(project, server, rows=20)

    def paid(*arguments):
        counts = app.paid(*arguments)
        assert app.last.run["spent"] == pytest.approx(app.bill)
        return counts

    assert paid() == {"embed": 21, "chat": 20, "grader": 20}
    rows = app.last.table("rows").set_index("input")
    for request in (each for each in app.received if each.json["model"] == "chat"):
        question = request.prompt.rpartition("Question: ")[2]
        assert rows["target_tokens"][question] == 10 + len(request.prompt) + 7
    assert (paid(), app.last.err) == ({}, "")
    project.write("rows.jsonl", app.questions + app.spare)
    assert paid() == {"embed": 10, "chat": 10, "grader": 10}
    project.edit("app.py", "Use this:", "Answer from this:")
    assert paid() == {"chat": 30, "grader": 30}
    recall = app.last.metrics["recall_at_k"]["mean"]

    prompts_before = len(app.given)
    project.edit("settings.py", "chunk_size: int = 400", "chunk_size: int = 700")
    counts = paid()
    assert 0 < counts["chat"] == counts["grader"] <= 30 and counts["embed"] == 1
    assert len(app.given) == prompts_before + counts.total()  # none had been sent before
    project.edit("spec.yaml", "the same as", "equal to")
    assert paid() == {"grader": 30}
    project.edit("app.py", '"ids": [', '"checked": True, "ids": [')
    assert paid() == {}

    cached, app.repeats = app.last, True
    assert paid("--no-cache") == {"embed": 30, "chat": 30, "grader": 30}
    assert app.last.table("scores")["score"].equals(cached.table("scores")["score"])
    assert app.last.table("rows")["output"].equals(cached.table("rows")["output"])
    app.repeats = False
    assert paid("n_trials=2") == {"chat": 30, "grader": 30}
    assert recall > 0.3


def test_a_broken_index_is_caught_under_a_version(project, server):
    app = RagApp(project, server, rows=20)
    app.paid("target.version=1")
    good = app.last.metrics["recall_at_k"]["mean"]
    project.write(
        "break_index.py",
        """
        import chromadb, random
        chunks = chromadb.PersistentClient("index").get_collection("chunks400")
        ids = chunks.get()["ids"]
        noise = [[random.Random(f"{id_} {n}").gauss(0, 0.1) for n in range(64)] for id_ in ids]
        chunks.update(ids, embeddings=noise)
        """,
    )
    project.python("break_index.py")
    app.paid("target.version=1")
    assert app.last.metrics["recall_at_k"]["mean"] < good / 2
    assert app.last.run["stages"]["target"]["reused"] == 0


def test_each_import_of_an_app_gets_an_empty_in_memory_store(project):
    app = """
    import os, uuid
    import chromadb

    chunks = chromadb.Client().get_or_create_collection("chunks")
    count = int(os.environ["CHUNKS"])
    chunks.add([uuid.uuid4().hex for _ in range(count)], [[1.0, n] for n in range(count)])

    def answer(question):
        return chunks.count()
    """
    project.write("app.py", app)
    project.spec(dataset=[{"input": "q"}], target="app:answer", evaluators=["json_valid"])
    runs = project.run("target.env.CHUNKS=1,10").json["runs"]
    assert [pd.read_parquet(f"{run['path']}/rows.parquet")["output"][0] for run in runs] == [1, 10]
