"""The request log and the process log, read by a strict JSON parser."""

import json
import os
import re
from datetime import datetime

import pytest

import support
from peers.helpers import HEALTH_CHECK, get, observability, output_lines, own_metric, send, status_of, stop

SINCE_1_21 = (
    '{"httpRequest": {"requestMethod": "{{.Request.Method}}", "requestUrl": "{{js .Request.RequestURI}}", '
    '"requestSize": "{{.Request.ContentLength}}", "status": {{.Response.Code}}, "responseSize": "{{.Response.Size}}", '
    '"userAgent": "{{js .Request.UserAgent}}", "remoteIp": "{{js .Request.RemoteAddr}}", '
    '"serverIp": "{{.Revision.PodIP}}", "referer": "{{js .Request.Referer}}", "latency": "{{.Response.Latency}}s", '
    '"protocol": "{{.Request.Proto}}"}, "traceId": "{{.TraceID}}"}'
)
IN_1_20 = SINCE_1_21.replace("{{.TraceID}}", '{{index .Request.Header "X-B3-Traceid"}}')
TEXTS = ["it's", 'a"b', "a\\", "\\'", "\\\\'\\u0027", "<a&b=c>", "a\tb", "{{.}}", "ü\u2028\u0085!", "😀", "\U000e0001"]
QUICK_EXIT = ("--drain-quiet-period", "0")


def logging(template: str, probes: bool = False) -> dict[str, str]:
    return observability(enableRequestLog=True, requestLogTemplate=template, enableProbeRequestLog=probes)


@pytest.mark.parametrize("template", [IN_1_20, SINCE_1_21], ids=["1.20", "1.21 to 1.23"])
@pytest.mark.parametrize("text", [text.encode() for text in TEXTS] + [b"\xff\xc3("], ids=repr)
def test_the_default_templates_give_json_that_holds_the_clients_text(tmp_path, app, template, text):
    target = b"/a'b\\\"?c='&d=%0a\\"
    with support.sidecar(tmp_path, app.port, **logging(template)) as proxy:
        headers = [b"%s: %s" % (name, text) for name in (b"User-Agent", b"Referer", b"X-B3-Traceid")]
        status_of(send(proxy, target, *headers, method=b"A'&"))
        status_of(send(proxy, b"/", b"Traceparent: 00-%s-01" % text))
        entry, _ = (json.loads(line)["httpRequest"] for line in output_lines(proxy, 2))
    assert entry["userAgent"] == entry["referer"] == text.decode(errors="replace")
    assert (entry["requestMethod"], entry["status"], entry["serverIp"]) == ("A'&", 501, "10.244.0.16")
    assert entry["requestUrl"] in (target.decode(), "/a'b%5C%22?c='&d=%0a\\")
    assert re.fullmatch(r"[\d.e-]+s", entry["latency"])


def test_a_template_can_read_headers_and_the_revision(tmp_path, app):
    template = (
        '{{.Request.Header.Get "x-a"}}|{{.Request.Header.Get "No"}}|{{index .Request.Header "X-A"}}|'
        '{{if eq .Response.Code 200}}{{.Request.URL.Path | printf "%q"}}{{end}}|{{.Revision.Name}}|{{.TraceID}}'
    )
    with support.sidecar(tmp_path, app.port, **logging(template)) as proxy:
        status_of(send(proxy, b"/a%20b", b"X-A: 1", b"X-A: 2", b"X-B3-Traceid: abc"))
        assert output_lines(proxy, 1) == ['1||[1 2]|"/a b"|hello-00001|abc']


@pytest.mark.parametrize("template", ["{{", "{{if .TraceID}}", "{{end}}", '{{"open}}', "{{unknown .TraceID}}"])
def test_a_template_that_does_not_parse_gives_one_error_and_no_log(tmp_path, app, template):
    with support.sidecar(tmp_path, app.port, *QUICK_EXIT, **logging(template)) as proxy:
        assert get(proxy)[0] == 200
        stop(proxy)
    [error] = [line for line in map(json.loads, proxy.stderr().splitlines()) if line["severity"] == "ERROR"]
    assert "template" in error["message"] and proxy.stdout() == ""


def test_a_template_that_fails_on_a_request_says_so(tmp_path, app):
    with support.sidecar(tmp_path, app.port, **logging("{{.Request.Missing}}")) as proxy:
        assert get(proxy, "/p")[0] == 200
        [line] = output_lines(proxy, 1)
    assert re.fullmatch(r"Invalid request log template: method: GET, response code: 200, latency: \S+, url: /p", line)


