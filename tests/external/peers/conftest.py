from collections.abc import Iterator

import pytest

import support
from peers.helpers import App, running


@pytest.fixture
def app() -> Iterator[App]:
    server = App(support.free_port())
    with running(server):
        yield server
        server.release.set()
