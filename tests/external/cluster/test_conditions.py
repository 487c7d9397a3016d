"""The sidecar with the rights of deploy/rbac.yaml: what it reports, and where."""

import os

import pytest

from cluster.kube import eventually, shipped
from cluster.shapes import APP, HELPER, HELPER_CONTROL_PORT, SIDECAR, helper, revision, start

LAST_WORDS = "fatal: lost the database connection"


def test_a_version_that_fails_at_start_gets_no_traffic_and_says_why(space, client):
    [old] = start(space, revision())
    with client.load(space.service_address()) as load:
        space.apply(revision(app={"FAIL_AT_START": "SyntaxError: Unexpected token ="}))
        [new] = eventually("the new pod", lambda: [pod for pod in space.pods() if pod != old])

        def has_failed_again():
            assert space.endpoints() == {old.name}
            return new.container(APP)["restartCount"] >= 1 and new.last_end(APP)

        eventually("a restart", has_failed_again)
        condition = new.wait_until_healthy_is("False")
        assert condition["reason"] == "ExitCode1"
        assert condition["message"] == "Container failed with: SyntaxError: Unexpected token ="
        answer = client.call(f"{new.ip}:8012")
        assert answer.status == 503
        assert "ExitCode1" in answer.body + answer.proxy_status
        assert "SyntaxError" not in answer.body + answer.proxy_status
        load.wait_for_more(old)
        assert space.endpoints() == {old.name}
    assert not new.container(SIDECAR)["ready"]
    assert load.failures() == []
    assert {answer.body for answer in load.answers} == {old.name}


def test_a_container_that_cannot_start_is_not_called_an_exit(space, client):
    manifest = revision()
    manifest["items"][0]["spec"]["template"]["spec"]["containers"][0]["command"] = ["/absent"]
    space.apply(shipped("rbac.yaml"))
    space.apply(manifest)
    [pod] = eventually("the pod", space.pods)
    eventually("a second attempt", lambda: pod.status()["restartCount"] >= 1)
    condition = pod.wait_until_healthy_is("False")
    assert condition["reason"] == "RevisionFailed"
    assert "/absent" in condition["message"]
    assert client.call(f"{pod.ip}:8012").status == 503
    assert [event["reason"] for event in eventually("the Event", pod.events)] == ["RevisionFailed"]
    assert pod.status()["lastExit"] is None


def test_an_out_of_memory_kill_is_named(space, client):
    [pod] = start(space, revision(pod_watch="on"))
    client.order(pod, "stay-down", "exhaust-memory")
    assert pod.wait_until_healthy_is("False")["reason"] == "OOMKilled"
    last_exit = pod.status()["lastExit"]
    assert (last_exit["code"], last_exit["oomKilled"]) == (137, True)
    assert [event["reason"] for event in eventually("the Event", pod.events)] == ["OOMKilled"]


@pytest.mark.parametrize("pod_watch", ["on", "auto"])
def test_a_crash_of_one_replica_is_reported_on_that_pod_until_it_recovers(space, client, pod_watch):
    crashing, other = start(space, revision(replicas=2, pod_watch=pod_watch))
    untouched = other.condition()
    client.order(crashing, "stay-down", "exit/3")

    condition = crashing.wait_until_healthy_is("False")
    assert condition["reason"] == "ExitCode3"
    assert LAST_WORDS in condition["message"]
    # During a restart, the Pod's status can lack the exit for a moment.
    assert eventually("the exit", lambda: crashing.last_end(APP))["exitCode"] == 3
    assert "ExitCode3" in crashing.log(SIDECAR)
    # A container that runs again is not healthy before it passes its probe.
    eventually("the restart", lambda: crashing.status()["restartCount"] == 1)
    assert crashing.condition() == condition

    client.order(crashing, "come-back")
    crashing.wait_until_healthy_is("True")
    assert crashing.condition("Ready")["status"] == "True"
    assert crashing.status()["lastExit"]["code"] == 3
    assert client.call(f"{crashing.ip}:8012").status == 200
    assert untouched["status"] == "True"
    assert other.condition() == untouched
    assert other.events() == []


