"""The batches that have been submitted and not yet used, so that a stopped command finds them."""

import time
import uuid
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import msgspec

from evalpipe.core.files import published


class Entry(msgspec.Struct):
    """One batch. It is written before it is submitted, and again when it has an id."""

    requests: list[str]
    """The ids of its requests whose results are still to be used."""
    size: int
    marker: str
    """What the provider's API needs in order to find it, if its id never arrived."""
    batch_id: str | None = None
    name: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    submitted: float = msgspec.field(default_factory=time.time)
    format: int = 1


class Journal:
    """One model's entries, each in a file of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entries(self) -> list[Entry]:
        found = []
        for path in sorted(self.folder.glob("*.json")):
            with suppress(FileNotFoundError):  # another command has just finished with it
                found.append(msgspec.json.decode(path.read_bytes(), type=Entry))
        return found

    def batch_ids(self) -> set[str]:
        return {entry.batch_id for entry in self.entries() if entry.batch_id}

    def path(self, entry: Entry) -> Path:
        return self.folder / f"{entry.name}.json"

    def write(self, entry: Entry) -> None:
        with published(self.path(entry)) as draft:
            draft.write_bytes(msgspec.json.encode(entry))

    def remove(self, entry: Entry) -> None:
        self.path(entry).unlink(missing_ok=True)

    def strike(self, used: Set[str]) -> None:
        """Take out the requests whose results are safe in the cache, or were errors."""
        for entry in self.entries():
            left = [request for request in entry.requests if request not in used]
            if not left:
                self.remove(entry)
            elif len(left) < len(entry.requests):
                self.write(msgspec.structs.replace(entry, requests=left))
