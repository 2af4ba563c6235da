"""Finds the files and functions that a spec names: beside the spec, or in the current folder."""

import glob
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from evalpipe.cache import project
from evalpipe.core.errors import UsageError, closest, suggest
from evalpipe.core.values import digest
from evalpipe.data.readers.files import read_text
from evalpipe.data.readers.sources import matching

_added_to_path: list[str] = []


def start_afresh() -> None:
    """Undo the imports of any spec before this one, in this process."""
    project.forget_modules()
    sys.path[:] = [entry for entry in sys.path if entry not in _added_to_path]
    _added_to_path.clear()


def _add_to_path(folder: Path) -> None:
    if (entry := str(folder.resolve())) not in sys.path:
        sys.path.insert(0, entry)
        _added_to_path.append(entry)


@dataclass(frozen=True)
class Names:
    """A finder of the files and functions that one spec names.

    `home` is the spec's folder.
    """

    home: Path

    @property
    def folders(self) -> list[Path]:
        return [self.home] if self.home.resolve() == Path.cwd().resolve() else [self.home, Path()]

    def pattern(self, text: str) -> Path:
        """The path or glob from whichever folder it matches in."""
        options = [folder / Path(text).expanduser() for folder in self.folders]
        found = {option.resolve(): option for option in options if matching(option)}
        if len(found) > 1:
            first, second = found.values()
            raise UsageError(
                f'"{text}" could be {first} or {second}. Rename one, or give a full path.'
            )
        if not found:
            raise UsageError(f'There is no file "{text}"{self._where(text)}.{self.near(text)}')
        return next(iter(found.values()))

    def text(self, name: str) -> tuple[Path, str]:
        """A prompt file, without its last line break and whatever its line ends."""
        path = self.pattern(name)
        return path, read_text(path).replace("\r\n", "\n").removesuffix("\n")

    def function(self, reference: Any) -> Callable[..., Any]:
        """What `module:function` or `path/to/file.py:function` names. A function is itself."""
        if not isinstance(reference, str):
            return _callable(reference)  # type: ignore[no-any-return]
        place, _, name = reference.rpartition(":")
        if not place or not name.replace(".", "_").isidentifier():
            fixed = ":".join(reference.rsplit(".", 1))
            hint = f' Did you mean "{fixed}"?' if ":" not in reference and ":" in fixed[:-3] else ""
            raise UsageError(f'names "{reference}", which should be module:function.{hint}')
        found: Any = self._import(place)
        for step in name.split("."):
            if not hasattr(found, step):
                own = [key for key, item in vars(found).items() if callable(item) and key[0] != "_"]
                raise UsageError(f'names "{name}", which is not in {place}.{suggest(step, own)}')
            found = getattr(found, step)
        if not callable(found := _callable(found)):
            raise UsageError(
                f'names "{reference}", which is a {type(found).__name__} and no function.'
            )
        return found  # type: ignore[no-any-return]

    def _import(self, place: str) -> ModuleType:
        file = self._file_of(place)
        for folder in reversed(self.folders):
            _add_to_path(folder)
        name = place
        if place.endswith(".py"):
            name, root = _module_of(file)
            _add_to_path(file.parent)
            _add_to_path(root)
        try:
            if file.is_file() and not _resolves_to(name, file):
                return _load_file(file)
            return importlib.import_module(name)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                near = self._in_src(place) or self._near_module(place)
                raise UsageError(f'names the module "{place}", which is not found.{near}') from None
            raise UsageError(f"can't import {place}: {described(error)}") from None

    def _near_module(self, place: str) -> str:
        hint = self.near(place.replace(".", "/") + ".py")
        return hint.replace(".py", "").replace("/", ".")

    def _in_src(self, place: str) -> str:
        stem = place.replace(".", "/")
        for folder in self.folders:
            for file in (folder / f"src/{stem}.py", folder / f"src/{stem}/__init__.py"):
                if file.is_file():
                    return " It is under src/: run `pip install -e .`, or set PYTHONPATH=src."
        return ""

    def _file_of(self, place: str) -> Path:
        """The module's file if it is in one of the folders, and else a path that is no file."""
        if place.endswith(".py"):
            return self.pattern(place)
        stem = place.replace(".", "/")
        names = (f"{stem}.py", f"{stem}/__init__.py")
        found = [f / name for f in self.folders for name in names if (f / name).is_file()]
        if len({file.resolve() for file in found}) > 1:
            raise UsageError(f'names "{place}", which could be {found[0]} or {found[1]}.')
        return found[0] if found else Path()

    def _where(self, text: str) -> str:
        if Path(text).expanduser().is_absolute() or len(self.folders) == 1:
            return ""
        return " beside the spec or in the current folder"

    def near(self, text: str) -> str:
        """A sentence that suggests a file of a similar path, if there is one."""
        if Path(text).is_absolute():
            return ""
        pattern = "/".join("*" * len(Path(text).parts[-3:])) + glob.escape(Path(text).suffix)
        near = [
            path.relative_to(folder).as_posix()
            for folder in self.folders
            for depth in (pattern, f"{glob.escape(str(Path(text).parent))}/*")
            for path in folder.glob(depth)
        ]
        return suggest(text, near) if closest(text, near) else ""


def _module_of(file: Path) -> tuple[str, Path]:
    """A file's name as a module, and the folder to import it from.

    A file in a package is imported as part of it, so that its relative imports work.
    """
    parts = [file.stem]
    folder = file.resolve().parent
    while (folder / "__init__.py").is_file():
        parts.insert(0, folder.name)
        folder = folder.parent
    return ".".join(parts), folder


def _callable(found: Any) -> Any:
    """A chain, or another object that is run through `invoke`, stands for that method."""
    return found if callable(found) else getattr(found, "invoke", found)


def _resolves_to(name: str, file: Path) -> bool:
    """Whether importing this name gives this file, and not a namesake such as Python's `code`."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file.resolve())


def _load_file(file: Path) -> ModuleType:
    name = f"{file.stem.replace('.', '_')}_{digest(project.relative(file))[:6]}"
    if name not in sys.modules:
        loader = project.FreshLoader(name, str(file.resolve()))
        spec = importlib.util.spec_from_file_location(name, file.resolve(), loader=loader)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def described(error: BaseException) -> str:
    """An exception in the user's code, with the last of their lines that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not project.is_library(frame.filename)]
    place = f" at {project.relative(own[-1].filename)}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}: {error}{place}"
