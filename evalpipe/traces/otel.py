"""The bridge to the OpenTelemetry SDK, loaded only if the app uses it or a collector is named."""

import gc
import importlib
import os
import weakref
from collections.abc import Sequence
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from evalpipe.core.call import Call
from evalpipe.core.errors import UsageError
from evalpipe.core.secrets import scrub
from evalpipe.traces.conventions import Span, kind_of
from evalpipe.traces.messages import DROPPED, from_events

SCOPE = "evalpipe"


class _Collector(SpanProcessor):
    """A span processor that hands the app's spans to their call, and to the exporter."""

    def __init__(self, calls: dict[int, Call], exporter: SpanProcessor | None) -> None:
        self.calls = calls
        self.exporter = exporter

    def on_end(self, span: ReadableSpan) -> None:
        call = self.calls.get(span.context.trace_id)
        if call and getattr(span.instrumentation_scope, "name", None) != SCOPE:
            call.spans.append(_record(span))
        if call and self.exporter:
            self.exporter.on_end(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


def _record(span: ReadableSpan) -> Span:
    events = ((event.name, event.attributes or {}) for event in span.events)
    attributes = from_events(events) | dict(span.attributes or {})
    if span.dropped_attributes:
        attributes[DROPPED] = span.dropped_attributes
    return {
        "trace_id": f"{span.context.trace_id:032x}",
        "span_id": f"{span.context.span_id:016x}",
        "parent_id": f"{span.parent.span_id:016x}" if span.parent else None,
        "name": span.name,
        "kind": kind_of(attributes),
        "start": span.start_time or 0,
        "end": span.end_time or 0,
        "error": None if span.status.is_ok else span.status.description or "error",
        "attributes": attributes,
    }


class Bridge:
    """The link to the SDK: it mirrors evalpipe's spans, and listens to the app's providers."""

    def __init__(self, export: bool) -> None:
        self.calls: dict[int, Call] = {}
        self.exporter = _exporter() if export else None
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "evalpipe")}
        self.provider = TracerProvider(ALWAYS_ON, Resource.create(service))
        self.tracer = self.provider.get_tracer(SCOPE)
        self._heard: weakref.WeakSet[Any] = weakref.WeakSet()
        self._listen(self.provider)

    def listen(self, take_global: bool) -> None:
        """Find the app's providers. If none is global, set ours, or its spans would go nowhere."""
        # An instrumentor can be handed a provider that is registered nowhere.
        kinds = [TracerProvider]
        for kind in kinds:  # the list grows, and so takes in subclasses at any depth
            kinds += kind.__subclasses__()
        for item in gc.get_referrers(*kinds):  # an object refers to its class
            if issubclass(type(item), TracerProvider):
                self._listen(item)
        if take_global and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(self.provider)

    def _listen(self, provider: Any) -> None:
        if isinstance(provider, TracerProvider) and provider not in self._heard:
            self._heard.add(provider)
            exporter = None if _exports_otlp(provider) else self.exporter
            # The public method of Phoenix's provider drops the processor that it came with.
            TracerProvider.add_span_processor(provider, _Collector(self.calls, exporter))

    def start(self, span: Span, root_of: Call | None) -> tuple[Any, Any]:
        """Start a span's twin, which is its copy in the SDK, and give the span the twin's ids."""
        twin = self.tracer.start_span(span["name"], context.Context() if root_of else None)
        ids = twin.get_span_context()
        parent = getattr(twin, "parent", None)
        if ids.is_valid:
            span["trace_id"], span["span_id"] = f"{ids.trace_id:032x}", f"{ids.span_id:016x}"
            span["parent_id"] = f"{parent.span_id:016x}" if parent else None
        if root_of:
            self._listen(trace.get_tracer_provider())
            self.calls[ids.trace_id] = root_of
        return twin, context.attach(trace.set_span_in_context(twin))

    def end(self, span: Span, started: tuple[Any, Any], is_root: bool) -> None:
        twin, token = started
        context.detach(token)
        added = dict(getattr(twin, "attributes", None) or {})  # through get_current_span()
        twin.set_attributes({key: _attribute(value) for key, value in span["attributes"].items()})
        span["attributes"] |= added
        if span["error"]:
            twin.set_status(trace.StatusCode.ERROR, span["error"])
        twin.end()
        if is_root:
            self.calls.pop(twin.get_span_context().trace_id, None)

    def place(self, span: Span) -> None:
        """Put a span that has no twin under the SDK's current one."""
        if (ids := trace.get_current_span().get_span_context()).is_valid:
            span["trace_id"], span["parent_id"] = f"{ids.trace_id:032x}", f"{ids.span_id:016x}"

    def export(self, span: Span) -> None:
        """Send a finished span that has no twin."""

        def ids(span_id: str) -> trace.SpanContext:
            sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            return trace.SpanContext(int(span["trace_id"], 16), int(span_id, 16), False, sampled)

        if not self.exporter or not span["trace_id"]:
            return
        code = trace.StatusCode.ERROR if span["error"] else trace.StatusCode.UNSET
        finished = ReadableSpan(
            span["name"],
            ids(span["span_id"]),
            ids(span["parent_id"]) if span["parent_id"] else None,
            self.provider.resource,
            {key: _attribute(value) for key, value in span["attributes"].items()},
            status=trace.Status(code, span["error"]),
            start_time=span["start"],
            end_time=span["end"],
            instrumentation_scope=InstrumentationScope(SCOPE),
        )
        self.exporter.on_end(finished)

    def flush(self) -> None:
        if self.exporter:
            self.exporter.force_flush(10_000)


def _attribute(value: Any) -> Any:
    return value if isinstance(value, bool | int | float) else scrub(str(value))


def _exporter() -> SpanProcessor:
    names = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, names)), "http/protobuf").strip().lower()
    if protocol not in ("grpc", "http/protobuf", "http/json"):
        raise UsageError(f'The OTLP protocol "{protocol}" is unknown. Use grpc or http/protobuf.')
    transport = protocol.partition("/")[0]
    try:
        module = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter"
        )
    except ImportError:
        raise UsageError("OTLP over gRPC needs evalpipe installed with the extra `grpc`.") from None
    return BatchSpanProcessor(module.OTLPSpanExporter(), max_queue_size=1 << 17)


def _exports_otlp(provider: TracerProvider) -> bool:
    """Whether the provider's spans reach the collector already."""
    processors: Sequence[Any] = getattr(provider._active_span_processor, "_span_processors", ())
    exporters = (getattr(processor, "span_exporter", None) for processor in processors)
    return any("otlp" in type(exporter).__module__ for exporter in exporters)
