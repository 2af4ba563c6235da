"""Metrics of how much of a reference's wording an output has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalpipe.core.values import as_text
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text import words
from evalpipe.evaluators.text.ngrams import Counts, Tokens, shared, totals

family = Family("overlap")

Scores = list[float | None]
Values = NDArray[np.float64]
Splitter = Callable[[str], list[str]]

_BLEU_ORDERS = (1, 2, 3, 4)
_CHRF_ORDERS = (1, 2, 3, 4, 5, 6)


@dataclass(frozen=True)
class _Pairs:
    """Each output beside each of its references: output, reference, output, reference, ..."""

    texts: tuple[str, ...]
    rows: Counts

    @classmethod
    def of(cls, output: list[str], expected: list[Any]) -> "_Pairs":
        texts: list[str] = []
        rows = []
        for row, (text, cell) in enumerate(zip(output, expected, strict=True)):
            for reference in words.references(cell):
                texts += (text, reference if type(reference) is str else as_text(reference))
                rows.append(row)
        return cls(tuple(texts), np.array(rows, np.int64))

    def count(self, tokens: Tokens, orders: Sequence[int]) -> tuple[Counts, Counts, Counts]:
        """For each pair and order: the n-grams in the output, in the reference, and in both."""
        matches = shared(tokens, np.full(len(self.rows), 2), orders)
        return totals(tokens.lengths[::2], orders), totals(tokens.lengths[1::2], orders), matches

    def best(self, scores: Values) -> Counts:
        """For each row that has references, the first of its pairs with the highest score."""
        order = np.lexsort((-scores, self.rows))
        return order[np.flatnonzero(np.diff(self.rows, prepend=-1))]

    def by_row(self, scores: Values, size: int) -> Scores:
        best = self.best(scores)
        found = np.full(size, None, object)
        found[self.rows[best]] = scores[best]
        return list(found.tolist())


@lru_cache(2)
def _split(texts: tuple[str, ...], splitter: Splitter) -> tuple[list[list[str]], Tokens]:
    """Remembered, since the ROUGE metrics of a run see the same batch one after another."""
    split = list(map(splitter, texts))
    return split, Tokens.of_words(split)


def _f1(in_output: Counts, in_reference: Counts, in_both: Counts) -> Values:
    return np.ravel(2 * in_both / np.maximum(in_output + in_reference, 1))


def _ngram_f1(output: list[str], expected: list[Any], splitter: Splitter, order: int) -> Scores:
    pairs = _Pairs.of(output, expected)
    _, tokens = _split(pairs.texts, splitter)
    return pairs.by_row(_f1(*pairs.count(tokens, [order])), len(output))


def _rouge_splitter(stem: bool) -> Splitter:
    return words.stemmed_words if stem else words.rouge_words


@family.metric("batch")
def token_f1(output: list[str], expected: list[Any]) -> Scores:
    """F1 of the words shared with the best reference, after SQuAD's normalisation."""
    return _ngram_f1(output, expected, words.squad_words, 1)


@family.metric("batch")
def rouge1(output: list[str], expected: list[Any], *, stem: bool = False) -> Scores:
    """ROUGE-1: F1 of the words shared with the best reference. `stem` applies Porter's stemmer."""
    return _ngram_f1(output, expected, _rouge_splitter(stem), 1)


@family.metric("batch")
def rouge2(output: list[str], expected: list[Any], *, stem: bool = False) -> Scores:
    """ROUGE-2: F1 of the word pairs shared with the best reference. A one-word text scores 0."""
    return _ngram_f1(output, expected, _rouge_splitter(stem), 2)


@family.metric("batch")
def rougeL(output: list[str], expected: list[Any], *, stem: bool = False) -> Scores:
    """ROUGE-L: F1 of the longest common subsequence of words with the best reference."""
    from rapidfuzz.distance.LCSseq import similarity

    pairs = _Pairs.of(output, expected)
    split, tokens = _split(pairs.texts, _rouge_splitter(stem))
    common = np.fromiter(map(similarity, split[::2], split[1::2]), np.int64, len(pairs.rows))
    return pairs.by_row(_f1(tokens.lengths[::2], tokens.lengths[1::2], common), len(output))


