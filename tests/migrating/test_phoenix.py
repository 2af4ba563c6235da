"""What Phoenix Evals does, done with evalpipe."""

import asyncio

import pandas as pd
from support import verdict

import evalpipe as ep

NESTED = {
    "input": {"query": "When does it open?"},
    "output": {
        "responses": ["At nine", "Early"],
        "documents": ["Opens at nine.", "Shuts at five."],
    },
    "expected": "At nine",
}
MAPPING = {
    "input": "input.query",
    "output": "output.responses[0]",
    "context": lambda row: " ".join(row["output"]["documents"]),
}


def test_nested_mappings_for_one_call_and_bound(server):
    server.script = lambda request: verdict("factual", "It follows.")
    judge = ep.builtin("hallucination", model=ep.Model(**server.model()))
    expected = ep.Score(
        1, "factual", "It follows.", "hallucination", {"model": "hosted_vllm/m"}, "llm", "maximize"
    )
    assert judge.evaluate(NESTED, MAPPING) == judge.bind(MAPPING).evaluate(NESTED) == [expected]
    assert "Opens at nine. Shuts at five." in server.requests[0].prompt
    assert list(judge.describe()["input_schema"]["properties"]) == ["input", "context", "output"]
    assert (
        ep.builtin("exact_match").bind(output="output.responses[0]").evaluate(NESTED)[0].score == 1
    )


def test_a_classifier_with_its_own_scores(server):
    server.script = lambda request: verdict("middling")
    choices = {"easy": 1.0, "middling": 0.5, "hard": 0.0}
    judge = ep.builtin(
        "classifier",
        name="ease",
        prompt="How hard is {text}?",
        choices=choices,
        model=ep.Model(**server.model()),
    )
    (score,) = judge.evaluate({"text": "calculus"})
    assert (score.name, score.score, score.label) == ("ease", 0.5, "middling")


def test_the_decorator():
    @ep.evaluator(name="size")
    def size(text: str) -> tuple[float, str]:
        return (0.5, "short") if len(text) < 50 else (1.0, "long")

    @ep.evaluator(kind="code", direction="maximize")
    def keywords(text: str, wanted: list[str]):
        found = [word for word in wanted if word in text]
        return ep.Score(
            score=len(found) / len(wanted), label=f"{len(found)} found", metadata={"found": found}
        )

    assert size.evaluate({"text": "A few words"}) == [
        ep.Score(0.5, "short", None, "size", {}, "code", "maximize")
    ]
    assert size("A few words") == (0.5, "short")
    assert keywords.evaluate({"text": "red fox", "wanted": ["fox", "hen"]})[0].metadata == {
        "found": ["fox"]
    }
    assert keywords.describe()["input_schema"]["properties"]["wanted"] == {
        "type": "array",
        "items": {"type": "string"},
    }


def test_several_scores_for_one_record_and_in_a_frame():
    counter = ep.builtin("precision_recall_f1", name="yes", positive_label="y")
    scores = counter.evaluate({"output": list("nyy"), "expected": list("yny")})
    assert [(s.name, s.score) for s in scores] == [
        ("yes_precision", 0.5),
        ("yes_recall", 0.5),
        ("yes_f1", 0.5),
    ]
    frame = pd.DataFrame(
        {"output": [list("yyn"), list("ynn")], "expected": [list("ynn"), list("ynn")]}
    )
    table = ep.evaluate(frame, [counter]).to_pandas()
    assert (list(table["yes_precision_score"]), list(table["yes_recall_score"])) == (
        [0.5, 1],
        [1, 1],
    )


def test_a_frame_with_several_evaluators_async(server):
    server.script = lambda request: verdict(
        "factual" if "second reply" in request.prompt else "hallucinated"
    )
    frame = pd.DataFrame(
        {
            "output": ["y", "y"],
            "expected": ["y", "n"],
            "context": ["c1", "c2"],
            "query": ["q", "q"],
            "response": ["first reply", "second reply"],
        }
    )
    judge = ep.builtin("hallucination", model=ep.Model(**server.model())).bind(
        input="query", output="response"
    )
    table = asyncio.run(ep.aevaluate(frame, [judge, "exact_match"])).to_pandas()
    assert (list(table["hallucination_score"]), list(table["exact_match_score"])) == (
        [0, 1],
        [1, 0],
    )
    assert list(table["hallucination_status"]) == ["ok", "ok"]


def test_a_distance_is_minimised():
    (score,) = ep.builtin("levenshtein").evaluate(NESTED, {"output": "output.responses[1]"})
    assert (score.score, score.direction) == (7, "minimize")
