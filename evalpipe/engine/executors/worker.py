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
from evalpipe.core import secrets
from evalpipe.core.call import Call, inside, running
from evalpipe.core.errors import Stop
from evalpipe.engine.command import watch_user_code
from evalpipe.engine.environment import set_variables
from evalpipe.engine.invoke import Job
from evalpipe.engine.tasks import Results
from evalpipe.llm.ledger import UNATTRIBUTED, Status
from evalpipe.llm.session import Session, Shared
from evalpipe.targets.conversations.dialogue import give_up_all
from evalpipe.traces import recording


@dataclass(frozen=True)
class PackedJob:
    """A job, the project's modules by name as (path, source), and the variables that they name.

    `ledger` and `replies` are proxies of the main process's, so a worker pays for nothing twice.
    """

    generation: str
    """Changes when the app must be imported afresh."""
    stage: str
    job: bytes
    sources: dict[str, tuple[str, bytes]]
    folder: str
    variables: dict[str, str | None]
    session_settings: dict[str, Any]
    ledger: Any
    replies: Any


@dataclass(frozen=True)
class Report:
    """What a worker sends back for one batch of tasks."""

    results: list[Results]
    seconds: float
    reads: dict[str, str]
    stopped: str | None


class _PackedLoader(project.FreshLoader):
    """A loader of the project's modules from what was sent, not from this machine's disk."""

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


_jobs: dict[str, Job[Any]] = {}
_generations: dict[str, Shared] = {}
_lock = threading.Lock()


def follow_parent() -> int:
    """End with the parent, which a worker would otherwise outlive. Gives its own process id."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    is_dismissed = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_dismissed.set())

    def follow() -> None:
        while os.getppid() == parent and not is_dismissed.wait(0.1):
            pass
        give_up_all(None)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    return os.getpid()


def perform(name: str, packed: PackedJob | None, tasks: bytes | None) -> Report | None:
    """Run pickled tasks of the job of this name. None asks for the packed job."""
    with _lock:
        if name not in _jobs and packed:
            _jobs[name] = _unpack(packed)
    if name not in _jobs or tasks is None:
        return None
    job = _jobs[name]
    began = time.perf_counter()
    session = job.session
    with running(Call(session, UNATTRIBUTED, reads=job.reads)), inside(None):
        unpickled = cloudpickle.loads(tasks)
        results = [job.refusal(task) or job.run(task, job.call(task)) for task in unpickled]
    recording.flush()
    reads = job.reads.states.copy() if job.reads else {}
    return Report(results, time.perf_counter() - began, reads, session.stopped)


def _unpack(packed: PackedJob) -> Job[Any]:
    if packed.generation not in _generations:  # a cluster's worker outlives the command before
        project.forget_modules()
        _jobs.clear()
        _generations.clear()
        _generations[packed.generation] = Shared()
    with suppress(OSError):
        os.chdir(packed.folder)
    set_variables(packed.variables)
    secrets.load_environment()
    _PackedLoader.sources = packed.sources
    watch_user_code()
    sys.meta_path[:] = [
        _PackedLoader,
        *(finder for finder in sys.meta_path if finder is not _PackedLoader),
    ]
    session = Session(**packed.session_settings, shared=_generations[packed.generation])
    session.ledger = packed.ledger.connect()
    session.replies = packed.replies and packed.replies.connect()
    importing = Call(session, packed.stage, is_repeat=True)
    with running(importing), inside(importing):
        job: Job[Any] = cloudpickle.loads(packed.job)
    importing.has_ended = True
    if Status.REFUSED in session.failures_outside_rows:
        raise Stop(session.stopped)
    job.session = session
    recording.prepare([job.work.fn])
    return job
