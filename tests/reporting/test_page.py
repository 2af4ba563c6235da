"""report.html in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import evalpipe as ep

MARKUP = '</script><script>window.hit=1</script><img src=x onerror="window.hit=1"><!--'


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not path and not os.environ.get("CI"):
        pytest.skip("there is no Chromium on PATH")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path or "chromium", args=quiet)


@pytest.fixture
def open_report(browser):
    """Every page must end with no console error and no request but for itself."""
    page, faults = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.endswith(".html") or faults.append(request.url))

    def opened(path):
        page.goto(path.resolve().as_uri())
        return page

    yield opened
    page.close()
    assert not faults


def ids(page):
    return page.locator(".row > td:first-child").all_inner_texts()


def test_sort_filter_search_and_open_a_row(open_report):
    def answer(question, trial):
        with ep.traces.span("look up", kind="retriever") as step:
            step.set_output(["a found passage"])
        return {"good": "right", "bad": "wrong", "flaky": ["right", "wrong"][trial]}[question]

    def judge(output):
        return (output == "right", output, f"it was {output}")

    rows = [{"id": name, "input": name} for name in ("good", "flaky", "bad", "broken")]
    run = ep.evaluate(rows, [judge], answer, n_trials=2, gates={"judge": {"min": 0.9}})
    page = open_report(run.path / "report.html")
    assert all(
        text in page.inner_text("main")
        for text in ("6 of 8 scored, 2 errors", "KeyError", "✗ judge")
    )
    assert page.locator("#metrics").bounding_box()["y"] < 400
    assert ids(page) == ["broken", "bad", "flaky", "good"]
    for wanted in (["bad", "flaky", "good", "broken"], ["good", "flaky", "bad", "broken"]):
        page.get_by_role("button", name="judge").click()
        assert ids(page) == wanted
    for name, wanted in (("Failed", "bad"), ("Errored", "broken"), ("Flaky", "flaky")):
        page.get_by_role("button", name=name).click()
        assert ids(page) == [wanted]
        page.get_by_role("button", name=name).click()
    page.keyboard.press("/")
    page.keyboard.type("WAS WRONG")
    assert ids(page) == ["flaky", "bad"]
    page.locator(".row").first.focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    assert page.locator(".detail .side").count() == 2
    assert "it was wrong" in page.inner_text(".detail")
    page.locator(".trace > summary").first.click()
    page.get_by_text("look up").first.click()
    assert "a found passage" in page.inner_text(".detail")


def test_a_sweep_puts_regressions_first_with_a_word_diff(project, open_report):
    project.write(
        "app.py",
        'def answer(q, city):\n    return f\'It is in {city if q == "c" else "Oslo"} today\'',
    )
    rows = [{"id": name, "input": name, "expected": "Oslo"} for name in "abc"]
    project.spec(dataset=rows, target="app:answer", evaluators=["contains"], group_by="id")
    page = open_report(ep.run_spec("spec.yaml", ["target.params.city=Oslo,Rome"]).report)
    assert "inconclusive" in page.inner_text("#verdicts")
    assert page.locator("#tradeoff .plot b").count() == 2
    assert ids(page)[0] == "c"
    page.get_by_role("button", name="Changed 1").click()
    page.locator(".row").click()
    assert (page.inner_text("del").strip(), page.inner_text("ins").strip()) == ("Oslo", "Rome")


def test_markup_in_any_field_stays_text(open_report):
    def answer(question):
        with ep.traces.span(MARKUP, input=MARKUP):
            if question == "fail":
                raise ValueError(MARKUP)
            return {MARKUP: [MARKUP]}

    rows = [{"id": MARKUP + text, "input": text, MARKUP: MARKUP} for text in (MARKUP, "fail")]
    run = ep.evaluate(
        rows,
        {MARKUP: lambda output: (1, MARKUP, MARKUP)},
        answer,
        name=MARKUP,
        group_by=[MARKUP],
        gates={MARKUP: {"min": 0}},
    )
    page = open_report(run.path / "report.html")
    for row in page.locator(".row").all():
        row.click()
    assert (
        page.evaluate("window.hit"),
        page.locator("img").count(),
        page.locator("script").count(),
    ) == (None, 0, 2)
    assert page.inner_text("h1") == MARKUP
    assert page.inner_text("#table").count(MARKUP) > 8


def test_a_large_run_has_its_worst_rows_and_a_sample_and_says_so(open_report):
    run = ep.evaluate(
        {"output": ["x" * 200] * 20_000, "score": [n != 12_345 for n in range(20_000)]},
        ["recorded"],
    )
    page = open_report(run.path / "report.html")
    assert (run.path / "report.html").stat().st_size < 1e6
    assert "of 20,000 rows" in page.inner_text("#extent")
    assert ids(page)[0] == "12346"
    page.click("#more")
    assert len(ids(page)) == 100


def test_light_and_dark(open_report):
    page = open_report(ep.evaluate([{"output": "1"}], ["json_valid"]).path / "report.html")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.click("#theme")
    assert page.evaluate(background) == light
