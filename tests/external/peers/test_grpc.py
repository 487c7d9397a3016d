"""grpcio on both sides of the sidecar."""

import json
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

import support
from peers.helpers import HEALTH_CHECK, get, own_metric, tool

STATUS = health_pb2.HealthCheckResponse


@dataclass
class Service:
    port: int
    health: health.HealthServicer
    cancelled: threading.Event


def echo(request: bytes, context: grpc.ServicerContext) -> bytes:
    context.send_initial_metadata([pair for pair in context.invocation_metadata() if pair[0].startswith("x-echo")])
    context.set_trailing_metadata([("x-size", str(len(request)))])
    return request


def fail(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
    yield from request.split()
    context.set_trailing_metadata([("x-detail-bin", b"\0\xff")])
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, "50% übel")


@pytest.fixture
def service() -> Iterator[Service]:
    service = Service(support.free_port(), health.HealthServicer(), threading.Event())

    def chat(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        context.add_callback(service.cancelled.set)
        return (request.upper() for request in requests)

    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Split": grpc.unary_stream_rpc_method_handler(lambda request, _: iter(request.split())),
        "Join": grpc.stream_unary_rpc_method_handler(lambda requests, _: b"".join(requests)),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
        "Fail": grpc.unary_stream_rpc_method_handler(fail),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("test", methods)])
    health_pb2_grpc.add_HealthServicer_to_server(service.health, server)
    server.add_insecure_port(f"127.0.0.1:{service.port}")
    server.start()
    yield service
    server.stop(0).wait()


@pytest.fixture
def proxy(tmp_path: Path, service: Service) -> Iterator[support.Proxy]:
    with support.sidecar(tmp_path, service.port, "--drain-quiet-period", "0", CONTAINER_CONCURRENCY="4") as proxy:
        yield proxy


