"""Gates and verdicts that ordinary inputs must not fool, and the ranking of a sweep."""

import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import questions

import evalpipe as ep
from benchmarks.provider import Answer
from evalpipe.results.stats.paired import holm, mean_difference


def run(scores, inputs="q", **settings):
    def m(score):
        if score == "crash":
            raise RuntimeError
        return score

    rows = [{"id": n, "input": f"{inputs}{n}", "score": score} for n, score in enumerate(scores)]
    return ep.evaluate(rows, [m], **settings)


def one(*runs):
    (comparison,) = ep.compare(*runs)
    return comparison


def test_a_label_with_no_score_among_scores_is_an_error():
    result = run([1.0] * 55 + ["fail"] * 45, gates={"m": {"min": 0.9}})
    assert (result.passed, result.metrics["m"]["errors"]) == (False, 45)
    assert 'the label "fail" and no score' in result.summary["errors"][0]["error"]


def test_a_choice_with_no_score_counts_as_skipped():
    params = {"prompt": "{input}", "choices": {"yes": 1, "no": 0, "unsure": None}}
    judge = ep.builtin("classifier", completion_function=lambda text: text.split()[0], **params)
    figures = ep.evaluate(["yes", "unsure"], [judge]).metrics["classifier"]
    assert (figures["scored"], figures["skipped"], figures["labels"]["unsure"]) == (1, 1, 1)


def test_stopping_early_needs_declared_bounds():
    with pytest.raises(ep.UsageError, match="declares no bounds"):
        run([0.1] * 98 + [50] * 2, gates={"m": {"max": 0.5}}, until_decided=True)


@pytest.mark.parametrize("reducer", ["all@4", "pass^4", "pass^k", "pass@2"])
def test_a_row_with_too_few_trials_has_no_score(reducer):
    def m(input, trial):
        return 1 if input == "sound" or trial == 0 else 1 / 0

    scorer = ep.evaluator(m, reduce=reducer)
    result = ep.evaluate(["sound", "flaky"], [scorer], n_trials=4, max_error_rate=1)
    assert list(result.scores["row_score"].isna()[::4]) == [False, True]
    assert result.metrics["m"]["too_few_trials"] == 1


def test_rows_with_one_id_and_other_inputs_do_not_pair(project):
    base = run([0] * 40)
    with pytest.raises(ep.UsageError, match="in common no row"):
        ep.compare(base, run([1] * 40, inputs="other"))
    project.cli("baseline", base.id, "base.json")
    gated = {"baseline": "base.json", "gates": {"m": {"max_drop": 0}}}
    assert run([1] * 40, **gated).passed
    with pytest.raises(ep.UsageError, match="Only 0 of 40 rows pair"):
        run([1] * 40, inputs="other", **gated)


def test_survivors_win_nothing():
    base, candidate = run([0.5] * 60), run([1] * 20 + ["crash"] * 40)
    found = one(base, candidate)
    assert (found["verdict"], one(candidate, base)["verdict"]) == ("inconclusive",) * 2
    assert "the 20 rows that are scored in both" in str(found["notes"])
    assert ep.Sweep([base, candidate]).ranking[0]["best"] == base.id
    assert ep.Sweep([run([1] * 60), candidate]).ranking[0]["tied"] == []


@given(
    st.lists(st.sampled_from([0, 0.02, 0.3]), min_size=2, max_size=300),
    st.integers(0),
    st.floats(0, 1),
)
def test_a_further_gain_never_loses_a_verdict_when_no_row_is_worse(gains, row, more):
    before = mean_difference(np.array(gains, float), 1, 0.05)
    gains[row % len(gains)] += more
    assert mean_difference(np.array(gains, float), 1, 0.05).p <= before.p


