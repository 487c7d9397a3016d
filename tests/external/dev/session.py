"""`anteroom run` as a developer starts it: on a terminal, or with its output piped."""

import http.client
import os
import re
import signal
import subprocess
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from support import BINARY, Proxy, free_port, wait_for

SIZE = (31, 101)
CTRL_C, CTRL_D = "\x03", "\x04"
ESCAPE_CODE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


class Hangup(Enum):
    """Options of `env`. One is always given, since the tests may themselves run under nohup."""

    HEEDED = "--default-signal=HUP"
    IGNORED = "--ignore-signal=HUP"


@dataclass
class Answer:
    status: int
    text: str
    from_anteroom: bool


class Session:
    def __init__(self, folder: Path, arguments: tuple[str, ...], on_terminal: bool, hangup: Hangup, port: int | None = None) -> None:
        self.folder, self.on_terminal = folder.resolve(), on_terminal
        self._output = b""
        self._ours, self._theirs = os.openpty() if on_terminal else os.pipe()
        if on_terminal:
            self.resize(*SIZE)
            self.original_modes = self.modes()
        port, admin_port = port or free_port(), free_port()
        environment = os.environ | {
            "PATH": f"{Path(__file__).parent / 'node_modules/.bin'}:{os.environ['PATH']}",
            "TERM": "xterm",
            # Bytecode is stamped in whole seconds, and tests edit faster than that.
            "PYTHONDONTWRITEBYTECODE": "1",
            "npm_config_update_notifier": "false",
        }
        # Vite turns its keys off under CI, and unbuffered output is anteroom's job.
        for name in ["CI", "PYTHONUNBUFFERED"]:
            environment.pop(name, None)
        self.process = subprocess.Popen(
            ["env", hangup.value, "setsid", *(["--ctty"] if on_terminal else []), str(BINARY), "run"]
            + ["--listen", f"127.0.0.1:{port}", "--admin", f"127.0.0.1:{admin_port}", *arguments],
            cwd=folder,
            env=environment,
            stdin=self._theirs if on_terminal else subprocess.DEVNULL,
            stdout=self._theirs,
            stderr=self._theirs,
        )
        self.proxy = Proxy(self.process, "127.0.0.1", port, admin_port, folder)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        # A terminal reports its end as an error.
        with suppress(OSError):
            while piece := os.read(self._ours, 65536):
                self._output += piece

    def screen(self) -> str:
        return ESCAPE_CODE.sub("", self._output.decode(errors="replace"))

    def expect(self, text: str) -> None:
        wait_for(repr(text), lambda: text in self.screen())

    def press(self, keys: str) -> None:
        os.write(self._ours, keys.encode())

    def resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self._ours, (rows, columns))

    def modes(self) -> list[Any]:
        return termios.tcgetattr(self._theirs)

    def interrupt(self) -> None:
        if self.on_terminal:
            self.press(CTRL_C)
        else:
            self.process.send_signal(signal.SIGINT)

    def get(self, path: str = "/", accept: str = "*/*") -> Answer:
        with closing(http.client.HTTPConnection(self.proxy.ip, self.proxy.port, timeout=60)) as connection:
            connection.request("GET", path, headers={"Accept": accept})
            response = connection.getresponse()
            return Answer(response.status, response.read().decode(), "Proxy-Status" in response.headers)

    def wait_for_page(self, text: str) -> Answer:
        """Navigates as a browser would, until the page holds the text, with the output that its script fetches."""

        def attempt() -> Answer | None:
            # A reloader may end the app in the middle of an answer.
            with suppress(http.client.IncompleteRead):
                answer = self.get(accept="text/html")
                for url in re.findall(r'data-output="(http[^"]+)"', answer.text):
                    with urlopen(Request(url, headers={"Origin": self.proxy.url("")}), timeout=60) as output:
                        answer.text += output.read().decode()
                if text in answer.text:
                    return answer
            return None

        return wait_for(f"a page with {text!r}", attempt)

    def save(self, name: str, source: str, notice: str) -> None:
        """Edits a file until the reloader prints `notice`: they all miss an edit made before their first scan."""
        before, file = self.screen().count(notice), self.folder / name
        file.write_text(source)

        def noticed() -> bool:
            if self.screen().count(notice) > before:
                return True
            # Not more often, since a reloader waits for a pause in the edits.
            if time.time() - file.stat().st_mtime > 2:
                file.touch()
            return False

        wait_for(repr(notice), noticed)

    def processes(self) -> list[int]:
        """anteroom and all that it started, known by the working folder, which orphans keep."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (entry / "cwd").readlink() == self.folder:
                    found.append(int(entry.name))
        return found

    def ends_tidily(self) -> int:
        """Waits for the exit, checks that nothing is left behind, and returns the code."""
        code = self.process.wait(60)
        assert self.processes() == []
        if self.on_terminal:
            assert self.modes() == self.original_modes
        return code

    def close(self) -> None:
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._theirs)
        self._reader.join(10)
        os.close(self._ours)
        print(self.screen())


@contextmanager
def session(
    folder: Path, *arguments: str, on_terminal: bool = True, hangup: Hangup = Hangup.HEEDED, port: int | None = None
) -> Iterator[Session]:
    with closing(Session(folder, arguments, on_terminal, hangup, port)) as started:
        wait_for("the admin port", lambda: started.process.poll() is not None or started.proxy.status())
        assert started.process.poll() is None, started.screen()
        yield started
