"""Prompt templates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evalpipe.core.values import as_text

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*|\[(?:-?\d+|\*)\])*"
_SLOT = re.compile(rf"\$\{{+[^{{}}]*\}}+|\{{\{{\s*({_NAME})\s*\}}\}}|\{{({_NAME})\}}")


@dataclass(frozen=True)
class Template:
    """Text in which `{name}` and `{{ name }}` are filled, once. All else stays as typed."""

    text: str

    @property
    def variables(self) -> list[str]:
        """The names to fill, in order of first use. A name may be a path, as `output.answer`."""
        names = (double or single for double, single in _SLOT.findall(self.text))
        return list(dict.fromkeys(filter(None, names)))

    @property
    def only_variable(self) -> str | None:
        """The name, if the template is one slot and nothing else."""
        match = _SLOT.fullmatch(self.text)
        return match and (match[1] or match[2])

    def fill(self, values: Mapping[str, Any]) -> str:
        """The text with each slot replaced by its value."""

        def replace(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            return as_text(values[name]) if name else match[0]

        return _SLOT.sub(replace, self.text)
