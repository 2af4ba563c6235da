"""Keeps the cache small and quick: merging, sizes and pruning."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalpipe.cache.segments import DAMAGE, Segment, segments_in, write_segment
from evalpipe.core.values import digest, loads

_SMALL = 8 << 20
_MERGE_AT = 4
_RESUMABLE_DAYS = 30


def cache_folder(outputs: Path) -> Path:
    """The number is the format's version."""
    return outputs / "cache" / "v1"


def oldest_unfinished(cache: Path) -> float:
    """When the oldest command that could still be resumed began."""
    oldest = math.inf
    for path in (cache / "unfinished").glob("*.json"):
        with suppress(OSError, ValueError, KeyError):
            if time.time() - path.stat().st_mtime < _RESUMABLE_DAYS * 86400:
                oldest = min(oldest, loads(path.read_bytes())["since"])
    return oldest


def tidy(folder: Path, needed_since: float) -> None:
    """Drop live results that no run can resume from, and merge small segments that are alike."""
    alike: dict[str, list[Segment]] = defaultdict(list)
    for segment in segments_in(folder, set()):
        facts = segment.path.stat()
        if segment.live and facts.st_mtime < needed_since - 1:
            segment.path.unlink(missing_ok=True)
        elif facts.st_size < _SMALL:
            alike[digest([segment.states, segment.live])].append(segment)
    for group in alike.values():
        if len(group) >= _MERGE_AT:
            last = group[-1]
            with suppress(*DAMAGE):  # a damaged or vanished part leaves the rest as it is
                facts_ = {"states": last.states, "live": last.live, "label": last.label}
                write_segment(folder, _joined(group), facts_)
                for segment in group:
                    segment.path.unlink(missing_ok=True)


def _joined(segments: list[Segment]) -> Iterator[Any]:
    tables, size = [], 0
    for segment in segments:
        tables.append(segment.read())
        size += tables[-1].nbytes
        if size > _SMALL or segment is segments[-1]:
            yield pa.concat_tables(tables)
            tables, size = [], 0


def _shelves(outputs: Path) -> list[Path]:
    return [folder for folder in cache_folder(outputs).glob("?" * 32) if folder.is_dir()]


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def info(outputs: Path) -> dict[str, Any]:
    """The results and bytes in the cache, in all and by stage."""
    stages: dict[str, dict[str, Any]] = defaultdict(lambda: {"results": 0, "bytes": 0})
    damaged: set[Path] = set()
    for segment in (s for folder in _shelves(outputs) for s in segments_in(folder, damaged)):
        stages[segment.label]["results"] += len(segment)
        stages[segment.label]["bytes"] += segment.path.stat().st_size
    totals = {key: sum(stage[key] for stage in stages.values()) for key in ("results", "bytes")}
    listed = [{"stage": label, **stage} for label, stage in sorted(stages.items())]
    return {"path": str(outputs / "cache"), **totals, "damaged": len(damaged), "stages": listed}


def prune(outputs: Path, days: float) -> dict[str, int]:
    """Remove the stages that no run has used for `days`, and whatever is damaged or abandoned."""
    now, freed, removed = time.time(), 0, 0
    for folder in _shelves(outputs):
        used, before = folder.stat().st_mtime, _size(folder)
        if now - used >= days * 86400:
            shutil.rmtree(folder, ignore_errors=True)
            freed, removed = freed + before, removed + 1
            continue
        useless = {draft for draft in folder.glob(".*.tmp") if now - draft.stat().st_mtime > 3600}
        for segment in list(segments_in(folder, useless)):
            try:
                segment.read()
            except DAMAGE:
                useless.add(segment.path)
        for path in useless:
            path.unlink(missing_ok=True)
        freed += before - _size(folder)
    return {"stages": removed, "bytes": freed}
