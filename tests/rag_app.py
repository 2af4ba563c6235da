"""A RAG app as people write them, on LangChain, Chroma and pydantic-settings, over XQuAD."""

import json
from collections import Counter

import protocols
from support import reference_data, verdict

SETTINGS = """
from functools import lru_cache
from pydantic_settings import BaseSettings, SettingsConfigDict

class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RAG_", env_file=".env", extra="ignore")
    chat_url: str
    embed_url: str
    chunk_size: int = 400
    top_k: int = 2

@lru_cache
def settings():
    return Settings()
"""
APP = """
import json
from pathlib import Path

from langchain_chroma import Chroma
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter

from settings import settings

embeddings = OpenAIEmbeddings(
    model="embed", base_url=settings().embed_url, api_key="none", check_embedding_ctx_length=False
)
store = Chroma(
    f"chunks{settings().chunk_size}",
    embeddings,
    persist_directory="index",
    collection_configuration={"hnsw": {"ef_search": 1000, "max_neighbors": 64}},
)
if not store.get(limit=1)["ids"]:
    passages = [json.loads(line) for line in Path("corpus.jsonl").read_text().splitlines()]
    splitter = RecursiveCharacterTextSplitter(chunk_size=settings().chunk_size, chunk_overlap=0)
    chunks = splitter.create_documents([p["text"] for p in passages], [{"id": p["id"]} for p in passages])
    store.add_documents(chunks, ids=[str(number) for number in range(len(chunks))])

prompt = ChatPromptTemplate.from_template("Use this:\\n{context}\\n\\nQuestion: {question}")
model = ChatOpenAI(model="chat", base_url=settings().chat_url, api_key="none", max_tokens=24)
chain = prompt | model | StrOutputParser()

def answer(question):
    found = store.similarity_search(question, k=settings().top_k)
    context = "\\n".join(document.page_content for document in found)
    text = chain.invoke({"context": context, "question": question})
    return {"answer": text.strip(), "ids": [document.metadata["id"] for document in found]}
"""
PRICES = {
    "chat": {"input": 2, "output": 8},
    "embed": {"input": 0.1, "output": 0},
    "grader": {"input": 1, "output": 3},
}


class RagApp:
    """The project, and a server that keeps its own bill and can give the same replies again."""

    def __init__(self, project, server, rows):
        self.project, self.server = project, server
        data = reference_data("xquad")
        self.questions = read(data / "questions.en.jsonl")[::15][: rows + 10]
        wanted = {id_ for row in self.questions for id_ in row["relevant_ids"]}
        project.write(
            "corpus.jsonl", [p for p in read(data / "corpus.en.jsonl") if p["id"] in wanted]
        )
        self.questions, self.spare = self.questions[:rows], self.questions[rows:]
        project.write("rows.jsonl", self.questions)
        project.write("settings.py", SETTINGS)
        project.write("app.py", APP)
        project.write(".env", f"RAG_CHAT_URL={server.url}/v1\nRAG_EMBED_URL={server.url}/v1\n")
        judge = {"prompt": "Is {output} the same as {expected}?", "choices": {"yes": 1, "no": 0}}
        project.spec(
            dataset="rows.jsonl",
            target="app:answer",
            judge="grader",
            models={name: server.model(name, price=price) for name, price in PRICES.items()},
            evaluators={
                "recall_at_k": {"inputs": {"retrieved_ids": "output.ids"}},
                "correct": {
                    "use": "classifier",
                    "params": judge,
                    "inputs": {"output": "output.answer"},
                },
            },
        )
        self.bill = 0.0
        self.given = {}
        self.repeats = False
        server.script = self.reply

    def reply(self, request):
        model = request.json["model"]
        if not self.repeats:
            number = len(self.given)
            text = verdict(["yes", "no"][number % 2]) if model == "grader" else f"Reply {number}."
            answer = self.given[request.body] = protocols.answer(request, text, delay=0.01)
            if model == "chat":  # so that no two rows use the same
                answer.body["usage"] = {
                    "prompt_tokens": len(request.prompt),
                    "completion_tokens": 7,
                }
        usage, price = self.given[request.body].body["usage"], PRICES[model]
        tokens = usage["prompt_tokens"], usage.get("completion_tokens", 0)
        self.bill += (tokens[0] * price["input"] + tokens[1] * price["output"]) / 1e6
        return self.given[request.body]

    def paid(self, *arguments):
        """Run the spec, and give the requests that each model received."""
        self.bill = 0.0
        self.last = self.project.run(*arguments)
        self.received = self.server.take()
        assert self.last.run["requests"]["sent"] == len(self.received)
        return Counter(request.json["model"] for request in self.received)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
