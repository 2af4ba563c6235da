"""How far one metric agrees with people, and its mean as corrected by their labels."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalpipe.results.calibration.judged import Judged, judged_by, meanings_of, row_metric
from evalpipe.results.labels.sampling import FEWEST
from evalpipe.results.labels.sources import People
from evalpipe.results.metric import Metric
from evalpipe.results.run import Run
from evalpipe.results.stats import agreement
from evalpipe.results.stats.intervals import Values

_LISTED = 500


def measure(run: Run, name: str, people: People) -> dict[str, Any]:
    """Agreement, the corrected mean, and the rows on which they disagree."""
    metric = row_metric(run, name)
    judged = judged_by(run, metric, people, *meanings_of(run, metric, people))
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


def _coverage_notes(metric: Metric, people: People, judged: Judged) -> list[str]:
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


def _differing_scales(metric: Metric, judged: Judged) -> str | None:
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


def _corrected(metric: Metric, people: People, judged: Judged, notes: list[str]) -> dict[str, Any]:
    """The judge's mean, and that mean as corrected by the labels of a random sample."""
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
