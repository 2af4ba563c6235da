"""How far a judge agrees with people's labels, and whether it does so better than another."""

from collections.abc import Mapping
from typing import Any

from evalpipe.results.calibration.against import compare_judges
from evalpipe.results.calibration.judged import row_metric
from evalpipe.results.calibration.measuring import measure
from evalpipe.results.labels.sources import people_of
from evalpipe.results.labels.words import Vocabulary
from evalpipe.results.run import Run
from evalpipe.results.store import Outputs

__all__ = ["calibrate", "measure"]


def calibrate(
    run: Run,
    name: str,
    labels: Any,
    against: str | Run | None = None,
    mapping: Mapping[str, object] | None = None,
    outputs: Outputs = None,
) -> dict[str, Any]:
    """`labels` is the name of a label set or of a column, or a mapping from row ids to labels."""
    row_metric(run, name)  # a wrong metric is reported before any fault in the labels
    people = people_of(run, labels, Vocabulary(run, name, mapping), outputs)
    result = measure(run, name, people)
    if against:
        result["against"] = compare_judges(run, name, people, against, outputs)
    return result
