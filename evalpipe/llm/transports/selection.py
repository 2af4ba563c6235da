"""Chooses the quickest transport that can send a model's requests."""

from evalpipe.llm.params import is_for_litellm
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports.anthropic import DirectToAnthropic
from evalpipe.llm.transports.direct import BASES, Direct, takes_tools_elsewhere
from evalpipe.llm.transports.gemini import DirectToGemini
from evalpipe.llm.transports.through_litellm import LiteLLM


def direct_transport(settings: ModelSettings) -> Direct:
    own = {"anthropic": DirectToAnthropic, "gemini": DirectToGemini}
    return own.get(settings.provider or "", Direct)(settings)


def transport_for(settings: ModelSettings) -> Direct | LiteLLM:
    provider = settings.provider
    if settings.batch:
        return direct_transport(settings)
    if settings.transport == "litellm" or "/responses/" in settings.name:
        return LiteLLM(settings)
    if not settings.is_translated:
        return Direct(settings) if provider in ("openai", "hosted_vllm") else LiteLLM(settings)
    if is_for_litellm(settings.params) or needs_responses_api(settings):
        return LiteLLM(settings)
    listed = settings.listed
    if provider == "gemini":
        is_direct = listed.get("mode") == "chat" and listed.get("supports_response_schema")
    else:
        is_direct = provider in BASES or (provider == "anthropic" and bool(listed))
    return direct_transport(settings) if is_direct else LiteLLM(settings)


def needs_responses_api(settings: ModelSettings) -> bool:
    has_tools = "tools" in settings.params and takes_tools_elsewhere(settings)
    return settings.listed.get("mode") == "responses" or has_tools
