"""One stage while it runs: its cache, its executor and its counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evalpipe.cache.keys import Keys
from evalpipe.cache.results import StageCache
from evalpipe.core.call import Usage
from evalpipe.core.mapping import ABSENT, Arguments
from evalpipe.core.score import NOT_RUN, RawScores, error_in, failure, to_raw_scores
from evalpipe.core.table import Table, pick
from evalpipe.engine.executors.executor import Executor
from evalpipe.engine.invoke import Job, Outcome, Task, column_scores, decode_outcome, storable
from evalpipe.engine.planning.planner import Stage
from evalpipe.engine.spot_check import SpotCheck
from evalpipe.llm.ledger import Account

_BATCH = 64
"""Samples in one call of a columnar function that is not cheap."""


@dataclass
class StageStats:
    """`account` has what this command used, and `usage` what the rows did, reused or not."""

    total: int
    account: Account
    done: int = 0
    computed: int = 0
    reused: int = 0
    errors: int = 0
    lacking: int = 0
    """In a forecast, the results that the cache does not have."""
    seconds: float = 0.0
    provider_seconds: float = 0.0
    fallbacks: int = 0
    is_measured_afresh: bool = True
    reused_requests: int = 0
    """Those behind the results that were reused whole."""
    usage: Usage = field(default_factory=Usage)

    def count(self, outcome: Outcome, reused: bool, is_target: bool) -> None:
        self.done += 1
        error = outcome.error
        if not is_target and type(outcome.value) is list:
            error = error_in(outcome.value)
        if error and error.startswith(NOT_RUN) and not outcome.usage:
            return
        self.reused += reused
        self.computed += not reused
        self.errors += error is not None
        if reused or outcome.any_replayed:
            self.is_measured_afresh = False
        self.fallbacks += outcome.is_fallback and error is None
        self.seconds += outcome.seconds or 0.0
        if outcome.usage:
            self.usage.add(outcome.usage)
        if not reused:
            self.provider_seconds += outcome.provider_seconds

    def typical(self) -> Usage | None:
        """What one result used on average."""
        usage, count = self.usage, self.computed + self.reused
        if not count:
            return None
        cost = usage.cost and usage.cost / count
        return Usage(usage.input_tokens // count, usage.output_tokens // count, cost)

    def facts(self) -> dict[str, Any]:
        results = self.computed + self.reused
        usage, account = self.whole_usage(), self.account
        return {
            "computed": self.computed,
            "reused": self.reused,
            "errors": self.errors,
            "fallbacks": self.fallbacks,
            "requests": {"sent": account.sent, "replayed": account.replayed + self.reused_requests},
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "tokens": usage.tokens,
            "cost": usage.cost,
            "spent": account.spent.cost,
            "latency": self.seconds / results if self.seconds else None,
        }

    def whole_usage(self) -> Usage:
        """That of the rows, and of the stage's requests that belong to no row."""
        usage = Usage()
        usage.add(self.usage)
        usage.add(self.account.outside_rows)
        return usage


@dataclass
class StageRun:
    stage: Stage
    job: Job
    shelf: StageCache | None
    stats: StageStats
    spot_check: SpotCheck | None = None
    keys: Keys = field(default_factory=Keys)
    executor: Executor | None = None
    samples: Table = field(default_factory=Table)
    """An evaluator's raw scores and measures for each sample."""

    def look_up(
        self, arguments: Arguments, places: Sequence[int], trials: list[int]
    ) -> tuple[list[tuple[int, bytes, Outcome]], list[tuple[int, bytes]]]:
        """The samples at these places, each with its key: those that are cached, and the others."""
        values = arguments.raw
        if len(places) < arguments.size:
            values, trials = pick(values, places), [trials[place] for place in places]
        keys = self.keys.of(values, trials)
        if self.shelf is None:
            return [], list(zip(places, keys, strict=True))
        found = list(zip(places, keys, self.shelf.get(keys), strict=True))
        hits = [(place, key, decode_outcome(data)) for place, key, data in found if data]
        return hits, [(place, key) for place, key, data in found if not data]

    def count(self, outcome: Outcome, is_cached: bool) -> None:
        """A prompt's or a judge's result is also reused if all its requests were replayed."""
        is_reused = is_cached or (outcome.all_replayed and not self.job.runs_user_code)
        self.stats.count(outcome, is_reused, self.stage.step == "run")
        if is_cached:
            self.stats.reused_requests += outcome.requests

    def keep(self, key: bytes, data: bytes) -> None:
        if self.shelf is not None and (masked := storable(data)):
            self.shelf.put(key, masked)

    def tasks(
        self, arguments: Arguments, trials: list[int], misses: list[tuple[int, bytes]], tickets: Any
    ) -> list[Task]:
        """`tickets` gives what a task carries for a sample's place and key, to be handed back."""
        if self.job.gives == "column":
            groups = [misses[start : start + _BATCH] for start in range(0, len(misses), _BATCH)]
            return [
                Task(
                    _copied(columns_of(arguments, [place for place, _ in group])),
                    trials[group[0][0]],
                    len(group),
                    group[0][1],
                    [tickets(*miss) for miss in group],
                )
                for group in groups
            ]
        nested = self.job.runs_user_code and any(
            not {list, dict}.isdisjoint(map(type, cells)) for cells in arguments.typed.values()
        )
        rows = arguments.rows([place for place, _ in misses])
        return [
            Task(_copied(row) if nested else row, trials[miss[0]], 1, miss[1], (tickets(*miss),))
            for row, miss in zip(rows, misses, strict=True)
        ]

    def compute(self, arguments: Arguments, places: Sequence[int]) -> list[RawScores]:
        """The raw scores of a cheap built-in, worked out here and now."""
        fn, params = self.job.fn, self.job.params
        self.stats.computed += len(places)
        self.stats.done += len(places)
        raw_scores: list[RawScores] = []
        if self.job.gives == "column":
            try:
                raw_scores = column_scores(
                    fn(**columns_of(arguments, places), **params), len(places)
                )
            except Exception as error:
                raw_scores = [[failure(error)]] * len(places)
        else:
            for row in arguments.rows(places):
                try:
                    raw_scores.append(to_raw_scores(fn(**row, **params)))
                except Exception as error:
                    raw_scores.append([failure(error)])
        if list in set(map(type, raw_scores)):
            self.stats.errors += sum(error_in(each) is not None for each in raw_scores)
        return raw_scores


def columns_of(arguments: Arguments, places: Sequence[int]) -> dict[str, Any]:
    """The arguments of a columnar function."""
    columns = arguments.typed if len(places) == arguments.size else pick(arguments.typed, places)
    return {
        name: [None if cell is ABSENT else cell for cell in cells] if arguments.has_gaps else cells
        for name, cells in columns.items()
    }


def _copied(value: Any) -> Any:
    """A copy for a user's function, which may change what other stages are yet to read."""
    if type(value) is list:
        return list(map(_copied, value))
    return {key: _copied(item) for key, item in value.items()} if type(value) is dict else value
