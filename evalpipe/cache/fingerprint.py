"""A stage's fingerprint: all that is known to bear on its results before it runs."""

import glob
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from evalpipe.cache import project
from evalpipe.cache.states import state_of
from evalpipe.core.errors import UsageError
from evalpipe.core.values import digest


@dataclass(frozen=True)
class Fingerprint:
    """The hash of all that bears on a stage's results.

    `parts` names each thing that was hashed, so that a change can be explained.
    """

    parts: dict[str, str]
    live: str | None = None
    """Why its results must not serve a later command, if they must not."""
    hints: dict[str, str] = field(default_factory=dict)
    """Prompt files. Their effect is in `parts`; they only make for a better explanation."""

    @cached_property
    def key(self) -> str:
        return digest(sorted(self.parts.items()))

    def outline(self) -> dict[str, str]:
        """Enough of each hash to see a change, and too little to work out a secret from."""
        return {name: value[:4] for name, value in (self.parts | self.hints).items()}


def project_parts() -> dict[str, str]:
    """The project's loaded source files, the variables that they name, and what is installed."""
    sources = project.loaded_sources()
    parts = {name: digest(text) for name, text in sources.items()}
    for name in project.named_variables(sources.values()):
        parts[f"${name}"] = state_of(f"variable:{name}")
    return parts | _installed()


def _installed() -> dict[str, str]:
    """Python's version, and those of the packages, which their folders' names hold."""
    found: dict[str, list[str]] = defaultdict(list)
    for entry in filter(project.is_library, sys.path):
        for folder in sorted(Path(entry).glob("*-info")):
            found[folder.stem.partition("-")[0]].append(folder.name)
    packages = {f"the package {name}": digest(folders) for name, folders in found.items()}
    return packages | {"Python": digest(sys.version)}


@cache
def own_code() -> str:
    """A hash of evalpipe's own source, which makes a result out of a model's reply."""
    return digest(sorted(digest(file.read_bytes()) for file in Path(project.OWN).rglob("*.py")))


def declared_parts(patterns: Iterable[str]) -> dict[str, str]:
    """The files that `depends_on` matches."""
    parts = {}
    for pattern in patterns:
        found = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        if not found:
            raise UsageError(f'depends on "{pattern}", which matches no file.', ("depends_on",))
        for file in (file for path in found for file in (path, *path.rglob("*"))):
            if file.is_file() and "__pycache__" not in file.parts:
                parts[project.relative(file)] = state_of(f"file:{file}")
    return parts