@pytest.fixture
def channel(proxy: support.Proxy) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(f"{proxy.ip}:{proxy.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def test_a_unary_call_keeps_its_metadata_and_a_message_larger_than_the_window(channel):
    message, metadata = bytes(range(256)) * 12_000, (("x-echo", "1"), ("x-echo", "2"), ("x-echo-bin", b"\0\xff"))
    reply, call = channel.unary_unary("/test/Echo").with_call(message, metadata=metadata, timeout=60)
    assert reply == message
    for name in ("x-echo", "x-echo-bin"):
        assert [pair for pair in call.initial_metadata() if pair[0] == name] == [it for it in metadata if it[0] == name]
    assert dict(call.trailing_metadata()) == {"x-size": str(len(message))}


def test_server_and_client_streams_keep_their_order(channel):
    words = [str(number).encode() for number in range(500)]
    assert list(channel.unary_stream("/test/Split")(b" ".join(words), timeout=60)) == words
    assert channel.stream_unary("/test/Join")(iter(words), timeout=60) == b"".join(words)


def test_a_two_way_stream_answers_each_message_and_outlives_sigterm(proxy, channel):
    outbox = queue.Queue()
    replies = channel.stream_stream("/test/Chat")(iter(outbox.get, None), timeout=60)
    outbox.put(b"before")
    assert next(replies) == b"BEFORE"
    proxy.process.terminate()
    support.wait_for("the drain", lambda: "Draining" in proxy.stderr())
    outbox.put(b"after")
    assert next(replies) == b"AFTER"
    outbox.put(None)
    assert list(replies) == [] and replies.code() == grpc.StatusCode.OK
    assert proxy.process.wait(60) == 0


@pytest.fixture
def echo_port() -> Iterator[int]:
    """A server in a process of its own. One that shares the callers' interpreter takes turns with them, which hides races."""
    port = support.free_port()
    with subprocess.Popen([sys.executable, Path(__file__).with_name("grpc_echo.py"), str(port)]) as server:
        yield port
        server.kill()


def test_a_drain_fails_no_call_of_a_busy_channel_even_when_it_is_asked_to_reconnect(tmp_path, echo_port):
    arguments = ("--drain-quiet-period", "3s")
    with (
        support.sidecar(tmp_path, echo_port, *arguments) as proxy,
        grpc.insecure_channel(f"{proxy.ip}:{proxy.port}", [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(6) as pool,
    ):
        done, message, outcomes = threading.Event(), b"x" * 100_000, []

        def keep_calling():
            while not done.is_set():
                try:
                    assert channel.unary_unary("/test/Echo")(message, timeout=60) == message
                    outcomes.append(grpc.StatusCode.OK)
                except grpc.RpcError as error:
                    outcomes.append(error.code())

        proxy.wait_until_ready()
        grpc.channel_ready_future(channel).result(60)
        callers = [pool.submit(keep_calling) for _ in range(6)]
        try:
            first = support.wait_for("the connection", lambda: outcomes and client_ports(proxy))
            proxy.process.terminate()
            # A call is lost only when it crosses a GOAWAY, so it takes many to show a loss. They may come at any rate.
            before = len(outcomes)
            for more in range(50, 2001, 50):
                support.wait_for("more calls", lambda: len(outcomes) >= before + more)
            support.wait_for("a new connection alone", lambda: (ports := client_ports(proxy)) and not ports & first)
        finally:
            done.set()
        assert [caller.exception() for caller in callers] == [None] * 6
        assert set(outcomes) == {grpc.StatusCode.OK}
        assert proxy.process.wait(60) == 0


def client_ports(proxy: support.Proxy) -> set[str]:
    listed = tool("ss", "-Htn", "state", "established", "src", f"{proxy.ip}:{proxy.port}").stdout
    return {line.split()[-1] for line in listed.splitlines()}


@pytest.mark.parametrize("messages", [[], [b"one", b"two"]], ids=["trailers only", "after messages"])
def test_an_error_arrives_with_its_text_and_trailers(channel, messages):
    replies = channel.unary_stream("/test/Fail")(b" ".join(messages), timeout=60)
    assert [next(replies) for _ in messages] == messages
    with pytest.raises(grpc.RpcError):
        next(replies)
    assert (replies.code(), replies.details()) == (grpc.StatusCode.FAILED_PRECONDITION, "50% übel")
    assert dict(replies.trailing_metadata())["x-detail-bin"] == b"\0\xff"


def test_a_cancelled_call_is_cancelled_at_the_app_and_frees_its_slot(service, proxy, channel):
    outbox = queue.Queue()
    replies = channel.stream_stream("/test/Chat")(iter(outbox.get, None))
    outbox.put(b"a")
    assert next(replies) == b"A"
    replies.cancel()
    assert service.cancelled.wait(60)
    outbox.put(None)
    support.wait_for("a free slot", lambda: own_metric(proxy, "anteroom_requests_in_flight") == 0)


def test_many_calls_on_one_connection_share_the_slots(channel):
    calls = [channel.unary_unary("/test/Echo").future(b"%d" % number, timeout=60) for number in range(40)]
    assert [call.result() for call in calls] == [b"%d" % number for number in range(40)]


def test_the_health_service_decides_readiness(tmp_path, service):
    probe = {"grpc": {"port": service.port, "service": "shop"}, "periodSeconds": 1, "timeoutSeconds": 30}
    with support.sidecar(tmp_path, service.port, SERVING_READINESS_PROBE=json.dumps(probe)) as proxy:
        assert get(proxy, headers=HEALTH_CHECK)[0] == 503
        service.health.set("shop", STATUS.SERVING)
        support.wait_for("a passing check", lambda: get(proxy, headers=HEALTH_CHECK) == (200, b"queue"))
        service.health.set("shop", STATUS.NOT_SERVING)
        status, body = support.wait_for("a failing check", lambda: failed_check(proxy))
        assert status == 503 and b"NOT_SERVING" in body


def failed_check(proxy: support.Proxy) -> tuple[int, bytes] | None:
    answer = get(proxy, headers=HEALTH_CHECK)
    return answer if answer[0] != 200 else None
