"""Keeps keys, tokens and passwords out of files, messages and cache keys."""

import os
import re
from pathlib import Path
from typing import Any

from evalpipe.core.values import dumps, loads

MASK = "[secret]"

_CERTAIN_NAME = re.compile(
    r"(api|access|private|license|subscription)[_-]?key|secret|passw(or)?d|authorization"
    r"|(^|[_-])(credentials?|auth|cookie|pat)$|(api|auth|access|bearer|refresh|session)[_-]?token",
    re.IGNORECASE,
)
_DOUBTFUL_NAME = re.compile(r"(^|[_-])(key|token)([_-]?\d+)?$", re.IGNORECASE)
_ORDINARY_VALUE = re.compile(
    r"(?!.*(secret|token|pass))(\d{0,7}|[a-z]{1,12}(_[a-z]{0,12}\d{0,4})*|.*(\s|[<\[#|]|/.*\.).*)"
)
_URL_SECRETS = re.compile(
    r"://[^/@\s:]*:([^/@\s{]+)@|[?&](?:[\w-]*(?:key|token|secret|password)|code|sig)=([^&\s{]+)",
    re.IGNORECASE,
)
_known: list[str] = []
_distinctive: list[bytes] = []


def is_secret(name: str, value: object) -> bool:
    """Whether a setting is a credential. `PROMPT_KEY=help_v2` and `STOP_TOKEN=</s>` are not."""
    if not isinstance(value, str):
        return False
    return bool(_CERTAIN_NAME.search(name)) or (
        bool(_DOUBTFUL_NAME.search(name)) and not _ORDINARY_VALUE.fullmatch(value)
    )


def secrets_in_url(text: str) -> list[str]:
    """The password, and the keys and tokens in the query, if the text is a URL."""
    found = _URL_SECRETS.findall(text) if re.match(r"[\w+]+://", text) else []
    return [password or token for password, token in found]


def remember(secret: str, in_data: bool = True) -> None:
    """Mask `secret` from now on: in messages, and with `in_data` in rows and outputs too."""
    secret = secret.strip()
    if len(secret) < 6:
        return
    _known[:] = sorted({*_known, secret}, key=len, reverse=True)
    # Local servers take placeholder keys such as "anything". Masking a word in outputs would
    # change scores, so data loses only what could not be there by chance.
    odd = len(secret) >= 8 and re.search(r"\d\D|\D\d|\W.*\W|_.*_", secret)
    if in_data and (odd or len(secret) >= 16):
        _distinctive[:] = sorted({*_distinctive, dumps(secret)[1:-1]}, key=len, reverse=True)


def load_environment(*folders: Path) -> None:
    """Read `.env` from these folders and the current one, and mask every credential there is.

    A variable that is already set keeps its value.
    """
    for file in (folder / ".env" for folder in (*folders, Path())):
        if file.is_file():
            from dotenv import load_dotenv

            load_dotenv(file, encoding="utf-8-sig")
    for name, value in os.environ.items():
        if is_secret(name, value) or _DOUBTFUL_NAME.search(name):
            remember(value, in_data=is_secret(name, value))
        for secret in secrets_in_url(value):
            remember(secret)


def scrub(message: str) -> str:
    """A message without any known secret."""
    for secret in _known:
        message = message.replace(secret, MASK)
    return message


def scrub_json(data: bytes) -> bytes:
    """JSON text of users' data without any known secret."""
    for secret in _distinctive:
        if secret in data:
            data = data.replace(secret, MASK.encode())
    return data


def scrubbed(value: Any) -> Any:
    """A JSON-like value without any known secret."""
    return loads(scrub_json(dumps(value)))
