"""The controller beside a real Knative. Both must be installed, and TEST_INGRESS must name the ingress as host:port."""

import http.client
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.kube import eventually

pytestmark = pytest.mark.skipif("TEST_INGRESS" not in os.environ, reason="needs Knative, the controller and TEST_INGRESS")


def deploy(space, scale=1, **variables):
    container = {
        "image": os.environ["TEST_APP_IMAGE"],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": {"limits": {"memory": "64Mi"}},
        "volumeMounts": [{"name": "state", "mountPath": "/state"}],
    }
    template = {
        "metadata": {"annotations": {"autoscaling.knative.dev/min-scale": str(scale)}},
        "spec": {"containers": [container], "volumes": [{"name": "state", "emptyDir": {}}], "timeoutSeconds": 60},
    }
    head = {"apiVersion": "serving.knative.dev/v1", "kind": "Service", "metadata": {"name": "hello"}}
    space.apply(head | {"spec": {"template": template}})


def condition(resource, name):
    return next((it for it in resource.get("status", {}).get("conditions", []) if it["type"] == name), {})


def wait_until(space, resource, name, status):
    def matching():
        found = condition(space.get(resource), name)
        return found.get("status") == status and found

    return eventually(f"{name}={status} on {resource}", matching)


def served_by(space):
    """The name of the pod that answers, if any does."""
    connection = http.client.HTTPConnection(os.environ["TEST_INGRESS"], timeout=90)
    connection.request("GET", "/", headers={"Host": f"hello.{space.name}.example.com"})
    response = connection.getresponse()
    return response.read().decode() if response.status == 200 else ""


def first_time(space, kind, matches):
    """Starts a watch, and returns a future with the time of its first match."""
    command = ["kubectl", "--namespace", space.name, "get", kind, "--watch", "--output", "jsonpath={@}{'\\n'}"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def follow():
        with process:
            try:
                return next(time.monotonic() for line in process.stdout if matches(json.loads(line)))
            finally:
                process.kill()

    return ThreadPoolExecutor(1).submit(follow)


def test_a_deploy_that_crashes_shows_its_reason_on_the_service_and_gets_no_traffic(space):
    deploy(space)
    eventually("an answer", lambda: served_by(space))

    def has_exited_twice(pod):
        return any(it["restartCount"] > 0 and "running" not in it["state"] for it in pod["status"].get("containerStatuses", []))

    second_exit = first_time(space, "pods", has_exited_twice)
    shown = first_time(space, "ksvc", lambda it: "no database" in condition(it, "Ready").get("message", ""))
    deploy(space, FAIL_AT_START="no database")
    while not shown.done():
        assert served_by(space).startswith("hello-00001")
        time.sleep(0.1)
    print(f"From the second exit to the Service: {shown.result() - second_exit.result():.2f} s")
    assert wait_until(space, "revision/hello-00002", "ContainerHealthy", "False")["reason"] == "ExitCode1"
    assert served_by(space).startswith("hello-00001")
    print(space.kubectl("get", "revisions"), condition(space.get("revision/hello-00002"), "ReplicasHealthy"))


def test_one_replica_of_two_is_killed_for_memory(space, client):
    deploy(space, scale=2)
    wait_until(space, "ksvc/hello", "Ready", "True")
    client.order(space.pods()[0], "exhaust-memory")
    found = wait_until(space, "revision/hello-00001", "ReplicasHealthy", "False")
    assert found["reason"] == "OOMKilled" and "1 of 2 replicas" in found["message"]
    assert condition(space.get("revision/hello-00001"), "Ready")["status"] == "True"
    eventually("the Event", lambda: "OOMKilled" in space.kubectl("describe", "ksvc/hello"))
    print(found)


@pytest.mark.parametrize("scale", [0, 1])
def test_an_app_that_fails_its_first_three_starts_still_gets_the_traffic(space, scale):
    deploy(space, scale)
    eventually("an answer", lambda: served_by(space))
    deploy(space, scale, FAIL_FIRST_STARTS="3")
    wait_until(space, "revision/hello-00002", "ContainerHealthy", "False")
    wait_until(space, "ksvc/hello", "Ready", "True")
    eventually("an answer from the new revision", lambda: served_by(space).startswith("hello-00002"))


@pytest.mark.parametrize("scale", [0, 1])
def test_a_revision_whose_only_replica_crashes_twice_serves_again_from_the_same_pod(space, client, scale):
    deploy(space, scale)
    eventually("an answer", lambda: served_by(space))
    [pod] = space.pods()
    for restarts in (1, 2):
        client.order(pod, "exit/1")
        eventually("the restart", lambda: pod.container("user-container")["restartCount"] == restarts)
        eventually("an answer", lambda: served_by(space) == pod.name)
    wait_until(space, "ksvc/hello", "Ready", "True")
    assert "anteroom/failed-start" in space.get("deployment/hello-00001-deployment")["metadata"]["labels"]
