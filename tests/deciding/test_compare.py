import random

import pytest

import evalpipe as ep


def run(scores, ids=None, **options):
    rows = [
        {"input": f"q{n}", "score": score} | ({"id": ids[n]} if ids else {})
        for n, score in enumerate(scores)
    ]
    return ep.evaluate(rows, [ep.builtin("recorded", name="m", **options)])


def one(*runs):
    (comparison,) = ep.compare(*runs)
    return comparison


BASE, BETTER = [0] * 30 + [1] * 30, [1] * 12 + [0] * 18 + [1] * 29 + [0]


def test_a_verdict_respects_direction():
    found = one(run(BASE), run(BETTER))
    assert (found["verdict"], found["difference"]) == ("better", pytest.approx(11 / 60))
    assert found["p"] < 0.01 < found["ci"][0]
    assert found["regressed"] == [{"row_id": "60", "base": 1, "candidate": 0}]
    assert one(run(BETTER), run(BASE))["verdict"] == "worse"
    assert (
        one(run(BASE, direction="minimize"), run(BETTER, direction="minimize"))["verdict"]
        == "worse"
    )


def test_a_small_steady_gain_is_found():
    scores = [random.Random(n).random() * 0.8 for n in range(20)]
    assert one(run(scores), run([score + 0.02 for score in scores]))["verdict"] == "better"


def test_inconclusive_says_how_many_rows_would_settle_it():
    few = [1] * 4 + [0] * 26 + [1] * 28 + [0] * 2
    found = one(run(BASE), run(few))
    assert found["verdict"] == "inconclusive"
    times = round(found["rows_needed"] / 60)
    assert one(run(BASE * times), run(few * times))["verdict"] == "better"
    assert one(run(BASE * (times // 4)), run(few * (times // 4)))["verdict"] == "inconclusive"


def test_more_candidates_correct_p_and_not_the_interval():
    base, candidate = run(BASE), run(BETTER)
    alone, among = one(base, candidate), ep.compare(base, candidate, run(BASE), run(BASE))[0]
    assert among["p"] == pytest.approx(3 * alone["p"])
    assert among["ci"] == alone["ci"]


@pytest.mark.parametrize("key", ["id", "input", "question", "topic"])
def test_rows_pair_by_what_they_are_and_never_by_position(key):
    rows = [{key: f"k{n}", "output": "ab"[n % 2], "expected": "a"} for n in range(30)]
    shuffled = [
        *random.Random(0).sample(rows[2:], 28),
        {key: "new", "output": "a", "expected": "a"},
    ]
    found = one(ep.evaluate(rows, ["exact_match"]), ep.evaluate(shuffled, ["exact_match"]))
    assert [found[k] for k in ("paired", "unpaired", "rows_better", "rows_worse")] == [28, 3, 0, 0]


def test_runs_with_nothing_in_common_are_an_error():
    other = ep.evaluate([{"input": "other", "score": 1}], [ep.builtin("recorded", name="m")])
    with pytest.raises(ep.UsageError, match="in common no row"):
        ep.compare(run(BASE), other)


def test_a_different_evaluator_or_judge_is_pointed_out(server):
    rows = [{"output": "a", "expected": "A"}]
    runs = [
        ep.evaluate(rows, [ep.builtin("exact_match", normalize=how)]) for how in (None, "squad")
    ]
    assert "evaluator differs" in one(*runs)["notes"][0]
    runs = [ep.evaluate(rows, ["correctness"], judge=server.model(name)) for name in "ab"]
    assert one(*runs)["notes"] == ["the judge differs: hosted_vllm/a, then hosted_vllm/b"]


def test_quantiles_and_dataset_metrics_compare_from_stored_runs():
    slow, quick = (run([n * factor for n in range(1, 80)], aggregate="p90").id for factor in (2, 1))
    assert (one(slow, quick)["figure"], one(slow, quick)["verdict"]) == ("p90", "worse")
    texts = [f"the {n} quick brown foxes jump over dog {n}" for n in range(40)]
    runs = [
        ep.evaluate(
            {"input": texts, "output": [t[:cut] for t in texts], "expected": texts},
            ["corpus_bleu"],
            n_trials=2,
        )
        for cut in (25, 99)
    ]
    found = one(*(each.id for each in runs))
    assert (found["verdict"], found["difference"]) == (
        "better",
        pytest.approx(1 - runs[0].metrics["corpus_bleu"]["value"]),
    )


def test_the_command(project):
    base, candidate = run(BASE), run(BETTER)
    assert (
        project.cli("compare", base.id, candidate.path, "--json").json["comparisons"][0]["verdict"]
        == "better"
    )
    out = project.cli("compare", base.id, candidate.id).out
    assert "better" in out
    assert "60 (1 → 0)" in out


def test_every_metric_per_slice():
    rows = [
        {"tags": tags, "output": output, "expected": "a"}
        for tags, output in ((["x"], "a"), (["x", "y"], "b"), (None, "a"))
    ]
    slices = ep.evaluate(rows, ["exact_match", "corpus_chrf"], group_by="Tags").summary["slices"][
        "tags"
    ]
    assert {value: own["metrics"]["exact_match"]["mean"] for value, own in slices.items()} == {
        "(blank)": 1,
        "x": 0.5,
        "y": 0,
    }
    assert slices["y"]["metrics"]["corpus_chrf"]["value"] == 0


def test_rows_that_share_an_input_pair_by_their_other_fields():
    rows = [
        {"input": "Summarise", "context": str(n), "output": "ab"[n < 30], "expected": "a"}
        for n in range(60)
    ]
    found = one(ep.evaluate(rows, ["exact_match"]), ep.evaluate(rows[30:], ["exact_match"]))
    assert (found["paired"], found["difference"]) == (30, 0)


def test_a_scores_direction_holds_though_the_first_row_lacks_it():
    def runs(level):
        return ep.evaluate(
            list(map(str, range(30))),
            {
                "m": lambda input: {
                    "harm": ep.Score(level, direction="minimize") if input != "0" else None
                }
            },
        )

    assert one(runs(0.1), runs(0.9))["verdict"] == "worse"


def test_a_run_against_itself_and_scores_with_no_lower_bound(project):
    loss = ep.evaluate(
        {"n": [-3, -1]}, [ep.evaluator(lambda n: n, name="m", bounds=(float("-inf"), 0))]
    )
    assert "identical" in project.cli("compare", loss.id, loss.id).out
