import uuid
from pathlib import Path

import pytest

from tests.support import need


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Tests never see or touch the user's own endpoints and generated files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TXI_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TXI_STATE", str(tmp_path_factory.mktemp("state")))
        patch.setenv("TXI_USER", f"test-{uuid.uuid4().hex}")
        yield


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("third-party fixtures are not beside the checkout, in ../shared")
    return folder


@pytest.fixture(scope="session")
def docker_client():
    import docker

    try:
        client = docker.from_env()
    except docker.errors.DockerException as error:
        need(False, f"no Docker engine answers ({str(error)[:60]}...)")
    yield client
    client.close()
