"""Makes a Run of a Record: aggregates it, judges its gates, and writes its files."""

import dataclasses
import io
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import yaml
from numpy.typing import NDArray

from evalpipe import __version__
from evalpipe.core import arrow
from evalpipe.core.columns import MISSING_TRIAL, TARGET_COLUMNS
from evalpipe.core.errors import UsageError
from evalpipe.core.files import published
from evalpipe.core.secrets import scrubbed
from evalpipe.core.values import dumps
from evalpipe.data.parquet import Stored, without_secrets, write_arrow, write_table
from evalpipe.results import gates, scoring, summary
from evalpipe.results.causes import causes_in
from evalpipe.results.metric import ERROR, Metric
from evalpipe.results.record import Record
from evalpipe.results.run import FORMAT, Run

_NAMED_FLAKY = 100
_MOST_CAUSES = 50


def build_run(record: Record, run_id: str, folder: Path | None) -> Run:
    """Write the run into `folder`, or with none keep it in memory. `write_summary` completes it."""
    problems: list[str] = []
    for scored in record.scored:
        scored.samples = without_secrets(scoring.with_lone_labels_flagged(scored))
    found = [
        (scored, part, metric)
        for scored in record.scored
        for part, metric in scoring.metrics_of(scored, record.n_trials, problems)
    ]
    metrics = _by_name([metric for _, _, metric in found])
    ids = record.rows.column("row_id")[:: record.n_trials]
    id_array = arrow.texts(scrubbed(ids))
    lines = chain.from_iterable(scoring.score_lines(*each, id_array) for each in found)
    files = {
        "rows": _store(folder, "rows", lambda to: write_table(to, without_secrets(record.rows))),
        "scores": _store(folder, "scores", lambda to: write_arrow(to, lines, scoring.SCHEMA, {})),
    }
    counted = [metric for metric in metrics.values() if metric.statistics is not None]
    if corpora := {metric.definition.evaluator: metric.statistics for metric in counted}:
        files["statistics"] = _store(folder, "statistics", lambda to: _write_matrices(to, corpora))
    facts = _summary(record, metrics, ids, problems)
    path = str(folder) if folder else None
    run = Run(scrubbed({"format": FORMAT, "id": run_id, "path": path} | facts), files, metrics)
    run.summary["gates"] = _gates(record, run, metrics)
    run.spec = scrubbed(record.spec)
    if folder:
        spec = yaml.safe_dump(run.spec, sort_keys=False, allow_unicode=True)
        (folder / "spec.yaml").write_text(spec, encoding="utf-8")
    return run


def write_summary(run: Run) -> None:
    """Write summary.json. A folder counts as a run once it has that file."""
    if run.path:
        with published(run.path / "summary.json") as draft:
            draft.write_bytes(msgspec.json.format(dumps(run.summary)) + b"\n")


def _by_name(metrics: list[Metric]) -> dict[str, Metric]:
    named: dict[str, Metric] = {}
    for metric in metrics:
        if other := named.get(metric.name):
            both = f'"{other.definition.evaluator}" and "{metric.definition.evaluator}"'
            raise UsageError(
                f'The evaluators {both} both give a metric "{metric.name}". Rename one.'
            )
        named[metric.name] = metric
    return named


def _store(folder: Path | None, name: str, write: Callable[[Any], None]) -> Stored:
    if folder is None:
        write(buffer := io.BytesIO())
        return buffer.getvalue()
    folder.mkdir(parents=True, exist_ok=True)
    write(path := folder / f"{name}.parquet")
    return path


def _write_matrices(sink: Any, matrices: Mapping[str, Any]) -> None:
    columns = {
        name: pa.FixedSizeListArray.from_arrays(arrow.numbers(matrix.ravel()), matrix.shape[1])
        for name, matrix in matrices.items()
    }
    part = pa.record_batch(list(columns.values()), names=list(columns))
    write_arrow(sink, [part], part.schema, {})


