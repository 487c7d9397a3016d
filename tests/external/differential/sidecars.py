"""Runs one scenario against the Go sidecar and then against anteroom."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import support
from differential import wire

T = TypeVar("T")
APP_PORT = 8080
IS_OLDER = bool(os.environ.get("GO_SIDECAR_IS_OLDER"))


@dataclass
class Pod:
    process: subprocess.Popen[bytes]
    is_anteroom: bool
    ip: str
    app: wire.App
    folder: Path

    @property
    def address(self) -> wire.Address:
        return self.ip, 8012

    def ask(self, text: str, port: int = 8012) -> wire.Message:
        return wire.ask((self.ip, port), text)

    def lines(self, count: int) -> list[str]:
        """Standard output, once it has that many lines."""
        path = self.folder / "stdout.log"
        support.wait_for(f"{count} lines of output", lambda: path.read_bytes().count(b"\n") >= count)
        return path.read_text(errors="replace").split("\n")[:-1]


def require_own_network() -> None:
    """The Go sidecar listens on every interface and has no setting against it."""
    here = os.readlink("/proc/self/ns/net")
    is_new = os.environ.get("OUTER_NETWORK", here) != here
    if not is_new or {name for _, name in socket.if_nameindex()} - {"lo", "sit0", "tunl0", "ip6tnl0"}:
        raise RuntimeError("run test_differential.py, which makes a network namespace for the Go sidecar")


@contextmanager
def go_sidecar(folder: Path, app: wire.App, environment: dict[str, str]) -> Iterator[Pod]:
    require_own_network()
    variables = support.sidecar_environment(APP_PORT, **environment)
    with open(folder / "stdout.log", "wb") as out, open(folder / "stderr.log", "wb") as err:
        process = subprocess.Popen([os.environ["GO_SIDECAR"]], env=variables, stdout=out, stderr=err)
    try:
        for port in (8012, 8022, 9090):
            support.wait_for(f"port {port}", partial(socket.create_connection, ("127.0.0.1", port))).close()
        yield Pod(process, False, "127.0.0.1", app, folder)
    finally:
        process.kill()
        process.wait()


@contextmanager
def anteroom(folder: Path, app: wire.App, environment: dict[str, str]) -> Iterator[Pod]:
    with support.sidecar(folder, APP_PORT, **environment) as proxy:
        yield Pod(proxy.process, True, proxy.ip, app, folder)


def both(scenario: Callable[[Pod], T], **environment: str) -> tuple[T, T]:
    """Returns the Go sidecar's result and ours. They take turns, since they want the same ports."""
    results = []
    if IS_OLDER:
        environment = support.older_environment(**environment)
    for start in (go_sidecar, anteroom):
        with (
            tempfile.TemporaryDirectory() as folder,
            wire.serving(APP_PORT) as app,
            start(Path(folder), app, environment) as pod,
        ):
            results.append(scenario(pod))
    return results[0], results[1]
