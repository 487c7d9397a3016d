"""The chart beside a real Knative, which must be installed with its own sidecar. TEST_INGRESS must name the ingress as host:port."""

import http.client
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster import chart
from cluster.kube import eventually

pytestmark = [
    pytest.mark.skipif("TEST_INGRESS" not in os.environ, reason="needs Knative and TEST_INGRESS"),
    pytest.mark.xdist_group("controller"),
]

OPT_IN = {"anteroom/sidecar": "true", "anteroom/drain-quiet-period": "2s"}


@pytest.fixture(scope="module", autouse=True)
def installed():
    chart.install()
    yield
    chart.uninstall()


def deploy(space, scale=1, name="hello", annotations=None, container=None, traffic=None, **variables):
    container = {
        "image": os.environ["TEST_APP_IMAGE"],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": {"limits": {"memory": "64Mi"}},
        "volumeMounts": [{"name": "state", "mountPath": "/state"}],
    } | (container or {})
    template = {
        "metadata": {"annotations": {"autoscaling.knative.dev/min-scale": str(scale)} | (annotations or {})},
        "spec": {"containers": [container], "volumes": [{"name": "state", "emptyDir": {}}], "timeoutSeconds": 60},
    }
    head = {"apiVersion": "serving.knative.dev/v1", "kind": "Service", "metadata": {"name": name}}
    space.apply(head | {"spec": {"template": template, "traffic": traffic}})


def condition(resource, name):
    return next((it for it in resource.get("status", {}).get("conditions", []) if it["type"] == name), {})


def wait_until(space, resource, name, status):
    def matching():
        found = condition(space.get(resource), name)
        return found.get("status") == status and found

    return eventually(f"{name}={status} on {resource}", matching)


def served_by(space, name="hello"):
    """The name of the pod that answers, if any does."""
    connection = http.client.HTTPConnection(os.environ["TEST_INGRESS"], timeout=90)
    connection.request("GET", "/", headers={"Host": f"{name}.{space.name}.example.com"})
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
    assert "anteroom/failed-start" not in space.get("deployment/hello-00001-deployment")["metadata"]["labels"]


def test_a_service_stays_ready_while_it_wakes_from_zero_and_crashes_twice(space):
    space.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "app"}})
    deploy(space, 0, annotations=OPT_IN | {"autoscaling.knative.dev/window": "6s"}, container={"envFrom": [{"configMapRef": {"name": "app"}}]})
    wait_until(space, "ksvc/hello", "Ready", "True")
    eventually("zero", lambda: not space.pods())
    ready = condition(space.get("ksvc/hello"), "Ready")
    space.kubectl("patch", "configmap/app", "--patch", json.dumps({"data": {"FAIL_FIRST_STARTS": "2"}}))
    eventually("an answer", lambda: served_by(space))
    assert wait_until(space, "revision/hello-00001", "ReplicasHealthy", "False")["reason"] == "ExitCode1"
    assert condition(space.get("ksvc/hello"), "Ready") == ready


def test_a_wake_from_zero_that_times_out_keeps_its_cause_until_a_pod_is_ready(space):
    space.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "app"}})
    quick = {"autoscaling.knative.dev/window": "6s", "serving.knative.dev/progress-deadline": "15s"}
    deploy(space, 0, annotations=OPT_IN | quick, container={"envFrom": [{"configMapRef": {"name": "app"}}]})
    wait_until(space, "ksvc/hello", "Ready", "True")
    eventually("zero", lambda: not space.pods())
    space.kubectl("patch", "configmap/app", "--patch", json.dumps({"data": {"LISTEN": "0.0.0.0:3000"}}))
    request = http.client.HTTPConnection(os.environ["TEST_INGRESS"])
    request.request("GET", "/", headers={"Host": f"hello.{space.name}.example.com"})
    wait_until(space, "revision/hello-00001", "ReplicasHealthy", "Unknown")
    request.close()
    eventually("zero", lambda: not space.pods())
    assert wait_until(space, "revision/hello-00001", "ReplicasHealthy", "False")["reason"] == "PortClosed"
    space.kubectl("patch", "configmap/app", "--patch", json.dumps({"data": {"LISTEN": None}}))
    eventually("an answer", lambda: served_by(space))
    wait_until(space, "revision/hello-00001", "ReplicasHealthy", "True")


