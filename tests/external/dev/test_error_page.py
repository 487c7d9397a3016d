"""The error page in headless Chromium."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from dev.session import Session, session
from playwright.sync_api import expect
from support import free_port, wait_for

MARKUP = "</pre><img src=x onerror='window.injected=1'><script>window.injected=1</script> &amp;"
FAILING = f"""
print("\\x1b[1;31mred\\x1b[0m \\x1b]8;;file:///app.py\\x07link\\x1b]8;;\\x07")
print({MARKUP!r})
raise SystemExit(1)
"""
WORKING = """
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(f"<h1>serving {self.path}</h1>".encode())

ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Hello).serve_forever()
"""
NGINX = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {anteroom}; }} }}
}}
"""


@pytest.fixture
def crashed(tmp_path: Path) -> Iterator[Session]:
    (tmp_path / "app.py").write_text(FAILING)
    with session(tmp_path, "--", sys.executable, "app.py") as dev:
        wait_for("the exit", lambda: dev.proxy.condition("Ready").get("reason") == "ExitCode1")
        yield dev


def test_output_is_shown_as_text_without_colour_codes(crashed, page):
    response = page.goto(crashed.proxy.url())
    assert response.status == 503
    expect(page.locator(".reason")).to_have_text("ExitCode1")
    wait_for("the output", lambda: page.locator("pre").text_content().splitlines() == ["red link", MARKUP])
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.injected") is None


def test_the_page_follows_the_failure_and_reloads_on_recovery(crashed, page):
    page.goto(crashed.proxy.url("/cart?item=7"))
    expect(page.locator("pre")).to_contain_text("red link")
    (crashed.folder / "app.py").write_text("def (( = ;\n")
    expect(page.locator("pre")).to_contain_text("SyntaxError")
    (crashed.folder / "app.py").write_text(WORKING)
    expect(page.locator("h1")).to_have_text("serving /cart?item=7")


def test_a_slow_start_shows_its_output_and_then_the_app(tmp_path, page):
    gate = "import os, time\nprint('compiling')\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
    (tmp_path / "app.py").write_text(gate + WORKING)
    with session(tmp_path, "--", sys.executable, "app.py") as dev:
        page.goto(dev.proxy.url())
        expect(page.locator("h1")).to_have_text("Waiting for the app")
        expect(page.locator("pre")).to_have_text("compiling")
        (tmp_path / "go").touch()
        expect(page.locator("h1")).to_have_text("serving /")


@pytest.mark.parametrize("width", [1400, 360])
def test_the_error_is_in_view_and_long_lines_wrap(tmp_path, page, width):
    noise, stack = "console.log('starting\\n'.repeat(20) + 'x'.repeat(400));", "Error.stackTraceLimit = 50;"
    (tmp_path / "app.js").write_text(f"{noise}\n{stack}\nconst call = (n) => n ? call(n - 1) : undefined.port;\ncall(60);")
    page.set_viewport_size({"width": width, "height": 700})
    with session(tmp_path, "--", "node", "app.js") as dev:
        wait_for("the exit", lambda: dev.proxy.condition("Ready").get("reason") == "ExitCode1")
        page.goto(dev.proxy.url())
        for place in [".error", "pre mark"]:
            expect(page.locator(place)).to_contain_text("TypeError: Cannot read properties of undefined")
            expect(page.locator(place)).to_be_in_viewport()
        for box in ["html", "pre"]:
            assert page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth"), box


def test_a_refresh_after_a_save_is_never_stale_and_a_broken_edit_recovers(tmp_path, page):
    (tmp_path / "app.py").write_text(WORKING)
    with session(tmp_path, "--watch", ".", "--", sys.executable, "app.py") as dev:
        page.goto(dev.proxy.url())
        expect(page.locator("h1")).to_have_text("serving /")
        (tmp_path / "app.py").write_text(WORKING.replace("serving", "edited"))
        assert "edited /" in page.reload().text()

        (tmp_path / "app.py").write_text("def (( = ;\n")
        assert page.reload().status == 503
        expect(page.locator(".error")).to_contain_text("SyntaxError")
        assert "edited /" in dev.get().text

        (tmp_path / "app.py").write_text(WORKING.replace("serving", "repaired"))
        expect(page.locator("h1")).to_have_text("repaired /")


@pytest.fixture
def nginx_port(crashed: Session, tmp_path_factory: pytest.TempPathFactory) -> Iterator[int]:
    """Stock nginx rewrites Host and adds no forwarding header, so its visitors look local."""
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    (folder / "nginx.conf").write_text(NGINX.format(port=port, anteroom=crashed.proxy.url("")))
    with subprocess.Popen([shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as nginx:
        try:
            wait_for("nginx", lambda: socket.create_connection(("127.0.0.1", port))).close()
            yield port
        finally:
            nginx.terminate()


@pytest.mark.parametrize("host", ["visitor.test", "localhost"])
def test_a_visitor_behind_nginx_gets_the_reason_alone(nginx_port, page, host):
    polls, fetches = [], []
    page.on("request", lambda request: (polls if "anteroom-poll" in request.headers else fetches).append(request.url))
    response = page.goto(f"http://{host}:{nginx_port}/")
    expect(page.locator(".reason")).to_have_text("ExitCode1")
    wait_for("the page to follow the app", lambda: page.title() and len(polls) >= 3)
    assert "red link" not in response.text() + page.content()
    # A remote visitor's browser must not even call its own machine.
    assert any("/output" in url for url in fetches) == (host == "localhost")


def test_other_clients_get_plain_text_with_the_output_only_on_request(tmp_path):
    (tmp_path / "app.py").write_text(FAILING)
    for flags in [(), ("--show-output",)]:
        with session(tmp_path, *flags, "--", sys.executable, "app.py") as dev:
            answer = wait_for("the exit", lambda: "ExitCode1" in (answer := dev.get()).text and answer)
            assert (answer.status, answer.from_anteroom, MARKUP in answer.text) == (503, True, bool(flags))
            assert "<html" not in answer.text and "\x1b" not in answer.text
