"""Metrics and traces, pushed to a collector."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from grpc import StatusCode
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

import support
from peers.collector import Collector, Refusal, attributes, collecting
from peers.helpers import (
    HEALTH_CHECK,
    App,
    certificate,
    get,
    observability,
    output_lines,
    own_metric,
    running,
    send,
    status_of,
    stop,
)

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
HOUR_MS = "3600000"
protocols = pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])


@contextmanager
def exporting(
    folder: Path, app_port: int, protocol: str, endpoint: int | str, rate: float = 1, **environment: str
) -> Iterator[support.Proxy]:
    url = f"http://127.0.0.1:{endpoint}" if isinstance(endpoint, int) else endpoint
    section: dict[str, object] = {"protocol": protocol, "endpoint": url}
    config = observability(
        tracing=section | {"samplingRate": rate}, requestMetrics=section | {"exportInterval": 100_000_000}
    )
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "20"} | config | environment
    with support.sidecar(folder, app_port, "--drain-quiet-period", "0", **variables) as proxy:
        yield proxy


def spans_by_name(collector: Collector) -> dict[str, Span]:
    support.wait_for("a server span", lambda: any(span.name == "GET" for span in collector.spans()))
    return {span.name: span for span in collector.spans()}


def seen_by_app(proxy: support.Proxy, **headers: str) -> dict[str, str]:
    status, body = get(proxy, headers=headers)
    assert status == 200
    return json.loads(body)


@protocols
def test_metrics_have_knatives_names_units_and_resource(tmp_path, app, protocol):
    extra = {"CONTAINER_CONCURRENCY": "1", "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=a%20b"}
    with (
        collecting(protocol) as collector,
        exporting(tmp_path, app.port, protocol, collector.port, 0, **extra) as proxy,
    ):
        _, body = get(proxy, "/status/201", {"Host": "h.test:81"})
        stop(proxy)
    metrics = collector.latest_metrics()
    assert {name: metric.unit for name, metric in metrics.items() if not name.startswith("anteroom_")} == {
        "kn.serving.invocation.duration": "s",
        "kn.serving.queue.depth": "{request}",
        "http.server.request.duration": "s",
        "http.server.request.body.size": "By",
        "http.server.response.body.size": "By",
        "http.client.request.duration": "s",
        "http.client.request.body.size": "By",
    }
    [point] = metrics["http.server.response.body.size"].histogram.data_points
    assert (point.count, point.sum) == (1, len(body))
    assert attributes(point.attributes) == {
        "http.request.method": "GET",
        "http.response.status_code": 201,
        "kn.route.tag": "kn:disabled",
        "network.protocol.name": "http",
        "network.protocol.version": "1.1",
        "server.address": "h.test",
        "server.port": 81,
        "url.scheme": "http",
    }
    for point in (point for metric in metrics.values() for point in metric.histogram.data_points):
        assert (
            len(point.bucket_counts) == len(point.explicit_bounds) + 1 and sum(point.bucket_counts) == point.count == 1
        )
        assert 0 < point.start_time_unix_nano <= point.time_unix_nano
    assert sum(point.as_double for point in metrics["anteroom_requests_total"].sum.data_points) == 1
    resource = attributes(collector.exports[-1].resource_metrics[0].resource.attributes)
    expected = {"service.name": "hello", "kn.revision.name": "hello-00001", "k8s.pod.name": "hello-pod"}
    assert expected.items() <= resource.items()
    assert collector.headers["x-tenant"] == "a b"


@protocols
def test_spans_nest_under_the_callers_and_the_app_gets_the_client_span(tmp_path, app, protocol):
    with (
        collecting(protocol) as collector,
        exporting(tmp_path, app.port, protocol, collector.port, CONTAINER_CONCURRENCY="1") as proxy,
    ):
        assert get(proxy, headers=HEALTH_CHECK)[0] == 200
        proxy.wait_until_ready()
        seen = seen_by_app(proxy, traceparent=f"00-{TRACE}-{PARENT}-01", tracestate="a=1", baggage="b=2")
        stop(proxy)
    spans = spans_by_name(collector)
    names = {span.span_id: name for name, span in spans.items()} | {bytes.fromhex(PARENT): "the caller"}
    assert len(collector.spans()) == 4
    assert {name: (names[span.parent_span_id], span.kind) for name, span in spans.items()} == {
        "GET": ("the caller", Span.SPAN_KIND_SERVER),
        "kn.queueproxy.proxy": ("GET", Span.SPAN_KIND_INTERNAL),
        "kn.queueproxy.wait": ("kn.queueproxy.proxy", Span.SPAN_KIND_INTERNAL),
        "HTTP GET": ("kn.queueproxy.wait", Span.SPAN_KIND_CLIENT),
    }
    server, client = spans["GET"], spans["HTTP GET"]
    for span in spans.values():
        assert (span.trace_id.hex(), span.trace_state) == (TRACE, "a=1")
        assert server.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= server.end_time_unix_nano
    assert seen["traceparent"] == f"00-{TRACE}-{client.span_id.hex()}-01"
    assert (seen["tracestate"], seen["baggage"]) == ("a=1", "b=2")
    assert attributes(server.attributes)["http.response.status_code"] == 200
    assert attributes(client.attributes)["url.full"] == f"http://127.0.0.1:{app.port}/"


def test_waiting_for_readiness_has_its_own_span_and_a_500_is_an_error(tmp_path):
    port = support.free_port()
    with collecting("grpc") as collector, exporting(tmp_path, port, "grpc", collector.port) as proxy:
        client = send(proxy, b"/status/500")
        support.wait_for("a waiter", lambda: own_metric(proxy, "anteroom_queue_length") == 1)
        with running(App(port)):
            assert status_of(client) == 500
        spans = spans_by_name(collector)
    assert spans.keys() == {"GET", "kn.queueproxy.proxy", "anteroom.hold", "HTTP GET"}
    hold = spans["anteroom.hold"]
    assert hold.parent_span_id == spans["kn.queueproxy.proxy"].span_id
    assert hold.start_time_unix_nano < hold.end_time_unix_nano <= spans["HTTP GET"].start_time_unix_nano
    assert (spans["GET"].status.code, spans["GET"].parent_span_id) == (Status.STATUS_CODE_ERROR, b"")


def test_a_request_that_leaves_while_it_waits_for_readiness_has_the_hold_span_too(tmp_path):
    with (
        collecting("grpc") as collector,
        exporting(tmp_path, support.free_port(), "grpc", collector.port, ANTEROOM_HOLD_TIMEOUT="1h") as proxy,
    ):
        with send(proxy, b"/"):
            support.wait_for("a waiter", lambda: own_metric(proxy, "anteroom_queue_length") == 1)
        assert spans_by_name(collector).keys() == {"GET", "kn.queueproxy.proxy", "anteroom.hold"}


@pytest.mark.parametrize(
    ("rate", "sampler", "incoming", "outgoing"),
    [
        (1, "", "00", "01"),
        (0, "", "01", "00"),
        (0.001, "", "01", "01"),
        (0.999, "", "00", "00"),
        (1, "always_off", "01", "00"),
        (1, "", "03", "03"),
        (0, "", "03", "02"),
        (0, "ParentBased_Jaeger_Remote", "01", "01"),
        (0, "parentbased_always_on", "01", "01"),
    ],
)
def test_sampling(tmp_path, app, rate, sampler, incoming, outgoing):
    with (
        collecting("grpc") as collector,
        exporting(tmp_path, app.port, "grpc", collector.port, rate, OTEL_TRACES_SAMPLER=sampler) as proxy,
    ):
        _, trace, _, flags = seen_by_app(proxy, traceparent=f"00-{TRACE}-{PARENT}-{incoming}")["traceparent"].split("-")
        stop(proxy)
    assert (trace, flags, bool(collector.spans())) == (TRACE, outgoing, outgoing in ("01", "03"))


@pytest.mark.parametrize("incoming", [f"00-{TRACE}-{PARENT}-01", "not valid"])
def test_the_app_gets_one_traceparent(tmp_path, app, incoming):
    with support.sidecar(tmp_path, app.port, **observability(tracing={"protocol": "stdout"})) as proxy:
        assert re.fullmatch("00-[0-9a-f]{32}-[0-9a-f]{16}-01", seen_by_app(proxy, traceparent=incoming)["traceparent"])


def test_with_tracing_off_the_context_is_neither_changed_nor_made(tmp_path, app):
    with support.sidecar(tmp_path, app.port) as proxy:
        assert "traceparent" not in seen_by_app(proxy)
        assert seen_by_app(proxy, traceparent=f"00-{TRACE}-{PARENT}-01")["traceparent"] == f"00-{TRACE}-{PARENT}-01"


@protocols
def test_what_is_pending_is_sent_on_exit_and_a_bare_endpoint_means_tls(tmp_path, app, protocol):
    pair = certificate(tmp_path)
    extra = {"OTEL_BSP_SCHEDULE_DELAY": HOUR_MS, "OTEL_METRIC_EXPORT_INTERVAL": HOUR_MS, "SSL_CERT_FILE": str(pair[0])}
    with (
        collecting(protocol, pair) as collector,
        exporting(tmp_path, app.port, protocol, f"127.0.0.1:{collector.port}", **extra) as proxy,
    ):
        get(proxy)
        assert collector.exports == []
        stop(proxy)
    assert "GET" in {span.name for span in collector.spans()}
    assert collector.latest_metrics()["http.server.request.duration"].histogram.data_points[0].count == 1


@protocols
def test_a_dead_collector_is_counted_logged_once_and_gets_the_waiting_spans_when_it_is_back(tmp_path, app, protocol):
    port = support.free_port()
    with exporting(tmp_path, app.port, protocol, port) as proxy:
        proxy.wait_until_ready()
        assert get(proxy)[0] == 200
        support.wait_for("lost exports", lambda: own_metric(proxy, "anteroom_dropped_total", kind="metric_export") > 2)
        with collecting(protocol, port=port) as collector:
            get(proxy)
            stop(proxy)
    assert len(collector.spans()) == 6
    assert collector.latest_metrics()["http.server.request.duration"].histogram.data_points[0].count == 2
    assert proxy.stderr().count("cannot export") == 1


@protocols
def test_a_passing_refusal_is_retried_on_the_same_connection_after_the_pause_that_it_asks_for(tmp_path, app, protocol):
    with collecting(protocol) as collector, exporting(tmp_path, app.port, protocol, f"grpc://127.0.0.1:{collector.port}") as proxy:
        collector.refusals = [Refusal(429, StatusCode.RESOURCE_EXHAUSTED, 2), Refusal(503, StatusCode.UNAVAILABLE)]
        for count in (1, 2):
            get(proxy)
            support.wait_for("the spans", lambda: [span.name for span in collector.spans()].count("GET") == count)
    times, peers = zip(*collector.attempts)
    assert len(times) == 4 and times[1] - times[0] >= 2 and len(set(peers)) == 1


@protocols
def test_a_lasting_refusal_and_rejected_spans_are_counted_and_not_sent_again(tmp_path, app, protocol):
    with collecting(protocol) as collector, exporting(tmp_path, app.port, protocol, collector.port) as proxy:
        proxy.wait_until_ready()
        collector.refusals = [Refusal(400, StatusCode.INVALID_ARGUMENT), Refusal(500, StatusCode.RESOURCE_EXHAUSTED)]
        collector.rejected_spans = 1
        for dropped in (3, 6, 7):
            get(proxy)
            support.wait_for("dropped spans", lambda: own_metric(proxy, "anteroom_dropped_total", kind="span") == dropped)
        stop(proxy)
    assert len(collector.attempts) == 3 and "rejected 1 items" in proxy.stderr()


def test_a_collector_that_never_answers_stops_neither_requests_nor_the_exit(tmp_path, app):
    with collecting("grpc") as collector, exporting(tmp_path, app.port, "grpc", collector.port) as proxy:
        collector.answering.clear()
        for _ in range(1500):
            assert get(proxy)[0] == 200
        support.wait_for("dropped spans", lambda: own_metric(proxy, "anteroom_dropped_total", kind="span"))
        stop(proxy)


def test_stdout_traces_are_one_json_span_to_a_line(tmp_path, app):
    with support.sidecar(tmp_path, app.port, **observability(tracing={"protocol": "stdout"})) as proxy:
        proxy.wait_until_ready()
        _, trace, client, _ = seen_by_app(proxy)["traceparent"].split("-")
        spans = {span["Name"]: span for span in map(json.loads, output_lines(proxy, 3))}
    assert spans.keys() == {"GET", "kn.queueproxy.proxy", "HTTP GET"}
    assert {span["SpanContext"]["TraceID"] for span in spans.values()} == {trace}
    assert spans["HTTP GET"]["SpanContext"]["SpanID"] == client
    assert spans["HTTP GET"]["Parent"]["SpanID"] == spans["kn.queueproxy.proxy"]["SpanContext"]["SpanID"]
    server = spans["GET"]
    assert server["Parent"] == {"TraceID": "0" * 32, "SpanID": "0" * 16, "TraceFlags": "00", "TraceState": ""}
    assert server["SpanKind"] == 2 and server["Status"] == {"Code": "Unset", "Description": ""}
    assert {"Key": "http.request.method", "Value": {"Type": "STRING", "Value": "GET"}} in server["Attributes"]
    assert {"Key": "http.response.status_code", "Value": {"Type": "INT64", "Value": 200}} in server["Attributes"]
    assert server["StartTime"] < server["EndTime"] and server["InstrumentationScope"].keys() == {"Name", "Version"}
    assert "service.name" in [attribute["Key"] for attribute in server["Resource"]]
