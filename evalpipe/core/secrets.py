"""Keeps keys, tokens and passwords out of files and messages."""

import os
import re
from pathlib import Path
from typing import Any

from evalpipe.core.errors import UsageError
from evalpipe.core.values import dumps, loads

MASK = "[secret]"

_CERTAIN_NAME = re.compile(
    r"(api|access|private|license|subscription)[_-]?key|secret|passw(or)?d|authorization"
    r"|(^|[_-])(credentials?|auth|cookie|pat|pwd|passphrase)$"
    r"|(api|auth|access|bearer|refresh|session)[_-]?token",
    re.IGNORECASE,
)
_DOUBTFUL_NAME = re.compile(r"(^|[_-])(key|token)([_-]?\d+)?$|[_-]pass$", re.IGNORECASE)
_ABOUT_A_SECRET = re.compile(r"[_-](policy|rules?|length|file|path|name|env)$", re.IGNORECASE)
_LOOKUP_KEY = re.compile(r"(model|index|prompt|cache|sort|config|dataset)[_-]?key$", re.IGNORECASE)
_LOOKUP_VALUE = re.compile(r"(?![a-z]k[-_])[a-z]{1,12}\d{0,4}([-_./:][a-z\d]{1,10})*")
_SHELL_FOLDERS = ("PWD", "OLDPWD")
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
    if not isinstance(value, str) or _names_something(name, value):
        return False
    return is_credential_name(name) or (
        bool(_DOUBTFUL_NAME.search(name)) and not _ORDINARY_VALUE.fullmatch(value)
    )


def is_credential_name(name: str) -> bool:
    """Whether a setting of this name, such as `Authorization`, is always a credential."""
    return bool(_CERTAIN_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def _names_something(name: str, value: str) -> bool:
    """Whether a setting such as `model_key=gpt-6-luna` only sounds like a credential."""
    if name in _SHELL_FOLDERS:
        return Path(value).is_absolute()
    return bool(_LOOKUP_KEY.search(name) and _LOOKUP_VALUE.fullmatch(value))


def without_credentials(settings: Any) -> Any:
    """Settings as a cache key holds them: every real value, other than keys and passwords."""
    if isinstance(settings, dict):
        kept = {name: item for name, item in settings.items() if not is_credential_name(str(name))}
        return {name: without_credentials(item) for name, item in kept.items()}
    if isinstance(settings, str):
        for secret in secrets_in_url(settings):
            settings = settings.replace(secret, MASK)
    return settings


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
    # Local servers take placeholder keys such as "anything". Masking a word would garble stored
    # outputs, so data loses only what could not be there by chance.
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

            try:
                load_dotenv(file, encoding="utf-8-sig")
            except UnicodeDecodeError:
                raise UsageError(f"{file} is not UTF-8. Save it as UTF-8.") from None
            except UnicodeEncodeError:
                message = f"{file} has a character that this locale can't hold. Set PYTHONUTF8=1."
                raise UsageError(message) from None
    for name, value in os.environ.items():
        is_doubtful = _DOUBTFUL_NAME.search(name) and not _names_something(name, value)
        if is_doubtful or is_secret(name, value):
            remember(value, in_data=is_secret(name, value))
        for secret in secrets_in_url(value):
            remember(secret)


def scrub(message: str) -> str:
    """A message without any known secret."""
    for secret in _known:
        message = message.replace(secret, MASK)
    return message


def has_secrets() -> bool:
    """Whether any secret is known that would be masked in users' data."""
    return bool(_distinctive)


def holds_secret(data: bytes) -> bool:
    """Whether JSON text of users' data has a known secret in it."""
    return any(secret in data for secret in _distinctive)


def scrub_json(data: bytes) -> bytes:
    """JSON text of users' data without any known secret."""
    return dumps(_masked(loads(data))) if holds_secret(data) else data


def scrubbed(value: Any) -> Any:
    """A JSON-like value without any known secret."""
    return loads(scrub_json(dumps(value)))


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_masked(key): _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    if not holds_secret(dumps(value)):
        return value
    text = str(value)  # a number that is a secret becomes the mask, which is text
    for secret in _distinctive:
        text = text.replace(loads(b'"%s"' % secret), MASK)
    return text
