"""litellm's list of models, read without the two seconds of importing litellm."""

import importlib.util
import os
from functools import cache
from pathlib import Path
from typing import Any

from evalpipe.core.values import loads

SELF_HOSTED = ("hosted_vllm", "ollama", "ollama_chat", "lm_studio", "llamafile", "litellm_proxy")
"""litellm's providers that are servers of the user's own."""


@cache
def _catalog() -> dict[str, dict[str, Any]]:
    package = importlib.util.find_spec("litellm")
    assert package and package.origin
    file = Path(package.origin).with_name("model_prices_and_context_window_backup.json")
    return dict(loads(file.read_bytes()))


@cache
def providers() -> frozenset[str]:
    """The providers that have a model in the list."""
    return frozenset(entry.get("litellm_provider", "") for entry in _catalog().values())


def provider_of(name: str) -> str | None:
    """The provider in `provider/model`, or the one that the list gives for a bare name."""
    if "/" in name:
        return name.partition("/")[0]
    return _catalog().get(name, {}).get("litellm_provider")


@cache
def entry(provider: str | None, model: str) -> dict[str, Any]:
    """What the list says of a provider's model. It is empty if the model is not listed."""
    if found := _catalog().get(f"{provider}/{model}"):
        return found
    found = _catalog().get(model, {})
    return found if provider and found.get("litellm_provider", "").startswith(provider) else {}


@cache
def import_litellm() -> Any:
    """litellm, set to fetch nothing, load no .env of its own and print no banner."""
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    return litellm
