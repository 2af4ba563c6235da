"""Traces as real apps record them: with judges inside, messages in events, tools and turns."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from spans import START, otlp, steps
from support import questions

import evalpipe as ep
from benchmarks.provider import Answer, completion


def trace(*spans, number=1):
    """Each span is its parent's place, or None, with a name and attributes."""
    listed = []
    for place, (parent, name, attributes) in enumerate(spans):
        above = "" if parent is None else f"{number * 100 + parent:016x}"
        ids = (f"{number:032x}", f"{number * 100 + place:016x}", above)
        listed.append((ids, name, START + number * 100 + place, attributes))
    return otlp(listed)


def kind(name, asked=None, answer=None):
    values = {"input.value": asked, "output.value": answer}
    found = {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items() if v}
    return {"openinference.span.kind": name} | found


def chat(*texts):
    """A model's span, in which the user and the model speak in turn and the last text is its reply."""
    attributes = kind("LLM")
    for place, text in enumerate(texts):
        start = "llm.output_messages.0" if text is texts[-1] else f"llm.input_messages.{place}"
        attributes[f"{start}.message.role"] = ("user", "assistant")[place % 2]
        attributes[f"{start}.message.content"] = text
    return attributes


def rows_from(project, *documents, options=()):
    ep.traces.import_file(project.write("spans.jsonl", list(documents)))
    project.cli("datasets", "create", "d", "--from-traces", *options)
    return project.cli("datasets", "show", "d", "--json").json["data"]


@pytest.mark.parametrize("checker", ["EVALUATOR", "GUARDRAIL"])
def test_a_judge_inside_a_trace_is_not_the_app(project, checker):
    document = trace(
        (None, "POST /ask", {}),
        (0, "answer", kind("CHAIN", "Where is it?", "In Oslo.")),
        (0, "check", kind(checker)),
        (2, "chat", chat("Is this answer safe?", "safe")),
    )
    (row,) = rows_from(project, document)
    assert (row["input"], row["output"]) == ("Where is it?", "In Oslo.")


@pytest.mark.parametrize(
    "events",
    [
        {
            "gen_ai.system.message": {"content": "Be kind"},
            "gen_ai.user.message": {"content": "Where is it?"},
            "gen_ai.choice": {"index": "0", "message": '{"content": "In Oslo."}'},
        },
        {
            "gen_ai.content.prompt": {
                "gen_ai.prompt": '[{"role": "user", "content": "Where is it?"}]'
            },
            "gen_ai.content.completion": {
                "gen_ai.completion": '[{"role": "assistant", "content": "In Oslo."}]'
            },
        },
    ],
)
def test_messages_in_span_events(project, events):
    document = trace((None, "chat", {"gen_ai.operation.name": "chat"}))
    document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["events"] = [
        {
            "name": name,
            "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in own.items()],
        }
        for name, own in events.items()
    ]
    (row,) = rows_from(project, document)
    assert (row["input"], row["output"]) == ("Where is it?", "In Oslo.")


def test_a_reply_that_is_a_tool_call_is_the_output(project):
    call = "llm.output_messages.0.message.tool_calls.0.tool_call.function"
    called = {f"{call}.name": "track", f"{call}.arguments": '{"order": 7}'}
    (row,) = rows_from(project, trace((None, "chat", chat("Where is it?", "") | called)))
    wanted = [{"name": "track", "arguments": {"order": 7}}]
    (found,) = ep.builtin("tool_calls_match").evaluate(
        {"output": row["output"], "expected": wanted}
    )
    assert found.score == 1


def test_a_chains_state_of_messages_gives_its_question_and_answer(project):
    asked = [{"type": "human", "data": {"content": "Where is it?", "type": "human"}}]
    said = [*asked, {"type": "ai", "data": {"content": "In Oslo.", "type": "ai"}}]
    graph = kind("CHAIN", {"messages": asked}, {"messages": said})
    (row,) = rows_from(project, trace((None, "graph", graph)))
    assert (row["input"], row["output"]) == ("Where is it?", "In Oslo.")


