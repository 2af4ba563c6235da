"""`make bench`: each job beside its fastest peers. It checks that they agree, and prints ratios."""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import app, wide
from benchmarks.harness import Timing, evalpipe, peer, provider, timed
from benchmarks.peers import CLAUDE, MODEL, PROMPT
from benchmarks.rows import write_chinese_rows, write_rows

JUDGE = {
    "use": "classifier",
    "params": {"prompt": PROMPT, "choices": {"correct": 1, "incorrect": 0}},
}
SDK_APP = f"""
import json, sys
from concurrent.futures import ThreadPoolExecutor
import openai

client = openai.OpenAI()

def answer(question):
    messages = [dict(role="user", content=question)]
    return client.chat.completions.create(model="{MODEL}", messages=messages).choices[0].message.content

if __name__ == "__main__":
    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(answer, (json.loads(line)["input"] for line in open(sys.argv[1]))))
    print(json.dumps(dict(scored=len(answers))))
"""
repeats = 3


def middle(measure: Callable[[], Timing]) -> Timing:
    timings = [measure() for _ in range(repeats)]
    seconds = statistics.median_low(timing.seconds for timing in timings)
    return next(timing for timing in timings if timing.seconds == seconds)


def spec(rows: int, evaluators: object, **keys: object) -> Path:
    data = write_rows(Path("rows.jsonl"), rows)
    Path("spec.yaml").write_text(
        json.dumps({"dataset": str(data), "evaluators": evaluators} | keys)
    )
    return data


def model(name: str = MODEL, **settings: object) -> dict:
    return {"name": f"openai/{name}", "version": 1} | settings


def ours(url: str, *overrides: str, cold: bool = True) -> Timing:
    return evalpipe(url, "run", "spec.yaml", "--json", *overrides, cold=cold)


def fresh(measure: Callable[[str], Timing], **behaviour: object) -> Timing:
    """The middle of several timings, each against a provider of its own."""

    def once() -> Timing:
        with provider(**behaviour) as url:
            return measure(url)

    return middle(once)


def report(job: str, own: Timing, others: dict[str, Timing]) -> None:
    metrics = list(json.loads(own.out)["runs"][0]["metrics"].values())
    print(
        f"{job}\n  {'evalpipe':<16}{own.seconds:7.2f} s  {own.megabytes:4.0f} MB  {own.served or ''}"
    )
    for name, other in others.items():
        theirs = json.loads(other.out)
        if "scored" in theirs:
            assert theirs["scored"] == metrics[0]["scored"], (
                f"{name} scored {theirs['scored']} rows"
            )
        for figures, mean in zip(metrics, theirs.get("means", ()), strict=False):
            assert math.isclose(figures["mean"], mean), f"{name} has {mean}, not {figures['mean']}"
        ratio = other.seconds / own.seconds
        told = (
            f"evalpipe is {ratio:.1f}× as fast"
            if ratio > 1.2
            else f"evalpipe takes {1 / ratio:.2f}×"
        )
        print(f"  {name:<16}{other.seconds:7.2f} s  {other.megabytes:4.0f} MB  {told}", flush=True)


def judged() -> None:
    data = spec(10_000, {"verdict": JUDGE}, judge=model(concurrency=256))
    with provider(latency=0.05) as url:
        others = {
            name: middle(lambda n=name: peer(url, n, "judge", data, 256))
            for name in ("phoenix", "aiohttp")
        }
        own_server = ("judge.name=hosted_vllm/own", f"judge.api_base='{url}'")
        at_own = middle(lambda: ours(url, *own_server))
        report("10,000 judged rows, at one's own endpoint", at_own, others)
        report("The same under a hosted model's name", middle(lambda: ours(url)), others)
        again = middle(lambda: ours(url, cold=False))
        assert not again.served.get("requests")
        report("The same, run again", again, {"phoenix": others["phoenix"]})
        with_params = middle(lambda: ours(url, "judge.params.max_tokens=500"))
        report("The same with params to translate", with_params, {"phoenix": others["phoenix"]})


def judged_by_claude() -> None:
    judge = model(concurrency=256) | {"name": f"anthropic/{CLAUDE}"}
    data = spec(10_000, {"verdict": JUDGE}, judge=judge)
    phoenix = fresh(lambda url: peer(url, "phoenix", "claude", data, 256), latency=0.05)
    own = fresh(ours, latency=0.05)
    report("10,000 judged rows, Anthropic's protocol", own, {"phoenix": phoenix})


