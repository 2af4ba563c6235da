"""Recorded conversations and trials, and the evaluators of calls, state, goals and turns."""

import csv
import io
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference_data, verdict

import evalpipe as ep
from evalpipe.core.transcripts import transcript


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def chat(*texts):
    return [
        {"role": role, "content": text}
        for role, text in zip(itertools.cycle(("user", "assistant")), texts)
    ]


def score(name, record, **params):
    (found,) = ep.builtin(name, **params).evaluate(record)
    return found


WITH_CALL = [
    {"role": "user", "content": "Cancel it"},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "t", "name": "cancel", "input": {"id": 1}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "gone"}]},
    {"role": "assistant", "content": "Done.\nuser: great"},
    {"role": "user", "content": "Bye"},
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_recorded_conversation_needs_no_mapping(project, server, suffix):
    row = {
        "messages": WITH_CALL,
        "goal": "cancel",
        "expected": "Done",
        "calls": [call("cancel", id=1)],
    }
    text = io.StringIO()
    csv.writer(text).writerows(
        [row, [v if isinstance(v, str) else json.dumps(v) for v in row.values()]]
    )
    path = project.write(f"rows.{suffix}", [row] if suffix == "jsonl" else text.getvalue().encode())

    def length(output: str) -> int:
        return len(output)

    calls = ep.builtin("tool_calls_match", inputs={"expected": "calls"})
    server.script = lambda request: verdict("reached" if "goal" in request.prompt else "relevant")
    evaluators = ["contains", calls, "goal_reached", "answer_relevance", length]
    found = ep.evaluate(path, evaluators, judge=server.model()).metrics
    assert [each["mean"] for each in found.values()] == [1, 1, 1, 1, 17]
    transcript = 'assistant calls: cancel({"id": 1})\nresult of cancel: gone\nassistant: Done.\n  user: great'
    assert all(transcript in request.prompt for request in server.requests)


@pytest.mark.parametrize(
    "bad",
    [
        {"role": "robot", "content": "x"},
        {"role": "assistant", "text": "x"},
        {"content": "x"},
        "x",
        5,
    ],
)
@pytest.mark.parametrize("metric", ["contains", "tool_calls_match"])
def test_a_malformed_message_names_its_row_and_position(bad, metric):
    rows = [
        {"id": "good", "messages": chat("q", "a")},
        {"id": "odd", "messages": [*chat("q", "a"), bad]},
    ]
    (cause,) = ep.evaluate([row | {"expected": "a"} for row in rows], [metric]).summary["errors"]
    assert cause["row_id"] == "odd" and "message 3: " in cause["error"]


def test_each_turn_averages_within_the_conversation():
    rows = [
        {"messages": chat("a", "yes", "b", "no", "c", "no", "d", "no"), "expected": "yes"},
        {"messages": chat("a", "yes", "bye"), "expected": "yes"},
        {"messages": chat("a", "yes", "b", "no", "c", "x"), "expected": ["yes", "no", None]},
    ]

    async def echoes(input, output, history):
        return {"same": input == output, "earlier": len(history)}

    each = [ep.builtin(name, each="turn") for name in ("exact_match", "token_f1")]
    result = ep.evaluate(rows, [*each, ep.evaluator(echoes, each="turn")])
    table = result.to_pandas()
    assert list(table["exact_match_score"]) == list(table["token_f1_score"]) == [0.25, 1, 1]
    assert list(table["echoes_earlier_score"]) == [3, 0, 2]
    assert table["exact_match_explanation"][0].startswith("turn 1: 1\nturn 2: 0")
    assert result.metrics["exact_match"]["scored"] == 3
    with pytest.raises(ep.RowError, match="a list of 3, for 2 turns"):
        score("exact_match", {"output": chat(*"abcd"), "expected": list("xyz")}, each="turn")


A, B = call("look", id=1), call("update_a", id=2, note="x")


@pytest.mark.parametrize(
    ("params", "made", "expected", "wanted"),
    [
        ({}, [A, B], [B], 0),
        ({"allow_extra": True}, [A, B], [B], 1),
        ({"only": ["update_*"]}, [A, B], [B, call("other")], 1),
        ({"only": ["update_*"], "forbid": ["look"]}, [A, B], [B], 0),
        ({"forbid": ["look"]}, [B], None, 1),
        ({}, [B], [call("update_a", id=2)], 0),
        ({"arguments": "subset"}, [B], [call("update_a", id=2)], 1),
        ({"arguments": "subset"}, [B], [call("update_a", id="2")], 0),
        ({"arguments": "ignore"}, [B], [call("update_a", id=3)], 1),
        ({}, [A], [call("look", id={"any_of": [3, 1]})], 1),
        ({}, [A], [call("look", id={"any_of": [3, True]})], 0),
        ({}, [A, call("look", id=3)], [call("look", id={"any_of": [1, 3]}), A], 1),
        ({"ordered": True, "allow_extra": True}, [B, A, call("c"), B], [A, B], 1),
        ({"ordered": True, "allow_extra": True}, [B, A], [A, B], 0),
    ],
)
def test_tool_calls_match(params, made, expected, wanted):
    assert (
        score("tool_calls_match", {"output": made, "expected": expected}, **params).score == wanted
    )


