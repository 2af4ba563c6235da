"""Checks a model's params and its retirement before any call, and translates the params."""

import difflib
import inspect
from datetime import UTC, date, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.secrets import without_credentials
from evalpipe.core.values import digest
from evalpipe.llm.catalog import import_litellm
from evalpipe.llm.settings import ModelSettings

AS_THEY_ARE = ("extra_body", "extra_headers")
"""Params that are neither checked nor translated."""

_NOTICE_DAYS = 90
_KNOWN = frozenset(
    """
    audio dimensions encoding_format frequency_penalty logit_bias logprobs max_completion_tokens
    max_tokens modalities n parallel_tool_calls prediction presence_penalty
    prompt_cache_key prompt_cache_retention reasoning_effort response_format safety_identifier seed
    service_tier stop store temperature tool_choice tools top_logprobs top_p user verbosity
    web_search_options
    chat_template_kwargs input_type keep_alive max_new_tokens max_output_tokens min_p min_tokens
    models num_ctx num_predict output_config plugins prompt_logprobs provider random_seed reasoning
    reasoning_format repeat_penalty repetition_penalty route safe_prompt safety_settings
    stop_sequences stop_token_ids think thinking top_a top_k transforms typical_p
    extra_body extra_headers
    """.split()  # noqa: SIM905
)
"""OpenAI's params, and then those of other providers and servers that litellm passes on."""


def check_spelling(settings: ModelSettings) -> None:
    """Any server may have params of its own, so only a near miss of a usual one is refused."""
    for name in settings.params.keys() - _KNOWN:
        if close := difflib.get_close_matches(name.lower(), _KNOWN, 1, 0.85):
            raise _unknown(settings, name, f' Did you mean "{close[0]}"?')


def check_with_litellm(settings: ModelSettings, passed: Path | None) -> None:
    """Raise for a param that the model refuses or does not know.

    Settings that pass leave an empty file in `passed`, so that a replay need not import litellm.
    """
    if not settings.is_translated or not to_translate(settings.params):
        return
    facts = [version("litellm"), settings.name, without_credentials(settings.params)]
    marker = passed / digest(facts) if passed else None
    if marker and marker.exists():
        return
    known = _KNOWN | _known_to_litellm(settings)
    for name in settings.params.keys() - known:
        raise _unknown(settings, name, "")
    if settings.listed.get("mode") != "embedding":
        # litellm keeps `metadata` for its own logging, and sends none.
        translated(settings, {k: v for k, v in settings.params.items() if k != "metadata"})
    if marker:
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError:  # the run reports a folder that can't be written
            return


def to_translate(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name not in AS_THEY_ARE}


def is_for_litellm(params: dict[str, Any]) -> bool:
    """Whether a param may be one of litellm's own options, such as `api_version`."""
    return not params.keys() <= _KNOWN


def translated(settings: ModelSettings, params: dict[str, Any]) -> dict[str, Any]:
    """Chat params as the provider takes them, by litellm's rules."""
    litellm = import_litellm()
    try:
        found = litellm.utils.get_optional_params(
            model=settings.bare_name,
            custom_llm_provider=_provider(settings),
            **to_translate(params),
        )
    except (litellm.UnsupportedParamsError, litellm.BadRequestError, ValueError) as error:
        said = str(error).partition("Error: ")[2] or str(error)
        said = said.partition("To drop")[0].strip()
        raise UsageError(
            f"uses {settings.name}, which refuses its params: {said} "
            "To send one all the same, put it under params.extra_body."
        ) from None
    found.pop("stream", None)
    return dict(found.pop("extra_body", None) or {}) | dict(found)


def check_retirement(settings: ModelSettings) -> str | None:
    """Raise if the model is retired. Give a note if it soon will be."""
    ends = settings.listed.get("deprecation_date")
    if not ends or settings.provider == "azure":  # whose names are those of users' deployments
        return None
    days = (date.fromisoformat(ends) - datetime.now(UTC).date()).days
    successor = settings.listed.get("successor_model")
    advice = f" Its successor is {successor}." if successor else ""
    if days < 0:
        raise UsageError(
            f"uses {settings.name}, which was retired on {ends}.{advice} "
            "With execution.max_cost=0, its stored replies can still be replayed."
        )
    return f"{settings.name} will be retired on {ends}.{advice}" if days <= _NOTICE_DAYS else None


def _provider(settings: ModelSettings) -> Any:
    """The list puts a bare name in a family, such as bedrock_converse, that is no provider."""
    if "/" in settings.name or not settings.listed:
        return settings.provider
    return import_litellm().get_llm_provider(settings.name)[1]


def _known_to_litellm(settings: ModelSettings) -> set[str]:
    litellm = import_litellm()
    supported = litellm.get_supported_openai_params(settings.bare_name, _provider(settings)) or []
    own = [name for name in settings.params if name.startswith(("aws_", "vertex_", "azure_"))]
    takers = (litellm.acompletion, litellm.utils.get_optional_params)
    options = [name for taker in takers for name in inspect.signature(taker).parameters]
    options += litellm.types.router.GenericLiteLLMParams.model_fields
    return {*supported, *litellm.types.utils.all_litellm_params, *own, *options}


def _unknown(settings: ModelSettings, name: str, hint: str) -> UsageError:
    return UsageError(
        f'gives {settings.name} the param "{name}", which it is not known to take.{hint} '
        "To send it as it is, put it under params.extra_body."
    )
