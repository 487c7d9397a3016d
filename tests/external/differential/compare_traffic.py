"""Requests, responses, probes, the breaker and timeouts. Started by test_differential.py."""

import select
import json
import select
import string
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

import support
from differential.sidecars import IS_OLDER, APP_PORT, Pod, both
from differential.wire import OK, Message, ask_http2, receive, request, send

Outcome = tuple[Message, Message | None]
Action = Callable[[Pod], Message]
Aspect = Callable[[Message, Message | None], Any]
CHECK = ("User-Agent: kube-probe/1.34", "K-Network-Probe: queue")
CHUNKED, CHUNKS = "Transfer-Encoding: chunked", "3\r\nabc\r\n0\r\n\r\n"
TRAILED = "3\r\nabc\r\n0\r\nX-T: 1\r\n\r\n"


def raw(text: str, reply: str = OK, port: int = 8012) -> Action:
    def action(pod: Pod) -> Message:
        pod.app.reply = reply
        return pod.ask(text, port)

    return action


def http1(target: str = "/", *headers: str, **parts: str) -> Action:
    return raw(request(target, *headers, **parts))


def http2(target: str = "/", *headers: str, **parts: str) -> Action:
    return lambda pod: ask_http2(pod.address, target, *headers, **parts)


def post(headers: str, body: str) -> Action:
    return http1("/", headers, method="POST", body=body)


def response(headers: str = "X-A: 1", body: str = "ok", status: str = "200 OK", sized: bool = True) -> str:
    length = f"Content-Length: {len(body)}\r\n" if sized else ""
    return f"HTTP/1.1 {status}\r\nContent-Type: a/b\r\n{headers}\r\n{length}\r\n{body}"


def replying(reply: str, *headers: str) -> Action:
    return raw(request("/", *headers), reply)


def status(answer: Message, seen: Message | None) -> int:
    return answer.status


def target(answer: Message, seen: Message | None) -> str | None:
    if seen is None:
        return None
    return seen.headers[":path"][0] if seen.start == "HTTP/2" else seen.start.split(" ")[1]


def at_app(name: str) -> Aspect:
    return lambda answer, seen: seen.headers.get(name) if seen else "not forwarded"


def at_client(name: str) -> Aspect:
    return lambda answer, seen: answer.headers.get(name)


