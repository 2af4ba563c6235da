"""Chooses the executor that suits a stage's function."""

import importlib.util
import sys
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from evalpipe.core.errors import UsageError
from evalpipe.core.loop import ENGINE, USER
from evalpipe.core.target import Target
from evalpipe.engine.executors.caller import Caller
from evalpipe.engine.executors.coroutines import AsyncExecutor
from evalpipe.engine.executors.executor import Deliver, Executor, Limits
from evalpipe.engine.executors.threads import CallerExecutor, ThreadExecutor
from evalpipe.engine.invoke import Job
from evalpipe.engine.plan import AnyStage, Plan
from evalpipe.llm.channel import Channel
from evalpipe.targets.conversations.environment import CLOSING_SECONDS
from evalpipe.targets.http import ServiceCall

if TYPE_CHECKING:
    from evalpipe.engine.executors.pools import Pool

N_JOBS = 16


class Executors:
    """The maker of one command's executors, which also owns the worker processes behind them."""

    def __init__(self, caller: Caller, plans: Sequence[Plan]) -> None:
        self.caller = caller
        self._command_id = uuid.uuid4().hex
        self._pools: dict[tuple[Any, ...], Pool] = {}
        for plan in plans:
            execution = plan.pipeline.execution
            if execution.backend == "dask" and getattr(plan.pipeline.target, "environment", None):
                message = "With dask, an environment could be left open. Use threading or loky."
                raise UsageError(message, ("execution", "backend"))
            if execution.address and execution.backend != "dask":
                raise UsageError("`address` goes with the backend dask.", ("execution", "address"))
            if execution.backend == "dask" and not importlib.util.find_spec("distributed"):
                message = "The backend dask needs evalpipe installed with the extra `dask`."
                raise UsageError(message, ("execution", "backend"))

    def make(self, stage: AnyStage, plan: Plan, job: Job[Any], deliver: Deliver) -> Executor:
        if stage.is_batched:
            return AsyncExecutor(job, deliver, Limits(), ENGINE.loop, lambda: sys.maxsize)
        if windows := {channel.limiter.window for channel in _channels_of(stage, plan)}:

            def places() -> int:
                return int(sum(window.size for window in windows))

            return AsyncExecutor(job, deliver, Limits(), ENGINE.loop, places)
        execution = plan.pipeline.execution
        work = stage.work
        concurrency = rpm = None
        if isinstance(work, Target):
            concurrency = work.concurrency
            rpm = None if work.kind == "http" else work.rpm  # a service's channel keeps to that
        limits = Limits(rpm, execution.timeout if work.runs_user_code else None)
        if execution.backend != "threading" and work.runs_user_code:
            with stage.located():
                return self._on_processes(plan, job, deliver, limits, concurrency)
        size = concurrency or execution.n_jobs or N_JOBS
        if work.is_async and (size > 1 or self.caller.has_loop):
            return AsyncExecutor(job, deliver, limits, self.caller.loop or USER.loop, lambda: size)
        if size > 1:
            return ThreadExecutor(job, deliver, limits, size)
        if limits.timeout and not self.caller.can_be_interrupted:
            raise UsageError(
                "`timeout` can't interrupt a function that runs one call at a time, other than on "
                "the main thread of Linux or macOS. Raise n_jobs, or use the backend loky.",
                ("execution", "timeout"),
            )
        return CallerExecutor(job, deliver, limits, self.caller)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _on_processes(
        self, plan: Plan, job: Job[Any], deliver: Deliver, limits: Limits, concurrency: int | None
    ) -> Executor:
        from evalpipe.engine.executors import pools, processes

        execution = plan.pipeline.execution
        key = (execution.backend, execution.n_jobs, execution.address)
        if key not in self._pools:
            self._pools[key] = pools.open_pool(execution)
        pool = self._pools[key]
        if getattr(job.work, "environment", None):
            pool.closing_seconds = CLOSING_SECONDS
        packed = processes.pack(job, plan.pipeline.env, self._command_id, pool)
        size = min(concurrency or pool.size, pool.size)
        return processes.ProcessExecutor(job, deliver, limits, size, pool, packed)


def _channels_of(stage: AnyStage, plan: Plan) -> list[Channel]:
    """Those that a prompt, a judge or a service waits for. They say how many calls to make."""
    if stage.work.runs_user_code:
        return []
    channels = [model.client(plan.session).endpoint.channel for model in stage.models]
    if isinstance(stage.work.fn, ServiceCall):
        channels.append(stage.work.fn.channel(plan.session))
    return channels
