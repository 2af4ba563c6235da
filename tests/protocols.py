"""Replies in each provider's own format, whole or streamed. Each used 100 tokens in and 20 out."""

import json
import random
import re
import zlib

from benchmarks.provider import Answer, completion


def events(items, names=False):
    def line(item):
        name = f"event: {item['type']}\n" if names else ""
        return f"{name}data: {json.dumps(item)}\n\n".encode()

    return tuple(map(line, items))


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def chat(body, text):
    if not body.get("stream"):
        return completion(text)
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": body["model"]}
    deltas = [{"index": 0, "delta": {"role": "assistant", "content": p}} for p in pieces(text)]
    deltas.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    chunks = [chunk | {"choices": [delta]} for delta in deltas]
    if body.get("stream_options"):
        chunks.append(chunk | {"choices": [], "usage": completion("")["usage"]})
    return (*events(chunks), b"data: [DONE]\n\n")


def responses(body, text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    whole = {
        "id": f"resp_{zlib.crc32(text.encode())}",
        "object": "response",
        "status": "completed",
        "error": None,
        "output": [{"type": "message", "id": "m", "role": "assistant", "content": content}],
        "usage": {"input_tokens": 100, "output_tokens": 20},
    }
    if not body.get("stream"):
        return whole
    deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces(text)]
    return events([*deltas, {"type": "response.completed", "response": whole}], names=True)


def messages(body, text):
    whole = {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "model": body.get("model"),
        "content": [{"type": "text", "text": text}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 100, "output_tokens": 20},
    }
    if not body.get("stream"):
        return whole
    opening = whole | {"content": [], "usage": {"input_tokens": 100, "output_tokens": 1}}
    deltas = [{"type": "text_delta", "text": piece} for piece in pieces(text)]
    steps = [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": whole["usage"]},
        {"type": "message_stop"},
    ]
    return events(steps, names=True)


def gemini(text, is_stream):
    def reply(part, **more):
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": part}]}, **more}]}

    usage = {"promptTokenCount": 100, "candidatesTokenCount": 15, "thoughtsTokenCount": 5}
    last = reply("" if is_stream else text, finishReason="STOP") | {"usageMetadata": usage}
    return events([*map(reply, pieces(text)), last]) if is_stream else last


def ollama(body, text):
    def reply(part, **more):
        return {"model": body["model"], "message": {"role": "assistant", "content": part}, **more}

    end = {"done": True, "prompt_eval_count": 100, "eval_count": 20}
    if not body.get("stream", True):
        return reply(text, **end)
    lines = [*(reply(piece, done=False) for piece in pieces(text)), reply("", **end)]
    return tuple(json.dumps(line).encode() + b"\n" for line in lines)


def vector(text, size=64):
    """A bag of words, so that texts with words in common are near, and none are tied."""
    noise = random.Random(text)
    counts = [noise.random() / 10 for _ in range(size)]
    for word in re.findall(r"\w{4,}", text.lower()):
        counts[zlib.crc32(word.encode()) % size] += 1
    length = sum(count**2 for count in counts) ** 0.5 or 1
    return [round(count / length, 5) for count in counts]


def embeddings(body):
    texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
    data = [{"index": n, "embedding": vector(text)} for n, text in enumerate(texts)]
    return {"data": data, "model": body["model"], "usage": {"prompt_tokens": 10 * len(texts)}}


def answer(request, text, **options):
    """The reply that says `text`, in the protocol of the request's route."""
    path, body = request.path.partition("?")[0], request.json
    if path.endswith("/chat/completions"):
        reply = chat(body, text)
    elif path.endswith("/responses"):
        reply = responses(body, text)
    elif path.endswith(("/messages", "/invoke")):
        reply = messages(body, text)
    elif path.lower().endswith("generatecontent"):
        reply = gemini(text, ":stream" in path)
    elif path.endswith("/api/chat"):
        reply = ollama(body, text)
    elif path.endswith("/converse"):
        message = {"role": "assistant", "content": [{"text": text}]}
        usage = {"inputTokens": 100, "outputTokens": 20, "totalTokens": 120}
        reply = {"output": {"message": message}, "stopReason": "end_turn", "usage": usage}
    else:
        reply = embeddings(body)
    return Answer(reply, **options)


def varying(server, **options):
    """A script whose every reply differs, as a sampled model's do."""

    def script(request):
        server.counts["paid"] += 1
        return answer(request, f"reply number {server.counts['paid']}", **options)

    return script
