"""Users' own evaluators, and the Python API."""

import asyncio
import enum
import json
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import pydantic
import pytest
from support import questions

import evalpipe as ep


class Grade(enum.Enum):
    GOOD = "good"


@pytest.mark.parametrize(
    ("returned", "lines"),
    [
        (True, {"m": (1, None, "ok")}),
        (np.float32(0.5), {"m": (0.5, None, "ok")}),
        (np.bool_(False), {"m": (0, None, "ok")}),
        ("good", {"m": (None, "good", "ok")}),
        (Grade.GOOD, {"m": (None, "good", "ok")}),
        ((1, "good", "why"), {"m": (1, "good", "ok")}),
        ({"score": 1, "explanation": "why"}, {"m": (1, None, "ok")}),
        (ep.Score(score=2, name="ignored"), {"m": (2, None, "ok")}),
        (None, {"m": (None, None, "skipped")}),
        (
            {"a": 1, "b": (0, "no"), "c": None},
            {"m_a": (1, None, "ok"), "m_b": (0, "no", "ok"), "m_c": (None, None, "skipped")},
        ),
        (
            [ep.Score(1, name="a"), ep.Score(float("nan"), name="b")],
            {"m_a": (1, None, "ok"), "m_b": (None, None, "error")},
        ),
        ([1, 0], {"m_1": (1, None, "ok"), "m_2": (0, None, "ok")}),
        ((0.5, 0.7), {"m": (None, None, "error")}),
        (object(), {"m": (None, None, "error")}),
    ],
)
def test_what_an_evaluator_may_return(returned, lines):
    scores = ep.evaluate(["q"], {"m": lambda input: returned}, save=False).scores
    found = scores.astype(object).where(scores.notna(), None).set_index("metric")
    assert {name: (line.score, line.label, line.status) for name, line in found.iterrows()} == lines


def test_an_error_counts_against_each_of_several_scores():
    found = ep.evaluate([{"n": 1}, {"n": 0}], {"m": lambda n: {"a": 1 / n, "b": 1}}).metrics
    assert [(m["scored"], m["errors"]) for m in found.values()] == [(1, 1), (1, 1)]


def test_a_typed_argument_converts_its_own_value():
    class Place(pydantic.BaseModel):
        city: str

    seen = []

    def typed(n: int, flag: bool, items: list[str], text: str, place: Place, same, gap: int | None):
        seen.append((n, flag, items, text, place.city, same, gap))

    row = {
        "n": "00420",
        "flag": "TRUE",
        "items": "['p', 'q']",
        "text": ["p", "q"],
        "place": '{"city": "Oslo"}',
        "same": "00420",
        "gap": "",
    }
    ep.evaluate([row], [typed], save=False)
    assert seen == [(420, True, ["p", "q"], "p\n\nq", "Oslo", "00420", None)]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("$.a.b-c", 1),
        ("a.items[-1].n", 3),
        ("a.items[*].n", [2, 3]),
        ("$['odd.name']", "x"),
        ("odd.name", "x"),
        ("A.items[?@.n > 2].n", [3]),
        ("a..n", [2, 3]),
        ("cell.k[0]", 5),
    ],
)
def test_paths(path, value):
    row = {
        "a": {"b-c": 1, "items": [{"n": 2}, {"n": 3}]},
        "odd.name": "x",
        "cell": '{"k": [5]}',
    }
    shown = ep.evaluator(lambda v: json.dumps(v))
    assert json.loads(shown.evaluate(row, {"v": path})[0].label) == value


