"""Crowds that hold little each, under a cap of 128 MiB, which gives a memory budget of 64."""

import re
import resource
import socket
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from contenders import ADMIN, GET, ORIGIN, PAGE, Bench, Figures, Running, ask
from memory import SCRIPTED, clients, peak_mib, scripted

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, SETTINGS = 0, 1, 4
END_HEADERS, ACK = 4, 1
STREAMS_PER_CONNECTION = 250
# Each takes two descriptors, and the proxy lets clients in until seven eighths of its limit are used.
EVENT_STREAMS = min(10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] * 7 // 16 - 100)
# An empty gRPC message.
MESSAGE = bytes(5)
GRPC = b"\x0f\x10\x10application/grpc"


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def serve_streams(connection: socket.socket) -> None:
    """Begins a stream for each request in either protocol, and then says no more. Only `/` gets a whole page."""
    start = connection.recv(4096, socket.MSG_PEEK)
    if start.startswith(b"PRI"):
        threading.Thread(target=serve_grpc, args=[connection], daemon=True).start()
    elif connection.recv(4096).startswith(b"GET / "):
        connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(PAGE), PAGE))
    elif start:
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n")


def serve_grpc(connection: socket.socket) -> None:
    with suppress(OSError), connection.makefile("rb") as frames:
        frames.read(len(PREFACE))
        connection.sendall(frame(SETTINGS, 0, 0) + frame(SETTINGS, ACK, 0))
        while header := frames.read(9):
            frames.read(int.from_bytes(header[:3]))
            if header[3] == HEADERS:
                stream = int.from_bytes(header[5:])
                connection.sendall(frame(HEADERS, END_HEADERS, stream, b"\x88" + GRPC) + frame(DATA, 0, stream, MESSAGE))


def event_streams(proxy: Running, stack: ExitStack) -> None:
    def subscribe(connection: socket.socket) -> None:
        connection.sendall(GET.replace(b"GET /", b"GET /events"))
        answer = b""
        while b"\r\nhi" not in answer:
            answer += connection.recv(4096)
            assert answer.startswith(b"HTTP/1.1 200"), answer

    clients(proxy, stack, EVENT_STREAMS, subscribe)


def grpc_streams(proxy: Running, stack: ExitStack) -> None:
    def call(connection: socket.socket) -> None:
        connection.sendall(PREFACE + frame(SETTINGS, 0, 0))
        for stream in range(1, 2 * STREAMS_PER_CONNECTION, 2):
            connection.sendall(frame(HEADERS, END_HEADERS, stream, b"\x83\x86\x84\x01\x01h" + GRPC) + frame(DATA, 0, stream, MESSAGE))
        with connection.makefile("rb") as frames:
            answers = 0
            while answers < STREAMS_PER_CONNECTION:
                header = frames.read(9)
                payload = frames.read(int.from_bytes(header[:3]))
                assert header[3] != DATA or payload == MESSAGE, payload
                answers += header[3] == DATA

    clients(proxy, stack, 5000 // STREAMS_PER_CONNECTION, call)


def burst(proxy: Running, stack: ExitStack) -> None:
    connections = [stack.enter_context(proxy.connect()) for _ in range(8000)]
    for connection in connections:
        connection.sendall(GET)
    for connection in connections:
        assert (answer := connection.recv(4096)).startswith(b"HTTP/1.1 200"), answer


def counted_mib(proxy: Running) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{proxy.ip}:{ADMIN}/metrics") as page:
        return float(re.findall(rb"^anteroom_memory_reserved_bytes (\S+)", page.read(), re.MULTILINE)[0]) / (1 << 20)


def quiet(bench: Bench) -> Figures:
    """Each case fails unless every request of the crowd, and one more beside it, gets a 200."""
    cases: dict[str, tuple[Callable[[Running, ExitStack], None], int]] = {
        f"{EVENT_STREAMS:,} quiet event streams": (event_streams, SCRIPTED),
        "5,000 quiet gRPC streams": (grpc_streams, SCRIPTED),
        "a burst on 8,000 connections": (burst, ORIGIN),
    }
    figures: Figures = {}
    for title, (gather, app) in cases.items():
        contender = bench.anteroom(app=app)
        capped = replace(contender, command=["prlimit", f"--data={128 << 20}", *contender.command])
        with bench.origin(), scripted(SCRIPTED, serve_streams), bench.start(capped) as proxy, ExitStack() as stack:
            peak = peak_mib(proxy, lambda: gather(proxy, stack))
            with proxy.connect() as connection:
                ask(connection)
            time.sleep(4)
            figures[f"With {title} (MiB)"] = {"peak": peak, "afterwards": proxy.anonymous_mib(), "counted": counted_mib(proxy)}
    return figures
