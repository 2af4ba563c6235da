"""The page of a run, in a real browser: as report.html, and in the app."""

import re
import urllib.request
from pathlib import Path

import pandas as pd
import pydantic
import pytest
from playwright.sync_api import expect

import evalpipe as ep
from evalpipe.report.overview import headline
from evalpipe.report.wording import dollars
from evalpipe.results.sweep import Sweep

MARKUP = '</script><script>window.hit=1</script><img src=x onerror="window.hit=1"><!--'


@pytest.fixture
def open_report(new_page):
    def opened(result):
        page = new_page(
            (getattr(result, "report", None) or result.path / "report.html").resolve().as_uri()
        )
        page.wait_for_selector(".row")
        return page

    return opened


@pytest.fixture(params=["file", "app"])
def open_either(request, open_report, new_page, start_app):
    def opened(result):
        if request.param == "file":
            return open_report(result)
        runs = result if isinstance(result, Sweep) else [result]
        page = new_page(start_app().at("/runs", id=[run.id for run in runs]))
        page.wait_for_selector(".row")
        return page

    return opened


def shows(page, *ids):
    expect(page.locator(".row > .id")).to_have_text(list(ids))


def test_sort_filter_search_and_open_a_row(open_either):
    def answer(question, trial):
        with ep.traces.span("look up", kind="retriever") as step:
            step.set_output(["a found passage"])
        return {
            "answer": {"good": "right", "bad": "wrong", "flaky": ["right", "wrong"][trial]}[
                question
            ]
        }

    def judge(output):
        return (output["answer"] == "right", output["answer"], f"it was {output['answer']}")

    topics = {"good": "a", "flaky": "b", "bad": "a", "broken": "b"}
    rows = [{"id": name, "input": name, "topic": topic} for name, topic in topics.items()]
    page = open_either(
        ep.evaluate(rows, [judge], answer, n_trials=2, gates={"judge": {"min": 0.9}})
    )
    assert all(
        text in page.inner_text("main") for text in ("6 of 8 trials scored", "KeyError", "✗ judge")
    )
    shows(page, "broken", "bad", "flaky", "good")
    page.get_by_label("Order").select_option("judge")
    shows(page, "bad", "flaky", "good", "broken")
    page.get_by_role("button", name="Reverse").click()
    shows(page, "good", "flaky", "bad", "broken")
    for name, wanted in (("Failed 1", "bad"), ("Errored 1", "broken"), ("Flaky 1", "flaky")):
        page.get_by_role("button", name=name).click()
        shows(page, wanted)
        page.get_by_role("button", name=name).click()
    page.get_by_label("By topic").select_option("topic is a")
    shows(page, "good", "bad")
    page.get_by_label("Metric", exact=True).select_option("judge: failed")
    shows(page, "bad")
    for link, wanted in (
        ("2 errors in 1 row", ["broken"]),
        ("wrong 3 trials in 2 rows", ["bad", "flaky"]),
        ("2 in 1 row", ["broken"]),
    ):
        page.get_by_role("link", name=link, exact=True).click()
        shows(page, *wanted)
    page.get_by_role("link", name="Rows", exact=True).click()
    page.keyboard.press("/")
    page.keyboard.type("answer")
    shows(page)
    page.fill("#search", "WAS WRONG")
    shows(page, "bad", "flaky")
    page.locator(".row").first.focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    page.reload()
    shows(page, "bad", "flaky")
    expect(page.locator(".detail .side")).to_have_count(2)
    assert page.locator(".detail :is(ins, del)").count() == 0
    page.locator(".trace > summary").first.click()
    page.get_by_text("look up").first.click()
    assert "a found passage" in page.inner_text(".detail")
    page.go_back()
    expect(page.locator(".detail")).to_have_count(0)


def test_a_few_thousand_long_rows_are_whole(open_report):
    rows = [
        {"input": str(n), "output": f"{'step ' * 368}so it is {n}!", "expected": "7"}
        for n in range(3000)
    ]
    page = open_report(ep.evaluate(rows, ["contains"]))
    page.fill("#search", "so it is 2777!")
    expect(page.locator("#count")).to_have_text("1 of 3,000 rows")
    page.click(".row")
    assert page.inner_text(".output") == rows[2777]["output"]


def test_empty_answers_errors_and_many_trials_are_shown_as_they_are(open_report):
    def answer(question):
        if question == "pydantic":
            pydantic.TypeAdapter(int).validate_python("x")
        if question == "urllib":
            urllib.request.urlopen("nothing://x")
        if question != "empty":
            raise ValueError(question)
        return {"passages": ["Refunds"], "answer": ""}

    causes = [f"cause {a}{b}" for a in "abcdefgh" for b in "abcdefg"]
    page = open_report(
        ep.evaluate(["pydantic", "urllib", "empty", *causes], ["json_valid"], answer, n_trials=12)
    )
    assert "96 more errors, of 8 other causes" in page.inner_text(".errors")
    page.get_by_label("Order").select_option("(dataset)")
    wanted = [
        "ValidationError: 1 validation error for int",
        "URLError: <urlopen error unknown",
        "answer (empty)",
    ]
    expect(page.locator(".answers")).to_contain_text(wanted)
    page.locator(".row").nth(2).click()
    assert page.locator(".side").count() == 12


