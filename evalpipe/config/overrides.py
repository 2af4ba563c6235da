"""Overrides in Hydra's grammar: reading them, expanding sweeps, and applying them to a spec."""

import copy
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evalpipe.config.forms import expanded
from evalpipe.config.spec import DATASET_SOURCES, TARGET_KINDS
from evalpipe.config.yaml_files import scalar
from evalpipe.core.errors import Key, UsageError
from evalpipe.data.readers.files import FILE_KEYS

MOST_RUNS = 1000
_FORM = re.compile(r"(~|\+{0,2})([^=\s]+?)(?:=(.*))?", re.DOTALL)
_FUNCTIONS = "range|choice|sort|shuffle|tag|interval|glob|int|float|str|bool|json_str|extend_list"
_GRAMMAR = re.compile(rf"""['"\[]|\{{[^{{}}]*:|\{{\}}|({_FUNCTIONS})\(""")
_LISTS = ("evaluators", "group_by")
"""Here `a,b` is a list: a sweep over these would have nothing to compare."""
_CHOICES = {"dataset": DATASET_SOURCES, "target": TARGET_KINDS}
"""The keys of which a block has exactly one."""
_OF_A_CHOICE = {"dataset": ("version", "params", *FILE_KEYS), "target": ()}
"""The keys that are removed with it when an override makes another choice."""


@dataclass(frozen=True)
class Override:
    """One override: `key=value`, `+key=value`, or `~key`, which removes the key."""

    sign: str
    name: str
    value: Any
    typed: str

    @property
    def key(self) -> Key:
        return tuple(self.name.split("."))


def sweep(texts: Sequence[str]) -> list[list[Override]]:
    """The overrides of each run: every combination of the values that were given."""
    options = [_options(text) for text in texts]
    if (count := math.prod(map(len, options))) > MOST_RUNS:
        raise UsageError(f"That is a sweep of {count:,} runs, and the limit is {MOST_RUNS:,}.")
    return [list(combination) for combination in itertools.product(*options)]


def _options(text: str) -> list[Override]:
    match = _FORM.fullmatch(text)
    if not match or (match[3] is None and match[1] != "~"):
        raise UsageError(f'"{text}" is no override. Write key=value, or key=a,b for a sweep.')
    override = Override(match[1], match[2], None, text)
    if not (values := _values(match[3] or "", override)):
        raise UsageError(f'"{text}" gives no value to run with.')
    if override.name in _LISTS and len(values) > 1 and all(isinstance(v, str) for v in values):
        values = [values]
    return [replace(override, value=value) for value in values]


def _values(text: str, override: Override) -> list[Any]:
    """The values to run with.

    Hydra reads quotes, lists, dicts and functions. Plain text is read here, since Hydra would
    refuse or alter it.
    """
    if _GRAMMAR.match(text) or re.search(r""",(['"\[]|\{[^{}]*:)""", text):
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        parser = OverridesParser.create()
        try:
            parsed = parser.parse_override(f"key={text}")
            if text.startswith(("glob(", "extend_list(")) or parsed.is_interval_sweep():
                function = text.partition("(")[0]
                raise UsageError(
                    f"{override.typed}: {function}() is not supported. List the values, as in "
                    "a,b, or use range(). For the text itself, put it in quotes."
                )
            if not parsed.is_sweep_override():
                return [parsed.value()]
            choices = itertools.islice(parsed.sweep_string_iterator(), MOST_RUNS + 1)
            return [parser.parse_override(f"key={choice}").value() for choice in choices]
        except HydraException as error:
            if re.fullmatch(rf"({_FUNCTIONS})\(.*\)", text) and not is_prompt(override.key):
                reason = str(error).partition("\n")[0]
                raise UsageError(f"{override.typed} can't be read: {reason}") from None
            if text[:1] + text[-1:] == "[]" and not re.search(r"""['"\[\]{}]""", text[1:-1]):
                return [[scalar(item.strip(), override.key) for item in text[1:-1].split(",")]]
    is_prose = ", " in text and not re.fullmatch(r"[^\s,]+(, ?[^\s,]+)+", text)
    is_prose = is_prose or (", " in text and is_prompt(override.key))
    parts = [text] if is_prose else re.split(r"(?<!\\),\s*(?![^{]*\})", text)
    return [scalar(part.replace("\\,", ","), override.key) for part in parts]


def is_prompt(key: Key) -> bool:
    """Whether what stands at this key is a text for a model, and so stays as typed."""
    names = [step for step in key if isinstance(step, str)]
    if names[:2] in (["target", "messages"], ["target", "tools"], ["conversation", "user"]):
        return "file" not in names[-1:]
    if names[:1] == ["evaluators"]:
        inner = names[3:]  # past evaluators.NAME.params
    elif "params" in names:
        inner = names[2:]
    else:
        inner = names
    wordy = r"(^|_)(prompt|system|template|criteria|rubric|instructions|pattern)s?(_|$)"
    return "file" not in names[-1:] and any(re.search(wordy, name) for name in inner)


def apply(document: dict[str, Any], override: Override) -> dict[str, Any]:
    """The document with the override. The key need not be there, nor in its long form."""
    document = copy.deepcopy(document)
    key = list(override.key)
    block = str(key[0])
    value = override.value
    if key == ["dataset"] and isinstance(value, str):
        key.append("path")
    if len(key) > 1 and block in ("model", "judge") and isinstance(document.get(block), str):
        document[block] = {"name": document[block]}
    if key == ["evaluators"] and isinstance(value, list | str):
        value = _keeping_settings(value, document.get("evaluators"))
    node: Any = document
    while (step := _next_step(node, key, override)) is not None and key:
        if isinstance(node, dict) and not isinstance(node.get(step), dict | list):
            node[step] = {}
        node = node[step]
    if override.sign == "~":
        if isinstance(node, dict) and step not in node:
            raise UsageError(f"{override.typed}: the spec has no {override.name} to remove.")
        del node[step]
        return document
    if len(override.key) <= 2 and step in _CHOICES.get(block, ()) and step not in node:
        for name in (*_CHOICES[block], *_OF_A_CHOICE[block]):
            node.pop(name, None)
    merges = isinstance(node, dict) and isinstance(node.get(step), dict) and isinstance(value, dict)
    node[step] = node[step] | value if merges and value else value
    return expanded(document)


def _keeping_settings(chosen: list[Any] | str, declared: Any) -> Any:
    """An evaluator that the spec has is picked by its name, and stays as the spec sets it."""
    names = [chosen] if isinstance(chosen, str) else chosen
    known = declared if isinstance(declared, dict) else {}
    if not any(isinstance(name, str) and name in known for name in names):
        return chosen
    return [{n: known[n]} if isinstance(n, str) and n in known else n for n in names]


def _next_step(node: Any, key: list[str | int], override: Override) -> Any:
    """Takes the next step off `key`. A name that is there may hold dots, as gpt-4.1 does."""
    if isinstance(node, list):
        step = str(key.pop(0))
        if not step.isdigit() or int(step) >= len(node):
            raise UsageError(f'{override.typed}: a list of {len(node)} has no item "{step}".')
        return int(step)
    if not isinstance(node, dict):
        raise UsageError(f"{override.typed}: there is no block there to hold {key[0]}.")
    joined = [".".join(map(str, key[:count])) for count in range(1, len(key) + 1)]
    count = max((n for n, name in enumerate(joined, 1) if name in node), default=1)
    del key[:count]
    return joined[count - 1]
