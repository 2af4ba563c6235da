"""Runs evalpipe and its peers as whole processes, against a stand-in provider, and times them."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent.resolve()
PEERS = {
    "phoenix": ["arize-phoenix-evals", "openai", "anthropic"],
    "pydantic_evals": ["pydantic-evals"],
    "inspect": ["inspect-ai", "openai"],
}
"""What each peer's own environment gets. The bare loops and the reference libraries use ours."""
QUIET = {
    "DO_NOT_TRACK": "1",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_OFFLINE_MODE": "true",
    "OPENAI_API_KEY": "local",
    "ANTHROPIC_API_KEY": "local",
}


@dataclass
class Timing:
    seconds: float
    megabytes: float
    out: str
    served: dict[str, int] = field(default_factory=dict)
    """What the provider counted meanwhile."""


@contextmanager
def provider(module: str = "provider", **behaviour: object) -> Iterator[str]:
    """The base URL of a fresh stand-in."""
    options = [f"--{name}={value}" for name, value in behaviour.items()]
    command = [sys.executable, "-m", f"benchmarks.{module}", *options]
    with subprocess.Popen(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{process.stdout.readline().strip()}/v1"
        finally:
            process.kill()


def timed(command: list, url: str) -> Timing:
    def counts() -> dict[str, int]:
        with urllib.request.urlopen(url.replace("/v1", "/stats")) as reply:
            return json.load(reply)

    before, env = counts(), os.environ | QUIET | {"OPENAI_BASE_URL": url}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    env["ANTHROPIC_BASE_URL"] = url.removesuffix("/v1")
    with Path("out").open("w") as out, Path("err").open("w") as err:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    if status:
        sys.exit(
            f"{command} failed:\n{Path('err').read_text()[-3000:]}{Path('out').read_text()[:3000]}"
        )
    served = {name: count - before.get(name, 0) for name, count in counts().items()}
    return Timing(seconds, usage.ru_maxrss / 1024, Path("out").read_text(), served)


def evalpipe(url: str, *arguments: object, cold: bool = False) -> Timing:
    if cold:
        shutil.rmtree("outputs", ignore_errors=True)
    return timed([Path(sys.executable).with_name("evalpipe"), *arguments], url)


def peer(url: str, name: str, *arguments: object) -> Timing:
    python = environment(name) if name in PEERS else sys.executable
    return timed([python, HERE / "peers.py", name, *arguments], url)


def environment(name: str) -> Path:
    folder = HERE.parent / ".peers" / name
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PEERS[name]], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"
