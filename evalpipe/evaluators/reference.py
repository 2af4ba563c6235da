"""Describes the built-ins, for `evalpipe evaluators` and for the page of the manual."""

import re
from typing import Any

from evalpipe.core.errors import UsageError, suggest
from evalpipe.core.fields import Field
from evalpipe.core.values import dumps
from evalpipe.evaluators.registry import FAMILIES, builtins

_OF_EVERY_JUDGE = ("prompt", "model", "completion_function")
_EXAMPLES: dict[str, Any] = {
    "pattern": re.compile(""),
    "schema": {},
    "prompt": "{variables}",
    "choices": ["yes", "no"],
    "criteria": "name",
}
"""Stand in for required params, so that a built-in can be made and asked for its inputs."""


def entry(name: str) -> dict[str, Any]:
    """A built-in's description, inputs, params, direction and prompt."""
    if name not in builtins():
        raise UsageError(f'There is no built-in "{name}".{suggest(name, builtins())}')
    builtin = builtins()[name]
    given = {p.name: p.convert(_EXAMPLES[p.name]) for p in builtin.params if p.required}
    own_model = {"model": "any"} if builtin.family == "embeddings" else {}
    made = builtin.make(**given, **own_model)
    prompter = getattr(made.fn, "prompter", None) if "prompt" not in given else None
    return {
        "name": name,
        "family": builtin.family,
        "description": "\n\n".join(" ".join(part.split()) for part in builtin.doc.split("\n\n")),
        "kind": made.kind,
        "scope": made.scope,
        "direction": made.direction,
        "inputs": [{"name": field.name, "required": field.required} for field in made.fields],
        "params": [_param(param, builtin.defaults.get(param.name)) for param in builtin.params],
        "prompt": prompter and prompter.template.text,
    }


def _param(field: Field, default: Any) -> dict[str, Any]:
    text = (
        field.annotation.__name__ if isinstance(field.annotation, type) else str(field.annotation)
    )
    text = re.sub(r"typing\.|, FieldInfo\(.*\)| \| None$", "", text)
    for wrapper in ("Optional", "Annotated", "Literal"):
        text = re.sub(rf"^{wrapper}\[(.*)\]$", r"\1", text)
    shown = "" if default is None else dumps(default).decode()
    return {
        "name": field.name,
        "type": text,
        "required": field.required,
        "default": default,
        "shown": shown,
    }


def entries() -> list[dict[str, Any]]:
    return sorted(map(entry, builtins()), key=lambda each: FAMILIES.index(each["family"]))


def in_short(each: dict[str, Any]) -> list[str]:
    """The names of its inputs, and of its own params. An optional one has a question mark."""
    params = [
        p
        for p in each["params"]
        if p["required"] or each["kind"] != "llm" or p["name"] not in _OF_EVERY_JUDGE
    ]
    return [
        ", ".join(item["name"] + ("?" if not item["required"] else "") for item in items)
        for items in (each["inputs"], params)
    ]


def page(listed: list[dict[str, Any]]) -> str:
    """docs/builtins.md."""
    lines = [
        "# Built-in evaluators",
        "",
        "This page is the output of `evalpipe evaluators --markdown`. `?` marks what is optional,",
        "and ↓ a metric for which lower is better. Every judge also takes `prompt`, `model` and",
        "`completion_function`. [Evaluators](evaluators.md) says how empty values are treated.",
    ]
    for family in dict.fromkeys(each["family"] for each in listed):
        lines += ["", f"## {family.capitalize()}", "", "| Name | Inputs | Params | What it gives |"]
        lines.append("| --- | --- | --- | --- |")
        for each in (each for each in listed if each["family"] == family):
            name = f"`{each['name']}`" + (" ↓" if each["direction"] == "minimize" else "")
            cells = [name, *in_short(each), each["description"].replace("\n\n", " ")]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
