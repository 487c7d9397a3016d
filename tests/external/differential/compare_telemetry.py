"""Autoscaler stats, metric series, spans and request logs. Started by test_differential.py."""

import json
import re
import struct
from typing import Any

import pytest

import support
from differential.sidecars import Pod, both
from differential.wire import ask_http2, request, send
from peers.helpers import observability, parse_metrics

Table = dict[tuple[str, frozenset[tuple[str, str]]], float]
PROMETHEUS = observability(requestMetrics={"protocol": "prometheus"})
TRACEPARENT = "Traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
REQUESTS = [
    request("/p%20q?a=1&b", 'User-Agent: a <b>&="c"+\xc3\xa9', "Referer: r", "X-A: 1", "X-A: 2", "X-B3-Traceid: abc"),
    request("/", TRACEPARENT, "X-Forwarded-For: 1.2.3.4", "K-Original-Host: o", host="h:81"),
    request("/", "Knative-Serving-Tag: blue", host="h:80"),
    request("/", "Knative-Serving-Default-Route: true", host="[::1]:82", method="HEAD"),
    request("/", "Knative-Serving-Default-Route: true", "Knative-Serving-Tag: x", method="INVENTED"),
    request("/", "Content-Length: 30", method="POST", body="a" * 30),
    request("/", "Transfer-Encoding: chunked", method="PUT", body="3\r\nabc\r\n0\r\n\r\n"),
    "GET / HTTP/1.0\r\n\r\n",
]
COUNT = len(REQUESTS) + 1
TEMPLATES = [
    "{{.Request.URL}} {{.Request.URL.Path}} {{.Request.URL.RawQuery}} {{.Request.URL.RequestURI}} {{.Request.Host}}",
    "{{.Request.Header}}",
    '{{js (.Request.Header.Get "x-a")}} {{.Request.Header.Get "Forwarded" | js}} {{index .Request.Header "X-A"}}',
    '{{range $name, $values := .Request.Header}}{{$name}}={{index $values 0}};{{end}}{{or .TraceID "none"}}',
    '{{printf "%5d|%-6s|%q|%v" .Response.Code .Request.Method .Request.UserAgent .Request.ContentLength}}',
    "{{html .Request.UserAgent}} {{urlquery .Request.UserAgent}} {{len .Request.Method}} {{- /* c */ -}} .",
    '{{if and (ge .Response.Code 200) (ne .Request.Method "GET")}}a{{else if lt .Response.Latency 99.0}}b{{end}}',
    '{{with .Request}}{{.URL}} {{with .Header}}{{.Get "X-A"}}{{end}}{{end}} is .Request.URL and .Header.Get',
    "{{with .Revision}}{{.Name}} {{.Namespace}} {{.Service}} {{.Configuration}} {{.PodName}} {{.PodIP}}{{end}}",
]


def traffic(pod: Pod) -> None:
    pod.ask(request("/", "User-Agent: kube-probe/1", "K-Network-Probe: queue"))
    for text in REQUESTS:
        assert pod.ask(text).status == 200
    assert ask_http2(pod.address, "/h2?a").status == 200


def stat(pod: Pod) -> dict[int, Any]:
    """By field number. Field 1 is the pod's name, and the others are doubles."""
    answer = pod.ask(request("/metrics"), 9090)
    assert (answer.status, answer.headers["Content-Type"]) == (200, ["application/protobuf"])
    body = answer.body.encode("latin-1")
    name, doubles = body[: 2 + body[1]], body[2 + body[1] :]
    return {1: name} | {tag >> 3: round(value, 2) for tag, value in struct.iter_unpack("<Bd", doubles)}


def test_stats_are_the_same_with_running_and_waiting_requests():
    def scenario(pod):
        clients = [send(pod.address, request("/hold", f"K-Proxy-Request: {it}")) for it in ("activator", "x", "")]
        fields = support.wait_for("a steady second", lambda: (it := stat(pod)).get(2) == 3 and 4 not in it and it)
        for client in clients:
            client.close()
        return fields | {6: fields[6] > 0}

    go, ours = both(scenario, CONTAINER_CONCURRENCY="1")
    assert ours == go == {1: b"\x0a\x09hello-pod", 2: 3, 3: 1, 6: True}


def series(pod: Pod, count: int) -> Table:
    def scrape() -> Table | None:
        found = parse_metrics(pod.ask(request("/metrics"), 9091).body)
        done = sum(value for name, _, value in found if name == "http_server_request_duration_seconds_count")
        return {(name, frozenset(labels.items())): value for name, labels, value in found} if done == count else None

    support.wait_for(f"{count} requests in the metrics", scrape)
    # A scrape can fall between two instruments of the last request.
    return support.wait_for("steady metrics", lambda: it if (it := knatives(scrape())) == knatives(scrape()) else None)


