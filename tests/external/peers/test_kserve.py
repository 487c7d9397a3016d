"""Knative 1.14 to 1.18, as KServe installs it, with the port for merged metrics and the agent in front of the model."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import support
from peers.helpers import App, get, output_lines, own_metric, parse_metrics, running, tool

REVISION = {"service_name": "hello", "configuration_name": "hello", "revision_name": "hello-00001"}
MODEL = b"""# HELP tokens_total Tokens.
# TYPE tokens_total counter
tokens_total{model="a \\"b\\""} 7
untyped_series 3
this line is broken
"""


@contextmanager
def model_metrics(body: bytes, ends: bool = True) -> Iterator[int]:
    """Without `ends`, it sends the body and then keeps the connection open."""
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            with suppress(ConnectionError):
                self.wfile.write(b"HTTP/1.1 %d X\r\n\r\n" % (200 if self.path == "/v2/metrics" else 404) + body)
            if not ends:
                done.wait()

    port = support.free_port()
    with running(ThreadingHTTPServer(("127.0.0.1", port), Handler)):
        try:
            yield port
        finally:
            done.set()


@contextmanager
def merging(folder: Path, app: App, model_port: int, **overrides: str) -> Iterator[support.Proxy]:
    variables = support.older_environment(
        AGGREGATE_PROMETHEUS_METRICS_PORT="9088",
        KSERVE_CONTAINER_PROMETHEUS_METRICS_PORT=str(model_port),
        KSERVE_CONTAINER_PROMETHEUS_METRICS_PATH="/v2/metrics",
    )
    with support.sidecar(folder, app.port, **variables | overrides) as proxy:
        assert get(proxy)[0] == 200
        yield proxy


def merged(proxy: support.Proxy, **headers: str) -> dict[str, tuple[dict[str, str], float]]:
    status, body = get(proxy, "/metrics", headers, port=9088)
    assert status == 200
    # Exit code 3 is advice on names. 1 is text that Prometheus cannot parse.
    assert tool("promtool", "check", "metrics", stdin=body.decode()).returncode in (0, 3)
    return {name: (labels, value) for name, labels, value in parse_metrics(body.decode())}


def test_the_older_releases_get_their_metrics_and_request_log_with_no_setting(tmp_path, app):
    log = {"SERVING_ENABLE_REQUEST_LOG": "true", "SERVING_REQUEST_LOG_TEMPLATE": "{{.Response.Code}} {{.Revision.Name}}"}
    variables = support.older_environment(**log, CONTAINER_CONCURRENCY="2", TRACING_CONFIG_BACKEND="zipkin")
    with support.sidecar(tmp_path, app.port, **variables) as proxy:
        sent = {"knative-serving-tag": "blue", "x-b3-traceid": "abc", "traceparent": "anything"}
        assert sent.items() <= json.loads(get(proxy, "/status/201", sent)[1]).items()
        assert output_lines(proxy, 1) == ["201 hello-00001"]
        found = parse_metrics(get(proxy, "/metrics", port=9091)[1].decode())
    pod = REVISION | {"namespace_name": "default", "pod_name": "hello-pod", "container_name": "queue-proxy"}
    answered = pod | {"response_code": "201", "response_code_class": "2xx"}
    for series in [
        ("revision_request_count", answered | {"route_tag": "blue"}, 1),
        ("revision_request_latencies_bucket", answered | {"route_tag": "blue", "le": "100000"}, 1),
        ("revision_app_request_count", answered, 1),
        ("revision_app_request_latencies_count", answered, 1),
        ("revision_queue_depth", pod, 0),
    ]:
        assert series in found


def test_both_sides_are_served_together_and_the_models_series_get_the_labels(tmp_path, app):
    with model_metrics(MODEL) as port, merging(tmp_path, app, port) as proxy:
        found = merged(proxy, Accept="application/openmetrics-text")
    assert found["tokens_total"] == (REVISION | {"model": 'a \\"b\\"'}, 7)
    assert found["untyped_series"] == (REVISION, 3)
    assert found["revision_request_count"][1] == 1


def test_either_side_is_served_without_the_other(tmp_path, app):
    with merging(tmp_path, app, support.free_port()) as proxy:
        assert "revision_request_count" in merged(proxy)
    with model_metrics(MODEL) as port, merging(tmp_path, app, port, SERVING_REQUEST_METRICS_BACKEND="none") as proxy:
        assert "tokens_total" in merged(proxy)


def test_a_model_that_hangs_gives_the_whole_lines_that_it_sent_in_time(tmp_path, app):
    with model_metrics(MODEL + b"cut_series 12", ends=False) as port, merging(tmp_path, app, port) as proxy:
        found = merged(proxy, **{"X-Prometheus-Scrape-Timeout-Seconds": "2"})
    assert {"revision_request_count", "tokens_total"} <= found.keys() and "cut_series" not in found


def test_a_model_that_floods_is_cut_off(tmp_path, app):
    line = b'flood{padding="%s"} 1\n' % (b"x" * 1000)
    with model_metrics(line * 50_000, ends=False) as port, merging(tmp_path, app, port) as proxy:
        status, body = get(proxy, "/metrics", port=9088)
    assert status == 200 and b"revision_request_count" in body and 7 << 20 < len(body) < 9 << 20


def test_behind_the_agent_health_follows_the_model(tmp_path):
    port = support.free_port()
    probe = json.dumps({"tcpSocket": {"port": port, "host": "127.0.0.1"}, "successThreshold": 1})
    with running(App(9081)), support.sidecar(tmp_path, 9081, SERVING_READINESS_PROBE=probe) as proxy:
        with running(App(port)):
            assert get(proxy)[0] == 200
        assert get(proxy, "/status/502")[0] == 502
        support.wait_for("the model to be missed", lambda: proxy.condition("ContainerHealthy").get("reason") == "Unreachable")
        held = threading.Thread(target=get, args=[proxy])
        held.start()
        support.wait_for("a held request", lambda: own_metric(proxy, "anteroom_queue_length") == 1)
        with running(App(port)):
            held.join()
        support.wait_for("its answer", lambda: own_metric(proxy, "anteroom_responses_total", **{"class": "2xx"}) == 2)
