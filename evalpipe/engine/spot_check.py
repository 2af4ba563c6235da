"""Runs a few of a function's cached rows again, before the rest are taken on its `version`."""

import copy
import random
from dataclasses import dataclass, field
from enum import Enum

from evalpipe.engine.tasks import Outcome, Task

ROWS = 3


class Finding(Enum):
    """What running one cached row again showed."""

    AGREES = "the cached results agree with fresh ones"
    STALE = "a cached result differs from two equal fresh ones"
    SAYS_NOTHING = "the function is not repeatable, or could not be run"


@dataclass
class Hit:
    """A cached result, with the task that would compute it again."""

    task: Task
    cached: Outcome
    first: Outcome | None = None
    """The first fresh result, if it differed."""


@dataclass
class SpotCheck:
    """The check of one stage's cached results.

    Hits wait here while any check is running, and are then reused or computed again.
    """

    checked: int = 0
    finding: Finding = Finding.AGREES
    _held: list[Hit] = field(default_factory=list)
    _running: dict[bytes, Hit] = field(default_factory=dict)

    @property
    def is_done(self) -> bool:
        return not self._running and (self.checked == ROWS or self.finding is Finding.STALE)

    def hold(self, hits: list[Hit]) -> list[Task]:
        """Take new hits, and give the checks to run. They are random, so that runs cover more."""
        self._held += hits
        chosen = random.Random().sample(hits, min(len(hits), ROWS - self.checked))
        self.checked += len(chosen)
        self._running |= {hit.task.row: hit for hit in chosen}
        return [_check_of(hit) for hit in chosen]

    def compare(self, task: Task, fresh: Outcome) -> list[Task]:
        """Take a check's result, and give the check to run once more if it differs."""
        hit = self._running.pop(task.row)
        could_run = not fresh.had_failed_request
        if could_run and _same(fresh, hit.first or hit.cached):
            if hit.first:
                self.finding = Finding.STALE
        elif could_run and hit.first is None:
            hit.first = fresh
            self._running[task.row] = hit
            return [_check_of(hit)]
        elif self.finding is Finding.AGREES:
            self.finding = Finding.SAYS_NOTHING
        return []

    def release(self) -> list[Hit]:
        """The hits that were held, once no check is running."""
        if self._running:
            return []
        released = self._held
        self._held = []
        return released

    def note(self, stage: str, reused: int) -> str | None:
        if self.finding is Finding.STALE:
            return (
                f"{stage} was computed again: its `version` is unchanged, but a spot check got "
                "other results. Change the `version` when what the function reads changes."
            )
        checked = f"{self.checked} cached results were run again"
        if self.finding is Finding.SAYS_NOTHING:
            return (
                f"{stage}: {checked}, which says nothing because {self.finding.value}. "
                f"All {reused:,} were reused on your word, its `version`."
            )
        if reused > self.checked:
            rest = f"The other {reused - self.checked:,} were reused on your word, its `version`."
            return f"{stage}: {checked} and agree. {rest}"
        return None


def _check_of(hit: Hit) -> Task:
    """With its own copy of the arguments, since the function may change them."""
    return hit.task._replace(arguments=copy.deepcopy(hit.task.arguments), is_spot_check=True)


def _same(one: Outcome, other: Outcome) -> bool:
    return (one.value, one.error) == (other.value, other.error)
