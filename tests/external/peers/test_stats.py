"""The autoscaler's stats, read by Google's protobuf library."""

import urllib.request
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, unknown_fields

import support
from peers.helpers import send

Field = descriptor_pb2.FieldDescriptorProto
DOUBLES = ["concurrent", "proxied_concurrent", "count", "proxied_count", "uptime"]


def stat_class() -> Any:
    fields = [("pod_name", Field.TYPE_STRING), *[(name, Field.TYPE_DOUBLE) for name in DOUBLES]]
    file = descriptor_pb2.FileDescriptorProto(name="stat.proto", package="knative", syntax="proto3")
    message = file.message_type.add(name="Stat")
    for number, (name, kind) in enumerate(fields, start=1):
        message.field.add(name=name, number=number, type=kind, label=Field.LABEL_OPTIONAL)
    return message_factory.GetMessages([file])["knative.Stat"]


Stat = stat_class()


def scrape(proxy: support.Proxy) -> Any:
    with urllib.request.urlopen(f"http://{proxy.ip}:9090/metrics", timeout=60) as response:
        assert response.headers["Content-Type"] == "application/protobuf"
        body = response.read()
    stat = Stat.FromString(body)
    assert len(body) <= 336, "the autoscaler reads no more"
    assert len(unknown_fields.UnknownFieldSet(stat)) == 0 and stat.SerializeToString() == body
    return stat


def test_running_and_waiting_requests_are_reported_under_the_longest_pod_name(tmp_path, app):
    with support.sidecar(tmp_path, app.port, SERVING_POD="p" * 253, CONTAINER_CONCURRENCY="1") as proxy:
        clients = [send(proxy, b"/hold"), send(proxy, b"/hold"), send(proxy, b"/hold", b"K-Proxy-Request: activator")]

        def reports(concurrent, proxied):
            stat = scrape(proxy)
            return (round(stat.concurrent, 6), round(stat.proxied_concurrent, 6)) == (concurrent, proxied) and stat

        stat = support.wait_for("three requests", lambda: reports(3, 1))
        assert stat.pod_name == "p" * 253 and stat.uptime > 0
        for client in clients:
            client.close()
        support.wait_for("no requests", lambda: reports(0, 0))


def test_arrivals_are_counted_while_the_app_is_not_ready(tmp_path):
    with support.sidecar(tmp_path, support.free_port()) as proxy:

        def counted():
            send(proxy, b"/", b"K-Proxy-Request: activator").close()
            stat = scrape(proxy)
            return stat.count > 0 and stat

        stat = support.wait_for("an arrival", counted)
        assert stat.proxied_count == stat.count
