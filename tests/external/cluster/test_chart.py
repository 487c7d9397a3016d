"""The Helm chart: its policy, its dashboard and alerts, and its removal."""

import json
import os
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack

import pytest
from support import ROOT, free_port

from cluster import api, chart, shapes
from cluster.kube import Namespace, eventually, kubectl
from cluster.revisions import GROUP, Revision, crd, exited

pytestmark = pytest.mark.xdist_group("controller")

THEIRS = "example.com/queue:1"
OPT_IN = {"anteroom/sidecar": "true"}
FILES = ROOT / "deploy/chart/files"


@pytest.fixture(scope="module", autouse=True)
def installed():
    with crd():
        try:
            notes = chart.install("sidecar.settings.queue-depth=1000000", "sidecar.settings.stall-timeout=false")
            if "has no MutatingAdmissionPolicy" in notes:
                pytest.skip("needs MutatingAdmissionPolicy")
            yield
        finally:
            chart.uninstall()
            kubectl("delete", "namespace", chart.NAMESPACE, "--wait=false")


def knatives_pod(annotations, image=THEIRS, **environment):
    """As Knative makes it by default: with no volume for the annotations."""
    template = shapes.revision(sidecar=environment)["items"][0]["spec"]["template"]
    sidecar = template["spec"]["containers"][-1]
    del sidecar["volumeMounts"], template["spec"]["volumes"][-1], template["spec"]["serviceAccountName"]
    sidecar["image"] = image
    metadata = {"name": "hello", "labels": {f"{GROUP}/revision": "hello-1", "app": "hello"}, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def effect(space, pod):
    """Whether it gets anteroom, how often its sidecar has the annotations mounted, and its queue depth."""
    admitted = space.create("pod", pod, dryRun="All")
    sidecar = admitted["spec"]["containers"][-1]
    mounts = [mount["mountPath"] for mount in sidecar.get("volumeMounts", [])].count("/etc/podinfo")
    return sidecar["image"] == os.environ["TEST_IMAGE"], mounts, admitted["metadata"].get("annotations", {}).get("anteroom/queue-depth")


def test_only_a_service_or_a_namespace_that_asks_gets_anteroom_and_its_settings(space):
    untouched, swapped = (False, 0, None), (True, 1, "1000000")
    eventually("the policy", lambda: effect(space, knatives_pod(OPT_IN)) == swapped)
    not_knatives, bare, mounted, sidecarless = (knatives_pod(OPT_IN) for _ in range(4))
    not_knatives["metadata"]["labels"] = {}
    bare["spec"] |= {"volumes": None, "automountServiceAccountToken": False}
    del bare["spec"]["containers"][0]["volumeMounts"]
    mounted["spec"]["containers"][-1]["volumeMounts"] = [{"name": "state", "mountPath": "/etc/podinfo"}]
    del sidecarless["spec"]["containers"][-1]
    for pod, expected in [
        (knatives_pod(None), untouched),
        (knatives_pod({"anteroom/sidecar": " True"}), swapped),
        (knatives_pod({"anteroom/sidecar": "false"}), untouched),
        (knatives_pod(OPT_IN | {"anteroom/queue-depth": "5"}), (True, 1, "5")),
        (knatives_pod(None, os.environ["TEST_IMAGE"]), swapped),
        (knatives_pod({"anteroom/queue-depth": "5"}), (False, 1, "5")),
        (not_knatives, untouched),
        (bare, swapped),
        (mounted, swapped),
        (sidecarless, untouched),
    ]:
        assert effect(space, pod) == expected, pod["metadata"]
    kubectl("label", "namespace", space.name, "anteroom/sidecar=true")
    eventually("the label", lambda: effect(space, knatives_pod(None)) == swapped)
    assert effect(space, knatives_pod({"anteroom/sidecar": "false"})) == untouched


def test_a_policy_that_breaks_lets_the_pod_through(space):
    broken = [{"op": "replace", "path": "/spec/variables/2/expression", "value": "object.spec.containers.size() + 5"}]
    policy = json.loads(kubectl("get", "mutatingadmissionpolicy", "anteroom", "--output", "json"))
    mended = [broken[0] | {"value": policy["spec"]["variables"][2]["expression"]}]
    try:
        kubectl("patch", "mutatingadmissionpolicy", "anteroom", "--type", "json", "--patch", json.dumps(broken))
        eventually("Knative's own sidecar", lambda: effect(space, knatives_pod(OPT_IN)) == (False, 0, None))
    finally:
        kubectl("patch", "mutatingadmissionpolicy", "anteroom", "--type", "json", "--patch", json.dumps(mended))
    eventually("anteroom", lambda: effect(space, knatives_pod(OPT_IN))[0])


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus, and a route to the pods")
def test_every_query_of_the_dashboard_finds_data_in_a_real_prometheus(space, client, tmp_path):
    annotations = OPT_IN | {"anteroom/concurrency": "1", "anteroom/queue-depth": "1", "anteroom/hold-limit": "lots"}
    space.apply(knatives_pod(annotations, OBSERVABILITY_CONFIG='{"requestMetrics":{"protocol":"prometheus"}}'))
    space.kubectl("wait", "pod/hello", "--for", "condition=Ready", "--timeout", "120s")
    [pod], port = space.pods(), free_port()
    assert [line for line in pod.log("queue-proxy").splitlines() if "is ignored" in line and "hold-limit" not in line] == []
    assert "anteroom/hold-limit is ignored" in pod.log("queue-proxy")

    def job(address, path="/metrics", **labels):
        return {"job_name": address + path, "metrics_path": path, "static_configs": [{"targets": [address], "labels": labels}]}

    node = json.loads(kubectl("get", "nodes", "--output", "json"))["items"][0]["metadata"]["name"]
    jobs = [job(f"{pod.ip}:9091", namespace=space.name, pod=pod.name), job(api.address(), f"/api/v1/nodes/{node}/proxy/metrics/cadvisor")]
    jobs += [job(f"{it.ip}:8025") for it in Namespace(chart.NAMESPACE).pods()]
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": jobs, "rule_files": [str(FILES / "alerts.yaml")]}
    (tmp_path / "config").write_text(json.dumps(config))
    options = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address=127.0.0.1:{port}"]

    def ask(path, **query):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(query)}") as response:
                return json.load(response)["data"]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, (query, error.read())
            return {}

    def finds(expression):
        query = expression.replace("$namespace", space.name).replace("$__rate_interval", "2m")
        return any(series["value"][1] != "NaN" for series in ask("query", query=query).get("result", []))

    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    of_an_outage = [query for query in queries if " unless " in query]
    with ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(["prometheus", *options], stderr=subprocess.DEVNULL)).terminate)
        # Four clients are too many for one slot and one place in the queue.
        with client.load(f"{pod.ip}:8012") as load:
            for query in set(queries) - set(of_an_outage):
                eventually(query, lambda: finds(query))
            rules = eventually("an alert", lambda: ask("alerts")["alerts"] and ask("rules")["groups"][0]["rules"])
        assert any("queue full" in answer.body for answer in load.failures())
        assert {rule["health"] for rule in rules} == {"ok"} and rules[0]["alerts"][0]["labels"]["outcome"] == "queue_full"
        client.order(pod, "stay-down", "exit/1")
        assert len(of_an_outage) == 1 and eventually("the outage", lambda: finds(of_an_outage[0]))


def test_uninstalling_clears_the_revisions_and_leaves_the_pods_serving(space, client):
    """It comes last."""
    space.apply(knatives_pod(OPT_IN))
    revision = Revision.create(space, "failing")
    revision.set_pod(0, exited(2), exited(1), restarts=1)
    eventually("the label", lambda: "labels" in revision.deployment()["metadata"])
    space.kubectl("wait", "pod/hello", "--for", "condition=Ready", "--timeout", "120s")
    chart.uninstall()
    assert revision.condition() == {} and "labels" not in revision.deployment()["metadata"]
    assert client.call(f"{space.pods()[0].ip}:8012").body == "hello"
    later = knatives_pod(OPT_IN)
    later["metadata"]["name"] = "later"
    eventually("the policy to go", lambda: effect(space, later) == (False, 0, None))
    assert "anteroom-clean-up" not in kubectl("get", "clusterroles,clusterrolebindings")
