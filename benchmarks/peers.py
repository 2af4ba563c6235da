"""The same job in each peer, through its public API: peers.py PEER JOB ROWS.jsonl [CONCURRENCY].

JOB is `code` (exact match), `judge`, or `claude` (the judge in Anthropic's protocol). It runs in
the peer's own environment, and prints how many rows were scored and the mean scores.
`litellm`, `aiohttp` and `talk` are bare loops that mark the floors.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

MODEL, CLAUDE = "gpt-6-luna", "claude-haiku-5-5"
PROMPT = "Is the answer correct?\nQuestion: {input}\nReference: {expected}\nAnswer: {output}"
VERDICT = {
    "type": "object",
    "properties": {"explanation": {"type": "string"}, "label": {"enum": ["correct", "incorrect"]}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}


def phoenix(job, rows, concurrency):
    import pandas as pd
    from phoenix import evals
    from phoenix.evals.metrics import exact_match

    frame = pd.DataFrame(rows)
    if job == "code":
        scored = evals.evaluate_dataframe(frame, [exact_match], hide_tqdm_bar=True)[
            "exact_match_score"
        ]
    else:
        provider, model = ("anthropic", CLAUDE) if job == "claude" else ("openai", MODEL)
        llm = evals.LLM(provider=provider, model=model, initial_per_second_request_rate=1e5)
        judge = evals.create_classifier("verdict", PROMPT, llm, {"correct": 1, "incorrect": 0})
        work = evals.async_evaluate_dataframe(frame, [judge], concurrency, hide_tqdm_bar=True)
        scored = asyncio.run(work)["verdict_score"]
    return [[score["score"] for score in scored.dropna()]]


def pydantic_evals(job, rows, concurrency):
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import EqualsExpected

    async def recorded(row):
        return row["output"]

    cases = [Case(inputs=row, expected_output=row["expected"]) for row in rows]
    dataset = Dataset(name="qa", cases=cases, evaluators=[EqualsExpected()])
    report = dataset.evaluate_sync(recorded, progress=False)
    return [[result.value for case in report.cases for result in case.assertions.values()]]


def inspect(job, rows, concurrency):
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput
    from inspect_ai.scorer import model_graded_fact
    from inspect_ai.solver import solver

    @solver
    def recorded():
        async def solve(state, generate):
            state.output = ModelOutput.from_content("recorded", state.metadata["output"])
            return state

        return solve

    samples = [Sample(row["input"], target=row["expected"], metadata=row) for row in rows]
    (log,) = inspect_ai.eval(
        inspect_ai.Task(samples, solver=recorded(), scorer=model_graded_fact()),
        model=f"openai/{MODEL}",
        model_args={"responses_api": False},
        display="none",
        log_dir=tempfile.mkdtemp(dir="."),
    )
    return log.results.completed_samples  # its judge takes no schema, so its verdicts are its own


def references(job, rows, concurrency):
    """rouge-score and sacreBLEU, a row at a time."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import BLEU, CHRF

    rouge, others = (
        RougeScorer(["rouge1", "rouge2", "rougeL"]),
        (BLEU(effective_order=True), CHRF()),
    )
    lines = [
        [score.fmeasure for score in rouge.score(row["expected"], row["output"]).values()]
        + [each.sentence_score(row["output"], [row["expected"]]).score / 100 for each in others]
        for row in rows
    ]
    return list(zip(*lines, strict=True))


async def drain(call, rows, concurrency):
    pending = iter(rows)

    async def worker():
        scores = []
        for row in pending:
            messages = [{"role": "user", "content": PROMPT.format(**row)}]
            reply = await call({"model": MODEL, "messages": messages, "response_format": FORMAT})
            scores.append(json.loads(reply)["label"] == "correct")
        return scores

    parts = await asyncio.gather(*(worker() for _ in range(concurrency)))
    return [[score for part in parts for score in part]]


def litellm(job, rows, concurrency):
    from litellm import acompletion

    async def call(request):
        return (await acompletion(**request)).choices[0].message.content

    return asyncio.run(drain(call, rows, concurrency))


def aiohttp(job, rows, concurrency):
    """With no CONCURRENCY, it is the ideal client for a limit of 100 a second that it knows."""
    from aiohttp import ClientSession, TCPConnector

    url, turns = os.environ["OPENAI_BASE_URL"] + "/chat/completions", iter(range(-95, len(rows)))

    async def run():
        began = asyncio.get_running_loop().time()
        async with ClientSession(connector=TCPConnector(limit=0)) as session:

            async def call(request):
                if not concurrency:
                    await asyncio.sleep(
                        began + next(turns) / 100 - asyncio.get_running_loop().time()
                    )
                while (reply := await session.post(url, json=request)).status != 200:
                    await asyncio.sleep(0.05)
                return (await reply.json())["choices"][0]["message"]["content"]

            return await drain(call, rows, concurrency or len(rows))

    return asyncio.run(run())


def talk(job, rows, concurrency):
    """A bare loop that holds each row's scripted conversation."""
    from aiohttp import ClientSession, TCPConnector

    url, pending = os.environ["OPENAI_BASE_URL"] + "/chat/completions", iter(rows)

    async def worker(session):
        done = 0
        for row in pending:
            messages = []
            for turn in row["turns"]:
                messages.append({"role": "user", "content": turn})
                reply = await session.post(url, json={"model": MODEL, "messages": messages})
                messages.append((await reply.json())["choices"][0]["message"])
            done += 1
        return done

    async def run():
        async with ClientSession(connector=TCPConnector(limit=0)) as session:
            return sum(await asyncio.gather(*(worker(session) for _ in range(concurrency))))

    return asyncio.run(run())


if __name__ == "__main__":
    peer, job, path, *rest = sys.argv[1:]
    assert "//127.0.0.1:" in os.environ["OPENAI_BASE_URL"], "point OPENAI_BASE_URL at provider.py"
    with Path(path).open(encoding="utf-8") as lines:
        data = [json.loads(line) for line in lines]
    found = globals()[peer](job, data, int(rest[0]) if rest else None)
    if isinstance(found, int):
        print(json.dumps({"scored": found}))
    else:
        print(json.dumps({"scored": len(found[0]), "means": [sum(s) / len(s) for s in found]}))
