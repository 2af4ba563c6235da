"""What the LastMile Eval SDK does, done with evalpipe."""

import statistics

import pandas as pd

import evalpipe as ep

FRAME = pd.DataFrame(
    {"input": ["a", "b", "c"], "output": ["A", "B", "x"], "groundTruth": ["A", "B", "C"]}
)


def matches(frame):
    return list((frame["output"] == frame["groundTruth"]).astype(float))


def test_frame_evaluators_with_aggregators_and_dataset_evaluators():
    evaluators = {
        "match": ep.evaluator(matches, scope="frame", aggregate=statistics.median),
        "distinct": ep.evaluator(lambda frame: frame["output"].nunique(), scope="dataset"),
        "exact_match": "exact_match",
    }
    result = ep.evaluate(FRAME, evaluators, name="first try")
    assert (result.metrics["match"]["median"], result.metrics["distinct"]["value"]) == (1, 3)
    assert (
        list(result.to_pandas()["match_score"])
        == list(result.to_pandas()["exact_match_score"])
        == [1, 1, 0]
    )
    assert ep.load("first try").id == result.id


def test_default_evaluators_by_a_set_of_names():
    assert set(ep.evaluate(FRAME, {"bleu", "rouge1"}, save=False).metrics) == {"bleu", "rouge1"}


def test_run_and_evaluate_a_stored_test_set_with_trials():
    ep.datasets.create("letters", FRAME[:2], tags=["golden"])
    ep.datasets.add("letters", FRAME[2:])
    result = ep.evaluate(
        {"name": "letters"}, [ep.evaluator(matches, scope="frame")], str.upper, n_trials=2
    )
    assert (result.metrics["matches"]["mean"], result.metrics["matches"]["scored"]) == (1, 6)
    assert ep.datasets.create("answers", result)["rows"] == 3


def test_run_gives_outputs_with_their_traces():
    frame = ep.run(str.upper, ["a", "b"])
    assert list(frame["output"]) == ["A", "B"]
    assert list(ep.traces.get(frame["trace_id"][1])[["input", "output"]].iloc[0]) == ["b", "B"]


def test_results_computed_elsewhere_can_be_stored():
    evaluators = [
        ep.builtin("recorded", name="rated").bind(score="stars"),
        ep.builtin("recorded", name="auc", value=0.9),
    ]
    ep.evaluate(FRAME.assign(stars=[5, 4, None]), evaluators, name="elsewhere")
    stored = ep.load("elsewhere").metrics
    assert (stored["rated"]["mean"], stored["rated"]["skipped"], stored["auc"]["value"]) == (
        4.5,
        1,
        0.9,
    )
