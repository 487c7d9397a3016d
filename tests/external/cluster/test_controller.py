"""The controller, installed from its manifest and with only the rights that this grants."""

import json
import os
import re
import signal
import subprocess

import pytest

from cluster import shapes
from cluster.kube import eventually, kubectl, shipped
from cluster.revisions import KNATIVES_CONDITIONS, RUNNING, SYSTEM, Revision, controller, events, exited, pod_status, waiting

pytestmark = pytest.mark.xdist_group("controller")

LABEL = "anteroom/failed-start"


@pytest.fixture(scope="module", autouse=True)
def installed():
    with controller("--recovery-period", "4s"):
        yield


def settle(space):
    """Pods are handled in order, so once a later failure is fully reported, so is everything before it."""
    marker = Revision.create(space, f"marker-{os.urandom(3).hex()}", service=None)
    marker.set_pod(0, exited(2), exited(1), restarts=1)
    eventually("the marker's label", lambda: LABEL in marker.deployment()["metadata"].get("labels", {}))
    eventually("the marker's Event", lambda: events(space).get(("Revision", marker.name, "ExitCode1")) == 2)


def leader():
    return SYSTEM.get("lease/anteroom-controller")["spec"].get("holderIdentity", "")


def test_one_replica_of_two_is_killed_for_memory_and_recovers(space):
    revision = Revision.create(space, "hello-1", pods=2)
    killed = exited(1, 137, "OOMKilled", "password=hunter2")
    revision.set_pod(1, killed)
    condition = revision.wait_until(status="False", severity="Warning", reason="OOMKilled")
    expected = "Container app of pod hello-1-1 ran out of memory and was killed (1 of 2 replicas affected): password=hunter2"
    assert condition["message"] == expected
    on_both = {("Revision", "hello-1", "OOMKilled"): 1, ("Service", "hello", "OOMKilled"): 1}
    eventually("the Events", lambda: events(space) == on_both)
    assert "hunter2" not in json.dumps(space.items("event"))

    revision.set_conditions(KNATIVES_CONDITIONS)
    assert revision.wait_until(status="False") == condition
    revision.set_pod(1, RUNNING, killed, restarts=1)
    recovered = revision.wait_until(status="True")
    revision.set_conditions(KNATIVES_CONDITIONS)
    assert revision.wait_until(status="True") == recovered
    assert revision.get()["status"]["conditions"] == [*KNATIVES_CONDITIONS, recovered]
    assert "labels" not in revision.deployment()["metadata"]


def test_an_image_that_cannot_be_pulled_is_reported_with_kubelets_reason(space):
    revision = Revision.create(space, "bare-1", service=None)
    revision.set_pod(0, waiting("ImagePullBackOff", "Back-off pulling image app"))
    assert revision.wait_until(status="False", reason="ImagePullBackOff")["message"].endswith("Back-off pulling image app")
    eventually("the Event", lambda: events(space) == {("Revision", "bare-1", "ImagePullBackOff"): 1})


def test_a_scale_down_is_no_failure_and_nothing_is_written(space):
    revision = Revision.create(space, "hello-1", pods=2)
    before = revision.get()
    space.patch("pod/hello-1-0", {"metadata": {"finalizers": ["example.com/hold"]}})
    space.kubectl("delete", "pod", "hello-1-0", "--wait=false")
    revision.set_pod(0, exited(1, 143))
    space.patch("pod/hello-1-0", {"metadata": {"finalizers": None}})
    settle(space)
    assert revision.get() == before
    assert all(name.startswith("marker") for _, name, _ in events(space))


