"""What people's labels mean: yes and no, numbers, and the labels of a run's judges."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.results.run import Run

_YES_NO = {"true": 1.0, "yes": 1.0, "pass": 1.0, "false": 0.0, "no": 0.0, "fail": 0.0}


def number_of(text: str) -> float:
    """NaN for a word that is no number, and no yes or no."""
    try:
        number = _YES_NO[text.casefold()] if text.casefold() in _YES_NO else float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def choices_of(run: Run, metric: str) -> list[str]:
    """The labels that a metric can give, as far as they are known."""
    declared = run.summary.get("choices", {}).get(metric, {})
    return list(dict.fromkeys([*declared, *sorted(run.metrics[metric].get("labels", {}))]))


def worth_of(run: Run, name: str) -> dict[str, float]:
    """The score that each of a metric's labels stands for. NaN if that is not always the same."""
    declared = run.summary.get("choices", {}).get(name, {})
    worth = {label: math.nan if score is None else score for label, score in declared.items()}
    metric = run.metric(name)
    for label in choices_of(run, name):
        if label not in worth:
            scores = np.unique(metric.scores[metric.labels == label])
            worth[label] = float(scores[0]) if len(scores) == 1 else math.nan
    return worth


def read_mapping(pairs: Sequence[str]) -> dict[str, str]:
    """Reads the values of `--map`, such as `good=correct` or `good=correct,bad=incorrect`."""
    mapping = {}
    for pair in (pair for text in pairs for pair in text.split(",")):
        word, _, label = (part.strip() for part in pair.partition("="))
        if not word or not label:
            raise UsageError(f'--map takes WORD=LABEL, such as good=correct, and not "{pair}".')
        mapping[word] = label
    return mapping


def mapped(texts: Iterable[str], mapping: Mapping[str, object]) -> list[str]:
    """The texts, with each word of the mapping replaced by its label. Case does not matter."""
    by_case = {word.casefold(): str(label) for word, label in mapping.items()}
    return [by_case.get(text.casefold(), text) for text in texts]


class Vocabulary:
    """What people's words mean for one metric, once `mapping` has been applied to them."""

    def __init__(self, run: Run, name: str, mapping: Mapping[str, object] | None = None) -> None:
        self.mapping = mapping or {}
        self._worth = {label.casefold(): score for label, score in worth_of(run, name).items()}
        self._labels_with_score = Counter(self._worth.values())

    def majority(self, votes: Iterable[str]) -> str | None:
        """A word for what most of the votes mean, or None if they are evenly split."""
        texts = mapped(votes, self.mapping)
        (meaning, count), *others = Counter(map(self._meaning, texts)).most_common(2)
        if others and others[0][1] == count:
            return None
        winners = [text for text in texts if self._meaning(text) == meaning]
        return next((text for text in winners if text.casefold() in self._worth), winners[0])

    def _meaning(self, text: str) -> float | str:
        """The score that a word stands for. Labels that share a score stay apart, as words."""
        word = text.casefold()
        if word in self._worth and word not in ("pass", "fail"):
            score = self._worth[word]
            if self._labels_with_score[score] > 1:
                return word
        else:
            score = number_of(text)
        return word if math.isnan(score) else score
