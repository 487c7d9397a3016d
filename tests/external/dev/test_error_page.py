"""The error page in headless Chromium."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from dev.session import Session, session
from playwright.sync_api import expect
from support import wait_for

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


def test_a_forwarded_visitor_gets_the_reason_alone(crashed, page):
    page.set_extra_http_headers({"X-Forwarded-For": "127.0.0.1"})
    page.goto(crashed.proxy.url())
    expect(page.locator(".reason")).to_have_text("ExitCode1")
    assert "red link" not in page.content()


def test_other_clients_get_plain_text(crashed):
    answer = wait_for("the output", lambda: (answer := crashed.get()) and MARKUP in answer.text and answer)
    assert (answer.status, answer.from_anteroom) == (503, True)
    assert "ExitCode1" in answer.text
    assert "<html" not in answer.text and "\x1b" not in answer.text
