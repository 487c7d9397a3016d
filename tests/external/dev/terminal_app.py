"""Reports what it sees of its terminal, and obeys the lines typed at it."""

import os
import signal
import subprocess
import sys
import threading
import tty
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hang(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        say("request open")
        threading.Event().wait()


def say(line: str) -> None:
    os.write(1, f"{line}\n".encode())


def follow_size() -> None:
    while True:
        size = os.get_terminal_size()
        say(f"size {size.lines}x{size.columns}")
        signal.sigwait({signal.SIGWINCH})


# Python runs a handler in the main thread only, and that sleeps on in its read when another thread takes the signal.
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGWINCH})
server = ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Hang)
threading.Thread(target=server.serve_forever, daemon=True).start()
say(f"terminals {[os.isatty(stream) for stream in range(3)]}")
threading.Thread(target=follow_size, daemon=True).start()

for line in sys.stdin:
    match line.strip():
        case "quit":
            break
        case "crash":
            sys.exit(3)
        case "raw":
            tty.setraw(0)
            say("raw mode")
            say(f"key {os.read(0, 1)!r}")
        case "stubborn":
            script = "trap '' TERM HUP INT; echo child $$ stays; exec sleep 600"
            subprocess.Popen(["sh", "-c", script], start_new_session=True)
        case other:
            say(f"line {other!r}")
