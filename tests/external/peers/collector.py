"""An OTLP receiver on OpenTelemetry's own message classes."""

import ssl
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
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


class Collector:
    """It takes exports without answering while `answering` is clear."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.exports: list[Metrics | Traces] = []
        self.headers: dict[str, str] = {}
        self.answering = threading.Event()
        self.answering.set()

    def take(self, export: Metrics | Traces, headers: Iterable[tuple[str, str]]) -> None:
        self.headers = {name.lower(): value for name, value in headers}
        self.exports.append(export)
        self.answering.wait()

    def Export(self, request: Metrics | Traces, context: grpc.ServicerContext) -> Any:
        self.take(request, context.invocation_metadata())
        if isinstance(request, Metrics):
            return metrics_service_pb2.ExportMetricsServiceResponse()
        return trace_service_pb2.ExportTraceServiceResponse()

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
        def do_POST(self) -> None:
            assert self.headers["Content-Type"] == "application/x-protobuf"
            kind: Any = {"/v1/metrics": Metrics, "/v1/traces": Traces}[self.path]
            collector.take(kind.FromString(self.rfile.read(int(self.headers["Content-Length"]))), self.headers.items())
            with suppress(ConnectionError, ssl.SSLError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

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