@given(
    st.lists(st.integers(0, 3), max_size=5),
    st.lists(st.sets(st.integers(0, 3), min_size=1), max_size=5),
)
def test_calls_pair_as_well_as_any_order_would(made, expected):
    orders = itertools.permutations([*made, *[None] * (len(expected) - len(made))])
    best = max(
        sum(one in options for one, options in zip(order, expected, strict=False))
        for order in orders
    )
    record = {
        "output": [call("f", x=x) for x in made],
        "expected": [call("f", x={"any_of": sorted(options)}) for options in expected],
    }
    size = len(made) + len(expected)
    assert score("tool_calls_f1", record).score == (2 * best / size if size else 1)
    assert score("tool_calls_match", record).score == (2 * best == size)


def test_a_misspelt_name_in_only_is_refused():
    rows = [{"output": [B], "expected": [A, B]}]
    with pytest.raises(ep.UsageError, match='Did you mean "update_a"'):
        ep.evaluate(rows, [ep.builtin("tool_calls_match", only=["look", "updat_a"])])
    assert ep.evaluate(rows, [ep.builtin("tool_calls_match", only=["update_a", "delete"])]).passed


def test_a_tool_that_the_provider_ran_has_its_result_in_order():
    blocks = [
        {"type": "mcp_tool_use", "id": "m", "name": "f", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "m", "content": "r"},
        {"type": "text", "text": "done"},
    ]
    items = [{"type": "mcp_call", "id": "m", "name": "f", "arguments": "{}", "output": "r"}]
    for answer in (
        [{"role": "assistant", "content": blocks}],
        [*items, {"role": "assistant", "content": "done"}],
    ):
        assert (
            transcript([*chat("q"), *answer])
            == "user: q\nassistant calls: f()\nresult of f: r\nassistant: done"
        )


def test_state_match_names_the_paths_that_differ():
    record = {
        "state": {"orders": [{"id": 1, "at": 5, "status": "open"}], "extra": 1},
        "expected_state": {"orders": [{"id": 1.0, "at": 4, "status": "shut"}], "gone": 2},
    }
    assert score("state_match", record, ignore=["*.at"]).explanation.splitlines() == [
        'orders[0].status: "open", expected "shut"',
        "gone: missing, expected 2",
        "extra: 1, expected nothing",
    ]
    assert score("state_match", record, ignore=["orders", "gone"], subset=True).score == 1
    assert score("state_match", {"state": {}, "expected_state": "{}"}).score == 1


def test_a_row_with_too_few_recorded_trials_has_no_pass_k():
    lines = [("a", 2, 1), ("b", 1, 1), ("a", 10, 0), ("c", 1, 1), ("c", 2, 1)]
    rows = [
        {"id": id, "try": trial, "output": "x" * won, "expected": "x"} for id, trial, won in lines
    ]
    each = {name: {"use": "exact_match", "reduce": name} for name in ("mean", "pass^2")}
    result = ep.evaluate({"rows": rows, "trial": "try"}, each)
    assert [figures["mean"] for figures in result.metrics.values()] == pytest.approx([2.5 / 3, 0.5])
    assert (result.metrics["mean"]["skipped"], result.metrics["pass^2"]["too_few_trials"]) == (1, 1)
    assert list(result.rows["row_id"]) == list("aabbcc")
    assert ep.evaluate(result, each).metrics == result.metrics
    assert (
        ep.evaluate({"rows": rows, "trial": "try", "where": {"try": 1}}, ["exact_match"]).n_trials
        == 1
    )
    with pytest.raises(ep.UsageError, match='6: trial 1 of "b" is a duplicate'):
        ep.evaluate({"rows": [*rows, rows[1]], "trial": "try"}, each)


def test_tau_bench_from_a_spec_alone(project):
    def calls(**params):
        return {
            "use": "tool_calls_match",
            "inputs": {"expected": "info.task.actions"},
            "params": params,
        }

    passes = {
        f"k{k}": {"use": "recorded", "inputs": {"score": "reward"}, "reduce": f"pass^{k}"}
        for k in range(1, 5)
    }
    writing = ["book_*", "cancel_*", "send_certificate", "update_*"]
    project.spec(
        dataset={
            "path": str(reference_data("tau-bench/gpt-4o-airline.json")),
            "id": "task_id",
            "trial": "trial",
        },
        evaluators=passes
        | {"exact": calls(), "extra": calls(allow_extra=True), "only": calls(only=writing)},
    )
    run = ep.run_spec("spec.yaml")
    means = [figures["mean"] for figures in run.metrics.values()]
    assert (run.summary["rows"], run.n_trials) == (50, 4)
    assert means == pytest.approx(
        [0.420, 0.273, 0.220, 0.200, 12 / 200, 76 / 200, 77 / 200], abs=5e-4
    )
    states = f"dataset.path={reference_data('tau-bench/states.jsonl')}"
    assert (
        ep.run_spec("spec.yaml", [states, "evaluators=state_match"]).metrics["state_match"]["mean"]
        == 88 / 200
    )