@pytest.mark.parametrize(("probes", "expected"), [(False, ["/disguised"]), (True, ["/check", "/disguised"])])
def test_answered_probes_are_logged_on_request_and_forwarded_ones_always(tmp_path, app, probes, expected):
    with support.sidecar(tmp_path, app.port, *QUICK_EXIT, **logging("{{.Request.RequestURI}}", probes)) as proxy:
        get(proxy, "/check", HEALTH_CHECK)
        get(proxy, "/disguised", {"K-Network-Probe": "queue", "K-Kubelet-Probe": "1"})
        stop(proxy)
    assert proxy.stdout().split() == expected


def test_a_timeout_is_logged_as_504(tmp_path, app):
    with support.sidecar(tmp_path, app.port, "--timeout", "100ms", **logging("{{.Response.Code}}")) as proxy:
        assert get(proxy, "/hold")[0] == 504
        assert output_lines(proxy, 1) == ["504"]


def test_a_client_that_left_is_logged_as_499(tmp_path, app):
    with support.sidecar(tmp_path, app.port, **logging("{{.Response.Code}}")) as proxy:
        with send(proxy, b"/hold"):
            assert app.held.acquire(timeout=60)
        assert output_lines(proxy, 1) == ["499"]


def test_a_blocked_stdout_drops_and_counts_and_stops_neither_requests_nor_the_exit(tmp_path, app):
    os.mkfifo(tmp_path / "stdout.log")
    with (
        open(os.open(tmp_path / "stdout.log", os.O_RDONLY | os.O_NONBLOCK), "rb"),
        support.sidecar(tmp_path, app.port, *QUICK_EXIT, **logging(SINCE_1_21)) as proxy,
    ):
        for _ in range(100):
            assert get(proxy, headers={"User-Agent": "a" * 40_000})[0] == 200
        assert own_metric(proxy, "anteroom_dropped_total", kind="request_log") > 0
        stop(proxy)


@pytest.mark.parametrize(
    ("level", "expected"),
    [("", {"INFO", "WARNING", "ERROR"}), ("odd", {"INFO", "WARNING", "ERROR"}), ("warn", {"WARNING", "ERROR"})]
    + [("error", {"ERROR"}), ("fatal", set())],
)
def test_the_process_log_has_knatives_shape_and_levels(tmp_path, app, level, expected):
    faults = observability(runtime={"profiling": "enabled"}, enableRequestLog=True, requestLogTemplate="{{")
    with support.sidecar(tmp_path, app.port, *QUICK_EXIT, SERVING_LOGGING_LEVEL=level, **faults) as proxy:
        stop(proxy)
    lines = [json.loads(line) for line in proxy.stderr().splitlines()]
    assert {line["severity"] for line in lines} == expected and proxy.stdout() == ""
    constants = {"logger": "queueproxy", "knative.dev/key": "default/hello-00001", "knative.dev/pod": "hello-pod"}
    for line in lines:
        assert constants.items() <= line.items() and line["message"] and line["caller"]
        assert datetime.fromisoformat(line["timestamp"]).tzname() == "UTC"


def test_a_zap_configuration_moves_and_reshapes_the_log(tmp_path, app):
    encoder = {"timeKey": "ts", "levelKey": "level", "messageKey": "msg", "levelEncoder": "", "timeEncoder": "iso8601"}
    zap = {"level": "info", "outputPaths": ["stdout"], "encoding": "json", "encoderConfig": encoder}
    with support.sidecar(tmp_path, app.port, SERVING_LOGGING_CONFIG=json.dumps(zap)) as proxy:
        line = json.loads(output_lines(proxy, 1)[0])
    assert line["level"] == "info" and line["msg"] and re.fullmatch(r".*:\d\d\.\d{3}Z", line["ts"])
    assert proxy.stderr() == ""


def test_a_malformed_zap_configuration_only_warns(tmp_path, app):
    with support.sidecar(tmp_path, app.port, SERVING_LOGGING_CONFIG="{") as proxy:
        assert get(proxy)[0] == 200
    first = json.loads(proxy.stderr().splitlines()[0])
    assert first["severity"] == "WARNING" and "SERVING_LOGGING_CONFIG" in first["message"]
