import gc
import os
import shutil
import signal
import subprocess
import uuid
from collections import Counter
from pathlib import Path

import pytest

from tests.support import need
from tests.support.apptainer import converted, image_store
from tests.support.engines import Stand, scripted_image, scripted_program
from tests.support.models import model_folder


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every txi that a test interrupts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Tests run side by side, and threads that wait for each other on a shared core are slower than one.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(20_000)  # As the txi command does.


def pytest_runtest_logstart():
    """Hide pytest's own objects from the collector. Scanning them made each benchmark in a test 0.2 s dearer."""
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Start the files with slow tests first, then the large ones, so that no worker is left running alone."""
    if slow := {item.path for item in items if item.get_closest_marker("slow")}:
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path not in slow, -counts[item.path]))


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Tests never see or touch the user's own endpoints and generated files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TXI_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TXI_STATE", str(tmp_path_factory.mktemp("state")))
        patch.setenv("TXI_USER", f"test-{uuid.uuid4().hex}")
        yield


@pytest.fixture(autouse=True)
def client_lag_is_ignored(monkeypatch):
    """A busy machine pauses the client, which rightly makes a stage invalid. Tests of that check replace this."""
    monkeypatch.setattr("txi_backend.measuring.checks.validity._client", lambda *given: ())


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


@pytest.fixture(scope="session")
def compose():
    plugin = shutil.which("docker") and subprocess.run(["docker", "compose", "version"], capture_output=True)
    if plugin and plugin.returncode == 0:
        return "docker compose"
    need(shutil.which("docker-compose"), "Docker Compose is not installed")
    return "docker-compose"


@pytest.fixture(scope="session")
def image(docker_client):
    return scripted_image(docker_client)


@pytest.fixture(scope="session")
def sif(request):
    image_store()
    return converted(request.getfixturevalue("image"))


def _stand(runtime, request, tmp_path, monkeypatch):
    user = f"test-{uuid.uuid4().hex}"
    monkeypatch.setenv("TXI_USER", user)
    monkeypatch.setenv("TXI_STATE", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    stand = Stand(runtime, model_folder(tmp_path / "tiny"), user)
    if runtime == "docker":
        stand.image, stand.client = request.getfixturevalue("image"), request.getfixturevalue("docker_client")
    elif runtime != "process":
        stand.image = request.getfixturevalue("sif")
    else:
        monkeypatch.setenv("PATH", str(scripted_program(tmp_path)), prepend=os.pathsep)
    request.addfinalizer(stand.clean_up)
    return stand


@pytest.fixture(
    params=["process", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("docker", "apptainer"))]
)
def stand(request, tmp_path, monkeypatch):
    """The scripted engine on each runtime."""
    return _stand(request.param, request, tmp_path, monkeypatch)


@pytest.fixture
def in_docker(request, tmp_path, monkeypatch):
    return _stand("docker", request, tmp_path, monkeypatch)


@pytest.fixture
def in_apptainer(request, tmp_path, monkeypatch):
    return _stand("apptainer", request, tmp_path, monkeypatch)


@pytest.fixture
def on_slurm(request, tmp_path, monkeypatch):
    need(os.environ.get("TXI_TEST_IMAGES"), "there is no test cluster; run this under .ci/with-slurm")
    return _stand("slurm", request, tmp_path, monkeypatch)


@pytest.fixture
def in_process(request, tmp_path, monkeypatch):
    return _stand("process", request, tmp_path, monkeypatch)
