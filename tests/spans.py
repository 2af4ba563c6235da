"""A small trace, and any spans as OTLP JSON."""

import json

START = 1_700_000_000
GEN_AI = {
    "gen_ai.operation.name": "chat",
    "gen_ai.input.messages": json.dumps(
        [
            {"role": r, "parts": [{"type": "text", "content": c}]}
            for r, c in (("system", "Be kind"), ("user", "Where is it?"))
        ]
    ),
    "gen_ai.output.messages": json.dumps(
        [{"role": "assistant", "parts": [{"type": "text", "content": "In Oslo."}]}]
    ),
    "gen_ai.usage.input_tokens": 10,
    "gen_ai.usage.prompt_tokens": 10,
}
RETRIEVER = {
    "openinference.span.kind": "RETRIEVER",
    "input.value": "where",
    "retrieval.documents.0.document.content": "It is in Oslo.",
}


def steps(trace=1, model=GEN_AI):
    """A root that says nothing, a retriever and a model call: (ids, name, second, attributes)."""
    ids = [
        (f"{trace:032x}", f"{trace * 10 + n:016x}", f"{trace * 10:016x}" if n else "")
        for n in range(3)
    ]
    return zip(
        ids,
        ["POST /ask", "search", "chat"],
        [START + trace * 86400 + n for n in range(3)],
        [{"user": trace}, RETRIEVER, model],
        strict=True,
    )


def otlp(spans, encode=str):
    def value(item):
        return {"intValue": str(item)} if isinstance(item, int) else {"stringValue": item}

    listed = [
        dict(zip(("traceId", "spanId", "parentSpanId"), map(encode, ids), strict=True))
        | {
            "name": name,
            "startTimeUnixNano": str(at * 10**9),
            "endTimeUnixNano": str((at + 1) * 10**9),
        }
        | {"attributes": [{"key": key, "value": value(item)} for key, item in attributes.items()]}
        for ids, name, at, attributes in spans
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}
