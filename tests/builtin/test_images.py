import tarfile
import tomllib
from pathlib import Path

import pytest

from tests.builtin.servers import download
from tests.support import EMBEDDER, need, wait_for
from txi_backend.errors import LaunchError
from txi_backend.serving.images import build_context, build_image, image_tag


def need_image(client, kind):
    need(client.images.list(image_tag(kind)), f"{image_tag(kind)} is not built: txi image build {kind}")
    return image_tag(kind)


def test_the_context_holds_the_package_and_its_requirements():
    with tarfile.open(fileobj=build_context("server")) as archive:
        names = archive.getnames()
        project = tomllib.load(archive.extractfile("pyproject.toml"))["project"]
    assert {"Dockerfile", "txi_backend/builtin/__main__.py", "txi_backend/_docker/client.Dockerfile"} <= set(names)
    assert not any("__pycache__" in name for name in names)
    checkout = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert sorted(project["optional-dependencies"]["builtin"]) == sorted(checkout["optional-dependencies"]["builtin"])
    assert not any("torch" in requirement for requirement in project["dependencies"])


@pytest.mark.docker
def test_a_failed_build_gives_the_cause(docker_client):
    with pytest.raises(LaunchError, match=r"(?s)Could not build txi-test:failed.*lowercase"):
        build_image(docker_client, "client", tag="txi-test:failed", base_image="INVALID")


@pytest.mark.docker
def test_the_client_image_has_txi_and_no_pytorch(docker_client):
    image, options = need_image(docker_client, "client"), {"user": "4321", "remove": True, "network_mode": "none"}
    assert b"bench" in docker_client.containers.run(image, ["--help"], **options)
    probe = ["-c", "from importlib.util import find_spec; print(find_spec('torch'))"]
    assert docker_client.containers.run(image, probe, entrypoint="python", **options) == b"None\n"


@pytest.mark.docker
@pytest.mark.model
def test_the_server_image_runs_as_any_user_on_a_read_only_model_and_stops_on_sigterm(docker_client):
    image, snapshot = need_image(docker_client, "server"), download(EMBEDDER)
    container = docker_client.containers.run(
        image,
        ["--json-output", "--model-id", f"/model/snapshots/{snapshot.name}"],
        user="4321:4321",
        volumes={str(snapshot.parents[1]): {"bind": "/model", "mode": "ro"}},
        detach=True,
    )
    try:
        wait_for(lambda: b"Listening on" in container.logs() or b"Error" in container.logs(), timeout=240)
        assert b"Listening on http://0.0.0.0:80\n" in container.logs()
        container.stop(timeout=30)
        assert container.wait()["StatusCode"] == 0
    finally:
        container.remove(force=True)
