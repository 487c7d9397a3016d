"""An OTLP receiver on OpenTelemetry's own message classes."""

import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.trace.v1.trace_pb2 import Span

import support
from peers.helpers import running, server_context

Metrics = metrics_service_pb2.ExportMetricsServiceRequest
Traces = trace_service_pb2.ExportTraceServiceRequest


@dataclass(frozen=True)
class Refusal:
    http_status: int
    grpc_code: grpc.StatusCode
    # Seconds. gRPC says them in a RetryInfo.
    retry_after: int | None = None

    def grpc_details(self) -> bytes:
        def field(number: int, value: bytes) -> bytes:
            return bytes([number << 3 | 2, len(value)]) + value

        delay = field(1, bytes([8, self.retry_after or 0]))
        return field(3, field(1, b"type.googleapis.com/google.rpc.RetryInfo") + field(2, delay))


class Collector:
    """It takes exports without answering while `answering` is clear. Traces meet the `refusals` first, one each."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.exports: list[Metrics | Traces] = []
        self.headers: dict[str, str] = {}
        self.refusals: list[Refusal] = []
        self.rejected_spans = 0
        # The time and the client's address of each attempt to send traces.
        self.attempts: list[tuple[float, object]] = []
        self.answering = threading.Event()
        self.answering.set()

    def take(self, export: Metrics | Traces, headers: Iterable[tuple[str, str]]) -> None:
        self.headers = {name.lower(): value for name, value in headers}
        self.exports.append(export)
        self.answering.wait()

    def refusal(self, export: Metrics | Traces, peer: object) -> Refusal | None:
        if isinstance(export, Metrics):
            return None
        self.attempts.append((time.monotonic(), peer))
        return self.refusals.pop(0) if self.refusals else None

    def response(self, export: Metrics | Traces) -> Any:
        if isinstance(export, Metrics):
            return metrics_service_pb2.ExportMetricsServiceResponse()
        return trace_service_pb2.ExportTraceServiceResponse(partial_success={"rejected_spans": self.rejected_spans})

    def Export(self, request: Metrics | Traces, context: grpc.ServicerContext) -> Any:
        if refusal := self.refusal(request, context.peer()):
            if refusal.retry_after is not None:
                context.set_trailing_metadata([("grpc-status-details-bin", refusal.grpc_details())])
            context.abort(refusal.grpc_code, "refused")
        self.take(request, context.invocation_metadata())
        return self.response(request)

    def spans(self) -> list[Span]:
        resources = [it for export in self.exports if isinstance(export, Traces) for it in export.resource_spans]
        return [span for resource in resources for scope in resource.scope_spans for span in scope.spans]

    def latest_metrics(self) -> dict[str, Metric]:
        resources = [it for export in self.exports if isinstance(export, Metrics) for it in export.resource_metrics]
        return {it.name: it for resource in resources[-1:] for scope in resource.scope_metrics for it in scope.metrics}


def attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: getattr(pair.value, str(pair.value.WhichOneof("value"))) for pair in pairs}


@contextmanager
def over_grpc(collector: Collector, pair: tuple[Path, Path] | None) -> Iterator[None]:
    server, address = grpc.server(ThreadPoolExecutor(4)), f"127.0.0.1:{collector.port}"
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(collector, server)
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    if pair:
        server.add_secure_port(address, grpc.ssl_server_credentials([(pair[1].read_bytes(), pair[0].read_bytes())]))
    else:
        server.add_insecure_port(address)
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()


@contextmanager
def over_http(collector: Collector, pair: tuple[Path, Path] | None) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            assert self.headers["Content-Type"] == "application/x-protobuf"
            kind: Any = {"/v1/metrics": Metrics, "/v1/traces": Traces}[self.path]
            export = kind.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            status, extra, body = 200, "", collector.response(export).SerializeToString()
            if refusal := collector.refusal(export, self.client_address):
                status, body = refusal.http_status, b"refused"
                extra = "" if refusal.retry_after is None else f"Retry-After: {refusal.retry_after}\r\n"
            else:
                collector.take(export, self.headers.items())
            with suppress(ConnectionError, ssl.SSLError):
                self.wfile.write(f"HTTP/1.1 {status} X\r\n{extra}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    with running(ThreadingHTTPServer(("127.0.0.1", collector.port), Handler), pair and server_context(pair)):
        yield


@contextmanager
def collecting(protocol: str, pair: tuple[Path, Path] | None = None, port: int | None = None) -> Iterator[Collector]:
    collector = Collector(port or support.free_port())
    with (over_grpc if protocol == "grpc" else over_http)(collector, pair):
        try:
            yield collector
        finally:
            collector.answering.set()
