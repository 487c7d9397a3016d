"""Installing deploy/chart."""

import os
import subprocess

from support import ROOT

NAMESPACE = "anteroom-chart"


def helm(*arguments: str) -> str:
    """HELM may name the program, for a node whose PATH lacks it."""
    command = [os.environ.get("HELM", "helm"), *arguments, "--namespace", NAMESPACE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(*values: str) -> str:
    images = [f"sidecar.image={os.environ['TEST_IMAGE']}", f"controller.image={os.environ['TEST_CONTROLLER_IMAGE']}"]
    settings = [word for value in (*images, *values) for word in ("--set", value)]
    return helm("upgrade", "--install", "anteroom", str(ROOT / "deploy/chart"), "--create-namespace", "--wait", *settings)


def uninstall() -> None:
    helm("uninstall", "anteroom", "--ignore-not-found")
