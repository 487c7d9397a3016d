"""The app, the client and the small tools that these tests share."""

import http.client
import json
import re
import socket
import ssl
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import support
from support import Proxy

HEALTH_CHECK = {"User-Agent": "kube-probe/1.34", "K-Network-Probe": "queue"}
Series = tuple[str, dict[str, str], float]


class App(ThreadingHTTPServer):
    """Answers with the request's headers as JSON. /status/N sets the status, and /hold waits for `release`."""

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.port = port
        self.held = threading.Semaphore(0)
        self.release = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: App

    def do_GET(self) -> None:
        if self.path == "/hold":
            self.server.held.release()
            self.server.release.wait()
        body = json.dumps({name.lower(): ", ".join(self.headers.get_all(name, [])) for name in self.headers}).encode()
        with suppress(ConnectionError):
            self.send_response(int(self.path.removeprefix("/status/")) if self.path.startswith("/status/") else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


@contextmanager
def running(server: ThreadingHTTPServer, tls: ssl.SSLContext | None = None) -> Iterator[None]:
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def get(proxy: Proxy, path: str = "/", headers: Mapping[str, str] | None = None, port: int = 8012) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(proxy.ip, port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def send(proxy: Proxy, target: bytes, *headers: bytes, method: bytes = b"GET") -> socket.socket:
    """Sends a request as it is given, and does not wait for the answer."""
    connection = socket.create_connection((proxy.ip, proxy.port), timeout=60)
    connection.sendall(b"\r\n".join([b"%s %s HTTP/1.1" % (method, target), b"Host: h.test", *headers, b"", b""]))
    return connection


def status_of(connection: socket.socket) -> int:
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def observability(**config: Any) -> dict[str, str]:
    return {"OBSERVABILITY_CONFIG": json.dumps(config)}


def parse_metrics(text: str) -> list[Series]:
    lines = re.findall(r"^(\w+)(?:\{(.*)\})? (\S+)$", text, re.MULTILINE)
    pair = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
    return [(name, dict(pair.findall(labels)), float(value)) for name, labels, value in lines]


def own_metric(proxy: Proxy, name: str, **labels: str) -> float:
    with closing(http.client.HTTPConnection("127.0.0.1", proxy.admin_port, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        series = parse_metrics(connection.getresponse().read().decode())
    return sum(value for found, has, value in series if found == name and labels.items() <= has.items())


def output_lines(proxy: Proxy, count: int) -> list[str]:
    support.wait_for(f"{count} lines of output", lambda: proxy.stdout().count("\n") >= count)
    return proxy.stdout().split("\n")[:-1]


def stop(proxy: Proxy) -> None:
    """Needs `--drain-quiet-period 0`. Afterwards the logs are complete."""
    proxy.process.terminate()
    assert proxy.process.wait(60) == 0


def tool(*command: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace", timeout=60)


def refusal(*arguments: str | Path, **environment: str) -> str:
    """The one line with which the sidecar declines to start."""
    port = support.free_port()
    command = [str(support.BINARY), "sidecar", "--listen", f"127.1.{port // 256}.{port % 256}", "--admin", str(port)]
    variables = support.sidecar_environment(support.free_port(), **environment)
    result = subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1, result.stderr
    [line] = result.stderr.splitlines()
    return line


def certificate(folder: Path, name: str = "kn-user-default", key: str = "ec") -> tuple[Path, Path]:
    """Writes a self-signed tls.crt and tls.key."""
    folder.mkdir(exist_ok=True)
    pair = folder / "tls.crt", folder / "tls.key"
    kind = ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"] if key == "ec" else [key]
    extensions = ["-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subject = ["-subj", f"/CN={name}", "-out", str(pair[0]), "-keyout", str(pair[1])]
    tool("openssl", "req", "-x509", "-nodes", "-newkey", *kind, *subject, *extensions).check_returncode()
    return pair


def server_context(pair: tuple[Path, Path]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*pair)
    return context
