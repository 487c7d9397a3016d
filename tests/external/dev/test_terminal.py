"""anteroom under a real pseudo-terminal."""

import re
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest
from dev.session import CTRL_C, CTRL_D, SIZE, Hangup, Session, session
from support import wait_for

APP = Path(__file__).with_name("terminal_app.py")


@pytest.fixture
def dev(tmp_path: Path) -> Iterator[Session]:
    with session(tmp_path, "--stop-timeout", "500ms", "--", sys.executable, str(APP)) as started:
        started.proxy.wait_until_ready()
        # Otherwise there would be nothing to restore.
        assert started.modes() != started.original_modes
        yield started


def start_stubborn_grandchild(dev: Session) -> int:
    """It ignores signals, in a session of its own."""
    dev.press("stubborn\r")
    pid = int(wait_for("the grandchild", lambda: re.search(r"child (\d+) stays", dev.screen()))[1])
    assert pid in dev.processes()
    return pid


def test_the_app_sees_a_terminal_and_its_size(dev):
    dev.expect("terminals [True, True, True]")
    dev.expect("size {}x{}".format(*SIZE))
    dev.resize(40, 132)
    dev.expect("size 40x132")


def test_a_line_can_be_edited_and_is_echoed_once(dev):
    dev.press("hellp\x7fo\r")
    dev.expect("line 'hello'")
    assert dev.screen().count("hellp") == 1


def test_a_single_key_reaches_an_app_in_raw_mode(dev):
    dev.press("raw\r")
    dev.expect("raw mode")
    dev.press("\r")
    dev.expect(r"key b'\r'")


@pytest.mark.parametrize("keys", ["quit\r", CTRL_D, CTRL_C], ids=["its-own-key", "ctrl-d", "ctrl-c"])
def test_quitting_from_the_keyboard_leaves_nothing_behind(dev, keys):
    start_stubborn_grandchild(dev)
    dev.press(keys)
    assert dev.ends_tidily() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_leaves_nothing_behind(dev, number):
    start_stubborn_grandchild(dev)
    dev.process.send_signal(number)
    assert dev.ends_tidily() == 0


def test_under_nohup_a_hangup_is_no_stop_signal(tmp_path):
    with session(tmp_path, "--stop-timeout", "500ms", "--", sys.executable, str(APP), hangup=Hangup.IGNORED) as dev:
        start_stubborn_grandchild(dev)
        dev.process.send_signal(signal.SIGHUP)
        dev.process.send_signal(signal.SIGTERM)
        # A second stop signal would give 1.
        assert dev.ends_tidily() == 0


def test_a_second_ctrl_c_does_not_wait_for_requests(tmp_path):
    with session(tmp_path, "--stop-timeout", "10m", "--", sys.executable, str(APP)) as dev:
        start_stubborn_grandchild(dev)
        with socket.create_connection((dev.proxy.ip, dev.proxy.port)) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            dev.expect("request open")
            dev.press(CTRL_C)
            dev.expect("Ctrl-C again")
            dev.press(CTRL_C)
            assert dev.ends_tidily() == 1


def test_after_a_crash_orphans_are_gone_and_keys_reach_the_new_process(dev):
    orphan = start_stubborn_grandchild(dev)
    dev.press("crash\r")
    wait_for("the restart", lambda: dev.screen().count("terminals") == 2)
    assert not Path(f"/proc/{orphan}").exists()
    dev.press("again\r")
    dev.expect("line 'again'")


@pytest.mark.parametrize("command", [("no-such-program",), ("sh", "-c", "no-such-program")], ids=["direct", "in-a-shell"])
def test_a_command_that_does_not_exist_ends_the_run(tmp_path, command):
    with closing(Session(tmp_path, ("--", *command), True, Hangup.HEEDED)) as dev:
        assert dev.ends_tidily() == 127
        dev.expect("no-such-program")


def test_with_watch_a_command_that_does_not_exist_yet_is_waited_for(tmp_path):
    with session(tmp_path, "--watch", ".", "--", "./server") as dev:
        wait_for("the failure", lambda: dev.proxy.condition("Ready").get("reason") == "RevisionFailed")
        draft = tmp_path / "draft"
        draft.write_text(f"#!/bin/sh\nexec {sys.executable} -m http.server --bind 127.0.0.1 $PORT\n")
        draft.chmod(0o755)
        draft.rename(tmp_path / "server")
        dev.proxy.wait_until_ready()
