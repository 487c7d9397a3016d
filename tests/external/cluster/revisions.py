"""Stand-ins for Knative's objects, with pods that no kubelet runs, so that a test can write their status."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cluster.api import Json
from cluster.kube import Namespace, eventually, kubectl, shipped

SYSTEM = Namespace("anteroom-system")
GROUP = "serving.knative.dev"
KNATIVES_CONDITIONS = [
    {"type": "Active", "status": "Unknown", "severity": "Info", "reason": "Queued", "lastTransitionTime": "2026-01-05T10:00:00Z"},
    {"type": "Ready", "status": "Unknown", "reason": "Deploying", "lastTransitionTime": "2026-01-05T10:00:00Z"},
]  # fmt: skip
RUNNING: Json = {"running": {}}


@contextmanager
def crd() -> Iterator[None]:
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    spec = {"group": GROUP, "scope": "Namespaced", "names": {"kind": "Revision", "plural": "revisions"}, "versions": [version]}
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    # `create` fails on a cluster with the real Knative, which these stand-ins would confuse.
    kubectl("create", "--filename", "-", stdin=json.dumps(head | {"metadata": {"name": f"revisions.{GROUP}"}, "spec": spec}))
    try:
        eventually("the CRD", lambda: kubectl("get", "revisions", "--output", "json"))
        yield
    finally:
        kubectl("delete", "crd", f"revisions.{GROUP}")


@contextmanager
def controller(*arguments: str) -> Iterator[None]:
    """deploy/controller.yaml as it ships, but for the image and these arguments."""
    manifest = shipped("controller.yaml").replace("          env:\n", f"          args: {json.dumps(arguments)}\n          env:\n")
    with crd():
        try:
            kubectl("apply", "--filename", "-", stdin=manifest)
            SYSTEM.kubectl("rollout", "status", "deployment/anteroom-controller", "--timeout", "120s")
            yield
        finally:
            kubectl("delete", "--filename", "-", "--wait=false", stdin=manifest)


def exited(run: int, code: int = 1, reason: str = "Error", message: str = "") -> Json:
    """One call for each exit, since it is stamped with the time."""
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {"terminated": {"exitCode": code, "reason": reason, "message": message, "finishedAt": now, "containerID": f"test://{run}"}}


def waiting(reason: str, message: str = "") -> Json:
    return {"waiting": {"reason": reason, "message": message}}


def pod_status(state: Json, last: Json | None = None, restarts: int = 0) -> Json:
    """The pod is ready if its container runs."""
    container = {"name": "app", "image": "app", "imageID": "", "ready": state == RUNNING, "restartCount": restarts}
    return {
        "phase": "Running",
        "conditions": [{"type": "Ready", "status": str(state == RUNNING)}],
        "containerStatuses": [container | {"state": state, "lastState": last or {}}],
    }


def pod_template(labels: dict[str, str]) -> Json:
    return {"metadata": {"labels": labels}, "spec": {"schedulerName": "nobody", "containers": [{"name": "app", "image": "app"}]}}


@dataclass(frozen=True)
class Revision:
    space: Namespace
    name: str

    @classmethod
    def create(cls, space: Namespace, name: str, pods: int = 1, service: str | None = "hello") -> "Revision":
        revision = cls(space, name)
        space.create("revision", {"apiVersion": f"{GROUP}/v1", "kind": "Revision", "metadata": {"name": name}})
        revision.set_conditions(KNATIVES_CONDITIONS)
        labels = revision.labels() | ({f"{GROUP}/service": service, f"{GROUP}/serviceUID": "the-service"} if service else {})
        spec = {"replicas": 0, "selector": {"matchLabels": {"app": name}}, "template": pod_template({"app": name})}
        space.create("deployment", {"metadata": {"name": f"{name}-deployment"}, "spec": spec})
        for number in range(pods):
            pod = pod_template(labels)
            pod["metadata"]["name"] = f"{name}-{number}"
            space.create("pod", pod)
            revision.set_pod(number, RUNNING)
        return revision

    def labels(self) -> dict[str, str]:
        return {f"{GROUP}/revision": self.name, f"{GROUP}/revisionUID": self.get()["metadata"]["uid"]}

    def run_pod(self, template: Json) -> None:
        """One that kubelet does run, with no rights."""
        metadata = template["metadata"] | {"name": self.name, "labels": self.labels() | {"app": "hello"}}
        spec = template["spec"] | {"serviceAccountName": "default", "terminationGracePeriodSeconds": 1}
        self.space.create("pod", {"metadata": metadata, "spec": spec})

    def get(self) -> Json:
        return self.space.get(f"revision/{self.name}")

    def deployment(self) -> Json:
        return self.space.get(f"deployment/{self.name}-deployment")

    def set_conditions(self, conditions: list[Json]) -> None:
        self.space.patch(f"revision/{self.name}/status", {"status": {"conditions": conditions}})

    def set_pod(self, number: int, state: Json, last: Json | None = None, restarts: int = 0) -> None:
        self.space.patch(f"pod/{self.name}-{number}/status", {"status": pod_status(state, last, restarts)})

    def condition(self) -> Json:
        return next((it for it in self.get()["status"]["conditions"] if it["type"] == "ReplicasHealthy"), {})

    def wait_until(self, **fields: str) -> Json:
        def matching() -> Json | None:
            condition = self.condition()
            return condition if fields.items() <= condition.items() else None

        return eventually(f"{fields} on {self.name}", matching)


def events(space: Namespace) -> dict[tuple[str, str, str], int]:
    """The controller's, as kind, name and reason with their count. Each must be a Warning, and the only one of its key."""
    items = space.items("event", fieldSelector="source=anteroom-controller")
    counts = {(it["involvedObject"]["kind"], it["involvedObject"]["name"], it["reason"]): it["count"] for it in items}
    assert len(counts) == len(items) and all(it["type"] == "Warning" for it in items), items
    return counts