def test_each_way_of_never_getting_ready_is_named_before_and_after_knative_gives_up(space):
    def probe(path, kind="readinessProbe", **more):
        return {kind: {"httpGet": {"path": path}, **more}}

    cases = {
        "port": (OPT_IN, {"env": [{"name": "LISTEN", "value": "0.0.0.0:3000"}]}, "PortClosed", "something listens on 3000"),
        "missing": (OPT_IN, probe("/missing"), "ProbeFailed", "answered 404"),
        "hang": (OPT_IN, probe("/hang"), "ProbeTimeout", "no answer"),
        "theirs": ({}, probe("/missing"), "ContainersNotReady", "fails its readiness probe"),
        "large": (OPT_IN, {"resources": {"requests": {"memory": "9Ti"}}}, "Unschedulable", "Insufficient memory"),
        "secret": (OPT_IN, {"envFrom": [{"secretRef": {"name": "keys"}}]}, "CreateContainerConfigError", 'secret "keys" not found'),
    }
    # With a min-scale, Knative sometimes starts over after it has given up.
    for name, (annotations, container, *_) in cases.items():
        deploy(space, 0, name, annotations | {"serving.knative.dev/progress-deadline": "30s"}, container)
    assert wait_until(space, "revision/port-00001", "ReplicasHealthy", "Unknown")["reason"] == "PortClosed"
    for name, (*_, reason, words) in cases.items():
        eventually(f"no pod of {name}", lambda: space.get(f"deployment/{name}-00001-deployment")["spec"]["replicas"] == 0)
    space.kubectl("delete", "pods", "--all", "--now")
    for name, (*_, reason, words) in cases.items():
        found = wait_until(space, f"revision/{name}-00001", "ReplicasHealthy", "False")
        assert found["reason"] == reason and words in found["message"], found
        print(found)


def test_a_kill_by_the_liveness_probe_is_named(space):
    liveness = {"httpGet": {"path": "/missing"}, "initialDelaySeconds": 3, "failureThreshold": 1}
    deploy(space, annotations=OPT_IN, container={"livenessProbe": liveness})
    assert wait_until(space, "revision/hello-00001", "ReplicasHealthy", "False")["reason"] == "LivenessProbeFailed"


def test_one_revision_tries_anteroom_beside_others_and_uninstalling_leaves_all_serving(space):
    """It comes last."""
    deploy(space, name="other")
    deploy(space)
    wait_until(space, "ksvc/hello", "Ready", "True")
    deploy(space, annotations=OPT_IN, traffic=[{"revisionName": "hello-00001", "percent": 90}, {"latestRevision": True, "percent": 10}])
    deploy(space, name="failing", FAIL_AT_START="no database")
    wait_until(space, "revision/failing-00001", "ContainerHealthy", "False")

    def all_serve():
        for name, revision in [("other", "other-00001"), ("hello", "hello-00001"), ("hello", "hello-00002")]:
            eventually(f"an answer from {revision}", lambda: any(served_by(space, name).startswith(revision) for _ in range(20)))

    all_serve()
    assert [pod.name[:11] for pod in space.pods() if "Starting queue-proxy: anteroom" in pod.log("queue-proxy")] == ["hello-00002"]
    chart.uninstall()
    assert "ReplicasHealthy" not in json.dumps(space.items("revision")) and "failed-start" not in json.dumps(space.items("deployment"))
    all_serve()
    assert all(served_by(space) for _ in range(100))

    space.kubectl("delete", "pods", "--selector", "anteroom/sidecar", "--now")
    all_serve()
    assert space.items("pod", labelSelector="anteroom/sidecar") == []
