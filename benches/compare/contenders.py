"""The proxies, the origin behind them, and how each is started and read."""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

# A measure's title, then each contender's value.
Figures = dict[str, dict[str, float]]
PEERS = ("nginx", "HAProxy", "HAProxy, splice")
# Ends the title of a measure's ratios, where they were taken round by round.
RATIOS = ", over the better peer"

LIBC = ctypes.CDLL(None)
PROXY, ORIGIN, ORIGIN_H2, ADMIN = 8012, 8080, 8081, 8023
EVERY_ADDRESS = "127.0.0.1"
PAGE = b"x" * 2042 + b"hello\n"
# With Host, the 15 headers that a browser's request has behind an ingress and Knative's activator.
HEADERS = [
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Accept-Language: en-GB,en;q=0.9,de;q=0.8",
    f"Cookie: theme=dark; visit=3f1c9a0be2d84b67; session={'5d41402abc4b2a76' * 12}",
    "Referer: https://bench.default.example.com/catalogue?page=2&sort=name",
    "Sec-Fetch-Mode: navigate",
    "Sec-Fetch-Site: same-origin",
    "Forwarded: for=192.0.2.7;proto=https, for=10.244.0.9",
    "K-Proxy-Request: activator",
    "Traceparent: 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00",
    "X-Forwarded-For: 192.0.2.7, 10.244.0.9",
    "X-Forwarded-Proto: https",
    "X-Request-Id: 0b8f6c1e-52a4-4c1d-9d57-7e0a3b6f2c90",
]
GET = "\r\n".join(["GET / HTTP/1.1", "Host: bench", *HEADERS, "", ""]).encode()

NGINX = """
daemon off; master_process off; user root; pid {name}.pid; error_log stderr crit;
events {{ worker_connections 19000; }}
http {{
  access_log off; keepalive_requests 1000000000; keepalive_timeout 1h; client_max_body_size 0;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  proxy_http_version 1.1;
  upstream origin {{ server 127.0.0.1:{app}; keepalive 5000; keepalive_requests 1000000000; }}
  server {{ {server} }}
}}
"""
# An upload is read to its end before it is answered, which `return` alone would not do.
ORIGIN_SERVER = f"""
  listen {ORIGIN} backlog=4096; listen {ORIGIN_H2} http2; sendfile on; client_body_buffer_size 2m;
  location / {{ return 200 "{PAGE.decode()}"; }}
  location /large {{ root .; }}
  location /status {{ stub_status; }}
  location /upload {{
    proxy_pass http://origin/; proxy_pass_request_body off; proxy_set_header Content-Length ""; proxy_set_header Connection "";
  }}
"""
# Streams as the others do, rather than spooling bodies to disk.
PROXY_SERVER = """
  listen ADDRESS backlog=4096; client_body_buffer_size 64k; proxy_buffer_size 64k; proxy_buffers 8 64k;
  location / {
    proxy_pass http://origin; proxy_set_header Connection ""; proxy_set_header Host $host;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    proxy_request_buffering off; proxy_max_temp_file_size 0;
  }
"""
HAPROXY = """
global
  nbthread 1
  maxconn 9000
  maxpipes 256
  tune.h2.max-concurrent-streams 250
listen proxy
  mode http
  option forwardfor
  http-reuse always
  {options}
  timeout connect 5s
  timeout client 300s
  timeout server 300s
  bind {ip}:{port} {protocol}
  server origin 127.0.0.1:{app} {protocol}
"""


@dataclass
class Contender:
    command: Sequence[str | Path]
    # Each has a loopback address of its own, except one that takes its ports on all of them.
    ip: str = EVERY_ADDRESS
    environment: Mapping[str, str] = field(default_factory=dict)
    # Runs once it has been started.
    prepare: Callable[[], None] = lambda: None


@dataclass
class Running:
    pid: int
    ip: str

    def connect(self) -> socket.socket:
        return connect(PROXY, self.ip)

    def url(self, path: str = "/") -> str:
        return f"http://{self.ip}:{PROXY}{path}"

    def cpu_seconds(self) -> float:
        """Also of the threads that have ended."""
        clock = ctypes.c_int()
        assert LIBC.clock_getcpuclockid(self.pid, ctypes.byref(clock)) == 0
        return time.clock_gettime(clock.value)

    def anonymous_mib(self) -> float:
        """The rest of its resident memory is its code, which the kernel shares between pods and can evict."""
        return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


