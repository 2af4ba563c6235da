"""What the engine hands over when the last row is done."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from evalpipe.core.evaluator import Evaluator
from evalpipe.core.score import RawScores
from evalpipe.core.table import Table
from evalpipe.results.baseline import Baseline
from evalpipe.results.gates import Gate
from evalpipe.results.summary_types import RunFacts


@dataclass
class Scored:
    """All that one evaluator said.

    `samples` follows the order of `Record.rows`. It has the column `raw_scores`, and `duration`,
    `tokens` and `cost` if those were measured. With scope `dataset`, `raw_scores` only says which
    samples took part (a number), were skipped or failed. The value then comes from `statistics` (a
    built-in's, zero for samples that took no part), or from `value` and `slices` (a user's
    function's, by column and then by the slice's value as text).
    """

    evaluator: Evaluator
    identity: str
    """A hash of its settings, prompt, judge and project code. Package versions are not in it."""
    judges: list[str]
    samples: Table
    statistics: NDArray[Any] | None = None
    value: RawScores | None = None
    slices: dict[str, dict[str, RawScores]] = field(default_factory=dict)


@dataclass
class Record:
    """One run, before it is aggregated and stored.

    `rows` has a sample for each row and trial, a row's trials together: `row_id` (text), `trial`
    (from 0), the dataset's columns, and those of core.columns.TARGET_COLUMNS that have values.
    A dataset's own `row_id` or `trial` is there as `data_row_id` or `data_trial`, and under a
    target its own `output` as `recorded_output`.
    """

    name: str
    rows: Table
    n_trials: int
    id_column: str | None
    fields: Mapping[str, str]
    """The column that serves as each of input, output, expected and context."""
    scored: list[Scored]
    has_target: bool
    """Whether the target's columns were made by a target, now or in the run that is rescored."""
    facts: RunFacts
    """Goes into the summary as it is."""
    group_by: list[str] = field(default_factory=list)
    gates: Mapping[str, Gate] = field(default_factory=dict)
    baseline: Baseline | None = None
    max_error_rate: float = 0.0
    stopped: str | None = None
    """Why calls ended early. The samples that were not reached are errors."""
    spec: dict[str, Any] = field(default_factory=dict)
    """The resolved spec, without secrets."""