@given(st.lists(st.sampled_from([-1, -0.1, 0, 0, 0.25, 0.5, 1]), min_size=1, max_size=200))
def test_an_interval_never_contradicts_its_verdict_and_order_is_nothing(changes):
    test = mean_difference(np.array(changes, float), 1, 0.05)
    assert test.ci[0] <= test.value + 1e-12 and test.value - 1e-12 <= test.ci[1]
    assert (test.p < 0.05) == (test.ci[0] > 0 or test.ci[1] < 0)
    assert mean_difference(-np.array(changes[::-1], float), 1, 0.05).p == pytest.approx(
        test.p, abs=0.02
    )


def test_one_large_gain_among_small_ones_is_still_better():
    assert one(run([0.0] * 30), run([0.02] * 29 + [0.9]))["verdict"] == "better"


def test_holms_correction():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_the_ranking_of_a_sweep(project, server):
    def script(request):
        number, wrong = int(request.prompt.split()[1]), {"poor": 30, "best": 5, "thrifty": 7}
        return f"answer {number}" if number >= wrong[request.json["model"]] else "no"

    server.script = script
    prices = {"poor": 1, "best": 9, "thrifty": 2}
    models = {name: server.model(name, price={"input": price}) for name, price in prices.items()}
    project.spec(
        dataset=questions(60),
        models=models,
        target={"prompt": "{input}"},
        evaluators=["exact_match"],
    )
    found = project.run("model=poor,best,thrifty").json
    _, best, thrifty = (each["id"] for each in found["runs"])
    expected = [{"metric": "exact_match", "best": best, "tied": [thrifty], "cheapest": thrifty}]
    expected[0]["evaluator_differs"] = False
    assert found["ranking"] == project.cli("compare", "spec", "--json").json["ranking"] == expected
    said = " ".join(project.cli("compare", "spec").out.split())
    assert "best, but not clearly better than model=thrifty; model=thrifty is the cheapest" in said
    assert "corrected for 2 candidates; the intervals are not" in said
    unpriced = ep.run_spec("spec.yaml", ["model=best,thrifty", "~models.best.price"])
    assert unpriced.ranking[0]["cheapest"] is None


def test_a_run_records_its_commit_and_note_and_a_comparison_what_differs(project):
    project.write("app.py", "def answer(question, k):\n    return question")
    project.spec(dataset=questions(2), target="app:answer", evaluators=["exact_match"])
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "app.py"], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *step], check=True)
    first = project.run("target.params.k=1", "--note", "as shipped").run
    project.edit("app.py", "return question", "return question * 1")
    second = project.run("target.params.k=3").run
    assert (len(first["commit"]), first["dirty"], first["note"], second["dirty"]) == (
        40,
        False,
        "as shipped",
        True,
    )
    said = " ".join(project.cli("compare", first["id"], second["id"]).out.split())
    assert all(
        text in said for text in ("as shipped", "with edits", "target.params.k 1 → 3", "identical")
    )


LAZY_APP = """
import functools, threading, time
loading = threading.Lock()

@functools.cache
def index():
    time.sleep(0.05)

def answer(question, unused=0, pause=0):
    with loading:
        index()
    time.sleep(0.001 + pause)
"""


def test_timings_get_a_verdict_only_when_measured_afresh_and_in_turns(project):
    project.write("app.py", LAZY_APP)
    project.spec(dataset=questions(32), target="app:answer", evaluators=["latency"])

    def verdict(*overrides, **options):
        return ep.run_spec("spec.yaml", overrides, **options).comparisons[0]["verdict"]

    false_alarms = [
        verdict("target.params.unused=1,2", save=False) != "inconclusive" for _ in range(10)
    ]
    assert sum(false_alarms) <= 4  # a sound test gives five or more once in 15,000 times
    slower = "target.params.pause=0,0.04"
    assert [verdict(slower, "target.version=1") for _ in range(2)] == ["worse", "inconclusive"]
    apart = [ep.run_spec("spec.yaml", [f"target.params.pause={pause}"]) for pause in (0, 0.04)]
    assert "timings get a verdict only" in one(*apart)["notes"][0]


