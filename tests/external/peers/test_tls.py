"""Port 8112 and the metrics port over TLS, against curl and OpenSSL."""

import http.client
import json
import re
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import support
from peers.helpers import HEALTH_CHECK, App, certificate, get, observability, refusal, running, server_context, tool

NAME = "kn-user-default"
AES_128, AES_256 = "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"
CBC = "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA"


def prefixed(settings: dict[str, str]) -> dict[str, str]:
    return {f"QUEUE_PROXY_TLS_{name}": value for name, value in settings.items()}


@contextmanager
def secured(folder: Path, app: App, key: str = "ec", **settings: str) -> Iterator[support.Proxy]:
    certificate(folder, key=key)
    with support.sidecar(folder, app.port, "--tls-dir", str(folder), **prefixed(settings)) as proxy:
        yield proxy


def handshake(proxy: support.Proxy, *options: str) -> str | None:
    result = tool("openssl", "s_client", "-connect", f"{proxy.ip}:8112", *options)
    return result.stdout if result.returncode == 0 else None


def curl(proxy: support.Proxy, port: int, path: str, *options: str | Path) -> str:
    """Verifies the certificate. Returns the body, then the HTTP version and the status."""
    trust = ["--cacert", f"{proxy.folder}/tls.crt", "--resolve", f"{NAME}:{port}:{proxy.ip}", "--noproxy", "*"]
    return tool("curl", "-sw", " %{http_version} %{http_code}", *trust, *options, f"https://{NAME}:{port}{path}").stdout


@pytest.mark.parametrize("key", ["ec", "rsa:2048"])
def test_both_protocols_are_offered_and_plain_http_stays_open(tmp_path, app, key):
    with secured(tmp_path, app, key) as proxy:
        assert curl(proxy, 8112, "/", "--http1.1").endswith("} 1.1 200")
        assert curl(proxy, 8112, "/", "--no-alpn").endswith("} 1.1 200")
        assert curl(proxy, 8112, "/", "--http2", "-A", "kube-probe/1", "-H", "K-Network-Probe: queue") == "queue 2 200"
        assert get(proxy)[0] == 200


def test_one_certificate_is_served_for_any_name(tmp_path, app):
    with secured(tmp_path, app) as proxy:
        for options in (["-servername", "data-plane.knative.dev"], ["-noservername"]):
            assert re.search(f"subject=CN ?= ?{NAME}", handshake(proxy, *options))


def test_a_new_certificate_is_taken_and_a_bad_one_is_not_while_a_connection_stays_open(tmp_path, app):
    with secured(tmp_path, app) as proxy:
        context = ssl.create_default_context(cafile=tmp_path / "tls.crt")
        context.check_hostname = False
        with closing(http.client.HTTPSConnection(proxy.ip, 8112, context=context, timeout=60)) as connection:
            connection.connect()
            connection.auto_open = 0
            connection.request("GET", "/hold")
            renewed, renewed_key = certificate(tmp_path / "next", "renewed")
            renewed.replace(tmp_path / "tls.crt")
            support.wait_for("a warning", lambda: "keeping the old TLS certificate" in proxy.stderr())
            assert NAME in handshake(proxy)
            renewed_key.replace(tmp_path / "tls.key")
            support.wait_for("the reload", lambda: "loaded a new TLS certificate" in proxy.stderr())
            assert "renewed" in handshake(proxy)
            app.release.set()
            assert json.load(connection.getresponse())
            connection.request("GET", "/")
            assert connection.getresponse().status == 200


@pytest.mark.parametrize(
    ("settings", "taken", "refused"),
    [
        ({}, ["-tls1_3"], ["-tls1_2"]),
        ({"MIN_VERSION": "1.2"}, ["-tls1_2", "-tls1_3"], []),
        ({"MIN_VERSION": "1.2", "MAX_VERSION": "1.2"}, ["-tls1_2"], ["-tls1_3"]),
        (
            {"MIN_VERSION": "1.2", "CIPHER_SUITES": AES_256},
            ["-tls1_2 -cipher ECDHE-ECDSA-AES256-GCM-SHA384", "-tls1_3 -ciphersuites TLS_AES_128_GCM_SHA256"],
            ["-tls1_2 -cipher ECDHE-ECDSA-AES128-GCM-SHA256"],
        ),
        ({"CURVE_PREFERENCES": "CurveP384, X25519"}, ["-groups P-384", "-groups X25519"], ["-groups P-256"]),
        ({"CURVE_PREFERENCES": "X25519MLKEM768,P-256"}, ["-groups P-256"], ["-groups X25519"]),
    ],
)
def test_versions_ciphers_and_curves(tmp_path, app, settings, taken, refused):
    with secured(tmp_path, app, **settings) as proxy:
        assert [options for options in taken + refused if handshake(proxy, *options.split())] == taken


