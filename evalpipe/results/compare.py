"""Better, worse or inconclusive: each candidate against a base, on paired rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalpipe.core.errors import UsageError
from evalpipe.results.aggregators import quantile_of
from evalpipe.results.metric import ERROR, Metric, can_compare
from evalpipe.results.pairing import Pairs, difference
from evalpipe.results.provenance import differences
from evalpipe.results.run import Run
from evalpipe.results.stats.intervals import ALPHA
from evalpipe.results.stats.paired import Difference, holm, mean_difference, rows_needed

_LISTED = 10
_UNFAIR_TIMINGS = (
    "timings get a verdict only from one sweep that measures every run afresh, as with a gate on "
    "them or with --no-cache, and not across target.env"
)


def pair_rows(base: Run, candidate: Run) -> Pairs:
    """By id where both runs have ids in common, and otherwise by content. Never by position.

    Rows with one id and different inputs are different rows.
    """
    if base.summary["id_column"] and candidate.summary["id_column"]:
        pairs = Pairs.of(base.ids, candidate.ids).of_the_same_input(base.inputs, candidate.inputs)
        if len(pairs):
            return pairs
    return Pairs.of(base.keys(by_id=False), candidate.keys(by_id=False))


def compare_runs(
    runs: Sequence[Run], strict: bool = True, metrics: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """A comparison for each later run and each metric that it shares with the first.

    With `strict`, a candidate that has no row or no metric in common with the base is an error.
    """
    base = runs[0]
    compared: list[_Comparison] = []
    for candidate in runs[1:]:
        pairs = pair_rows(base, candidate)
        shared = [name for name in metrics or candidate.metrics if name in base.metrics]
        if strict and not (shared and len(pairs)):
            what = "row, by id and input or by other fields" if shared else "metric"
            raise UsageError(f"The runs {base.id} and {candidate.id} have in common no {what}.")
        spec_changes = differences(base.spec, candidate.spec)
        compared += [_Comparison(base, candidate, name, pairs, spec_changes) for name in shared]
    for name in dict.fromkeys(each.name for each in compared):
        tested = [each for each in compared if each.name == name and each.test]
        corrected = holm([each.test.p for each in tested if each.test])
        for each, p in zip(tested, corrected, strict=True):
            each.decide(p, len(tested))
    return [each.found for each in compared]


class _Comparison:
    """One candidate against the base in one metric. `found` is what the JSON holds of it."""

    def __init__(
        self, base: Run, candidate: Run, name: str, pairs: Pairs, spec_changes: list[dict[str, Any]]
    ) -> None:
        self.name = name
        self.before = before = base.metric(name)
        self.after = after = candidate.metric(name)
        self.base_errors = _rows_of_errors(before, pairs.base)
        self.candidate_errors = _rows_of_errors(after, pairs.candidate)
        both = pairs.scored(before, after)
        self.test: Difference | None = None
        self.found: dict[str, Any] = {
            "metric": name,
            "base": base.id,
            "candidate": candidate.id,
            "difference": None,
            "ci": None,
            "p": None,
            "verdict": "inconclusive",
            "paired": len(both),
            "unpaired": base.summary["rows"] + candidate.summary["rows"] - 2 * len(pairs),
            "unscored": len(pairs) - len(both),
            "evaluator_differs": after.definition.differs_from(before.definition),
            "notes": _cautions(before, after, pairs),
            "differences": spec_changes,
        }
        if len(both) < max(before.scored[pairs.base].sum(), after.scored[pairs.candidate].sum()):
            self._note(f"the change is over the {len(both):,} rows that are scored in both runs")
        if _is_timing(base, before) or _is_timing(candidate, after):
            self._test_timings(base, candidate, both)
        else:
            looked = any(run.summary.get("sequential") for run in (base, candidate))
            self._test(both, looked)
        if not after.is_dataset_level and not before.is_dataset_level:
            self.found |= _changes(before, after, both, candidate)

    def decide(self, p: float, candidates: int) -> None:
        """Give the verdict, from the p-value as corrected for the number of candidates."""
        assert self.test
        self.found["p"] = p
        if p >= ALPHA:
            paired = self.found["paired"]
            self.found["rows_needed"] = rows_needed(self.test, paired, ALPHA / candidates)
        elif self.test.value:
            is_better = self.test.value * self.after.definition.sign > 0
            if is_better:
                leader_failed_more = self.candidate_errors > self.base_errors
            else:
                leader_failed_more = self.base_errors > self.candidate_errors
            if leader_failed_more:
                self._note("the run that leads also had more errors, so there is no verdict")
            else:
                self.found["verdict"] = "better" if is_better else "worse"

    def _test(self, both: Pairs, looked: bool = False) -> None:
        if tested := difference(self.before, self.after, both, ALPHA, looked):
            self._record(*tested)
        elif self.before.value is not None and self.after.value is not None:
            self.found["difference"] = self.after.value - self.before.value
            self._note("a single value for the dataset can't be tested")

    def _test_timings(self, base: Run, candidate: Run, both: Pairs) -> None:
        """Rows of one turn share the machine's load, so turns are the unit. The first warms up."""
        turn = _rows_a_turn(base)
        is_one_sweep = base.summary.get("sweep") == candidate.summary.get("sweep")
        if not turn or turn != _rows_a_turn(candidate) or not is_one_sweep:
            self._test(both)  # for the difference alone
            self.test = None
            self.found["ci"] = None
            self._note(_UNFAIR_TIMINGS)
            return
        warm = both.where((both.base >= turn) & (both.candidate >= turn))
        if self.after.is_dataset_level or quantile_of(self.after.definition.aggregate) is not None:
            self._test(warm)
        elif len(warm):
            changes = self.after.values[warm.candidate] - self.before.values[warm.base]
            turns = np.unique(warm.candidate // turn, return_inverse=True)[1]
            means = np.bincount(turns, changes) / np.bincount(turns)
            self._record("mean", mean_difference(means, float(np.abs(changes).max()), ALPHA))

    def _record(self, figure: str, test: Difference) -> None:
        self.test = test
        self.found |= {"figure": figure, "difference": test.value, "ci": test.ci}

    def _note(self, text: str) -> None:
        self.found["notes"].append(text)


def _rows_of_errors(metric: Metric, rows: NDArray[np.intp]) -> float:
    """How many of these rows failed. A row counts by the share of its trials that did."""
    return float((metric.status[rows] == ERROR).mean(axis=1).sum())


def _is_timing(run: Run, metric: Metric) -> bool:
    if "timings" in run.summary:
        return metric.definition.evaluator in run.summary["timings"]["evaluators"]
    # A run of release 0.1 does not record which of its evaluators are timings.
    return metric.definition.evaluator == "latency" and "target" in run.summary["stages"]


def _rows_a_turn(run: Run) -> int | None:
    turn: int | None = run.summary.get("timings", {}).get("rows_a_turn")
    return turn


def _cautions(before: Metric, after: Metric, pairs: Pairs) -> list[str]:
    old = before.definition
    new = after.definition
    notes = []
    if list(old.judges) != list(new.judges):
        notes.append(f"the judge differs: {', '.join(old.judges)}, then {', '.join(new.judges)}")
    elif not can_compare(old.identity, new.identity):
        notes.append(
            "an earlier release made the first run, so an edit to the evaluator can't show"
        )
    elif old.identity != new.identity:
        notes.append("the evaluator differs in its settings, prompt or code")
    failed = [
        int((metric.status[rows] == ERROR).all(axis=1).sum())
        for metric, rows in ((before, pairs.base), (after, pairs.candidate))
    ]
    if any(failed):
        notes.append(f"rows with errors are left out: {failed[0]} of the base, {failed[1]} here")
    return notes


def _changes(before: Metric, after: Metric, both: Pairs, candidate: Run) -> dict[str, Any]:
    old, new = before.values[both.base], after.values[both.candidate]
    gains = np.round((new - old) * after.definition.sign, 12)
    worst = [n for n in np.argsort(gains, kind="stable")[:_LISTED].tolist() if gains[n] < 0]
    regressed = [
        {"row_id": candidate.ids[both.candidate[n]], "base": was, "candidate": now}
        for n, was, now in zip(worst, old[worst].tolist(), new[worst].tolist(), strict=True)
    ]
    counts = {"rows_better": int((gains > 0).sum()), "rows_worse": int((gains < 0).sum())}
    return counts | {"regressed": regressed}