def test_knative_is_woken_only_at_the_second_failed_start_with_no_replica_ready(space):
    revision = Revision.create(space, "hello-1", pods=2)
    metadata, deployment = revision.get()["metadata"], revision.deployment()
    first, second = exited(1), exited(2)
    revision.set_pod(1, waiting("ContainerCreating"))
    revision.set_pod(0, first)
    settle(space)
    revision.set_pod(1, RUNNING)
    revision.set_pod(0, second, first, restarts=1)
    settle(space)
    assert "labels" not in revision.deployment()["metadata"]

    revision.set_pod(1, waiting("ContainerCreating"))
    eventually("the label", lambda: LABEL in revision.deployment()["metadata"].get("labels", {}))
    after = revision.deployment()
    assert (after["spec"], after["metadata"]["generation"]) == (deployment["spec"], deployment["metadata"]["generation"])
    assert revision.get()["metadata"] | {"resourceVersion": ""} == metadata | {"resourceVersion": ""}


def test_knative_is_never_woken_for_a_revision_that_has_been_ready(space):
    revision = Revision.create(space, "hello-1")
    revision.set_conditions([{"type": "Ready", "status": "True"}])
    revision.set_pod(0, exited(2), exited(1), restarts=1)
    revision.wait_until(status="False")
    revision.set_conditions(KNATIVES_CONDITIONS)
    revision.wait_until(status="False")
    settle(space)
    assert "labels" not in revision.deployment()["metadata"]


def test_a_serving_revision_is_not_written_to_while_knative_would_find_only_crashed_replicas(space):
    # One pod is ready, though the Deployment does not say so yet. The other stays down, so that its failure cannot expire.
    revision = Revision.create(space, "hello-1", pods=2)
    revision.set_conditions([{"type": "Ready", "status": "True"}])
    space.kubectl("scale", "deployment/hello-1-deployment", "--replicas", "1")
    before, crash = revision.get(), exited(1)
    revision.set_pod(0, crash)
    revision.set_pod(0, waiting("CrashLoopBackOff"), crash, restarts=1)
    settle(space)
    assert revision.get() == before and events(space)[("Revision", "hello-1", "ExitCode1")] == 1
    [wanted] = eventually("the Deployment's pod", lambda: space.items("pod", labelSelector="app=hello-1"))
    space.patch(f"pod/{wanted['metadata']['name']}/status", {"status": pod_status(RUNNING)})
    revision.wait_until(status="False", reason="ExitCode1")


def test_each_way_of_never_getting_ready_is_named_and_outlives_its_pod(space):
    def pod(app=None, probe=None, container=None, spec=None):
        sidecar = {"SERVING_READINESS_PROBE": json.dumps({"httpGet": {"port": 8080, "path": probe}, "periodSeconds": 1})} if probe else {}
        template = shapes.revision(app=app, sidecar=sidecar, spec=spec)["items"][0]["spec"]["template"]
        template["spec"]["containers"][0] |= {"lifecycle": None, **(container or {})}
        return template

    on_its_address = [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}, {"name": "LISTEN", "value": "$(IP):8080"}]
    liveness = {"httpGet": {"port": 8080, "path": "/missing"}, "periodSeconds": 2, "initialDelaySeconds": 2, "failureThreshold": 1}
    silent, unmounted = pod(), pod()
    silent["spec"]["containers"][1] |= {"image": os.environ["TEST_APP_IMAGE"], "args": ["idle"], "securityContext": None}
    unmounted["spec"]["volumes"][0] = {"name": "state", "secret": {"secretName": "tls"}}
    cases = {
        "port": (pod({"LISTEN": "0.0.0.0:3000"}), "Unknown", "PortClosed", "port 8080 (connection refused); something listens on 3000, 9000"),
        "address": (pod(container={"env": on_its_address}), "Unknown", "PortClosed", "the app listens only on the pod's address"),
        "missing": (pod(probe="/missing"), "Unknown", "ProbeFailed", "the HTTP probe answered 404"),
        "hang": (pod(probe="/hang"), "Unknown", "ProbeTimeout", "got no answer"),
        "silent": (silent, "Unknown", "ContainersNotReady", "does not listen on its port 8080, or fails its readiness probe"),
        "unschedulable": (pod(spec={"nodeSelector": {"gpu": "yes"}}), "Unknown", "Unschedulable", "node affinity/selector"),
        "volume": (unmounted, "Unknown", "FailedMount", 'secret "tls" not found'),
        "liveness": (pod(container={"livenessProbe": liveness}), "False", "LivenessProbeFailed", "failed its liveness probe"),
        "secret": (pod(container={"envFrom": [{"secretRef": {"name": "keys"}}]}), "False", "CreateContainerConfigError", 'secret "keys" not found'),
    }  # fmt: skip
    revisions = {name: Revision.create(space, name, pods=0) for name in cases}
    for name, (template, *_) in cases.items():
        revisions[name].run_pod(template)
    for name, (_, status, reason, words) in cases.items():
        revisions[name].wait_until(status=status, reason=reason)
        eventually(f"{words} on {name}", lambda: words in revisions[name].condition()["message"])
    assert 'secret \\"keys\\" not found' in json.dumps(space.items("event", fieldSelector="source=anteroom-controller"))
    assert "hunter2" not in json.dumps(space.items("revision"))
    assert "something listens on 3000" in space.kubectl("logs", "port", "--container", "queue-proxy")

    space.kubectl("delete", "pods", "--all", "--now")
    for name, (_, status, reason, words) in cases.items():
        if status == "Unknown":
            revisions[name].set_conditions([{"type": "Ready", "status": "False", "reason": "ProgressDeadlineExceeded"}])
            assert words in revisions[name].wait_until(status="False", reason=reason)["message"]


