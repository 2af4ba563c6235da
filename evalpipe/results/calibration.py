"""How far a judge agrees with people's labels."""

import math
from collections import Counter
from typing import Any

import numpy as np

from evalpipe.core.columns import candidates
from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.values import as_text
from evalpipe.results.metric import Metric
from evalpipe.results.run import Run
from evalpipe.results.stats import agreement

_YES_NO = {"true": 1.0, "yes": 1.0, "pass": 1.0, "false": 0.0, "no": 0.0, "fail": 0.0}
_LISTED = 500


def calibrate(run: Run, name: str, column: str) -> dict[str, Any]:
    """Agreement between a metric and a column of labels or scores. A blank cell is no label."""
    metric, rows = run.metric(name), run.reader("rows")
    if metric.is_dataset_level:
        raise UsageError(f'"{name}" is one value for the dataset, so no row can be compared.')
    if not (found := candidates(column, rows.columns)):
        raise UsageError(f'The run has no column "{column}".{suggest(column, rows.columns)}')
    texts = [as_text(cell).strip() for cell in rows.read(found[:1])[found[0]][:: run.n_trials]]
    said = _judges_labels(metric)
    people, people_labels = _read(texts, metric, column, run)
    judged = metric.scored | np.array([label is not None for label in said])
    both = np.flatnonzero(judged & np.array([bool(text) for text in texts]))
    if not len(both):
        raise UsageError(f'No row has both a label in "{column}" and a score for "{name}".')
    result: dict[str, Any] = {"run": run.id, "metric": name, "labels": column, "n": len(both)}
    mine, theirs = metric.values[both], people[both]
    numeric = not np.isnan(mine).any() and not np.isnan(theirs).any()
    gaps = np.abs(mine - theirs)
    if all(people_labels[row] and said[row] for row in both):
        sides = [[labels[row] for row in both] for labels in (people_labels, said)]
    elif numeric and _is_binary(theirs) and _is_binary(metric.scores[both]):
        sides = [[str(int(value > 0.5)) for value in side] for side in (theirs, mine)]
    elif numeric:
        sides = []
    else:
        raise UsageError(f'"{name}" gives labels, and those in "{column}" are not among them.')
    if sides:
        result |= agreement.label_agreement(*sides)
        gaps = np.array([one != other for one, other in zip(*sides, strict=True)], float)
    if numeric:
        result |= agreement.correlations(theirs, mine)
        rest = np.delete(metric.values, both)
        if len(rest := rest[~np.isnan(rest)]):
            mean, interval = agreement.corrected_mean(theirs, mine, rest)
            result["judge_mean"] = float(np.nanmean(metric.values))
            result["corrected"] = {"mean": mean, "ci": interval, "unlabelled": len(rest)}
    apart = both[np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps > 1e-9)]].tolist()
    return result | {"disagreeing": len(apart), "disagreements": _listed(run, name, apart, texts)}


def _is_binary(values: Any) -> bool:
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def _judges_labels(metric: Metric) -> list[Any]:
    """Each row's commonest label over its trials."""
    if metric.labels is None:
        return [None] * len(metric.values)
    votes = (Counter(filter(None, row)).most_common(1) for row in metric.labels.tolist())
    return [top[0][0] if top else None for top in votes]


def _read(texts: list[str], metric: Metric, column: str, run: Run) -> tuple[Any, list[Any]]:
    """People's cells as scores and, where they name one of the judge's labels, as that label."""
    worth: dict[str, set[float]] = {}
    if metric.labels is not None:
        for label, score in set(
            zip(metric.labels.ravel(), metric.scores.ravel().tolist(), strict=True)
        ):
            if label is not None:
                worth.setdefault(label, set()).add(score)
    by_case = {label.casefold(): label for label in worth}
    meanings: dict[str, tuple[float, str | None]] = {"": (math.nan, None)}
    for row, text in enumerate(texts):
        if text in meanings:
            continue
        label, number = by_case.get(text.casefold()), _number(text)
        if label is not None and len(worth[label]) == 1:
            meanings[text] = (next(iter(worth[label])), label)
        elif label is not None or (worth and math.isnan(number)):
            meanings[text] = (number, label or text)  # perhaps a label that the judge never gave
        elif math.isnan(number):
            raise UsageError(
                f'Row {run.ids[row]} has "{text}" in "{column}", which is neither a number nor a '
                f'label of "{metric.name}". Leave a cell blank if the row has no label.'
            )
        else:
            meanings[text] = (number, None)
    given = {label for _, label in meanings.values() if label}
    if given and not given & worth.keys():
        raise UsageError(
            f'"{column}" has {", ".join(sorted(given)[:5])}, but the labels of "{metric.name}" are '
            f"{', '.join(sorted(worth))}. Use those, or their scores."
        )
    return np.array([meanings[text][0] for text in texts]), [meanings[text][1] for text in texts]


def _number(text: str) -> float:
    try:
        return _YES_NO[text.casefold()] if text.casefold() in _YES_NO else float(text)
    except ValueError:
        return math.nan


def _listed(run: Run, name: str, rows: list[int], texts: list[str]) -> list[dict[str, Any]]:
    rows = rows[:_LISTED]
    lines = run.score_lines(name, rows, ["row_score", "label", "explanation"])
    scores, labels, reasons = (cells[:: run.n_trials] for cells in lines.values())
    return [
        {"row_id": run.ids[row], "human": texts[row], "score": score, "label": label}
        | {"explanation": reason}
        for row, score, label, reason in zip(rows, scores, labels, reasons, strict=True)
    ]
