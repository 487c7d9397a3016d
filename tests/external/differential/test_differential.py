"""Compares anteroom with Knative's Go sidecar, whose path is in GO_SIDECAR.

That program listens on every interface, so the comparisons run in a network namespace that has only loopback.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import support


@pytest.mark.skipif(not os.environ.get("GO_SIDECAR"), reason="GO_SIDECAR names no Go sidecar")
@pytest.mark.parametrize("module", ["compare_traffic.py", "compare_telemetry.py"])
def test_anteroom_differs_from_the_go_sidecar_only_as_intended(module):
    variables = {
        "GO_SIDECAR": str(Path(os.environ["GO_SIDECAR"]).resolve(strict=True)),
        "TEST_BINARY": str(support.BINARY),
        "OUTER_NETWORK": os.readlink("/proc/self/ns/net"),
    }
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*isolated, sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", module]
    assert subprocess.run(command, cwd=Path(__file__).parent, env=os.environ | variables).returncode == 0
