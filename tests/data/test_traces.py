import base64
import json
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import StatusCode
from spans import GEN_AI, START, otlp, steps
from support import questions, verdict

import evalpipe as ep
from benchmarks.provider import Answer


def jaeger(spans):
    listed = [
        {
            "traceID": ids[0],
            "spanID": ids[1],
            "references": [{"spanID": ids[2]}] if ids[2] else [],
            "operationName": name,
        }
        | {
            "startTime": at * 10**6,
            "duration": 10**6,
            "tags": [{"key": k, "value": v} for k, v in attributes.items()],
        }
        for ids, name, at, attributes in spans
    ]
    return {"data": [{"spans": listed}]}


def phoenix():
    messages = [
        [{"message.role": role, "message.content": text}]
        for role, text in (("user", "Where is it?"), ("assistant", "In Oslo."))
    ]
    own = [
        {"span_kind": "UNKNOWN"},
        {
            "span_kind": "RETRIEVER",
            "attributes.retrieval.documents": [{"document.content": "It is in Oslo."}],
        },
        {
            "span_kind": "LLM",
            "attributes.llm.input_messages": messages[0],
            "attributes.llm.output_messages": messages[1],
            "attributes.llm.token_count.prompt": 10,
        },
    ]
    return pd.DataFrame(
        dict(zip(("context.trace_id", "context.span_id", "parent_id"), ids, strict=True))
        | {
            "name": name,
            "start_time": datetime.fromtimestamp(at, UTC),
            "end_time": datetime.fromtimestamp(at + 1, UTC),
        }
        | more
        for (ids, name, at, _), more in zip(steps(), own, strict=True)
    )


WRITERS = {
    "otlp.json": lambda file: file.write_text(json.dumps(otlp(steps()), indent=1)),
    "base64.json": lambda file: file.write_text(
        json.dumps([otlp(steps(), lambda text: base64.b64encode(bytes.fromhex(text)).decode())])
    ),
    "otlp.jsonl": lambda file: file.write_text(
        "".join(json.dumps(otlp([step])) + "\n" for step in steps())
    ),
    "jaeger.json": lambda file: file.write_text(json.dumps(jaeger(steps()))),
    "phoenix.parquet": lambda file: phoenix().to_parquet(file),
    "phoenix.csv": lambda file: phoenix().to_csv(file),
    "phoenix.jsonl": lambda file: phoenix().to_json(
        file, orient="records", lines=True, date_format="iso"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_trace_once(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert [ep.traces.import_file(name)["spans"] for _ in range(2)] == [3, 0]
    (trace,) = ep.traces.records(False)
    wanted = {"trace_id": f"{1:032x}", "name": "POST /ask", "spans": 3, "seconds": 3, "tokens": 10}
    wanted |= {"input": "Where is it?", "output": "In Oslo.", "context": ["It is in Oslo."]}
    assert {key: trace[key] for key in wanted} == wanted
    assert trace["start"].timestamp() == START + 86400


def test_the_console_exporter_keeps_gen_ai_messages_and_the_cause_of_an_error():
    with Path("spans.json").open("w") as file:
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=file)))
        tracer = provider.get_tracer("app")
        with tracer.start_as_current_span("chat", attributes=GEN_AI) as span:
            span.set_status(StatusCode.ERROR, "the reply was cut")
            found = {
                "gen_ai.operation.name": "retrieval",
                "gen_ai.retrieval.documents": json.dumps([{"id": "a", "content": "A passage."}]),
            }
            tracer.start_span("search", attributes=found).end()
    ep.traces.import_file("spans.json")
    (trace,) = ep.traces.records(False)
    assert (trace["input"], trace["output"]) == ("Where is it?", "In Oslo.")
    assert (trace["context"], trace["error"]) == (["A passage."], "the reply was cut")


@pytest.mark.parametrize(
    "cells",
    [
        {f"attributes.{name}": value for name, value in GEN_AI.items()},
        {"attributes.gen_ai": {"input": {"messages": GEN_AI["gen_ai.input.messages"]}}},
    ],
)
def test_gen_ai_messages_in_a_table(cells):
    pd.DataFrame([{"trace_id": "a1", "span_id": "b2"} | cells]).to_csv("spans.csv")
    ep.traces.import_file("spans.csv")
    assert list(ep.traces.events()["input"]) == ["Where is it?"]