def _bleu_statistics(output: list[str], expected: list[Any], tokenize: words.Tokenizer) -> Counts:
    """Per row: the two lengths, then the matching and the total n-grams of each order."""
    groups = [[text, *words.references(cell)] for text, cell in zip(output, expected, strict=True)]
    split = words.bleu_tokenizer(tokenize)
    sizes = np.array(list(map(len, groups)), np.int64)
    tokens = Tokens.of_words([split(as_text(text)) for group in groups for text in group])
    firsts = np.cumsum(sizes) - sizes
    own = tokens.lengths[firsts]
    # The reference nearest in length counts; of two as near, the shorter.
    nearness = np.abs(tokens.lengths - np.repeat(own, sizes)) << 32 | tokens.lengths
    nearness[firsts] = np.iinfo(np.int64).max
    nearest = np.minimum.reduceat(nearness, firsts) & 0xFFFFFFFF
    counts = [shared(tokens, sizes, _BLEU_ORDERS), totals(own, _BLEU_ORDERS)]
    return np.column_stack([own, nearest, *counts]) * (sizes > 1)[:, None]


def _bleu(statistics: Any, effective_order: bool = False) -> Values:
    """With exponential smoothing. `effective_order` leaves out orders longer than the output."""
    length, wanted = statistics[..., 0], statistics[..., 1]
    matches, total = statistics[..., 2:6], statistics[..., 6:]
    smoothed = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0, axis=-1))
    logs = np.log(smoothed / np.maximum(total, 1)) * (total > 0)
    orders = (total > 0).sum(axis=-1)
    brevity = np.minimum(0, 1 - wanted / np.maximum(length, 1))
    counts = (matches[..., 0] > 0) & (effective_order | (orders == 4))
    return np.asarray(np.exp(brevity + logs.sum(axis=-1) / np.maximum(orders, 1)) * counts)


@family.metric("batch")
def bleu(output: list[str], expected: list[Any], *, tokenize: words.Tokenizer = "auto") -> Scores:
    """Sentence BLEU against all references, as sacreBLEU's, from 0 to 1.

    `tokenize` is one of sacreBLEU's; `auto` is 13a with Chinese, Japanese and Thai by character.
    """
    statistics = _bleu_statistics(output, expected, tokenize)
    scores = _bleu(statistics, effective_order=True).astype(object)
    scores[statistics[:, 1] == 0] = None
    return list(scores.tolist())


@family.metric("dataset", in_batches=True, combine=lambda sums: {"": _bleu(sums)})
def corpus_bleu(
    output: list[str], expected: list[Any], *, tokenize: words.Tokenizer = "auto"
) -> Counts:
    """BLEU of the whole dataset, as sacreBLEU's, from 0 to 1. `tokenize` is as for `bleu`."""
    return _bleu_statistics(output, expected, tokenize)


def _chrf_statistics(pairs: _Pairs) -> Counts:
    tokens = Tokens.of_characters(["".join(text.split()) for text in pairs.texts])
    in_output, in_reference, in_both = pairs.count(tokens, _CHRF_ORDERS)
    return np.column_stack([in_output * (in_reference > 0), in_reference, in_both])


def _chrf(statistics: Any) -> Values:
    in_output, in_reference, in_both = np.split(statistics, 3, axis=-1)
    orders = np.maximum(((in_output > 0) & (in_reference > 0)).sum(axis=-1), 1)
    precision = (in_both / np.maximum(in_output, 1)).sum(axis=-1) / orders
    recall = (in_both / np.maximum(in_reference, 1)).sum(axis=-1) / orders
    return np.asarray(5 * precision * recall / np.maximum(4 * precision + recall, 1e-300))


@family.metric("batch")
def chrf(output: list[str], expected: list[Any]) -> Scores:
    """chrF against the best reference, as sacreBLEU's, from 0 to 1."""
    pairs = _Pairs.of(output, expected)
    return pairs.by_row(_chrf(_chrf_statistics(pairs)), len(output))


@family.metric("dataset", in_batches=True, combine=lambda sums: {"": _chrf(sums)})
def corpus_chrf(output: list[str], expected: list[Any]) -> Counts:
    """chrF of the whole dataset, as sacreBLEU's, from 0 to 1."""
    pairs = _Pairs.of(output, expected)
    statistics = _chrf_statistics(pairs)
    best = pairs.best(_chrf(statistics))
    by_row = np.zeros((len(output), 3 * len(_CHRF_ORDERS)), np.int64)
    by_row[pairs.rows[best]] = statistics[best]
    return by_row
