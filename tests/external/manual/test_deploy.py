"""What can be checked of deploy/chart without a cluster."""

import subprocess
from pathlib import Path

import pytest
from support import ROOT

CHART = ROOT / "deploy/chart"
API = "admissionregistration.k8s.io"


def template(*options: str) -> str:
    return subprocess.run(["helm", "template", CHART, *options], check=True, capture_output=True, text=True).stdout


def test_the_plain_manifests_are_what_the_chart_gives(tmp_path):
    subprocess.run([ROOT / "deploy/render", tmp_path], check=True)
    rendered = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert len(rendered) == 3 and rendered == {name: (ROOT / "deploy" / name).read_text() for name in rendered}


@pytest.mark.parametrize("served", [[], ["v1beta1"], ["v1"], ["v1beta1", "v1"]])
def test_the_policy_has_the_newest_version_that_the_cluster_serves(served):
    rendered = template(*(f"--api-versions={API}/{version}/MutatingAdmissionPolicy" for version in served))
    assert [line for line in rendered.splitlines() if API in line] == [f"apiVersion: {API}/{version}" for version in served[-1:]] * 2


def test_monitors_and_rules_come_only_with_their_operator():
    kinds = ["PodMonitor", "PrometheusRule"]
    with_operator = template(*(f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in kinds))
    assert all(f"kind: {kind}" in with_operator and f"kind: {kind}" not in template() for kind in kinds)
    assert "{{ $labels.pod }} refuses" in with_operator


def test_settings_stay_what_was_typed_and_a_misspelt_value_is_named(tmp_path):
    values = tmp_path / "values.yaml"
    values.write_text("sidecar:\n  settings:\n    hold-limit: 1000000\n    drain-timeout: off\n    stream: \"/a'\\\"b\"\n")
    rendered = template("--values", str(values), f"--api-versions={API}/v1/MutatingAdmissionPolicy")
    assert """{"anteroom/drain-timeout":"off","anteroom/hold-limit":"1000000","anteroom/stream":"/a'\\"b"}""" in rendered
    refused = subprocess.run(["helm", "template", CHART, "--set", "sidecar.imgae=x"], capture_output=True, text=True)
    assert refused.returncode != 0 and "imgae" in refused.stderr


def test_each_alert_fires_for_its_trouble_and_for_nothing_else():
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts.yaml")], check=True)
