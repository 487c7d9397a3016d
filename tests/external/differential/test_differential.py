"""Compares anteroom with Knative's Go sidecar, whose path is in GO_SIDECAR. OLDER_GO_SIDECAR names one of 1.14 to 1.18.

That program listens on every interface, so the comparisons run in a network namespace that has only loopback.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import support


@pytest.mark.parametrize(
    ("variable", "module"),
    [
        ("GO_SIDECAR", "compare_traffic.py"),
        ("GO_SIDECAR", "compare_telemetry.py"),
        ("OLDER_GO_SIDECAR", "compare_traffic.py"),
        ("OLDER_GO_SIDECAR", "compare_older_telemetry.py"),
    ],
)
def test_anteroom_differs_from_the_go_sidecar_only_as_intended(variable, module):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} names no Go sidecar")
    variables = {
        "GO_SIDECAR": str(Path(os.environ[variable]).resolve(strict=True)),
        "GO_SIDECAR_IS_OLDER": "true" if variable == "OLDER_GO_SIDECAR" else "",
        "TEST_BINARY": str(support.BINARY),
        "OUTER_NETWORK": os.readlink("/proc/self/ns/net"),
    }
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*isolated, sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", module]
    assert subprocess.run(command, cwd=Path(__file__).parent, env=os.environ | variables).returncode == 0