@pytest.mark.parametrize("retyped", [str.upper, str.title])
def test_a_header_in_another_case(retyped):
    phoenix().rename(columns=retyped).to_csv("spans.csv")
    ep.traces.import_file("spans.csv")
    (trace,) = ep.traces.records(False)
    assert (trace["input"], trace["seconds"], trace["tokens"]) == ("Where is it?", 3, 10)


@pytest.mark.parametrize(
    ("column", "cell", "said"),
    [
        ("attributes.llm.input_messages", "[{'message.role': 'us", "may be cut short"),
        ("attributes.llm.token_count.prompt", "10,0", 'should be a number, not "10,0"'),
        ("context.span_id", "1.23457E+15", "has been rounded"),
        ("context.span_id", "", "has no span id"),
        ("start_time", "11/12/2023 22:13", '"start_time" should be a time'),
    ],
)
def test_a_cell_that_a_spreadsheet_spoilt_is_named(column, cell, said):
    spans = phoenix().astype(object)
    spans.loc[2, column] = cell
    spans.to_csv("spans.csv")
    with pytest.raises(ep.UsageError, match=f"spans.csv:4: .*{said}"):
        ep.traces.import_file("spans.csv")


@pytest.mark.parametrize("duration", [float("inf"), None, "n/a"])
def test_a_duration_that_is_no_number_is_named(project, duration):
    document = jaeger(steps())
    document["data"][0]["spans"][1]["duration"] = duration
    with pytest.raises(ep.UsageError, match='"duration" should be a whole number'):
        ep.traces.import_file(project.write("spans.json", json.dumps(document)))


def test_a_file_of_something_else_is_refused(project):
    project.write("rows.jsonl", questions(2))
    assert (
        "rows.jsonl:1: not OTLP JSON" in project.cli("traces", "import", "rows.jsonl", code=2).err
    )


@pytest.fixture
def stored(project):
    """Nineteen traces with a model call, and a twentieth without."""
    project.write("all.jsonl", [otlp(steps(n, GEN_AI if n < 20 else {})) for n in range(1, 21)])
    ep.traces.import_file("all.jsonl")


def test_filters_and_pages(project, stored):
    def count(events=False, **filters):
        return sum(map(len, ep.traces.pages(7, events, **filters)))

    assert [len(page) for page in ep.traces.pages(8)] == [8, 8, 4]
    assert (count(kind="LLM"), count(True, kind="retriever"), count(True)) == (19, 20, 60)
    assert count(since="2023-11-17", until="2023-11-18") == 2
    assert (
        count(contains="be KIND"),
        count(attributes={"user": "7"}),
        count(True, ids=f"{11:016x}"),
    ) == (19, 1, 1)
    listed = project.cli(
        "traces", "list", "--events", "--kind", "llm", "--limit", "5", "--page", "4", "--json"
    )
    assert [event["output"] for event in listed.json["events"]] == ["In Oslo."] * 4
    tree = project.cli("traces", "show", f"{3:032x}").out.splitlines()
    assert [line.split("  ")[0] for line in tree if "·" in line] == [
        "POST /ask",
        "├ search",
        "├ chat",
    ]


@pytest.mark.parametrize("text", ["CAFÉ", "火车", 'the "menu"'])
def test_text_is_found_in_messages_that_are_escaped_json(project, text):
    messages = json.dumps([{"role": "user", "content": 'Has the 火车 café got the "menu"?'}])
    asked = GEN_AI | {"gen_ai.input.messages": messages}
    ep.traces.import_file(project.write("spans.jsonl", [otlp(steps(1, asked)), otlp(steps(2))]))
    found = ep.traces.records(False, contains=text)
    assert [trace["trace_id"] for trace in found] == [f"{1:032x}"]


def test_traces_become_a_dataset_that_a_spec_scores(project, stored):
    project.write("answers.csv", f"trace_id,expected\n{2:032x},Oslo\n")
    made = project.cli("datasets", "create", "live", "--from-traces", "--expected", "answers.csv")
    assert "skipped 1: no agent or model span" in made.err
    figures = ep.evaluate({"name": "live"}, ["contains"]).metrics["contains"]
    assert (figures["mean"], figures["scored"], figures["skipped"]) == (1, 1, 18)
    assert ep.traces.to_dataset("one", unique=True)["rows"] == 1
    assert 3 < ep.traces.to_dataset("some", rate=0.5)["rows"] < 16
    project.cli("datasets", "create", "searches", "--from-events", "--kind", "retriever")
    assert list(ep.datasets.get("searches").iloc[0][["input", "context"]]) == [
        "where",
        ["It is in Oslo."],
    ]


