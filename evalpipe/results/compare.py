"""Better, worse or inconclusive: each candidate against a base, on paired rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.results.metric import ERROR, Metric, can_compare
from evalpipe.results.pairing import Pairs, difference
from evalpipe.results.run import Run
from evalpipe.results.stats.intervals import ALPHA
from evalpipe.results.stats.paired import rows_needed

_LISTED = 10


def pair_rows(base: Run, candidate: Run) -> Pairs:
    """By id where both runs have ids in common, and otherwise by content. Never by position."""
    have_ids = base.summary["id_column"] and candidate.summary["id_column"]
    if have_ids and len(pairs := Pairs.of(base.ids, candidate.ids)):
        return pairs
    return Pairs.of(base.keys(by_id=False), candidate.keys(by_id=False))


def compare_runs(runs: Sequence[Run], strict: bool = True) -> list[dict[str, Any]]:
    """A comparison for each later run and each metric that it shares with the first.

    With `strict`, a candidate that has no row or no metric in common with the base is an error.
    """
    base, comparisons = runs[0], []
    for candidate in runs[1:]:
        pairs = pair_rows(base, candidate)
        shared = [name for name in candidate.metrics if name in base.metrics]
        if strict and not (shared and len(pairs)):
            what = "row, by id, input or other fields" if shared else "metric"
            raise UsageError(f"The runs {base.id} and {candidate.id} have in common no {what}.")
        comparisons += [_compare(base, candidate, name, pairs, len(runs) - 1) for name in shared]
    return comparisons


def _compare(base: Run, candidate: Run, name: str, pairs: Pairs, rivals: int) -> dict[str, Any]:
    before, after = base.metric(name), candidate.metric(name)
    both, alpha = pairs.scored(before, after), ALPHA / rivals
    looked = any(run.summary.get("sequential") for run in (base, candidate))
    found: dict[str, Any] = {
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
    }
    notes = _cautions(before, after, pairs)
    if tested := difference(before, after, both, alpha, looked):
        figure, test = tested
        found |= {"figure": figure, "difference": test.value, "ci": test.ci}
        found["p"] = min(1.0, test.p * rivals)
        if test.p >= alpha:
            found["rows_needed"] = rows_needed(test, len(both), alpha)
        elif test.value:
            found["verdict"] = "better" if test.value * after.definition.sign > 0 else "worse"
    elif before.value is not None and after.value is not None:
        found["difference"] = after.value - before.value
        notes.append("a single value for the dataset can't be tested")
    if not after.is_whole and not before.is_whole:
        found |= _changes(before, after, both, candidate)
    old, new = before.definition.identity, after.definition.identity
    differs = old != new and can_compare(old, new)
    return found | {"evaluator_differs": differs, "notes": notes}


def _cautions(before: Metric, after: Metric, pairs: Pairs) -> list[str]:
    old, new, notes = before.definition, after.definition, []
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
        notes.append(f"rows that failed are left out: {failed[0]} of the base, {failed[1]} here")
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
