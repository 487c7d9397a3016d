"""Port 9091, read by promtool and by Prometheus."""

import json
import subprocess
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

import support
from peers.helpers import Series, get, observability, own_metric, parse_metrics, send, status_of, tool

ON = observability(requestMetrics={"protocol": "prometheus"})


def checked_scrape(proxy: support.Proxy, requests: int) -> list[Series]:
    def text() -> str | None:
        text = get(proxy, "/metrics", port=9091)[1].decode()
        counts = [
            value for name, _, value in parse_metrics(text) if name == "http_server_request_duration_seconds_count"
        ]
        return text if sum(counts) == requests else None

    complete = support.wait_for(f"{requests} requests in the metrics", text)
    verdict = tool("promtool", "check", "metrics", stdin=complete)
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr
    series = parse_metrics(complete)
    assert len({(name, *labels.items()) for name, labels, _ in series}) == len(series), "a series is repeated"
    return series


@contextmanager
def prometheus(folder: Path, target: str) -> Iterator[str]:
    address, config = f"127.0.0.1:{support.free_port()}", folder / "prometheus.yml"
    job = {"job_name": "pod", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    config.write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags, "--log.level=warn"]) as process:
        try:
            yield address
        finally:
            process.kill()


def query(address: str, expression: str) -> list[tuple[dict[str, str], float]]:
    url = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
    with urllib.request.urlopen(url, timeout=60) as response:
        return [(row["metric"], float(row["value"][1])) for row in json.load(response)["data"]["result"]]


def test_prometheus_answers_a_dashboards_queries(tmp_path, app):
    with support.sidecar(tmp_path, app.port, CONTAINER_CONCURRENCY="1", **ON) as proxy:
        for status in (200, 200, 500):
            get(proxy, f"/status/{status}", {"Knative-Serving-Tag": "blue"})
        checked_scrape(proxy, 3)
        with prometheus(tmp_path, f"{proxy.ip}:9091") as address:
            support.wait_for("a scrape", lambda: query(address, "up == 1"))
            by_revision = """sum by (kn_revision_name, kn_route_tag) (
                http_server_request_duration_seconds_count{http_response_status_code="200"}
                * on (instance) group_left (kn_revision_name) target_info)"""
            assert query(address, by_revision) == [({"kn_revision_name": "hello-00001", "kn_route_tag": "blue"}, 2)]
            median = "histogram_quantile(0.5, sum by (le) (kn_serving_invocation_duration_seconds_bucket))"
            assert query(address, median)[0][1] > 0
            assert query(address, 'sum(anteroom_requests_total{outcome="proxied"})') == [({}, 3)]
            assert query(address, "sum(kn_serving_queue_depth)") == [({}, 0)]


def test_the_queue_depth_is_read_when_scraped(tmp_path, app):
    with support.sidecar(tmp_path, app.port, CONTAINER_CONCURRENCY="1", **ON) as proxy:
        clients = [send(proxy, b"/hold") for _ in range(3)]
        support.wait_for("a slot taken", lambda: own_metric(proxy, "anteroom_requests_in_flight") == 1)
        support.wait_for("two waiters", lambda: own_metric(proxy, "anteroom_queue_length") == 2)
        assert [value for name, _, value in checked_scrape(proxy, 0) if name == "kn_serving_queue_depth"] == [3]
        app.release.set()
        assert [status_of(client) for client in clients] == [200] * 3


@pytest.mark.parametrize("header", ["Host", "Knative-Serving-Tag"])
def test_labels_that_clients_choose_are_bounded_and_no_request_is_lost(tmp_path, app, header):
    with support.sidecar(tmp_path, app.port, **ON) as proxy:
        for number in range(300):
            assert get(proxy, headers={header: f"n{number}"})[0] == 200
        series = checked_scrape(proxy, 300)
    groups = [labels for name, labels, _ in series if name == "http_server_request_duration_seconds_count"]
    assert len(groups) == 65
    assert sum(labels["server_address"] == labels["kn_route_tag"] == "_OTHER" for labels in groups) == 1


def test_a_clients_text_stays_inside_its_label(tmp_path, app):
    tags = [b'a"} 1', b"back\\slash\\", b"\xff", b"\xfe", "ü".encode(), b"t" * 5000]
    with support.sidecar(tmp_path, app.port, **ON) as proxy:
        for tag in tags:
            assert status_of(send(proxy, b"/", b"Knative-Serving-Tag: " + tag)) == 200
        status_of(send(proxy, b"/", method=b"INVENTED"))
        series = checked_scrape(proxy, len(tags) + 1)
    found = {labels.get("kn_route_tag") for _, labels, _ in series}
    assert found == {None, r"a\"} 1", r"back\\slash\\", "\ufffd", "ü", "_OTHER", "kn:disabled"}
    assert {labels.get("http_request_method") for _, labels, _ in series} == {None, "GET", "_OTHER"}


def test_the_port_is_closed_unless_asked_for(tmp_path, app):
    with support.sidecar(tmp_path, app.port) as proxy, pytest.raises(ConnectionRefusedError):
        get(proxy, "/metrics", port=9091)