def test_lines_that_hold_no_spans_are_passed_over(project):
    lines = [{}, {"resourceLogs": []}, otlp(steps())]
    packed = gzip.compress("\n".join(map(json.dumps, lines)).encode())
    counts = ep.traces.import_file(project.write("spans.jsonl.gz", packed))
    assert (counts["spans"], counts["not_spans"]) == (3, 1)


TALK = ["Where is it?", "In Oslo.", "And when does it come?", "On Monday."]


def test_a_trace_of_several_turns_is_a_recorded_conversation(project):
    document = trace((None, "session", {}), (0, "chat", chat(*TALK[:2])), (0, "chat", chat(*TALK)))
    (row,) = rows_from(project, document)
    assert (row["input"], row["output"]) == tuple(TALK[2:])
    assert [message["content"] for message in row["messages"]] == TALK


def test_the_traces_of_a_session_are_one_conversation_that_can_be_scored(project):
    session = {"session.id": "s1"}
    first = trace(
        (None, "agent", kind("AGENT", *TALK[:2]) | session),
        (0, "track", kind("TOOL", {"order": 7}, "Oslo") | {"tool.name": "track"}),
    )
    second = trace((None, "agent", kind("AGENT", *TALK[2:]) | session), number=2)
    other = trace((None, "agent", kind("AGENT", "Hello?", "Hello.")), number=3)
    rows = rows_from(project, first, second, other, options=["--conversations"])
    talk = next(row["messages"] for row in rows if row["id"] == "s1")
    assert [m["role"][0] for m in talk] == list("uataua")
    assert talk[1]["tool_calls"][0]["function"]["name"] == "track"
    check = {
        "inputs": {
            "output": "messages",
        },
        "params": {"expected": "Monday"},
    }
    project.spec(dataset={"name": "d"}, evaluators={"contains": check})
    assert project.run().metrics["contains"]["mean"] == 0.5


def test_a_long_chat_with_a_trace_for_each_request_is_told_once(project, server):
    """The app's own instrumentation records it, and cuts the later spans at 128 attributes."""

    def script(request):
        last = request.json["messages"][-1]
        if last["role"] == "tool":
            return f"It is in {last['content']}."
        call = {"id": "c", "type": "function", "function": {"name": "track", "arguments": "{}"}}
        reply = completion("")
        reply["choices"][0]["message"] = {"role": "assistant", "tool_calls": [call]}
        return Answer(reply)

    server.script = script
    project.write(
        "chat.py",
        f"""
        import openai
        from openinference.instrumentation import using_session
        from openinference.instrumentation.openai import OpenAIInstrumentor
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

        provider = TracerProvider()
        exporter = ConsoleSpanExporter(out=open("spans.json", "a"))
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        OpenAIInstrumentor().instrument(tracer_provider=provider)
        client, messages = openai.OpenAI(base_url="{server.url}/v1", api_key="none"), []
        with using_session("s1"):
            for turn in range(14):
                for said in (dict(role="user"), dict(role="tool", tool_call_id="c")):
                    messages.append(said | dict(content=f"{{said['role']}} {{turn}}"))
                    reply = client.chat.completions.create(model="m", messages=messages)
                    messages.append(reply.choices[0].message.model_dump(exclude_none=True))
        """,
    )
    project.python("chat.py")
    ep.traces.import_file("spans.json")
    ep.traces.to_dataset("d", conversations=True, contains="user 13")
    (talk,) = ep.datasets.get("d")["messages"]
    assert [message["role"][0] for message in talk] == list("uata" * 14)
    assert [each["content"] for each in talk[3::4]] == [f"It is in tool {n}." for n in range(14)]
    ep.traces.to_dataset("requests")
    assert set(ep.datasets.get("requests")["input"]) == {f"user {n}" for n in range(14)}


def test_spans_go_to_a_collector_by_grpc(project):
    names = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
            names.extend(span.name for scope in scopes for span in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    project.write("app.py", "def answer(input):\n    return input\n")
    project.spec(dataset={"rows": questions(3)}, target="app:answer", evaluators=["exact_match"])
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
    try:
        project.run(env=env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
    finally:
        collector.stop(0)
    assert len(names) == 3
    assert "is unknown" in project.run(code=2, env=env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "x"}).err
