"""Apps that end connections, move, or speak another protocol than their clients."""

import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack

import pytest
import support
from peers.helpers import App, certificate, running, server_context, tool
from support import free_port, wait_for

NGINX = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
  access_log access.log; keepalive_requests 100;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{ listen 127.0.0.1:{port} http2; return 200 ok; }}
}}
"""


@pytest.mark.parametrize("size", [100, 20_000])
def test_no_post_is_lost_or_repeated_when_nginx_sends_goaway(tmp_path, size):
    port = free_port()
    (tmp_path / "nginx.conf").write_text(NGINX.format(port=port))
    (tmp_path / "body").write_bytes(bytes(size))
    with ExitStack() as stack:
        command = [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        proxy = stack.enter_context(support.sidecar(tmp_path, port))
        load = ["h2load", "-n3000", "-c4", "-m16", "-d", tmp_path / "body", proxy.url()]
        assert "status codes: 3000 2xx" in subprocess.check_output(load, text=True, timeout=120)
        wait_for("nginx's log", lambda: (tmp_path / "access.log").read_text().count("POST") >= 3000)
    assert (tmp_path / "access.log").read_text().count("POST") == 3000


def test_a_host_name_is_resolved_again_when_its_address_refuses(tmp_path):
    app_port, port, hosts = free_port(), free_port(), tmp_path / "hosts"
    hosts.write_text("127.0.0.2 app.test\n")
    own_hosts = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    anteroom = [support.BINARY, "run", "--listen", str(port), "--admin", "0", "--upstream", f"app.test:{app_port}"]
    app = [sys.executable, "-m", "http.server", "--bind", "127.0.0.3", str(app_port)]
    with ExitStack() as stack:
        for command in ([*own_hosts, *anteroom], app):
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)
        wait_for("anteroom", lambda: socket.create_connection(("127.0.0.1", port))).close()
        hosts.write_text("127.0.0.3 app.test\n")
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/hosts", timeout=60) as response:
            assert response.read() == b"127.0.0.3 app.test\n"


@pytest.mark.parametrize("options", [[], ["-d", "x"], ["--http2-prior-knowledge"], ["--http2-prior-knowledge", "-HContent-Type: application/grpc"]])
def test_an_app_that_speaks_tls_is_named_as_the_cause(tmp_path, options):
    app = App(free_port())
    with running(app, server_context(certificate(tmp_path))), support.run(tmp_path, "--upstream", str(app.port)) as proxy:
        assert "the app speaks TLS" in tool("curl", "-s", "--noproxy", "*", *options, proxy.url()).stdout
        wait_for("the warning", lambda: "turn TLS off in the app" in proxy.stderr())


def test_a_plain_probe_of_an_app_that_speaks_tls_says_so(tmp_path):
    app = App(free_port())
    with (
        running(app, server_context(certificate(tmp_path))),
        support.run(tmp_path, "--upstream", str(app.port), "--probe", "http:/") as proxy,
    ):
        wait_for("the cause", lambda: "the port speaks TLS" in proxy.condition("Ready")["message"])


def test_an_h2c_client_is_served_by_an_http1_app(tmp_path, app):
    with support.run(tmp_path, "--upstream", str(app.port)) as proxy:
        assert "status codes: 200 2xx" in tool("h2load", "-n200", "-c2", "-m2", proxy.url()).stdout
