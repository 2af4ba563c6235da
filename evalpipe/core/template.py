"""Prompt templates."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from evalpipe.core.columns import candidates
from evalpipe.core.errors import UsageError
from evalpipe.core.values import as_text

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*|\[(?:-?\d+|\*)\])*"
_SLOT = re.compile(rf"\$\{{+[^{{}}]*\}}+|\{{\{{\s*({_NAME})\s*\}}\}}|\{{({_NAME})\}}")
_NEAR_SLOT = re.compile(r"(?<![${])\{(\{[^{}\n]+\}|[^{}\n]+)\}")
_WITH_MORE = re.compile(r"""(\w+)[\w.]*(?: *\||![rsa]|:[<>^+,\d.]\S*$|\(|\[['"\d:])""")


@lru_cache(256)
def _parse(text: str) -> tuple[list[str], list[str]]:
    """The names in the slots, and the texts around them."""
    slots = [match for match in _SLOT.finditer(text) if match[1] or match[2]]
    edges = [0, *(edge for slot in slots for edge in slot.span()), len(text)]
    around = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return [slot[1] or slot[2] for slot in slots], around


@dataclass(frozen=True)
class Template:
    """A text in which `{name}` and `{{ name }}` are filled, once. All else stays as typed."""

    text: str

    @property
    def variables(self) -> list[str]:
        """The names to fill, in order of first use. A name may be a path, as `output.answer`."""
        return list(dict.fromkeys(_parse(self.text)[0]))

    @property
    def only_variable(self) -> str | None:
        """The name, if the template is one slot and nothing else."""
        names, around = _parse(self.text)
        return names[0] if around == ["", ""] else None

    def check_against(self, columns: Collection[str]) -> None:
        """Raise for braces that name a column, and yet would go out as typed."""
        for text in _parse(self.text)[1]:
            for match in _NEAR_SLOT.finditer(text):
                inside = match[1].strip("{}% -")
                first = _WITH_MORE.match(inside)
                if candidates(inside, columns):
                    name = re.sub(r"\W+", "_", inside).strip("_").lower()
                    raise UsageError(
                        f"has {match[0]}, which would not be filled. Write {{{name}}}, and map it: "
                        f'inputs: {{{name}: "{inside}"}}.'
                    )
                words = re.findall(r"\w+", inside) if match[1][0] == "%" else [first and first[1]]
                if any(word and candidates(word, columns) for word in words):
                    raise UsageError(
                        f"has {match[0]}, which would not be filled: a template has no filters, "
                        "formats or loops. Map the input with {fn: module:function} instead."
                    )

    def fill(self, values: Mapping[str, Any]) -> str:
        """The text with each slot replaced by its value."""
        names, (first, *rest) = _parse(self.text)
        parts = (as_text(values[name]) + text for name, text in zip(names, rest, strict=True))
        return first + "".join(parts)
