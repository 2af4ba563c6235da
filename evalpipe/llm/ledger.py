"""What a run's model requests have used, and the budget that they must keep to."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum

from evalpipe.core.call import Usage

UNATTRIBUTED = ""
"""The stage of a request that is known to be the run's, and no more."""


@dataclass
class Account:
    """One stage's requests. `outside_rows` is the usage of those that belong to no row."""

    sent: int = 0
    replayed: int = 0
    spent: Usage = field(default_factory=Usage)
    outside_rows: Usage = field(default_factory=Usage)
    sent_again: int = 0
    """Those sent that an unchanged run would have had replayed."""


@dataclass
class Budget:
    """What one command has spent, over all the runs of a sweep."""

    spent: float = 0.0
    paid_requests: int = 0
    open_requests: int = 0
    reserved: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Status(Enum):
    """How a request stands, or how it ended."""

    OPEN = "open"
    REPLAYED = "replayed"
    ANSWERED = "answered"
    REDIRECTED = "redirected"
    FAILED = "failed"
    REFUSED = "not sent, since the run had stopped"


class Room(Enum):
    """The answer to whether the budget has room for one more request."""

    YES = "yes"
    WAIT = "not until requests in flight have been paid"
    NO = "no"


class Ledger:
    """One run's accounts and notes. Safe from any thread; worker processes use it by proxy."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.accounts: dict[str, Account] = defaultdict(Account)
        self.notes: dict[str, None] = {}

    def reserve(self, max_cost: float, estimate: float, may_wait: bool) -> Room:
        """Hold room until `release`: for the estimate from its size, or the usual cost if more."""
        budget = self.budget
        with budget.lock:
            usual = budget.spent / budget.paid_requests if budget.paid_requests else 0.0
            held = max(budget.reserved, usual * budget.open_requests)
            fits = budget.spent + held + max(estimate, usual) <= max_cost * (1 + 1e-9)
            if may_wait and budget.open_requests and not (fits and budget.paid_requests):
                return Room.WAIT
            if not fits:
                return Room.NO
            budget.open_requests += 1
            budget.reserved += estimate
            return Room.YES

    def release(self, estimate: float) -> None:
        budget = self.budget
        with budget.lock:
            budget.open_requests = max(0, budget.open_requests - 1)
            budget.reserved = max(0.0, budget.reserved - estimate) if budget.open_requests else 0.0

    def release_all(self) -> None:
        """A worker has died, and the room that it held will never be released."""
        with self.budget.lock:
            self.budget.open_requests = 0
            self.budget.reserved = 0.0

    def is_spent(self, max_cost: float) -> bool:
        """Whether one more request of the usual cost would go over."""
        spent = self.budget.spent
        requests = self.budget.paid_requests
        return spent + spent / max(requests, 1) > max_cost * (1 + 1e-9)

    def total_spent(self) -> float:
        return self.budget.spent

    def count_sent(self, stage: str, usage: Usage | None, has_row: bool, is_kept: bool) -> None:
        """A request that was sent. It has no `usage` if it failed."""
        with self.budget.lock:
            self.accounts[stage].sent += 1
            self.accounts[stage].sent_again += is_kept
        if usage:
            self.pay(stage, usage, has_row)

    def count_replayed(self, stage: str, usage: Usage, has_row: bool) -> None:
        with self.budget.lock:
            self.accounts[stage].replayed += 1
            if not has_row:
                self.accounts[stage].outside_rows.add(usage)

    def pay(self, stage: str, usage: Usage, has_row: bool) -> None:
        with self.budget.lock:
            self.accounts[stage].spent.add(usage)
            if not has_row:
                self.accounts[stage].outside_rows.add(usage)
            self.budget.spent += usage.cost or 0.0
            self.budget.paid_requests += 1

    def pay_unknown(self, stage: str) -> None:
        """A service has answered. What it spent can't be seen, and is no part of the budget."""
        with self.budget.lock:
            self.accounts[stage].spent.add(Usage.unknown())

    def forget_usage(self) -> None:
        """The app is about to be imported again, and what that uses should count once."""
        for account in self.accounts.values():
            account.outside_rows = Usage()
            account.replayed = 0

    def note(self, text: str) -> None:
        """Tell the user something, once."""
        self.notes[text] = None
