"""A model's settings, and what follows from them: its endpoint, key, price and liveness."""

import os
import re
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from evalpipe.core.errors import UsageError
from evalpipe.core.secrets import remember, without_credentials
from evalpipe.core.settings import Strict
from evalpipe.llm import catalog
from evalpipe.llm.catalog import SELF_HOSTED
from evalpipe.llm.prices import Price, Pricing
from evalpipe.llm.remote_reads import reads_remotely

KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "cerebras": ("CEREBRAS_API_KEY",),
    "deepinfra": ("DEEPINFRA_API_KEY",),
    "deepseek": ("DEEPSEEK_API_KEY",),
    "groq": ("GROQ_API_KEY",),
    "mistral": ("MISTRAL_API_KEY",),
    "openrouter": ("OPENROUTER_API_KEY",),
    "perplexity": ("PERPLEXITYAI_API_KEY",),
    "together_ai": (
        "TOGETHERAI_API_KEY",
        "TOGETHER_API_KEY",
        "TOGETHER_AI_API_KEY",
        "TOGETHER_AI_TOKEN",
    ),
    "xai": ("XAI_API_KEY",),
}
"""Providers that are known to need one of these. Others report a missing key at the first call."""

LOOPBACK = ("localhost", "127.0.0.1", "::1")

_BATCHING = ("openai", "anthropic", "azure", "groq", "together_ai")
_PUBLIC_HOSTS = ("api.openai.com", "api.anthropic.com")
_PROVIDER_HOSTS = {
    r"(\w+\.)?api\.openai\.com": "openai",
    r"api\.anthropic\.com": "anthropic",
    r"generativelanguage\.googleapis\.com": "gemini",
    r"([\w-]+-)?aiplatform\.googleapis\.com": "vertex_ai",
    r"bedrock-runtime\.[\w-]+\.amazonaws\.com": "bedrock",
    r"api\.cerebras\.ai": "cerebras",
    r"api\.deepinfra\.com": "deepinfra",
    r"api\.deepseek\.com": "deepseek",
    r"api\.fireworks\.ai": "fireworks_ai",
    r"api\.groq\.com": "groq",
    r"api\.mistral\.ai": "mistral",
    r"openrouter\.ai": "openrouter",
    r"api\.perplexity\.ai": "perplexity",
    r"api\.together\.(xyz|ai)": "together_ai",
    r"api\.x\.ai": "xai",
}


def provider_at(url: str) -> str | None:
    """The provider whose own host this is, if it is a known one."""
    host = urlsplit(url).hostname or ""
    known = (name for pattern, name in _PROVIDER_HOSTS.items() if re.fullmatch(pattern, host))
    return next(known, None)


