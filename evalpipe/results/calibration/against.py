"""Whether one metric agrees with people better than another does: `calibrate --against`."""

from typing import Any

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.results.calibration.judged import judged_by, meanings_of, row_metric
from evalpipe.results.labels import words
from evalpipe.results.labels.pairs import pair_hashes
from evalpipe.results.labels.sources import People
from evalpipe.results.run import Run
from evalpipe.results.stats import agreement, paired
from evalpipe.results.stats.intervals import ALPHA
from evalpipe.results.store import Outputs, find_run


def compare_judges(
    run: Run, name: str, people: People, against: str | Run, outputs: Outputs
) -> dict[str, Any]:
    """A paired test on the things that people, this metric and the other have all judged."""
    other_run, other_name = _find_other(run, name, against, outputs)
    if isinstance(against, Run):
        against = f"{against.id}:{other_name}"
    metric = row_metric(run, name)
    other = row_metric(other_run, other_name)
    numbers, named = meanings_of(run, metric, people)
    own = judged_by(run, metric, people, numbers, named)

    places, people_there = _labels_in(other_run, run, people)
    others_labels = words.choices_of(other_run, other_name)
    named_there = [named[n] if named[n] in others_labels else None for n in places]
    rival = judged_by(other_run, other, people_there, numbers[places], named_there)
    _, in_own, in_rival = np.intersect1d(
        own.kept, np.array(places)[rival.kept], return_indices=True
    )
    if not len(in_own):
        raise UsageError(f'No labelled row has a score for both "{name}" and "{against}".')

    if own.sides and rival.sides:
        figure = "accuracy"
        own_hits = 1 - own.gaps()[in_own]
        rival_hits = 1 - rival.gaps()[in_rival]
        values = [float(own_hits.mean()), float(rival_hits.mean())]
        test = paired.mean_difference(own_hits - rival_hits, 1.0, ALPHA)
    elif own.is_numeric and rival.is_numeric:
        figure = "spearman"
        flip = metric.definition.sign * other.definition.sign
        values, test = agreement.spearman_difference(
            own.people[in_own], own.judge[in_own], flip * rival.judge[in_rival]
        )
    else:
        raise UsageError(f'"{name}" and "{against}" have neither labels nor scores in common.')
    return {
        "metric": other_name,
        "run": other_run.id,
        "figure": figure,
        "n": len(in_own),
        "own": values[0],
        "other": values[1],
        "difference": test.value,
        "ci": test.ci,
        "p": test.p,
        "verdict": _verdict(test),
    }


def _verdict(test: paired.Difference) -> str:
    if test.p >= ALPHA:
        return "inconclusive"
    return "better" if test.value > 0 else "worse"


def _find_other(run: Run, name: str, against: str | Run, outputs: Outputs) -> tuple[Run, str]:
    """A metric of the same run, `RUN:METRIC`, or a run with a metric of the same name."""
    if isinstance(against, Run):
        return against, name
    if against in run.metrics:
        return run, against
    reference, _, metric = against.rpartition(":")
    if reference:
        return find_run(reference, outputs, sure=True), metric
    try:
        return find_run(against, outputs, sure=True), name
    except UsageError:  # so it is reported as a metric that the run lacks
        return run, against


def _labels_in(other: Run, run: Run, people: People) -> tuple[list[int], People]:
    """The places in `people` of the outputs that the other run has too, and its rows for them."""
    if other is run:
        return list(range(len(people.rows))), people
    trials = 0 if people.trials is None else people.trials
    hashes = pair_hashes(run)[people.rows * run.n_trials + trials]
    others = pair_hashes(other)
    samples = np.flatnonzero(np.isin(others, hashes))[::-1]  # backwards, so that the first wins
    first = dict(zip(others[samples].tolist(), samples.tolist(), strict=True))
    places = [place for place, each in enumerate(hashes.tolist()) if each in first]
    found = np.array([first[each] for each in hashes[places].tolist()], np.intp)
    texts = [people.texts[place] for place in places]
    rows, own_trials = np.divmod(found, other.n_trials)
    return places, People(people.source, rows, own_trials, texts, people.is_random[places])