def test_a_comparison_shows_each_runs_rows_and_references(project, open_either):
    def run(**outputs):
        rows = [
            {"id": id, "input": id, "output": said, "expected": due}
            for id, (said, due) in outputs.items()
        ]
        return ep.evaluate(rows, ["contains"])

    same = ("x", "x")
    base = run(same=same, gained=("no", "x"), lost=("It is in Oslo", "Oslo"))
    candidate = run(new=same, same=same, gained=same, lost=("It is in Rome", "Bergen"))
    sweep = Sweep([base, candidate])
    sweep.report = Path(project.cli("compare", base.id, candidate.id, "--json").json["report"])
    page = open_either(sweep)
    shows(page, "lost", "gained", "same", "new")
    for name, wanted in (("Unpaired 1", ["new"]), ("Changed 2", ["lost", "gained"])):
        page.get_by_role("button", name=name).click()
        shows(page, *wanted)
        page.get_by_role("button", name=name).click()
    page.get_by_role("link", name="1 worse").click()
    shows(page, "lost")
    page.click(".row")
    assert re.search(r"expected\s+1\s+Oslo\s+2\s+Bergen", page.inner_text(".detail"))
    assert not page.locator("del").count()
    page.click(".diff")
    assert (page.inner_text("del").strip(), page.inner_text("ins").strip()) == ("Oslo", "Rome")


def test_a_sweep_says_which_run_is_best_and_plots_its_cost(project, server, open_report):
    def script(request):
        *_, level, number = request.prompt.split()
        return "yes" if int(number) < {"a": 41, "b": 83, "c": 81}[level] else "no"

    server.script = script
    opening = "You are a careful assistant who answers each question in as few words as will do."
    project.spec(
        dataset=[{"input": n, "expected": "yes"} for n in range(100)],
        model=server.model(price={"input": 1}),
        target={"prompt": "{input}"},
        evaluators=["exact_match"],
    )
    prompts = ",".join(f"'{opening} {level} {{input}}'" for level in "abc")
    sweep = ep.run_spec("spec.yaml", [f"target.prompt={prompts}", "dataset.id=input"])
    assert sweep.labels == [f"prompt=…{level} {{input}}" for level in "abc"]
    page = open_report(sweep)
    best = "prompt=…b {input} is the best of 3 on exact_match; prompt=…c {input} ties with it"
    assert page.inner_text("#headline") == f"{best}."
    assert page.locator("#metrics .pill").all_inner_texts() == ["best", "ties"]
    assert f"{opening} c" in page.inner_text("#overview") and "hosted_vllm/m" in page.inner_text(
        "#overview"
    )
    assert "against cost" in page.inner_text("#tradeoff") and page.locator(".plot b").count() == 3
    sweep[2].summary["stages"]["target"]["cost"] *= 1.4
    assert headline(sweep) == f"{best} and costs 40% more."


def test_a_rag_runs_failures_are_split_by_their_cause(open_report):
    kinds = {
        "missed": ("b", "no"),
        "misread": ("a", "no"),
        "lucky": ("b", "yes"),
        "fine": ("a", "yes"),
    }
    rows = [
        {
            "id": id,
            "retrieved_ids": [found],
            "relevant_ids": ["a"],
            "output": said,
            "expected": "yes",
        }
        for id, (found, said) in kinds.items()
    ]
    page = open_report(ep.evaluate(rows, ["mrr", "exact_match"]))
    assert page.inner_text("#headline").startswith("exact_match is 0.500 on 4 rows")
    for link, wanted in (
        ("1 not retrieved", "missed"),
        ("1 retrieved, but answered wrongly", "misread"),
    ):
        page.get_by_role("link", name=link).click()
        shows(page, wanted)


def test_the_failures_that_are_split_are_those_of_the_gated_metric(open_report):
    found = {"retrieved_ids": ["a"], "relevant_ids": ["a"], "expected": "yes"}
    rows = [found | {"output": said} for said in ("1", "2", "yes")]
    gates = {"json_valid": {"min": 0.9}}
    page = open_report(ep.evaluate(rows, ["mrr", "exact_match", "json_valid"], gates=gates))
    assert "fail json_valid (the answer's first gated metric)" in page.inner_text("#failures")
    expect(page.get_by_role("link", name="1 retrieved, but answered wrongly")).to_be_visible()
    expect(page.get_by_role("button", name="Failed 1")).to_be_visible()


def test_rows_with_errors_are_not_called_failed():
    def run(outputs):
        return ep.evaluate({"id": [1, 2], "output": outputs}, {"m": lambda output: 1 / output})

    (comparison,) = ep.compare(run([1, 1]), run([1, 0]))
    assert "rows with errors are left out: 0 of the base, 1 here" in comparison["notes"]


def test_costs_have_at_most_four_decimals():
    amounts = (0.000012, 0.001234, 0.012345, 0.05, 1234.5)
    assert list(map(dollars, amounts)) == ["<$0.0001", "$0.0012", "$0.012", "$0.05", "$1,234.50"]