SAME_TARGETS = [
    *["/a%2Fb//c/../d", "//a", "/%00", "/%c3%A9", "/?", "/??", "/a?b;c=%zz", "/?\xc3\xa9", "/" + "a" * 60_000],
    *[f"/a{character}b" for character in "!$&'()*+,-.:;=@[]_~"],
    *[f"/?a{character}b" for character in string.punctuation if character not in '"#<>'],
]
SAME_HEADERS = [
    *["x-lower_case: 1", "X-A: 1\r\nX-B: 2\r\nx-a: 3", "X-Empty:", "X-T:\ta\tb\t", "X-U: \xff\xc3\xa9", "X.y~z: 1"],
    *["Cookie: a=1\r\nCookie: b=2", "Cookie: " + "a" * 60_000, "\r\n".join(f"X-{n}: 1" for n in range(200))],
    *["Connection: close", "Connection: x-a\r\nX-A: 1", "Connection: host", "TE: gzip, trailers", "TE: gzip"],
    "Keep-Alive: 1\r\nProxy-Connection: a\r\nProxy-Authorization: a\r\nProxy-Authenticate: a",
    *["Upgrade: websocket", "Connection: upgrade\r\nUpgrade: websocket", "Accept-Encoding: gzip", "User-Agent: a"],
    *[
        "K-Original-Host: o.test:81",
        "K-Original-Host:",
        "Expect:",
        "K-Network-Probe: queue",
        "K-Proxy-Request: activator",
    ],
    "Knative-Serving-Revision: a\r\nKnative-Serving-Namespace: b\r\nKnative-Serving-Tag: t\r\nK-Passthrough-Lb: true",
    *["X-Forwarded-For: 1.2.3.4", "X-Forwarded-For:", "X-Forwarded-For: unknown", "X-Forwarded-Proto: https"],
    "X-Forwarded-For: 1.2.3.4, 2001:db8::1,5.6.7.8\r\nX-Forwarded-Host: h.test\r\nX-Forwarded-Proto: https",
    *["Forwarded:\r\nX-Forwarded-Proto: https", "Forwarded: for=x\r\nX-Forwarded-For: 1.2.3.4"],
    "Traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01\r\nX-B3-Traceid: a",
]
PROBES = [
    *["K-Network-Probe: probe", "K-Network-Probe: probe\r\nK-Network-Hash: override", "User-Agent: Kube-probe/1"],
    *["User-Agent: kube-probe/1", "User-Agent: kube-probe/1\r\nK-Network-Probe: Queue"],
    "User-Agent: kube-probe/1\r\nK-Network-Probe: probe\r\nK-Network-Hash: x",
    "User-Agent: Knative-Autoscaling-Probe\r\nK-Network-Probe: activator",
    "User-Agent: Knative-Ingress-Probe\r\nK-Network-Probe: probe\r\nK-Network-Hash: x",
]
SAME_REPLIES = [
    response("Set-Cookie: a\r\nSet-Cookie: b\r\nx-lower_case: 1\r\nETag: a\r\nX-Empty:\r\nX-U: \xff"),
    response("Connection: x-a\r\nX-A: 1\r\nKeep-Alive: 1\r\nUpgrade: h2\r\nProxy-Authenticate: a"),
    *[response("Content-Encoding: gzip"), response("Content-Length: 2"), response("X-Big: " + "a" * 100_000)],
    *[response(sized=False), response().replace("HTTP/1.1", "HTTP/1.0"), response().replace("\r\n", "\n")],
    *[response(CHUNKED, CHUNKS, sized=False), response(CHUNKED, CHUNKS), response(body="", status="204 No Content")],
    response("X-A: folded\r\n line"),
    response(status="503 Service Unavailable"),
]
# Everything that the client and the app see is equal.
SAME: dict[str, Action] = {
    "odd query": http1('/?q={"a":1}<>#\xff'),
    **{f"target {it}": http1(it) for it in [*SAME_TARGETS, "*", "http://o.test/p?q", "http://u:p@o.test"]},
    **{f"h2 target {it}": http2(it) for it in SAME_TARGETS},
    **{f"header {it}": http1("/", it) for it in SAME_HEADERS + PROBES},
    **{f"host {it}": http1(host=it) for it in ["H.Test:", "[::1]:80", "a_b"]},
    **{f"method {it}": http1(method=it) for it in "HEAD POST PUT PATCH DELETE OPTIONS TRACE get M-SEARCH".split()},
    **{f"reply {number}": replying(it) for number, it in enumerate(SAME_REPLIES)},
    "OPTIONS *": http1("*", method="OPTIONS"),
    "HTTP/1.0": raw("GET / HTTP/1.0\r\n\r\n"),
    "bare newlines": raw("GET / HTTP/1.1\nHost: a\n\n"),
    "sized body": post("Content-Length: 3", "abc"),
    "repeated length": post("Content-Length: 3\r\nContent-Length: 3", "abc"),
    "chunks": post(CHUNKED, "3;x=y\r\nabc\r\n0\r\n\r\n"),
    "GET with chunks": http1("/", CHUNKED, body=CHUNKS),
    "space in a reply's header name": replying(response("X Y: a")),
    "announced trailers": replying(response(f"{CHUNKED}\r\nTrailer: X-T", TRAILED, sized=False), "TE: trailers"),
    "h2 body and trailers": http2("/", "te: trailers", method="POST", body="abc"),
    "h2 headers": http2("/", "k-original-host: o.test", "x-forwarded-for: 1.2.3.4", "knative-serving-revision: a"),
    **{f"port {port}": raw(request("/other"), port=port) for port in (8022, 9090)},
}
# Both refuse, each in its own words.
REFUSED: dict[str, tuple[int, Action]] = {
    **{f"target {it!r}": (400, http1(it)) for it in ["/%", "/%zz", "a", "/a b", "/\0", "/?\t", "/\x7f"]},
    **{f"header {it!r}": (400, http1("/", it)) for it in ["X: \x01", "X : a", "X Y: a", ": a", "x", "Host: two"]},
    **{f"host {it!r}": (400, http1(host=it)) for it in ["a b", "a/b", "u@h", 'a"b', "h\xc3\xa9"]},
    **{f"length {it}": (400, post(f"Content-Length: {it}", "abcd")) for it in ["+3", "3, 3", "3\r\nContent-Length: 4"]},
    **{f"reply {it!r}": (502, replying(response(it))) for it in ["Content-Length 3", "Content-Length: 3"]},
    "no host": (400, raw("GET / HTTP/1.1\r\n\r\n")),
    "unknown expectation": (417, http1("/", "Expect: x")),
    "unknown coding": (501, post("Transfer-Encoding: gzip, chunked", CHUNKS)),
    "no reply": (502, replying("")),
    "unasked switch": (502, replying(response("Connection: upgrade\r\nUpgrade: x", "", "101 Switching", sized=False))),
}
# What differs, then the Go sidecar's value and ours. docs/knative.md has the reasons.
INTENDED: dict[str, tuple[Action, Aspect, Any, Any]] = {
    "status after 100": (replying("HTTP/1.1 100 Continue\r\n\r\n" + response(status="500 X")), status, 200, 500),
    "103": (
        replying("HTTP/1.1 103 Early Hints\r\n\r\n" + response(status="404 X")),
        lambda answer, _: (answer.interim, answer.status),
        ([103], 200),
        ([103], 404),
    ),
    "reason phrase": (replying(response(status="200 Fine")), lambda it, _: it.start[9:], "200 OK", "200 Fine"),
    "no content type": (
        replying("HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>"),
        at_client("Content-Type"),
        ["text/html; charset=utf-8"],
        None,
    ),
    "content type of a 304": (replying(response(body="", status="304 X")), at_client("Content-Type"), None, ["a/b"]),
    "unannounced trailers": (
        replying(response(CHUNKED, TRAILED, sized=False), "TE: trailers"),
        lambda answer, _: answer.trailers,
        {"X-T": ["1"]},
        {},
    ),
    "trailers without TE": (
        replying(response(f"{CHUNKED}\r\nTrailer: X-T", TRAILED, sized=False)),
        lambda answer, _: answer.trailers,
        {"X-T": ["1"]},
        {},
    ),
    "request trailers": (
        post(f"{CHUNKED}\r\nTrailer: X-T", TRAILED),
        lambda _, seen: seen is not None and seen.trailers.get("X-T") == ["1"],
        False,
        True,
    ),
    **{f"stray line {it!r} in a reply": (replying(response(it)), status, 502, 200) for it in ["X: \x01", "x"]},
    "space before a reply's colon": (replying(response("X-S : a")), at_client("X-S"), None, ["a"]),
    "odd path": (http1('/"\\^{|}\xc3\xa9'), target, "/%22%5C%5E%7B%7C%7D%C3%A9", '/"\\^{|}\xc3\xa9'),
    **{
        f"odd target {sent}": (http1(sent), target, escaped, sent)
        for sent, escaped in {"/a<b>": "/a%3Cb%3E", "/a`b": "/a%60b", "/a#b": "/a%23b", "/caf\xe9": "/caf%E9"}.items()
    },
    "odd h2 path": (http2("/a<b"), target, "/a%3Cb", None),
    "odd h2 query": (http2('/?a"b'), target, '/?a"b', None),
    "h2 fragment": (http2("/?a#b"), target, "/?a#b", "/?a"),
    "malformed original host": (http1("/", "K-Original-Host: a/b"), status, 200, 400),
    "empty host": (http1(host=""), at_app("Host"), [f"127.0.0.1:{APP_PORT}"], [""]),
    "HTTP/1.2": (raw("GET / HTTP/1.2\r\nHost: a\r\n\r\n"), status, 200, 400),
    "escaped slash": (http1("/a%2F{"), lambda *it: "%2F" in str(target(*it)), False, True),
    "host with a port": (http1("/", "X-Forwarded-Host: h:1"), at_app("Forwarded"), ["host=h:1"], ['host="h:1"']),
    "client with a port": (
        http1("/", "X-Forwarded-For: 1.2.3.4:5"),
        at_app("Forwarded"),
        ['for="[1.2.3.4:5]"'],
        ['for="1.2.3.4:5"'],
    ),
    "two lines of clients": (
        http1("/", "X-Forwarded-For: a", "X-Forwarded-For: b"),
        at_app("Forwarded"),
        ["for=a"],
        ["for=a, for=b"],
    ),
    "K-Kubelet-Probe": (http1("/", "K-Kubelet-Probe: 1", "K-Original-Host: o"), at_app("Host"), ["h.test"], ["o"]),
    "Pragma": (http1("/", "Pragma: no-cache"), at_app("Cache-Control"), ["no-cache"], None),
    "two agents": (http1("/", "User-Agent: a", "User-Agent: b"), at_app("User-Agent"), ["a"], ["a", "b"]),
    "length of 0": (http1("/", "Content-Length: 0", method="DELETE"), at_app("Content-Length"), None, ["0"]),
    "baggage": (http1("/", "Baggage: a = 1"), at_app("Baggage"), ["a = 1" if IS_OLDER else "a=1"], ["a = 1"]),
    "h2 cookies": (http2("/", "cookie: a=1", "cookie: b=2"), at_app("cookie"), ["a=1", "b=2"], ["a=1; b=2"]),
    "CONNECT": (http1("h.test:1", method="CONNECT"), status, 200, 501),
    "folded header": (http1("/", "X-A: a\r\n b"), status, 200, 400),
    "malformed chunk": (post(CHUNKED, "zz\r\n"), status, 502, 400),
    "300 kB head": (http1("/", "Cookie: " + "a" * 300_000), status, 200, 431),
    "600 headers": (http1("/", *[f"X-{number}: 1" for number in range(600)]), status, 200, 431),
    "70 kB target": (http1("/" + "a" * 70_000), lambda answer, _: answer.status == 200, True, False),
    "h2c upgrade": (
        http1("/", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"),
        status,
        101,
        200,
    ),
}


def outcomes(action: Action, **environment: str) -> tuple[Outcome, Outcome]:
    return both(lambda pod: pod.app.sees(lambda: action(pod)), **environment)


def comparable(outcome: Outcome) -> Outcome:
    """Without the clock, and without `Proxy-Status`, which only anteroom sends."""
    answer, seen = outcome
    headers = {name: ["now"] if name.lower() == "date" else values for name, values in answer.headers.items()}
    return replace(answer, headers={name: it for name, it in headers.items() if name != "Proxy-Status"}), seen


def is_ours(answer: Message) -> bool:
    return any(name.lower() == "proxy-status" for name in answer.headers)


@pytest.fixture(scope="module")
def same() -> tuple[dict[str, Outcome], dict[str, Outcome]]:
    return both(lambda pod: {name: pod.app.sees(partial(it, pod)) for name, it in SAME.items()})


@pytest.mark.parametrize("name", SAME, ids=lambda name: name[:50])
def test_same(same, name):
    go, ours = (results[name] for results in same)
    assert go[0].status, "the case shows nothing"
    assert comparable(ours) == comparable(go)
    assert not (ours[1] and is_ours(ours[0])), "an answer of the app's has no Proxy-Status"


@pytest.mark.parametrize("name", REFUSED)
def test_both_refuse_and_only_ours_has_proxy_status(name):
    code, action = REFUSED[name]
    go, ours = outcomes(action)
    assert [(answer.status, is_ours(answer)) for answer, _ in (go, ours)] == [(code, False), (code, True)]
    assert code == 502 or go[1] is ours[1] is None


@pytest.mark.parametrize("name", INTENDED)
def test_intended_difference(name):
    action, aspect, *expected = INTENDED[name]
    assert [aspect(*outcome) for outcome in outcomes(action)] == expected


def test_health_checks_pass_alike():
    activator = ("User-Agent: Knative-Activator-Probe", "K-Network-Probe: queue")
    actions = [http1("/", *CHECK), http1("/healthz", *activator), http2("/", *map(str.lower, CHECK))]
    go, ours = both(lambda pod: [(it.status, it.body) for it in (action(pod) for action in actions)])
    assert go == ours == [(200, "queue")] * 3


def test_intended_difference_a_failed_health_check_gives_the_reason():
    probe = {"tcpSocket": {"host": "127.0.0.1", "port": APP_PORT + 1}, "periodSeconds": 1, "timeoutSeconds": 1}
    go, ours = both(http1("/", *CHECK), SERVING_READINESS_PROBE=json.dumps(probe))
    assert (go.status, go.body, ours.status) == (503, "", 503) and ours.body


def test_intended_difference_http_probes_follow_kubelet():
    headers = [{"name": name, "value": "mine"} for name in ("Host", "User-Agent", "X-A")]
    probe = {
        "httpGet": {
            "path": "ready?a=1",
            "host": "127.0.0.1",
            "port": APP_PORT,
            "scheme": "HTTP",
            "httpHeaders": headers,
        }
    }
    (_, go), (_, ours) = outcomes(http1("/", *CHECK), SERVING_READINESS_PROBE=json.dumps(probe))
    assert go.start == ours.start == "GET /ready?a=1 HTTP/1.1"
    assert [go.headers[it["name"]] for it in headers] == [[f"127.0.0.1:{APP_PORT}"], ["kube-probe//"], ["mine"]]
    assert [ours.headers[it["name"]] for it in headers] == [["mine"]] * 3


def test_probes_fail_alike_while_draining_and_requests_are_served():
    def scenario(pod):
        pod.process.terminate()
        support.wait_for("the drain", lambda: pod.ask(request("/", *CHECK)).status == 503)
        probes = [pod.ask(request("/", *it)) for it in (CHECK, ["K-Network-Probe: probe", "K-Network-Hash: x"])]
        served = pod.ask(request())
        return [(it.status, it.body) for it in [*probes, served]], served.headers.get("Connection")

    expected = [(503, "shutting down\n"), (503, "shutting down\n"), (200, "ok")]
    assert both(scenario) == ((expected, None), (expected, None))


def test_the_breaker_takes_eleven_and_only_the_go_sidecar_lets_a_header_skip_it():
    def scenario(pod):
        clients = [send(pod.address, request("/hold")) for _ in range(12)]
        [first], _, _ = select.select(clients, [], [], 30)
        refusal = comparable((receive(first), None))
        support.wait_for("a request at the app", lambda: pod.app.seen)
        running = len(pod.app.seen)
        check, disguised = pod.ask(request("/", *CHECK)), pod.ask(request("/", "K-Kubelet-Probe: 1"))
        pod.app.release.set()
        return (refusal, running, check.body, [receive(it).status for it in clients if it != first]), disguised.status

    (go, go_disguised), (ours, our_disguised) = both(scenario, CONTAINER_CONCURRENCY="1")
    assert ours == go
    assert (go[0][0].status, go[0][0].body, *go[1:]) == (503, "pending request queue full\n", 1, "queue", [200] * 11)
    assert (go_disguised, our_disguised) == (200, 503)


@pytest.mark.parametrize("kind", ["", "RESPONSE_START_", "IDLE_"])
def test_a_timeout_before_the_head_is_the_same_504(kind):
    go, ours = both(http1("/hold"), **{f"REVISION_{kind}TIMEOUT_SECONDS": "1"})
    assert [(it.status, it.body, it.headers["Content-Type"]) for it in (go, ours)] == [
        (504, "request timeout", ["text/plain; charset=utf-8"])
    ] * 2


@pytest.mark.skipif(not IS_OLDER, reason="since 1.19 the timeout covers the body")
def test_a_response_that_has_begun_outlasts_the_revision_timeout():
    def scenario(pod):
        pod.app.reply = response(CHUNKED, "3\r\nabc\r\n", sized=False)
        with send(pod.address, request("/stall")) as begun:
            received = b""
            while not received.endswith(b"abc\r\n"):
                received += begun.recv(4096)
            # This one began later, so the first is past its timeout too.
            assert pod.ask(request("/hold")).status == 504
            return select.select([begun], [], [], 0)[0]

    assert both(scenario, REVISION_TIMEOUT_SECONDS="1") == ([], [])


@pytest.mark.skipif(IS_OLDER, reason="before 1.19 the timeout ends with the head")
def test_intended_difference_a_timeout_in_a_body_aborts_it():
    action = raw(request("/stall"), response(CHUNKED, "3\r\nabc\r\n", sized=False))
    answers = both(action, REVISION_TIMEOUT_SECONDS="1")
    assert [(it.body, it.whole) for it in answers] == [("abcrequest timeout", True), ("abc", False)]


def test_intended_difference_a_revision_timeout_of_zero_is_off():
    def scenario(pod):
        client = send(pod.address, request("/hold"))
        if pod.is_anteroom:
            support.wait_for("a request at the app", lambda: pod.app.seen)
            pod.app.release.set()
        return receive(client).status

    assert both(scenario, REVISION_TIMEOUT_SECONDS="0") == (504, 200)
