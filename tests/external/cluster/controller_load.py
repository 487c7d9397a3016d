"""Measures the controller with many simulated pods: `python -m cluster.controller_load BINARY [PODS] [FAILING]`.

It needs a test cluster without Knative, and runs the binary beside it with the manifest's service account.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cluster import api
from cluster.kube import Namespace, eventually, kubectl, namespace
from cluster.revisions import GROUP, KNATIVES_CONDITIONS, RUNNING, SYSTEM, crd, exited, pod_status, pod_template
from support import ROOT, free_port, sidecar_environment

PODS_PER_REVISION = 10
IDLE_SECONDS = 30
# An address of the pod network that no pod has.
NOBODY = "10.244.0.254"


def in_parallel(work: Callable[[int], object], numbers: Iterable[int]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, numbers))


def populate(space: Namespace, pods: int) -> None:
    def add_revision(number: int) -> None:
        space.create("revision", {"apiVersion": f"{GROUP}/v1", "kind": "Revision", "metadata": {"name": f"r{number}"}})
        space.patch(f"revision/r{number}/status", {"status": {"conditions": KNATIVES_CONDITIONS}})

    def add_pod(number: int) -> None:
        revision = f"r{number // PODS_PER_REVISION}"
        pod = pod_template({f"{GROUP}/revision": revision, f"{GROUP}/service": revision})
        pod["metadata"]["name"] = f"p{number}"
        # The sidecar's variables make up most of a real pod.
        pod["spec"]["containers"][0]["env"] = [{"name": name, "value": value} for name, value in sidecar_environment(8080).items()]
        space.create("pod", pod)
        space.patch(f"pod/p{number}/status", {"status": pod_status(RUNNING)})

    in_parallel(add_revision, range(pods // PODS_PER_REVISION))
    in_parallel(add_pod, range(pods))


@contextmanager
def running(command: list[str], **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def kubeconfig() -> Iterator[str]:
    rights = (ROOT / "deploy/controller.yaml").read_text().rpartition("---")[0]
    kubectl("apply", "--filename", "-", stdin=rights)
    try:
        config = json.loads(kubectl("config", "view", "--minify", "--flatten", "--output", "json"))
        config["users"][0]["user"] = {"token": SYSTEM.kubectl("create", "token", "anteroom-controller").strip()}
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_text(json.dumps(config))
            yield file.name
    finally:
        kubectl("delete", "--filename", "-", "--wait=false", stdin=rights)


def measure(space: Namespace, process: subprocess.Popen[bytes], port: int, pods: int, failing: int) -> None:
    def metric(pattern: str) -> float:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            return sum(map(float, re.findall(rf"^anteroom_controller_{pattern}\S* (\S+)$", response.read().decode(), re.M)))

    began = time.monotonic()
    eventually("the list of pods", lambda: metric("pods") == pods)
    print(f"Start until {pods} pods are listed: {time.monotonic() - began:.1f} s")
    time.sleep(IDLE_SECONDS)
    print(f"Writes in {IDLE_SECONDS} idle seconds, the Lease aside: {metric('writes_total'):.0f}")

    failed: dict[str, float] = {}
    reported: dict[str, float] = {}

    def follow() -> None:
        for revision in api.watch(api.path(space.name, "revision")):
            if any(it["type"] == "ReplicasHealthy" for it in revision["status"]["conditions"]):
                reported.setdefault(revision["metadata"]["name"], time.monotonic())

    def fail(number: int) -> None:
        status = pod_status(exited(1, message="a line of output\n" * 120))
        failed.setdefault(f"r{number // PODS_PER_REVISION}", time.monotonic())
        space.patch(f"pod/p{number}/status", {"status": status})

    threading.Thread(target=follow, daemon=True).start()
    time.sleep(3)
    fail(1)
    eventually("the first report", lambda: reported)
    print(f"One failure until its condition: {(reported['r0'] - failed['r0']) * 1000:.0f} ms")
    began = time.monotonic()
    in_parallel(fail, range(0, pods, pods // failing))
    print(f"Writing {failing} failures in {len(failed)} Revisions took: {time.monotonic() - began:.1f} s")
    eventually("the last report", lambda: len(reported) == len(failed))
    print(f"The first of them until the last condition: {max(reported.values()) - began:.1f} s")
    eventually("the last Event", lambda: metric('writes_total{result="success",target="event"') == 2 * (failing + 1))
    print(f"The first of them until the last Event: {time.monotonic() - began:.1f} s")
    print(f"Sidecars asked so far: {metric('questions_total'):.0f}")

    def stall(number: int) -> None:
        status = pod_status(RUNNING) | {"podIP": NOBODY, "conditions": [{"type": "Ready", "status": "False"}]}
        space.patch(f"pod/p{number}/status", {"status": status})

    in_parallel(stall, range(2, pods, PODS_PER_REVISION))
    rates = []
    for _ in range(12):
        before = metric("questions_total")
        time.sleep(5)
        rates.append((metric("questions_total") - before) / 5)
    print(f"With a pod of each Revision overdue and out of reach, the most questions a second: {max(rates):.0f}")
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
    print(f"Peak resident memory: {int(peak) / 1024:.1f} MiB")


def main(binary: str, pods: str = "10000", failing: str = "1000") -> None:
    metrics_port = free_port()
    with ExitStack() as stack:
        stack.enter_context(crd())
        space = stack.enter_context(namespace())
        populate(space, int(pods))
        config = stack.enter_context(kubeconfig())
        command = [binary, "--listen", f"127.0.0.1:{metrics_port}", "--log-level", "warn"]
        measure(space, stack.enter_context(running(command, KUBECONFIG=config)), metrics_port, int(pods), int(failing))


if __name__ == "__main__":
    main(*sys.argv[1:])
