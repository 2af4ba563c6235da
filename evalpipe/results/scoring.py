"""From what an evaluator said of each line to its metrics, and to the lines of scores.parquet."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from evalpipe.core import arrow
from evalpipe.core.score import RawScore, RawScores, is_verdict, listed, metric_name, score_for
from evalpipe.core.secrets import scrubbed
from evalpipe.core.table import Table
from evalpipe.core.values import dumps, plain
from evalpipe.results import aggregators
from evalpipe.results.metric import ERROR, OK, SKIPPED, STATUSES, Definition, Metric
from evalpipe.results.record import Scored

_TEXTS = ("label", "explanation", "error", "traceback", "metadata")
_MEASURES = ("duration", "tokens", "cost")
SCHEMA = pa.schema(
    {
        "row_id": pa.large_string(),
        "trial": pa.int64(),
        "metric": pa.large_string(),
        "score": pa.float64(),
        "label": pa.large_string(),
        "explanation": pa.large_string(),
        "status": pa.large_string(),
        "error": pa.large_string(),
        "traceback": pa.large_string(),
        "metadata": pa.large_string(),
        "row_score": pa.float64(),
        **dict.fromkeys(_MEASURES, pa.float64()),
    }
)


def with_lone_labels_flagged(scored: Scored) -> Table:
    """The lines, with an error for each label that has no score in a metric that has scores.

    Such a row would leave the mean in silence. A built-in gives one only if told to, as by a
    choice whose score is null, and that row counts as skipped.
    """
    if scored.evaluator.builtin or scored.evaluator.scope == "dataset":
        return scored.samples
    has_scores: set[str] = set()
    has_lone_labels: set[str] = set()
    for batch in scored.samples.batches(["raw_scores"]):
        for raw in _kinds_in(batch["raw_scores"]):
            if is_verdict(raw):
                kind = has_scores if "score" in raw else has_lone_labels
                kind.add(metric_name(scored.evaluator.name, raw))
    if not (mixed := has_scores & has_lone_labels):
        return scored.samples

    def flagged(raw: RawScore) -> RawScore:
        is_lone = "label" in raw and "score" not in raw
        if not is_lone or metric_name(scored.evaluator.name, raw) not in mixed:
            return raw
        said = f'returned the label "{raw["label"]}" and no score, where other rows have a score'
        return raw | {"error": f"{said}. Return (score, label), or None to skip the row"}

    table = Table()
    for batch in scored.samples.batches():
        cells = [list(map(flagged, listed(cell))) for cell in batch["raw_scores"]]
        table.add(batch | {"raw_scores": cells})
    return table


def _all_bare(cells: list[RawScores]) -> bool:
    """Whether each is just a number, with no name, label, explanation or error."""
    return list not in set(map(type, cells))


def _kinds_in(cells: list[RawScores]) -> Iterator[RawScore]:
    """Every score in the cells. If all are bare numbers, the first stands for the rest."""
    if _all_bare(cells):
        cells = cells[:1]
    return chain.from_iterable(map(listed, cells))


def _parts(scored: Scored) -> dict[str, RawScore]:
    """The names of an evaluator's scores, each with an example that has its direction, if any."""
    evaluator = scored.evaluator
    parts: dict[str, RawScore] = {name: {} for name in evaluator.scores or ()}
    batches: Iterable[list[RawScores]] = (
        batch["raw_scores"] for batch in scored.samples.batches(["raw_scores"])
    )
    if evaluator.scope == "dataset":
        batches = [] if scored.value is None else [[scored.value]]
    if evaluator.builtin is None:
        for cells in batches:
            for raw in _kinds_in(cells):
                if is_verdict(raw) or "name" in raw:
                    name = raw.get("name", "")
                    name = "" if name == evaluator.name else name
                    if "direction" not in parts.get(name, ()):
                        parts[name] = raw
    return parts or {"": {}}


