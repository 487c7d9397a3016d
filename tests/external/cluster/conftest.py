import os
from collections.abc import Iterator

import pytest

from cluster import kube


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "release: holds only for the optimised image, which .ci/release builds")
    config.addinivalue_line("markers", "xdist_group: runs one at a time, since a cluster can have only one controller")


@pytest.fixture(scope="session", autouse=True)
def images() -> None:
    """Naming the image is also the consent to use whichever cluster kubectl points at."""
    if "TEST_IMAGE" not in os.environ:
        pytest.skip("needs a cluster and TEST_IMAGE; see docs/contributing.md")
    missing = [variable for variable in kube.IMAGES.values() if variable not in os.environ]
    assert not missing, f"also set {' and '.join(missing)}"


@pytest.fixture(scope="session")
def client() -> Iterator[kube.Client]:
    with kube.client() as client:
        yield client


@pytest.fixture
def space(request: pytest.FixtureRequest) -> Iterator[kube.Namespace]:
    failures = request.session.testsfailed
    with kube.namespace() as space:
        yield space
        if request.session.testsfailed > failures:
            print(space.describe())
