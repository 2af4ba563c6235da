"""litellm's list of models and prices, read without the two seconds of importing litellm."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

from evalpipe.core.values import loads

Rates = tuple[float, float, float]
"""Dollars for one input token, one cached input token and one output token."""

_LONG_PROMPT = 200_000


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


def rates(name: str, input_tokens: int = 0) -> Rates | None:
    """The list price of a model, or None if it has none."""
    return _rates(name, input_tokens > _LONG_PROMPT)


@cache
def _rates(name: str, long_prompt: bool) -> Rates | None:
    provider, _, bare = name.partition("/")
    entry = _catalog().get(name)
    if entry is None and _catalog().get(bare, {}).get("litellm_provider", "").startswith(provider):
        entry = _catalog()[bare]
    if not entry or "input_cost_per_token" not in entry:
        return None
    tier = "_above_200k_tokens" if long_prompt else ""

    def rate(key: str, default: float) -> float:
        return float(entry.get(key + tier, entry.get(key, default)))

    full = rate("input_cost_per_token", 0)
    return full, rate("cache_read_input_token_cost", full), rate("output_cost_per_token", 0)
