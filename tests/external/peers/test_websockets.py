"""The websockets library on both sides of the sidecar."""

import threading
from collections.abc import Iterator

import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import ClientConnection, connect
from websockets.sync.server import ServerConnection, serve
from websockets.typing import Subprotocol

import support
from peers.helpers import observability, output_lines, own_metric


def echo(connection: ServerConnection) -> None:
    for message in connection:
        if message == "leave":
            connection.close(4001, "as asked")
        else:
            connection.send(message)


@pytest.fixture
def port() -> Iterator[int]:
    port = support.free_port()
    with serve(echo, "127.0.0.1", port, subprotocols=[Subprotocol("chat")], max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield port


def dial(proxy: support.Proxy, protocol: str = "chat") -> ClientConnection:
    return connect(f"ws://{proxy.ip}:{proxy.port}/", subprotocols=[Subprotocol(protocol)], max_size=None, proxy=None)


def test_messages_pings_extensions_and_the_close_code_pass(tmp_path, port):
    with support.sidecar(tmp_path, port) as proxy, dial(proxy) as socket:
        assert socket.subprotocol == "chat"
        assert "permessage-deflate" in socket.response.headers["Sec-WebSocket-Extensions"]
        for message in ["grüß", b"", bytes(range(256)) * 20_000]:
            socket.send(message)
            assert socket.recv(60) == message
        socket.send(["in ", "pieces"])
        assert socket.recv(60) == "in pieces"
        assert socket.ping().wait(60)
        socket.send("leave")
        with pytest.raises(ConnectionClosedError):
            socket.recv(60)
        assert (socket.close_code, socket.close_reason) == (4001, "as asked")


def test_a_refused_handshake_is_the_apps_own_answer(tmp_path, port):
    with support.sidecar(tmp_path, port) as proxy, pytest.raises(InvalidStatus) as refused, dial(proxy, "other"):
        pass
    assert refused.value.response.status_code == 400
    assert "Proxy-Status" not in refused.value.response.headers


def test_a_websocket_holds_its_slot_until_it_closes_and_is_logged_as_101(tmp_path, port):
    log = observability(enableRequestLog=True, requestLogTemplate="{{.Response.Code}}")
    with support.sidecar(tmp_path, port, CONTAINER_CONCURRENCY="1", **log) as proxy:
        with dial(proxy):
            assert own_metric(proxy, "anteroom_requests_in_flight") == 1
            assert proxy.stdout() == ""
        assert output_lines(proxy, 1) == ["101"]
        support.wait_for("a free slot", lambda: own_metric(proxy, "anteroom_requests_in_flight") == 0)
