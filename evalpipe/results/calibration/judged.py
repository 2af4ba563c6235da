"""Sets what people said beside what a metric said of the same rows, in the same terms."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.results.labels import words
from evalpipe.results.labels.sources import People
from evalpipe.results.metric import Metric
from evalpipe.results.run import Run
from evalpipe.results.stats.intervals import Values


@dataclass
class Judged:
    """What people and one metric said of the same things. `kept` are their places in `People`."""

    kept: list[int]
    people: Values
    judge: Values
    sides: tuple[list[str], list[str]] | None
    """People's labels and the judge's, if both give labels or both give only 0 and 1."""
    is_by_label: bool = False
    """Whether the judge's side is its own labels, and was not made from its scores."""

    @property
    def is_numeric(self) -> bool:
        return not np.isnan(self.people).any() and not np.isnan(self.judge).any()

    def gaps(self) -> Values:
        """How far apart the two are on each thing. For labels that is 0 or 1."""
        if self.sides:
            return np.array([one != other for one, other in zip(*self.sides, strict=True)], float)
        return np.asarray(np.abs(self.judge - self.people))


def row_metric(run: Run, name: str) -> Metric:
    if (metric := run.metric(name)).is_dataset_level:
        raise UsageError(f'"{name}" is one value for the dataset, so no row can be compared.')
    return metric


def judged_by(
    run: Run, metric: Metric, people: People, numbers: Values, named: list[Any]
) -> Judged:
    """`numbers` and `named` are people's labels, as `meanings_of` gives them."""
    scores, said = _judges_side(metric, people)
    kept = [n for n, label in enumerate(said) if label is not None or not math.isnan(scores[n])]
    if not kept:
        told = f'No row has both a label in "{people.source}" and a score for "{metric.name}"'
        raise UsageError("; ".join([told, *people.notes]) + ".")
    judged = Judged(kept, numbers[kept], scores[kept], None)
    peoples_labels = [named[n] for n in kept]
    judges_labels = [said[n] for n in kept]
    trials = metric.scores[people.rows[kept]]
    if all(peoples_labels) and all(judges_labels):
        judged.sides = (peoples_labels, judges_labels)
        judged.is_by_label = True
    elif not judged.is_numeric:
        raise UsageError(
            f'"{metric.name}" gives labels, and those in "{people.source}" are not among them.'
        )
    elif _is_binary(judged.people) and set(judges_labels) <= {"pass", "fail"}:
        judged.sides = (["pass" if value else "fail" for value in judged.people], judges_labels)
        judged.is_by_label = True
    elif _is_binary(judged.people) and _is_binary(trials):
        names = _names_of_bits(run, metric, people)
        judged.sides = (_as_bits(judged.people, names), _as_bits(judged.judge, names))
    return judged


def _names_of_bits(run: Run, metric: Metric, people: People) -> tuple[str, str]:
    """What to call 0 and 1: the metric's own labels, or else the words that people used."""
    worth = words.worth_of(run, metric.name)
    if sorted(worth.values()) == [0, 1]:
        zero, one = sorted(worth, key=lambda label: worth[label])
        return zero, one
    used = {text.casefold() for text in people.texts}
    for names in (("no", "yes"), ("fail", "pass"), ("false", "true")):
        if used.intersection(names):
            return names
    return "0", "1"


def _as_bits(values: Values, names: tuple[str, str]) -> list[str]:
    return [names[int(value > 0.5)] for value in values]


def _is_binary(values: Any) -> bool:
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def _judges_side(metric: Metric, people: People) -> tuple[Values, list[Any]]:
    """Its score and label for each thing labelled: a trial's, or a row's over its trials."""
    rows, trials = people.rows, people.trials
    scores = metric.values[rows] if trials is None else metric.scores[rows, trials]
    if metric.labels is None:
        return scores, [None] * len(rows)
    if trials is not None:
        return scores, list(metric.labels[rows, trials].tolist())
    votes = (Counter(filter(None, row)).most_common(1) for row in metric.labels[rows].tolist())
    return scores, [top[0][0] if top else None for top in votes]


def meanings_of(run: Run, metric: Metric, people: People) -> tuple[Values, list[Any]]:
    """People's texts as scores and, where they name one of the judge's labels, as that label."""
    worth = words.worth_of(run, metric.name)
    by_case = {label.casefold(): label for label in worth}
    meanings: dict[str, tuple[float, str | None]] = {}
    for row, text in zip(people.rows.tolist(), people.texts, strict=True):
        if text in meanings:
            continue
        label = by_case.get(text.casefold())
        number = words.number_of(text)
        if label is not None and not math.isnan(worth[label]) and label not in ("pass", "fail"):
            meanings[text] = (worth[label], label)
        elif label is not None or (worth and math.isnan(number)):
            meanings[text] = (number, label or text)  # perhaps a label that the judge never gave
        elif math.isnan(number):
            raise UsageError(
                f'Row {run.ids[row]} has "{text}" in "{people.source}", which is neither a number '
                f'nor a label of "{metric.name}". To map it, add --map {text}=1 or --map {text}=0.'
            )
        else:
            meanings[text] = (number, None)
    given = {label for _, label in meanings.values() if label}
    is_closed = metric.name in run.summary.get("choices", {})
    unknown = sorted(given - worth.keys())
    if unknown and (is_closed or given.isdisjoint(worth)):
        raise UsageError(
            f'"{people.source}" has {", ".join(unknown[:5])}, but the labels of "{metric.name}" '
            f"are {', '.join(sorted(worth))}. Use those or their scores, or add "
            f"--map {unknown[0]}=LABEL."
        )
    found = [meanings[text] for text in people.texts]
    return np.array([number for number, _ in found], float), [label for _, label in found]
