"""Carries the call in progress into the threads and thread pools that a user's function uses.

Python leaves a new thread's context empty. Only evalpipe's variables and the open span are
carried over, so the app's own context variables behave as they always do.
"""

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import wrapt

from evalpipe.core.call import BRANCH, CALL, OUTSIDE, RUNNING, candidate_calls, inside

Values = dict[contextvars.ContextVar[Any], Any]

_OPEN_SPANS = ("evalpipe_span", "current_context")  # ours, and OpenTelemetry's
_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")


@cache
def follow_threads() -> None:
    """Wrap the ways to hand work to a thread. Outside a run the wrappers do nothing."""
    wrapt.wrap_function_wrapper(threading.Thread, "start", _start)
    wrapt.wrap_function_wrapper(ThreadPoolExecutor, "submit", _submit)

    @wrapt.when_imported("multiprocessing.pool")
    def wrap_pool(module: Any) -> None:
        for method in _POOL_METHODS:
            wrapt.wrap_function_wrapper(module.ThreadPool, method, _submit)


def _start(start: Callable[..., Any], thread: Any, args: Any, kwargs: Any) -> Any:
    if RUNNING and thread is not None:
        thread.run = _carried(thread.run)
    return start(*args, **kwargs)


def _submit(submit: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if not RUNNING or not args:
        return submit(*args, **kwargs)
    work = _carried(args[0])
    # A worker thread that the pool starts now will go on to serve other rows.
    with inside(None):
        return submit(work, *args[1:], **kwargs)


def _carried(work: Callable[..., Any]) -> Callable[..., Any]:
    context = contextvars.copy_context()
    values: Values = {key: value for key, value in context.items() if key.name in _OPEN_SPANS}
    values |= {CALL: CALL.get(), OUTSIDE: not candidate_calls()}
    if call := CALL.get():
        call.branches += 1
        values[BRANCH] = call.branches

    def run(*args: Any, **kwargs: Any) -> Any:
        with _setting(values):
            return work(*args, **kwargs)

    return run


@contextmanager
def _setting(values: Values) -> Iterator[None]:
    tokens = [variable.set(value) for variable, value in values.items()]
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)
