"""The metrics and the request log of Knative 1.14 to 1.18. Started by test_differential.py."""

import re

import pytest

import support
from differential.compare_telemetry import COUNT, TEMPLATES, Table, traffic
from differential.sidecars import Pod, both
from differential.wire import request
from peers.helpers import parse_metrics


def series(pod: Pod, count: int) -> Table:
    def scrape() -> Table | None:
        found = [it for it in parse_metrics(pod.ask(request("/metrics"), 9091).body) if re.match("revision_(?!go_)", it[0])]
        totals = {sum(value for name, _, value in found if name == it) for it in ("revision_request_count", "revision_request_latencies_count")}
        # To Prometheus, an empty label is no label.
        table = {(name, frozenset(it for it in labels.items() if it[1])): value for name, labels, value in found}
        return table if totals == {count} else None

    return support.wait_for(f"{count} requests in the metrics", scrape)


@pytest.mark.parametrize("variables", [{"CONTAINER_CONCURRENCY": "1"}, {"SERVING_SERVICE": ""}])
def test_metric_series_are_the_same(variables):
    def scenario(pod):
        traffic(pod)
        pod.app.reply = "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
        pod.ask(request())
        varies = "latencies_bucket|latencies_sum|queue_depth"
        return {key: re.search(varies, key[0]) is not None or it for key, it in series(pod, COUNT + 1).items()}

    go, ours = both(scenario, **support.older_environment(**variables))
    assert ours == go and len(go) > 100


@pytest.mark.parametrize("probes", ["true", "false"])
def test_the_request_log_is_the_same(probes):
    def scenario(pod):
        traffic(pod)
        return sorted(pod.lines(COUNT + (probes == "true")))

    log = {"SERVING_ENABLE_REQUEST_LOG": "true", "SERVING_ENABLE_PROBE_REQUEST_LOG": probes}
    template = f' {TEMPLATES[0]} {TEMPLATES[-1]} {{{{index .Request.Header "X-B3-Traceid"}}}}'
    go, ours = both(scenario, **support.older_environment(**log, SERVING_REQUEST_LOG_TEMPLATE=template))
    assert ours == go
