"""The counts, time and cost of one stage in one run."""

from collections import Counter
from dataclasses import dataclass, field

from evalpipe.core.call import Usage
from evalpipe.engine.tasks import Outcome
from evalpipe.llm.ledger import Account
from evalpipe.results.summary_types import Conversations, StageSummary


@dataclass
class StageStats:
    """A stage's counts. `account` has what this command used, and `usage` what the results did."""

    total: int
    account: Account
    done: int = 0
    computed: int = 0
    reused: int = 0
    errors: int = 0
    fallbacks: int = 0
    a_fallback: tuple[str, str] = ("(any)", "a model request failed")
    """The id of a row that has one, and the failure behind it."""
    cut_off: int = 0
    refused: int = 0
    missing: int = 0
    """In a dry run, the results that the cache does not have."""
    unknown: int = 0
    """In a dry run, the samples whose inputs are missing upstream."""
    reused_requests: int = 0
    """Those behind the results that were reused whole."""
    seconds: float = 0.0
    provider_seconds: float = 0.0
    is_measured_afresh: bool = True
    usage: Usage = field(default_factory=Usage)
    endings: Counter[str] = field(default_factory=Counter)
    """How its conversations ended."""
    turns: int = 0

    def count(self, outcome: Outcome, is_reused: bool, is_error: bool) -> None:
        self.done += 1
        if outcome.was_stopped and not outcome.usage:
            return
        if is_reused:
            self.reused += 1
        else:
            self.computed += 1
            self.provider_seconds += outcome.provider_seconds
        if is_error:
            self.errors += 1
        elif outcome.fallback:
            self.fallbacks += 1
        if outcome.finish_reason == "length":
            self.cut_off += 1
        elif outcome.finish_reason in ("refusal", "content_filter"):
            self.refused += 1
        if is_reused or outcome.any_replayed:
            self.is_measured_afresh = False
        self.seconds += outcome.seconds or 0.0
        if outcome.usage:
            self.usage.add(outcome.usage)

    def conversations(self) -> Conversations:
        ended = {way: self.endings[way] for way in ("user", "script", "max_turns")}
        whole = sum(ended.values())
        ended["error"] = self.done - whole
        return {"ended": ended, "turns": self.turns / whole if whole else None}

    def typical(self) -> Usage | None:
        """What one result used on average."""
        if not (count := self.computed + self.reused):
            return None
        cost = self.usage.cost and self.usage.cost / count
        return Usage(self.usage.input_tokens // count, self.usage.output_tokens // count, cost)

    def total_usage(self) -> Usage:
        """That of the results, and of the stage's requests that belong to no row."""
        usage = Usage()
        usage.add(self.usage)
        usage.add(self.account.outside_rows)
        return usage

    def summary(self) -> StageSummary:
        usage = self.total_usage()
        replayed = self.account.replayed + self.reused_requests
        return {
            "computed": self.computed,
            "reused": self.reused,
            "errors": self.errors,
            "fallbacks": self.fallbacks,
            "cut_off": self.cut_off,
            "refused": self.refused,
            "requests": {"sent": self.account.sent, "replayed": replayed},
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "tokens": usage.tokens,
            "cost": usage.cost,
            "spent": self.account.spent.cost,
            "latency": self.seconds / (self.computed + self.reused) if self.seconds else None,
        }
