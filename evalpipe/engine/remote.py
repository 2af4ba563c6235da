"""The lane that sends a user's function, and its tasks in short batches, to worker processes."""

import os
import queue
import sys
import time
import uuid
from contextlib import suppress
from typing import Any

import cloudpickle

from evalpipe.cache import project
from evalpipe.cache.fingerprint import Fingerprint
from evalpipe.core.errors import RowError, Stop, UsageError
from evalpipe.engine import worker
from evalpipe.engine.job import Job, Task
from evalpipe.engine.lanes import ThreadLane
from evalpipe.engine.pools import Pool, WorkerDied

_BATCH_SECONDS, _BATCH_MOST = 0.1, 1024


def pack(job: Job, mark: Fingerprint, command: str, share: int) -> worker.Shipment:
    """The job with the project's code: the very source that was run here, or else by value."""
    modules = [module for module in list(sys.modules.values()) if project.is_fresh(module)]
    sources = {m.__name__: (m.__file__ or "", project.watched_source(m) or b"") for m in modules}
    by_value = [m for m in mark.reach.modules.values() if m.__name__ not in (*sources, "__main__")]
    sent = Job(
        job.stage,
        job.fn,
        job.params,
        job.positional,
        job.gives,
        job.session.for_worker(share),
        None,
    )
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled = cloudpickle.dumps(sent)
    except Exception as error:
        message = f"can't be sent to other processes ({error}). Use the backend threading."
        raise UsageError(message) from None
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    variables = {name[1:]: os.environ[name[1:]] for name in mark.parts if name.startswith("$")}
    return worker.Shipment(command, pickled, sources, os.getcwd(), variables)  # noqa: PTH109


class ProcessLane(ThreadLane):
    """Each of joblib's threads feeds one worker, with batches sized to take a tenth of a second."""

    def __init__(self, pool: Pool, shipment: worker.Shipment, size: int, *settings: Any) -> None:
        super().__init__(size, *settings)
        self.pool, self.shipment, self.name = pool, shipment, uuid.uuid4().hex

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
                count = 1 if self._pace or self.job.has_paid else max(1, fitting)
        self.tasks.put(None)

    def _send(self, batch: list[Task], is_retry: bool = False) -> float:
        """Deliver the batch's results, and give the seconds that the worker spent on it."""
        try:
            report = self._call(batch, alone=is_retry)
        except (WorkerDied, TimeoutError) as error:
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
        tasks = cloudpickle.dumps([task._replace(ticket=None) for task in batch])
        with self.pool.place(alone) as place:
            limit = self.timeout and self.timeout + _BATCH_SECONDS
            report = self.pool.call(place, limit, worker.perform, self.name, None, tasks)
            if report is None:  # a worker that lacks the code gets it, with time to import it
                self.pool.call(place, None, worker.perform, self.name, self.shipment, None)
                report = self.pool.call(
                    place, limit, worker.perform, self.name, self.shipment, tasks
                )
        assert isinstance(report, worker.Report)
        return report

    def _account(self, report: worker.Report) -> None:
        session = self.job.session
        if self.job.reads is not None:
            self.job.reads.merge(report.reads)
        if report.paid_calls:
            self.job.has_paid = True
            session.pay(report.spent, calls=report.paid_calls)
        if report.stopped:
            session.stop(report.stopped)