def test_a_crash_loop_is_one_event_and_the_replica_that_takes_over_repeats_nothing(space, client):
    revision, runs = Revision.create(space, "hello-1"), [{}]
    for number in range(4):
        runs.append(exited(number))
        revision.set_pod(0, runs[-1], runs[-2], restarts=number)
        revision.set_pod(0, waiting("CrashLoopBackOff"), runs[-1], restarts=number)
    counted = {("Revision", "hello-1", "ExitCode1"): 4, ("Service", "hello", "ExitCode1"): 4}
    eventually("the Events", lambda: events(space) == counted)
    revision.wait_until(status="False", reason="ExitCode1")
    settle(space)
    before, first = (revision.get(), revision.deployment()), leader()
    metrics = {pod.name: client.call(f"{pod.ip}:8025", "/metrics").body for pod in SYSTEM.pods()}
    assert [name for name, text in metrics.items() if "anteroom_controller_leader 1 " in text.replace("leader 1 on", "")] == [first.split("_")[0]]

    # Where the suite runs on the node itself, the process can be killed with no chance to give up its Lease.
    for pid in subprocess.run(["pgrep", "-f", "^/anteroom-controller"], capture_output=True, text=True).stdout.split():
        with open(f"/proc/{pid}/environ") as environment:
            if f"HOSTNAME={first.split('_')[0]}" in environment.read().split("\0"):
                os.kill(int(pid), signal.SIGKILL)
                break
    else:
        SYSTEM.kubectl("delete", "pod", first.split("_")[0])
    eventually("another replica to act", lambda: leader() not in ("", first))
    settle(space)
    assert (revision.get(), revision.deployment()) == before
    assert counted.items() <= events(space).items()
    assert not any(re.search("forbidden", pod.log("controller"), re.I) for pod in SYSTEM.pods())


def test_the_clean_up_of_the_plain_manifests_takes_back_the_condition_and_the_label(space):
    """It stops the controller, so it comes last."""
    revision = Revision.create(space, "hello-1")
    revision.set_pod(0, exited(2), exited(1), restarts=1)
    eventually("the label", lambda: LABEL in revision.deployment()["metadata"].get("labels", {}))
    SYSTEM.kubectl("scale", "deployment/anteroom-controller", "--replicas", "0")
    kubectl("apply", "--filename", "-", stdin=shipped("clean-up.yaml"))
    try:
        SYSTEM.kubectl("wait", "job/anteroom-clean-up", "--for", "condition=Complete", "--timeout", "120s")
    finally:
        kubectl("delete", "--filename", "-", stdin=shipped("clean-up.yaml"))
    assert revision.get()["status"]["conditions"] == KNATIVES_CONDITIONS
    assert "labels" not in revision.deployment()["metadata"]
