"""Anonymous memory: at rest, for each connection, and under abuse."""

import base64
import hashlib
import json
import os
import re
import resource
import socket
import ssl
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from contenders import ORIGIN, Bench, Figures, Running, ask
from cpu import successes, wrk

IDLE = "Idle anonymous memory (MiB)"
SCRIPTED, API = 8082, 6443
# Seconds for freed memory to go back to the kernel.
SETTLE = 5
GIB = 1 << 30
WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def clients(proxy: Running, stack: ExitStack, count: int, begin: Callable[[socket.socket], object]) -> None:
    for _ in range(count):
        begin(stack.enter_context(proxy.connect()))


@contextmanager
def scripted(port: int, serve: Callable[[socket.socket], object]) -> Iterator[None]:
    """A server that handles one connection after another, and leaves each open."""
    with socket.create_server(("127.0.0.1", port), backlog=4096) as listener, ExitStack() as stack:

        def accept() -> None:
            with suppress(OSError):
                while True:
                    serve(stack.enter_context(listener.accept()[0]))

        threading.Thread(target=accept, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)


def peak_mib(proxy: Running, during: Callable[[], object]) -> float:
    """The kernel keeps no high-water mark of anonymous memory, so it is sampled."""
    samples, done = [proxy.anonymous_mib()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(proxy.anonymous_mib())

    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sample)
        try:
            during()
        finally:
            done.set()
        sampling.result()
    return max(*samples, proxy.anonymous_mib())


