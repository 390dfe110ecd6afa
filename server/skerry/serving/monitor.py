"""Logs, metrics and traces. None of them contains a prompt or a key."""

import json
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from skerry.call import Call
from skerry.errors import make_field_error
from skerry.serving.status import OK, Status

_METHODS = ("Explain", "ExplainStream", "Predict", "Info")
# The codes that OpenTelemetry's conventions count as a server's errors. The others are the client's.
_SERVER_ERRORS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)

_logger = logging.getLogger("skerry")


class CallMetadata(NamedTuple):
    """The protocol, method and headers of an incoming call."""

    protocol: Literal["grpc", "http"]
    method: str  # Its name in the proto, for both protocols.
    span_name: str = ""  # gRPC's full method, or HTTP's method and route.
    headers: Mapping[str, str] = {}  # They may carry a trace context.


def log_event(event: str, **fields: Any) -> None:
    _logger.info(json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **fields}))


def describe_failure(error: BaseException) -> dict[str, Any]:
    """Return the type and stack of `error` as log fields. Omit its message, which may quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)
    return {"error": type(error).__name__, "stack": [f"{f.filename}:{f.lineno} {f.name}" for f in frames]}


class Monitor:
    def __init__(self, tracing: bool) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("skerry_requests", "Finished calls", ["method", "code"], registry=registry)
        self._positions = Counter("skerry_positions", "Token positions computed", ["method"], registry=registry)
        self._latency, self._queue_time = (
            Histogram(f"skerry_{name}_seconds", description, ["method"], registry=registry, buckets=_BUCKETS_S)
            for name, description in [
                ("request", "Latency of successful calls"),
                ("queue", "Queue time of successful calls"),
            ]
        )
        self.dropped_connections = Counter(
            "skerry_dropped_connections", "Connections closed at the connection limit", ["state"], registry=registry
        )
        self._tracer = _create_tracer() if tracing else None

    def register_backlog_gauges(self, get_backlog: Callable[[], tuple[int, int]]) -> None:
        for index, name in enumerate(["requests", "positions"]):
            gauge = Gauge(f"skerry_queued_{name}", f"Admitted {name} that are not finished", registry=self.registry)
            gauge.set_function(lambda index=index: get_backlog()[index])  # type: ignore[misc]

    def register_connection_gauge(self, get_count: Callable[[], int]) -> None:
        Gauge("skerry_connections", "Open connections on all ports", registry=self.registry).set_function(get_count)

    @contextmanager
    def start_span(self, metadata: CallMetadata) -> Iterator[None]:
        if self._tracer is None:
            yield
            return
        from opentelemetry import propagate, trace

        with self._tracer.start_as_current_span(
            metadata.span_name,
            propagate.extract(metadata.headers),
            trace.SpanKind.SERVER,
            record_exception=False,
            set_status_on_exception=False,
        ):
            yield

    def record_call(self, metadata: CallMetadata, status: Status, call: Call, **extra_fields: Any) -> None:
        method = metadata.method if metadata.method in _METHODS else "other"  # Bounds the label's cardinality.
        elapsed_s = call.get_elapsed_s()
        self._requests.labels(method, status.code).inc()
        self._positions.labels(method).inc(call.positions)
        if status == OK:
            self._latency.labels(method).observe(elapsed_s)
            self._queue_time.labels(method).observe(call.queue_s)
        fields: dict[str, Any] = {
            "request_id": call.request_id,
            "protocol": metadata.protocol,
            "method": method,
            "code": status.code,
            "masks": call.masks,
            "positions": call.positions,
            "head_rows": call.head_rows,
            "runs": call.runs,
            "cost": call.cost,
        }
        log_event(
            "request", **fields, ms=round(elapsed_s * 1e3, 1), queue_ms=round(call.queue_s * 1e3, 1), **extra_fields
        )
        if self._tracer is not None:
            from opentelemetry import trace

            span = trace.get_current_span()
            span.set_attributes({f"skerry.{key}": value for key, value in fields.items()})
            span.set_attributes(_build_semantic_attributes(metadata, status))
            if status.code in _SERVER_ERRORS:
                span.set_attribute("error.type", status.code)
                span.set_status(trace.StatusCode.ERROR)


def _build_semantic_attributes(metadata: CallMetadata, status: Status) -> dict[str, str | int]:
    """Return the span attributes that OpenTelemetry's semantic conventions define for the call's protocol."""
    if metadata.protocol == "grpc":
        return {"rpc.system.name": "grpc", "rpc.method": metadata.span_name, "rpc.status_code": status.code}
    http_method, _, route = metadata.span_name.partition(" ")
    return {"http.request.method": http_method, "http.route": route, "http.response.status_code": status.http}


def _create_tracer() -> Any:
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError as error:
        raise make_field_error("tracing", "needs Skerry's tracing extra: pip install '.[tracing]'") from error
    provider = TracerProvider(
        resource=Resource.create({"service.name": "skerry"}).merge(OTELResourceDetector().detect())
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider.get_tracer("skerry")
