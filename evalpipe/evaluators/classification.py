"""Precision, recall and F-score of predicted labels, as scikit-learn defines them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from evalpipe.core.errors import RowError, suggest
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import fields_of
from evalpipe.core.values import as_label, preview
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text.words import plainly_typed

family = Family("classification")

Lists = Literal["position", "set"]
Average = Literal["binary", "macro", "micro", "weighted"]
_SCORES = ("precision", "recall", "f1")
_MOST_CELLS = 400_000_000


@dataclass(frozen=True)
class _Counter:
    """A counter of each class's true and false predictions."""

    positive: str
    average: Average
    beta: float
    lists: Lists | None

    def _labels(self, output: list[Any], expected: list[Any]) -> tuple[list[str], list[str]]:
        """Both sides' labels. `Spam.` is `spam`, unless the expected labels tell the two apart."""
        for cell in (*output, *expected):
            if isinstance(cell, list | dict):
                raise RowError(f"a label should be a text or a number, not {preview(cell)}")
        predicted, true = list(map(as_label, output)), list(map(as_label, expected))
        spellings: dict[str, set[str]] = defaultdict(set)
        for label in set(true):
            spellings[_folded(label)].add(label)
        usual = {key: min(found) for key, found in spellings.items() if key and len(found) == 1}
        if self.positive and len(spellings[_folded(self.positive)]) < 2:
            usual[_folded(self.positive)] = self.positive
        as_usual = {label: usual.get(_folded(label), label) for label in {*predicted, *true}}
        return [as_usual[label] for label in predicted], [as_usual[label] for label in true]

    def statistics(self, output: list[Any], expected: list[Any]) -> NDArray[np.int8]:
        """Per row and label: whether it was predicted, was true, and was both. Then a 1."""
        predicted, true = self._labels(output, expected)
        labels = sorted({*true, *(p for p, t in zip(predicted, true, strict=True) if t)} - {""})
        if len(labels) * 3 * len(true) > _MOST_CELLS and self.average != "binary":
            raise RowError(
                f"there are {len(labels):,} different labels. Are the outputs free text?"
            )
        if self.average == "binary":
            labels = [self.positive]
        places = {label: place for place, label in enumerate(labels)}
        guess, truth = (np.array([places.get(x, -1) for x in side]) for side in (predicted, true))
        flags = np.zeros((len(true), 3, len(labels) + 1), np.int8)
        rows = np.arange(len(true))
        flags[rows, 0, guess] = 1
        flags[rows, 1, truth] = 1
        flags[rows, 2, truth] = guess == truth
        counted = np.array([bool(label) for label in true], np.int8)[:, None]
        return np.hstack([flags[:, :, :-1].reshape(len(true), -1) * counted, counted])

    def checked(self, output: list[Any], expected: list[Any]) -> NDArray[np.int8]:
        predicted, true = (set(side) - {""} for side in self._labels(output, expected))
        if len(predicted) > 1 and len(true) > 1 and predicted.isdisjoint(true):
            both = f"{preview(sorted(predicted)[:3])} against {preview(sorted(true)[:3])}"
            raise RowError(f"the outputs share no label with the references: {both}")
        labels = predicted | true
        if self.average == "binary" and self.positive not in labels and len(labels) > 1:
            hint = suggest(self.positive, sorted(labels))
            raise RowError(f'positive_label "{self.positive}" is in no row.{hint}')
        return self.statistics(output, expected)

    def combine(self, sums: Any) -> dict[str, Any]:
        predicted, true, both = np.split(sums[..., :-1].astype(np.float64), 3, axis=-1)
        if self.average == "micro":
            predicted, true, both = (x.sum(-1, keepdims=True) for x in (predicted, true, both))
        weights = true if self.average == "weighted" else (predicted + true > 0)
        wholes = self._denominators(predicted, true)
        return {
            name: (both / np.maximum(whole, 1e-300) * weights).sum(-1)
            / np.maximum(weights.sum(-1), 1e-300)
            for name, whole in zip(_SCORES, wholes, strict=True)
        }

    def _denominators(self, predicted: Any, true: Any) -> tuple[Any, Any, Any]:
        """What the count of right predictions is divided by, for precision, recall and F-score."""
        square = self.beta**2
        return predicted, true, (square * true + predicted) / (1 + square)

    def within_row(self, output: list[Any], expected: list[Any]) -> dict[str, Any] | None:
        if not expected:
            return None
        predicted, true = self._labels(output, expected)
        has_repeats = len(set(predicted)) < len(predicted) or len(set(true)) < len(true)
        if self.lists is None and not has_repeats and predicted != true:
            raise RowError(
                "these lists could be tags, or a label for each position. Say which with the "
                "param `lists`: set or position."
            )
        if self.lists == "set":
            both = len(set(predicted) & set(true))
            wholes = self._denominators(len(set(predicted)), len(set(true)))
            return {name: both / (whole or 1) for name, whole in zip(_SCORES, wholes, strict=True)}
        if len(output) != len(expected):
            raise RowError(f"{len(output)} predicted labels for {len(expected)} expected ones")
        return self.combine(self.statistics(output, expected).sum(axis=0))


def _folded(label: str) -> str:
    folded = plainly_typed(label).strip("\"'*").removesuffix(".").casefold()
    return {"true": "1", "yes": "1", "false": "0", "no": "0"}.get(folded, folded)


@family.factory
def precision_recall_f1(
    *,
    positive_label: Any = None,
    average: Average | None = None,
    beta: Annotated[float, Field(gt=0)] = 1.0,
    lists: Lists | None = None,
) -> Evaluator:
    """Precision, recall and F-score of the labels in `output`, over the whole dataset.

    `average` is binary if `positive_label` is given and otherwise macro; or micro, or weighted.
    `beta` weights recall. Case does not matter. Where the cells are lists, each row gets its own
    scores, and `lists` says whether they are a `set` of tags or go by `position`.
    """
    positive = as_label(1 if positive_label is None else positive_label)
    average = average or ("macro" if positive_label is None else "binary")
    counter = _Counter(positive, average, beta, lists)
    options: dict[str, Any] = {"bounds": (0.0, 1.0), "scores": _SCORES, "cheap": True}
    in_rows = Evaluator(counter.within_row, "", fields_of(counter.within_row), **options)
    columns = fields_of(counter.checked, columnar=True)
    return Evaluator(
        counter.checked,
        "",
        columns,
        "dataset",
        combine=counter.combine,
        for_lists=in_rows,
        **options,
    )
