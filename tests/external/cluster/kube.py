"""Namespaces, pods and a client, as the tests use them. Pods are reached from inside the cluster only."""

import functools
import json
import os
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from support import ROOT, wait_for

from cluster import api
from cluster.api import ClusterError, Json

T = TypeVar("T")

# Each placeholder in deploy/, and the variable that names the image to test in its place.
IMAGES = {
    "example.com/anteroom:0.1.0": "TEST_IMAGE",
    "example.com/anteroom-controller:0.1.0": "TEST_CONTROLLER_IMAGE",
    "example.com/app:1.0.0": "TEST_APP_IMAGE",
    "example.com/app-with-anteroom:1.0.0": "TEST_ENTRYPOINT_IMAGE",
}
CONTROL_PORT = 9000
WORKERS = 4


def kubectl(*arguments: str, stdin: str = "") -> str:
    done = subprocess.run(["kubectl", *arguments], input=stdin, capture_output=True, text=True, timeout=150)
    if done.returncode != 0:
        raise ClusterError(f"kubectl {' '.join(arguments)}: {done.stderr}{done.stdout}")
    return done.stdout


def eventually(what: str, condition: Callable[[], T | None]) -> T:
    """Like `wait_for`, but a refusal means not yet, and polls leave the node some CPU."""

    def attempt() -> T | None:
        try:
            if value := condition():
                return value
        except ClusterError as error:
            errors.append(error)
        time.sleep(next(pauses, 1))
        return None

    errors: list[ClusterError] = []
    pauses = iter([0.2, 0.2, 0.4, 0.6, 0.8])
    try:
        return wait_for(what, attempt, seconds=120)
    except AssertionError as error:
        raise error from (errors[-1] if errors else None)


def shipped(name: str) -> str:
    """A file of deploy/, changed in its images only."""
    text = (ROOT / "deploy" / name).read_text()
    for placeholder, variable in IMAGES.items():
        text = text.replace(placeholder, os.environ[variable])
    return text


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return kubectl("--namespace", self.name, *arguments, stdin=stdin)

    def get(self, resource: str) -> Json:
        found = api.call("GET", api.path(self.name, resource))
        # This record of who wrote what is hidden by kubectl too.
        found["metadata"].pop("managedFields", None)
        return found

    def items(self, kind: str, **selectors: str) -> list[Json]:
        return api.call("GET", api.path(self.name, kind), **selectors)["items"]

    def create(self, kind: str, manifest: Json, **options: str) -> Json:
        return api.call("POST", api.path(self.name, kind), manifest, **options)

    def patch(self, resource: str, changes: Json) -> None:
        api.call("PATCH", api.path(self.name, resource), changes)

    def apply(self, manifest: str | Json) -> None:
        self.kubectl("apply", "--filename", "-", stdin=manifest if isinstance(manifest, str) else json.dumps(manifest))

    def pods(self) -> list["Pod"]:
        """Those that have an address, terminating ones included."""
        items = self.items("pod")
        return [Pod(self, it["metadata"]["name"], it["status"]["podIP"]) for it in items if "podIP" in it["status"]]

    def rolled_out(self) -> list["Pod"]:
        self.kubectl("rollout", "status", "deployment/hello", "--timeout", "120s")
        return self.pods()

    def endpoints(self) -> set[str]:
        """The names of the pods that the Service routes to."""
        slices = self.items("endpointslice")
        endpoints = [endpoint for it in slices for endpoint in it["endpoints"] or []]
        return {it["targetRef"]["name"] for it in endpoints if it["conditions"]["ready"]}

    def service_address(self) -> str:
        return self.get("service/hello")["spec"]["clusterIP"] + ":80"

    def describe(self) -> str:
        logs = ["logs", "--selector", "app=hello", "--all-containers", "--prefix", "--tail", "30", "--ignore-errors"]
        try:
            return self.kubectl("get", "pods,events") + self.kubectl(*logs)
        except ClusterError as error:
            return str(error)


@contextmanager
def namespace() -> Iterator[Namespace]:
    space = Namespace(f"anteroom-test-{uuid.uuid4().hex[:8]}")
    api.call("POST", "api/v1/namespaces", {"metadata": {"name": space.name}})
    try:
        for default in ("serviceaccount/default", "configmap/kube-root-ca.crt"):
            eventually(default, functools.partial(space.get, default))
        yield space
    finally:
        api.call("DELETE", f"api/v1/namespaces/{space.name}")
        api.call("DELETE", api.path(space.name, "pod"), {"gracePeriodSeconds": 1})


class Process(NamedTuple):
    pid: int
    parent: int
    state: str
    user: int
    command: str


