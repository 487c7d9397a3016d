"""A client and an app that show exactly what crossed the wire."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BufferedIOBase

import h2.config
import h2.connection
import h2.events

Headers = dict[str, list[str]]
Address = tuple[str, int]
OK = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 2\r\n\r\nok"


@dataclass
class Message:
    """Text is Latin-1, so one character is one byte. `start` is empty if nothing came."""

    start: str = ""
    headers: Headers = field(default_factory=dict)
    body: str = ""
    trailers: Headers = field(default_factory=dict)
    whole: bool = True
    interim: list[int] = field(default_factory=list)

    @property
    def status(self) -> int:
        return int(self.start.split()[1]) if self.start else 0


def request(target: str = "/", *headers: str, method: str = "GET", body: str = "", host: str = "h.test") -> str:
    return "\r\n".join([f"{method} {target} HTTP/1.1", f"Host: {host}", *headers, "", body])


def read_line(stream: BufferedIOBase) -> str:
    line = stream.readline()
    if not line:
        raise EOFError
    return line.decode("latin-1").rstrip("\r\n")


def read_headers(stream: BufferedIOBase) -> Headers:
    headers: Headers = {}
    while line := read_line(stream):
        name, _, value = line.partition(":")
        headers.setdefault(name, []).append(value.strip(" \t"))
    return headers


def read_body(stream: BufferedIOBase, message: Message, until_close: bool) -> None:
    framing = {name.lower(): values[0] for name, values in message.headers.items()}
    try:
        if "transfer-encoding" in framing:
            while size := int(read_line(stream), 16):
                message.body += stream.read(size).decode("latin-1")
                read_line(stream)
            message.trailers = read_headers(stream)
        elif "content-length" in framing:
            message.body = stream.read(int(framing["content-length"])).decode("latin-1")
            message.whole = len(message.body) == int(framing["content-length"])
        elif until_close:
            message.body = stream.read().decode("latin-1")
    except (EOFError, ConnectionError):
        message.whole = False


def send(address: Address, text: str) -> socket.socket:
    connection = socket.create_connection(address, timeout=30)
    connection.sendall(text.encode("latin-1"))
    return connection


def receive(connection: socket.socket, is_head: bool = False) -> Message:
    response = Message()
    with connection, connection.makefile("rb") as stream, suppress(EOFError, ConnectionError):
        while True:
            response.start, response.headers = read_line(stream), read_headers(stream)
            if response.status >= 200 or response.status == 101:
                break
            response.interim.append(response.status)
        if not is_head and response.status not in (101, 204, 304):
            read_body(stream, response, until_close=True)
    return response


def ask(address: Address, text: str) -> Message:
    return receive(send(address, text), text.startswith("HEAD"))


def http2(is_client: bool) -> h2.connection.H2Connection:
    config = h2.config.H2Configuration(is_client, "latin-1")
    config.validate_inbound_headers = config.validate_outbound_headers = False
    config.normalize_inbound_headers = config.normalize_outbound_headers = False
    peer = h2.connection.H2Connection(config)
    peer.initiate_connection()
    return peer


def messages(peer: h2.connection.H2Connection, connection: socket.socket) -> Iterator[tuple[int, Message]]:
    message = Message()
    while True:
        connection.sendall(peer.data_to_send())
        if not (data := connection.recv(65536)):
            return
        for event in peer.receive_data(data):
            if isinstance(event, h2.events.RequestReceived | h2.events.ResponseReceived | h2.events.TrailersReceived):
                fields = message.trailers if message.start else message.headers
                for name, value in event.headers:
                    fields.setdefault(str(name), []).append(str(value))
                message.start = message.start or " ".join(["HTTP/2", *fields.pop(":status", [])])
            elif isinstance(event, h2.events.DataReceived):
                message.body += event.data.decode("latin-1")
            elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                message.whole = isinstance(event, h2.events.StreamEnded)
                yield event.stream_id, message
                message = Message()


def ask_http2(address: Address, target: str, *headers: str, method: str = "GET", body: str = "") -> Message:
    peer = http2(is_client=True)
    fields: Sequence[Sequence[str]] = [
        *[(":method", method), (":scheme", "http"), (":authority", "h.test"), (":path", target)],
        *[header.split(": ", 1) for header in headers],
    ]
    peer.send_headers(1, [(name.encode(), value.encode("latin-1")) for name, value in fields], end_stream=not body)
    if body:
        peer.send_data(1, body.encode(), end_stream=True)
    with socket.create_connection(address, timeout=30) as connection:
        return next(messages(peer, connection), (0, Message()))[1]


class App(socketserver.ThreadingTCPServer):
    """Records requests and sends `reply`. Under /hold it waits for `release` first, and under /stall afterwards."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Connection)
        self.port = port
        self.seen: list[Message] = []
        self.reply = OK
        self.release = threading.Event()

    def sees(self, action: Callable[[], Message]) -> tuple[Message, Message | None]:
        self.seen.clear()
        return action(), next(iter(self.seen), None)


class Connection(socketserver.StreamRequestHandler):
    server: App

    def handle(self) -> None:
        with suppress(EOFError, ConnectionError):
            if self.connection.recv(4, socket.MSG_PEEK) == b"PRI ":
                self.serve_http2()
            else:
                self.serve_http1()

    def serve_http1(self) -> None:
        while True:
            message = Message(read_line(self.rfile), read_headers(self.rfile))
            read_body(self.rfile, message, until_close=False)
            self.server.seen.append(message)
            reply, release = self.server.reply, self.server.release
            if " /hold" in message.start:
                release.wait()
            self.wfile.write(reply.removesuffix("ok" if message.start.startswith("HEAD") else "").encode("latin-1"))
            if " /stall" in message.start:
                release.wait()
            if reply != OK:
                return

    def serve_http2(self) -> None:
        peer = http2(is_client=False)
        for stream, message in messages(peer, self.connection):
            self.server.seen.append(message)
            peer.send_headers(stream, [(":status", "200"), ("content-type", "application/grpc")])
            peer.send_data(stream, b"ok")
            peer.send_headers(stream, [("grpc-status", "0")], end_stream=True)


@contextmanager
def serving(port: int) -> Iterator[App]:
    with App(port) as app:
        threading.Thread(target=app.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield app
        finally:
            app.release.set()
            app.shutdown()
