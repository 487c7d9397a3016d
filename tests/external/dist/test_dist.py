"""What release/dist has written. .ci/release runs this."""

import json
import platform
import subprocess
import tarfile

import pytest
from support import ROOT

DIST = ROOT / "dist"
ARCHITECTURES = {"amd64": "x86-64", "arm64": "aarch64"}


def printed(*command):
    return subprocess.run(command, cwd=DIST, check=True, text=True, capture_output=True).stdout


def test_every_file_has_its_checksum():
    checked = {line.removesuffix(": OK") for line in printed("sha256sum", "--check", "SHA256SUMS").splitlines()}
    assert checked | {"SHA256SUMS"} == {file.name for file in DIST.iterdir()}
    assert {"anteroom.bash", "anteroom.fish", "_anteroom"} <= checked


def test_the_version_names_the_commit():
    native = "amd64" if platform.machine() == "x86_64" else "arm64"
    commit = printed("git", "rev-parse", "HEAD")[:10]
    for name in ["anteroom", "anteroom-controller"]:
        assert commit in printed(f"./{name}-linux-{native}", "--version")


def test_the_macos_binary_is_for_apple_silicon():
    assert "Mach-O 64-bit arm64 executable" in printed("file", "anteroom-macos-arm64")


def test_the_man_page_renders():
    assert "--queue-depth" in printed("man", "./anteroom.1")


@pytest.mark.parametrize("name", ["anteroom", "anteroom-controller"])
def test_each_image_holds_the_static_binary_of_its_architecture(name):
    with tarfile.open(DIST / f"{name}.oci.tar") as archive:

        def blob(descriptor):
            return archive.extractfile("blobs/" + descriptor["digest"].replace(":", "/"))

        [index] = json.load(archive.extractfile("index.json"))["manifests"]
        images = {it["platform"]["architecture"]: json.load(blob(it)) for it in json.load(blob(index))["manifests"]}
        assert images.keys() == ARCHITECTURES.keys()
        for architecture, image in images.items():
            binary, config = DIST / f"{name}-linux-{architecture}", json.load(blob(image["config"]))
            kind = printed("file", binary)
            assert ARCHITECTURES[architecture] in kind and "static" in kind, kind
            assert config["architecture"] == architecture
            assert (config["config"]["Entrypoint"], config["config"]["User"]) == ([f"/{name}"], "65532:65532")
            [layer] = image["layers"]
            assert tarfile.open(fileobj=blob(layer)).extractfile(name).read() == binary.read_bytes()
