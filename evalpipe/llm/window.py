"""How many requests may be in flight, found from how long they take."""

import math
from collections import defaultdict
from dataclasses import dataclass

START = 32
MOST = 1024
_MEMORY = 32
_QUEUED = math.log(2.5)


@dataclass(slots=True)
class _Latencies:
    """The recent mean and variance of log latency."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def add(self, value: float) -> None:
        self.count = min(self.count + 1, _MEMORY)
        step = value - self.mean
        self.mean += step / self.count
        self.variance += (step * (value - self.mean) - self.variance) / self.count


class Window:
    """The number of requests that may be in flight.

    It triples each round trip until there is a sign of a limit, then grows by a tenth.

    A server that queues gives no sign but time: there, requests sent under four times the load
    take four times as long. So latencies are kept by load, and by stage, since prompts differ.
    """

    def __init__(self, fixed: int | None) -> None:
        self.size = float(fixed or START)
        self.is_fixed = fixed is not None
        self._growth = 2.0
        self._by_load: dict[str, dict[int, _Latencies]] = defaultdict(dict)

    def answered(self, stage: str, load: int, seconds: float, in_use: int) -> None:
        """Learn from a reply to a request that was sent with `load` in flight."""
        if self.is_fixed:
            return
        levels = self._by_load[stage]
        level = (load - 1).bit_length()
        levels.setdefault(level, _Latencies()).add(math.log(max(seconds, 1e-3)))
        if _is_queueing(levels, level):
            self.limit(max(2 ** (level - 1), 2))
        elif in_use + 1 >= self.size / 2 and load * 4 >= self.size:
            self.size = min(self.size + self._growth, MOST)

    def limit(self, size: float) -> None:
        """The server has shown that it takes no more than this."""
        if not self.is_fixed:
            self.size = max(1, min(self.size, size))
            self._growth = 0.1

    def slow_down(self) -> None:
        """The server has shown that it has a limit, though not what it is."""
        self._growth = min(self._growth, 0.25)


def _is_queueing(levels: dict[int, _Latencies], level: int) -> bool:
    here = levels[level]
    lighter = [other for number, other in levels.items() if number <= level - 2]
    if not lighter:
        return False
    count = sum(other.count for other in lighter)
    mean = sum(other.mean * other.count for other in lighter) / count
    spread = sum(each.variance * each.count for each in levels.values())
    freedom = max(1, sum(each.count - 1 for each in levels.values()))
    noise = math.sqrt(spread / freedom * (1 / here.count + 1 / count))
    return here.mean - mean > _QUEUED + 2 * noise
