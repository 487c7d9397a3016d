"""Django on two of gunicorn's sync workers, each of which one slow client could hold."""

import http.client
import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from dev.session import session
from support import wait_for

GUNICORN = [sys.executable, "-m", "gunicorn", "--workers=2", "--timeout=0", "django_app:application"]


@pytest.fixture
def django(tmp_path):
    shutil.copy(Path(__file__).with_name("django_app.py"), tmp_path)
    with session(tmp_path, "--stall-timeout", "1h", "--", *GUNICORN, on_terminal=False) as running, ExitStack() as stack:
        assert running.get().text == "hello\n"
        yield running, lambda: stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", running.proxy.port, timeout=60)))


def test_a_page_is_served_beside_two_unfinished_uploads(django):
    running, connect = django
    uploads = [connect(), connect()]
    for upload in uploads:
        upload.request("POST", "/upload", b"x" * 1000, {"Content-Length": "5000"})
    wait_for("both uploads", lambda: running.proxy.status()["requests"]["buffering"] == 2)
    assert running.get().text == "hello\n"
    for upload in uploads:
        upload.send(b"x" * 4000)
        assert upload.getresponse().read() == b"5000"


def test_a_page_is_served_beside_two_unread_downloads(django):
    running, connect = django
    downloads = [connect(), connect()]
    for download in downloads:
        download.request("GET", "/download")
    responses = [download.getresponse() for download in downloads]
    assert running.get().text == "hello\n"
    assert [len(response.read()) for response in responses] == [20_000_000] * 2


def test_django_sees_the_body_of_a_chunked_post(django):
    client = django[1]()
    client.request("POST", "/upload", iter([b"abc", b"def"]))
    assert client.getresponse().read() == b"6"
