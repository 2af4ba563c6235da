"""The run folders under outputs: naming, finding, listing and deleting them."""

import glob
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.files import outputs_folder
from evalpipe.core.times import moment
from evalpipe.core.values import loads
from evalpipe.results.run import FORMAT, Run, metric_names

Outputs = str | Path | None

_STATUSES = ("passed", "failed", "incomplete")


def new_id() -> str:
    """The time in UTC, and a random ending."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"


def folder_name(name: str) -> str:
    """A spec's name as one safe part of a path."""
    return re.sub(r"[^\w.@+ -]", "_", name).strip(". ")[:100] or "run"


def open_run(folder: Path) -> Run:
    try:
        summary = loads((folder / "summary.json").read_bytes())
        newer = summary["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder} can't be read as a run: {error}") from None
    if newer:
        raise UsageError(f"{folder} was written by a newer evalpipe. Upgrade to read it.")
    files = {name: folder / f"{name}.parquet" for name in ("rows", "scores", "statistics")}
    return Run(summary | {"path": str(folder)}, dict(files))


def list_runs(outputs: Outputs = None, name: str | None = None) -> list[Run]:
    """The stored runs, or those of one spec, oldest first."""
    runs = []
    pattern = f"{glob.escape(folder_name(name)) if name else '*'}/*/summary.json"
    for summary in outputs_folder(outputs).glob(pattern):
        with suppress(UsageError):
            runs.append(open_run(summary.parent))
    return sorted(runs, key=lambda run: run.summary["created"])


def status_of(run: Run) -> str:
    if not run.is_complete:
        return "incomplete"
    return "passed" if run.passed else "failed"


def choose_runs(
    outputs: Outputs,
    name: str | None,
    metric: str | None,
    since: str | None,
    overrides: Sequence[str],
    status: str | None,
) -> list[Run]:
    """The runs that have all that is given. `overrides` are as they were typed: key=value."""
    if status is not None and status not in _STATUSES:
        raise UsageError(f'There is no status "{status}".{suggest(status, _STATUSES)}')
    runs = list_runs(outputs, name)
    start = moment(since, 0)
    known = metric_names(runs)
    if metric and runs and metric not in known:
        raise UsageError(f'No run has a metric "{metric}".{suggest(metric, sorted(known))}')
    return [
        run
        for run in runs
        if (not metric or metric in run.metrics)
        and moment(run.summary["created"], 0) >= start
        and all(f" {text} " in f" {label(run.summary['overrides'])} " for text in overrides)
        and status in (None, status_of(run))
    ]


def find_runs(reference: "str | Path | Run", outputs: Outputs = None) -> list[Run]:
    """The run with this folder or id. A spec's name gives the runs of its latest command."""
    if isinstance(reference, Run):
        return [reference]
    text = str(reference)
    path = Path(text).expanduser()
    if (path / "summary.json").is_file():
        return [open_run(path)]
    root = outputs_folder(outputs)
    if runs := list_runs(outputs, path.stem if path.suffix in (".yaml", ".yml") else text):
        sweep = runs[-1].summary.get("sweep")
        return [run for run in runs if run.summary.get("sweep") == sweep] if sweep else runs[-1:]
    folders = [summary.parent for summary in root.glob("*/*/summary.json")]
    matches = [f for f in folders if text in (f.name, f.name[-6:], f"{f.parent.name}/{f.name}")]
    if len(matches) != 1:
        hint = suggest(text, sorted({folder.parent.name for folder in folders}))
        raise UsageError(f'There is no run "{text}" in {root}.{hint}')
    return [open_run(matches[0])]


def find_run(reference: "str | Path | Run", outputs: Outputs = None, sure: bool = False) -> Run:
    """One run. Where a name means a sweep's runs: the last, or with `sure` an error."""
    runs = find_runs(reference, outputs)
    if sure and len(runs) > 1:
        options = "".join(f"\n  {run.id}  {label(run.summary['overrides'])}" for run in runs)
        raise UsageError(
            f'"{reference}" could mean any run of its latest sweep. Name one:{options}'
        )
    return runs[-1]


def label(overrides: dict[str, Any]) -> str:
    """A run's overrides, as they could be typed."""
    return " ".join(f"{key}={value}" for key, value in overrides.items())


def delete_run(run: Run) -> None:
    assert run.path
    (run.path / "summary.json").unlink()
    shutil.rmtree(run.path)
