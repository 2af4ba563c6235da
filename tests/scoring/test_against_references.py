"""Each metric against the library that defines it, on seeded random inputs."""

import random
import re

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sklearn import metrics

import evalpipe as ep
from evalpipe.core.values import composed
from evalpipe.evaluators.text.words import bleu_tokenizer, rouge_words, spaced

WORDS = "the The cats cat running runs a of dog's 3.5 1,000 5-6 e.g. U.S. (x) &amp; -- . , ! 5. .5 well-known skies dying".split()  # noqa: SIM905
OTHER_SCRIPTS = ["火车", "八点", "出发。", "é", "नमस्ते", "😀", "a\u00a0b", "<skipped>", "x-\ny"]


def rows_of(seed, words=WORDS, references=(1, 3)):
    rng = random.Random(seed)

    def text(least):
        return rng.choice([" ", "  ", "\n"]).join(
            rng.choices(words[: rng.choice([4, 99])], k=rng.randint(least, 14))
        )

    return [
        {"output": text(0), "expected": [f"{text(1)} x" for _ in range(rng.randint(*references))]}
        for _ in range(150)
    ]


def scores(rows, name, **params):
    return list(ep.evaluate(rows, [ep.builtin(name, **params)], save=False).scores["score"])


def value(rows, name, **params):
    return ep.evaluate(rows, [ep.builtin(name, **params)], save=False).metrics[name]["value"]


@pytest.mark.parametrize("stem", [False, True])
@pytest.mark.parametrize("name", ["rouge1", "rouge2", "rougeL"])
def test_rouge(name, stem):
    rows, scorer = rows_of(1), RougeScorer([name], use_stemmer=stem)
    wanted = [scorer.score_multi(row["expected"], row["output"])[name].fmeasure for row in rows]
    assert scores(rows, name, stem=stem) == pytest.approx(wanted)


@pytest.mark.parametrize("tokenize", ["13a", "intl", "zh", "char", "none"])
def test_bleu(tokenize):
    rows = rows_of(2, WORDS + OTHER_SCRIPTS)
    wanted = [
        sacrebleu.sentence_bleu(r["output"], r["expected"], tokenize=tokenize).score / 100
        for r in rows
    ]
    assert scores(rows, "bleu", tokenize=tokenize) == pytest.approx(wanted)


def test_chrf():
    rows = rows_of(3, WORDS + OTHER_SCRIPTS)
    wanted = [sacrebleu.sentence_chrf(row["output"], row["expected"]).score / 100 for row in rows]
    assert scores(rows, "chrf") == pytest.approx(wanted)


@pytest.mark.parametrize("references", [1, 2])
def test_corpus_metrics(references):
    rows = rows_of(4, references=(references, references))
    texts = (
        [row["output"] for row in rows],
        list(zip(*(row["expected"] for row in rows), strict=True)),
    )
    assert value(rows, "corpus_bleu") == pytest.approx(sacrebleu.corpus_bleu(*texts).score / 100)
    assert value(rows, "corpus_chrf") == pytest.approx(sacrebleu.corpus_chrf(*texts).score / 100)


def test_long_texts():
    rng = random.Random(5)
    rows = [
        {key: " ".join(rng.choices(WORDS, k=size)) for key in ("output", "expected")}
        for size in (9000, 3, 12000)
    ]
    assert scores(rows, "chrf") == pytest.approx(
        [sacrebleu.sentence_chrf(r["output"], [r["expected"]]).score / 100 for r in rows]
    )


def test_levenshtein():
    from nltk import edit_distance

    rows = rows_of(6)[:40]
    wanted = [min(edit_distance(row["output"], text) for text in row["expected"]) for row in rows]
    assert scores(rows, "levenshtein") == wanted


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", "binary"])
def test_precision_recall_f1(average, beta):
    rng, labels = random.Random(7), "ab" if average == "binary" else "abcd"
    output, expected = rng.choices(labels[::-1][:3], k=60), rng.choices(labels[:3], k=60)
    positive = {"pos_label": "a"} if average == "binary" else {}
    wanted = metrics.precision_recall_fscore_support(
        expected, output, beta=beta, average=average, zero_division=0, **positive
    )[:3]
    counter = ep.builtin(
        "precision_recall_f1",
        name="m",
        average=average,
        beta=beta,
        positive_label=positive.get("pos_label"),
    )
    whole = ep.evaluate({"output": output, "expected": expected}, [counter]).metrics
    in_a_row = ep.evaluate([{"output": output, "expected": expected}], [counter]).metrics
    assert list(whole) == ["m_precision", "m_recall", "m_f1"]
    assert [m["value"] for m in whole.values()] == pytest.approx(wanted)
    assert [m["mean"] for m in in_a_row.values()] == pytest.approx(wanted)


@pytest.mark.parametrize("k", [None, 3])
def test_ndcg_and_average_precision(k):
    rng, rows = random.Random(8), []
    for _ in range(40):
        grades = {f"d{n}": rng.choice([0, 0, 1, 3]) for n in range(8)} | {"d0": 1}
        rows.append({"retrieved_ids": rng.sample(list(grades), 8), "relevant_ids": grades})
    truths, order = (
        [[row["relevant_ids"][d] for d in row["retrieved_ids"]] for row in rows],
        list(range(8, 0, -1)),
    )
    assert scores(rows, "ndcg", k=k) == pytest.approx(
        [metrics.ndcg_score([truth], [order], k=k) for truth in truths]
    )
    wanted = [
        metrics.average_precision_score([grade > 0 for grade in truth], order) for truth in truths
    ]
    assert scores(rows, "average_precision") == pytest.approx(wanted)


def test_numeric_match_reads_any_formatted_number():
    rng = random.Random(9)
    numbers = [round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 9), 2) for _ in range(200)]
    rows = [
        {"output": re.sub("^(-?)", r"From 3-4 items: \1$", f"{n:,.2f}."), "expected": n}
        for n in numbers
    ]
    assert set(scores(rows, "numeric_match")) == {1}


@given(st.lists(st.sampled_from([*"火车八かカ，。 a1.-É\n", "ก้", "か\u3099"])).map("".join))
def test_runs_of_han_and_kana_give_the_same_words_as_single_characters(text):
    assert rouge_words(text) == rouge_words(spaced(composed(text)))
    unbroken = text.rstrip().replace("-\n", "")
    assert bleu_tokenizer("auto")(text) == bleu_tokenizer("13a")(
        spaced(unbroken).replace("\n", " ")
    )
