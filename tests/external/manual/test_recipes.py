"""The commands of docs/recipes.md, as they are written there."""

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest
from manual.pages import block
from support import BINARY, ROOT, free_port, wait_for

SERVER = 'require("http").createServer((_, response) => response.end("hello")).listen(process.env.PORT, "127.0.0.1");'
ASGI_APP = """
async def app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"VERSION"})
"""
MODEL = """
import os, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
running = []

class Model(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if os.path.exists("loaded") else 503)
        self.end_headers()
        self.wfile.write(str(len(running)).encode())

    def do_POST(self):
        running.append(self)
        seen = f"loaded={os.path.exists('loaded')} running={len(running)}"
        while not os.path.exists("generated"):
            time.sleep(0.01)
        running.remove(self)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(seen.encode())

ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Model).serve_forever()
"""


class Project:
    """A folder and a shell's variables. Only the ports differ from a reader's."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.port, self.admin = folder, free_port(), free_port()
        programs = [BINARY.parent, Path(sys.executable).parent, ROOT / "tests/external/dev/node_modules/.bin"]
        self.environment = os.environ | {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "ANTEROOM_LISTEN": str(self.port),
            "ANTEROOM_ADMIN": str(self.admin),
            "PYTHONDONTWRITEBYTECODE": "1",
            "npm_config_update_notifier": "false",
        }

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text)

    def run(self, script: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            script, shell=True, cwd=self.folder, env=self.environment, stdin=subprocess.DEVNULL, text=True, capture_output=True, timeout=120
        )

    @contextmanager
    def serving(self, script: str) -> Iterator[subprocess.Popen[bytes]]:
        with subprocess.Popen(f"exec {script}", shell=True, cwd=self.folder, env=self.environment, stdin=subprocess.DEVNULL) as process:
            try:
                wait_for("the port", lambda: socket.create_connection(("127.0.0.1", self.port))).close()
                yield process
            finally:
                process.kill()

    def fetch(self, path: str = "/", body: bytes | None = None) -> str:
        with urlopen(f"http://127.0.0.1:{self.port}{path}", body, timeout=60) as response:
            return response.read().decode()

    def waiting(self) -> int:
        with urlopen(f"http://127.0.0.1:{self.admin}/metrics", timeout=60) as response:
            return int(re.findall(r"^anteroom_queue_length (\d+)", response.read().decode(), re.M)[0])


@pytest.fixture
def project(tmp_path: Path) -> Project:
    return Project(tmp_path)


def recipe(heading: str) -> str:
    return block("docs/recipes.md", heading)


def test_a_dev_server(project):
    project.write("package.json", json.dumps({"scripts": {"dev": f"vite --port {free_port()}"}}))
    project.write("index.html", "<h1>hello</h1>")
    with project.serving(recipe("A dev server")):
        assert "<h1>hello</h1>" in project.fetch()


def test_a_dev_server_with_no_reloader(project):
    project.write("app.py", ASGI_APP.replace("VERSION", "first"))
    with project.serving(recipe("A dev server with no reloader")):
        assert project.fetch() == "first"
        project.write("app.py", ASGI_APP.replace("VERSION", "second"))
        wait_for("the edit", lambda: project.fetch() == "second")


@pytest.mark.parametrize(
    ("server", "code", "words"),
    [(SERVER, 0, "got hello"), (SERVER.replace("hello", "bye"), 7, "got bye"), ("throw Error('no database')", 1, "no database")],
    ids=["passing", "failing", "broken"],
)
def test_tests_in_ci(project, server, code, words):
    project.write("package.json", json.dumps({"scripts": {"test": "node test.mjs"}}))
    project.write("server.js", server)
    fetched = "const text = await (await fetch(process.env.ANTEROOM_URL)).text();"
    project.write("test.mjs", fetched + "console.log('got', text); process.exit(text == 'hello' ? 0 : 7);")
    result = project.run(recipe("Tests in CI"))
    assert (result.returncode, words in result.stdout + result.stderr) == (code, True), result
    assert ("node test.mjs" in result.stdout) == (code != 1)


def test_a_docker_health_check(project):
    """Without Docker: the entrypoint and the check run as its engine would run them."""
    lines = recipe("A Docker health check").replace("0.0.0.0:8080", f"127.0.0.1:{project.port}").splitlines()
    words = {line.split()[0]: json.loads(line[line.index("[") :]) for line in lines if "[" in line}
    project.write("server.js", f"require('fs').watch('.').once('change', () => {{ {SERVER} }}); console.log('loading');")
    check = " ".join(words["HEALTHCHECK"])
    with project.serving(" ".join(words["ENTRYPOINT"] + words["CMD"])) as container:
        assert wait_for("the app", lambda: "loading" in (result := project.run(check)).stdout and result).returncode == 1
        project.write("go", "")
        wait_for("health", lambda: project.run(check).returncode == 0)
        assert project.fetch() == "hello"
        [pid] = json.loads(project.run(f"{check} --json").stdout)["revisions"][0]["pids"]
        os.kill(pid, 9)
        assert container.wait(60) == 137


def test_a_model_server(project):
    project.write("model.py", MODEL)
    with ThreadPoolExecutor(3) as pool, project.serving(recipe("A model server that loads slowly and takes one request at a time")):
        answers = [pool.submit(project.fetch, "/generate", b"") for _ in range(3)]
        wait_for("three that wait for the model", lambda: project.waiting() == 3)
        project.write("loaded", "")
        wait_for("a health check beside a generation", lambda: project.fetch("/health") == "1")
        assert project.waiting() == 2
        project.write("generated", "")
        assert [answer.result() for answer in answers] == ["loaded=True running=1"] * 3
