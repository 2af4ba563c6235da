"""Counts the n-grams that texts share, for a whole column at once."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

_MIX = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 1 << 16
"""Tokens to sort at once: few enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Tokens:
    """The tokens of some texts, end to end, each as a 64-bit number."""

    ids: NDArray[np.uint64]
    lengths: Counts

    @classmethod
    def of_words(cls, texts: Sequence[list[str]]) -> "Tokens":
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        ids = np.fromiter(map(hash, chain.from_iterable(texts)), np.int64, int(lengths.sum()))
        return cls(ids.view(np.uint64), lengths)

    @classmethod
    def of_characters(cls, texts: Sequence[str]) -> "Tokens":
        points = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
        return cls(points.astype(np.uint64), np.fromiter(map(len, texts), np.int64, len(texts)))


def totals(lengths: Counts, orders: Sequence[int]) -> Counts:
    """How many n-grams of each order texts of these lengths have."""
    return np.asarray(np.maximum(lengths[:, None] - np.array(orders) + 1, 0))


def shared(tokens: Tokens, sizes: Counts, orders: Sequence[int]) -> Counts:
    """For each group of texts and each order: the n-grams of its first text that the others have.

    A group is `sizes` texts in a row. An n-gram counts as often as it is in any one of the others.
    """
    text_ends = np.concatenate([[0], np.cumsum(sizes)])
    token_ends = np.concatenate([[0], np.cumsum(tokens.lengths)])[text_ends]
    cuts = np.searchsorted(token_ends, np.arange(0, token_ends[-1], _BLOCK))
    edges = sorted({0, *cuts.tolist(), len(sizes)})

    def block(first: int, last: int) -> Counts:
        ids = tokens.ids[token_ends[first] : token_ends[last]]
        lengths = tokens.lengths[text_ends[first] : text_ends[last]]
        return _shared(ids, lengths, sizes[first:last], orders)

    if len(edges) <= 2:
        return block(0, len(sizes)) if len(sizes) else np.zeros((0, len(orders)), np.int64)
    with ThreadPoolExecutor(os.cpu_count(), "evalpipe-ngrams") as cores:  # numpy lets go of the GIL
        return np.concatenate(list(cores.map(block, edges, edges[1:])))


def _shared(
    ids: NDArray[np.uint64], lengths: Counts, sizes: Counts, orders: Sequence[int]
) -> Counts:
    """Sorts keys of (group, n-gram hash, text in the group), so that matches are adjacent."""
    group_bits = len(sizes).bit_length()
    side_bits = int(sizes.max() - 1).bit_length()
    groups = np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    sides = np.arange(len(lengths)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    frame = np.repeat(groups << (64 - group_bits) | sides.astype(np.uint64), lengths)
    left = np.repeat(np.cumsum(lengths), lengths) - np.arange(len(ids))
    hash_mask = np.uint64((1 << (64 - group_bits)) - (1 << side_bits))
    matches = np.zeros((len(sizes), len(orders)), np.int64)
    hashes = np.zeros_like(ids)
    for order in range(1, min(max(orders), len(ids)) + 1):
        count = len(ids) - order + 1
        hashes = (hashes[:count] ^ (hashes[:count] >> 29) ^ ids[order - 1 :]) * _MIX
        if order in orders:
            keys = ((hashes >> group_bits) & hash_mask | frame[:count])[left[:count] >= order]
            keys.sort()
            found, counts = _clipped(keys, side_bits)
            owners = (found >> (64 - group_bits)).astype(np.intp)
            matches[:, orders.index(order)] = np.bincount(owners, counts, len(sizes))
    return matches


def _clipped(keys: NDArray[np.uint64], side_bits: int) -> tuple[NDArray[np.uint64], Counts]:
    """The keys of first texts that another text has too, and how many times each counts."""
    if not len(keys):
        return keys, np.zeros(0, np.int64)
    edges = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
    runs = keys[edges[:-1]]
    counts = np.diff(edges)
    is_first = runs & ((1 << side_bits) - 1) == 0
    same_gram = (runs[1:] ^ runs[:-1]) >> side_bits == 0
    found = np.flatnonzero(same_gram & is_first[:-1])
    if side_bits == 1:
        return runs[found], np.minimum(counts[found], counts[found + 1])
    starts = np.flatnonzero(np.concatenate([[True], ~same_gram]))
    most = np.maximum.reduceat(counts * ~is_first, starts)
    return runs[found], np.minimum(counts[found], most[np.searchsorted(starts, found)])
