"""The runs of one command or comparison."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from evalpipe.results.ranking import rank_runs
from evalpipe.results.run import Run


@dataclass
class Sweep:
    """A sequence of Runs, with each later one compared to the first.

    One that holds a single Run also stands in for it: `sweep.summary` is `sweep[0].summary`.
    """

    runs: Sequence[Run]
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    report: Path | None = None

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
        return "".join(
            title + run._repr_html_() for title, run in zip(titles, self.runs, strict=True)
        )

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
        """A short name for each run: the overrides that differ, else its name, else its id."""
        overrides = [run.summary["overrides"] for run in self.runs]
        keys = dict.fromkeys(key for own in overrides for key in own)
        varied = [
            key for key in keys if any(o.get(key) != overrides[0].get(key) for o in overrides)
        ]
        short = {key: key.rpartition(".")[2] for key in varied}
        short = short if len(set(short.values())) == len(short) else {key: key for key in varied}
        options = (
            [
                " ".join(f"{short[key]}={own[key]}" for key in varied if key in own)
                for own in overrides
            ],
            [run.name for run in self.runs],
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
        found = {"runs": [run.summary for run in self.runs], "comparisons": self.comparisons}
        found["ranking"] = self.ranking
        return found | ({"report": str(self.report)} if self.report else {})
