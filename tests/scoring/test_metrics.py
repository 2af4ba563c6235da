"""A table of values for each built-in code metric, edges included."""

import pytest

import evalpipe as ep

SCHEMA = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
CALL = {"name": "find", "arguments": {"city": "Oslo", "days": 2}}
OPENAI_CALL = {
    "type": "function",
    "function": {"name": "find", "arguments": '{"days": 2.0, "city": "Oslo"}'},
}
OVERLAPS = ["token_f1", "rouge1", "rouge2", "rougeL", "bleu", "chrf"]


@pytest.mark.parametrize(
    ("name", "params", "output", "expected", "score"),
    [
        ("exact_match", {}, " Oslo\n", "Oslo", 1),
        ("exact_match", {}, "oslo", "Oslo", 0),
        ("exact_match", {}, "cafe\u0301", "café", 1),
        ("exact_match", {}, "b", ["a", "b"], 1),
        ("exact_match", {}, "b", "['a', 'b']", 1),
        ("exact_match", {}, ["a", "b"], ["a", "b"], 1),
        ("exact_match", {}, "[1]", "[1]", 1),
        ("exact_match", {}, 3, {"n": 3}, 0),
        ("exact_match", {}, 3, "3", 1),
        ("exact_match", {}, "3.0", "3", 0),
        ("exact_match", {}, True, 1, 0),
        ("exact_match", {}, True, "TRUE", 1),
        ("exact_match", {}, {"a": 1, "b": 2}, '{"b": 2, "a": 1}', 1),
        ("exact_match", {"normalize": "squad"}, "The  Eiffel tower.", "eiffel Tower", 1),
        ("exact_match", {"normalize": "squad"}, "八点。", "八点", 1),
        ("token_f1", {}, "the red big cat", ["a dog", "red cat"], 0.8),
        ("token_f1", {}, "火车九点", "火车八点", 0.75),
        ("contains", {}, "It is Oslo.", ["Bergen", "Oslo"], 1),
        ("contains", {}, "It is OSLO.", "Oslo", 0),
        ("contains", {"ignore_case": True}, "It is OSLO.", "Oslo", 1),
        ("contains", {"expected": "is"}, "It is.", "other", 1),
        ("regex", {"pattern": r"\d{3}"}, "code 123", None, 1),
        ("regex", {"pattern": r"\d{3}", "full_match": True}, "code 123", None, 0),
        ("levenshtein", {}, "It is Paris", "Paris", 6),
        ("numeric_match", {}, "3 and 4 make 97,945.", "97945", 1),
        ("numeric_match", {}, "It fell to −0.70", -0.7, 1),
        ("numeric_match", {}, "pages 3-5", "3–5", 1),
        ("numeric_match", {}, "1,2,3", 3, 1),
        ("numeric_match", {}, "12,34,567", 1234567, 1),
        ("numeric_match", {}, "答案是४२。", "#### 42", 1),
        ("numeric_match", {}, "about .5", 0.5, 1),
        ("numeric_match", {}, "2e3", 2000, 1),
        ("numeric_match", {}, "none", 0, 0),
        ("numeric_match", {"tolerance": 0.1}, "0.8", 0.7, 1),
        ("numeric_match", {"tolerance": 0.01, "relative": True}, "102", 100, 0),
        ("multiple_choice", {}, "(b)", "B", 1),
        ("multiple_choice", {}, "B) Oslo", "b", 1),
        ("multiple_choice", {}, "After review: D", "A", 0),
        ("multiple_choice", {}, "After review: D", "D", 1),
        ("multiple_choice", {}, "A guess? I think the answer is **C**.", "C", 1),
        ("multiple_choice", {}, "The answer is a mystery", "A", 0),
        ("multiple_choice", {}, "The answer is B or C", "B", 0),
        ("multiple_choice", {"choices": ["Rome", "Oslo"]}, "oslo", "B", 1),
        ("json_valid", {}, '{"a": [1]}', None, 1),
        ("json_valid", {}, "{'a': NaN}", None, 0),
        ("json_valid", {}, "", None, 0),
        ("json_valid", {}, "```json\n[1]\n```", None, 0),
        ("json_valid", {"allow_fence": True}, "```json\n[1]\n```", None, 1),
        ("json_schema", {"schema": SCHEMA}, '{"n": 1}', None, 1),
        ("json_schema", {"schema": SCHEMA}, {"n": "1"}, None, 0),
        ("tool_calls_match", {}, {"tool_calls": [OPENAI_CALL]}, [CALL], 1),
        ("tool_calls_match", {}, [CALL, {"name": "b", "input": {}}], ["b", CALL], 1),
        ("tool_calls_match", {"ordered": True}, [CALL, {"name": "b"}], ["b", CALL], 0),
        ("tool_calls_match", {}, [CALL, CALL], [CALL], 0),
        ("tool_calls_match", {}, [CALL | {"arguments": {}}], [CALL], 0),
        ("tool_calls_match", {"check_arguments": False}, [CALL | {"arguments": {}}], [CALL], 1),
        ("tool_calls_match", {}, "No tool is needed.", [], 1),
    ],
)
def test_values(name, params, output, expected, score):
    (found,) = ep.builtin(name, **params).evaluate({"output": output, "expected": expected})
    assert found.score == pytest.approx(score)