def test_a_classifiers_wrong_rows_come_first(open_report):
    run = ep.evaluate({"output": list("aabb"), "expected": list("aaab")}, ["precision_recall_f1"])
    page = open_report(run)
    shows(page, "3", "1", "2", "4")
    expect(page.get_by_role("button", name="Failed 1")).to_be_enabled()


def test_a_transcript_shows_its_calls_and_the_turn_that_failed(open_either):
    def agent(input):
        call = {
            "role": "assistant",
            "tool_calls": [{"name": "find", "arguments": {"n": int(input)}}],
        }
        return [
            call,
            {"role": "tool", "content": "found"},
            {"role": "assistant", "content": "Here."},
        ]

    rows = [{"turns": ["1", "x"], "expected": "Here"}]
    page = open_either(ep.evaluate(rows, ["contains"], agent, conversation={"turns": "turns"}))
    page.get_by_role("link", name="1 failed").click()
    page.click(".row")
    assert page.locator(".said").all_inner_texts() == [
        *("user · turn 1\n1", 'assistant calls\nfind({"n": 1})', "result of find\nfound"),
        *("assistant\nHere.", "user · turn 2 · failed\nx"),
    ]


def test_markup_in_any_field_stays_text(open_either):
    def answer(question):
        with ep.traces.span(MARKUP, input=MARKUP):
            if question == "fail":
                raise ValueError(MARKUP)
            return {MARKUP: [MARKUP]}

    rows = [{"id": MARKUP + text, "input": text, MARKUP: MARKUP} for text in (MARKUP, "fail")]
    settings = {"name": MARKUP, "note": MARKUP, "group_by": [MARKUP], "gates": {MARKUP: {"min": 0}}}
    page = open_either(
        ep.evaluate(rows, {MARKUP: lambda output: (1, MARKUP, MARKUP)}, answer, **settings)
    )
    for row in page.locator(".row").all():
        row.click()
    assert page.inner_text("h1") == MARKUP
    assert page.inner_text("#list").count(MARKUP) > 8
    for link in [None, "Label", "All runs"] if page.url.startswith("http") else [None]:
        if link:
            page.get_by_role("link", name=link, exact=True).click()
            page.wait_for_selector("#item dl, .listed")
        found = (
            page.evaluate("window.hit"),
            page.locator("img").count(),
            page.locator("script").count(),
        )
        assert found == (None, 0, 3)


def test_every_count_of_a_large_run_is_true(open_either):
    count = 50_000
    rows = {
        "output": [f"answer {n}" for n in range(count)],
        "score": [
            "" if n % 97 == 0 else "x" if n % 1009 == 0 else int(n % 5 > 0) for n in range(count)
        ],
        "topic": ["abc"[n % 3] for n in range(count)],
    }
    run = ep.evaluate(rows, ["recorded"], group_by="topic")
    scores = pd.read_parquet(run.path / "scores.parquet").assign(topic=rows["topic"])
    status, failed = scores["status"].value_counts(), (scores["score"] == 0).sum()
    page = open_either(run)
    assert (run.path / "report.html").stat().st_size < 1e6
    is_whole = page.url.startswith("http")
    assert ("This file holds 600 of the 50,000 rows" in page.inner_text("#extent")) != is_whole
    targets = {
        page.get_by_role("link", name=f"{status['ok']:,} of 50,000 scored"): status["ok"],
        page.get_by_role("link", name=f"{status['skipped']:,} skipped"): status["skipped"],
        page.get_by_role("link", name=f"{status['error']:,} errors"): status["error"],
        page.locator(".slice a").last: (scores["topic"] == "c").sum(),
        page.locator(".errors a"): status["error"],
    }
    for target, wanted in targets.items():
        target.click()
        ending = " of 50,000 rows" if is_whole else r" rows, of which \d+ are here"
        expect(page.locator("#count")).to_have_text(re.compile(f"^{wanted:,}{ending}$"))
        assert page.locator(".row").count() >= 5
    page.get_by_role("link", name="Rows", exact=True).click()
    page.get_by_role("button", name=f"Failed {failed:,}").click()
    page.get_by_label("By topic").select_option("topic is a")
    both = ((scores["score"] == 0) & (scores["topic"] == "a")).sum()
    expect(page.locator("#count")).to_contain_text(
        f"{both:,} of 50,000" if is_whole else "of the 600 rows that are here"
    )
    page.click("#more")
    expect(page.locator(".row").nth(50)).to_be_visible()


def test_it_fits_a_phone_in_light_and_dark(open_report):
    metrics = {f"a_long_metric_name_{n}": lambda output: 1 for n in range(12)}
    rows = [{"input": "x" * 500, "output": "مرحبا بالعالم 42.", "topic": "t" * 80}]
    page = open_report(ep.evaluate(rows, metrics, group_by="topic"))
    page.click(".row")
    assert (
        page.eval_on_selector(".output .text", "node => getComputedStyle(node).direction") == "rtl"
    )
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.click("#theme")
    assert page.evaluate(background) != light
