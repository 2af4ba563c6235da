"""Keeps keys, tokens and passwords out of files, messages and cache keys."""

import os
import re
from pathlib import Path
from typing import Any

from evalpipe.core.values import dumps, loads

MASK = "[secret]"

_SECRET_NAME = re.compile(
    r"(^|[_-])(api[_-]?key|key|token|secret|password|passwd|pwd|credentials?|auth|authorization"
    r"|cookie|pat)([_-]?(id|\d+))?$|secret|password|api[_-]?key",
    re.IGNORECASE,
)
_known: list[str] = []
_distinctive: list[bytes] = []


def is_secret(name: str, value: object) -> bool:
    """Whether a setting looks like a credential. `SORT_KEY=date` and `MAX_TOKEN=5` do not."""
    if not isinstance(value, str) or name in ("PWD", "OLDPWD") or not _SECRET_NAME.search(name):
        return False
    certain = re.search("api[_-]?key|secret|password|authorization", name, re.IGNORECASE)
    return bool(certain) or (len(value) >= 8 and not re.fullmatch(r"[a-z_]{,15}|\d+", value))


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
        if is_secret(name, value):
            remember(value)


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