@pytest.mark.parametrize("name", OVERLAPS)
@pytest.mark.parametrize(
    ("text", "near"),
    [
        ("火车八点出发", "火车八点到达"),
        ("รถไฟออกเวลาแปดโมง", "รถไฟออกเวลาเก้าโมง"),
        ("ट्रेन आठ बजे निकलती है", "ट्रेन आठ बजे पहुँचती है"),
    ],
)
def test_other_scripts(name, text, near):
    rows = [{"output": output, "expected": text} for output in (text, near, "zzz")]
    same, close, far = ep.evaluate(rows, [name], save=False).scores["score"]
    assert (same, far) == (pytest.approx(1), 0)
    assert 0.2 < close < 0.9


def test_a_hindi_word_is_one_word():
    assert ep.builtin("rouge1").evaluate({"output": "किताब", "expected": "कातिब"})[0].score == 0


@pytest.mark.parametrize(
    "name", [*OVERLAPS, "exact_match", "contains", "numeric_match", "corpus_bleu", "corpus_chrf"]
)
def test_empty_outputs_score_nothing_and_empty_references_are_skipped(name):
    rows = [
        {"output": output, "expected": expected}
        for output in ("", None)
        for expected in ("1", "", [""], None)
    ]
    figures = ep.evaluate(rows, [name], save=False).metrics[name]
    assert (figures.get("mean", figures.get("value")), figures["scored"], figures["skipped"]) == (
        0,
        2,
        6,
    )


@pytest.mark.parametrize(
    ("name", "k", "retrieved", "relevant", "score"),
    [
        ("ndcg", 3, ["a"], ["a", "b", "c"], 0.469),
        ("ndcg", None, ["a"], ["a", "b", "c"], 0.469),
        ("recall_at_k", 2, ["x", "a", "b"], ["a", "b"], 0.5),
        ("recall_at_k", None, ["a", "a"], ["a", "b"], 0.5),
        ("recall_at_k", None, [1, 2.0], '["1", "2"]', 1),
        ("recall_at_k", None, [{"id": "a"}], "a", 1),
        ("recall_at_k", None, [], ["a"], 0),
        ("recall_at_k", None, ["a"], [], None),
        ("precision_at_k", 4, ["a"], ["a"], 0.25),
        ("precision_at_k", None, ["a", "x"], {"a": 2, "x": 0}, 0.5),
        ("hit_rate", 1, ["x", "a"], ["a"], 0),
        ("mrr", None, ["x", "y", "a"], ["a"], 0.333),
        ("average_precision", None, ["x", "a"], ["a", "b"], 0.25),
    ],
)
def test_retrieval(name, k, retrieved, relevant, score):
    (found,) = ep.builtin(name, k=k).evaluate(
        {"retrieved_ids": retrieved, "relevant_ids": relevant}
    )
    assert found.score == pytest.approx(score, abs=5e-4)


@pytest.mark.parametrize(
    "name", ["recall_at_k", "precision_at_k", "hit_rate", "mrr", "average_precision", "ndcg"]
)
def test_a_retrieval_score_of_0_says_why(name):
    rankings = [["./docs/a.md", "./docs/b.md"], ["x", "y", "docs/a.md"], [], ["docs/a.md"]]
    rows = [{"retrieved_ids": ids, "relevant_ids": ["docs/a.md"]} for ids in rankings]
    scores = ep.evaluate(rows, [ep.builtin(name, k=2)]).scores
    assert list(scores["score"] > 0) == [False, False, False, True]
    assert list(scores["explanation"].fillna("")) == [
        'no id matches: the first retrieved is "./docs/a.md", the first relevant "docs/a.md"',
        "the first relevant id is at rank 3, and k is 2",
        "nothing was retrieved",
        "",
    ]


def test_ids_in_one_cell_are_not_silently_one_id():
    with pytest.raises(ep.RowError, match="is read as one id"):
        ep.builtin("mrr").evaluate({"retrieved_ids": ["a"], "relevant_ids": "a; b"})


def test_a_schema_fetches_nothing(server):
    schema = ep.builtin("json_schema", schema={"$ref": f"{server.url}/schema.json"})
    assert ep.evaluate([{"output": "1"}], [schema]).metrics["json_schema"]["errors"] == 1
    assert not server.requests


def test_recorded():
    rows = [{"score": cell, "verdict": "ok"} for cell in ("0.5", "TRUE", "", None, 0)]
    evaluators = ["recorded", ep.builtin("recorded", name="bleu", value=0.3)]
    found = ep.evaluate(rows, evaluators).metrics
    assert [found["recorded"][key] for key in ("mean", "scored", "skipped")] == [0.5, 3, 2]
    assert found["bleu"]["value"] == 0.3
    labels = ep.evaluate([{"verdict": "ok"}], [ep.builtin("recorded").bind(label="verdict")])
    assert labels.metrics["recorded"]["labels"] == {"ok": 1}
    with pytest.raises(ep.UsageError, match="none of its inputs"):
        ep.evaluate([{"verdict": "ok"}], ["recorded"])
