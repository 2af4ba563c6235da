"""A stage's fingerprint: all that is known to bear on its results before it runs."""

import glob
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalpipe.cache import project
from evalpipe.cache.reach import SAFE_PACKAGES, Reach
from evalpipe.cache.reads import BY_CODE, LATE_IMPORTS, Reads, watch
from evalpipe.cache.states import state_of
from evalpipe.core.errors import UsageError
from evalpipe.core.secrets import is_secret, scrubbed
from evalpipe.core.values import digest
from evalpipe.llm.session import Session
from evalpipe.llm.settings import ModelSettings

_UNSEEN_CALLS = {"ctypes", "multiprocessing", "ProcessPoolExecutor", "dbm", "shelve"}
_COMPUTED_NAMES = {"import_module", "modules", "__subclasses__"}
_COMPUTING_BUILTINS = {"__import__", "globals", "eval", "exec"}
_EXISTENCE_TESTS = {"exists", "is_file", "isfile", "is_dir", "isdir", "jinja2"}


@dataclass(frozen=True)
class Fingerprint:
    """`parts` names each thing that was hashed, so that a change can be explained."""

    parts: dict[str, str]
    live: str | None
    """Why it may read what evalpipe can't see, if that shows before it runs."""
    vouched: bool
    """Whether a `version` lets it be reused all the same."""
    models: list[ModelSettings]
    hints: dict[str, str]
    """Files read at import. Their effect is in `parts`; they only make for a better explanation."""
    reach: Reach

    @property
    def names_models(self) -> bool:
        """Whether it holds an evalpipe.Model, or makes one."""
        return bool(self.models) or "Model" in self.reach.names

    @property
    def key(self) -> str:
        return digest(sorted(self.parts.items()))


def fingerprint(
    fn: Callable[..., Any],
    settings: Mapping[str, Any],
    session: Session,
    version: object = None,
    depends_on: Iterable[str] = (),
    live: str | None = None,
) -> Fingerprint:
    """Hash a function with its `settings` (params and the like), each under its own name."""
    reach = Reach()
    reach.add("the function", fn)
    for name, value in settings.items():
        reach.add(name, value)
    models = [model.settings(session) for model in reach.models]
    parts = reach.parts | _surroundings(reach) | _declared(depends_on)
    parts |= {
        "version": digest(None if version is None else str(version)),
        "the model": digest([model.identity for model in models]),
    }
    live = live or _live(reach) or next(filter(None, (model.live for model in models)), None)
    if reach.modules:
        watch()
        if not live or version is not None:
            _forget_unseen_reads(reach.memoised)
    hints = {
        name: state
        for module in reach.modules.values()
        for name, state in BY_CODE[getattr(module, "__file__", None)].states.items()
    }
    return Fingerprint(parts, live, version is not None, models, hints, reach)


def identity(definition: Mapping[str, Any], models: list[ModelSettings]) -> str:
    """A hash of settings, project code and judges that is the same on every machine."""
    reach = Reach()
    for name, value in definition.items():
        reach.add(name, value)
    judges = scrubbed([[model.name, model.params] for model in models])
    return digest([sorted(reach.sources.items()), judges])[:16]


def _live(reach: Reach) -> str | None:
    if unsafe := sorted((reach.packages - SAFE_PACKAGES) | (reach.names & _UNSEEN_CALLS)):
        return f"it uses {unsafe[0]}, whose reads evalpipe can't see"
    if reach.unseen:
        return f"it holds a {reach.unseen[0]}, which can't be fingerprinted"
    return None


def _surroundings(reach: Reach) -> dict[str, str]:
    """What the code names outside itself: packages, variables, and files that it only tests for."""
    parts = {f"package {name}": project.package_version(name) for name in reach.packages}
    if not reach.modules:  # all of it is evalpipe's own
        return parts | {"evalpipe": digest(sorted(state_of(f"file:{f}") for f in reach.own_files))}
    parts["Python"] = sys.version.split()[0]
    if reach.names & {"environ", "getenv", "expandvars"}:
        parts |= _variables(reach.texts)
    if "argv" in reach.names:
        parts["sys.argv"] = digest(sys.argv[1:])
    if reach.names & _COMPUTED_NAMES or reach.builtins & _COMPUTING_BUILTINS:
        reach.keepers.add(LATE_IMPORTS)
        for module in filter(project.is_project, list(sys.modules.values())):
            if file := getattr(module, "__file__", None):
                parts[project.relative(file)] = state_of(f"file:{file}")
    return parts | (_existing(reach) if reach.names & _EXISTENCE_TESTS else {})


def _variables(texts: set[str]) -> dict[str, str]:
    """Those that a text names, whole, as `$NAME`, or by a start such as `APP_`."""
    named = texts | {word for text in texts for word in re.findall(r"\$\{?(\w+)", text)}
    starts = tuple(text for text in texts if re.fullmatch(r"[A-Z][A-Z0-9_]*_", text))
    return {
        f"${name}": digest(scrubbed(value))
        for name, value in os.environ.items()
        if (name in named or name.startswith(starts)) and name != "_" and not is_secret(name, value)
    }


def _existing(reach: Reach) -> dict[str, str]:
    """Python reports no test of whether a file exists: look for each that the code could mean."""
    files = (getattr(module, "__file__", None) for module in reach.modules.values())
    homes = {Path(), *(Path(file).parent for file in files if file)}
    names = [text for text in reach.texts if re.fullmatch(r"[^\0\s]{1,255}", text)]
    named = {home / name for home in homes for name in names}
    inside = {folder / name for folder in named if os.path.isdir(folder) for name in names}  # noqa: PTH112
    return {project.relative(path): "exists" for path in named | inside if os.path.isfile(path)}  # noqa: PTH113


def _declared(patterns: Iterable[str]) -> dict[str, str]:
    parts = {}
    for pattern in patterns:
        found = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        if not found:
            raise UsageError(f'depends on "{pattern}", which matches no file.', ("depends_on",))
        for file in (file for path in found for file in (path, *path.rglob("*"))):
            if file.is_file() and "__pycache__" not in file.parts:
                parts[project.relative(file)] = state_of(f"file:{file}")
    return parts


def _forget_unseen_reads(memoised: list[Any]) -> None:
    """Empty each lru_cache that was filled unwatched, or from files that have since changed."""
    for fn in memoised:
        code = getattr(fn.__wrapped__, "__code__", None)
        if code is None or project.is_library(code.co_filename):
            continue
        seen = BY_CODE.get(code)
        if seen is None or any(state_of(name) != state for name, state in seen.states.items()):
            fn.cache_clear()
            BY_CODE[code] = Reads()