def test_each_failure_is_one_event(space, client):
    # This helper may end the sidecar, whose user it shares.
    peer = helper() | {"securityContext": {"runAsUser": 65532}}
    [pod] = start(space, revision(pod_watch="on", spec={"shareProcessNamespace": True}, helpers=[peer]))
    client.order(pod, "exit/3")
    # The exit has now been in `state`, and is in `lastState`.
    eventually("the restart", lambda: pod.status()["restartCount"] == 1)
    eventually("the Event", pod.events)

    # A new sidecar finds the same exit there.
    [sidecar] = [process for process in pod.processes(HELPER) if process.command == "/anteroom sidecar"]
    pod.run(HELPER, "/app", "kill", str(sidecar.pid))
    eventually("a new sidecar", lambda: pod.container(SIDECAR)["restartCount"] == 1)
    eventually("the old exit", lambda: pod.status()["lastExit"])
    pod.wait_until_healthy_is("True")

    # Events go out in order, so any repeat of the first would be there before the second.
    client.order(pod, "exit/4")
    eventually("the second Event", lambda: any(event["reason"] == "ExitCode4" for event in pod.events()))
    events = pod.events()
    assert sorted((it["reason"], it["type"], it["count"]) for it in events) == [
        ("ExitCode3", "Warning", 1),
        ("ExitCode4", "Warning", 1),
    ]
    assert all(APP in event["message"] and LAST_WORDS not in event["message"] for event in events)
    assert eventually("the exit", lambda: pod.last_end(APP))["finishedAt"] in [event["firstTimestamp"] for event in events]
    assert "ExitCode4" in space.kubectl("describe", "pod", pod.name).partition("\nEvents:")[2]


def test_a_helpers_crash_is_reported_by_name_and_stops_no_traffic(space, client):
    [pod] = start(space, revision(helpers=[helper()]))
    with client.load(f"{pod.ip}:8012") as load:
        client.order(pod, "exit/5", port=HELPER_CONTROL_PORT)
        eventually("the restart", lambda: pod.container(HELPER)["restartCount"] == 1)
        pod.wait_until_healthy_is("True")
        # kubelet waits 10 s before a second restart, which is the time to look.
        client.order(pod, "exit/6", port=HELPER_CONTROL_PORT)
        condition = pod.wait_until_healthy_is("False")
        assert condition["reason"] == "ExitCode6"
        assert f"container {HELPER}" in condition["message"]
        assert pod.condition("Ready")["status"] == "True"
        load.wait_for_more(pod)
        pod.wait_until_healthy_is("True")
    assert load.failures() == []
    assert sorted(it["reason"] for it in pod.events() if HELPER in it["message"]) == ["ExitCode5", "ExitCode6"]
    assert pod.status()["restartCount"] == 0


def test_the_watch_works_without_the_right_to_publish(space, client):
    space.apply(shipped("rbac.yaml"))
    space.kubectl("delete", "rolebinding", "anteroom-events")
    space.apply(revision(pod_watch="on"))
    [pod] = space.rolled_out()
    client.order(pod, "stay-down", "exit/3")
    assert pod.wait_until_healthy_is("False")["reason"] == "ExitCode3"
    eventually("the complaint", lambda: "may not create events" in pod.log(SIDECAR))
    assert pod.events() == []


def test_the_knative_patch_changes_only_the_image(space):
    before = {"queue-sidecar-image": "example.com/queue:1", "progress-deadline": "600s"}
    space.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "config-deployment"}, "data": before})
    space.kubectl("patch", "configmap/config-deployment", "--type", "merge", "--patch", shipped("knative-patch.yaml"))
    assert space.get("configmap/config-deployment")["data"] == before | {
        "queue-sidecar-image": os.environ["TEST_IMAGE"]
    }
