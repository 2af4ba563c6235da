"""What a reply cost: as the spec prices it, as the provider reports, or as genai-prices lists."""

import time
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

from pydantic import Field

from evalpipe.core.call import Usage
from evalpipe.core.settings import Strict
from evalpipe.llm.catalog import SELF_HOSTED

BATCH = "batch"
"""The `service_tier` of a reply that came through a batch API."""

_BATCH_SHARE = 0.5
_PERIOD = 900
"""Seconds for which rates hold. Off-peak hours begin and end on the quarter hour."""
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


class Rates(NamedTuple):
    """The dollars that a request and each token add, for prompts of `least_input` tokens or more.

    Those for the provider's cache come on top of the rate for input, so a read's is negative.
    """

    least_input: int
    request: float
    input: float
    output: float
    cache_read: float
    cache_write: float
    hour_long_write: float


@cache
def listing(provider: str | None, model: str) -> Any:
    """A model's entry in genai-prices, with its provider's, or None. It fetches nothing."""
    if provider in SELF_HOSTED:
        return None
    import genai_prices

    listed_as = _LISTED_AS.get((provider or "").partition("-")[0], provider)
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
        self._tiers: dict[tuple[Any, Any, int], list[Rates]] = {}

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
        details = reported.get("prompt_tokens_details") or {}
        cached = details.get("cached_tokens") or 0
        written = details.get("cache_write_tokens") or details.get("cache_creation_tokens") or 0
        by_lifetime = details.get("cache_creation_token_details") or {}
        if cached + written > read:  # the counts contradict each other
            return None
        period = int((at or time.time()) // _PERIOD)
        terms = (reported.get("service_tier"), reported.get("speed"), period)
        if terms not in self._tiers:
            self._tiers[terms] = _tiers_of(self._listing, *terms)
        tiers = self._tiers[terms]
        rates = next(tier for tier in reversed(tiers) if read >= tier.least_input)
        return (
            rates.request
            + rates.input * read
            + rates.output * wrote
            + rates.cache_read * cached
            + rates.cache_write * written
            + rates.hour_long_write * (by_lifetime.get("ephemeral_1h_input_tokens") or 0)
        )


def _tiers_of(listed: Any, service_tier: str | None, speed: str | None, period: int) -> list[Rates]:
    """A model's rates for each length of prompt, found by having genai-prices price one token more.

    That is done once, since it takes longer to price a reply than evalpipe takes to handle it.
    """
    import genai_prices

    context = {"service_tier": service_tier or "default", "speed": speed or "standard"}
    if service_tier == BATCH:
        context = {"processing": BATCH}
    prices = listed.model.get_prices(datetime.fromtimestamp(period * _PERIOD, UTC), context)
    # Azure's batch prices are not listed.
    share = _BATCH_SHARE if service_tier == BATCH and listed.provider.id == "azure" else 1

    def rates_from(least: int) -> Rates:
        read = max(least, 1)

        def price(more: int = 0, **counts: int) -> Any:
            usage = genai_prices.Usage(input_tokens=read + more, **counts)
            return prices.calc_price(usage)["total_price"]

        base = price()
        each_input = price(1) - base
        found = (
            base - each_input * read,
            each_input,
            price(output_tokens=1) - base,
            price(cache_read_tokens=1) - base,
            price(cache_write_tokens=1) - base,
            price(cache_write_tokens=1, cache_write_1h_tokens=1) - price(cache_write_tokens=1),
        )
        return Rates(least, *(float(rate) * share for rate in found))

    tiers = (tier for price in vars(prices).values() for tier in getattr(price, "tiers", ()))
    return [rates_from(least) for least in sorted({0, *(tier.start + 1 for tier in tiers)})]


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
