"""A save reaches Chromium and the debugger."""

import json
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import pytest
from dev.session import Session, session
from playwright.sync_api import expect
from support import free_port

# It compresses whenever it may, answers 304 whenever it is asked to, and streams its page.
NODE = """
const http = require("http"), zlib = require("zlib"), fs = require("fs");
globalThis.version = "VERSION";
http.createServer((request, response) => {
  if (request.url === "/style.css") {
    response.writeHead(200, { "Content-Type": "text/css", "Cache-Control": "max-age=3600" });
    return response.end(fs.readFileSync("style.css"));
  }
  if (process.env.VISITS && request.url === "/") fs.writeFileSync(process.env.VISITS, `${performance.now()}`);
  if (request.method === "POST") fs.appendFileSync("posts.log", "x");
  if (request.headers["if-none-match"]) return response.writeHead(304).end();
  const headers = { "Content-Type": "text/html", ETag: '"same"', "Content-Security-Policy": process.env.POLICY ?? "default-src 'self'" };
  const page = `<!doctype html><link rel=stylesheet href=/style.css><h1>${version} ${request.method}</h1>`;
  if (/gzip/.test(request.headers["accept-encoding"])) {
    return response.writeHead(200, { ...headers, "Content-Encoding": "gzip" }).end(zlib.gzipSync(page));
  }
  response.writeHead(200, headers).write(page);
  setImmediate(() => response.end("<form method=post><button>send</button></form></body></html>"));
}).listen(process.env.PORT, "127.0.0.1");
"""
# With no Content-Type, as many a first app has.
PYTHON = """
import os, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

version = "VERSION"
# Long enough for the debugger's port to be taken for the app's.
time.sleep(0.5)

class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"<h1>{version} {os.environ['GREETING']}</h1>".encode())

ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Page).serve_forever()
"""
EVALUATE = """(url) => new Promise((resolve) => {
  const socket = window.inspector = new WebSocket(url);
  socket.onopen = () => socket.send(JSON.stringify({ id: 1, method: "Runtime.evaluate", params: { expression: "version" } }));
  socket.onmessage = ({ data }) => resolve(JSON.parse(data).result.result.value);
})"""


@contextmanager
def node_app(folder: Path, *flags: str, node_flags: tuple[str, ...] = ()) -> Iterator[Session]:
    (folder / "app.js").write_text(NODE.replace("VERSION", "first"))
    (folder / "style.css").write_text("h1 { color: rgb(1, 1, 1) }")
    with session(folder, "--watch", ".", "--live-reload", *flags, "--", "node", *node_flags, "app.js") as dev:
        yield dev


def test_ten_tabs_follow_a_save_a_broken_edit_and_its_repair(tmp_path, page):
    with node_app(tmp_path) as dev:
        tabs = [page, *(page.context.new_page() for _ in range(9))]
        for tab in tabs:
            tab.goto(dev.proxy.url())
        assert page.locator("script").count() == 0
        for source, heading in [
            (NODE.replace("VERSION", "second"), "second GET"),
            ("const = ;", "The app has crashed"),
            (NODE.replace("VERSION", "mended"), "mended GET"),
        ]:
            (tmp_path / "app.js").write_text(source)
            for tab in tabs:
                expect(tab.locator("h1")).to_have_text(heading)


def test_a_cached_stylesheet_follows_and_a_form_is_not_sent_again(tmp_path, page):
    with node_app(tmp_path) as dev:
        page.goto(dev.proxy.url("/#top"))
        (tmp_path / "style.css").write_text("h1 { color: rgb(2, 2, 2) }")
        expect(page.locator("h1")).to_have_css("color", "rgb(2, 2, 2)")
        page.locator("button").click()
        expect(page.locator("h1")).to_have_text("first POST")
        (tmp_path / "app.js").write_text(NODE.replace("VERSION", "second"))
        expect(page.locator("h1")).to_have_text("second GET")
        assert (tmp_path / "posts.log").read_text() == "x"


@pytest.mark.parametrize("policy", ["script-src 'nonce-c2VjcmV0' 'strict-dynamic'", "default-src 'none'"])
def test_a_stricter_policy_lets_the_script_run(tmp_path, page, policy):
    with node_app(tmp_path, "--env", f"POLICY={policy}") as dev:
        page.goto(dev.proxy.url())
        (tmp_path / "app.js").write_text(NODE.replace("VERSION", "second"))
        expect(page.locator("h1")).to_have_text("second GET")


