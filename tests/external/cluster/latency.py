"""Measures how long the condition takes to follow the Pod's status: `python -m cluster.latency [ROUNDS]`.

Each round crashes the app of a new pod. One clock, this process's, times two lines: that of a watch of the Pod, when
it shows the exit, and that of a helper container, which reads /status every millisecond, when it shows the reason.
The sidecar's watch and this one are served side by side, so a figure can be negative.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from cluster import kube
from cluster.shapes import HELPER, helper, revision, start


def arrival(lines: Iterable[str], text: str) -> float:
    next(line for line in lines if text in line)
    return time.monotonic()


def measure(client: kube.Client) -> float:
    with kube.namespace() as space, ThreadPoolExecutor() as threads:
        [pod] = start(space, revision(pod_watch="on", helpers=[helper()]))
        query = f"watch=true&resourceVersion=0&timeoutSeconds=120&fieldSelector=metadata.name%3D{pod.name}"
        command = ["kubectl", "get", "--raw", f"/api/v1/namespaces/{space.name}/pods?{query}"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch,
            pod.spawn(HELPER, "/app", "poll", "127.0.0.1:8023", "/status", "ExitCode3") as poll,
        ):
            try:
                assert watch.stdout and poll.stdout
                arrival(watch.stdout, "ADDED")
                arrival(poll.stdout, "polling")
                in_status = threads.submit(arrival, watch.stdout, '"exitCode":3')
                in_condition = threads.submit(arrival, poll.stdout, "seen")
                client.order(pod, "stay-down")
                ordered = time.monotonic()
                client.order(pod, "exit/3")
                lag, total = in_condition.result() - in_status.result(), in_condition.result() - ordered
                print(f"{lag * 1000:6.1f} ms after the Pod's status, {total:.2f} s after the order to exit", flush=True)
                return lag * 1000
            finally:
                watch.kill()
                poll.kill()


def main() -> None:
    with kube.client() as client:
        lags = [measure(client) for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 10)]
    print(f"median {statistics.median(lags):.1f} ms, worst {max(lags):.1f} ms, {len(lags)} crashes")


if __name__ == "__main__":
    main()