def _summary(
    record: Record, metrics: dict[str, Metric], ids: list[str], problems: list[str]
) -> dict[str, Any]:
    figures = {name: summary.figures(metric, problems) for name, metric in metrics.items()}
    if record.n_trials > 1:
        for name, metric in metrics.items():
            flips = np.flatnonzero(metric.flips())
            figures[name] |= {
                "flaky": len(flips),
                "flaky_rows": [ids[n] for n in flips[:_NAMED_FLAKY]],
            }
    slices = {
        column: summary.slice_figures(
            list(metrics.values()), column, record.rows.column(column)[:: record.n_trials], problems
        )
        for column in record.group_by
    }
    failed = _failed_samples(record, metrics)
    causes = causes_in(record, ids) if failed.any() else []
    rest = causes[_MOST_CAUSES:]
    choices = ((each.evaluator.name, each.evaluator.choices) for each in record.scored)
    made = ("row_id", "trial", MISSING_TRIAL, *(TARGET_COLUMNS if record.has_target else ()))
    return {
        "name": record.name,
        "evalpipe": __version__,
        "overrides": {},
        "rows": len(ids),
        "n_trials": record.n_trials,
        "metrics": figures,
        "slices": slices,
        "gates": [],
        "incomplete": _why_incomplete(record, failed, problems),
        "stopped": record.stopped is not None,
        "error_rate": float(failed.mean()),
        "errors": causes[:_MOST_CAUSES],
        "more_errors": {"causes": len(rest), "count": sum(cause["count"] for cause in rest)},
        "choices": {name: own for name, own in choices if own and name in metrics},
        **record.facts,
        "definitions": {name: dataclasses.asdict(m.definition) for name, m in metrics.items()},
        "max_error_rate": record.max_error_rate,
        "reducers": {name: m.reduce for name, m in metrics.items() if isinstance(m.reduce, str)},
        "columns": [name for name in record.rows.columns if name not in made],
        "id_column": record.id_column,
        "fields": dict(record.fields),
    }


def _failed_samples(record: Record, metrics: dict[str, Metric]) -> NDArray[np.bool_]:
    """An error of the target is also an error in each metric, if the run has any."""
    if not metrics:
        return np.array([bool(error) for error in record.rows.column("target_error")])
    failed = np.zeros(len(record.rows), bool)
    for metric in metrics.values():
        failed |= metric.status.ravel() == ERROR
    return failed


def _why_incomplete(record: Record, failed: NDArray[np.bool_], problems: list[str]) -> str | None:
    if record.stopped:
        return record.stopped
    if problems:
        return problems[0]
    if failed.mean() <= record.max_error_rate:
        return None
    unit = "trials" if record.n_trials > 1 else "rows"
    return (
        f"{failed.sum()} of {len(failed)} {unit} have errors, "
        f"and execution.max_error_rate is {record.max_error_rate:g}"
    )


def _gates(record: Record, run: Run, metrics: dict[str, Metric]) -> list[dict[str, Any]]:
    failures = _failures(record, run)
    references = _references(record, run)
    outcomes = []
    for name, gate in record.gates.items():
        if name in metrics:
            outcomes.append(gates.judge(name, gate, metrics[name], failures, references.get(name)))
        else:
            reason = f"no evaluator gave this metric, only {', '.join(metrics)}"
            outcomes.append({"metric": name, "passed": False, "reason": reason})
    return list(scrubbed(outcomes))


def _failures(record: Record, run: Run) -> gates.Failures:
    return gates.Failures(
        are_errors_tolerated=not record.stopped
        and run.summary["error_rate"] <= record.max_error_rate,
        fallbacks=record.facts["fallbacks"],
        are_fallbacks_tolerated=run.tolerates_fallbacks,
    )


def _references(record: Record, run: Run) -> dict[str, gates.Reference]:
    """Each metric of the baseline, if there is one."""
    if not (baseline := record.baseline):
        return {}
    inputs = run.inputs if baseline.inputs else None
    pairs = baseline.pair_with(run.keys(baseline.by_id), inputs)
    looked = bool(record.facts.get("sequential"))
    return {name: gates.Reference(base, pairs, looked) for name, base in baseline.metrics.items()}
