"""Hydra's `defaults` lists and config groups.

Hydra composes copies of the files in a temporary folder. So every file is read by our YAML rules,
`.yml` works, and a folder is a config group only if a defaults list or `+group=` names it.
"""

import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from evalpipe.config.forms import expanded
from evalpipe.config.literals import Literals, leaves, rewritten
from evalpipe.config.overrides import Override
from evalpipe.config.yaml_files import YamlFile
from evalpipe.core.errors import Key, UsageError, suggest

_SUFFIXES = (".yaml", ".yml")
_MARK = "__file"

_Composition = tuple[dict[str, Any], list[tuple[Key, YamlFile]]]


@dataclass
class Composed:
    """A spec after composition.

    `files` has each file that took part, with the key under which it did.
    """

    document: dict[str, Any]
    files: list[tuple[Key, YamlFile]]
    overrides: list[Override]
    """The overrides that chose no group, and so are yet to be applied."""


@dataclass
class Composer:
    """A main file and the config groups that its `defaults` lead to."""

    main: YamlFile
    _files: dict[str, YamlFile | UsageError] = field(default_factory=dict)
    _groups: dict[str, list[str]] = field(default_factory=dict)
    _done: dict[tuple[str, ...], _Composition] = field(default_factory=dict)

    def compose(self, overrides: Sequence[Override]) -> Composed:
        self._follow(self.main.path.stem, self.main)
        for override in overrides:
            if override.sign == "+":
                self._add_group(override.name.partition("@")[0])
        chosen = [override for override in overrides if self._is_choice(override)]
        rest = [override for override in overrides if override not in chosen]
        if "defaults" not in self.main.value and not chosen:
            return Composed(expanded(self.main.value), [((), self.main)], rest)
        choices = tuple(map(_for_hydra, chosen))
        if choices not in self._done:
            self._done[choices] = self._with_hydra(choices)
        document, files = self._done[choices]
        return Composed(document, files, rest)

    def _is_choice(self, override: Override) -> bool:
        group = override.name.partition("@")[0]
        options = self._groups.get(group)
        if options is None:
            return False
        values = override.value if isinstance(override.value, list) else [override.value]
        if override.sign == "~" or all(v is None or str(v) in options for v in values):
            return True
        if group in ("model", "judge", "dataset", "evaluators"):  # which also take a plain value
            return False
        hint = suggest(str(override.value), options)
        raise UsageError(f'{override.typed}: the group "{group}" has no such option.{hint}')

    def _follow(self, name: str, file: YamlFile) -> None:
        """Take in a file, and all that its defaults list can lead to."""
        if name in self._files:
            return
        self._files[name] = file
        entries = file.value.get("defaults") if isinstance(file.value, dict) else None
        if not isinstance(entries, list):
            return
        for entry in entries:
            if isinstance(entry, dict):
                for group in entry:
                    self._add_group(_path_in_defaults(group, name))
            else:
                self._add_file(_path_in_defaults(str(entry), name))

    def _add_file(self, name: str) -> None:
        paths = (self.main.path.parent / f"{name}{suffix}" for suffix in _SUFFIXES)
        if name not in self._files and (path := next(filter(Path.is_file, paths), None)):
            try:
                self._follow(name, YamlFile.read(path))
            except UsageError as error:  # it matters only if this option is chosen
                self._files[name] = error

    def _add_group(self, group: str) -> None:
        found = (self.main.path.parent / group).glob("*.y*ml")
        if group not in self._groups and (options := sorted(path.stem for path in found)):
            self._groups[group] = options
            for option in options:
                self._add_file(f"{group}/{option}")

    def _with_hydra(self, choices: Sequence[str]) -> _Composition:
        import hydra
        from omegaconf import OmegaConf

        literals = Literals()
        files = list(self._files.values())
        with tempfile.TemporaryDirectory() as temporary:
            # Deep enough for a defaults list to climb out with "..".
            folder = Path(temporary, *self.main.path.resolve().parent.parts[1:])
            for number, (name, file) in enumerate(self._files.items()):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                text = _copy(name, file, number, literals)
                (folder / f"{name}.yaml").write_text(text, encoding="utf-8")
            try:
                with _own_hydra(), hydra.initialize_config_dir(str(folder), version_base="1.3"):
                    config = hydra.compose(f"{self.main.path.stem}.yaml", list(choices))
            except Exception as error:
                cause = str(error.__cause__ or error)
                text = re.split(r"Config search path|\n\s+full_key", cause)[0]
                message = f"Hydra can't compose it: {' '.join(text.split())}"
                raise UsageError(message, ("defaults",)) from None
        document = OmegaConf.to_container(config)
        used = []
        for key, text in leaves(document):
            if _is_mark(key[-1]):
                file = files[int(text)]
                if isinstance(file, UsageError):
                    raise file
                used.append((key[:-1], file))
        used.sort(key=lambda item: item[1] is not self.main)
        return expanded(literals.restored(_unmarked(document))), used


def _path_in_defaults(entry: str, holder: str) -> str:
    """The path from the main file's folder to what an entry in the file `holder` names."""
    path = re.sub(r"^(optional |override )+|@.*|\.ya?ml$", "", entry)
    return path[1:] if path.startswith("/") else (Path(holder).parent / path).as_posix()


def _for_hydra(override: Override) -> str:
    value = override.value
    shown = f"[{','.join(map(str, value))}]" if isinstance(value, list) else f"'{value}'"
    return f"~{override.name}" if value is None else f"{override.sign}{override.name}={shown}"


def _copy(name: str, file: YamlFile | UsageError, number: int, literals: Literals) -> str:
    """A file's text for Hydra, with a mark that shows whether, and where, it took part."""
    mark = {f"{_MARK}{number}": str(number)}
    if isinstance(file, UsageError):
        return yaml.safe_dump(mark)
    header = re.search(r"^#\s*@package\s+(\S+)", file.text, re.MULTILINE)
    package = re.split("[./]", header[1] if header else name.rpartition("/")[0])
    key = tuple(step for step in package if step not in ("", "_global_"))
    value = file.value if file.value is not None else {}
    if isinstance(value, dict):
        value = (value if key else expanded(value)) | mark
    text = yaml.safe_dump(literals.hidden(value, key), sort_keys=False, default_style='"')
    return f"# @package {header[1]}\n{text}" if header else text


def _is_mark(step: str | int) -> bool:
    return str(step).startswith(_MARK)


def _unmarked(document: Any) -> Any:
    def unmark(_: Key, value: Any) -> Any:
        if isinstance(value, dict) and any(map(_is_mark, value)):
            return {name: _unmarked(item) for name, item in value.items() if not _is_mark(name)}
        return value

    return rewritten(document, unmark)


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Works inside a program that uses Hydra itself, and leaves that one as it was."""
    from hydra.core.global_hydra import GlobalHydra

    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with warnings.catch_warnings(action="ignore"):  # of `_self_`, whose default suits us
            yield
    finally:
        GlobalHydra.instance().hydra = theirs
