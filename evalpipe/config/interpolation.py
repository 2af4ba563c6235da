"""Resolves `${...}` with OmegaConf, and keeps secrets out of the stored spec."""

import os
import re
from typing import Any

from evalpipe.config.literals import Literals, leaves, rewritten
from evalpipe.core.errors import Key, UsageError, suggest
from evalpipe.core.secrets import MASK, is_secret, remember, secrets_in_url

_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)[^{}]*\}")
_FREE_FORM = {"params", "vars", "body", "headers", "env"}


def references(document: dict[str, Any]) -> list[str]:
    """The keys that the document's interpolations name."""
    texts = (text for _, text in leaves(Literals().hidden(document)))
    return [
        name for text in texts for name in re.findall(r"\$\{\s*(?:oc\.select:)?([\w.-]+)", text)
    ]


def resolved(document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The spec to run, and the spec to store, in which `${oc.env:...}` stays as it was typed."""
    literals = Literals()
    hidden = literals.hidden(document)
    for key, text in leaves(hidden):
        for match in _VARIABLE.finditer(text):
            _remember_variable(key, match[1], text[: match.start()])
    whole = _resolve(hidden)

    def keep(_: Key, value: Any) -> Any:
        if isinstance(value, str) and _VARIABLE.search(value):
            return _VARIABLE.sub(lambda match: literals.token(match[0]), value)
        return value

    try:
        kept = _resolve(rewritten(hidden, keep))
    except UsageError:  # a key is chosen by a variable
        kept = hidden
    remember_secrets(whole)
    return literals.restored(whole), masked(literals.restored(kept))


def _resolve(document: dict[str, Any]) -> Any:
    if not any("${" in text or text == "???" for _, text in leaves(document)):
        return document
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    unset = {key: None for key in ("model", "judge") if key not in document}
    try:
        config = OmegaConf.create({**unset, **document})
        whole: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        key = tuple(re.findall(r"[^.\[\]]+", str(error.full_key or "")))
        raise UsageError(_explain(error, document), key) from None
    return {key: value for key, value in whole.items() if key not in unset}


def _explain(error: Exception, document: dict[str, Any]) -> str:
    text = str(error).partition("\n")[0]
    if match := re.search(r"Environment variable '(\w+)' not found", text):
        return f"{match[1]} is not set. Set it in the environment or in .env."
    if match := re.search(r"Interpolation key '(.*)' not found", text):
        known = [*document, *(f"vars.{name}" for name in document.get("vars") or ())]
        return f"${{{match[1]}}} names no key.{suggest(match[1], known)} For the text, type \\${{."
    if "Missing mandatory" in text:
        return "this key is ??? and needs a value. Give it one as an override: key=value."
    return f"a ${{...}} here can't be read: {text}. For the text, type \\${{."


def _remember_variable(key: Key, name: str, before: str) -> None:
    value = os.environ.get(name, "")
    in_url = re.search(r"://[^/]*:$|[?&][^=]*(key|token|secret|code|sig)=$", before, re.IGNORECASE)
    is_certain = "headers" in key or bool(in_url) or is_secret(str(key[-1]), value)
    if is_certain or _FREE_FORM.intersection(key) or "?" in before:
        remember(value, in_data=is_certain or value.startswith("sk-"))


def _secrets_in(key: Key, text: str) -> list[str]:
    if key[:2] == ("dataset", "rows") or "inputs" in key or "${" in text:
        return []
    if _FREE_FORM.intersection(key) and is_secret(str(key[-1]), text) and "{" not in text:
        return [text.rpartition(" ")[2]]  # without "Bearer"
    return secrets_in_url(text)


def remember_secrets(document: Any) -> None:
    """Mask from now on what is typed under a name such as `Authorization`, or in a URL."""
    for key, text in leaves(document):
        for secret in _secrets_in(key, text):
            remember(secret)


def masked(document: Any, key: Key = ()) -> Any:
    """The document without those secrets."""

    def mask(key: Key, value: Any) -> Any:
        if isinstance(value, str):
            for secret in _secrets_in(key, value):
                value = value.replace(secret, MASK)
        return value

    return rewritten(document, mask, key)
