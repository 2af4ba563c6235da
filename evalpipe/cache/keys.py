"""The key of one result within a stage."""

from collections.abc import Sequence

from xxhash import xxh3_128_digest

from evalpipe.core.table import Batch
from evalpipe.core.values import dumps


class Keys:
    """A maker of keys, from a row's mapped values, its trial, and its ordinal among equal rows.

    The ordinal keeps identical rows as separate samples.
    """

    def __init__(self) -> None:
        self._seen: set[bytes] = set()
        self._repeats: dict[bytes, int] = {}
        self.checksum = 0
        """The same for the same rows, in any order."""

    def of(self, values: Batch, trials: Sequence[int]) -> list[bytes]:
        """The 16-byte keys of the next rows."""
        rows = zip(trials, *(values[name] for name in sorted(values)), strict=True)
        keys = list(map(xxh3_128_digest, map(dumps, rows)))
        for position, key in enumerate(keys):
            if key in self._seen:
                ordinal = self._repeats[key] = self._repeats.get(key, 0) + 1
                keys[position] = xxh3_128_digest(key + b"%d" % ordinal)
            else:
                self._seen.add(key)
        self.checksum += sum(map(int.from_bytes, keys))
        return keys