@contextmanager
def own_cgroup() -> Iterator[Path | None]:
    """The file with the charge of a new cgroup below ours, as a container has. None if we may not make one."""
    groups = dict(re.findall(r"^\d+:(memory|):/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE))
    hierarchy, file = ("memory", "memory.usage_in_bytes") if "memory" in groups else ("", "memory.current")
    folder = Path("/sys/fs/cgroup", hierarchy, groups.get(hierarchy, ""), f"bench-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        yield None
        return
    try:
        yield folder / file if (folder / file).exists() else None
    finally:
        folder.rmdir()


def footprint(bench: Bench) -> Figures:
    figures: Figures = {}
    with bench.origin():
        for name, contender in bench.sidecars().items():
            with own_cgroup() as charge, bench.start(contender, cgroup=charge and charge.parent) as proxy:
                row: dict[str, float] = {}
                with proxy.connect() as connection:
                    ask(connection)
                time.sleep(3)
                before = proxy.cpu_seconds()
                time.sleep(5)
                row["Idle CPU (millicores)"] = (proxy.cpu_seconds() - before) / 5 * 1000
                row[IDLE] = idle = proxy.anonymous_mib()
                if charge:
                    row["Idle charge of its cgroup (MiB)"] = int(charge.read_text()) / (1 << 20)
                row["Peak under load (MiB)"] = peak_mib(proxy, lambda: successes(subprocess.check_output(wrk(proxy, bench.seconds), text=True)))
            for count in (1000, 10_000):
                with bench.start(contender) as proxy:
                    with ExitStack() as stack:
                        clients(proxy, stack, count, ask)
                        time.sleep(SETTLE)
                        row[f"For each of {count:,} idle connections (KiB)"] = (proxy.anonymous_mib() - idle) * 1024 / count
                    time.sleep(SETTLE)
                    row[f"{SETTLE} s after they have closed (MiB)"] = proxy.anonymous_mib()
            for title, value in row.items():
                figures.setdefault(title, {})[name] = value
        figures[IDLE]["anteroom, watching its Pod"] = watching(bench)
    return figures


def watching(bench: Bench) -> float:
    certificate, key = bench.folder / "ca.crt", bench.folder / "api.key"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    (bench.folder / "token").write_text("token")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    pods = json.dumps({"items": [{"metadata": {"annotations": {"bulk": "x" * 10_000}}}]})
    watches: list[ssl.SSLSocket] = []

    def serve(connection: socket.socket) -> None:
        secured = context.wrap_socket(connection, server_side=True)
        if b"watch=true" in secured.recv(65536):
            secured.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            watches.append(secured)
        else:
            secured.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {len(pods)}\r\n\r\n{pods}".encode())

    flags = ("--pod-watch=on", f"--service-account-dir={bench.folder}")
    contender = bench.anteroom(*flags, KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=str(API))
    with scripted(API, serve), bench.start(contender) as proxy, proxy.connect() as connection:
        ask(connection)
        time.sleep(3)
        assert len(watches) == 1
        return proxy.anonymous_mib()


def half_sent_heads(proxy: Running, stack: ExitStack) -> None:
    clients(proxy, stack, 5000, lambda connection: connection.sendall(b"GET / HTTP/1.1\r\nHost: bench\r\nX-Half: "))


def websockets(proxy: Running, stack: ExitStack) -> None:
    upgrade, key = b"Connection: Upgrade\r\nUpgrade: websocket\r\n", base64.b64encode(bytes(16))
    offer = b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %s\r\n" % key
    proof = b"Sec-WebSocket-Accept: %s\r\n" % base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())

    def switch(connection: socket.socket) -> None:
        if connection.recv(4096):
            connection.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade + proof + b"\r\n\x81\x02hi")

    def open_one(connection: socket.socket) -> None:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: bench\r\n" + upgrade + offer + b"\r\n")
        answer = b""
        while not answer.endswith(b"hi"):
            answer += connection.recv(4096)
            assert answer.startswith(b"HTTP/1.1 101"), answer

    stack.enter_context(scripted(SCRIPTED, switch))
    clients(proxy, stack, 1000, open_one)


def slow_readers(proxy: Running, stack: ExitStack) -> None:
    def write(connection: socket.socket, head: str) -> None:
        connection.sendall(f"{head}\r\nContent-Length: {GIB}\r\n\r\n".encode())
        for _ in range(1024):
            connection.sendall(bytes(1 << 20))

    def read(connection: socket.socket) -> None:
        left = GIB - len(connection.recv(4096).partition(b"\r\n\r\n")[2])
        time.sleep(1)
        while left:
            piece = connection.recv(16384)
            assert piece, f"{left} bytes are missing"
            left -= len(piece)

    def serve(connection: socket.socket) -> None:
        if connection.recv(1, socket.MSG_PEEK):
            read(connection)
            write(connection, "HTTP/1.1 200 OK")

    stack.enter_context(scripted(SCRIPTED, serve))
    client = stack.enter_context(proxy.connect())
    write(client, "POST / HTTP/1.1\r\nHost: bench")
    read(client)


def stress(bench: Bench) -> Figures:
    figures: Figures = {}
    abuses = {"5,000 half-sent heads": half_sent_heads, "1,000 websockets": websockets, "1 GiB each way to a slow reader": slow_readers}
    for title, abuse in abuses.items():
        for name, contender in (bench.sidecars(SCRIPTED) | {"HAProxy": bench.haproxy(SCRIPTED)}).items():
            with bench.start(contender) as proxy, ExitStack() as stack:
                peak = peak_mib(proxy, lambda: (abuse(proxy, stack), time.sleep(1)))
                figures.setdefault(f"Peak with {title} (MiB)", {})[name] = peak
    return figures | overload(bench)


def overload(bench: Bench) -> Figures:
    """Ten times the clients that the breaker admits, under a cap on memory, while a health check is timed."""
    check = b"GET / HTTP/1.1\r\nHost: bench\r\nUser-Agent: kube-probe/1\r\nK-Network-Probe: queue\r\n\r\n"
    with bench.origin(), bench.start(bench.anteroom(app=ORIGIN, CONTAINER_CONCURRENCY="10")) as proxy:
        proxy.connect().close()
        resource.prlimit(proxy.pid, resource.RLIMIT_DATA, (64 << 20, 64 << 20))
        slowest = peak = 0.0
        with subprocess.Popen(wrk(proxy, bench.seconds, connections=1100), stdout=subprocess.DEVNULL) as load:
            while load.poll() is None:
                began = time.perf_counter()
                with proxy.connect() as connection:
                    connection.sendall(check)
                    assert connection.recv(4096).startswith(b"HTTP/1.1 200")
                slowest = max(slowest, time.perf_counter() - began)
                peak = max(peak, proxy.anonymous_mib())
                time.sleep(0.1)
        return {
            "Peak with a tenfold overload (MiB)": {"anteroom": peak},
            "Slowest health check meanwhile (ms)": {"anteroom": slowest * 1000},
        }
