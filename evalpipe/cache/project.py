"""Tells the user's project from libraries, and imports the project as it is on disk now."""

import importlib
import importlib.machinery
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from evalpipe.core.call import possible_calls

OWN = str(Path(__file__).parent.parent) + os.sep
_STDLIB = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})

IMPORTING: ContextVar[bool] = ContextVar("evalpipe_importing", default=False)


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


@cache
def package_version(name: str) -> str:
    """The version of the distribution that provides an importable name."""
    from importlib import metadata

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return " ".join(sorted(map(metadata.version, _distributions().get(name, ()))))


@cache
def _distributions() -> Any:
    from importlib import metadata

    return metadata.packages_distributions()


class FreshLoader(importlib.machinery.SourceFileLoader):
    """Compiles the source. Python trusts a .pyc after a same-size edit within one second."""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)


class FreshFinder:
    """Acts only under `importing`, and while a user's function is being called."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if (
            not (IMPORTING.get() or possible_calls())
            or name.partition(".")[0] in sys.stdlib_module_names
        ):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py") and not is_library(spec.origin):
            spec.loader = FreshLoader(name, spec.origin)
            return spec
        return None


@contextmanager
def importing() -> Iterator[None]:
    """Inside, project modules are compiled from source, and what they read is noted."""
    token = IMPORTING.set(True)
    try:
        yield
    finally:
        IMPORTING.reset(token)


def watched_source(module: ModuleType | None) -> bytes | None:
    """The source that a module was run from, if it was imported under `importing`."""
    loader = getattr(module, "__loader__", None)
    return loader.source if isinstance(loader, FreshLoader) else None


def holders_of(value: Any) -> list[ModuleType]:
    """The project's modules that have this very object as a global."""
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    return [m for m in modules if is_project(m) and any(item is value for item in vars(m).values())]


def forget_modules() -> None:
    """Drop the modules that `importing` loaded, so that the next spec runs today's code."""
    loaded = [name for name, module in list(sys.modules.items()) if is_fresh(module)]
    for name in loaded:
        del sys.modules[name]
        while (name := name.rpartition(".")[0]) in sys.modules:
            if getattr(sys.modules[name], "__file__", None) is None:  # a folder with no __init__
                del sys.modules[name]
    importlib.invalidate_caches()


def is_fresh(module: Any) -> bool:
    return type(module) is ModuleType and isinstance(vars(module).get("__loader__"), FreshLoader)
