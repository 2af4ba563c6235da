"""How far a judge agrees with people's labels, and whether it does so better than another."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalpipe.core.errors import UsageError
from evalpipe.results.labels import words
from evalpipe.results.labels.pairs import pair_hashes
from evalpipe.results.labels.sampling import FEWEST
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
    against: str | Run | None = None,
    mapping: Mapping[str, object] | None = None,
    outputs: str | Path | None = None,
) -> dict[str, Any]:
    """`labels` is the name of a label set or of a column, or a mapping from row ids to labels."""
    _row_metric(run, name)
    people = people_of(run, labels, words.Vocabulary(run, name, mapping), outputs)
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
    is_by_label: bool = False
    """Whether the judge's side is its own labels, and was not made from its scores."""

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
    result["notes"] += _coverage_notes(metric, people, judged)
    if scales := _differing_scales(metric, judged):
        result["notes"].append(scales)
        spearman = agreement.correlations(judged.people, judged.judge)["spearman"]
        return result | {"spearman": spearman, "disagreeing": None, "disagreements": []}
    if judged.sides:
        result |= agreement.label_agreement(*judged.sides)
    if judged.is_numeric:
        result |= agreement.correlations(judged.people, judged.judge)
        result |= _corrected(metric, people, judged, result["notes"])
    gaps = judged.gaps()
    apart = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps > 1e-9)].tolist()
    listed = _listed(run, name, people, [judged.kept[place] for place in apart[:_LISTED]])
    return result | {"disagreeing": len(apart), "disagreements": listed}


def _coverage_notes(metric: Metric, people: People, judged: _Judged) -> list[str]:
    """Which labels had no score to be compared with, and what a row's score is under trials."""
    notes = []
    unscored = len(np.unique(np.delete(people.rows, judged.kept)))
    if unscored:
        rows = "1 labelled row has" if unscored == 1 else f"{unscored:,} labelled rows have"
        notes.append(f'{rows} no score for "{metric.name}"')
    trials = metric.scores.shape[1]
    if people.trials is None and trials > 1:
        is_mean = np.allclose(metric.values, _row_means(metric), equal_nan=True)
        figure = "mean" if is_mean else "score"
        if judged.is_by_label:
            figure = "most common label"
        notes.append(f"each label was compared with the row's {figure} over its {trials} trials")
    return notes


def _differing_scales(metric: Metric, judged: _Judged) -> str | None:
    """A note, if people's numbers lie outside the metric's range."""
    ends = metric.bounded() or metric.definition.limits
    if not ends or judged.sides or not judged.is_numeric:
        return None
    low, high = judged.people.min(), judged.people.max()
    if ends[0] <= low and high <= ends[1]:
        return None
    return (
        f'the labels go from {low:g} to {high:g} and "{metric.name}" from {ends[0]:g} to '
        f"{ends[1]:g}, so only their rank correlation is given. To put them on one scale, add "
        "--map with a LABEL=SCORE for each label."
    )


def _row_means(metric: Metric) -> Values:
    counts = (~np.isnan(metric.scores)).sum(axis=1)
    return np.asarray(np.nansum(metric.scores, axis=1) / np.where(counts, counts, np.nan))


def _row_metric(run: Run, name: str) -> Metric:
    if (metric := run.metric(name)).is_dataset_level:
        raise UsageError(f'"{name}" is one value for the dataset, so no row can be compared.')
    return metric


def _judged(run: Run, metric: Metric, people: People, numbers: Values, named: list[Any]) -> _Judged:
    scores, said = _judges_side(metric, people)
    kept = [n for n, label in enumerate(said) if label is not None or not math.isnan(scores[n])]
    if not kept:
        told = f'No row has both a label in "{people.source}" and a score for "{metric.name}"'
        raise UsageError("; ".join([told, *people.notes]) + ".")
    judged = _Judged(kept, numbers[kept], scores[kept], None)
    theirs, mine = [named[n] for n in kept], [said[n] for n in kept]
    trials = metric.scores[people.rows[kept]]
    if all(theirs) and all(mine):
        judged.sides = (theirs, mine)
        judged.is_by_label = True
    elif not judged.is_numeric:
        raise UsageError(
            f'"{metric.name}" gives labels, and those in "{people.source}" are not among them.'
        )
    elif _is_binary(judged.people) and set(mine) <= {"pass", "fail"}:
        judged.sides = (["pass" if value else "fail" for value in judged.people], mine)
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


