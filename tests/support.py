"""A server that records what it is sent, and a project folder to run the command in."""

import asyncio
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import launcher
import pandas as pd
import pytest
import yaml

from benchmarks.provider import Answer, Behaviour, Provider, Request, completion, listen

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-P", "-m", "evalpipe"]


class Server(Provider):
    """`script` may answer a request with an Answer or a reply's text, or leave it with None."""

    def __init__(self):
        super().__init__(Behaviour())
        self.requests = []
        self.script = lambda request: None
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.listener = asyncio.run_coroutine_threadsafe(listen(self), self.loop).result()
        self.url = f"http://127.0.0.1:{self.listener.sockets[0].getsockname()[1]}"

    def receive(self, head, body):
        request = Request.of(head, body)
        self.requests.append(request)
        answer = self.script(request)
        if isinstance(answer, str):
            return Answer(completion(answer), delay=self.behaviour.latency)
        return answer or self.serve(request.json)

    def model(self, name="m", **settings):
        return {
            "name": f"hosted_vllm/{name}",
            "api_base": f"{self.url}/v1",
            "version": 1,
        } | settings

    def take(self):
        """The requests since the last time."""
        taken, self.requests = self.requests, []
        return taken

    def wait_for(self, count):
        deadline = time.monotonic() + 60
        while len(self.requests) < count:
            assert time.monotonic() < deadline, f"only {len(self.requests)} requests came"
            time.sleep(0.005)

    def close(self):
        self.loop.call_soon_threadsafe(self.listener.close)
        self.loop.call_soon_threadsafe(self.loop.stop)


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def run(self):
        (only,) = self.json["runs"]
        return only

    @property
    def metrics(self):
        return self.run["metrics"]

    def table(self, name):
        return pd.read_parquet(Path(self.run["path"]) / f"{name}.parquet")


@functools.cache
def _launcher():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-P", launcher.__file__]
    return subprocess.Popen(command, cwd=ROOT, encoding="utf-8", **pipes)


def launch(arguments, env=None):
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        job = {"arguments": list(map(str, arguments)), "out": out.name, "err": err.name}
        job |= {"folder": str(Path.cwd()), "env": os.environ | (env or {})}
        print(json.dumps(job), file=_launcher().stdin, flush=True)
        code = int(_launcher().stdout.readline())
        return Finished(code, *(Path(file.name).read_text("utf-8") for file in (out, err)))


class Project:
    """The current folder."""

    def write(self, name, content):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        elif isinstance(content, dict):
            content = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
        elif isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def spec(self, **keys):
        return self.write("spec.yaml", keys)

    def edit(self, name, old, new):
        text = Path(name).read_text()
        assert old in text
        Path(name).write_text(text.replace(old, new))

    def start(self, *arguments, env=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command, env = [*COMMAND, *map(str, arguments)], os.environ | (env or {})
        return subprocess.Popen(command, env=env, encoding="utf-8", **pipes)

    def cli(self, *arguments, code=0, env=None):
        """It starts a new interpreter if `env` has a variable that counts only at the start."""
        if not any(name.startswith(("PYTHON", "LC_", "LANG")) for name in env or ()):
            finished = launch(arguments, env)
        else:
            process = self.start(*arguments, env=env)
            try:
                out, err = process.communicate(timeout=launcher.SECONDS)
            finally:
                process.kill()
            finished = Finished(process.returncode, out, err)
        causes = re.findall('"(?:error|incomplete)".*', finished.out) or [finished.out]
        assert finished.code == code, finished.err + "\n".join(causes)
        assert "Traceback" not in finished.err, finished.err
        return finished

    def python(self, script):
        subprocess.run([sys.executable, script], check=True)

    def run(self, *arguments, **options):
        return self.cli("run", "spec.yaml", "--json", *arguments, **options)


def questions(count, start=0):
    return [
        {"input": f"question {n}", "expected": f"answer {n}"} for n in range(start, start + count)
    ]


def verdict(label, explanation="because"):
    return json.dumps({"explanation": explanation, "label": label})


def reference_data(name):
    folder = os.environ.get("EVALPIPE_REFERENCE_DATA")
    if not folder:
        pytest.skip("EVALPIPE_REFERENCE_DATA is not set")
    return Path(folder) / name


def everything_stored():
    """The text of every file under outputs, with Parquet files decoded."""
    files = [path for path in Path("outputs").rglob("*") if path.is_file()]
    return "\n".join(
        pd.read_parquet(path).to_csv() + str(path.read_bytes())
        if path.suffix == ".parquet"
        else path.read_text()
        for path in files
    )
