"""anteroom as PID 1 of the app's container, from deploy/entrypoint/."""

import pytest

from cluster.kube import Namespace, Pod, eventually, shipped


@pytest.fixture
def pod(space: Namespace) -> Pod:
    space.apply(shipped("entrypoint/deployment.yaml"))
    [pod] = space.rolled_out()
    return pod


def test_an_exit_gives_its_code_and_output_to_kubelet(pod, client):
    assert pod.status("app", admin=8024)["conditions"][0]["status"] == "True"
    client.order(pod, "exit/3")
    end = eventually("the exit", lambda: pod.last_end("app"))
    assert end["exitCode"] == 3
    # The Pod's policy is `File`, so this can only have come from the termination log.
    assert end["message"].startswith("Container failed with: ")
    assert "fatal: lost the database connection" in end["message"]
    eventually("the restart", lambda: client.call(f"{pod.ip}:8080").status == 200)


def test_an_out_of_memory_kill_is_read_from_the_cgroup(pod, client):
    kills_whole_container = pod.run("app", "/app", "read", "/sys/fs/cgroup/memory.oom.group").strip() == "1"
    client.order(pod, "exhaust-memory")
    end = eventually("the exit", lambda: pod.last_end("app"))
    assert end["exitCode"] == 137
    if kills_whole_container:
        # anteroom dies with the app, so only kubelet can say it.
        assert end["reason"] == "OOMKilled"
    else:
        assert "OOMKilled" in end["message"]
        assert "allocating" in end["message"]


def test_sigkill_alone_is_not_an_out_of_memory_kill(pod):
    [app] = [process for process in pod.processes("app") if process.command == "/app"]
    # The container may end before this command has returned.
    with pod.spawn("app", "/app", "kill", str(app.pid)):
        end = eventually("the exit", lambda: pod.last_end("app"))
    assert end["exitCode"] == 137
    assert "SIGKILL" in end["message"]
    assert "OOMKilled" not in end["message"]


def test_orphans_are_reaped(pod, client):
    client.order(pod, "abandon")
    processes = pod.processes("app")
    assert next(process for process in processes if process.pid == 1).command.startswith("/anteroom run")
    [orphan] = [process for process in processes if process.command == "/app orphan"]
    assert orphan.parent == 1
    pod.run("app", "/app", "kill", str(orphan.pid))
    # A zombie would stay in the list.
    eventually("the orphan to be reaped", lambda: orphan.pid not in [process.pid for process in pod.processes("app")])
    assert client.call(f"{pod.ip}:8080").status == 200
    assert pod.container("app")["restartCount"] == 0
