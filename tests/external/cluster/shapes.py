"""A Deployment and a Service like those that Knative's controller makes for a Revision."""

import os
from collections.abc import Mapping, Sequence

from cluster.api import Json
from cluster.kube import Namespace, Pod, shipped
from support import sidecar_environment

APP = "user-container"
SIDECAR = "queue-proxy"
HELPER = "helper"
HELPER_CONTROL_PORT = 9001

FROM_THE_POD = {
    "SERVING_NAMESPACE": "metadata.namespace",
    "SERVING_POD": "metadata.name",
    "SERVING_POD_IP": "status.podIP",
    "HOST_IP": "status.hostIP",
}
OTHER_DEFAULTS = {
    "REVISION_RESPONSE_START_TIMEOUT_SECONDS": "0",
    "REVISION_IDLE_TIMEOUT_SECONDS": "0",
    "ENABLE_HTTP2_AUTO_DETECTION": "false",
    "ENABLE_HTTP_FULL_DUPLEX": "false",
    "ENABLE_MULTI_CONTAINER_PROBES": "false",
    "OBSERVABILITY_CONFIG": '{"tracing":{"protocol":"none"},"metrics":{"protocol":"none"},'
    '"runtime":{"profiling":"disabled","exportInterval":15000000000},"requestMetrics":{"protocol":"none"}}',
    "QUEUE_PROXY_TLS_MIN_VERSION": "",
    "QUEUE_PROXY_TLS_MAX_VERSION": "",
    "QUEUE_PROXY_TLS_CIPHER_SUITES": "",
    "QUEUE_PROXY_TLS_CURVE_PREFERENCES": "",
    "ROOT_CA": "",
}


def variables(values: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]


def user_container(name: str, environment: Mapping[str, str]) -> Json:
    return {
        "name": name,
        "image": os.environ["TEST_APP_IMAGE"],
        "env": variables(environment),
        "resources": {"limits": {"memory": "64Mi"}},
        "volumeMounts": [{"name": "state", "mountPath": "/state", "subPath": name}],
        "lifecycle": {"preStop": {"httpGet": {"path": "/wait-for-drain", "port": 8022}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def helper() -> Json:
    return user_container(HELPER, {"PORT": "8081", "CONTROL_PORT": str(HELPER_CONTROL_PORT)})


def sidecar_container(environment: Mapping[str, str]) -> Json:
    literal = sidecar_environment(8080, **(OTHER_DEFAULTS | dict(environment)))
    literal = {name: value for name, value in literal.items() if name not in {"HOSTNAME", *FROM_THE_POD}}
    fields = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in FROM_THE_POD.items()]
    ports = {"http-autometric": 9090, "http-usermetric": 9091, "queue-port": 8012, "https-port": 8112}
    return {
        "name": SIDECAR,
        "image": os.environ["TEST_IMAGE"],
        "env": variables(literal) + fields,
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "resources": {"requests": {"cpu": "25m"}},
        "volumeMounts": [{"name": "pod-info", "mountPath": "/etc/podinfo", "readOnly": True}],
        "readinessProbe": {"httpGet": {"port": 8012, "httpHeaders": [{"name": "K-Network-Probe", "value": "queue"}]}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def revision(
    *,
    replicas: int = 1,
    pod_watch: str = "auto",
    app: Mapping[str, str] | None = None,
    sidecar: Mapping[str, str] | None = None,
    helpers: Sequence[Json] = (),
    spec: Json | None = None,
) -> Json:
    """`app` and `sidecar` add variables and `spec` overrides the Pod's. Tuning is by annotation, as under Knative."""
    labels = {"app": "hello"}
    serving = user_container(APP, {"PORT": "8080", **(app or {})})
    serving["ports"] = [{"name": "user-port", "containerPort": 8080}]
    annotations_file = {"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}}
    template = {
        "metadata": {
            "labels": labels,
            "annotations": {"anteroom/pod-watch": pod_watch, "anteroom/drain-quiet-period": "5s"},
        },
        "spec": {
            "serviceAccountName": "anteroom",
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 300,
            "containers": [*helpers, serving, sidecar_container(sidecar or {})],
            "volumes": [
                {"name": "state", "emptyDir": {}},
                {"name": "pod-info", "downwardAPI": {"items": [annotations_file]}},
            ],
            **(spec or {}),
        },
    }
    deployment = {
        "replicas": replicas,
        "selector": {"matchLabels": labels},
        "strategy": {"rollingUpdate": {"maxUnavailable": 0}},
        "template": template,
    }
    service = {"selector": labels, "ports": [{"name": "http", "port": 80, "targetPort": 8012}]}
    items = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "hello"}, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "hello"}, "spec": service},
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def start(space: Namespace, manifest: str | Json) -> list[Pod]:
    space.apply(shipped("rbac.yaml"))
    space.apply(manifest)
    return space.rolled_out()
