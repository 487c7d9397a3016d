"""Who reaches an instance: other users of the machine, and commands in other folders.

Each test has a network of its own, so that the default ports are free.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from support import BINARY

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root")

PRELUDE = """
ip link set lo up
owner() { setpriv --reuid 4001 --regid 4001 --clear-groups "$@"; }
stranger() { setpriv --reuid 4002 --regid 4002 --clear-groups "$@"; }
status_of() { "$@" >said 2>&1 && echo 0 || echo $?; }
started() { until curl -so /dev/null localhost:8022/status; do sleep 0.02; done; }
"""
SERVER = "/usr/bin/python3 -m http.server --bind 127.0.0.1 '$PORT'"


@pytest.fixture
def shell() -> Iterator[Callable[[str], list[str]]]:
    """Runs a script in a folder that every user can use, and returns its lines. Its processes end with it."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for folder in (home, *(home / it for it in ("bin", "shop", "api", "v1", "v2"))):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777)
        shutil.copy(BINARY, home / "bin/anteroom")

        def run(script: str) -> list[str]:
            (home / "script").write_text(PRELUDE + script)
            # timeout keeps the script from being the init of the new processes, which would make it an entrypoint.
            isolated = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "timeout", "100", "bash", "-e", "script"]
            variables = {"PATH": f"{home}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "TMPDIR": name, "HOME": name}
            result = subprocess.run(isolated, cwd=home, env=variables, stdin=subprocess.DEVNULL, text=True, capture_output=True)
            assert result.returncode == 0, result
            return result.stdout.replace(name, "~").splitlines()

        yield run


def test_only_the_owner_and_root_see_the_output_and_give_commands(shell):
    printed = shell("""
owner anteroom run -- sh -c 'echo hunter2; exit 1' >log 2>&1 &
until curl -s localhost:8022/status | grep -q 'failed with: hunter2'; do sleep 0.02; done
page=$(curl -s -H 'Accept: text/html' localhost:8012 | grep -o 'http://127.0.0.1:8022/output?[0-9a-f]*')
for user in stranger owner env; do
  echo $user \
    $($user curl -s localhost:8022/status | grep -q hunter2 && echo status) \
    $($user anteroom status --admin 8022 | grep -q hunter2 && echo command) \
    $($user curl -s -H 'Origin: http://localhost:8012' "$page" | grep -q hunter2 && echo page) \
    $($user curl -so /dev/null -w '%{http_code}' -X POST localhost:8022/rollback) \
    $($user curl -so /dev/null -w '%{http_code}' localhost:8022/metrics)
done
for command in deploy rollback stop; do status_of stranger anteroom $command --admin 8022; done
# A socket that is closed at once has no user any more.
for _ in $(seq 20); do
  stranger bash -c 'printf "POST /deploy HTTP/1.1\r\nHost: localhost\r\n\r\n" >/dev/tcp/127.0.0.1/8022'
done
curl -s localhost:8022/status | grep -c '"name"'
""")
    assert printed == ["stranger 403 200", "owner status command page 409 200", "env status command page 409 200", *"2221"]


def test_a_command_leaves_the_instance_of_another_folder_alone_and_says_how_to_reach_it(shell):
    printed = shell(f"""
(cd shop && INVOCATION_ID=1 SYSTEMD_EXEC_PID=99999 owner anteroom run -- {SERVER} >log 2>&1) &
started
cd api
for command in stop deploy rollback status 'status --wait 100ms'; do status_of owner anteroom $command; done
cat said
status_of anteroom stop
status_of stranger anteroom status
cat said
status_of owner anteroom status --admin 8022 --wait 60s
grep -c '^0000' said
cd ../shop
status_of anteroom deploy
""")
    problem = "anteroom: error: no anteroom runs for this folder. The one for http://localhost:8012"
    assert printed == [
        *"22222",
        f"{problem} was started in ~/shop; to reach it, run the command there, or give --admin 8022",
        *"22",
        f"{problem} does not say where it was started; to reach it, give --admin 8022",
        *"010",
    ]


def test_a_sibling_of_the_apps_folder_is_refused_and_told_where_to_go_whatever_the_admin_address(shell):
    printed = shell(f"""
for admin in 127.0.0.1:8022 0.0.0.0:8022; do
  anteroom run --admin $admin --dir shop -- {SERVER} >log 2>&1 &
  anteroom status --wait 60s >/dev/null
  (cd api && status_of anteroom stop && cat said)
  anteroom stop >/dev/null
done
""")
    problem = "anteroom: error: no anteroom runs for this folder. The one for http://localhost:8012"
    assert printed == ["2", f"{problem} was started in ~; to reach it, run the command there, or give --admin 8022"] * 2


def test_a_wait_is_for_the_instance_of_its_own_folder(shell):
    printed = shell(f"""
(cd shop && anteroom run -- {SERVER} >log 2>&1) &
anteroom status --admin 8022 --wait 60s >/dev/null
cd api
anteroom status --json --wait 60s >said &
waiting=$!
anteroom run -- {SERVER} >log 2>&1 &
wait $waiting
grep '"url"' said
""")
    assert printed == ['  "url": "http://localhost:8013",']


def test_the_folder_of_the_app_counts_as_its_symlink_points_now(shell):
    printed = shell(f"""
ln -s v1 current
(cd shop && anteroom run --dir ../current -- {SERVER} >log 2>&1) &
started
ln -sfn v2 current
cd current
status_of anteroom deploy
""")
    assert printed == ["0"]


@pytest.mark.parametrize("init", ["", "sh -c '\"$@\"; true' sh"], ids=["alone", "below a script"])
def test_an_entrypoint_is_reached_from_any_folder(shell, init):
    printed = shell(f"""
(cd shop && unshare --pid --fork --mount-proc setsid {init} anteroom run -- {SERVER} >log 2>&1) &
started
cd api
status_of anteroom status --wait 60s
status_of anteroom deploy
""")
    assert printed == ["0", "0"]
