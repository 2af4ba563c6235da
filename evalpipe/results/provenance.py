"""Where a run came from: the commit of the project, and how its spec differs from another's."""

import subprocess
from typing import Any

from evalpipe.core.values import dumps


def git_state() -> tuple[str | None, bool | None]:
    """The current folder's commit, and whether tracked files differ from it. None outside git."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        found = subprocess.run(command, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None, None
    lines = found.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "")
    is_dirty = any(not line.startswith("#") for line in lines)
    return commit if commit.isalnum() else None, is_dirty


def differences(base: Any, candidate: Any, key: str = "") -> list[dict[str, Any]]:
    """Each key of two specs whose value differs, with both values."""
    if not (isinstance(base, dict | None) and isinstance(candidate, dict | None)):
        is_same = dumps(base) == dumps(candidate)
        return [] if is_same else [{"key": key, "base": base, "candidate": candidate}]
    if key and (base is None) != (candidate is None) and not (base or candidate):
        return [{"key": key, "base": base, "candidate": candidate}]
    base, candidate = base or {}, candidate or {}
    found = []
    for name in base | candidate:
        inner = f"{key}.{name}" if key else str(name)
        if inner == "dataset.rows" and base.get(name) != candidate.get(name):
            found.append({"key": inner, "base": "some rows", "candidate": "other rows"})
        else:
            found += differences(base.get(name), candidate.get(name), inner)
    return found
