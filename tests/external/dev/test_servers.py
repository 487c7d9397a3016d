"""Real dev servers through a first start, an edit, a syntax error, its repair and the way out."""

import json
import socket
import sys
from pathlib import Path

import pytest
from dev.session import CTRL_D, session
from playwright.sync_api import expect
from support import free_port, wait_for

BROKEN = "def (( = ;\n"
VITE_MODULE = "document.querySelector('h1').textContent = 'VERSION'; import.meta.hot.accept();\n"
ASGI_APP = """
async def app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"VERSION"})
"""
FLASK_APP = """
from flask import Flask
app = Flask(__name__)
app.get("/")(lambda: "VERSION")
"""
NODE_APP = """
require("http").createServer((request, response) => response.end("VERSION")).listen(process.env.PORT, "127.0.0.1");
"""


def version(source: str, number: int) -> str:
    return source.replace("VERSION", f"version {number}")


def uvicorn() -> list[str]:
    """Its port is not in `$PORT`, so anteroom has to find it. The same goes for Flask and Vite."""
    return [sys.executable, "-m", "uvicorn", "app:app", "--reload", "--port", str(free_port())]


def flask() -> list[str]:
    return [sys.executable, "-m", "flask", "run", "--debug", "--port", str(free_port())]


def node_watch() -> list[str]:
    return ["node", "--watch", "app.js"]


@pytest.fixture
def vite_project(tmp_path: Path) -> Path:
    assert (Path(__file__).parent / "node_modules").is_dir(), "run `npm ci` in tests/external/dev"
    (tmp_path / "package.json").write_text(json.dumps({"scripts": {"dev": f"vite --port {free_port()}"}}))
    (tmp_path / "index.html").write_text('<h1></h1><script type="module" src="/main.ts"></script>')
    (tmp_path / "main.ts").write_text(version(VITE_MODULE, 1))
    return tmp_path


def test_vite_updates_a_page_through_the_proxy(vite_project, page):
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket.url))
    with session(vite_project, "--", "npm", "run", "dev") as dev:
        dev.proxy.wait_until_ready()
        with page.expect_console_message(lambda message: message.text == "[vite] connected."):
            page.goto(dev.proxy.url())
        expect(page.locator("h1")).to_have_text("version 1")

        dev.save("main.ts", version(VITE_MODULE, 2), "hmr update")
        expect(page.locator("h1")).to_have_text("version 2")
        dev.save("main.ts", BROKEN, "Internal server error")
        expect(page.locator("vite-error-overlay")).to_be_attached()
        dev.save("main.ts", version(VITE_MODULE, 3), "hmr update")
        expect(page.locator("h1")).to_have_text("version 3")

        # Vite's client goes straight to Vite's own port if the proxy fails it.
        assert {url.split("/")[2] for url in sockets} == {f"127.0.0.1:{dev.proxy.port}"}
        assert dev.proxy.status()["restartCount"] == 0
        dev.interrupt()
        assert dev.ends_tidily() == 0


@pytest.mark.parametrize("quit_keys", ["q\r", CTRL_D], ids=["q", "ctrl-d"])
def test_vite_restarts_and_quits_on_its_own_keys(vite_project, quit_keys):
    with session(vite_project, "--", "npm", "run", "dev") as dev:
        dev.expect("to show help")
        # Vite clears the screen and prints a URL of its own.
        dev.expect(f"open http://localhost:{dev.proxy.port}")
        dev.press("r\r")
        dev.expect("server restarted")
        assert "version 1" in dev.get("/main.ts").text
        dev.press(quit_keys)
        assert dev.ends_tidily() == 0


@pytest.mark.parametrize(
    ("command", "name", "source", "notice", "anteroom_explains", "on_terminal"),
    [
        pytest.param(uvicorn, "app.py", ASGI_APP, "Reloading", True, True, id="uvicorn-port-open-but-unserved"),
        pytest.param(flask, "app.py", FLASK_APP, "Detected change", False, False, id="flask-own-error-page-piped"),
        pytest.param(node_watch, "app.js", NODE_APP, "Restarting", True, True, id="node-port-closed"),
    ],
)
def test_a_reloader_is_left_to_recover(tmp_path, command, name, source, notice, anteroom_explains, on_terminal):
    (tmp_path / name).write_text(version(source, 1))
    with session(tmp_path, "--", *command(), on_terminal=on_terminal) as dev:
        assert dev.get().text == "version 1"
        dev.save(name, version(source, 2), notice)
        dev.wait_for_page("version 2")

        dev.save(name, BROKEN, notice)
        failure = dev.wait_for_page("SyntaxError")
        assert (failure.status, failure.from_anteroom) == ((503, True) if anteroom_explains else (500, False))

        dev.save(name, version(source, 3), notice)
        dev.wait_for_page("version 3")
        assert dev.proxy.status()["restartCount"] == 0
        dev.interrupt()
        assert dev.ends_tidily() == 0


def test_watch_warns_and_leaves_a_reloader_alone(tmp_path):
    (tmp_path / "app.py").write_text(version(ASGI_APP, 1))
    with session(tmp_path, "--watch", ".", "--", *uvicorn()) as dev:
        assert dev.get().text == "version 1"
        dev.save("app.py", version(ASGI_APP, 2), "Reloading")
        dev.expect("uvicorn reloads by itself")
        dev.wait_for_page("version 2")
        assert len(dev.proxy.status()["revisions"]) == 1


def test_a_wrong_port_names_the_right_one(tmp_path):
    port = str(free_port())
    server = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port]
    with session(tmp_path, "--port", str(free_port()), "--", *server, on_terminal=False) as dev:
        wait_for("the app's port in the status", lambda: f"port {port}" in dev.proxy.condition("Ready")["message"])
        # Python would keep this line in its buffer when writing to a pipe.
        dev.expect("Serving HTTP on")


def test_ctrl_c_ends_a_broken_reloader_that_holds_a_request(tmp_path):
    (tmp_path / "app.py").write_text(version(ASGI_APP, 1))
    with session(tmp_path, "--stop-timeout", "2s", "--", *uvicorn()) as dev:
        assert dev.get().text == "version 1"
        dev.save("app.py", BROKEN, "Reloading")
        dev.expect("SyntaxError")
        with socket.create_connection((dev.proxy.ip, dev.proxy.port)) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            dev.wait_for_page("SyntaxError")
            dev.interrupt()
            dev.expect("open request")
            assert dev.ends_tidily() == 0


def test_a_debuggers_port_is_passed_over_however_long_it_is_the_only_one(tmp_path):
    server = version(NODE_APP, 1).replace("process.env.PORT", str(free_port()))
    (tmp_path / "app.js").write_text(f"process.stdin.once('data', () => {{ {server} }});")
    with session(tmp_path, "--", "node", "--inspect=127.0.0.1:0", "app.js") as dev:
        dev.expect("Debugger listening")
        dev.expect("still waiting for the app")
        dev.press("\r")
        assert dev.get().text == "version 1"
