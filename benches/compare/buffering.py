"""`anteroom run` beside an nginx that buffers too. Both keep their temporary files in the benchmark's folder."""

import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from contenders import ORIGIN, PROXY, Bench, Contender, Figures, Running, ask, connect
from cpu import cost, posting, start_all, wrk
from memory import SCRIPTED, peak_mib, scripted

BODY = 10 << 20
CROWD = 1000
# At the pace of the slow clients.
PIECE, PAUSE = 100, 0.1
DJANGO = Path(__file__).resolve().parents[2] / "tests/external/dev"
# With nginx's defaults for buffering, and the `sendfile` of Debian's configuration.
BUFFERING_SERVER = """
  listen ADDRESS backlog=4096; sendfile on; client_body_buffer_size 64k; proxy_buffer_size 64k; proxy_buffers 8 64k;
  location / {
    proxy_pass http://origin; proxy_set_header Connection ""; proxy_set_header Host $host;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
  }
"""


def anteroom(bench: Bench, *flags: str, app: int = ORIGIN) -> Contender:
    ip = next(bench.addresses)
    command = [bench.binary, "run", "--upstream", str(app), "--listen", f"{ip}:{PROXY}", "--admin", ip, *flags]
    return Contender(command, ip, {"TMPDIR": str(bench.folder)})


def both(bench: Bench) -> dict[str, Contender]:
    return {"anteroom": anteroom(bench), "nginx": bench.nginx(BUFFERING_SERVER)}


def slow_upload(connection: socket.socket) -> Callable[[], object]:
    connection.sendall(b"POST /upload HTTP/1.1\r\nHost: bench\r\nContent-Length: 1000000\r\n\r\n")
    return lambda: connection.sendall(bytes(PIECE))


def slow_download(connection: socket.socket) -> Callable[[], object]:
    connection.sendall(b"GET /download HTTP/1.1\r\nHost: bench\r\n\r\n")
    return lambda: connection.recv(PIECE)


def page_beside(proxy: Running, begin: Callable[[socket.socket], Callable[[], object]]) -> float:
    """Milliseconds for a page that is asked for half a second after two slow clients have begun."""
    with proxy.connect() as first, proxy.connect() as second, proxy.connect() as third:
        steps = [begin(first), begin(second)]
        for _ in range(5):
            for step in steps:
                step()
            time.sleep(PAUSE)
        began = time.perf_counter()
        ask(third)
        return (time.perf_counter() - began) * 1000


def django(bench: Bench) -> Figures:
    """Without buffering the page would never come, since the slow clients hold both workers."""
    command = ["gunicorn", "--workers=2", f"--bind=127.0.0.1:{ORIGIN}", f"--chdir={DJANGO}", "django_app:application"]
    figures: Figures = {}
    with bench.start(Contender(command, environment={"PYTHONDONTWRITEBYTECODE": "1"}), {bench.load_core}), ExitStack() as stack:
        with connect(ORIGIN) as connection:
            ask(connection)
        proxies = start_all(bench, both(bench), stack)
        for title, begin in {"uploads": slow_upload, "downloads of 20 MB": slow_download}.items():
            rounds = [{name: page_beside(proxy, begin) for name, proxy in proxies.items()} for _ in range(3 * bench.rounds)]
            figures[f"A Django page beside two slow {title} (ms)"] = {name: statistics.median(it[name] for it in rounds) for name in proxies}
    return figures


def take_upload(connection: socket.socket) -> None:
    with suppress(OSError), connection.makefile("rb") as request:
        while request.readline().strip():
            pass
        if sum(len(request.read(1 << 20)) for _ in range(BODY >> 20)) == BODY:
            connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")


def upload_in_turns(proxy: Running) -> None:
    """Each client sends 64 KiB, and then waits for all the others."""
    piece = bytes(1 << 16)
    with ExitStack() as stack:
        clients = [stack.enter_context(proxy.connect()) for _ in range(CROWD)]
        for bytes_to_send in [b"POST / HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n" % BODY, *[piece] * (BODY // len(piece))]:
            for client in clients:
                client.sendall(bytes_to_send)
        for client in clients:
            # They share the app, so all of them end late.
            client.settimeout(300)
            assert (answer := client.recv(4096)).startswith(b"HTTP/1.1 200"), answer


def crowd(bench: Bench) -> Figures:
    """Under a cap of 128 MiB, which gives a budget of 64. It fails unless the app gets every body whole."""
    contender = anteroom(bench, "--probe", "tcp", app=SCRIPTED)
    capped = replace(contender, command=["prlimit", f"--data={128 << 20}", *contender.command])
    with ThreadPoolExecutor(CROWD + 1) as pool, scripted(SCRIPTED, partial(pool.submit, take_upload)), bench.start(capped) as proxy:
        return {f"Peak with {CROWD:,} slow uploads of 10 MiB (MiB)": {"anteroom": peak_mib(proxy, partial(upload_in_turns, proxy))}}


def slow_clients(bench: Bench) -> Figures:
    return django(bench) | crowd(bench)


def bodies(bench: Bench) -> Figures:
    (bench.folder / "larger").write_bytes(bytes(BODY))
    return (
        cost(bench, "CPU per buffered POST of 100 bytes (µs)", both(bench), posting(bench, "/", 100))
        | cost(bench, "CPU per buffered 10 MiB upload (µs)", both(bench), partial(posting(bench, "/upload", BODY), connections=8))
        | cost(bench, "CPU per buffered 10 MiB response (µs)", both(bench), partial(wrk, path="/larger", connections=8))
    )
