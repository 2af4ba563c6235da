"""Worker processes: joblib's loky on this machine, or a dask cluster."""

import concurrent.futures
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from evalpipe.core.errors import Stop, UsageError
from evalpipe.core.secrets import scrub
from evalpipe.engine.executors import worker
from evalpipe.engine.executors.proxies import DaskServer, Proxy, SocketServer
from evalpipe.engine.pipeline import ExecutionSettings

_NO_WORKERS_SECONDS = 30


class WorkerDied(Exception):
    """The process ended while it had the batch."""


class Pool:
    """A pool of `size` workers, each for one batch at a time, which a command's stages share."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.closing_seconds = 0.0
        """How long a worker gets to close its environments before it is ended."""
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._taking = threading.Lock()
        for place in range(size):
            self._free.put(place)

    @contextmanager
    def place(self, alone: bool = False) -> Iterator[int]:
        """With `alone` nothing else runs meanwhile, so that a death has only one suspect."""
        with self._taking:
            places = [self._free.get() for _ in range(self.size if alone else 1)]
        try:
            yield places[0]
        finally:
            for place in places:
                self._free.put(place)

    def call(self, place: int, timeout: float | None, fn: Callable[..., Any], *args: Any) -> Any:
        """Raises WorkerDied or TimeoutError."""
        raise NotImplementedError

    def proxy(self, target: Any) -> Proxy:
        """What a worker can call the methods of `target` through."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class LokyPool(Pool):
    """A loky executor of one process for each place: a death or a timeout ends only that one."""

    def __init__(self, size: int | None) -> None:
        import joblib

        super().__init__(size or joblib.cpu_count())
        self._executors: dict[int, Any] = {}
        self._processes: dict[int, int] = {}
        self._closed = False
        self._server = SocketServer()

    def proxy(self, target: Any) -> Proxy:
        return self._server.proxy(target)

    def call(self, place: int, timeout: float | None, fn: Callable[..., Any], *args: Any) -> Any:
        from joblib.externals import loky

        if self._closed:
            raise Stop("the run has ended")
        try:
            if place not in self._executors:
                self._executors[place] = loky.ProcessPoolExecutor(1)
                self._processes[place] = (
                    self._executors[place].submit(worker.follow_parent).result()
                )
            return self._executors[place].submit(fn, *args).result(timeout)
        except TimeoutError:
            self._end(place)
            raise
        except (RuntimeError, KeyboardInterrupt, concurrent.futures.CancelledError) as error:
            self._end(place)
            raise WorkerDied(" ".join(str(error).split()[-8:])) from None

    def close(self) -> None:
        self._closed = True
        self._let_finish(list(self._executors))
        for place in list(self._executors):
            self._end(place)
        self._server.close()

    def _let_finish(self, places: list[int]) -> None:
        """Have these workers close their environments, and wait until they have gone."""
        if not self.closing_seconds:
            return
        ends = []
        for place in places:
            if (process := self._processes.pop(place, None)) and place in self._executors:
                with suppress(OSError, RuntimeError):
                    ends.append(self._executors[place].submit(time.sleep, self.closing_seconds))
                    os.kill(process, signal.SIGTERM)
        deadline = time.monotonic() + self.closing_seconds
        while not all(end.done() for end in ends) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _end(self, place: int) -> None:
        self._let_finish([place])
        if executor := self._executors.pop(place, None):
            executor.shutdown(kill_workers=True)


class DaskPool(Pool):
    """A pool of the workers of a dask cluster."""

    def __init__(self, size: int | None, address: str | None) -> None:
        import dask
        import distributed

        self._open = ExitStack()
        self._errors = distributed
        # A lost task comes back to us, to be tried again alone.
        self._open.enter_context(dask.config.set({"distributed.scheduler.allowed-failures": 0}))
        try:
            cluster = address or self._open.enter_context(
                distributed.LocalCluster(
                    n_workers=size,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                    silence_logs=logging.CRITICAL,
                    memory_limit=None,
                )
            )
            client = distributed.Client(cluster, timeout=10, set_as_default=False)
            self._client = self._open.enter_context(client)
            self._client.wait_for_workers(1, timeout=_NO_WORKERS_SECONDS)
        except OSError as error:
            self._open.close()
            message = scrub(f"There is no dask cluster with workers at {address}: {error}")
            raise UsageError(message, ("execution", "address")) from None
        super().__init__(size or sum(self._client.nthreads().values()))
        self._server = DaskServer(self._client)
        self._open.callback(self._server.close)

    def proxy(self, target: Any) -> Proxy:
        return self._server.proxy(target)

    def call(self, place: int, timeout: float | None, fn: Callable[..., Any], *args: Any) -> Any:
        began = had_workers_at = time.monotonic()
        try:
            future = self._client.submit(fn, *args, pure=False)
            while True:
                with suppress(TimeoutError):
                    return future.result(timeout=1)
                now = time.monotonic()
                if self._client.nthreads():
                    had_workers_at = now
                if now - had_workers_at > _NO_WORKERS_SECONDS:
                    raise Stop("the dask cluster has no workers left")
                if timeout and now - began > timeout:
                    break
        except self._errors.KilledWorker:
            raise WorkerDied("dask lost the worker") from None
        except (OSError, concurrent.futures.CancelledError) as error:
            raise Stop(f"the dask cluster is out of reach: {error}") from None
        future.cancel()
        raise TimeoutError

    def close(self) -> None:
        self._open.close()


def open_pool(execution: ExecutionSettings) -> Pool:
    if execution.backend == "loky":
        return LokyPool(execution.n_jobs)
    return DaskPool(execution.n_jobs, execution.address)
