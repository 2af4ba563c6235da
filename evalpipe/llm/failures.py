"""The one place that decides what a provider's failure means: wait, retry, this row, or stop."""

import email.utils
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from evalpipe.core.errors import RowError
from evalpipe.core.values import loads, preview
from evalpipe.llm.allowances import allowances_in

_LONGEST_WAIT = 600.0
_MAY_PASS = (0, 200, 408, 409, 425, 498)
"""Besides 5xx. 0 is no reply, 200 an error inside a reply, and 498 Groq's lack of capacity."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE | re.DOTALL)


_OF_THIS_ROW = _any_of(
    r"request.too.large",
    r"context.(length|window|size)",
    r"prompt is too long",
    r"moderation|flagged|content.(filter|policy|management)|invalid_prompt",
)
_EMPTY_ACCOUNT = _any_of(
    r"insufficient_quota|credit_balance_exhausted|credit balance is too low",
    r"(spend|usage|billing_hard)_limit_(reached|exceeded)|billing_not_active|blocked_api_access",
    r"reached your specified (\w+ )?API usage limits",
    r"quotaId\W+[\w-]*PerDay",
    # Gemini words its limits per minute as OpenAI words an empty account.
    r"^(?!.*(RESOURCE_EXHAUSTED|retry in)).*exceeded your current quota",
)
_BAD_KEY = _any_of(r"API key (not valid|expired)|API_KEY_INVALID|invalid_api_key|Incorrect API key")
_NO_KEY = _any_of(r"api_key client option|missing .*(api.key|credentials)")
_NO_MODEL = _any_of(
    r"model_(decommissioned|not_found|deprecated)|invalid_model|not a valid model",
    r"model\b[^.]{0,80}has been (decommissioned|deprecated|retired)",
)
_RETRY_INFO = re.compile(r"retryDelay\W+([\d.]+)s")


class Rejected(RowError):
    """A request that got no usable reply. Status 0 means that it got none at all.

    `said` is all that the provider sent, with the error's type, code and details.
    """

    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, said: str = ""
    ) -> None:
        super().__init__(f"HTTP {status}: {detail}" if status else detail)
        self.status = status
        self.said = said or detail
        self.retry_after = _retry_after(status, headers or {}, self.said)

    @classmethod
    def of(cls, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> "Rejected":
        return cls(status, error_detail(body), headers, body[:20_000].decode(errors="replace"))

    @property
    def is_about_its_content(self) -> bool:
        """Whether the provider blames what this request holds, such as its length."""
        return self.status == 413 or bool(_OF_THIS_ROW.search(self.said))


class Unsent(Rejected):
    """A request for which no connection could be made, so that it can't have arrived."""


class Action(Enum):
    """What to do about a failure."""

    WAIT = "pause every request to the endpoint, then try again"
    RETRY = "try this request again"
    FAIL_ROW = "make it this row's error"
    STOP = "stop the run"


class Ruling(NamedTuple):
    """An action. For a stop, `reason` goes after the model's name in the message."""

    action: Action
    reason: str = ""
    is_about_the_key: bool = False


def classify(error: Rejected, has_answered: bool, is_model: bool = True) -> Ruling:
    """`has_answered` is whether the endpoint has answered any request of this run."""
    status = error.status
    said = error.said
    if _EMPTY_ACCOUNT.search(said) or (status == 402 and error.retry_after is None):
        return Ruling(Action.STOP, "is out of quota.", is_about_the_key=True)
    if 400 <= status < 500 and status != 401 and error.is_about_its_content:
        return Ruling(Action.FAIL_ROW)
    is_forbidden = status == 403 and "logprobs" not in said
    lacks_key = not has_answered and (is_forbidden or _NO_KEY.search(said))
    if status == 401 or lacks_key or _BAD_KEY.search(said):
        return Ruling(Action.STOP, "refused the key.", is_about_the_key=True)
    if is_model and not has_answered and (status == 404 or _NO_MODEL.search(said)):
        return Ruling(Action.STOP, "was not found. Check its name and api_base.")
    if (error.retry_after or 0) > _LONGEST_WAIT:
        return Ruling(Action.STOP, f"asks to wait {error.retry_after:.0f} s.")
    if status in (402, 429):
        return Ruling(Action.WAIT)
    return Ruling(Action.RETRY if status in _MAY_PASS or status >= 500 else Action.FAIL_ROW)


def error_detail(body: bytes) -> str:
    """What an error's body says."""
    with suppress(ValueError, KeyError, TypeError):
        error = loads(body)["error"]
        message = error["message"]
        code = error.get("code")
        return f"{message} ({code})" if code else str(message)
    return preview(body.decode(errors="replace"), 2000)


def _retry_after(status: int, headers: Mapping[str, str], said: str) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    if delay := _RETRY_INFO.search(said):
        return float(delay[1])
    used_up = [each.reset for each in allowances_in(headers).values() if not each.remaining]
    return min(max(used_up), 60) if used_up and status == 429 else None
