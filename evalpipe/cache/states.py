"""The present state of what a stage has read: `file:PATH`, `folder:PATH` or `variable:NAME`."""

import os
import stat
import time
from pathlib import Path

import xxhash

from evalpipe.core.values import digest

ABSENT = "absent"
_SETTLED = 2.0
_hashes: dict[str, tuple[tuple[int, ...], str]] = {}


def state_of(name: str) -> str:
    """A hash of a file's content, of the names in a folder, or of a variable's value."""
    kind, _, path = name.partition(":")
    if kind == "variable":
        return digest(os.environ.get(path))[:8]  # too short to work out a secret from
    try:
        return _listing(Path(path)) if kind == "folder" else _content(Path(path))
    except OSError:
        return ABSENT


def _listing(folder: Path) -> str:
    return digest(sorted(entry.name for entry in folder.iterdir() if entry.name != "__pycache__"))


def _content(file: Path) -> str:
    facts = file.stat()
    if not stat.S_ISREG(facts.st_mode):
        return ABSENT
    stamp = (facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    known_stamp, known = _hashes.get(os.fspath(file), ((), ""))
    if known_stamp == stamp:
        return known
    hasher = xxhash.xxh3_128()
    with file.open("rb") as content:
        while block := content.read(1 << 20):
            hasher.update(block)
    if time.time() - facts.st_mtime > _SETTLED:  # a quick second edit can keep the same stamp
        _hashes[os.fspath(file)] = stamp, hasher.hexdigest()
    return hasher.hexdigest()