class ModelSettings(Strict):
    """A model, where it is served, and how hard it may be driven."""

    name: str = Field(description="A litellm name, such as openai/gpt-6-luna.")
    api_base: str | None = Field(
        default=None, description="Your own endpoint, usually ending in /v1."
    )
    api_key_env: str | None = Field(default=None, description="The variable that holds the key.")
    version: str | None = Field(
        default=None, description="Names the weights, so that replies are reused."
    )
    params: dict[str, Any] = Field(
        default={}, description="Sent to the provider, such as temperature."
    )
    concurrency: int | None = Field(default=None, ge=1, description="Default: found while running.")
    rpm: float | None = Field(default=None, gt=0, description="Requests a minute.")
    tpm: float | None = Field(default=None, gt=0, description="Tokens a minute.")
    price: Price | None = Field(default=None, description="Default: the list price.")
    transport: Literal["auto", "litellm"] = Field(
        default="auto", description="auto posts directly wherever it can, which is quicker."
    )
    batch: bool = Field(
        default=False, description="Send prompts and judges' requests through the batch API."
    )

    @field_validator("api_base")
    @classmethod
    def _is_url(cls, value: str | None) -> str | None:
        if value and not value.startswith(("http://", "https://")):
            raise ValueError("should start with http:// or https://")
        return value

    @field_validator("api_key_env")
    @classmethod
    def _is_variable(cls, value: str | None) -> str | None:
        if value and not (value.isidentifier() and len(value) < 64):
            remember(value)
            raise ValueError("should be the name of an environment variable, not the key itself")
        return value

    @property
    def provider(self) -> str | None:
        return catalog.provider_of(self.name) or ("openai" if self.api_base else None)

    @property
    def bare_name(self) -> str:
        """The name as the provider knows it."""
        return self.name.removeprefix(f"{self.provider}/")

    @property
    def endpoint(self) -> str | None:
        """The base URL that the settings or the provider's usual variables give, if any."""
        return self.api_base or self._base_in_environment()

    def _base_in_environment(self) -> str | None:
        prefix = (self.provider or "").upper()
        names = (f"{prefix}_BASE_URL", f"{prefix}_API_BASE")
        return next(filter(None, map(os.environ.get, names)), None)

    @property
    def is_own(self) -> bool:
        """Whether it is served at the user's own endpoint."""
        host = urlsplit(self.endpoint or "").hostname
        return self.provider in SELF_HOSTED or (host is not None and host not in _PUBLIC_HOSTS)

    @property
    def is_ollama(self) -> bool:
        return (self.provider or "").startswith("ollama")

    @property
    def listed(self) -> dict[str, Any]:
        """What litellm's list says of it. Nothing, if the user serves it."""
        return {} if self.provider in SELF_HOSTED else catalog.entry(self.provider, self.bare_name)

    @property
    def is_translated(self) -> bool:
        """Whether litellm knows which params it takes. Of a server of one's own, it can't."""
        is_own_server = self.provider == "openai" and self.is_own and not self.listed
        return self.provider not in SELF_HOSTED and not is_own_server

    @property
    def key_variables(self) -> tuple[str, ...]:
        if self.api_key_env:
            return (self.api_key_env,)
        provider = self.provider or ""
        return KEY_VARIABLES.get(provider, (f"{provider.upper()}_API_KEY",))

    @property
    def withholds_key(self) -> bool:
        """`openai/` also names a protocol that many hosts speak. They don't get OpenAI's key."""
        if self.provider != "openai" or not self.api_base or self.api_key_env:
            return False
        own = urlsplit(self.api_base)
        usual = urlsplit(self._base_in_environment() or "")
        is_usual = (own.scheme, own.netloc) == (usual.scheme, usual.netloc)
        is_trusted = is_usual or own.hostname in LOOPBACK
        return not is_trusted and provider_at(self.api_base) != "openai"

    @property
    def key_hint(self) -> str:
        """What to do if the key is refused."""
        if self.withholds_key:
            return (
                "It was sent none, since OPENAI_API_KEY goes only to OpenAI. Set the model's "
                "api_key_env to the variable that holds this endpoint's key."
            )
        return f"Check {self.key_variables[0]}."

    @property
    def key(self) -> str | None:
        if self.withholds_key:
            return None
        found = next(filter(None, map(os.environ.get, self.key_variables)), None)
        if found:
            remember(found)
        return found and found.strip()

    @property
    def identity(self) -> dict[str, Any]:
        """All that can change the replies."""
        facts = self.model_dump(include={"name", "version", "params"})
        return dict(without_credentials(facts | {"endpoint": (self.endpoint or "").rstrip("/")}))

    @property
    def live(self) -> str | None:
        """Why its weights could change unseen, unless a version vouches for them."""
        if self.version is not None:
            return None
        if self.is_own and not provider_at(self.endpoint or ""):
            return f"the model {self.name} is at your own endpoint"
        if re.search(r"\b(latest|auto)\b", self.name):
            return f"the model name {self.name} is an alias"
        return None

    @property
    def reads_remotely(self) -> bool:
        """Whether its name or params make the provider read something, such as the web."""
        return reads_remotely(self.name, self.params)

    @property
    def max_tokens(self) -> int | None:
        return self.params.get("max_tokens") or self.params.get("max_completion_tokens")

    def pricing(self) -> Pricing:
        return Pricing(self.provider, self.bare_name, self.price)

    def check(self, max_cost: float | None) -> None:
        """Raise for what would fail at the first call, or slip past a budget."""
        needs_key = self.api_key_env or (self.provider in KEY_VARIABLES and not self.is_own)
        if needs_key and not self.key and max_cost != 0:
            raise UsageError(
                f"uses {self.name}, which needs a key. "
                f"Set {self.key_variables[0]} in the environment or in .env."
            )
        if self.batch and self.provider not in _BATCHING:
            raise UsageError(
                f"sets `batch` on {self.name}, but only these providers' batch APIs can be used: "
                f"{', '.join(_BATCHING)}."
            )
        if (
            self.provider == "hosted_vllm" or (self.batch and self.provider == "azure")
        ) and not self.endpoint:
            raise UsageError(f"uses {self.name}, which needs an api_base.")
        if max_cost and self.batch and not self.max_tokens:
            raise UsageError(
                f"uses {self.name} with `batch`, which can't be stopped midway, so max_cost can be "
                "kept only if replies have a limit. Give the model params: {max_tokens: ...}."
            )
        if max_cost and not self.pricing().is_known:
            raise UsageError(
                f"uses {self.name}, which has no known price, so max_cost can't be kept. "
                "Give it price: {input: ..., output: ...} in dollars per million tokens."
            )