def connect(port: int, ip: str = "127.0.0.1") -> socket.socket:
    """Tries until the port is open."""
    deadline = time.monotonic() + 10
    while True:
        try:
            return socket.create_connection((ip, port), timeout=30)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.0001)


def ask(connection: socket.socket) -> None:
    connection.sendall(GET)
    answer = b""
    while not answer.endswith(b"hello\n"):
        answer += (piece := connection.recv(4096))
        assert piece and answer.startswith(b"HTTP/1.1 200"), answer


@dataclass
class Bench:
    binary: Path
    other_builds: Mapping[str, Path]
    go_sidecar: str | None
    folder: Path
    proxy_core: int
    load_core: int
    rounds: int
    seconds: int
    addresses: Iterator[str] = field(default_factory=lambda: (f"127.0.{1 + number // 250}.{1 + number % 250}" for number in range(5000)))

    def anteroom(self, *flags: str, app: int = ORIGIN, **variables: str) -> Contender:
        """With the environment of a default Knative install."""
        environment = {
            "SERVING_NAMESPACE": "default",
            "SERVING_CONFIGURATION": "bench",
            "SERVING_REVISION": "bench-00001",
            "SERVING_POD": "bench",
            "SERVING_POD_IP": "127.0.0.1",
            "SERVING_LOGGING_CONFIG": "",
            "SERVING_LOGGING_LEVEL": "",
            "SYSTEM_NAMESPACE": "knative-serving",
            "QUEUE_SERVING_PORT": str(PROXY),
            "QUEUE_SERVING_TLS_PORT": "8112",
            "USER_PORT": str(app),
            "CONTAINER_CONCURRENCY": "0",
            "REVISION_TIMEOUT_SECONDS": "300",
            "SERVING_READINESS_PROBE": json.dumps({"tcpSocket": {"port": app, "host": "127.0.0.1"}, "successThreshold": 1}),
        }
        ip = next(self.addresses)
        return Contender([self.binary, "sidecar", "--listen", ip, "--admin", ip, *flags], ip, environment | variables)

    def sidecars(self, app: int = ORIGIN) -> dict[str, Contender]:
        anteroom = self.anteroom(app=app)
        return {"anteroom": anteroom} | ({"Knative": Contender([self.go_sidecar], environment=anteroom.environment)} if self.go_sidecar else {})

    def nginx(self, server: str = PROXY_SERVER) -> Contender:
        ip = next(self.addresses)
        (self.folder / f"{ip}.conf").write_text(NGINX.format(name=ip, server=server.replace("ADDRESS", f"{ip}:{PROXY}"), app=ORIGIN))
        return Contender(["nginx", "-e", "stderr", "-p", self.folder, "-c", f"{ip}.conf"], ip)

    def haproxy(self, app: int = ORIGIN, options: str = "") -> Contender:
        ip = next(self.addresses)
        path = self.folder / f"{ip}.cfg"
        path.write_text(HAPROXY.format(ip=ip, port=PROXY, app=app, options=options, protocol="proto h2" if app == ORIGIN_H2 else ""))
        return Contender(["haproxy", "-db", "-f", path], ip)

    def builds(self, app: int = ORIGIN) -> dict[str, Contender]:
        builds = {f"anteroom, {name}": (path, self.anteroom(app=app)) for name, path in self.other_builds.items()}
        return {name: replace(it, command=[path, *it.command[1:]]) for name, (path, it) in builds.items()}

    def everyone(self) -> dict[str, Contender]:
        return self.sidecars() | self.builds() | {"nginx": self.nginx(), "HAProxy": self.haproxy()}

    @contextmanager
    def start(self, contender: Contender, cores: set[int] | None = None, cgroup: Path | None = None) -> Iterator[Running]:
        def confine() -> None:
            os.sched_setaffinity(0, cores or {self.proxy_core})
            if cgroup:
                (cgroup / "cgroup.procs").write_text("0")

        process = subprocess.Popen(
            contender.command,
            env={"PATH": os.environ["PATH"], **contender.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=confine,
            process_group=0,
        )
        try:
            contender.prepare()
            yield Running(process.pid, contender.ip)
        finally:
            # With its workers, if it has any.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @contextmanager
    def origin(self) -> Iterator[None]:
        (self.folder / "large").write_bytes(bytes(1 << 20))
        with self.start(self.nginx(ORIGIN_SERVER), {self.load_core}):
            connect(ORIGIN).close()
            yield
