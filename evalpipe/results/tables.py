"""A run as tables for people: its rows beside their scores, and its metrics."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

if TYPE_CHECKING:
    import pandas as pd

    from evalpipe.results.run import Run

DETAILS = ("score", "label", "explanation", "status", "error", "duration")


def score_columns(run: "Run") -> Any:
    """An Arrow table with a line for each row and trial, and columns for each metric."""
    scores = run.reader("scores")
    columns: dict[str, Any] = {}
    for name, definition in run.summary["definitions"].items():
        if definition["scope"] != "dataset":
            found = scores.span(run.span_of(name), DETAILS)
            columns |= {f"{name}_{detail}": found[detail] for detail in DETAILS}
    return pa.table(columns)


def row_columns(run: "Run") -> list[str]:
    """The columns of rows.parquet that belong in such a table, the dataset's own first."""
    hidden = {"row_id", "trace", "target_started", "target_traceback"}
    if run.n_trials == 1:
        hidden.add("trial")
    columns = [name for name in run.reader("rows").columns if name not in hidden]
    return sorted(columns, key=lambda name: name not in run.summary["columns"])


def rows_with_scores(run: "Run") -> "pd.DataFrame":
    """If a DataFrame was evaluated, the result keeps its index and types."""
    import pandas as pd

    own = run.summary["columns"]
    names = [name for name in row_columns(run) if run.frame is None or name not in own]
    parts = [run.reader("rows").to_pandas(names), score_columns(run).to_pandas()]
    index: Any = pd.RangeIndex(run.summary["rows"] * run.n_trials)
    if run.frame is not None:
        given = run.frame if run.n_trials == 1 else run.frame.iloc[index // run.n_trials]
        renamed = {name: f"data_{name}" for name in names}
        if "output" in names:
            renamed["output"] = "recorded_output"
        parts.insert(0, given.rename(columns=renamed).reset_index(drop=True))
        index = given.index
    parts[0] = parts[0].rename(columns={name: f"data_{name}" for name in parts[-1].columns})
    return pd.concat(parts, axis=1).set_axis(index)


def metrics_html(run: "Run") -> str:
    import pandas as pd

    kept = ("mean", "value", "ci", "scored", "skipped", "errors")
    rows = {name: {k: own[k] for k in kept if k in own} for name, own in run.metrics.items()}
    table = pd.DataFrame.from_dict(rows, orient="index")
    if gates := run.summary["gates"]:
        outcomes = {gate["metric"]: "passed" if gate["passed"] else "FAILED" for gate in gates}
        table = table.assign(gate=pd.Series(outcomes))
    with pd.option_context("display.precision", 3):
        return table.to_html(na_rep="")
