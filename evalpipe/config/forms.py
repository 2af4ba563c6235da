"""Writes out a spec's short forms, validates it, and describes both forms as a JSON Schema."""

import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from evalpipe.config.spec import Spec
from evalpipe.core.errors import Key, UsageError, closest, suggest
from evalpipe.core.secrets import is_secret
from evalpipe.core.settings import Strict

_BLOCKS = ("models", "gates", "execution", "vars", "group_by")
_SHORT = {"dataset": "path", "target": "run_fn"}


def expanded(document: dict[str, Any]) -> dict[str, Any]:
    """The document with each short form written out, and blocks with nothing in them left out."""
    long = {
        key: value for key, value in document.items() if value is not None or key not in _BLOCKS
    }
    for key, inner in _SHORT.items():
        if isinstance(long.get(key), str):
            long[key] = {inner: long[key]}
    if isinstance(long.get("dataset"), list):
        long["dataset"] = {"rows": long["dataset"]}
    evaluators = long.get("evaluators")
    if isinstance(evaluators, list | str) and "${" not in evaluators:
        evaluators = dict(_named(evaluators if isinstance(evaluators, list) else [evaluators]))
    if isinstance(evaluators, dict):
        long["evaluators"] = {name: _entry(item, "use") for name, item in evaluators.items()}
    if isinstance(long.get("models"), dict):
        long["models"] = {name: _entry(item, "name") for name, item in long["models"].items()}
    return long


def _entry(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {k: v for k, v in value.items() if v is not None or k not in ("inputs", "params")}
    if value is None:
        return {}
    if isinstance(value, list | int):  # a mistake, which validation reports
        return value
    return {key: value}


def _named(items: list[Any]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for index, item in enumerate(items):
        if isinstance(item, dict) and "use" in item:
            entry = {key: value for key, value in item.items() if key != "name"}
            pairs = [(item.get("name") or _name_of(item["use"]), entry)]
        elif isinstance(item, dict):
            pairs = list(item.items())
        else:
            pairs = [(_name_of(item), item)]
        for name, entry in pairs:
            if name in seen:
                message = f'"{name}" names two evaluators. Give one another name.'
                raise UsageError(message, ("evaluators", index))
            seen.add(name)
            yield name, entry


def _name_of(use: Any) -> str:
    if isinstance(use, str):
        return use.rpartition(":")[2]
    use = getattr(use, "func", use)
    name = getattr(use, "name", None) or getattr(use, "__name__", type(use).__name__)
    return str(name).strip("<>")


def with_named_models(document: dict[str, Any]) -> dict[str, Any]:
    """Moves settings under `model` or `judge` into `models`, leaving a name in their place."""
    long = dict(document)
    for role in ("judge", "model"):
        settings = long.get(role)
        models = long.get("models", {})
        if isinstance(settings, dict) and isinstance(models, dict):
            name = settings.get("name")
            known = models.get(name, {}) if isinstance(name, str) else {}
            params = {**known.get("params", {}), **(settings.get("params") or {})}
            own = known | settings | {"name": known.get("name", name), "params": params}
            is_free = role == "model" and isinstance(name, str) and name != long.get("judge")
            long[role] = name if is_free else role
            long["models"] = models | {long[role]: own}
    return long


def validated(document: dict[str, Any]) -> Spec:
    try:
        return Spec.model_validate(document)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is what to report.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = problem["loc"]
    kind = problem["type"]
    place = ".".join(map(str, key))
    if kind == "extra_forbidden":
        inside = f" in {'.'.join(map(str, key[:-1]))}" if key[:-1] else ""
        raise UsageError(f'unknown key "{key[-1]}"{inside}.{_hint(key, problem["input"])}', key)
    if kind == "missing":
        raise UsageError(f"`{place}` is missing.", key)
    if kind == "value_error":
        raise UsageError(f"`{place}` {problem['msg'].removeprefix('Value error, ')}.", key)
    message = problem["msg"].removeprefix("Input ")
    message = re.split(" or instance of|, unable", message)[0]
    got = "" if isinstance(problem["input"], dict | list) else f", not {problem['input']!r}"
    raise UsageError(f"`{place}` {message.replace('valid dictionary', 'mapping')}{got}.", key)


def _hint(key: Key, value: Any) -> str:
    name = str(key[-1])
    known = _keys_at(key[:-1])
    if is_secret(name, value) and "api_key_env" in known:
        return " Keep the key in a variable, and name that in api_key_env."
    if "params" in known and not closest(name, known):
        return " A param goes under `params`."
    return suggest(name, known)


def _keys_at(key: Key) -> list[str]:
    kind: Any = Spec
    for step in key:
        is_model = isinstance(kind, type) and issubclass(kind, Strict)
        kind = kind.fields_by_key()[step].annotation if is_model else typing.get_args(kind)[-1]
        if type(None) in typing.get_args(kind):
            kind = typing.get_args(kind)[0]
    return list(kind.fields_by_key())


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a spec file, short forms included. Nothing is required of one file."""
    schema = Spec.model_json_schema()
    keys = schema["properties"]
    text = {"type": "string"}
    nothing = {"type": "null"}

    def either(place: dict[str, Any], key: str, *others: Any) -> None:
        described = {name: place[key][name] for name in place[key].keys() & {"description"}}
        place[key] = {"anyOf": [place[key], *others]} | described

    either(keys["evaluators"], "additionalProperties", text, nothing)
    either(keys["models"], "additionalProperties", text)
    either(keys, "evaluators", {"type": "array"}, text)
    either(keys, "dataset", text, {"type": "array"})
    for key in ("target", "group_by"):
        either(keys, key, text)
    for key in ("model", "judge"):
        either(keys, key, {"$ref": "#/$defs/ModelSettings"})
    for block in (schema, *schema["$defs"].values()):
        for key, rule in list(block["properties"].items()):
            rule.pop("title", None)
            if key in ("version", "aggregate", "depends_on"):
                either(block["properties"], key, text, {"type": "number"})
            elif "integer" in str(rule) or "number" in str(rule):
                either(block["properties"], key, {"type": "string", "pattern": r"^\$\{"})
    keys["defaults"] = {"type": "array", "description": "Hydra's list of configs to compose."}
    del schema["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
