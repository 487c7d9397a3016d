"""The memory that a proxy holds for peers that have stopped reading."""

import select
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from contenders import GET, ORIGIN_H2, Bench, Figures, Running
from memory import GIB, SCRIPTED, peak_mib, scripted

HTTP1_PEERS = 150
CONNECTIONS, STREAMS = 3, 250
LENGTH = f"Content-Length: {GIB}\r\n\r\n".encode()


def fill(writers: Sequence[socket.socket]) -> None:
    """Writes until no buffer on the way has taken anything for a second."""
    piece = bytes(1 << 20)
    for writer in writers:
        writer.setblocking(False)
    while writable := select.select([], writers, [], 1)[1]:
        for writer in writable:
            with suppress(BlockingIOError):
                writer.send(piece)


def uploads(bench: Bench, proxy: Running, stack: ExitStack) -> None:
    stack.enter_context(scripted(SCRIPTED, lambda connection: None))
    clients = [stack.enter_context(proxy.connect()) for _ in range(HTTP1_PEERS)]
    for client in clients:
        client.sendall(b"POST / HTTP/1.1\r\nHost: bench\r\n" + LENGTH)
    fill(clients)


def downloads(bench: Bench, proxy: Running, stack: ExitStack) -> None:
    servers, answered = [], threading.Semaphore(0)

    def answer(connection: socket.socket) -> None:
        if connection.recv(4096):
            connection.sendall(b"HTTP/1.1 200 OK\r\n" + LENGTH)
            servers.append(connection)
            answered.release()

    stack.enter_context(scripted(SCRIPTED, answer))
    for _ in range(HTTP1_PEERS):
        stack.enter_context(proxy.connect()).sendall(GET)
        assert answered.acquire(timeout=30)
    fill(servers)


def streams(bench: Bench, proxy: Running, stack: ExitStack) -> None:
    """The app takes every stream, and never gives window back for any."""
    heads = threading.Semaphore(0)

    def ignore(connection: socket.socket) -> None:
        with suppress(OSError), connection.makefile("rb") as frames:
            if frames.read(24):
                connection.sendall(bytes.fromhex("000000 04 00 00000000  000004 08 00 00000000 40000000"))
            while header := frames.read(9):
                frames.read(int.from_bytes(header[:3]))
                if header[3] == 1:
                    heads.release()
                elif header[3:5] == b"\x04\x00":
                    connection.sendall(bytes.fromhex("000000 04 01 00000000"))

    stack.enter_context(scripted(ORIGIN_H2, lambda connection: threading.Thread(target=ignore, args=[connection], daemon=True).start()))
    (bench.folder / "upload").write_bytes(bytes(8 << 20))
    proxy.connect().close()
    count = CONNECTIONS * STREAMS
    command = ["h2load", f"-n{count}", f"-c{CONNECTIONS}", f"-m{STREAMS}", "-d", bench.folder / "upload", proxy.url()]
    stack.callback(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).kill)
    arrived = 0
    while heads.acquire(timeout=2):
        arrived += 1
    # A proxy that lets fewer through is still measured, since the rest wait at the client.
    assert arrived > 0


def peers(bench: Bench) -> Figures:
    cases: dict[str, tuple[Callable[[Bench, Running, ExitStack], None], int]] = {
        f"{HTTP1_PEERS} stalled uploads": (uploads, SCRIPTED),
        f"{HTTP1_PEERS} stalled downloads": (downloads, SCRIPTED),
        f"{CONNECTIONS} connections of {STREAMS} stalled h2c uploads": (streams, ORIGIN_H2),
    }
    figures: Figures = {}
    for title, (stall, app) in cases.items():
        for name, contender in (bench.sidecars(app) | {"HAProxy": bench.haproxy(app)}).items():
            with bench.start(contender) as proxy, ExitStack() as stack:
                figures.setdefault(f"Peak with {title} (MiB)", {})[name] = peak_mib(proxy, lambda: stall(bench, proxy, stack))
    return figures
