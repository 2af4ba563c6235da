"""A plan: the DAG of one run's stages, with all that running them needs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Generic, TypeVar

from evalpipe.cache.fingerprint import Fingerprint
from evalpipe.core.call import Freshness
from evalpipe.core.columns import TIMINGS
from evalpipe.core.errors import at
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.mapping import Binding
from evalpipe.core.target import Target
from evalpipe.engine.pipeline import TARGET, Pipeline
from evalpipe.engine.samples import Samples
from evalpipe.llm.model import Model
from evalpipe.llm.session import Session
from evalpipe.results.baseline import Baseline
from evalpipe.targets.conversations.target import ConversationTarget

Work = TypeVar("Work", bound=Target | Evaluator, covariant=True)

LOAD = "(load)"
AGGREGATE = "(aggregate)"
"""The two ends of the DAG, under names that no evaluator would have."""

SCORES = "scores"
"""The column through which an evaluator reads the results of others."""


class Step(StrEnum):
    """The kind of a stage, as `evalpipe plan` names it."""

    LOAD = "load"
    RUN = "run"
    SCORE = "score"
    AGGREGATE = "aggregate"


@dataclass(frozen=True)
class Reuse:
    """How a stage is reused: under which fingerprint, and whether its whole results are kept."""

    fingerprint: Fingerprint
    is_cached: bool
    note: str | None = None


@dataclass(frozen=True)
class Stage(Generic[Work]):
    """A node of the DAG that calls a function: the target, or an evaluator."""

    name: str
    work: Work
    binding: Binding
    after: tuple[str, ...]
    """Its incoming edges: the stages that must be done with a sample before it starts on that."""
    reuse: Reuse | None
    """None for a cheap built-in, which is computed in line."""
    freshness: Freshness
    models: tuple[Model, ...]
    """Those that it is known to call through evalpipe's own client."""
    identity: str = ""
    upstream_metrics: Mapping[str, str] = field(default_factory=dict)
    """The metrics that it reads, each with the evaluator that gives it."""
    is_batched: bool = False
    """Whether its requests wait for a provider's batch API."""

    @property
    def step(self) -> Step:
        return Step.RUN if isinstance(self.work, Target) else Step.SCORE

    @property
    def is_dataset_level(self) -> bool:
        """Whether it needs every sample at once."""
        return self.work.scope in ("frame", "dataset")

    @property
    def is_timing(self) -> bool:
        """Whether it scores how long the target took."""
        return any(map(self.binding.reads, TIMINGS))

    @property
    def conversation(self) -> ConversationTarget | None:
        return self.work if isinstance(self.work, ConversationTarget) else None

    def located(self) -> AbstractContextManager[None]:
        """Places a UsageError at this stage in the spec."""
        return located(self.name)


AnyStage = Stage[Target | Evaluator]


def located(stage: str) -> AbstractContextManager[None]:
    if stage == TARGET:
        return at(TARGET, subject="the target")
    return at("evaluators", stage, subject=f'evaluator "{stage}"')


@dataclass(frozen=True)
class Plan:
    """One run, checked and ready. `evaluators` is in the spec's order, whatever the edges are."""

    pipeline: Pipeline
    samples: Samples
    columns: list[str]
    """Those of the samples, and those that the target adds."""
    target: Stage[Target] | None
    evaluators: Sequence[Stage[Evaluator]]
    fields: Mapping[str, str]
    group_by: list[str]
    baseline: Baseline | None
    notes: list[str]
    replan: "Callable[[], Plan] | None" = None
    """In a sweep over `target.env`: imports the app for this run, and plans it again."""

    @property
    def session(self) -> Session:
        return self.pipeline.session

    @property
    def stages(self) -> list[AnyStage]:
        return [self.target, *self.evaluators] if self.target else list(self.evaluators)

    @cached_property
    def edges(self) -> dict[str, tuple[str, ...]]:
        """For each node, those that it comes after. The nodes are in an order that can be run."""
        edges = {LOAD: (), **{stage.name: stage.after for stage in self.stages}}
        edges[AGGREGATE] = tuple(stage.name for stage in self.evaluators or self.stages)
        order = []
        places = {name: place for place, name in enumerate(edges)}
        graph = TopologicalSorter(edges)
        graph.prepare()
        while graph.is_active():
            ready = sorted(graph.get_ready(), key=places.__getitem__)
            order += ready
            graph.done(*ready)
        return {name: edges[name] for name in order}

    @property
    def timings(self) -> list[str]:
        """The evaluators that score how long the target took."""
        return [stage.name for stage in self.evaluators if stage.is_timing]

    @property
    def has_target(self) -> bool:
        """Whether the outputs are a target's, now or in the run that is rescored."""
        return bool(self.target or self.pipeline.dataset.source.get("has_target"))