def _meanings(run: Run, metric: Metric, people: People) -> tuple[Values, list[Any]]:
    """People's texts as scores and, where they name one of the judge's labels, as that label."""
    worth = words.worth_of(run, metric.name)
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
        values = _row_means(metric)
    if np.isnan(np.delete(values, labelled)).all():
        return {}
    found: dict[str, Any] = {"judge_mean": float(np.nanmean(values))}
    if is_random.sum() < FEWEST:
        notes.append(f"there is no corrected mean, since {_why_uncorrected(people, is_random)}")
        return found
    rest = np.delete(values, labelled[is_random])
    rest = rest[~np.isnan(rest)]
    if people.is_from_column and _are_unlike(judged.judge, rest):
        notes.append(
            "there is no corrected mean, since the judge scores the labelled rows so differently "
            "from the rest that they can't be a random sample. `evalpipe labels sample` draws one."
        )
        return found
    mean, interval = agreement.corrected_mean(
        judged.people[is_random], judged.judge[is_random], rest
    )
    counts = {"labelled": int(is_random.sum()), "unlabelled": len(rest)}
    return found | {"corrected": {"mean": mean, "ci": interval, **counts}}


def _are_unlike(some: Values, rest: Values) -> bool:
    """Whether their means are over three standard errors apart, as they seldom are by chance."""
    error = np.concatenate([some, rest]).std() * math.sqrt(1 / len(some) + 1 / len(rest))
    return bool(abs(some.mean() - rest.mean()) > 3 * error + 1e-12)


def _why_uncorrected(people: People, is_random: NDArray[np.bool_]) -> str:
    count = int(is_random.sum())
    needed = f"it needs at least {FEWEST} labelled rows from a random sample, and has {count}"
    if people.split_in_sample:
        return f"{needed}. People are evenly split on {people.split_in_sample:,} more."
    if people.sample_has_gaps:
        return f"{needed}. More than a fifth of the rows that were drawn have no label."
    how = "`evalpipe labels sample` draws one, and so does the queue in `evalpipe ui`."
    if count or len(is_random) < FEWEST:
        return f"{needed}. {how}"
    return f"these labels are no random sample of this run. {how}"


def _listed(run: Run, name: str, people: People, places: list[int]) -> list[dict[str, Any]]:
    """Where a label is of a row with several trials, the score is the row's and has no trial."""
    rows = people.rows[places]
    if people.trials is None:
        trials = np.array([_typical_trial(run.metric(name), row) for row in rows], np.intp)
    else:
        trials = people.trials[places]
    lines = run.span_of(name).start + rows * run.n_trials + trials
    score = "row_score" if people.trials is None else "score"
    said = run.reader("scores").take(lines.tolist(), ["row_id", score, "label", "explanation"])
    listed = []
    for n, place in enumerate(places):
        entry = {"row_id": said["row_id"][n], "row": int(rows[n])}
        if people.trials is not None or run.n_trials == 1:
            entry["trial"] = int(trials[n])
        entry |= {"human": people.texts[place], "score": said[score][n]}
        listed.append(entry | {"label": said["label"][n], "explanation": said["explanation"][n]})
    return listed


def _typical_trial(metric: Metric, row: int) -> int:
    """One whose explanation speaks for the row: it has the most common label, or nearest score."""
    labels = [] if metric.labels is None else metric.labels[row].tolist()
    if top := Counter(filter(None, labels)).most_common(1):
        return labels.index(top[0][0])
    distances = np.abs(metric.scores[row] - metric.values[row])
    return int(np.nan_to_num(distances, nan=np.inf).argmin())


def _against(
    run: Run, name: str, people: People, against: str | Run, outputs: str | Path | None
) -> dict[str, Any]:
    """A paired test on the things that people, this metric and the other have all judged."""
    other_run, other_name = _other(run, name, against, outputs)
    if isinstance(against, Run):
        against = f"{against.id}:{other_name}"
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


def _other(run: Run, name: str, against: str | Run, outputs: str | Path | None) -> tuple[Run, str]:
    """A metric of the same run, `RUN:METRIC`, or a run with a metric of the same name."""
    if isinstance(against, Run):
        return against, name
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
