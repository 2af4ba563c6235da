"""Tells the user's project from libraries, and imports the project as it is on disk now."""

import importlib
import importlib.machinery
import os
import re
import sys
import sysconfig
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from evalpipe.cache import chroma
from evalpipe.core.call import candidate_calls

OWN = str(Path(__file__).parent.parent) + os.sep
_STDLIB = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})
_SHELL_VARIABLES = frozenset(
    {"PATH", "HOME", "USER", "PWD", "SHELL", "TERM", "LANG", "HOSTNAME", "NAME", "COLUMNS", "LINES"}
)
_STARTED = time.time()
_library_modules: dict[str, ModuleType] = {}
"""An app on a framework has thousands, and going through them all slows each small run."""


@lru_cache(1 << 16)
def is_library(path: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to evalpipe."""
    installed = "site-packages" in path or "dist-packages" in path
    return installed or path.startswith((OWN, "<frozen", *_STDLIB))


def is_project(module: ModuleType | None) -> bool:
    """Whether a module is the user's. A notebook and a script count."""
    if module is None or module.__name__.partition(".")[0] == "evalpipe":
        return False
    facts = vars(module)
    place = facts.get("__file__") or next(iter(facts.get("__path__", ())), None)
    if place is None:
        return module.__name__ == "__main__"
    return not is_library(place) and not place.endswith((".so", ".pyd"))


def relative(path: str | os.PathLike[str]) -> str:
    """A path as it is stored: from the current folder if inside it, so that a checkout can move."""
    return os.path.abspath(path).removeprefix(os.getcwd() + os.sep)  # noqa: PTH100, PTH109


def loaded_modules() -> list[ModuleType]:
    """The project's modules that are loaded from a source file."""
    modules = _outside_libraries().values()
    return [m for m in modules if is_project(m) and str(vars(m).get("__file__")).endswith(".py")]


def _outside_libraries() -> dict[str, ModuleType]:
    """The loaded modules that are no library's. A library's are looked at only once."""
    found = {}
    for name, module in sys.modules.copy().items():  # another thread may be importing
        if _library_modules.get(name) is not module and type(module) is ModuleType:
            if is_library(str(vars(module).get("__file__"))) and not is_fresh(module):
                _library_modules[name] = module
            else:
                found[name] = module
    return found


def source_of(module: ModuleType) -> bytes:
    """What a run imported the module from, or else what its file holds now."""
    try:
        return watched_source(module) or Path(getattr(module, "__file__", None) or "").read_bytes()
    except OSError:
        return b""


def loaded_sources() -> dict[str, str]:
    """The text of each of those modules, by its file."""
    sources = {}
    for module in loaded_modules():
        file = Path(module.__file__ or "")
        with suppress(OSError):
            sources[relative(file)] = source_of(module).decode(errors="replace")
            if not is_fresh(module) and file.stat().st_mtime > _STARTED:
                sources[relative(file)] += "# What is loaded may be older than this."
    return sources


def named_variables(sources: Iterable[str]) -> list[str]:
    """The environment's variables that the sources name, in any case or by a start such as APP_."""
    texts = list(sources)
    words = set[str]().union(*map(_words_in, texts))
    starts = tuple(word for word in words if word[-1] == "_" and "A" <= word[0] <= "Z")
    names = []
    for name in sorted(os.environ):
        if name in _SHELL_VARIABLES:  # these are everyday words in code
            is_named = any(name in _quoted_in(text) for text in texts)
        else:
            group = name.upper().partition("__")[0]  # pydantic-settings' nested fields
            is_named = group in words or name.upper().startswith(starts)
        if is_named and name != "_":
            names.append(name)
    return names


@lru_cache(4096)
def _words_in(source: str) -> set[str]:
    return set(re.findall(r"\w+", source.upper()))


@lru_cache(4096)
def _quoted_in(source: str) -> set[str]:
    """The words in capitals that come straight after a quote or a dollar sign."""
    return set(re.findall(r"[\"'$]([A-Z]+)\b", source))


class FreshLoader(importlib.machinery.SourceFileLoader):
    """A loader that ignores .pyc files, which miss a same-size edit within one second."""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _FreshFinder:
    """An import finder that gives the project's modules a FreshLoader during a run."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if not candidate_calls() or name.partition(".")[0] in sys.stdlib_module_names:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py") and not is_library(spec.origin):
            spec.loader = FreshLoader(name, spec.origin)
            return spec
        return None


@cache
def import_from_source() -> None:
    """From now on, project modules that a run imports are compiled from their source."""
    sys.meta_path.insert(0, _FreshFinder)


def watched_source(module: ModuleType | None) -> bytes | None:
    """The source that a module was run from, if a run imported it."""
    loader = getattr(module, "__loader__", None)
    return getattr(loader, "source", None) if isinstance(loader, FreshLoader) else None


def forget_modules(package: str | None = None) -> None:
    """Drop the modules that runs have imported, and those of `package`, to import them afresh."""
    loaded = [name for name, module in _outside_libraries().items() if is_fresh(module)]
    if package:
        loaded += [name for name in sys.modules.copy() if name.partition(".")[0] == package]
    if "chromadb" in sys.modules:
        modules = (sys.modules[name] for name in loaded)
        chroma.forget_store(any(b"chroma" in source_of(each).lower() for each in modules))
    for name in loaded:
        sys.modules.pop(name, None)
        while (name := name.rpartition(".")[0]) in sys.modules:
            if getattr(sys.modules[name], "__file__", None) is None:  # a folder with no __init__
                del sys.modules[name]
    importlib.invalidate_caches()


def is_fresh(module: Any) -> bool:
    return type(module) is ModuleType and isinstance(vars(module).get("__loader__"), FreshLoader)
