"""docs/vm.md, command by command, under a real systemd."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from manual.pages import steps
from support import BINARY, ROOT, wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="booting systemd in namespaces needs root")


def remove_cgroup(cgroup: Path) -> bool:
    for folder, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(folder)
    return True


@pytest.fixture
def shell(tmp_path: Path) -> Iterator[Callable[[str], str]]:
    """Runs a script as root on a machine that has just booted, and returns what it printed."""
    cgroup = tmp_path / f"anteroom-test-{os.getpid()}"
    with ExitStack() as stack:
        subprocess.run(["mount", "-t", "cgroup2", "none", tmp_path], check=True)
        stack.callback(subprocess.run, ["umount", tmp_path], check=True)
        cgroup.mkdir()
        stack.callback(wait_for, "the machine's end", lambda: remove_cgroup(cgroup))
        machine = stack.enter_context(subprocess.Popen([Path(__file__).with_name("boot-systemd"), cgroup]))
        stack.callback(machine.kill)
        init = wait_for("systemd", lambda: (cgroup / "init.scope/cgroup.procs").read_text().split())[0]

        def attempt(script: str) -> subprocess.CompletedProcess[str]:
            command = ["nsenter", "--all", "--target", init, f"--wdns={ROOT}", "bash", "-ec", script]
            path = f"{BINARY.parent}:/usr/sbin:/usr/bin:/sbin:/bin"
            return subprocess.run(command, env={"PATH": path}, text=True, capture_output=True, timeout=120)

        def run(script: str) -> str:
            result = attempt(script)
            assert result.returncode == 0, (script, result.stdout, result.stderr, attempt("journalctl").stdout)
            return result.stdout

        wait_for("the boot", lambda: attempt("systemctl is-active systemd-journald").returncode == 0)
        yield run


def test_the_page_takes_a_machine_from_nothing_to_deploys_and_rollbacks(shell):
    commands = steps("docs/vm.md")
    assert len(commands) > 20
    # State from an earlier run would be resumed, with release folders that this machine does not have.
    assert shell("findmnt -no FSTYPE --target /var/lib | tail -1; ls /var/lib | grep anteroom || true") == "tmpfs\n"
    for step in commands:
        # The app's own lines come in between.
        printed = iter(shell(step.command).splitlines())
        assert all(line in printed for line in step.printed), step
        if "enable --now" in step.command:
            assert "revision 00001 has the traffic" in shell("systemctl status anteroom")
            assert "Ready             True" in shell("cd /tmp && runuser -u nobody -- /usr/local/bin/anteroom status")
            assert shell("ps -o user= -p $(systemctl show -P MainPID anteroom)") == "app\n"
    assert shell("systemd-analyze verify /etc/systemd/system/anteroom.* 2>&1") == ""
    assert shell("systemctl show -P Result anteroom") == "success\n"
    assert shell("ps -o pid= -u app || true") == ""
    wait_for("the access log", lambda: '"GET / HTTP/1.1" 200 bytes=10 revision=00002' in shell("journalctl -u anteroom"))
