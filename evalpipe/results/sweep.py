"""The runs of one command or comparison."""

import html
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalpipe.results.compare import compare_runs
from evalpipe.results.ranking import rank_runs
from evalpipe.results.run import Run

if TYPE_CHECKING:
    import pandas as pd

_LONGEST = 48
"""Characters of a value in a run's label."""


class Comparisons(list[dict[str, Any]]):
    """A list of comparisons, each a dict, that a notebook shows as a table."""

    def __init__(self, found: Sequence[dict[str, Any]], labels: dict[str, str]) -> None:
        super().__init__(found)
        self.labels = labels

    def to_pandas(self) -> "pd.DataFrame":
        """A line for each candidate and metric."""
        import pandas as pd

        lines = [
            {"metric": each["metric"]}
            | {side: self.labels[each[side]] for side in ("base", "candidate")}
            | {"verdict": each["verdict"], "difference": each["difference"]}
            | dict(zip(("ci_low", "ci_high"), each["ci"] or (None, None), strict=True))
            | {key: each.get(key) for key in ("p", "paired", "rows_better", "rows_worse")}
            | {"notes": "; ".join(each["notes"])}
            for each in self
        ]
        return pd.DataFrame(lines)

    def _repr_html_(self) -> str:
        return self.to_pandas().to_html(index=False, na_rep="", float_format="{:.3g}".format)


class Sweep:
    """A sequence of Runs, with each later one compared to the first.

    One that holds a single Run also stands in for it: `sweep.summary` is `sweep[0].summary`.
    """

    def __init__(self, runs: Sequence[Run], comparisons: Sequence[dict[str, Any]] = ()) -> None:
        self.runs = list(runs)
        self.report: Path | None = None
        labels = {run.id: label for run, label in zip(self.runs, self.labels, strict=True)}
        self.comparisons = Comparisons(comparisons, labels)

    def __repr__(self) -> str:
        return f"<Sweep of {self.runs}>"

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or len(self.runs) != 1:
            raise AttributeError(f"a sweep has no {name}: each of its runs has")
        return getattr(self.runs[0], name)

    def _repr_html_(self) -> str:
        titles = (f"<h4>{html.escape(label)}</h4>" for label in self.labels)
        tables = (title + run._repr_html_() for title, run in zip(titles, self.runs, strict=True))
        return (self.comparisons._repr_html_() if self.comparisons else "") + "".join(tables)

    def to_pandas(self) -> "pd.DataFrame":
        """Each run's `to_pandas()`, one below another. Of several, `run` says which is which."""
        import pandas as pd

        frames = [run.to_pandas() for run in self.runs]
        if len(frames) == 1:
            return frames[0]
        frames = [frame.rename(columns={"run": "data_run"}) for frame in frames]
        for frame, label in zip(frames, self.labels, strict=True):
            frame.insert(0, "run", label)
        return pd.concat(frames, ignore_index=True)

    @property
    def passed(self) -> bool:
        return all(run.passed for run in self.runs)

    def assert_gates(self) -> None:
        """Raise AssertionError unless every run passed its gates."""
        __tracebackhide__ = True
        for run in self.runs:
            run.assert_gates()

    @cached_property
    def labels(self) -> list[str]:
        """A short name for each run: the overrides that differ, else its name or short id."""
        options = (
            _differing_overrides([run.summary["overrides"] for run in self.runs]),
            [run.name for run in self.runs],
            [run.short_id for run in self.runs],
        )
        distinct = (names for names in options if all(names) and len(set(names)) == len(names))
        return next(distinct, [run.id for run in self.runs])

    @cached_property
    def ranking(self) -> list[dict[str, Any]]:
        """For each metric, the ids of the `best` run, those `tied` with it, and the `cheapest`."""
        return rank_runs(self.runs)

    def label(self, run_id: str) -> str:
        return self.labels[[run.id for run in self.runs].index(run_id)]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        found: dict[str, Any] = {
            "runs": [run.summary for run in self.runs],
            "comparisons": list(self.comparisons),
            "ranking": self.ranking,
        }
        if self.report:
            found["report"] = str(self.report)
        return found


def compared(runs: Sequence[Run], strict: bool = False) -> Sweep:
    """The runs, with each later one compared to the first. `compare_runs` explains `strict`."""
    return Sweep(runs, compare_runs(runs, strict))


def _differing_overrides(overrides: Sequence[dict[str, Any]]) -> list[str]:
    """For each run, such as "top_k=3". A key is cut to its last part, unless two would be alike."""
    keys = dict.fromkeys(key for own in overrides for key in own)
    first = overrides[0] if overrides else {}
    varied = [key for key in keys if any(own.get(key) != first.get(key) for own in overrides)]
    names = [key.rpartition(".")[2] for key in varied]
    if len(set(names)) < len(names):
        names = varied
    parts: list[list[str]] = [[] for _ in overrides]
    for key, name in zip(varied, names, strict=True):
        values = {place: str(own[key]) for place, own in enumerate(overrides) if key in own}
        for place, value in values.items():
            parts[place].append(f"{name}={_shortened(value, values.values())}")
    return [" ".join(own) for own in parts]


def _shortened(value: str, values: Iterable[str]) -> str:
    """A long value, such as a prompt, cut to the part where it first differs from the others."""
    if len(value) <= _LONGEST:
        return value
    prefixes = (os.path.commonprefix([value, other]) for other in values if other != value)  # noqa: RUF071
    shared = max(map(len, prefixes), default=0)
    start = max(value.rfind(" ", 0, shared) + 1, shared - _LONGEST // 2)
    rest = " ".join(value[start:].split())
    if len(rest) > _LONGEST:
        rest = f"{rest[: _LONGEST - 1]}…"
    return f"…{rest}" if start else rest
