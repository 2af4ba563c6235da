"""An error is never a score."""

import math

import pytest
from support import questions

import evalpipe as ep
from benchmarks.provider import Answer, completion

PICKY = """
def picky(worth: int):
    if not worth:
        raise ValueError("no good")
    return worth
"""


@pytest.fixture
def picky(project):
    project.write("app.py", PICKY)
    rows = [{"worth": worth} for worth in (1, 1, 0, 0)]
    return project.spec(dataset=rows, evaluators=["app:picky"], gates={"picky": {"min": 0.9}})


def test_errors_are_counted_beside_the_mean_and_no_gate_is_green(project, picky):
    out = project.cli("run", picky, code=3).out
    assert "2 of 4 scored, 2 errors" in out
    assert "2 errors in picky, such as row 3: ValueError: no good" in out
    assert "passed" not in out
    assert project.run(code=3).run["gates"][0]["passed"] is False


def test_tolerated_errors_count_against_a_gate_as_the_worst_score(project, picky):
    (gate,) = project.run("execution.max_error_rate=0.5", code=1).run["gates"]
    assert (gate["value"], gate["passed"]) == (0.5, False)
    project.run("execution.max_error_rate=0.5", "gates.picky.min=0.5", code=0)
    project.run("execution.max_error_rate=0.49", "gates.picky.min=0.5", code=3)


def test_nan_and_infinity_are_errors():
    returns = {"a": 0.5, "b": math.nan, "c": math.inf}
    result = ep.evaluate(list(returns), {"m": lambda input: returns[input]})
    assert [result.metrics["m"][key] for key in ("mean", "scored", "errors")] == [0.5, 1, 2]
    assert not result.passed


def test_a_failing_row_is_tried_once_and_keeps_its_traceback():
    calls = []

    def answer(question):
        calls.append(question)
        return 1 / (question != "question 1")

    result = ep.evaluate(questions(5), ["json_valid"], answer)
    assert [result.metrics["json_valid"][key] for key in ("scored", "errors")] == [4, 1]
    assert len(calls) == 5
    traceback = result.rows["target_traceback"][1]
    assert "in answer" in traceback
    assert "ZeroDivisionError" in traceback


def test_a_function_that_exits_fails_only_its_row():
    def answer(question):
        raise SystemExit(0)

    assert ep.evaluate(questions(2), ["exact_match"], answer).metrics["exact_match"]["errors"] == 2


def test_an_empty_reply_that_was_cut_off_names_max_tokens_to_the_users_code(server):
    server.script = lambda request: Answer(completion("", "length"))
    result = ep.evaluate(
        questions(1),
        ["exact_match"],
        run_fn=lambda question: ep.Model("m").complete(question),
        models={"m": server.model()},
    )
    assert "max_tokens" in result.scores["error"][0]


def test_a_gate_on_a_mostly_skipped_metric_does_not_pass():
    def rare(input):
        return 1 if input == "question 0" else None

    result = ep.evaluate(questions(200), [rare], gates={"rare": {"min": 0.5}})
    assert [result.metrics["rare"][key] for key in ("mean", "scored", "skipped")] == [1, 1, 199]
    with pytest.raises(AssertionError, match="only 1 of 200 rows"):
        result.assert_gates()
    assert ep.evaluate(questions(200), [rare], gates={"rare": {"min": 0.5, "min_scored": 0}}).passed


def test_a_gate_on_a_score_that_never_came_fails():
    result = ep.evaluate(questions(2), {"m": lambda input: {"a": 1}}, gates={"m_b": {"min": 0}})
    assert not result.passed


def test_an_app_that_answers_nothing_is_not_skipped():
    result = ep.evaluate(
        questions(2), ["token_f1", "exact_match", "contains"], lambda question: None
    )
    assert [(m["mean"], m["scored"]) for m in result.metrics.values()] == [(0, 2)] * 3


def test_an_output_that_lacks_a_mapped_key_is_an_error_and_a_gap_in_the_data_a_skip():
    rows = [
        {"input": "a", "gold": {"text": "a"}},
        {"input": "b", "gold": {"text": "b"}},
        {"input": "c", "gold": {}},
    ]
    match = ep.builtin("exact_match").bind(output="output.answer", expected="gold.text")
    result = ep.evaluate(rows, [match], lambda text: {} if text == "b" else {"answer": text})
    assert list(result.scores["status"]) == ["ok", "error", "skipped"]


def test_a_failing_aggregator_makes_the_run_incomplete():
    broken = ep.builtin("json_valid", aggregate=lambda scores: 1 / 0)
    assert "ZeroDivisionError" in ep.evaluate([{"output": "1"}], [broken]).summary["incomplete"]


def test_a_tolerated_error_is_never_as_good_as_the_scores_without_bounds():
    result = ep.evaluate(
        {"n": [1, 1, 1, 0]}, {"m": lambda n: 5 / n}, gates={"m": {"min": 5}}, max_error_rate=0.5
    )
    assert result.summary["gates"][0]["value"] == 3.75


def test_one_score_where_other_rows_have_several_is_an_error():
    result = ep.evaluate({"n": [1, 0]}, {"m": lambda n: {"a": 1} if n else False})
    assert result.metrics["m_a"]["errors"] == 1


def test_a_failing_dataset_function_scores_no_row():
    figures = ep.evaluate(
        {"n": [1, 0]}, [ep.evaluator(lambda frame: 1 / 0, name="m", scope="dataset")]
    ).metrics["m"]
    assert (figures["value"], figures["scored"], figures["errors"]) == (None, 0, 2)