def knatives(table: Table | None) -> Table:
    return {key: value for key, value in (table or {}).items() if re.match("kn_|http_|target_info", key[0])}


def label_values(table: Table, name: str, label: str) -> set[str | None]:
    return {dict(labels).get(label) for found, labels in table if found == name}


def test_metric_series_are_the_same():
    def scenario(pod):
        traffic(pod)
        return series(pod, COUNT)

    go, ours = both(scenario, CONTAINER_CONCURRENCY="1", **PROMETHEUS)
    [go_info], [our_info] = ([dict(key[1]) for key in it if key[0] == "target_info"] for it in (go, ours))
    assert {name for name, _ in go_info.items() ^ our_info.items()} == {
        "service_version",
        "telemetry_sdk_language",
        "telemetry_sdk_name",
        "telemetry_sdk_version",
    }
    assert go_info.keys() == our_info.keys()
    depths = [value for it in (go, ours) for key, value in it.items() if key[0] == "kn_serving_queue_depth"]
    assert depths[0] >= 1 and depths[1] == 0, "only ours returns to 0, as intended"

    def exact(table):
        varies = "seconds_bucket|seconds_sum|queue_depth"
        return {
            key: re.search(varies, key[0]) is not None or it for key, it in table.items() if key[0] != "target_info"
        }

    assert exact(ours) == exact(go)


def test_intended_difference_a_failed_hop_has_a_stable_error_type():
    def scenario(pod):
        pod.app.reply = "junk\r\n\r\n"
        pod.ask(request())
        return label_values(series(pod, 1), "http_client_request_duration_seconds_count", "error_type")

    go, ours = both(scenario, **PROMETHEUS)
    assert go == {"fmt.wrapError"} and ours == {"connection_error"}


def test_spans_have_the_same_names_parents_and_attributes():
    def scenario(pod):
        pod.ask(request("/p?q=1", TRACEPARENT, "User-Agent: u", "X-Forwarded-For: 1.2.3.4", host="h:81"))
        spans = support.wait_for("the server span", lambda: '"Name":"GET"' in "".join(it := pod.lines(4)) and it)
        spans = [span for span in map(json.loads, spans) if span["Name"] != "anteroom.hold"]
        names = {span["SpanContext"]["SpanID"]: span["Name"] for span in spans}
        return {
            span["Name"]: (
                span["SpanContext"]["TraceID"],
                names.get(span["Parent"]["SpanID"], span["Parent"]["SpanID"]),
                span["SpanKind"],
                span["InstrumentationScope"]["Name"],
                {it["Key"]: it["Key"] == "network.peer.port" or it["Value"] for it in span["Attributes"] or []},
            )
            for span in spans
        }

    tracing = observability(tracing={"protocol": "stdout"})
    go, ours = both(scenario, CONTAINER_CONCURRENCY="1", OTEL_BSP_SCHEDULE_DELAY="10", **tracing)
    assert ours == go


@pytest.mark.parametrize("template", [None, *TEMPLATES])
def test_request_logs_are_the_same(template):
    def scenario(pod):
        traffic(pod)
        return sorted(re.sub(r'127.0.0.1:\d+|"latency": "[\d.e-]+s"', "_", line) for line in pod.lines(COUNT))

    chosen = {"requestLogTemplate": template} if template else {}
    go, ours = both(scenario, **observability(enableRequestLog=True, **chosen))
    assert ours == go and not any(line.startswith("Invalid") for line in go)


def test_intended_difference_an_apostrophe_is_escaped_for_json():
    def scenario(pod):
        pod.ask(request("/it's"))
        return pod.lines(1)

    log = observability(enableRequestLog=True, requestLogTemplate="{{js .Request.RequestURI}}")
    assert both(scenario, **log) == ([r"/it\'s"], [r"/it\u0027s"])


def test_intended_difference_tunnels_and_disguised_requests_are_logged_truly():
    def scenario(pod):
        pod.ask(request("/disguised", "K-Network-Probe: queue"))
        pod.app.reply = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        assert pod.ask(request("/tunnel", "Connection: Upgrade", "Upgrade: websocket")).status == 101
        return support.wait_for("the tunnel's line", lambda: "/tunnel" in (it := pod.lines(1))[-1] and it)

    log = observability(enableRequestLog=True, requestLogTemplate="{{.Request.RequestURI}} {{.Response.Code}}")
    assert both(scenario, **log) == (["/tunnel 200"], ["/disguised 200", "/tunnel 101"])
