"""Gives each stage its job, and the executor that suits its function."""

import importlib.util
import uuid
from typing import Any
from urllib.parse import urlsplit

from evalpipe.cache.reads import Reads
from evalpipe.core.errors import UsageError
from evalpipe.core.fields import is_async, positional_only
from evalpipe.core.loop import ENGINE, USER
from evalpipe.engine.executors.caller import Caller
from evalpipe.engine.executors.coroutines import AsyncExecutor
from evalpipe.engine.executors.executor import Deliver, Executor
from evalpipe.engine.executors.threads import CallerExecutor, ThreadExecutor
from evalpipe.engine.invoke import Job
from evalpipe.engine.planning.planner import Plan, Stage

N_JOBS = 16
_GIVES = {"row": "raw_scores", "batch": "column", "frame": "column", "dataset": "raw_scores"}
_SPARE = 8
"""Calls beyond a model's window that are made ready, so that no place in it stays empty."""


def job_of(stage: Stage, plan: Plan, reads: Reads | None) -> Job:
    work = stage.work
    gives: Any = "output" if stage.step == "run" else _GIVES[work.scope]
    return Job(
        stage.name,
        work.fn,
        work.params,
        positional_only(work.fn),
        gives,
        plan.session,
        work.runs_user_code,
        reads,
        stage.freshness,
        stage.fingerprint.key if stage.fingerprint else "",
    )


class Executors:
    """The executors of one command, and the worker processes behind them."""

    def __init__(self, caller: Caller, plans: list[Plan]) -> None:
        self.caller, self.command = caller, uuid.uuid4().hex
        self._pools: dict[Any, Any] = {}
        for execution in (plan.pipeline.execution for plan in plans):
            if execution.address and execution.backend != "dask":
                raise UsageError("`address` goes with the backend dask.", ("execution", "address"))
            if execution.backend == "dask" and not importlib.util.find_spec("distributed"):
                message = "The backend dask needs evalpipe installed with the extra `dask`."
                raise UsageError(message, ("execution", "backend"))

    def executor(self, stage: Stage, plan: Plan, job: Job, deliver: Deliver) -> Executor:
        execution, session = plan.pipeline.execution, plan.session
        concurrency, rpm = (getattr(stage.work, key, None) for key in ("concurrency", "rpm"))
        if getattr(stage.work, "kind", None) == "http":
            host = urlsplit(stage.work.fn.url).hostname or ""
            limits, hint = (concurrency, rpm, None), "Check target.http.headers."
            channel = session.channel(f"the service at {host}", host, limits, hint)
            session.clients["http"] = channel
        elif not job.runs_user_code and stage.models:
            channel = stage.models[0].client(session).endpoint.channel
        else:
            size = concurrency or execution.n_jobs or N_JOBS
            settings = (job, deliver, rpm, execution.timeout if job.runs_user_code else None)
            if execution.backend != "threading" and job.runs_user_code:
                return self._remote(stage, plan, concurrency, settings)
            if is_async(job.fn) and (size > 1 or self.caller.has_loop):
                return AsyncExecutor(self.caller.loop or USER.loop, lambda: size, *settings)
            return ThreadExecutor(size, *settings) if size > 1 else self._on_caller(settings)
        window = channel.limiter.window
        return AsyncExecutor(
            ENGINE.loop, lambda: int(window.size) + _SPARE, job, deliver, None, None
        )

    def _on_caller(self, settings: tuple[Any, ...]) -> Executor:
        if settings[-1] and not self.caller.can_be_interrupted:
            raise UsageError(
                "`timeout` can't interrupt a function that runs one call at a time, other than on "
                "the main thread of Linux or macOS. Raise n_jobs, or use the backend loky.",
                ("execution", "timeout"),
            )
        return CallerExecutor(self.caller, *settings)

    def _remote(
        self, stage: Stage, plan: Plan, concurrency: int | None, settings: tuple[Any, ...]
    ) -> Executor:
        from evalpipe.engine.executors import pools, processes

        execution = plan.pipeline.execution
        key = (execution.backend, execution.n_jobs, execution.address)
        if key not in self._pools:
            self._pools[key] = pools.open_pool(execution)
        pool = self._pools[key]
        with stage.located():
            packed = processes.pack(settings[0], plan.env, self.command, pool)
        return processes.ProcessExecutor(
            pool, packed, min(concurrency or pool.size, pool.size), *settings
        )

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
