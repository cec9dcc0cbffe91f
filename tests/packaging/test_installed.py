"""The main job with real models, and from an installation outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import EMBEDDER, GENERATOR, need, txi
from tests.support.engines import scripted_program
from tests.support.models import model_folder
from txi_backend.serving.images import image_tag

CHECKOUT = Path(__file__).parents[2]
QUICK = ["--requests", "4", "--concurrency", "2", "--input-tokens", "24", "--warmup", "1", "--json"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installation_without_pytorch_runs_the_main_job(tmp_path, source, monkeypatch):
    need(shutil.which("uv") and (CHECKOUT / ".git").exists(), "needs uv and a git checkout")
    if source == "wheel":
        run("uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, CHECKOUT)
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{CHECKOUT.as_uri()}"
    run("uv", "venv", "--quiet", "--python", sys.executable, tmp_path / "venv")
    run("uv", "pip", "install", "--quiet", "--python", tmp_path / "venv/bin/python", package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(scripted_program(tmp_path)), prepend=":")
    bench = [tmp_path / "venv/bin/txi", "bench", model_folder(tmp_path / "tiny"), *QUICK]

    assert json.loads(run(*bench, "--runtime", "process", "--out", "run"))["valid"]
    assert "Plotly" in Path("run/report.html").read_text()
    refused = subprocess.run([*bench, "--engine", "builtin"], capture_output=True, text=True)
    assert (refused.returncode, "[builtin]" in refused.stderr) == (3, True)
    context = "from txi_backend.serving.images import build_context; print(len(build_context('client').read()))"
    assert int(run(tmp_path / "venv/bin/python", "-c", context)) > 100_000


@pytest.mark.model
@pytest.mark.docker
@pytest.mark.no_podman
@pytest.mark.parametrize("model", [GENERATOR, EMBEDDER])
def test_real_models_are_benchmarked_in_a_container(docker_client, model, tmp_path):
    need(docker_client.images.list(image_tag("server")), f"{image_tag('server')} is not built: txi image build")
    output = ["--output-tokens", 8] if model == GENERATOR else []
    done = txi("bench", model, "--engine", "builtin", "--runtime", "docker", *QUICK, *output, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["server"]["engine"], report["server"]["runtime"]) == ("builtin", "docker")
    assert len(report["server"]["revision"]) == 40
    expected = {"input": 4 * 24, "output": 4 * 8} if model == GENERATOR else {"input": 4 * 8 * 24, "output": None}
    assert report["stages"][0]["tokens"].items() >= expected.items()
