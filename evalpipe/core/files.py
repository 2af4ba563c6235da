"""Where state lives, and writes that either happen whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def outputs_folder(given: str | Path | None = None) -> Path:
    """The folder of all state: the one given, else EVALPIPE_OUTPUTS, else `outputs`."""
    return Path(given or os.environ.get("EVALPIPE_OUTPUTS") or "outputs").expanduser()


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which takes the name `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_unless_open(path: Path) -> None:
    """Windows refuses to delete a file that another process holds open. It then stays."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)