@dataclass(frozen=True)
class Pod:
    space: Namespace
    name: str
    ip: str

    def get(self) -> Json:
        return self.space.get(f"pod/{self.name}")

    def container(self, name: str) -> Json:
        return next(status for status in self.get()["status"]["containerStatuses"] if status["name"] == name)

    def last_end(self, container: str) -> Json | None:
        status = self.container(container)
        return status["state"].get("terminated") or status["lastState"].get("terminated")

    def run(self, container: str, *command: str) -> str:
        return self.space.kubectl("exec", self.name, "--container", container, "--", *command)

    def spawn(self, container: str, *command: str) -> subprocess.Popen[str]:
        where = ["--namespace", self.space.name, self.name, "--container", container]
        arguments = ["kubectl", "exec", "--stdin", *where, "--", *command]
        return subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def log(self, container: str, **options: str) -> str:
        with api.send("GET", api.path(self.space.name, f"pod/{self.name}/log"), container=container, **options) as response:
            return response.read().decode()

    def status(self, container: str = "queue-proxy", admin: int = 8023) -> Json:
        """As an operator reads it. The command exits with 1 when the app is not ready."""
        with self.spawn(container, "/anteroom", "status", "--json", "--admin", str(admin)) as process:
            output, _ = process.communicate(timeout=60)
        if not output:
            raise ClusterError(f"no status from {self.name}")
        return json.loads(output)

    def condition(self, name: str = "ContainerHealthy", container: str = "queue-proxy") -> Json:
        return next(it for it in self.status(container)["conditions"] if it["type"] == name)

    def wait_until_healthy_is(self, status: str, container: str = "queue-proxy") -> Json:
        def matching() -> Json | None:
            condition = self.condition(container=container)
            return condition if condition["status"] == status else None

        return eventually(f"ContainerHealthy={status} on {self.name}", matching)

    def events(self) -> list[Json]:
        """Those that anteroom published."""
        return self.space.items("event", fieldSelector=f"involvedObject.name={self.name},source=anteroom")

    def processes(self, container: str) -> list[Process]:
        rows = [line.split(" ", 4) for line in self.run(container, "/app", "processes").splitlines()]
        return [Process(int(pid), int(up), state, int(user), rest.strip()) for pid, up, state, user, rest in rows]


class Answer(NamedTuple):
    path: str
    status: int
    proxy_status: str
    # From the app, the name of its pod.
    body: str

    @classmethod
    def parse(cls, line: str) -> "Answer":
        path, status, proxy_status, body = line.rstrip("\n").split("\t")
        return cls(path, int(status), proxy_status, body)


class Load:
    def __init__(self) -> None:
        self.answers: list[Answer] = []

    def failures(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.status != 200]

    def wait_for_more(self, pod: Pod) -> None:
        """Until `pod` has answered some more requests."""
        start = len(self.answers)
        eventually(f"answers from {pod.name}", lambda: sum(it.body == pod.name for it in self.answers[start:]) >= 10)


@dataclass(frozen=True)
class Client:
    pod: Pod

    def call(self, address: str, path: str = "/") -> Answer:
        return Answer.parse(self.pod.run("client", "/app", "call", address, path))

    def order(self, pod: Pod, *orders: str, port: int = CONTROL_PORT) -> None:
        """Tells the test app what to do, past the proxy. app/app.rs has the orders."""
        for order in orders:

            def deliver(order: str = order) -> Answer | None:
                answer = self.call(f"{pod.ip}:{port}", f"/{order}")
                return None if "refused" in answer.body else answer

            assert eventually(f"the control port of {pod.name}", deliver).body == "done"

    @contextmanager
    def load(self, address: str) -> Iterator[Load]:
        """Every request that was sent has its answer in the result once the block ends."""
        # kube-proxy learns of a new Service a moment after the API server does.
        eventually(f"a route to {address}", lambda: self.call(address).status == 200)
        load = Load()
        with self.pod.spawn("client", "/app", "load", address, str(WORKERS)) as process:
            assert process.stdin and process.stdout

            def read(lines: Iterator[str] = process.stdout) -> None:
                for line in lines:
                    load.answers.append(Answer.parse(line))

            reader = threading.Thread(target=read)
            reader.start()
            try:
                eventually("the load's first answers", lambda: len(load.answers) >= WORKERS)
                yield load
                assert process.poll() is None, "the load ended early"
            finally:
                process.stdin.close()
                reader.join()
        assert process.returncode == 0


@contextmanager
def client() -> Iterator[Client]:
    container = {"name": "client", "image": os.environ["TEST_APP_IMAGE"], "args": ["idle"]}
    with namespace() as space:
        space.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": {"containers": [container]}}
        )
        space.kubectl("wait", "pod/client", "--for", "condition=Ready", "--timeout", "120s")
        yield Client(space.pods()[0])
