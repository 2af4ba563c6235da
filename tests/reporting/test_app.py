"""`evalpipe ui`: its list of runs, labelling in it, and what it refuses."""

import json
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

import evalpipe as ep
from evalpipe.results.labels.store import LabelSet


def judge(output):
    is_kind = int(output) % 3 > 0
    return (is_kind, "good" if is_kind else "bad", "THE JUDGE'S REASON")


def judged(count=30, **settings):
    return ep.evaluate(
        [{"input": f"q{n}", "output": str(n)} for n in range(count)], [judge], **settings
    )


def request(address, body=None, **headers):
    data = body and json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(address, data, headers)) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def stored():
    return LabelSet("judge", None).labels()


def test_runs_are_listed_over_time_and_any_can_be_compared(new_page, start_app):
    runs = [judged(note=f"try {n}") for n in range(12)]
    page = new_page(start_app().address)
    assert page.locator(".history a").count() == page.locator(".history i").count() == 12
    page.get_by_role("button", name="Show 2 earlier runs").click()
    for run in (runs[5], runs[0]):
        page.get_by_label(f"Compare {run.id}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".differs")).to_contain_text(["try 0", "try 5"])
    expect(page.locator("#verdicts")).to_contain_text("identical")


def label_next(page, count, key_for=lambda n: "2" if n % 2 else "1"):
    expect(page.locator("#queue")).to_have_attribute("aria-busy", "false")
    assert "REASON" not in page.inner_text("#queue")
    page.keyboard.press(key_for(int(page.inner_text("#item .output"))))
    expect(page.locator("#progress")).to_have_text(f"{count} of 30 labelled")
    expect(page.locator("#queue")).to_have_attribute("aria-busy", "false")


def test_the_queue_saves_undoes_and_measures(project, new_page, start_app):
    run, app = judged(), start_app()
    page = new_page(app.at("/label", id=run.id))
    expect(page.locator("#choices .choice")).to_have_text(["1bad", "2good"])
    assert b"REASON" not in request(app.at("/api/queue", id=run.id, set="judge"))[1]
    first = page.inner_text("#item")
    page.keyboard.press("n")
    page.keyboard.type("1 of a kind")
    page.keyboard.press("Enter")
    label_next(page, 1)
    assert [label.note for label in stored()] == ["1 of a kind"]
    page.keyboard.press("u")
    expect(page.locator("#progress")).to_have_text("0 of 30 labelled")
    assert (page.inner_text("#item"), stored()) == (first, [])
    for count in range(1, 13):
        label_next(page, count)
    found = ep.calibrate(run, "judge", "judge")
    expect(page.locator("#agreement")).to_contain_text(
        f"Corrected mean{found['corrected']['mean']:.3f}"
    )
    expect(page.locator("#agreement a")).to_have_count(found["disagreeing"])
    assert found["accuracy"] == pytest.approx(
        sum((int(x.output) % 3 > 0) == (x.label == "good") for x in stored()) / 12
    )
    app.kill()
    waiting = page.inner_text("#item")
    page.keyboard.press("1")
    expect(page.locator("#status")).to_contain_text("Not saved")
    assert "its address has changed" in page.inner_text("#status")
    assert page.inner_text("#item") == waiting
    again = new_page(start_app().at("/label", id=run.id))
    expect(again.locator("#progress")).to_have_text("12 of 30 labelled")
    again.locator("#agreement a").first.click()
    expect(again.locator(".labelbar [aria-pressed=true]")).to_have_text(
        found["disagreements"][0]["human"]
    )


def test_a_row_is_labelled_where_it_is_read(new_page, start_app):
    run = judged()
    page = new_page(start_app().at("/runs", id=run.id))
    page.locator(".row").first.click()
    page.get_by_role("button", name="good", exact=True).click()
    expect(page.locator(".labelbar")).to_contain_text('Saved in "judge"')
    assert [(label.row_id, label.label) for label in stored()] == [("1", "good")]
    assert "corrected" not in ep.calibrate(run, "judge", "judge")
    page.get_by_role("button", name="Undo").click()
    expect(page.locator(".labelbar [aria-pressed=true]")).to_have_count(0)
    shutil.rmtree("outputs/labels")
    Path("outputs/labels").touch()
    page.get_by_role("button", name="bad", exact=True).click()
    expect(page.locator(".labelbar")).to_contain_text("Not saved")


def test_two_people_at_two_servers_lose_nothing(start_app):
    run, apps = judged(), [start_app(), start_app()]

    def label(number):
        person, row = divmod(number, 30)
        body = {"id": run.id, "set": "judge", "who": f"p{person}", "row": row, "trial": 0}
        text = "bad" if person and row < 2 else "good"
        return request(apps[number % 2].at("/api/labels"), body | {"label": text})[0]

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(label, range(60))) == {200}
    for app in apps:
        app.kill()
    found = ep.calibrate(run, "judge", "judge")
    assert (len(stored()), found["n"]) == (60, 28)
    assert "evenly split: 2" in found["notes"][0]


