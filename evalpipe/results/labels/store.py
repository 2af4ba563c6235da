"""Label sets under outputs/labels. A set only gains files, so no writer can undo another's work."""

import getpass
import os
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.files import outputs_folder, published
from evalpipe.core.secrets import scrub_json
from evalpipe.core.values import dumps

FORMAT = 1

_NAME = re.compile(r"\w[\w .-]{0,79}(?<![ .])")


class Label(msgspec.Struct, omit_defaults=True):
    """What one person said of one input and output, which `pair` is the hash of.

    `run`, `row_id` and `trial` say where they saw it, and `position` its place in that run's queue.
    `label` is empty if they only wrote a note.
    """

    pair: str
    label: str
    run: str
    row_id: str
    trial: int
    input: str
    output: str
    note: str = ""
    position: int | None = None
    id: str = ""
    who: str = ""
    when: str = ""


class _File(msgspec.Struct):
    """One write to a set: new labels, or the ids of labels that are taken back."""

    format: int
    labels: list[Label] = []
    undone: list[str] = []


class _Versioned(msgspec.Struct):
    """What every format of such a file has."""

    format: int


def labels_folder(outputs: str | Path | None) -> Path:
    return outputs_folder(outputs) / "labels"


def set_names(outputs: str | Path | None) -> list[str]:
    files = labels_folder(outputs).glob("*/*.labels.json")
    return sorted({file.parent.name for file in files})


def current_user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        return "unknown"


class LabelSet:
    """The labels under one name. Each read takes in what others have written since the last."""

    def __init__(self, name: str, outputs: str | Path | None) -> None:
        if not _NAME.fullmatch(name):
            raise UsageError(f'"{name}" is no name for labels. Use letters, digits, - and _.')
        self.name = name
        self.folder = labels_folder(outputs) / name
        self._files: dict[str, _File] = {}

    @classmethod
    def existing(cls, name: str, outputs: str | Path | None) -> "LabelSet":
        if name not in (names := set_names(outputs)):
            raise UsageError(f'There are no labels called "{name}".{suggest(name, names)}')
        return cls(name, outputs)

    def add(self, labels: Sequence[Label], who: str | None = None) -> None:
        """All of them are on disk when this returns, or else none. `who` fills in blank names."""
        when = datetime.now(UTC).isoformat(timespec="seconds")
        for label in labels:
            label.id = uuid.uuid4().hex
            label.who = label.who or who or current_user()
            label.when = when
        self._write(_File(FORMAT, list(labels)))

    def undo(self, label_id: str) -> None:
        """Whatever label it replaced counts again."""
        self._write(_File(FORMAT, undone=[label_id]))

    def labels(self) -> list[Label]:
        """Each person's latest label of each pair in each row, oldest first."""
        return [entry for entry in self.entries() if entry.label]

    def entries(self) -> list[Label]:
        """The labels, and also the notes that have no label."""
        for path in self.folder.glob("*.labels.json"):
            if path.name not in self._files:
                self._files[path.name] = _read(path)
        files = [file for _, file in sorted(self._files.items())]
        undone = {label_id for file in files for label_id in file.undone}
        latest: dict[tuple[str, str, str], Label] = {}
        for label in (each for file in files for each in file.labels if each.id not in undone):
            key = (label.pair, label.row_id, label.who)
            earlier = latest.pop(key, None)
            latest[key] = _updated(earlier, label) if earlier else label
        return [entry for entry in latest.values() if entry.label or entry.note]

    def by_pair(self) -> dict[str, list[Label]]:
        found = defaultdict(list)
        for label in self.labels():
            found[label.pair].append(label)
        return dict(found)

    def _write(self, file: _File) -> None:
        # Its name sorts after every file there, even if this machine's clock is behind another's.
        stamps = (int(path.name[:20]) for path in self.folder.glob("[0-9]*.labels.json"))
        stamp = max(time.time_ns(), max(stamps, default=0) + 1)
        with published(self.folder / f"{stamp:020}-{os.urandom(4).hex()}.labels.json") as draft:
            draft.write_bytes(scrub_json(dumps(file)))


def _updated(earlier: Label, later: Label) -> Label:
    """A note alone keeps the earlier label, and a row of the queue keeps its place there."""
    position = later.position
    if position is None and later.run == earlier.run:
        position = earlier.position
    return msgspec.structs.replace(later, label=later.label or earlier.label, position=position)


def _read(path: Path) -> _File:
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Versioned).format > FORMAT:
            raise UsageError(f"{path} was written by a newer evalpipe. Upgrade to read it.")
        return msgspec.json.decode(data, type=_File)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} can't be read as labels: {error}") from None
