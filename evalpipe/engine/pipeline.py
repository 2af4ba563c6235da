"""What a spec and a Python call both come to, and how it is to be run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from evalpipe.core.call import Freshness
from evalpipe.core.dataset import Dataset
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.settings import Strict
from evalpipe.core.target import Target
from evalpipe.llm.channel import RETRIES
from evalpipe.llm.session import Session
from evalpipe.results.gates import Gate

TARGET = "target"


def unimported(frame: Any = None, **arguments: Any) -> None:
    """Stands in a dry run for a function whose module can't be imported without a request."""


class ExecutionSettings(Strict):
    """How the work is done. None of it changes a result."""

    backend: Literal["threading", "loky", "dask"] = "threading"
    n_jobs: int | None = Field(
        default=None, ge=1, description="Calls of a function at once: 16, or a process a core."
    )
    address: str | None = Field(default=None, description="The address of a dask scheduler to use.")
    retries: int = Field(
        default=RETRIES, ge=0, description="How often a request is retried after a temporary error."
    )
    timeout: float | None = Field(
        default=None, gt=0, description="Seconds for a request (default 300) or a function."
    )
    max_error_rate: float = Field(
        default=0,
        ge=0,
        le=1,
        description="The share of rows that may have an error, or a fallback.",
    )
    max_cost: float | None = Field(default=None, ge=0, description="Dollars for one command.")


@dataclass(frozen=True)
class Pipeline:
    """One run, before it is planned. `spec` and `overrides` are only stored with it."""

    name: str
    dataset: Dataset
    target: Target | None
    evaluators: Sequence[Evaluator]
    session: Session
    n_trials: int = 1
    model: str | None = None
    group_by: Sequence[str] = ()
    gates: Mapping[str, Gate] = field(default_factory=dict)
    baseline: Path | None = None
    execution: ExecutionSettings = field(default_factory=ExecutionSettings)
    spec: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    files: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    """The prompt files that each stage was given, so that a plan can name one that changed."""

    @property
    def env(self) -> Mapping[str, str | None]:
        return self.target.env if self.target else {}


@dataclass(frozen=True)
class Options:
    """What the command line, or a Python call, asks of all its runs.

    `refresh` names the stages to compute afresh; True is all of them.
    """

    outputs: Path
    save: bool = True
    cache: bool = True
    resume: bool = False
    refresh: bool | Sequence[str] = False
    until_decided: bool = False
    progress: bool = False
    on_result: Callable[[dict[str, Any]], object] | None = None
    note: str | None = None
    dry_run: bool = False
    """Whether the runs are only planned, so that no request may be sent."""

    def freshness(self, stage: str) -> Freshness:
        is_refreshed = self.refresh if isinstance(self.refresh, bool) else stage in self.refresh
        return Freshness.THIS_COMMAND if is_refreshed else Freshness.ANY
