"""Holds `execution.timeout` for the user's small functions: inputs, reducers and aggregators."""

import functools
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from evalpipe.core.errors import RowError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.target import Target

Work = TypeVar("Work", Target, Evaluator)


def with_time_limits(work: Work, seconds: float | None) -> Work:
    if seconds is None:
        return work
    inputs = {name: _limited(source, seconds) for name, source in work.inputs.items()}
    if isinstance(work, Target):
        return replace(work, inputs=inputs)
    aggregate = tuple(_limited(each, seconds) for each in work.aggregate)
    return replace(work, inputs=inputs, aggregate=aggregate, reduce=_limited(work.reduce, seconds))


def _limited(fn: Any, seconds: float) -> Any:
    """The function, run on a thread that is left behind if it takes too long. A name stays."""
    if not callable(fn):
        return fn

    @functools.wraps(fn)
    def limited(argument: Any) -> Any:
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(fn(argument))
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(seconds)
        if not outcome.done():
            raise RowError(f"timeout: no result within {seconds:g} s")
        return outcome.result()

    return limited
