"""How far a judge agrees with people's labels, and whether it does so better than another."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.results.labels import words
from evalpipe.results.labels.pairs import pair_hashes
from evalpipe.results.labels.sources import People, people_of
from evalpipe.results.metric import Metric
from evalpipe.results.run import Run
from evalpipe.results.stats import agreement, paired
from evalpipe.results.stats.intervals import ALPHA, Values
from evalpipe.results.store import find_run

_LISTED = 500


def calibrate(
    run: Run,
    name: str,
    labels: Any,
    against: str | None = None,
    mapping: Mapping[str, object] | None = None,
    outputs: str | Path | None = None,
) -> dict[str, Any]:
    """`labels` is the name of a label set or of a column, or a mapping from row ids to labels."""
    people = people_of(run, labels, outputs)
    people.texts = words.mapped(people.texts, mapping or {})
    result = measure(run, name, people)
    if against:
        result["against"] = _against(run, name, people, against, outputs)
    return result


@dataclass
class _Judged:
    """What people and one metric said of the same things. `kept` are their places in `People`."""

    kept: list[int]
    people: Values
    judge: Values
    sides: tuple[list[str], list[str]] | None
    """People's labels and the judge's, if both give labels or both give only 0 and 1."""

    @property
    def is_numeric(self) -> bool:
        return not np.isnan(self.people).any() and not np.isnan(self.judge).any()

    def gaps(self) -> Values:
        if self.sides:
            return np.array([one != other for one, other in zip(*self.sides, strict=True)], float)
        return np.asarray(np.abs(self.judge - self.people))


def measure(run: Run, name: str, people: People) -> dict[str, Any]:
    """Agreement, the corrected mean, and the rows on which they disagree."""
    metric = _row_metric(run, name)
    judged = _judged(run, metric, people, *_meanings(run, metric, people))
    result: dict[str, Any] = {"run": run.id, "metric": name, "labels": people.source}
    result |= {"n": len(judged.kept), "notes": list(people.notes)}
    if judged.sides:
        result |= agreement.label_agreement(*judged.sides)
    if judged.is_numeric:
        result |= agreement.correlations(judged.people, judged.judge)
        result |= _corrected(metric, people, judged, result["notes"])
    gaps = judged.gaps()
    apart = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps > 1e-9)].tolist()
    listed = _listed(run, name, people, [judged.kept[place] for place in apart[:_LISTED]])
    return result | {"disagreeing": len(apart), "disagreements": listed}


def _row_metric(run: Run, name: str) -> Metric:
    if (metric := run.metric(name)).is_dataset_level:
        raise UsageError(f'"{name}" is one value for the dataset, so no row can be compared.')
    return metric


def _judged(run: Run, metric: Metric, people: People, numbers: Values, named: list[Any]) -> _Judged:
    scores, said = _judges_side(metric, people)
    kept = [n for n, label in enumerate(said) if label is not None or not math.isnan(scores[n])]
    if not kept:
        raise UsageError(
            f'No row has both a label in "{people.source}" and a score for "{metric.name}".'
        )
    judged = _Judged(kept, numbers[kept], scores[kept], None)
    theirs, mine = [named[n] for n in kept], [said[n] for n in kept]
    trials = metric.scores[people.rows[kept]]
    if all(theirs) and all(mine):
        judged.sides = (theirs, mine)
    elif not judged.is_numeric:
        raise UsageError(
            f'"{metric.name}" gives labels, and those in "{people.source}" are not among them.'
        )
    elif _is_binary(judged.people) and set(mine) <= {"pass", "fail"}:
        judged.sides = (["pass" if value else "fail" for value in judged.people], mine)
    elif _is_binary(judged.people) and _is_binary(trials):
        judged.sides = (_as_bits(judged.people), _as_bits(judged.judge))
    return judged


def _as_bits(values: Values) -> list[str]:
    return [str(int(value > 0.5)) for value in values]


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


def _worth(run: Run, metric: Metric) -> dict[str, float]:
    """The score that each of the metric's labels stands for. NaN if that is not always the same."""
    declared = run.summary.get("choices", {}).get(metric.name, {})
    worth = {label: math.nan if score is None else score for label, score in declared.items()}
    for label in words.choices_of(run, metric.name):
        if label not in worth:
            scores = np.unique(metric.scores[metric.labels == label])
            worth[label] = float(scores[0]) if len(scores) == 1 else math.nan
    return worth


def _meanings(run: Run, metric: Metric, people: People) -> tuple[Values, list[Any]]:
    """People's texts as scores and, where they name one of the judge's labels, as that label."""
    worth = _worth(run, metric)
    by_case = {label.casefold(): label for label in worth}
    meanings: dict[str, tuple[float, str | None]] = {}
    for row, text in zip(people.rows.tolist(), people.texts, strict=True):
        if text in meanings:
            continue
        label, number = by_case.get(text.casefold()), words.number_of(text)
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
    if unknown := sorted(given - worth.keys()) if is_closed or not given & worth.keys() else []:
        raise UsageError(
            f'"{people.source}" has {", ".join(unknown[:5])}, but the labels of "{metric.name}" '
            f"are {', '.join(sorted(worth))}. Use those or their scores, or add "
            f"--map {unknown[0]}=LABEL."
        )
    found = [meanings[text] for text in people.texts]
    return np.array([number for number, _ in found], float), [label for _, label in found]


