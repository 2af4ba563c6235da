"""Reads YAML as people mean it, and remembers the line of every key.

`yes`, `no`, `007` and dates stay text, a key is always text, and a repeated key is an error.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from evalpipe.core.errors import Key, UsageError
from evalpipe.data.readers.files import read_text
from evalpipe.data.readers.reading import DEEPEST, too_deep

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS = {
    "true": True,
    "false": False,
    "null": None,
    "~": None,
    "": None,
    ".inf": math.inf,
    "-.inf": -math.inf,
}
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,99}(_\d{3})*)")
_FLOAT = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d+)?|\.\d+)([eE][-+]?\d{1,2})?")
_MOST_VALUES = 2_000_000
_PLAIN_TAG = "tag:yaml.org,2002:"


def scalar(text: str, key: Key) -> Any:
    """What unquoted text stands for. In data, names and versions, 1.10 is not 1.1."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number: float
    if _INTEGER.fullmatch(text):
        number = int(text)
    elif _FLOAT.fullmatch(text):
        number = float(text)
    else:
        return text
    as_written = {"rows", "where"} & set(key[:2]) or key[-1:] in (("version",), ("name",), ("run",))
    return text if as_written and str(number) != text else number


@dataclass
class YamlFile:
    """A parsed YAML file, with the line of each key."""

    path: Path
    text: str
    value: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    _count: int = 0

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        file = cls(path, read_text(path))
        try:
            # The C parser recurses without a limit, so depth is checked on its events first.
            file._check_depth()
            root = yaml.compose(file.text, _LOADER)
        except yaml.MarkedYAMLError as error:
            raise file._syntax_error(error) from None
        except yaml.YAMLError as error:
            raise UsageError(f"{path}: not valid YAML: {error}") from None
        file.value = file._convert(root, ()) if root else None
        return file

    def _check_depth(self) -> None:
        depth = 0
        event: Any
        for event in yaml.parse(self.text, _LOADER):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > DEEPEST:
                raise too_deep(f"{self.path}:{event.start_mark.line + 1}: a value")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> UsageError:
        mark = error.problem_mark or error.context_mark
        if error.context_mark and re.search("flow|quoted|simple key", error.context or ""):
            mark = error.context_mark
        line = mark.line if mark else 0
        typed = "".join(self.text.splitlines()[line : line + 1])
        if "nesting depth" in (error.problem or ""):  # newer parsers have a limit of their own
            return too_deep(f"{self.path}:{line + 1}: a value")
        if "\t" in typed[: len(typed) - len(typed.lstrip())]:
            hint = "Indent with spaces, not tabs."
        elif "\u00a0" in "".join(self.text.splitlines()[max(0, line - 1) : line + 1]):
            hint = "There is a non-breaking space here or just above. Type a plain one."
        elif "escape" in (error.problem or ""):
            hint = "Put a text with backslashes in single quotes."
        else:
            hint = (
                "Check its indentation, and put quotes around a text that has {, [, * or a colon."
            )
        return UsageError(f"{self.path}:{line + 1}: not valid YAML: {error.problem}. {hint}")

    def _convert(self, node: Any, key: Key) -> Any:
        self.lines.setdefault(key, node.start_mark.line + 1)
        self._count += 1
        place = f"{self.path}:{node.start_mark.line + 1}"
        if len(key) > DEEPEST:
            raise too_deep(f"{place}: a value")
        if self._count > _MOST_VALUES:
            raise UsageError(
                f"{self.path} has more than {_MOST_VALUES:,} values, which is the limit."
            )
        if node.tag.removeprefix(_PLAIN_TAG) not in ("str", "map", "seq", "int", "float", "bool"):
            raise UsageError(f"{place}: the tag {node.tag} is not supported.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else scalar(node.value, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*key, index)) for index, item in enumerate(node.value)]
        return self._mapping(node, key)

    def _mapping(self, node: Any, key: Key) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, item in node.value:
            name = name_node.value
            line = name_node.start_mark.line + 1
            if not isinstance(name, str):
                raise UsageError(
                    f"{self.path}:{line}: put quotes around a text that starts with {{."
                )
            if name in own:
                raise UsageError(f'{self.path}:{line}: "{name}" is a duplicate key. Keep one.')
            if name == "<<":
                parts = item.value if isinstance(item, yaml.SequenceNode) else [item]
                for part in reversed(parts):
                    if isinstance(part, yaml.MappingNode):
                        merged |= self._convert(part, key)
            else:
                self.lines[*key, name] = line
                own[name] = self._convert(item, (*key, name))
        return merged | own
