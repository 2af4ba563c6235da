"""What runs in a worker process."""

import importlib.machinery
import importlib.util
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle

from evalpipe.cache import project
from evalpipe.cache.reach import Reach
from evalpipe.cache.reads import Reads, gathered, watch
from evalpipe.core import secrets
from evalpipe.core.errors import Stop
from evalpipe.data import tracing
from evalpipe.engine.job import Job, Results
from evalpipe.llm.session import Shared


@dataclass(frozen=True)
class Shipment:
    """A job, the project's modules by name as (path, source), and the variables that it names."""

    command: str
    job: bytes
    sources: dict[str, tuple[str, bytes]]
    folder: str
    variables: dict[str, str]


@dataclass(frozen=True)
class Report:
    results: list[Results]
    seconds: float
    reads: Reads
    spent: float
    paid_calls: int
    stopped: str | None


class _Shipped(project.FreshLoader):
    """Finds and loads the project's modules from what was sent, not from this machine's disk."""

    sources: dict[str, tuple[str, bytes]]

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> Any:
        if name in cls.sources:
            file = cls.sources[name][0]
            return importlib.util.spec_from_file_location(name, file, loader=cls(name, file))
        if any(other.startswith(f"{name}.") for other in cls.sources):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None

    def get_data(self, path: str) -> bytes:
        return self.sources[self.name][1]


_jobs: dict[str, tuple[Job, Reach]] = {}
_commands: dict[str, Shared] = {}
_lock = threading.Lock()


def follow_parent() -> None:
    """End with the parent. A worker would outlive one that is killed, and go on calling."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def perform(name: str, shipment: Shipment | None, tasks: bytes | None) -> Report | None:
    """Run pickled tasks of the job of this name. None asks for the shipment."""
    with _lock:
        if name not in _jobs and shipment:
            _jobs[name] = _unpack(shipment)
    if name not in _jobs or tasks is None:
        return None
    (job, reach), began = _jobs[name], time.perf_counter()
    results = [
        job.results(Stop(job.session.stopped), task, job.call(task))
        if job.session.stopped
        else job.run(task, job.call(task))
        for task in cloudpickle.loads(tasks)
    ]
    tracing.flush()
    shared = job.session.shared
    with shared.lock:
        spent, calls, shared.spent, shared.paid_calls = shared.spent, shared.paid_calls, 0.0, 0
    reads = gathered(job.reads or Reads(), reach.keepers)
    return Report(results, time.perf_counter() - began, reads, spent, calls, job.session.stopped)


def _unpack(shipment: Shipment) -> tuple[Job, Reach]:
    if shipment.command not in _commands:  # a cluster's worker outlives the command before
        project.forget_modules()
        _jobs.clear()
        _commands.clear()
        _commands[shipment.command] = Shared()
    with suppress(OSError):
        os.chdir(shipment.folder)
    os.environ.update(shipment.variables)
    secrets.load_environment()
    _Shipped.sources = shipment.sources
    watch()
    with project.importing():
        sys.meta_path[:] = [_Shipped, *(f for f in sys.meta_path if f is not _Shipped)]
        job: Job = cloudpickle.loads(shipment.job)
    job.reads, job.session.shared = Reads(), _commands[shipment.command]
    reach = Reach()
    reach.add("", (job.fn, job.params))
    tracing.prepare(reach.names)
    return job, reach