def _corrected(metric: Metric, people: People, judged: _Judged, notes: list[str]) -> dict[str, Any]:
    """From the labels of a random sample alone."""
    is_random = people.is_random[judged.kept]
    labelled = people.rows[judged.kept]
    values = metric.values
    if people.trials is not None and metric.scores.shape[1] > 1:  # labels are of single trials
        counts = (~np.isnan(metric.scores)).sum(axis=1)
        values = np.nansum(metric.scores, axis=1) / np.where(counts, counts, np.nan)
    if np.isnan(np.delete(values, labelled)).all():
        return {}
    found: dict[str, Any] = {"judge_mean": float(np.nanmean(values))}
    if not is_random.any():
        notes.append(
            "there is no corrected mean, since these labels are no random sample of this run. "
            "`evalpipe labels sample` draws one, and so does the queue in `evalpipe ui`."
        )
        return found
    rest = np.delete(values, labelled[is_random])
    rest = rest[~np.isnan(rest)]
    mean, interval = agreement.corrected_mean(
        judged.people[is_random], judged.judge[is_random], rest
    )
    counts = {"labelled": int(is_random.sum()), "unlabelled": len(rest)}
    return found | {"corrected": {"mean": mean, "ci": interval, **counts}}


def _listed(run: Run, name: str, people: People, places: list[int]) -> list[dict[str, Any]]:
    rows = people.rows[places]
    trials = np.zeros(len(places), int) if people.trials is None else people.trials[places]
    lines = run.span_of(name).start + rows * run.n_trials + trials
    score = "row_score" if people.trials is None else "score"
    said = run.reader("scores").take(lines.tolist(), ["row_id", score, "label", "explanation"])
    return [
        {"row_id": said["row_id"][n], "row": int(rows[n]), "trial": int(trials[n])}
        | {"human": people.texts[place], "score": said[score][n], "label": said["label"][n]}
        | {"explanation": said["explanation"][n]}
        for n, place in enumerate(places)
    ]


def _against(
    run: Run, name: str, people: People, against: str, outputs: str | Path | None
) -> dict[str, Any]:
    """A paired test on the things that people, this metric and the other have all judged."""
    other_run, other_name = _other(run, name, against, outputs)
    metric, other = _row_metric(run, name), _row_metric(other_run, other_name)
    numbers, named = _meanings(run, metric, people)
    own = _judged(run, metric, people, numbers, named)
    places, in_other = _carried(run, people, other_run)
    others_labels = words.choices_of(other_run, other_name)
    named = [label if label in others_labels else None for label in (named[n] for n in places)]
    rival = _judged(other_run, other, in_other, numbers[places], named)
    _, mine, theirs = np.intersect1d(own.kept, np.array(places)[rival.kept], return_indices=True)
    if not len(mine):
        raise UsageError(f'No labelled row has a score for both "{name}" and "{against}".')
    if own.sides and rival.sides:
        figure, hits = "accuracy", (1 - own.gaps()[mine], 1 - rival.gaps()[theirs])
        values = [float(each.mean()) for each in hits]
        test = paired.mean_difference(hits[0] - hits[1], 1.0, ALPHA)
    elif own.is_numeric and rival.is_numeric:
        flip = metric.definition.sign * other.definition.sign
        sides = (own.people[mine], own.judge[mine], flip * rival.judge[theirs])
        figure, (values, test) = "spearman", agreement.spearman_difference(*sides)
    else:
        raise UsageError(f'"{name}" and "{against}" have neither labels nor scores in common.')
    verdict = "inconclusive" if test.p >= ALPHA else "better" if test.value > 0 else "worse"
    return (
        {"metric": other_name, "run": other_run.id, "figure": figure, "n": len(mine)}
        | {"own": values[0], "other": values[1]}
        | {"difference": test.value, "ci": test.ci, "p": test.p, "verdict": verdict}
    )


def _other(run: Run, name: str, against: str, outputs: str | Path | None) -> tuple[Run, str]:
    """A metric of the same run, `RUN:METRIC`, or a run with a metric of the same name."""
    if against in run.metrics:
        return run, against
    reference, _, metric = against.rpartition(":")
    try:
        return find_run(reference or against, outputs, sure=True), metric if reference else name
    except UsageError:
        if reference:
            raise
    return run, against


def _carried(run: Run, people: People, other: Run) -> tuple[list[int], People]:
    """The labelled things that the other run has too, and where it has them."""
    if other is run:
        return list(range(len(people.rows))), people
    trials = 0 if people.trials is None else people.trials
    hashes, others = pair_hashes(run)[people.rows * run.n_trials + trials], pair_hashes(other)
    samples = np.flatnonzero(np.isin(others, hashes))[::-1]
    first = dict(zip(others[samples].tolist(), samples.tolist(), strict=True))
    places = [place for place, each in enumerate(hashes.tolist()) if each in first]
    found = np.array([first[each] for each in hashes[places].tolist()], np.intp)
    texts = [people.texts[place] for place in places]
    rows, own_trials = np.divmod(found, other.n_trials)
    return places, People(people.source, rows, own_trials, texts, people.is_random[places])
