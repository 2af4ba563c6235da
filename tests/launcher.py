"""Runs the command in forks of one process that has already imported it, to save its start-up.

Each line of input is a job in JSON, and each line of output is that job's exit code. The libraries
that users' apps bring, and litellm, are not imported here, so that they load as they do for a user.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys
import threading

PRELOADED = [
    "evalpipe.cli",
    "evalpipe.api",
    "evalpipe.config.loading",
    "evalpipe.engine.runner",
    "evalpipe.report.html",
    "aiohttp",
    "genai_prices.data",
    "evalpipe.cli.summary",
    "evalpipe.llm.interception.hooks",
    "hydra",
    "joblib",
    "numpy.random",
    "pyarrow.compute",
    "pyarrow.parquet",
    "rich.table",
    "scipy.special",
]
SECONDS = 150


def serve():
    """Returns only in a fork, with its job."""
    while line := sys.stdin.readline():
        if not (child := os.fork()):
            return json.loads(line)
        waiter = threading.Timer(SECONDS, os.kill, [child, signal.SIGKILL])
        waiter.start()
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        waiter.cancel()
        waiter.join()
        print(code, flush=True)
    sys.exit()


def preload():
    """Do once what each command would do first."""
    for name in PRELOADED:
        importlib.import_module(name)
    from evalpipe.evaluators.registry import builtins
    from evalpipe.report import html

    builtins()
    templates = html.environment_of(html.REPORT)
    for name in templates.list_templates(["html"]):
        templates.get_template(name)
    gc.freeze()  # or a collection in a fork would copy every page


if __name__ == "__main__":
    preload()
    job = serve()
    os.chdir(job["folder"])
    os.environ.clear()
    os.environ.update(job["env"])
    for number, path in enumerate([os.devnull, job["out"], job["err"]]):
        os.dup2(os.open(path, os.O_RDWR), number)
    sys.argv = ["evalpipe", *job["arguments"]]
    runpy.run_module("evalpipe", run_name="__main__", alter_sys=True)