def test_what_rustls_lacks_is_named_and_the_rest_is_used(tmp_path, app):
    lists = {"CIPHER_SUITES": f"{CBC},{AES_128}", "CURVE_PREFERENCES": "P-521,P-256"}
    with secured(tmp_path, app, MIN_VERSION="1.2", **lists) as proxy:
        assert "ECDHE-ECDSA-AES128-GCM-SHA256" in handshake(proxy, "-tls1_2")
    assert f"QUEUE_PROXY_TLS_CIPHER_SUITES: rustls cannot offer {CBC}" in proxy.stderr()
    assert "QUEUE_PROXY_TLS_CURVE_PREFERENCES: rustls cannot offer P-521" in proxy.stderr()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MIN_VERSION": "1.1"}, "QUEUE_PROXY_TLS_MIN_VERSION"),
        ({"MAX_VERSION": "1.2"}, "QUEUE_PROXY_TLS_MAX_VERSION"),
        ({"CURVE_PREFERENCES": "P-1"}, "QUEUE_PROXY_TLS_CURVE_PREFERENCES"),
        ({"CURVE_PREFERENCES": "CurveP521"}, "rustls cannot offer CurveP521"),
        ({"MIN_VERSION": "1.2", "CIPHER_SUITES": CBC}, f"rustls cannot offer {CBC}"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(tmp_path, settings, message):
    certificate(tmp_path)
    assert message in refusal("--tls-dir", tmp_path, **prefixed(settings))


def test_a_cipher_list_does_not_matter_while_tls_1_2_is_off(tmp_path, app):
    with secured(tmp_path, app, CIPHER_SUITES=CBC) as proxy:
        assert handshake(proxy)


def test_a_key_of_another_certificate_stops_the_start(tmp_path):
    certificate(tmp_path)
    certificate(tmp_path / "other")[1].replace(tmp_path / "tls.key")
    assert "not a usable pair" in refusal("--tls-dir", tmp_path)


def test_without_both_files_tls_is_off_and_its_settings_are_not_read(tmp_path, app):
    certificate(tmp_path)[1].unlink()
    with support.sidecar(tmp_path, app.port, "--tls-dir", str(tmp_path), QUEUE_PROXY_TLS_MIN_VERSION="x") as proxy:
        assert get(proxy)[0] == 200 and not handshake(proxy)


@pytest.mark.parametrize(
    ("mode", "expected"), [("", "200 200 200"), ("optional", "200 200 000"), ("require", "000 200 000")]
)
def test_metrics_over_tls_with_client_certificates(tmp_path, app, mode, expected):
    own, known, stranger = (
        certificate(tmp_path),
        certificate(tmp_path / "a", "scraper"),
        certificate(tmp_path / "b", "scraper"),
    )
    settings = {"CERT": own[0], "KEY": own[1], "CLIENT_AUTH": mode, "CLIENT_CA_FILE": mode and known[0]}
    variables = {f"METRICS_PROMETHEUS_TLS_{name}": str(value) for name, value in settings.items()}
    with support.sidecar(
        tmp_path, app.port, **observability(requestMetrics={"protocol": "prometheus"}), **variables
    ) as proxy:
        clients = [[], *(["--cert", pair[0], "--key", pair[1]] for pair in (known, stranger))]
        answers = [curl(proxy, 9091, "/metrics", *options) for options in clients]
    assert " ".join(answer[-3:] for answer in answers) == expected
    assert "target_info" in answers[1]


def test_an_https_probe_passes_a_self_signed_app(tmp_path):
    app = App(support.free_port())
    probe = {"httpGet": {"path": "/", "port": app.port, "host": "127.0.0.1", "scheme": "HTTPS"}}
    with (
        running(app, server_context(certificate(tmp_path, "anything"))),
        support.sidecar(tmp_path, app.port, SERVING_READINESS_PROBE=json.dumps(probe)) as proxy,
    ):
        assert get(proxy, headers=HEALTH_CHECK) == (200, b"queue")


def openssl(folder: Path, script: str) -> None:
    subprocess.run(script, shell=True, cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("joint", [b"", b"\n\xef\xbb\xbf", b"\xef\xbb\xbf"], ids=["no line end", "mark", "both"])
def test_a_joined_chain_with_a_version_1_certificate_is_served_whole(tmp_path, app, joint):
    request = "openssl req -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    openssl(
        tmp_path,
        f"""set -e
        {request} -x509 -subj /CN=root -keyout root.key -out root.crt
        {request} -x509 -subj /CN=intermediate -keyout middle.key -out middle.crt -CA root.crt -CAkey root.key
        {request} -subj /CN={NAME} -keyout tls.key | openssl x509 -req -CA middle.crt -CAkey middle.key -out leaf.crt""",
    )
    leaf, intermediate = ((tmp_path / name).read_bytes().strip() for name in ("leaf.crt", "middle.crt"))
    (tmp_path / "tls.crt").write_bytes(leaf + joint + intermediate)
    with support.sidecar(tmp_path, app.port, "--tls-dir", str(tmp_path)) as proxy:
        assert curl(proxy, 8112, "/", "--http1.1", "--cacert", tmp_path / "root.crt").endswith("} 1.1 200")
        assert "warn" not in proxy.stderr().lower()


@pytest.mark.parametrize("form", ["", "-traditional"])
def test_an_encrypted_key_is_called_that(tmp_path, form):
    certificate(tmp_path)
    openssl(tmp_path, f"openssl pkey -in tls.key {form} -aes256 -passout pass:secret -out locked && mv locked tls.key")
    assert "tls.key: it is encrypted" in refusal("--tls-dir", tmp_path)