def test_an_app_that_writes_a_file_for_each_page_does_not_reload_for_ever(tmp_path, page):
    (tmp_path / "visits.json").write_text("0")
    with node_app(tmp_path, "--env", "VISITS=visits.json") as dev:
        for tab in [page, page.context.new_page()]:
            tab.goto(dev.proxy.url(), wait_until="commit")
        dev.expect("visits.json at each start or reload")
        (tmp_path / "app.js").write_text(NODE.replace("VERSION", "second"))
        expect(page.locator("h1")).to_have_text("second GET")


def test_a_page_follows_anteroom_through_a_restart(tmp_path, page):
    with node_app(tmp_path) as dev:
        page.goto(dev.proxy.url())
        dev.interrupt()
        dev.ends_tidily()
    (tmp_path / "app.js").write_text(NODE.replace("VERSION", "second"))
    with session(tmp_path, "--live-reload", "--", "node", "app.js", port=dev.proxy.port):
        expect(page.locator("h1")).to_have_text("second GET")


def test_nodes_debugger_attaches_to_the_code_of_each_save(tmp_path, page):
    port, tools = free_port(), page.context.new_page()
    with node_app(tmp_path, node_flags=(f"--inspect=127.0.0.1:{port}",)) as dev:
        page.goto(dev.proxy.url())
        tools.goto(f"http://127.0.0.1:{port}/json/version")
        for version in ["first", "second", "third"]:
            if version != "first":
                (tmp_path / "app.js").write_text(NODE.replace("VERSION", version))
            expect(page.locator("h1")).to_have_text(f"{version} GET")
            with urlopen(f"http://127.0.0.1:{port}/json/list", timeout=60) as targets:
                assert tools.evaluate(EVALUATE, json.load(targets)[0]["webSocketDebuggerUrl"]) == version
        assert dev.screen().count(f"it holds port {port}") == 1

        (tmp_path / "app.js").write_text("const = ;")
        expect(page.locator(".error")).to_contain_text("SyntaxError")
        (tmp_path / "app.js").write_text(NODE.replace("VERSION", "mended"))
        expect(page.locator("h1")).to_have_text("mended GET")


class DebugClient:
    """As much of the Debug Adapter Protocol as it takes to attach and to ask for a value."""

    def __init__(self, port: int) -> None:
        self.stream, self.sent = socket.create_connection(("127.0.0.1", port), timeout=60).makefile("rwb"), 0
        self.send("initialize", adapterID="debugpy")
        self.receive(command="initialize")
        self.send("attach", justMyCode=True)
        self.receive(event="initialized")
        self.send("configurationDone")
        self.receive(command="attach")

    def send(self, command: str, **arguments: object) -> None:
        self.sent += 1
        body = json.dumps({"seq": self.sent, "type": "request", "command": command, "arguments": arguments}).encode()
        self.stream.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.stream.flush()

    def receive(self, **wanted: str) -> dict[str, Any]:
        while True:
            length, _ = int(self.stream.readline().split(b":")[1]), self.stream.readline()
            message = json.loads(self.stream.read(length))
            if wanted.items() <= message.items():
                return message

    def evaluate(self, expression: str) -> str:
        self.send("evaluate", expression=expression)
        return self.receive(command="evaluate")["body"]["result"]


def test_a_python_app_follows_its_code_and_its_env_file_with_debugpy_attached(tmp_path, page):
    port = free_port()
    (tmp_path / "app.py").write_text(PYTHON.replace("VERSION", "first"))
    (tmp_path / ".env").write_text("GREETING=hello")
    (tmp_path / ".gitignore").write_text(".env")
    command = [sys.executable, "-Xfrozen_modules=off", "-m", "debugpy", "--listen", f"127.0.0.1:{port}", "app.py"]
    with session(tmp_path, "--watch", ".", "--live-reload", "--env-file", ".env", "--", *command) as dev:
        page.goto(dev.proxy.url())
        attached = []
        for file, text, heading in [
            (None, "", "first hello"),
            ("app.py", PYTHON.replace("VERSION", "second"), "second hello"),
            (".env", "GREETING=again", "second again"),
        ]:
            if file:
                (tmp_path / file).write_text(text)
            expect(page.locator("h1")).to_have_text(heading)
            attached.append(DebugClient(port))
            assert attached[-1].evaluate("__import__('sys').modules['__main__'].version") == heading.split()[0]
        assert "ignores $PORT" not in dev.screen()