def test_the_four_scopes_from_a_spec(project):
    project.write(
        "own.py",
        """
        import evalpipe as ep
        def doubled(n: list[int], factor=1):
            return [value * factor for value in n]
        @ep.evaluator(scope="frame")
        def rank(frame):
            return frame.sort_values("n")["n"].rank()
        def totals(frame):
            return {"sum": frame["value"].sum(), "rows": len(frame)}
        def spread(scores):
            return max(scores) - min(scores)
        def size(row):
            return row["n"] * 10
        """,
    )
    evaluators = {
        "doubled": {
            "use": "own:doubled",
            "scope": "batch",
            "params": {"factor": 2},
            "aggregate": ["median", "own:spread"],
        },
        "rank": "own:rank",
        "all": {"use": "own:totals", "scope": "dataset", "inputs": {"value": {"fn": "own:size"}}},
    }
    project.spec(
        dataset=[{"n": 7, "g": "a"}, {"n": 1, "g": "a"}, {"n": 2, "g": "b"}],
        evaluators=evaluators,
        group_by="g",
    )
    run = ep.run_spec("spec.yaml")
    assert (run.metrics["doubled"]["median"], run.metrics["doubled"]["spread"]) == (4, 12)
    assert list(run.to_pandas()["rank_score"]) == [3, 1, 2]
    assert (run.metrics["all_sum"]["value"], run.metrics["all_rows"]["value"]) == (100, 3)
    assert run.summary["slices"]["g"]["a"]["metrics"]["all_sum"]["value"] == 80


def test_a_frame_function_sees_all_rows_at_once():
    count = ep.evaluator(lambda frame: [len(frame)] * len(frame), scope="frame", name="n")
    assert ep.evaluate({"x": list(range(9000))}, [count], save=False).metrics["n"]["mean"] == 9000


def test_too_few_scores_are_errors():
    short = ep.evaluator(lambda input: [1], scope="batch", name="short")
    assert "returned 1 scores for 2 rows" in ep.evaluate(["a", "b"], [short]).scores["error"][0]


@pytest.mark.parametrize(
    ("reduce", "score"),
    [
        ("mean", 0.25),
        ("min", 0),
        ("max", 1),
        ("majority", 0),
        ("pass@k", 1),
        ("pass@2", 0.5),
        ("all@2", 0),
        (sum, 1),
    ],
)
def test_reducers(reduce, score):
    first = ep.evaluator(lambda trial: trial == 0, name="m", reduce=reduce)
    figures = ep.evaluate(["q"], [first], n_trials=4).metrics["m"]
    assert (figures["mean"], figures["scored"], figures["flaky_rows"]) == (score, 4, ["1"])


def test_to_pandas_keeps_the_users_frame():
    frame = pd.DataFrame(
        {"Question": ["b", "a"], "when": pd.to_datetime(["2024-01-02", None]), "n": [1, 0]},
        index=["y", "x"],
    )
    table = ep.evaluate(
        frame, {"m": lambda n: (1 / n, "fine", "why")}, str.upper, n_trials=2
    ).to_pandas()
    assert table[list(frame.columns)].equals(frame.loc[["y", "y", "x", "x"]])
    assert list(table["output"]) == ["B", "B", "A", "A"]
    assert list(table.iloc[0][["trial", "m_score", "m_label", "m_explanation", "m_status"]]) == [
        0,
        1,
        "fine",
        "why",
        "ok",
    ]
    assert ("ZeroDivisionError" in table["m_error"].iloc[2], table["m_duration"].iloc[0] >= 0) == (
        True,
        True,
    )


def test_a_schema_from_a_signature_or_a_model():
    class Inputs(pydantic.BaseModel):
        text: str = pydantic.Field(alias="body", description="What was said.", min_length=2)
        times: int = 2

    @ep.evaluator(input_schema=Inputs)
    def length(text, times):
        return len(text) * times

    @ep.evaluator(direction="minimize")
    def plain(output: Annotated[str, "The reply."], words: list[str] | None = None): ...

    assert length.describe()["input_schema"]["properties"]["body"] == {
        "type": "string",
        "description": "What was said.",
    }
    assert length.evaluate({"body": "abc"})[0].score == 6
    assert list(ep.evaluate([{"body": "ab"}, {"body": "a"}], [length]).scores["status"]) == [
        "ok",
        "error",
    ]
    described = plain.describe()
    assert (described["direction"], described["input_schema"]["required"]) == (
        "minimize",
        ["output"],
    )
    assert described["input_schema"]["properties"]["output"]["description"] == "The reply."


