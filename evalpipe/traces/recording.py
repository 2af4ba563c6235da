"""Records the spans of a call while it runs."""

import functools
import inspect
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Self

from evalpipe.core.call import Call, current_call
from evalpipe.core.secrets import scrub
from evalpipe.core.values import dumps, plain
from evalpipe.traces.conventions import KIND, METERED, Span, document

_PARENT: ContextVar[str | None] = ContextVar("evalpipe_span", default=None)
_IDS = random.Random()  # not the global generator, which apps seed
_bridge: Any = None
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_IDS.seed)


def is_exporting() -> bool:
    """Whether the standard variables name a collector."""
    names = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return any(map(os.environ.get, names)) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"


def has_collector() -> bool:
    """Whether spans are being sent to one."""
    return bool(_bridge and _bridge.exporter)


def prepare(functions: Iterable[Any]) -> None:
    """Before a run: load the SDK if it has a part to play. `functions` are the user's."""
    global _bridge
    named = _names_in(functions)
    imports_it = any(name.startswith(("opentelemetry", "openinference")) for name in named)
    in_use = "opentelemetry.trace" in sys.modules or imports_it
    if in_use or is_exporting():
        from evalpipe.traces.otel import Bridge

        if _bridge is None or bool(_bridge.exporter) != is_exporting():
            _bridge = Bridge(is_exporting())
        _bridge.listen(take_global=in_use and "set_tracer_provider" not in named)


def _names_in(functions: Iterable[Any]) -> set[str]:
    """The names in these functions, and in the functions that they name."""
    names: set[str] = set()
    waiting = list(functions)
    while waiting:
        fn = inspect.unwrap(waiting.pop())
        if inspect.isfunction(fn):
            new = set(fn.__code__.co_names) - names
            names |= new
            waiting += filter(inspect.isfunction, map(fn.__globals__.get, new))
    return names


def flush() -> None:
    """Send what is still waiting for the collector."""
    if _bridge:
        _bridge.flush()


def new_trace_id() -> str:
    return f"{_IDS.getrandbits(128):032x}"


class span:
    """A step of your app in the row's trace, marked by a `with` block or by a decorator.

    `kind` is retriever, tool, llm, agent, chain or the like. A decorator records the arguments and
    the result. A retriever's output is its documents: texts, or dicts with `text`, `id`, `score`.
    Outside a run it does nothing.
    """

    def __init__(
        self, name: str | None = None, kind: str = "chain", input: Any = None, **attributes: Any
    ) -> None:
        self.name = name
        self.kind = kind.lower()
        self.attributes: dict[str, Any] = {KIND: kind.upper(), **attributes}
        self.call: Call | None = None
        self.is_root = False
        if input is not None:
            self.set_input(input)

    def set_attribute(self, key: str, value: Any) -> None:
        self.attributes[key] = value if isinstance(value, bool | int | float) else _shown(value)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            self.set_attribute(key, value)

    def set_input(self, value: Any) -> None:
        self._set_side("input", value)

    def set_output(self, value: Any) -> None:
        if self.kind != "retriever":
            self._set_side("output", value)
            return
        for number, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            for key, part in document(_plain(item)).items():
                if part is not None:
                    name = "content" if key == "text" else key
                    self.attributes[f"retrieval.documents.{number}.document.{name}"] = part

    def _set_side(self, side: str, value: Any) -> None:
        self.attributes[f"{side}.value"] = _shown(value)
        if not isinstance(value, str):
            self.attributes[f"{side}.mime_type"] = "application/json"

    def __enter__(self) -> Self:
        call = self.call = self.call or current_call()
        self._record: Span = {
            "trace_id": (call and call.trace_id) or "",
            "span_id": f"{_IDS.getrandbits(64):016x}",
            "parent_id": _PARENT.get(),
            "name": self.name or self.kind,
            "kind": self.kind,
            "start": time.time_ns(),
            "end": 0,
            "error": None,
            "attributes": self.attributes,
        }
        self._twin = call and _bridge and _bridge.start(self._record, self.is_root and call)
        if call and call.trace_id and self.is_root:
            call.trace_id = self._record["trace_id"]
        self._token = _PARENT.set(self._record["span_id"])
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        _PARENT.reset(self._token)
        self._record["end"] = time.time_ns()
        self._record["error"] = scrub(f"{kind.__name__}: {error}") if error else None
        if self._twin:
            _bridge.end(self._record, self._twin, self.is_root)
        if self.call and self.call.trace_id and not self.is_root:
            self.call.spans.append(self._record)

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def opened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> span:
            given = inspect.signature(fn).bind(*args, **kwargs).arguments
            given.pop("self", None)
            lone = (len(given) == 1 and self.kind != "tool") or self.kind == "retriever"
            asked = next(iter(given.values()), None) if lone else given
            return span(self.name or fn.__name__, self.kind, asked, **self.attributes)

        @functools.wraps(fn)
        def traced(*args: Any, **kwargs: Any) -> Any:
            with opened(args, kwargs) as step:
                step.set_output(result := fn(*args, **kwargs))
            return result

        @functools.wraps(fn)
        async def traced_async(*args: Any, **kwargs: Any) -> Any:
            with opened(args, kwargs) as step:
                step.set_output(result := await fn(*args, **kwargs))
            return result

        return traced_async if inspect.iscoroutinefunction(fn) else traced


def link(trace_id: str | int) -> None:
    """Inside a target: store this id with the row, for an app that keeps its traces elsewhere."""
    if call := current_call():
        call.linked_trace = f"{trace_id:032x}" if isinstance(trace_id, int) else trace_id


def root_span(call: Call, arguments: dict[str, Any]) -> AbstractContextManager[Any]:
    """The span of a whole call. A row holds all that it says, so only the SDK needs it made."""
    if not _bridge or not (call.trace_id or _bridge.exporter):
        return nullcontext()
    asked = next(iter(arguments.values())) if len(arguments) == 1 else arguments
    root = span(
        call.stage, "chain" if call.trace_id else "evaluator", asked if _bridge.exporter else None
    )
    root.call = call
    root.is_root = True
    return root


def record_request(
    call: Call,
    model: str,
    kind: str,
    began: int,
    attributes: Callable[[], dict[str, Any]],
    error: str | None,
) -> None:
    """Add a finished model request to the call's trace. `began` is in nanoseconds since 1970."""
    if not call.trace_id and not has_collector():
        return
    record: Span = {
        "trace_id": call.trace_id or "",
        "span_id": f"{_IDS.getrandbits(64):016x}",
        "parent_id": _PARENT.get(),
        "name": model,
        "kind": kind,
        "start": began,
        "end": time.time_ns(),
        "error": error and scrub(error),
        "attributes": {KIND: kind.upper(), "llm.model_name": model, METERED: True} | attributes(),
    }
    if _bridge:
        _bridge.place(record)
    if call.row is not None:
        call.spans.append(record)


def export_requests(spans: list[Span]) -> None:
    """Send a call's model requests to the collector, once it is known which the app has traced."""
    if has_collector():
        for record in spans:
            if METERED in record["attributes"]:
                _bridge.export(record)


def _plain(value: Any) -> Any:
    try:
        return plain(value) if not isinstance(value, Iterator) else repr(value)
    except (TypeError, RecursionError):
        return repr(value)


def _shown(value: Any) -> str:
    value = value if isinstance(value, str) else _plain(value)
    return value if isinstance(value, str) else dumps(value).decode()
