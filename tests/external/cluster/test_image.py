import json

import pytest

from cluster.kube import eventually, kubectl
from cluster.shapes import APP, SIDECAR, revision, start


def test_the_image_runs_with_no_privileges(space, client):
    [pod] = start(space, revision(spec={"shareProcessNamespace": True}))
    assert client.call(f"{pod.ip}:8012").status == 200

    # The Pod names no user and no command, so both are the image's.
    [sidecar] = [process for process in pod.processes(APP) if process.command == "/anteroom sidecar"]
    assert sidecar.user != 0
    assert "CapEff:\t0000000000000000\n" in pod.run(APP, "/app", "read", f"/proc/{sidecar.pid}/status")
    mounts = [line.split() for line in pod.run(APP, "/app", "read", f"/proc/{sidecar.pid}/mounts").splitlines()]
    assert ["ro" in options.split(",") for _, point, _, options, *_ in mounts if point == "/"] == [True]


@pytest.mark.release
def test_the_image_is_small(space):
    [pod] = start(space, revision())
    node, name = pod.get()["spec"]["nodeName"], pod.container(SIDECAR)["image"]

    def size():
        images = json.loads(kubectl("get", "node", node, "--output", "json"))["status"]["images"]
        return next((image["sizeBytes"] for image in images if name in (image["names"] or [])), None)

    assert eventually("the node to list the image", size) <= 15_000_000