def test_answers_from_a_backup_model_do_not_pass_a_gate(server):
    def answer(question):
        try:
            return ep.Model("main").complete(question)
        except Exception:
            return ep.Model("backup").complete(question)

    def evaluate(**settings):
        models = {name: server.model(name) for name in ("main", "backup")}
        gates = {"exact_match": {"min": 1}}
        return ep.evaluate(
            questions(4), ["exact_match"], answer, models=models, gates=gates, retries=0, **settings
        )

    def reply(request):
        if (request.json["model"], request.prompt) in down:
            return Answer({"error": {"message": "overloaded"}}, status=500)
        return request.prompt.replace("question", "answer")

    down = [("main", "question 1")]
    server.script = reply
    failed = evaluate()
    (gate,) = failed.summary["gates"]
    assert (failed.is_complete, gate["passed"], gate["value"]) == (True, False, 1)
    assert "fallbacks after a failed model request (1 in target)" in gate["reason"]
    assert not evaluate(max_error_rate=0.2).passed
    gates = {"exact_match": {"min": 1}}
    assert not ep.evaluate({"run": failed.id}, ["exact_match"], gates=gates).passed
    others = {"run": failed.id, "where": {"input": "question 0"}}
    assert ep.evaluate(others, ["exact_match"], gates=gates).passed
    assert "such as row 2: hosted_vllm/main: " in gate["reason"]
    assert list(failed.rows["target_fallback"].notna()) == [False, True, False, False]
    with pytest.raises(ep.UsageError, match="1 of its results are fallbacks"):
        failed.as_baseline()
    evaluate(max_error_rate=0.25).as_baseline()

    (gate,) = evaluate(max_error_rate=0.25).summary["gates"]
    assert gate["passed"]
    assert "(1 in target) count in the scores" in gate["reason"]

    down.clear()
    (gate,) = evaluate().summary["gates"]
    assert (gate["passed"], gate["reason"]) == (True, "1 meets min 1")


@pytest.mark.parametrize(
    ("score", "limit", "reason"),
    [
        (0.8124, 0.8123, "0.8124 meets min 0.8123"),
        (0.8123, 0.8123, "0.8123 meets min 0.8123"),
        (0.8126, 0.8128, "0.8126 is below min 0.8128"),
        (0.79996, 0.8, "0.79996 is below min 0.8"),
        (0.8124, 0.5, "0.812 meets min 0.5"),
    ],
)
def test_rounding_never_moves_a_value_across_its_limit(score, limit, reason):
    (gate,) = run([score], gates={"m": {"min": limit}}).summary["gates"]
    assert gate["reason"] == reason


@pytest.mark.parametrize("reducer", ["max", max])
def test_stored_runs_are_ranked_by_their_own_reducer(reducer):
    def evaluate(failing):
        def score(input, trial) -> bool:
            if (input, trial) == failing:
                raise ValueError
            return trial == 0

        rows = [{"input": str(n)} for n in range(40)]
        evaluator = ep.evaluator(score, reduce=reducer)
        return ep.load(ep.evaluate(rows, [evaluator], n_trials=3, max_error_rate=0.1).id)

    runs = [evaluate(None), evaluate(("0", 1))]
    assert ep.Sweep(runs).ranking[0]["tied"] == [runs[1].id]


def test_the_cheapest_run_is_the_one_whose_app_costs_least(server):
    def evaluate(app_price, judge_price):
        model = server.model("app", price={"input": app_price})
        judge = server.model("judge", price={"input": judge_price})
        evaluators = ["exact_match", "correctness"]
        return ep.evaluate(questions(3), evaluators, prompt="{input}", model=model, judge=judge)

    dear, thrifty = evaluate(2, 1), evaluate(1, 50)
    rescored = ep.evaluate({"run": dear.id}, ["exact_match"])
    assert ep.Sweep([dear, thrifty, rescored]).ranking[0]["cheapest"] == thrifty.id
