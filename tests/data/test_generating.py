"""Test sets from documents, written by a scripted model."""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, reference_data

import evalpipe as ep
from benchmarks.provider import Answer
from evalpipe.generate.documents import Document, read_documents
from evalpipe.generate.passages import LONGEST, Passage, passages_of, sample
from evalpipe.generate.screening import Screen


def passage_in(request):
    return re.search(r"<passage>\n(.*)\n</passage>", request.prompt, re.DOTALL)[1]


def writes(request, **changes):
    """A question of the passage's longest words, whose answer is its start."""
    text = passage_in(request)
    longest = sorted(set(re.findall(r"\w+", text)), key=lambda word: (-len(word), word))
    quote = " ".join(text.split()[:6])
    return json.dumps(
        {"question": " ".join(longest[:6]) + "?", "answer": quote, "quote": quote} | changes
    )


def create(project, server, documents, *options, code=0):
    model = ["--model", "hosted_vllm/m", "--api-base", f"{server.url}/v1"]
    arguments = ["datasets", "create", "faq", "--from-documents", documents, *model, "--json"]
    return project.cli(*arguments, *options, code=code)


def article(topic, sections):
    body = "Paragraph {0} on {1} has the word {1}{0}marker, and enough other words to be a passage."
    return "\n\n".join(f"## Part {n}\n\n{body.format(n, topic)}" for n in range(sections))


def test_the_help_centre_gives_a_set_that_feeds_the_example(project, server):
    for folder in ("configs", "datasets", "examples"):
        shutil.copytree(ROOT / folder, folder)

    def script(request):
        if "confirmation link" in request.prompt:
            return writes(request, quote="Accounts are free for ever.")
        if "Forgot password" in request.prompt:
            return writes(request, question="According to the text, what is a password?")
        return writes(request)

    server.script = script
    made = create(project, server, "datasets/help_centre.jsonl", "--rows", "24")
    assert (made.json["rows"], made.json["tags"]) == (22, ["model-written"])
    assert (made.json["dropped"]["quote_not_found"], made.json["dropped"]["mentions_text"]) == (
        1,
        1,
    )
    assert "kept 22 rows of the 24 asked for" in made.err
    styles = {re.search("How this person writes: (.*)", each.prompt)[1] for each in server.take()}
    assert len(styles) >= 4

    scored = project.cli("run", "configs/rag.yaml", "dataset.name=faq", "gates=null", "--json")
    assert scored.run["rows"] == 22
    assert scored.metrics["recall_at_k"]["mean"] > 0.9

    again = create(project, server, "datasets/help_centre.jsonl", "--rows", "24")
    assert (server.take(), again.json["version"], again.json["spent"]) == ([], 2, 0)


def test_public_passages_are_covered_evenly_and_dropped_rows_are_replaced(project, server):
    lines = reference_data("xquad/corpus.en.jsonl").read_text(encoding="utf-8").splitlines()
    for each in map(json.loads, lines[:50]):
        with project.write("docs/.keep", "").with_name(f"{each['title']}.md").open("a") as file:
            file.write(f"# {each['id']}\n\n{each['text']}\n\n")

    def script(request):
        count = len(server.requests)
        if count == 1:
            return writes(request, quote="This sentence is in no passage.")
        return writes(request, question="What happened?") if count in (2, 3) else writes(request)

    server.script = script
    made = create(project, server, "docs", "--rows", "20").json
    assert (made["files"], made["rows"], len(server.requests)) == (10, 20, 22)
    assert (made["dropped"]["quote_not_found"], made["dropped"]["duplicate"]) == (1, 1)
    rows = ep.datasets.get("faq")
    per_file = Counter(rows["source"])
    assert len(per_file) >= 9
    assert max(per_file.values()) <= 3
    assert all(
        list(ids) == [source]
        for ids, source in zip(rows["relevant_ids"], rows["source"], strict=True)
    )


def test_a_long_file_gets_no_more_than_a_short_one(project):
    paths = [
        project.write(f"{n}.md", article(f"t{n}", size)) for n, size in enumerate([200, 4, 4, 1])
    ]
    chosen = sample(paths, 10, seed=0).passages
    assert Counter(each.source for each in chosen) == {"0.md": 3, "1.md": 3, "2.md": 3, "3.md": 1}
    assert sample(paths, 20, seed=0).passages[:10] == chosen
    assert sample(paths, 10, seed=1).passages != chosen


