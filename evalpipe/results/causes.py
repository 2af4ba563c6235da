"""Groups a run's errors by their cause, so that a thousand of one kind read as one."""

import re
from collections.abc import Iterator

from evalpipe.core.score import USER_FAILED, listed, of_failed_target
from evalpipe.results.record import Record
from evalpipe.results.summary_types import ErrorCause

_VARYING = re.compile(r"(?<!HTTP )\b\d[\d.]*|'.*'|\".*\"")


def cause_of(error: str) -> str:
    """The start of its first line, without the numbers and quoted texts that differ by row."""
    return _VARYING.sub("_", error[:300].partition("\n")[0])[:60]


def causes_in(record: Record, ids: list[str]) -> list[ErrorCause]:
    """Errors by stage and cause, the commonest first, each with one example."""
    causes: dict[tuple[str, str], ErrorCause] = {}
    for stage, sample, error in _own_errors(record):
        row_id = ids[sample // record.n_trials]
        example = ErrorCause(stage=stage, count=0, row_id=row_id, error=error[:2000])
        causes.setdefault((stage, cause_of(error)), example)["count"] += 1
    return sorted(causes.values(), key=lambda cause: -cause["count"])


def _own_errors(record: Record) -> Iterator[tuple[str, int, str]]:
    """Each error, under the stage and the sample in which it arose. A stop is no stage's."""
    if record.has_target:
        for sample, error in enumerate(record.rows.column("target_error")):
            if error and of_failed_target(error)["origin"] != "stop":
                yield "user" if error.startswith(USER_FAILED) else "target", sample, error
    for scored in record.scored:
        cells = (c for batch in scored.samples.batches(["raw_scores"]) for c in batch["raw_scores"])
        for sample, raw_scores in enumerate(cells):
            own = (raw for raw in listed(raw_scores) if "error" in raw and "origin" not in raw)
            if first := next(own, None):
                yield scored.evaluator.name, sample, first["error"]
