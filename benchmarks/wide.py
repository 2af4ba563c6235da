"""`make bench ARGS=wide`: every feature through the command, by size, on inputs of other shapes."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Timing, evalpipe, provider, timed
from benchmarks.peers import CLAUDE
from benchmarks.rows import write_rows

SIZES = [int(size) for size in os.environ.get("SIZES", "100,10000,100000,1000000").split(",")]
APP = """
def answer(question, size=0):
    return {"answer": question + "x" * size, "passages": [{"id": str(n)} for n in range(3)]}

def same(output, expected):
    return output == expected
"""
API = """
import evalpipe as ep, pandas as pd
ep.evaluate({}, ["exact_match"]).to_pandas()
"""
REPLAY = """
import sys, evalpipe as ep
model = {"name": "hosted_vllm/m", "api_base": sys.argv[1], "version": 1}
ep.evaluate("rows.parquet", ["exact_match"], prompt="{input}", model=model)
"""
TARGET = [
    "target=app:answer",
    "target.version=1",
    "evaluators.contains.inputs.output=output.answer",
    "evaluators.mrr.inputs={retrieved_ids:'output.passages[*].id',relevant_ids:score}",
]


def write_inputs(size: int) -> None:
    import pandas as pd

    frame = pd.read_json(write_rows(Path("rows.jsonl"), size, seed=1), lines=True)
    rng = random.Random(1)
    frame["score"], frame["human"] = (rng.choices([0, 1], k=size) for _ in range(2))
    frame["topic"] = rng.choices("abcdefgh", k=size)
    frame.to_parquet("rows.parquet", row_group_size=50_000)
    frame.to_csv("rows.csv", index=False)
    if size <= 100_000:
        frame.to_excel("rows.xlsx", index=False)
        to_han = str.maketrans("etaoinshrdlucmfw", "火车八点出发到达北京上海时间票站", " ")
        frame.assign(
            **{name: frame[name].str.translate(to_han) for name in ("output", "expected")}
        ).to_parquet("han.parquet")
        write_spans(size)
        turns = frame["input"].map(lambda text: [f"{text} {n}" for n in range(10)])
        frame.assign(turns=turns).head(size // 10).to_parquet("talks.parquet")
        text = frame["expected"] + ". The answer was compared with the reference."
        frame.assign(text=text).to_parquet("documents.parquet")
        labels = {"row_id": range(1, size + 1), "label": frame["human"]}
        pd.DataFrame(labels).head(size // 10).to_csv("labels.csv", index=False)


def write_spans(size: int) -> None:
    said = {
        "gen_ai.prompt.0.content": "A question " * 20,
        "gen_ai.completion.0.content": "A reply " * 20,
    }
    attributes = [{"key": key, "value": {"stringValue": text}} for key, text in said.items()]
    with Path("spans.jsonl").open("w") as file:
        for trace in range(1, size // 10 + 1):
            ids = [f"{trace * 10 + n:016x}" for n in range(10)]
            spans = [
                {"traceId": f"{trace:032x}", "spanId": own, "parentSpanId": parent, "name": "step"}
                | {"startTimeUnixNano": str(10**18 + trace), "attributes": attributes}
                for own, parent in zip(ids, ["", *ids], strict=False)
            ]
            file.write(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}) + "\n")


def measure(url: str, size: int) -> dict[str, Timing]:
    def run(*arguments: str, cold: bool = False) -> Timing:
        return evalpipe(url, "run", *arguments, cold=cold)

    found = {
        "JSON Lines, exact match": run("rows.jsonl", "evaluators=exact_match", cold=True),
        "CSV, exact match by slice": run("rows.csv", "evaluators=exact_match", "group_by=topic"),
        "A file, to_pandas": timed([sys.executable, "-c", API.format("'rows.parquet'")], url),
        "A DataFrame, to_pandas": timed(
            [sys.executable, "-c", API.format("pd.read_parquet('rows.parquet')")], url
        ),
        "Own function": run("rows.parquet", "evaluators=app:same"),
        "Target with nested outputs": run("rows.parquet", *TARGET),
        "The same, cached": run("rows.parquet", *TARGET),
        "The same, plan": evalpipe(url, "plan", "rows.parquet", *TARGET),
        "Ten trials of a tenth": run(
            "rows.parquet", *TARGET, "n_trials=10", f"dataset.limit={size // 10}"
        ),
        "Corpus BLEU": run("rows.parquet", "evaluators=corpus_bleu"),
    }
    for name in ("score", "human"):
        run("rows.parquet", f"evaluators.recorded.inputs.score={name}", f"name={name}")
    found |= {
        "compare": evalpipe(url, "compare", "score", "human"),
        "calibrate": evalpipe(url, "calibrate", "score", "recorded", "--labels", "human"),
        "baseline": evalpipe(url, "baseline", "score", "baseline.json"),
        "show": evalpipe(url, "show", "score"),
        "export to CSV": evalpipe(url, "export", "score", "export.csv"),
        "datasets create": evalpipe(url, "datasets", "create", "rows", "rows.csv"),
    }
    if size <= 100_000:
        found |= {
            "xlsx, exact match": run("rows.xlsx", "evaluators=exact_match"),
            "Chinese, five text metrics": run(
                "han.parquet", "evaluators=[rouge1,rouge2,rougeL,bleu,chrf]"
            ),
            "A sweep of 12 runs": run(
                "rows.parquet",
                "evaluators.numeric_match.inputs={output:input,expected:score}",
                "evaluators.numeric_match.params.tolerance=range(12)",
            ),
            "50 kB outputs, a fifth of the rows": run(
                "rows.parquet", *TARGET, "target.params.size=50000", f"dataset.limit={size // 5}"
            ),
            "The same outputs, cached": run(
                "rows.parquet", *TARGET, "target.params.size=50000", f"dataset.limit={size // 5}"
            ),
            "An evaluator that reads another": run(
                "rows.parquet",
                "evaluators=[token_f1,recorded]",
                "evaluators.recorded.inputs.score=scores.token_f1.score",
            ),
            "labels import, for a tenth": evalpipe(
                url, "labels", "import", "score", "labels.csv", "--name", "team"
            ),
            "calibrate on those": evalpipe(
                url, "calibrate", "score", "recorded", "--labels", "team"
            ),
            "traces import": evalpipe(url, "traces", "import", "spans.jsonl"),
            "traces list, filtered": evalpipe(
                url, "traces", "list", "--source", "imported", "--contains", "reply"
            ),
        }
        found |= measure_requests(url, size)
        found["A prompt through a batch API"] = measure_batch()
    return found


def measure_requests(url: str, size: int) -> dict[str, Timing]:
    """The features that send a request for each row, to a provider that answers at once."""

    def run(*arguments: str) -> Timing:
        return evalpipe(url, "run", *arguments, "evaluators.exact_match.use=exact_match")

    model = ["model.name=hosted_vllm/m", f"model.api_base={url}", "model.version=1"]
    prompt = [*model, "target.prompt={input}"]
    service = [f"target.http.url={url}", "target.http.stream.text=text"]
    service.append("target.http.body={stream:words,input:'{input}'}")
    writer = ["--model", "hosted_vllm/m", "--api-base", url, "--rows", size]
    return {
        "A prompt": run("rows.parquet", *prompt),
        "The same, replayed": run("rows.parquet", *prompt),
        "The same, replayed from Python": timed([sys.executable, "-c", REPLAY, url], url),
        "A service that streams 20 pieces": run("rows.parquet", *service),
        "A tenth as conversations of 10 turns": run(
            "talks.parquet", *prompt, "conversation.turns=turns"
        ),
        "The conversations, replayed": run("talks.parquet", *prompt, "conversation.turns=turns"),
        "A test set from documents": evalpipe(
            url, "datasets", "create", "faq", "--from-documents", "documents.parquet", *writer
        ),
    }


def measure_batch() -> Timing:
    """The batch has ended by the first poll, which comes after a second."""
    model = [f"model.name=anthropic/{CLAUDE}", "model.batch=true", "target.prompt={input}"]
    with provider("batch_apis") as url:
        return evalpipe(url, "run", "rows.parquet", *model, "evaluators=exact_match")


def main() -> None:
    Path("app.py").write_text(APP)
    columns = []
    with provider() as url:
        for size in SIZES:
            # In a process of its own: a child's peak memory counts its parent's at the fork.
            script = f"from benchmarks.wide import write_inputs; write_inputs({size})"
            here = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
            subprocess.run([sys.executable, "-c", script], env=here, check=True)
            columns.append(measure(url, size))
    print(f"| Rows | {' | '.join(f'{size:,}' for size in SIZES)} |")
    print("| --- " * (len(SIZES) + 1) + "|")
    for name in columns[0]:
        cells = (
            f"{c[name].seconds:.1f} s, {c[name].megabytes:.0f} MB" if name in c else ""
            for c in columns
        )
        print(f"| {name} | {' | '.join(cells)} |")