def test_retrieval_is_scored_by_source_document_as_the_docs_show(project, server):
    server.script = writes
    for topic in ("billing", "sharing"):
        project.write(f"docs/{topic}.md", article(topic, 2))
    ep.datasets.generate("faq", "docs/*.md", server.model(), rows=4)
    project.write(
        "my_app.py",
        """
        def answer(question):
            sources = ["docs/billing.md"] * 3 + ["docs/sharing.md"]
            return {"answer": "", "chunks": [{"metadata": {"source": s}} for s in sources]}
        """,
    )
    page = (ROOT / "docs/generating.md").read_text(encoding="utf-8")
    project.write("spec.yaml", re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert project.run().metrics["hit_rate"]["mean"] == 1


def test_unreadable_files_are_named_and_the_rest_go_on(project, server):
    server.script = writes
    project.write("docs/good.md", article("billing", 2))
    bad = {"scan.pdf": b"%PDF-1.4 cut", "old.txt": "café".encode("cp1252"), "logo.png": b"\x89PNG"}
    for name, content in bad.items():
        project.write(f"docs/{name}", content)
    made = create(project, server, "docs")
    assert made.json["rows"] == 2
    assert all(name in made.err for name in bad)


def test_the_plan_and_the_budget(project, server):
    server.script = writes
    project.write("docs/a.md", article("billing", 40))
    assert create(project, server, "docs", "--plan", "--rows", "30").json["estimate"]["rows"] == 30
    assert server.requests == []
    model = server.model(price={"input": 1000, "output": 1000}, params={"max_tokens": 50})
    with pytest.raises(Exception, match="no test set was stored"):
        ep.datasets.generate("faq", "docs", model, rows=30, max_cost=2)
    paid = len(server.requests)
    assert 0 < paid < 30
    assert ep.datasets.generate("faq", "docs", model, rows=30)["requests"]["sent"] == 30 - paid


def test_a_model_that_always_fails_stores_nothing(project, server):
    server.script = lambda request: Answer({"error": {"message": "no such model"}}, status=404)
    project.write("a.md", article("billing", 3))
    process = project.start(
        "datasets",
        "create",
        "faq",
        "--from-documents",
        "a.md",
        "--model",
        "hosted_vllm/m",
        "--api-base",
        server.url,
    )
    assert "no such model" in process.communicate()[1]
    assert process.returncode > 0
    assert len(ep.datasets.list()) == 0


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_memory_grows_little_with_the_rows(project, server):
    server.script = writes
    project.write(
        "measure.py",
        f"""
        from pathlib import Path
        import evalpipe as ep

        ep.datasets.generate("faq", "documents.jsonl", {server.model()}, 10**6)
        Path("status").write_text(Path("/proc/self/status").read_text())
        """,
    )

    def peak_kilobytes(rows):
        project.write("documents.jsonl", [{"text": article(f"t{n}", 1)} for n in range(rows)])
        shutil.rmtree("outputs", ignore_errors=True)
        project.python("measure.py")
        assert ep.datasets.info("faq")["rows"] == rows
        return int(re.search(r"VmHWM:\s*(\d+)", Path("status").read_text())[1])

    assert (peak_kilobytes(25_000) - peak_kilobytes(5_000)) / 20_000 < 11


def test_other_kinds(project, server):
    server.script = writes
    project.write("a.md", article("billing", 6))
    ep.datasets.generate("faq", "a.md", server.model(), 6, ["question", "unanswerable", "goal"])
    rows = ep.datasets.get("faq").set_index("kind")
    assert [len(ids) for ids in rows["relevant_ids"]["unanswerable"]] == [0, 0]
    assert list(rows["goal"]["goal"]) == list(rows["input"]["goal"])


TEXT = "Yearly plans are **refunded** within 14 days of the day on which you paid — it’s automatic."


@pytest.mark.parametrize(
    ("question", "quote", "fault"),
    [
        ("can i get my money back", "refunded within 14 days", None),
        ("Can I get my money back?", "you paid - it's automatic", None),
        ("How do I open the text editor?", "Yearly plans", None),
        ("Can I get my money back?", "refunded within 15 days", "quote_not_found"),
        ("Can I get my money back?", "funded within", "quote_not_found"),
        ("Can I get my money back?", "", "quote_not_found"),
        ("What does the passage say on refunds?", "Yearly plans", "mentions_text"),
        ("Are plans refunded within 14 days of the day on which I pay?", "Yearly", "copies_text"),
        ("", "Yearly plans", "unreadable"),
    ],
)
def test_the_screen(question, quote, fault):
    screen = Screen()
    reply = {"question": question, "answer": "14 days", "quote": quote}
    assert screen.keeps(reply, Passage("0", "a", "a", "", TEXT)) == (fault is None)
    assert list(+screen.dropped) == ([fault] if fault else [])


def test_a_page_gives_its_content_under_its_headings(project):
    page = f"""<html><head><meta charset="windows-1252"><script>var menu</script></head><body>
        <nav>Home</nav><h1>Billing</h1><h2>Caf&eacute;
        plans</h2><p>{TEXT}</p><ul><li>One<li>Two</ul><footer>Legal</footer>"""
    (document,) = read_documents(project.write("a.html", page.encode("cp1252")))
    (passage,) = passages_of(document)
    assert (passage.section, passage.text) == ("Billing > Café plans", f"{TEXT}\n\nOne\nTwo")


def test_a_pdf_gives_its_text():
    from pypdf import PdfWriter
    from pypdf.generic import ContentStream, DictionaryObject, NameObject

    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    page, content = writer.add_blank_page(600, 800), ContentStream(None, writer)
    font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page[NameObject("/Resources")] = names(Font=names(F1=font))
    content.set_data(b"BT /F1 9 Tf 20 700 Td (Yearly plans are refunded.) Tj ET")
    page.replace_contents(content)
    writer.write("a.pdf")
    assert [each.text for each in read_documents(Path("a.pdf"))] == ["Yearly plans are refunded."]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_front_matter_and_code_are_not_headings(project, ending):
    text = f"\ufeff---\ntitle: x\n---\nBilling\n=======\n\n{TEXT}\n\n```sh\n# a comment\n```\n"
    (document,) = read_documents(project.write("a.md", text.replace("\n", ending).encode()))
    (passage,) = passages_of(document)
    assert (passage.section, "# a comment" in passage.text) == ("Billing", True)


@given(st.lists(st.sampled_from(["word " * 90, "字" * 700, ". ", "\n", "\n\n"]), max_size=30))
def test_splitting_keeps_the_order_and_the_limit(parts):
    text = "".join(parts)
    found = [each.text for each in passages_of(Document("a", "a", text))]
    assert all(len(each) <= LONGEST for each in found)
    kept, whole = "".join("".join(found).split()), "".join(text.split())
    assert whole.startswith(kept)
    assert len(whole) - len(kept) < 60
