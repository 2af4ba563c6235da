"""A small RAG app: BM25 retrieval over a help centre, then an answer from what was found."""

import json
import re
import sqlite3
import threading
from functools import cache
from pathlib import Path
from typing import Any

import evalpipe as ep

PROMPT = """Answer the question in one short sentence, using only these passages.
If they do not hold the answer, say that you don't know.

{passages}

Question: {question}"""

COMMON = re.compile(r"a|an|are|be|can|do|does|for|how|i|in|is|it|my|of|on|the|to|wh(at|en|ere|ich)")
LOCK = threading.Lock()  # evalpipe calls `answer` from several threads


def words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.lower()) if not COMMON.fullmatch(word)]


@cache
def index(corpus: str) -> sqlite3.Connection:
    """A full-text index of a JSON Lines file of passages, each with an id, a title and a text."""
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.execute(
        "CREATE VIRTUAL TABLE passages USING fts5(id UNINDEXED, title, text, tokenize=porter)"
    )
    with Path(corpus).open(encoding="utf-8") as lines:
        db.executemany("INSERT INTO passages VALUES (:id, :title, :text)", map(json.loads, lines))
    return db


@ep.traces.span(kind="retriever")
def retrieve(question: str, corpus: str, top_k: int) -> list[dict[str, str]]:
    query = " OR ".join(f'"{word}"' for word in words(question)) or '""'
    sql = "SELECT id, text FROM passages WHERE passages MATCH ? ORDER BY bm25(passages) LIMIT ?"
    with LOCK:
        return [{"id": id, "text": text} for id, text in index(corpus).execute(sql, (query, top_k))]


def best_sentences(question: str, passages: list[dict[str, str]], count: int) -> str:
    """The sentences that have most of the question's words, going by their first five letters."""
    wanted = {word[:5] for word in words(question)}
    sentences = [s for passage in passages for s in re.split(r"(?<=[.!?]) ", passage["text"])]
    sentences.sort(key=lambda s: -len(wanted & {word[:5] for word in words(s)}))
    return " ".join(sentences[:count])


def answer(
    question: str, corpus: str, top_k: int = 3, sentences: int = 1, model: str | None = None
) -> dict[str, Any]:
    """With no model, the answer is sentences from the passages. With one, it is generated."""
    passages = retrieve(question, corpus, top_k)
    if model is None:
        text = best_sentences(question, passages, sentences)
    else:
        context = "\n\n".join(passage["text"] for passage in passages)
        text = ep.Model(model).complete(PROMPT.format(passages=context, question=question))
    return {"answer": text, "passages": passages}
