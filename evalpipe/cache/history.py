"""What each stage was and used when it last ran, to explain a change and to estimate a cost."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from evalpipe.cache.fingerprint import Fingerprint
from evalpipe.core.call import Usage
from evalpipe.core.files import published
from evalpipe.core.values import digest, dumps


@dataclass
class LastRun:
    """What is remembered of a stage's latest run.

    `parts` is the fingerprint in outline, and `typical` what one result used on average.

    `settled` is a hash of the fingerprint and the rows, if every request got its reply.
    """

    parts: dict[str, str] = field(default_factory=dict)
    typical: Usage | None = None
    settled: str | None = None

    def changes(self, fingerprint: Fingerprint) -> list[str]:
        """The names of the parts that differ now. A prompt's file is the better name."""
        parts = fingerprint.outline()
        changed = [name for name in parts | self.parts if parts.get(name) != self.parts.get(name)]
        return [name for name in changed if name in fingerprint.hints] or changed


@dataclass(frozen=True)
class History:
    """A small file for each stage's label. Losing one loses no result."""

    folder: Path

    def read(self, label: str) -> LastRun:
        try:
            return msgspec.json.decode(self._path(label).read_bytes(), type=LastRun)
        except (OSError, msgspec.MsgspecError):
            return LastRun()

    def write(self, label: str, last: LastRun) -> None:
        if last != self.read(label):
            with suppress(OSError), published(self._path(label)) as draft:
                draft.write_bytes(dumps(last))

    def _path(self, label: str) -> Path:
        return self.folder / f"{digest(label)}.json"
