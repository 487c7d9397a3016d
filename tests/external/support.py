"""Starts the real binary for the suites that try it against other people's software."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TEST_BINARY", ROOT / "target/debug/anteroom")).resolve()
T = TypeVar("T")

_claims: list[socket.socket] = []


def free_port() -> int:
    """A port below those that the kernel and anteroom hand out, claimed against other test processes."""
    for port in range(10_000, 20_000):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0anteroom-test-port-{port}")
            with socket.socket() as trial:
                trial.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        return port
    raise RuntimeError("no free port")


def wait_for(what: str, condition: Callable[[], T | None], seconds: float = 60) -> T:
    """Returns the condition's first true value. A refused connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
        except OSError:
            pass
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.02)


def sidecar_environment(app_port: int, **overrides: str) -> dict[str, str]:
    """What Knative's controller gives its sidecar on a default install."""
    probe = {"tcpSocket": {"port": app_port, "host": "127.0.0.1"}, "successThreshold": 1}
    return {
        "SERVING_NAMESPACE": "default",
        "SERVING_SERVICE": "hello",
        "SERVING_CONFIGURATION": "hello",
        "SERVING_REVISION": "hello-00001",
        "SERVING_POD": "hello-pod",
        "SERVING_POD_IP": "10.244.0.16",
        "HOSTNAME": "hello-pod",
        "SYSTEM_NAMESPACE": "knative-serving",
        "QUEUE_SERVING_PORT": "8012",
        "QUEUE_SERVING_TLS_PORT": "8112",
        "USER_PORT": str(app_port),
        "CONTAINER_CONCURRENCY": "0",
        "REVISION_TIMEOUT_SECONDS": "300",
        "SERVING_READINESS_PROBE": json.dumps(probe),
        "SERVING_LOGGING_CONFIG": "",
        "SERVING_LOGGING_LEVEL": "",
    } | overrides


def older_environment(**overrides: str) -> dict[str, str]:
    """What Knative 1.14 to 1.18 add to that, with their defaults, in place of OBSERVABILITY_CONFIG."""
    return {
        "SERVING_REQUEST_METRICS_BACKEND": "prometheus",
        "SERVING_REQUEST_METRICS_REPORTING_PERIOD_SECONDS": "5",
        "METRICS_DOMAIN": "knative.dev/internal/serving",
        "METRICS_COLLECTOR_ADDRESS": "",
        "SERVING_ENABLE_REQUEST_LOG": "false",
        "SERVING_ENABLE_PROBE_REQUEST_LOG": "false",
        "SERVING_REQUEST_LOG_TEMPLATE": "",
        "TRACING_CONFIG_BACKEND": "none",
        "TRACING_CONFIG_DEBUG": "false",
        "TRACING_CONFIG_SAMPLE_RATE": "0.1",
        "TRACING_CONFIG_ZIPKIN_ENDPOINT": "",
        "ENABLE_PROFILING": "false",
    } | overrides


@dataclass
class Proxy:
    process: subprocess.Popen[bytes]
    ip: str
    port: int
    admin_port: int
    folder: Path

    def url(self, path: str = "/") -> str:
        return f"http://{self.ip}:{self.port}{path}"

    def status(self) -> dict[str, Any]:
        with urllib.request.urlopen(f"http://127.0.0.1:{self.admin_port}/status", timeout=10) as response:
            return json.load(response)

    def condition(self, name: str) -> dict[str, str]:
        return next(condition for condition in self.status()["conditions"] if condition["type"] == name)

    def wait_until_ready(self) -> None:
        wait_for("Ready", lambda: self.condition("Ready")["status"] == "True")

    def stdout(self) -> str:
        return (self.folder / "stdout.log").read_text(errors="replace")

    def stderr(self) -> str:
        return (self.folder / "stderr.log").read_text(errors="replace")


@contextmanager
def _start(
    mode: str, ip: str, port: int, arguments: Sequence[str], environment: Mapping[str, str], folder: Path
) -> Iterator[Proxy]:
    admin_port = free_port()
    command = [str(BINARY), mode, "--listen", f"{ip}:{port}", "--admin", str(admin_port), *arguments]
    with open(folder / "stdout.log", "wb") as out, open(folder / "stderr.log", "wb") as err:
        process = subprocess.Popen(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
    proxy = Proxy(process, ip, port, admin_port, folder)
    try:
        wait_for("the admin port", lambda: process.poll() is not None or proxy.status())
        assert process.poll() is None, proxy.stderr()
        yield proxy
    finally:
        # Two different signals cannot merge into one, and the second makes it exit at once.
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        process.wait(30)
        print(proxy.stderr())


@contextmanager
def run(folder: Path, *arguments: str, **environment: str) -> Iterator[Proxy]:
    with _start("run", "127.0.0.1", free_port(), arguments, os.environ | environment, folder) as proxy:
        yield proxy


@contextmanager
def sidecar(folder: Path, app_port: int, *arguments: str, **environment: str) -> Iterator[Proxy]:
    """Knative's ports are fixed, so each sidecar gets a loopback address of its own."""
    number = free_port()
    ip = f"127.1.{number // 256}.{number % 256}"
    with _start("sidecar", ip, 8012, arguments, sidecar_environment(app_port, **environment), folder) as proxy:
        yield proxy