def test_it_answers_only_its_own_pages_and_only_of_its_own_folder(start_app):
    run, elsewhere = judged(), judged(outputs="elsewhere")
    Path("outputs/linked").symlink_to(elsewhere.path.parent.resolve())
    app = start_app()
    assert app.address.startswith("http://127.0.0.1:")
    label = {"id": run.id, "set": "judge", "who": "a", "row": 0, "trial": 0, "label": "good"}
    refused = [
        request(app.origin),
        request(f"{app.origin}/api/rows?id={run.id}&token=é".replace("é", "%C3%A9")),
        request(app.address, Host="example.com"),
        request(app.at("/api/labels"), label, Origin="http://example.com"),
    ]
    assert [status for status, _ in refused] == [403] * 4
    wrong = [
        request(app.at("/runs", id=each)) for each in (elsewhere.id, str(elsewhere.path), "..")
    ]
    wrong += [
        request(app.at("/api/labels"), label | change)
        for change in ({"set": "../x"}, {"row": 99}, {"row": "a"})
    ]
    assert [status for status, _ in wrong] == [400] * 6
    assert request(app.at(f"/{run.path}/summary.json"))[0] == 404
    assert elsewhere.id.encode() not in request(app.address)[1]
    assert not Path("outputs/labels").exists()


def test_a_changed_evaluator_has_no_winner_and_is_marked(project, new_page, start_app):
    project.spec(
        dataset=[{"input": n, "output": "yes"} for n in range(30)],
        evaluators={"contains": {"params": {"expected": "yes"}}},
        gates={"contains": {"min": 0.5}},
    )
    ep.run_spec("spec.yaml")
    base = ep.run_spec("spec.yaml")[0]
    edited = ep.run_spec("spec.yaml", ["evaluators.contains.params.expected=no"])[0]
    app = start_app()
    page = new_page(app.at("/runs", id=[base.id, edited.id]))
    headline = page.inner_text("#headline")
    assert headline.startswith("The evaluator of contains differs")
    assert f"calibrate {edited.id[-6:]} contains --labels NAME --against {base.id[-6:]}" in headline
    assert page.locator("#metrics .pill").count() == 0
    assert page.locator("#metrics .run bdi").all_inner_texts() == [base.id[-6:], edited.id[-6:]]
    assert "not ranked" in project.cli("compare", base.id, edited.id).out
    page = new_page(app.address)
    assert page.locator(".history .change").count() == 1
    assert page.locator(".listed .pill").first.inner_text() == "gate failed"


def entries():
    return [(entry.label, entry.note) for entry in LabelSet("judge", None).entries()]


def test_a_note_on_a_runs_page_is_saved_when_it_is_left(new_page, start_app):
    page = new_page(start_app().at("/runs", id=judged().id))
    page.locator(".row").first.click()
    page.get_by_role("button", name="good", exact=True).click()
    page.get_by_label("Note").press_sequentially("after the label")
    page.locator(".row").nth(1).click()
    page.get_by_label("Note").nth(1).press_sequentially("with no label")
    page.locator(".row").nth(2).click()
    expect(page.locator(".labelbar").nth(1)).to_contain_text("Saved")
    expect(page.locator(".labelbar .unsaved")).to_have_count(0)
    assert sorted(entries()) == [("", "with no label"), ("good", "after the label")]


def test_a_note_on_a_skipped_row_is_kept(new_page, start_app):
    page = new_page(start_app().at("/label", id=judged().id))
    expect(page.locator("#queue")).to_have_attribute("aria-busy", "false")
    page.fill("#note", "ask Ann")
    page.keyboard.press("Enter")
    page.keyboard.press("s")
    expect(page.locator("#note")).to_have_value("")
    assert (entries(), stored()) == ([("", "ask Ann")], [])
    page.reload()
    expect(page.locator("#note")).to_have_value("ask Ann")
    label_next(page, 1)
    assert [label.note for label in stored()] == ["ask Ann"]


def test_an_old_address_is_said_to_have_changed(start_app):
    assert b"address has changed" in request(f"{start_app().origin}/?token=old")[1]


def test_typing_sends_no_search_for_the_keys_in_between(new_page, start_app):
    page = new_page(start_app().at("/runs", id=judged().id))
    expect(page.locator("#count")).to_have_text("30 rows")
    searches, held = [], []

    def hold_the_first(route):
        searches.append(parse_qs(urlsplit(route.request.url).query)["search"][0])
        if len(searches) == 1:
            held.append(route)
        else:
            route.continue_()

    page.route("**/api/rows?*", hold_the_first)
    page.locator("#search").press_sequentially("q27", delay=50)
    held[0].continue_()
    expect(page.locator("#count")).to_have_text("1 of 30 rows")
    assert searches == ["q", "q27"]