def through_litellm() -> None:
    data = spec(10_000, {"verdict": JUDGE}, judge=model(concurrency=256, transport="litellm"))
    bare = fresh(lambda url: peer(url, "litellm", "judge", data, 256), latency=0.05)
    report("10,000 judged rows, through litellm", fresh(ours, latency=0.05), {"litellm": bare})


def rate_limited() -> None:
    data, limited = (
        spec(1000, {"verdict": JUDGE}, judge=model()),
        {"latency": 1, "spread": 0.5, "rps": 100},
    )
    others = {
        name: fresh(lambda url, n=name: peer(url, n, "judge", data), text="GRADE: C", **limited)
        for name in ("inspect", "aiohttp")
    }
    report("1,000 judged rows, default settings, 100 a second", fresh(ours, **limited), others)


def failing() -> None:
    spec(300, {"verdict": JUDGE}, judge=model())
    report(
        "300 judged rows, a fifth of the replies failing", fresh(ours, latency=0.2, fail=0.2), {}
    )


def exact_match() -> None:
    data = spec(100_000, ["exact_match"])
    Path("own.py").write_text("def same(output, expected):\n    return output == expected\n")
    others = {
        name: fresh(lambda url, n=name: peer(url, n, "code", data))
        for name in ("phoenix", "pydantic_evals")
    }
    report("Exact match, 100,000 rows", fresh(ours), others)
    report(
        "The same as a function of one's own",
        fresh(lambda url: ours(url, "evaluators=own:same")),
        others,
    )


def text_metrics() -> None:
    data = spec(100_000, ["rouge1", "rouge2", "rougeL", "bleu", "chrf"])
    libraries = fresh(lambda url: peer(url, "references", "code", data))
    english = fresh(ours)
    report("ROUGE-1, -2, -L, BLEU and chrF, 100,000 rows", english, {"references": libraries})
    write_chinese_rows(data, 100_000)
    report("The same on 100 Chinese characters a text", fresh(ours), {})
    print(f"  {'in English':<16}{english.seconds:7.2f} s")


def sdk_app() -> None:
    models = {"app": model()}
    data = spec(3000, ["exact_match"], target="app:answer", models=models)
    Path("app.py").write_text(SDK_APP)
    with provider(latency=0.2) as url:
        bare = middle(lambda: timed([sys.executable, "app.py", data], url))
        own = middle(lambda: ours(url, "execution.n_jobs=64"))
        report("An app on the openai SDK, 3,000 rows", own, {"a thread pool": bare})
        again = middle(lambda: ours(url, "execution.n_jobs=64", cold=False))
        assert not again.served.get("requests")
        report("The same, run again", again, {"a thread pool": bare})


def pipelined() -> None:
    models = {name: model(name, concurrency=32) for name in ("app", "first", "second")}
    judges = {
        name: JUDGE | {"params": JUDGE["params"] | {"model": name}} for name in ("first", "second")
    }
    spec(2000, judges, models=models, model="app", target={"prompt": "{input}"})
    tail = {"latency": 0.15, "spread": 1}
    alone = fresh(lambda url: ours(url, "evaluators=exact_match"), **tail)
    report(
        "A target and two judges, long-tailed latency",
        fresh(ours, **tail),
        {"the target alone": alone},
    )


def conversations() -> None:
    evaluators = {"contains": {"params": {"expected": "reply"}}}
    keys = {"target": {"prompt": "{input}"}, "conversation": {"turns": "turns"}}
    for count in (1000, 4000):
        data = spec(count, evaluators, model=model(concurrency=256), **keys)
        rows = map(json.loads, data.read_text().splitlines())
        scripts = ({"turns": [f"{row['input']} ({n})" for n in range(10)]} for row in rows)
        data.write_text("".join(json.dumps(script) + "\n" for script in scripts))
        bare = fresh(lambda url, d=data: peer(url, "talk", "talk", d, 256), latency=0.05)
        own = fresh(ours, latency=0.05)
        assert own.served["requests"] == bare.served["requests"] == 10 * count
        report(f"{count:,} conversations of 10 turns", own, {"a bare loop": bare})


JOBS = {
    job.__name__: job
    for job in (
        judged,
        judged_by_claude,
        through_litellm,
        rate_limited,
        failing,
        exact_match,
        text_metrics,
        sdk_app,
        pipelined,
        conversations,
    )
} | {"app": app.main}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", help=f"{', '.join(JOBS)}; or wide, for every feature by size"
    )
    parser.add_argument("--repeats", type=int, default=repeats, help="the middle timing counts")
    options = parser.parse_args()
    repeats = options.repeats
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in options.jobs or JOBS:
            (JOBS | {"wide": wide.main})[name]()