def test_save_false_stores_nothing_and_on_result_sees_each_line():
    seen = []
    result = ep.evaluate(
        questions(3), ["exact_match"], str.upper, save=False, on_result=seen.append
    )
    assert (result.path, list(Path().iterdir())) == (None, [])
    assert sorted((line["output"], line["exact_match_score"]) for line in seen) == [
        (f"QUESTION {n}", 0) for n in range(3)
    ]
    assert len(result.to_pandas()) == 3
    assert "exact_match" in result._repr_html_()


def test_an_error_in_on_result_ends_the_run():
    with pytest.raises(ZeroDivisionError):
        ep.evaluate(questions(3), ["exact_match"], str.upper, on_result=lambda line: 1 / 0)


def test_load_gives_what_evaluate_gave():
    run = ep.evaluate(questions(3), ["token_f1", "corpus_chrf"], str.title, name="mine")
    for reference in ("mine", run.id, run.path):
        assert ep.load(reference).summary == run.summary
    assert ep.load("mine").to_pandas().equals(run.to_pandas())


def test_both_apis_work_inside_a_running_loop(server):
    async def main():
        loop, model = asyncio.get_running_loop(), ep.Model(**server.model())

        async def on_my_loop(question):
            return [asyncio.get_running_loop() is loop, await model.acomplete(question)]

        run_until_complete = asyncio.BaseEventLoop.run_until_complete
        assert ep.evaluate(questions(2), ["json_valid"], on_my_loop, n_jobs=1, save=False).passed
        assert model.complete("q").startswith("reply")
        assert asyncio.BaseEventLoop.run_until_complete is run_until_complete
        result = await ep.aevaluate(questions(2), ["json_valid"], on_my_loop, save=False)
        assert [output[0] for output in result.rows["output"]] == [True, True]
        judge = ep.builtin("sentiment", model=model)
        assert await judge.aevaluate({"output": "x"}) == judge.evaluate({"output": "x"})

    asyncio.run(main())


def test_assert_gates():
    rows = [{"output": "a", "expected": "a"}]
    ep.evaluate(rows, ["exact_match"], gates={"exact_match": {"min": 1}}).assert_gates()
    with pytest.raises(AssertionError, match=r"1 is above max 0\.5"):
        ep.evaluate(rows, ["exact_match"], gates={"exact_match": {"max": 0.5}}).assert_gates()
    with pytest.raises(AssertionError, match="no gate"):
        ep.evaluate(rows, ["exact_match"]).assert_gates()


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(ep.UsageError, match='Did you mean "n_trials"'):
        ep.evaluate(["q"], ["json_valid"], str.upper, n_trails=2)


@pytest.mark.parametrize(
    "lengths",
    [
        lambda frame: frame.set_index("id")["output"].str.len(),
        lambda frame: frame.groupby("kind")["output"].apply(lambda texts: texts.str.len()),
    ],
)
def test_a_series_lands_on_the_right_rows(lengths):
    rows = {"id": [30, 10, 20], "kind": ["b", "a", "b"], "output": ["x", "xx", "xxx"]}
    assert list(ep.evaluate(rows, [ep.evaluator(lengths, scope="frame")]).scores["score"]) == [
        1,
        2,
        3,
    ]


def test_whole_numbers_beside_a_gap_stay_whole():
    frame = pd.DataFrame({"output": ["In 1972", "?"], "expected": [1972, None]})
    assert ep.evaluate(frame, ["contains"]).metrics["contains"]["mean"] == 1
    assert frame["expected"].dtype == float


def test_an_unsaved_result_is_rescored_with_its_trials():
    first = ep.evaluate(questions(2), ["exact_match"], str, n_trials=5, save=False)
    again = ep.evaluate(first, ["exact_match"], save=False)
    assert (again.n_trials, again.metrics) == (5, first.metrics)


def test_a_score_outside_its_bounds_leaves_the_run_incomplete():
    assert (
        "outside its bounds"
        in ep.evaluate(["q"], [ep.evaluator(lambda input: 7, bounds=(0, 1))]).summary["incomplete"]
    )
