"""Chat messages, images, tools and schemas in a prompt target; and replies that are streamed."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalpipe as ep
from benchmarks.provider import Answer, completion
from evalpipe.targets.event_stream import EventStream, StreamFormat
from evalpipe.targets.http import reply_path

HISTORY = [{"role": "user", "content": "a {b}"}, {"role": "assistant", "content": "c"}]
PNG = b"\x89PNG\r\n\x1a\n"


def run(server, row, evaluators=("exact_match",), **settings):
    return ep.evaluate([{"expected": "x"} | row], evaluators, model=server.model(), **settings)


def test_messages_have_examples_a_history_and_images(project, server):
    project.write("data/cat.png", PNG + b"one")
    project.write("data/rows.jsonl", [{"input": "q", "history": HISTORY, "photo": "cat.png"}])
    messages = [
        {"role": "system", "content": "Costs ${price}."},
        *({"user": "2+2"}, {"assistant": 4}, "{history}"),
        {"role": "user", "content": ["{input}", {"image": "{photo}"}]},
    ]
    target = {"messages": messages}
    project.spec(
        dataset="data/rows.jsonl", model=server.model(), target=target, evaluators=["json_valid"]
    )
    ep.run_spec("spec.yaml")
    *earlier, last = server.take()[0].json["messages"]
    assert [each["content"] for each in earlier] == ["Costs ${price}.", "2+2", "4", "a {b}", "c"]
    assert last["content"] == [
        {"type": "text", "text": "q"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgpvbmU="}},
    ]
    ep.run_spec("spec.yaml")
    assert not server.take()
    project.write("data/cat.png", PNG + b"two")
    ep.run_spec("spec.yaml")
    assert len(server.take()) == 1
    project.write("data/cat.png", "KEY=secret")
    with pytest.raises(ep.UsageError, match=r"row 1: cat\.png is no PNG"):
        ep.run_spec("spec.yaml")


def test_a_prompt_that_is_only_a_slot_sends_its_messages(server):
    run(server, {"input": HISTORY[:1]}, prompt="{input}", system="s")
    assert server.requests[0].json["messages"] == [{"role": "system", "content": "s"}, HISTORY[0]]
    with pytest.raises(ep.UsageError, match='"history" of row 1: message 3'):
        run(server, {"history": [*HISTORY, {"role": "usr", "content": ""}]}, messages=["{history}"])


def test_a_rows_tools_are_offered_and_text_with_a_call_is_kept(server):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}]
    server.script = lambda request: Answer(
        completion("One moment.", "tool_calls", tool_calls=calls)
    )
    row = {
        "input": "q",
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "expected": ["f"],
    }
    text = ep.builtin("contains", expected="moment")
    result = run(server, row, ["tool_calls_match", text], prompt="{input}", tools="{tools}")
    assert [figures["mean"] for figures in result.metrics.values()] == [1, 1]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    assert server.requests[0].json["tools"] == [tool]
    model = ep.Model(**server.model())
    assert model.chat("q", tools=[tool]) == {
        "role": "assistant",
        "content": "One moment.",
        "tool_calls": calls,
    }


def test_a_schema_gives_a_structured_output(server):
    schema = {"type": "object", "properties": {"city": {"enum": ["x"]}}}
    match = ep.builtin("exact_match", inputs={"output": "output.city"})
    result = run(server, {"input": "q"}, [match], prompt="{input}", schema=schema)
    assert result.rows["output"][0] == {"city": "x"}
    asked = server.requests[0].json["response_format"]["json_schema"]
    assert (asked["schema"], asked["strict"]) == (schema, False)


def event(text):
    return f"data: {json.dumps({'delta': text})}\n\n".encode()


def streamed(server, pieces, stream=None, gap=0.0):
    server.script = lambda request: Answer(tuple(pieces), gap=gap)
    http = {"url": server.url, "stream": stream or {"text": "delta"}}
    return run(server, {"input": "q"}, ["exact_match", "first_token", "latency"], http=http)


def test_a_streams_text_is_its_output_and_its_first_token_is_timed(server):
    pieces = [b": ping\n\n", event(""), event("Hel"), event("lo"), event("!"), b"data: [DONE]\n\n"]
    result = streamed(server, pieces, gap=0.1)
    assert result.rows["output"][0] == "Hello!"
    assert 0.2 <= result.metrics["first_token"]["mean"] <= result.metrics["latency"]["mean"] - 0.1


@pytest.mark.parametrize(
    ("pieces", "stream", "message"),
    [
        ([event("a"), None], None, "the stream broke"),
        ([event("a"), event("b")[:-5]], None, "no JSON"),
        ([event("a"), b"event: error\ndata: full\n\n"], None, "reports an error: full"),
        ([event("a"), b'data: {"error": {"message": "full"}}\n\n'], None, "reports an error"),
        ([event("a")], {"text": "delta", "done": "end"}, "ended before end"),
        ([b'data: {"delta": "a", "choices": [{"finish_reason": null}]}\n\n'], None, "ended before"),
    ],
)
def test_a_broken_stream_is_an_error(server, pieces, stream, message):
    assert message in streamed(server, pieces, stream).rows["target_error"][0]


def test_a_stream_is_never_scored_with_its_framing(server):
    server.script = lambda request: Answer((event("a"),))
    (error,) = run(server, {"input": "q"}, http={"url": server.url}).rows["target_error"]
    assert "the service streams its reply" in error
    with pytest.raises(ep.UsageError, match='Did you mean "delta"'):
        streamed(server, [event("a")], {"text": "delt"})


@given(
    st.lists(st.text(), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
    st.booleans(),
)
def test_a_stream_reads_the_same_however_it_is_cut(texts, end, size, is_sse):
    lines = (json.dumps({"t": text}, ensure_ascii=False) for text in texts)
    data = "".join(f"data: {line}{end}{end}" if is_sse else line + end for line in lines).encode()
    events = EventStream(StreamFormat(reply_path("t"), None), lambda: None)
    for start in range(0, len(data), size):
        events.feed(data[start : start + size])
    assert events.text() == "".join(texts)


def test_a_functions_first_token_is_timed():
    def answer(question):
        time.sleep(0.1)
        yield "a"
        time.sleep(0.1)
        yield "b"

    found = ep.evaluate(["q"], ["first_token", "latency"], answer).metrics
    assert 0.1 <= found["first_token"]["mean"] <= found["latency"]["mean"] - 0.1
