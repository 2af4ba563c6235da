"""Keeps the cache small and quick: merging, sizes and pruning."""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalpipe.cache.segments import DAMAGE, Segment, by_size, segments_in, write_segment
from evalpipe.core.files import remove_unless_open
from evalpipe.core.values import digest

# The folders under outputs/cache. A number is the version of the format.
REPLIES = "replies-1"
RESULTS = "results-2"
UNFINISHED = "unfinished"
HISTORY = "history"
_UNTRUSTED_RESULTS = "v1"

_SMALL = 8 << 20
_MERGE_AT = 4


def merge_segments(folder: Path) -> None:
    """Merge the small segments that hold under the same conditions."""
    alike: dict[str, list[Segment]] = defaultdict(list)
    for segment in segments_in(folder, set()):
        if segment.path.stat().st_size < _SMALL:
            alike[digest(segment.states)].append(segment)
    for group in alike.values():
        if len(group) >= _MERGE_AT:
            with suppress(*DAMAGE):  # a damaged or vanished part leaves the rest as it is
                write_segment(folder, _joined(group), group[-1].label, group[-1].states)
                for segment in group:
                    remove_unless_open(segment.path)


def _joined(segments: list[Segment]) -> Iterator[Any]:
    tables = (segment.read() for segment in segments)
    return map(pa.concat_tables, by_size(tables, lambda table: table.nbytes, _SMALL))


def _folders(outputs: Path, kind: str) -> list[Path]:
    return [folder for folder in (outputs / "cache" / kind).glob("*") if folder.is_dir()]


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _counts(folders: list[Path], damaged: set[Path]) -> list[tuple[str, int, int]]:
    """Each label with its entries and bytes."""
    entries: dict[str, int] = defaultdict(int)
    sizes: dict[str, int] = defaultdict(int)
    for folder in folders:
        for segment in segments_in(folder, damaged):
            entries[segment.label] += len(segment)
            sizes[segment.label] += segment.path.stat().st_size
    return [(label, entries[label], sizes[label]) for label in sorted(entries)]


def info(outputs: Path) -> dict[str, Any]:
    """The results by stage and the replies by model, with their bytes."""
    damaged: set[Path] = set()
    stages = _counts(_folders(outputs, RESULTS), damaged)
    models = _counts(_folders(outputs, REPLIES), damaged)
    return {
        "path": str(outputs / "cache"),
        "results": sum(count for _, count, _ in stages),
        "replies": sum(count for _, count, _ in models),
        "bytes": sum(size for _, _, size in (*stages, *models)),
        "damaged": len(damaged),
        "stages": [{"stage": name, "results": n, "bytes": size} for name, n, size in stages],
        "models": [{"model": name, "replies": n, "bytes": size} for name, n, size in models],
    }


def prune(outputs: Path, days: float) -> dict[str, int]:
    """Remove what no run has used for `days`, and whatever is damaged or no longer read."""
    removed = dict.fromkeys((RESULTS, REPLIES, UNFINISHED), 0)
    untrusted = outputs / "cache" / _UNTRUSTED_RESULTS
    freed = _size(untrusted)
    shutil.rmtree(untrusted, ignore_errors=True)
    for kind in removed:
        for folder in _folders(outputs, kind):
            before = _size(folder)
            if time.time() - folder.stat().st_mtime >= days * 86400:
                shutil.rmtree(folder, ignore_errors=True)
                removed[kind] += 1
            else:
                _remove_damaged(folder)
            freed += before - _size(folder)
    if any(removed.values()):  # it would take what is asked again for requests that vary
        shutil.rmtree(outputs / "cache" / HISTORY, ignore_errors=True)
    return {"stages": removed[RESULTS], "models": removed[REPLIES], "bytes": freed}


def _remove_damaged(folder: Path) -> None:
    drafts = folder.glob(".*.tmp")
    useless = {draft for draft in drafts if time.time() - draft.stat().st_mtime > 3600}
    for segment in list(segments_in(folder, useless)):
        try:
            segment.read()
        except DAMAGE:
            useless.add(segment.path)
    for path in useless:
        remove_unless_open(path)
