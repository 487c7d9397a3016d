"""No request is lost but those that the app took with it."""

import pytest

from cluster.kube import WORKERS, Client, Pod, eventually, shipped
from cluster.shapes import APP, SIDECAR, revision, start

# The API server's address is replaced by one inside the pod.
ELSEWHERE = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "9443"}
API_TROUBLE = {
    "no-rights": ({"spec": {"serviceAccountName": "default"}}, "deploy/rbac.yaml"),
    "no-token": ({"spec": {"automountServiceAccountToken": False}}, "automountServiceAccountToken"),
    "refusing-api": ({"sidecar": ELSEWHERE}, "refused"),
    "silent-api": ({"sidecar": ELSEWHERE, "app": {"SILENT_PORT": "9443"}}, "no answer in time"),
}
MANIFESTS = {
    "knative": lambda: revision(replicas=2, pod_watch="on"),
    "deployment.yaml": lambda: shipped("deployment.yaml"),
    "entrypoint": lambda: shipped("entrypoint/deployment.yaml"),
}


def logged(log: str, verb: str) -> list[str]:
    """The paths of the load's requests that the app says it has `verb`."""
    return [line.split()[1] for line in log.splitlines() if line.startswith(f"{verb} /") and "-" in line]


def check_crash_under_load(client: Client, pod: Pod) -> None:
    """The app reads one request of each worker and exits. The workers' next requests arrive while it is down."""
    with client.load(f"{pod.ip}:8012") as load:
        client.order(pod, f"crash-with/{WORKERS}")
        eventually("the restart", lambda: pod.container(APP)["restartCount"] == 1)
        load.wait_for_more(pod)
    log = pod.log(APP, previous="true") + pod.log(APP)
    assert len(logged(log, "swallowed")) == WORKERS
    assert sorted(answer.path for answer in load.failures()) == sorted(logged(log, "swallowed"))
    assert all(answer.status == 502 and answer.proxy_status for answer in load.failures())
    assert sorted(logged(log, "served")) == sorted(answer.path for answer in load.answers if answer.status == 200)
    pod.wait_until_healthy_is("True")
    assert pod.container(SIDECAR)["restartCount"] == 0


def test_a_crash_fails_only_the_requests_that_the_app_had(space, client):
    [pod] = start(space, revision())
    check_crash_under_load(client, pod)
    assert eventually("the exit", lambda: pod.status()["lastExit"])["code"] == 1
    # The app serves again before kubelet counts the restart.
    eventually("the restart to be counted", lambda: pod.status()["restartCount"] == 1)


@pytest.mark.parametrize("trouble", API_TROUBLE)
def test_trouble_with_the_api_server_leaves_traffic_alone(space, client, trouble):
    settings, complaint = API_TROUBLE[trouble]
    [pod] = start(space, revision(pod_watch="on", **settings))
    healthy = pod.condition()
    assert healthy["status"] == "True"
    eventually("the complaint", lambda: complaint in pod.log(SIDECAR))
    assert pod.condition() == healthy
    check_crash_under_load(client, pod)
    assert pod.status()["lastExit"] is None
    assert pod.log(SIDECAR).count("cannot watch the Pod") == 1


def test_without_rights_a_health_check_notices_an_idle_apps_death(space, client):
    [pod] = start(space, revision(spec={"serviceAccountName": "default"}))
    client.order(pod, "stay-down", "exit/1")
    assert pod.wait_until_healthy_is("Unknown")["reason"] == "Unreachable"
    assert pod.condition("Ready")["status"] == "False"
    client.order(pod, "come-back")
    pod.wait_until_healthy_is("True")


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_a_rolling_update_and_a_deletion_lose_no_request(space, client, manifest):
    start(space, MANIFESTS[manifest]())
    space.kubectl("scale", "deployment/hello", "--replicas", "2")
    old = space.rolled_out()
    with client.load(space.service_address()) as load:
        for pod in old:
            load.wait_for_more(pod)
        space.kubectl("rollout", "restart", "deployment/hello")
        new = [pod for pod in space.rolled_out() if pod not in old]
        for pod in new:
            load.wait_for_more(pod)
        deleted, survivor = new
        space.kubectl("delete", "pod", deleted.name, "--wait=false")
        # That they go within this wait, and not at the end of the grace period, is part of the test.
        eventually("the pods to be gone", lambda: not {*old, deleted} & {*space.pods()})
        load.wait_for_more(survivor)
    assert load.failures() == []
    # Exits during a drain are not failures.
    assert space.items("event", fieldSelector="source=anteroom") == []
    assert space.items("event", fieldSelector="reason=FailedPreStopHook") == []


def test_the_shipped_deployment_reports_a_crash(space, client):
    pod, _ = start(space, shipped("deployment.yaml"))
    client.order(pod, "exit/3")
    assert eventually("the exit", lambda: pod.status("anteroom")["lastExit"])["code"] == 3
    assert [event["reason"] for event in eventually("the Event", pod.events)] == ["ExitCode3"]
