"""What a reply cost: as the spec prices it, as the provider reports, or as genai-prices lists."""

from datetime import UTC, datetime
from functools import cache
from typing import Any

from pydantic import Field

from evalpipe.core.call import Usage
from evalpipe.core.settings import Strict

BATCH = "batch"
"""The `service_tier` of a reply that came through a batch API."""

_BATCH_SHARE = 0.5
_TICKS_A_DOLLAR = 1e10
_LISTED_AS = {
    "azure_ai": "azure",
    "bedrock": "aws",
    "bedrock_converse": "aws",
    "cohere_chat": "cohere",
    "fireworks_ai": "fireworks",
    "gemini": "google",
    "moonshot": "moonshotai",
    "together_ai": "together",
    "vertex_ai": "google",
    "voyage": "voyageai",
    "xai": "x-ai",
}
"""genai-prices' name for each provider that litellm names otherwise."""


class Price(Strict):
    """A model's price, in US dollars per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(default=0, ge=0)


@cache
def listing(provider: str | None, model: str) -> Any:
    """A model's entry in genai-prices, with its provider's, or None. It fetches nothing."""
    import genai_prices

    listed_as = _LISTED_AS.get(provider or "", provider)
    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=listed_as)
    except LookupError:
        return None
    return found if listed_as in (None, found.provider.id) else None


class Pricing:
    """The prices of one model, resolved once."""

    def __init__(self, provider: str | None, model: str, price: Price | None) -> None:
        self.price = price
        self._listing: Any = None if price else listing(provider, model)

    @property
    def is_known(self) -> bool:
        return bool(self.price or self._listing)

    def usage(self, reported: dict[str, Any] | None, at: float | None = None) -> Usage:
        """The tokens and cost of a reply with this `usage`, in OpenAI's terms, at a Unix time."""
        reported = reported or {}
        read = reported.get("prompt_tokens") or 0
        # xAI counts reasoning in the total alone.
        wrote = max(
            reported.get("completion_tokens") or 0, (reported.get("total_tokens") or 0) - read
        )
        if not read + wrote:
            is_free = self.price is not None and not self.price.input + self.price.output
            return Usage(cost=0.0 if is_free else _charged(reported), has_all_tokens=False)
        if self.price:
            cost = (read * self.price.input + wrote * self.price.output) / 1e6
            is_batch = reported.get("service_tier") == BATCH
            return Usage(read, wrote, cost * _BATCH_SHARE if is_batch else cost)
        if (charged := _charged(reported)) is not None or not self._listing:
            return Usage(read, wrote, charged)
        return Usage(read, wrote, self._list_price(read, wrote, reported, at))

    def _list_price(
        self, read: int, wrote: int, reported: dict[str, Any], at: float | None
    ) -> float | None:
        import genai_prices

        details = reported.get("prompt_tokens_details") or {}
        by_lifetime = details.get("cache_creation_token_details") or {}
        counts = {
            "input_tokens": read,
            "output_tokens": wrote,
            "cache_read_tokens": details.get("cached_tokens"),
            "cache_write_tokens": details.get("cache_write_tokens")
            or details.get("cache_creation_tokens"),
            "cache_write_1h_tokens": by_lifetime.get("ephemeral_1h_input_tokens"),
        }
        context = {key: reported[key] for key in ("service_tier", "speed") if reported.get(key)}
        is_batch = context.get("service_tier") == BATCH
        model, provider = self._listing.model, self._listing.provider
        try:
            price = model.calc_price(
                genai_prices.Usage(**{name: count for name, count in counts.items() if count}),
                provider,
                genai_request_timestamp=datetime.fromtimestamp(at, UTC) if at else None,
                price_context={"processing": BATCH} if is_batch else context,
            )
        except ValueError:  # the counts contradict each other
            return None
        if is_batch and provider.id == "azure":  # whose batch prices are not listed
            return float(price.total_price) * _BATCH_SHARE
        return float(price.total_price)


def _charged(reported: dict[str, Any]) -> float | None:
    """What OpenRouter, Perplexity, xAI or DeepInfra says that it charged."""
    cost = reported.get("cost", reported.get("estimated_cost"))
    if isinstance(cost, dict):
        cost = cost.get("total_cost")
    if isinstance(cost, int | float):
        upstream = (reported.get("cost_details") or {}).get("upstream_inference_cost") or 0
        return float(cost + upstream if reported.get("is_byok") else cost)
    ticks = reported.get("cost_in_usd_ticks")
    return ticks / _TICKS_A_DOLLAR if isinstance(ticks, int) else None