def test_several_roots_and_an_agents_loop(project):
    def call(role, text):
        return {
            "gen_ai.prompt.0.role": "user",
            "gen_ai.prompt.0.content": "Ask",
            f"gen_ai.completion.0.{role}": text,
        }

    loop = [call("tool_calls.0.name", "search"), call("content", "Answer")]
    project.write(
        "a.jsonl",
        [
            otlp(
                [
                    (("a" * 32, f"{n + 1:016x}", "f" * 16), "chat", START + n, own)
                    for n, own in enumerate(loop)
                ]
            )
        ],
    )
    ep.traces.import_file("a.jsonl")
    assert list(ep.traces.list().iloc[0][["input", "output"]]) == ["Ask", "Answer"]


def test_a_judge_reads_the_documents_from_the_trace_and_replayed_rows_have_one(project, server):
    def answer(question):
        with ep.traces.span("search", kind="retriever", input=question) as step:
            step.set_output([{"id": "d1", "text": "A found passage."}])
        return ep.Model("m").complete(question)

    server.script = lambda request: (
        verdict("factual") if "A found passage." in request.prompt else "reply"
    )
    evaluators = [
        ep.builtin("hallucination").bind(context="trace.documents[*].text"),
        ep.builtin("mrr").bind(retrieved_ids="trace.documents[*].id"),
    ]
    rows, models = [{"input": "q", "relevant_ids": ["d1"]}], {"m": server.model()}
    cold, warm = (ep.evaluate(rows, evaluators, answer, judge="m", models=models) for _ in range(2))
    assert [figures["mean"] for figures in warm.metrics.values()] == [1, 1]
    assert (len(server.requests), cold.rows["output"][0]) == (2, "reply")
    spans = project.cli("traces", "show", warm.rows["trace_id"][0], "--json").json["spans"]
    assert [(span["kind"], span["tokens"]) for span in spans] == [
        ("chain", None),
        ("retriever", None),
        ("llm", 120),
    ]


def test_a_row_can_link_to_a_trace_kept_elsewhere():
    assert ep.run(lambda question: ep.traces.link("theirs-1"), ["q"])["trace_id"][0] == "theirs-1"


INSTRUMENTED = """
import atexit, os
import evalpipe as ep
import openai
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider = None
if os.environ["PROVIDER"] != "none":
    provider, own = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(own))
    atexit.register(lambda: print("own spans:", len(own.get_finished_spans())))
if os.environ["PROVIDER"] == "global":
    trace.set_tracer_provider(provider)
OpenAIInstrumentor().instrument(tracer_provider=provider)
client = openai.OpenAI(base_url=os.environ["URL"], api_key="none")

def answer(question):
    with ep.traces.span("think"):
        client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": question}])
    return ep.Model("m").complete(question)
"""


@pytest.mark.parametrize(
    ("provider", "collector"), [("none", True), ("global", False), ("private", True)]
)
def test_real_instrumentation_and_a_collector(project, server, provider, collector):
    project.write("app.py", INSTRUMENTED)
    project.spec(
        dataset=questions(3),
        target="app:answer",
        judge="m",
        models={"m": server.model()},
        evaluators=["correctness"],
    )
    server.script = lambda request: Answer(b"") if request.path == "/v1/traces" else None
    env = {"PROVIDER": provider, "URL": server.url} | (
        {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url} if collector else {}
    )
    finished = project.run(env=env)
    assert finished.run["stages"]["target"]["tokens"] == 3 * 240
    assert ("own spans: 3" in finished.err) == (provider != "none")
    ids = list(finished.table("rows")["trace_id"])
    spans = ep.traces.get(ids[0]).set_index("name")
    assert spans["parent_id"]["ChatCompletion"] == spans["span_id"]["think"]
    sent = [
        span
        for request in server.requests
        if request.path == "/v1/traces"
        for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    names = ["ChatCompletion", "correctness", "hosted_vllm/m", "hosted_vllm/m", "target", "think"]
    assert sorted(span.name for span in sent) == sorted(names * 3 * collector)
    assert {span.trace_id.hex() for span in sent if span.name == "target"} == set(ids * collector)