def metrics_of(scored: Scored, n_trials: int, problems: list[str]) -> Iterator[tuple[str, Metric]]:
    """Each of an evaluator's metrics, with the name of its score. Failures go to `problems`."""
    evaluator = scored.evaluator
    for part, example in _parts(scored).items():
        scores, status, labels = _arrays(scored, part)
        shape = (-1, n_trials)
        metric = Metric(
            metric_name(evaluator.name, {"name": part}),
            _definition(scored, part, example),
            scores.reshape(shape),
            status.reshape(shape),
            np.full(len(scores) // n_trials, np.nan),
            None if labels is None else labels.reshape(shape),
            aggregate=evaluator.aggregate or ("mean",),
            reduce=evaluator.reduce,
        )
        if metric.is_dataset_level:
            _fill_dataset_level(metric, scored, part)
        else:
            low, high = evaluator.bounds or (-math.inf, math.inf)
            outside = scores[(scores < low - 1e-9) | (scores > high + 1e-9)]
            if len(outside):
                problems.append(
                    f"{metric.name} gave {outside[0]:g}, outside its bounds {low:g} to {high:g}"
                )
            try:
                direction = metric.definition.direction
                metric.values = aggregators.reduce(metric.scores, evaluator.reduce, direction)
            except aggregators.StatisticFailed as error:
                problems.append(f"{metric.name}: the reducer {error}")
        yield part, metric


def _definition(scored: Scored, part: str, example: RawScore) -> Definition:
    evaluator = scored.evaluator
    corpus = {"builtin": evaluator.builtin, "settings": evaluator.settings, "score": part}
    return Definition(
        evaluator.name,
        scored.identity,
        example.get("direction", evaluator.direction),
        evaluator.kind,
        evaluator.scope,
        aggregators.name_of((*evaluator.aggregate, "mean")[0]),
        tuple(plain(evaluator.bounds)) if evaluator.bounds else None,  # infinity becomes null
        tuple(scored.judges),
        scrubbed(corpus) if evaluator.combine else None,
    )


def _arrays(scored: Scored, part: str) -> tuple[Any, Any, Any]:
    """The score, the status and the label of each sample. With no labels at all, those are None."""
    count = len(scored.samples)
    name = scored.evaluator.name
    start = 0
    scores = np.full(count, np.nan)
    status = np.zeros(count, np.int8)
    labels = None
    part = "" if scored.evaluator.scope == "dataset" else part
    for batch in scored.samples.batches(["raw_scores"]):
        cells = batch["raw_scores"]
        span = slice(start, start + len(cells))
        start = span.stop
        if not part and _all_bare(cells):
            scores[span] = cells
            continue
        raw_scores = [score_for(cell, part, name) for cell in cells]
        scores[span] = [raw.get("score", np.nan) for raw in raw_scores]
        status[span] = list(map(_status, raw_scores))
        if any("label" in raw for raw in raw_scores):
            labels = np.full(count, None, object) if labels is None else labels
            labels[span] = [raw.get("label") for raw in raw_scores]
    if labels is not None and not np.isnan(scores).all():
        status[(status == OK) & np.isnan(scores)] = SKIPPED
    return scores, status, labels


def _status(raw: RawScore) -> int:
    if "error" in raw:
        return ERROR
    return OK if is_verdict(raw) else SKIPPED


def _fill_dataset_level(metric: Metric, scored: Scored, part: str) -> None:
    metric.scores[:] = np.nan
    if scored.statistics is not None:
        by_trial = scored.statistics.reshape(*metric.status.shape, -1)
        metric.statistics = by_trial[:, 0] if by_trial.shape[1] == 1 else by_trial.sum(axis=1)
        metric.value = float(metric.definition.value_of()(metric.statistics.sum(axis=0)))
    elif scored.value is not None:
        name = scored.evaluator.name
        raw = score_for(scored.value, part, name)
        metric.value = raw.get("score")
        for column, slices in scored.slices.items():
            by_value = {value: score_for(cell, part, name) for value, cell in slices.items()}
            metric.slices[column] = {
                value: own["score"] for value, own in by_value.items() if "score" in own
            }


def score_lines(scored: Scored, part: str, metric: Metric, ids: Any) -> Iterator[Any]:
    """The metric's lines of scores.parquet, in the order of the rows. `ids` is an Arrow array."""
    trials = metric.status.shape[1]
    statuses = arrow.texts(STATUSES)
    part = "" if metric.is_dataset_level else part
    start = 0
    for batch in scored.samples.batches():
        size = len(batch["raw_scores"])
        lines = np.arange(start, start + size)
        start += size
        columns = {
            "row_id": ids.take(arrow.numbers(lines // trials)),
            "trial": arrow.numbers(lines % trials),
            "metric": arrow.texts([metric.name]).take(arrow.numbers(np.zeros(size, np.int8))),
            "score": arrow.numbers(metric.scores.ravel()[lines]),
            "status": statuses.take(arrow.numbers(metric.status.ravel()[lines])),
            "row_score": arrow.numbers(metric.values[lines // trials]),
        }
        if part or not _all_bare(batch["raw_scores"]):
            raw_scores = [
                score_for(cell, part, scored.evaluator.name) for cell in batch["raw_scores"]
            ]
            for name in set(_TEXTS).intersection(set().union(*raw_scores)):
                columns[name] = arrow.texts([_text(raw.get(name)) for raw in raw_scores])
        for name in batch.keys() & _MEASURES:
            columns[name] = arrow.numbers(np.array(batch[name], np.float64))
        arrays = [columns.get(field.name, pa.nulls(size, field.type)) for field in SCHEMA]
        yield pa.record_batch(arrays, schema=SCHEMA)


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else dumps(value).decode()
