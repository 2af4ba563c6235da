"""The executor that sends a user's function and its tasks to worker processes."""

import os
import queue
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle

from evalpipe.cache import project
from evalpipe.cache.reads import Reads
from evalpipe.core.errors import RowError, Stop, UsageError
from evalpipe.core.secrets import is_secret
from evalpipe.core.values import digest
from evalpipe.engine.executors import worker
from evalpipe.engine.executors.executor import Deliver, Limits
from evalpipe.engine.executors.pools import Pool, WorkerDied
from evalpipe.engine.executors.threads import ThreadExecutor
from evalpipe.engine.invoke import Job
from evalpipe.engine.tasks import Task

_BATCH_SECONDS = 0.1
_BATCH_MOST = 1024
_SESSION_SETTINGS = ("models", "retries", "timeout", "max_cost")


def pack(
    job: Job[Any], env: Mapping[str, str | None], command: str, pool: Pool
) -> worker.PackedJob:
    """The job with the project's code: the very source that was run here."""
    own = job.session
    sources = {
        module.__name__: (module.__file__ or "", project.source_of(module))
        for module in project.loaded_modules()
        if module.__name__ != "__main__"
    }
    # A function from a module that no run imported may hold state that its source does not give.
    home = sys.modules.get(getattr(job.work.fn, "__module__", ""))
    by_value = home is not None and home.__name__ in sources and not project.is_fresh(home)
    if by_value:
        cloudpickle.register_pickle_by_value(home)
    try:
        work = replace(job.work, inputs={}, fields=())  # the arguments come ready-made
        sent = replace(job, work=work, reads=job.reads and Reads())
        pickled = cloudpickle.dumps(replace(sent, session=None))  # type: ignore[arg-type]
    except Exception as error:
        message = f"can't be sent to other processes ({error}). Use the backend threading."
        raise UsageError(message) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(home)
    named = project.named_variables(
        source.decode(errors="replace") for _, source in sources.values()
    )
    values = {name: os.environ[name] for name in named if not is_secret(name, os.environ[name])}
    return worker.PackedJob(
        digest([command, env]),
        job.stage,
        pickled,
        sources,
        os.getcwd(),  # noqa: PTH109
        {**values, **env},
        {name: getattr(own, name) for name in _SESSION_SETTINGS} | {"share": pool.size},
        pool.proxy(own.ledger),
        own.replies and pool.proxy(own.replies),
    )


class ProcessExecutor(ThreadExecutor):
    """Each of joblib's threads feeds one worker, with batches sized to take a tenth of a second."""

    def __init__(
        self,
        job: Job[Any],
        deliver: Deliver,
        limits: Limits,
        size: int,
        pool: Pool,
        packed: worker.PackedJob,
    ) -> None:
        super().__init__(job, deliver, limits, size)
        self.pool = pool
        self.packed = packed
        self.name = uuid.uuid4().hex

    def work(self) -> None:
        count = 1
        while (first := self.tasks.get()) and not self.closed:
            batch = [first]
            with suppress(queue.Empty):
                while len(batch) < count and (task := self.tasks.get_nowait()):
                    batch.append(task)
            if self.closed:
                break
            time.sleep(self.turn())
            if batch := list(filter(self.admits, batch)):
                seconds = self._send(batch) / len(batch)
                fitting = int(min(_BATCH_SECONDS / max(seconds, 1e-6), count * 4, _BATCH_MOST))
                count = 1 if self._pace or self._has_paid() else max(1, fitting)
        self.tasks.put(None)

    def _send(self, batch: list[Task], is_retry: bool = False) -> float:
        """Deliver the batch's results, and give the seconds that the worker spent on it."""
        try:
            report = self._call(batch, alone=is_retry)
        except (WorkerDied, TimeoutError) as error:
            self.job.session.ledger.release_all()
            timed_out = isinstance(error, TimeoutError)
            if is_retry or (timed_out and len(batch) == 1):
                fault = self.timed_out() if timed_out else RowError(f"its worker died: {error}")
                self.fail(batch[0], fault)
            else:
                for task in filter(self.admits, batch):
                    self._send([task], is_retry=True)
            return float("inf")
        except Exception as error:
            reason = str(error) if isinstance(error, Stop) else f"a worker can't run it: {error!r}"
            for task in batch:
                self.fail(task, self.job.session.stop(reason))
            return float("inf")
        self._account(report)
        for task, results in zip(batch, report.results, strict=True):
            self.deliver(task, results)
        return report.seconds

    def _call(self, batch: list[Task], alone: bool) -> worker.Report:
        tasks = cloudpickle.dumps([task._replace(slots=()) for task in batch])
        with self.pool.place(alone) as place:
            limit = self.timeout and self.timeout + _BATCH_SECONDS
            report = self.pool.call(place, limit, worker.perform, self.name, None, tasks)
            if report is None:  # a worker that lacks the code gets it, with time to import it
                self.pool.call(place, None, worker.perform, self.name, self.packed, None)
                report = self.pool.call(place, limit, worker.perform, self.name, self.packed, tasks)
        assert isinstance(report, worker.Report)
        return report

    def _has_paid(self) -> bool:
        return self.job.session.ledger.accounts[self.job.stage].spent.cost != 0

    def _account(self, report: worker.Report) -> None:
        if self.job.reads is not None:
            self.job.reads.merge(report.reads)
        if report.stopped:
            self.job.session.stop(report.stopped)
