"""The API server, through one `kubectl proxy`. Starting kubectl for each poll costs more than the cluster itself."""

import atexit
import functools
import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from http.client import HTTPResponse
from typing import Any, Literal

Json = dict[str, Any]
Method = Literal["GET", "POST", "PATCH", "DELETE"]

# By kubectl's name for each kind: its API group, and the name of its collection.
KINDS = {
    "configmap": ("api/v1", "configmaps"),
    "deployment": ("apis/apps/v1", "deployments"),
    "endpointslice": ("apis/discovery.k8s.io/v1", "endpointslices"),
    "event": ("api/v1", "events"),
    "ksvc": ("apis/serving.knative.dev/v1", "services"),
    "lease": ("apis/coordination.k8s.io/v1", "leases"),
    "pod": ("api/v1", "pods"),
    "revision": ("apis/serving.knative.dev/v1", "revisions"),
    "service": ("api/v1", "services"),
    "serviceaccount": ("api/v1", "serviceaccounts"),
}


class ClusterError(Exception):
    """The API server or kubectl has refused something."""


@functools.cache
def address() -> str:
    proxy = subprocess.Popen(["kubectl", "proxy", "--port", "0"], stdout=subprocess.PIPE, text=True)
    atexit.register(proxy.terminate)
    assert proxy.stdout
    return proxy.stdout.readline().removeprefix("Starting to serve on ").strip()


def path(namespace: str, resource: str) -> str:
    """`resource` is a kind, `kind/name`, or `kind/name/subresource`."""
    kind, *rest = resource.split("/")
    group, collection = KINDS[kind]
    return "/".join([group, "namespaces", namespace, collection, *rest])


def send(method: Method, path: str, body: Json | None = None, **query: str) -> HTTPResponse:
    url = f"http://{address()}/{path}?{urllib.parse.urlencode(query)}"
    headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers, method=method)
    try:
        return urllib.request.urlopen(request, timeout=150)
    except urllib.error.HTTPError as error:
        raise ClusterError(f"{method} {path}: {error.read().decode()}") from None


def call(method: Method, path: str, body: Json | None = None, **query: str) -> Json:
    with send(method, path, body, **query) as response:
        return json.load(response)


def watch(path: str) -> Iterator[Json]:
    # From any version: the API server's cache may never catch up with the newest one, which a pod has set.
    with send("GET", path, watch="true", resourceVersion="0") as lines:
        for event in map(json.loads, lines):
            assert event["type"] != "ERROR", event
            yield event["object"]
