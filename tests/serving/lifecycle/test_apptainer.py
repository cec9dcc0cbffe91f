"""What is particular to Apptainer: the container's view of the host, and the cache of converted images."""

import json
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support import command_of, txi, wait_for
from tests.support.nvml import nvidia_host
from txi_backend import ServerConfig, serve

pytestmark = pytest.mark.apptainer


def test_the_server_sees_the_model_read_only_and_nothing_else_of_the_user(in_apptainer, tmp_path, monkeypatch):
    text = """a "b" 'c' $(exit) `exit` \\ $HOME"""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("APPTAINER_BIND", str(tmp_path))
    for name in ("FROM_THE_SHELL", "APPTAINERENV_FROM_THE_SITE"):
        monkeypatch.setenv(name, "1")
    model = in_apptainer.model.rename(tmp_path / 'a, b: "c"')
    with serve(ServerConfig(**in_apptainer.config(model=str(model), environment=[f"TEXT={text}"]))) as server:
        [process] = [p for p in in_apptainer.processes() if "/faulty.py" in command_of(p)]
        environ, inside = process.environ(), ["nsenter", f"--target={process.pid}", "--user", "--mount"]
        assert environ["TEXT"] == text and not [name for name in environ if name.startswith("FROM_THE")]
        script = f"ls {tmp_path}; ls -A {environ['HOME']}; touch /models/*/config.json"
        seen = subprocess.run([*inside, "--preserve-credentials", "sh", "-c", script], capture_output=True, text=True)
        assert environ["HOME"] == "/txi-home" and model.name not in seen.stdout, seen.stdout
        assert "No such file" in seen.stderr and "Read-only" in seen.stderr, seen.stderr
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((socket.gethostname(), int(server.url.rpartition(":")[2])), 5)
        scratch = Path("/tmp", f"txi-{environ['TXI_SERVER_TOKEN']}")
        assert scratch.exists()
    assert not scratch.exists()


def test_down_ends_the_fuse_helpers_of_a_container_that_was_killed(in_apptainer):
    assert txi("up", *in_apptainer.args()).returncode == 0
    [server] = [p for p in in_apptainer.processes() if "/faulty.py" in command_of(p)]
    starter = server.parent().parent()
    helpers = [child for child in starter.children() if "fuse" in child.name()]
    assert helpers
    starter.kill()
    assert txi("down", "tiny").returncode == 0
    wait_for(lambda: not any(helper.is_running() for helper in helpers), timeout=10)


def test_a_gpu_is_chosen_within_those_that_the_job_was_given(in_apptainer, tmp_path):
    env = nvidia_host(tmp_path / "nvml", 4) | {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert txi("up", *in_apptainer.args(device_ids="1"), env=env).returncode == 0
    [process] = [p for p in in_apptainer.processes() if "/faulty.py" in command_of(p)]
    assert process.environ()["CUDA_VISIBLE_DEVICES"].startswith("GPU-03")
    assert '"nvLegacy":true' in process.parent().environ()["ENGINE_CONFIG1"]
    assert txi("down", "tiny").returncode == 0


def test_auto_runs_an_image_with_singularity_where_there_is_no_daemon(in_apptainer, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    real = Path(shutil.which("apptainer"))
    (programs / "singularity").symlink_to(real)
    for helper in {*real.parent.glob("*squash*"), *real.parent.glob("*fuse*")}:
        (programs / helper.name).symlink_to(helper)
    Path("my.sif").symlink_to(in_apptainer.image)
    env = {"PATH": f"{programs}:/usr/bin:/bin", "DOCKER_HOST": None}
    args = [in_apptainer.model, "--engine", "tgi"]
    assert json.loads(txi("plan", *args, "--image", "acme/tgi:1", "--json", env=env).stdout)["runtime"] == "apptainer"
    done = txi("up", *args, "--image", "my.sif", "--api-key", "a-given-key", "--json", env=env)
    assert done.returncode == 0 and json.loads(done.stdout)["runtime"] == "apptainer", done.stderr
    assert 'Some("***")' in txi("logs", "tiny").stdout
    assert txi("down", "tiny").returncode == 0


def test_two_launches_convert_an_image_once(in_apptainer, tmp_path, monkeypatch, request):
    monkeypatch.setenv("TXI_CACHE", str(tmp_path / "cache"))
    Path("empty").write_bytes(b"")
    with tarfile.open("layer.tar", "w") as layer:
        layer.add("empty")
    in_apptainer.client = request.getfixturevalue("docker_client")
    tag = f"txi-test-empty:{in_apptainer.user}"
    in_apptainer.client.api.import_image_from_data(Path("layer.tar").read_bytes(), *tag.split(":"))
    try:
        commands = [in_apptainer.spawn("check", *in_apptainer.args(image=f"docker-daemon:{tag}")) for _ in range(2)]
        said = [command.communicate(timeout=120)[1] for command in commands]
    finally:
        in_apptainer.client.images.remove(tag)
    assert sorted("Converting" in text for text in said) == [False, True], said
    assert all("Starting tgi" in text for text in said)
    assert len(list(tmp_path.glob("cache/images/*/image.sif"))) == 1 and "txi-test-empty" in txi("cache", "list").stdout


@pytest.mark.parametrize(
    ("image", "code", "message"), [("absent.sif", 2, "does not exist"), ("docker-archive:absent.tar", 3, "converting")]
)
def test_an_image_that_cannot_be_had_is_named_and_leaves_no_entry(in_apptainer, tmp_path, image, code, message):
    done = txi("up", *in_apptainer.args(image=image), env={"TXI_CACHE": str(tmp_path / "cache")})
    assert (done.returncode, message in done.stderr, "absent" in done.stderr) == (code, True, True)
    assert not list(tmp_path.glob("cache/images/[!.]*"))
