"""The config, the plan and the scripts, which need no Slurm."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.serving.engines.cases import EMBEDDER, GGUF, codes, host, planned
from tests.support import txi
from tests.support.models import model_folder
from txi_backend import InputError, ServerConfig
from txi_backend.config.saving import fingerprint
from txi_backend.config.slurm import SlurmConfig
from txi_backend.serving.runtimes.apptainer import container_command, source_of
from txi_backend.serving.runtimes.slurm import node, scheduler, script

LOGIN = host(daemon=None)
IN_JOB = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node1"}


@pytest.mark.parametrize(
    ("given", "limit"),
    [("90m", "1:30:00"), (90, "1:30:00"), ("1:30:00", "1:30:00"), ("1:30", "0:02:00"), ("2-3", "51:00:00")],
)
def test_a_time_limit_is_a_duration_or_in_slurms_own_forms(given, limit):
    assert SlurmConfig(time=given).time == SlurmConfig(time=limit).time == limit


@pytest.mark.parametrize(
    "given",
    [
        "--qos high --exclusive -C 'a b'",
        ["--qos", "high", "--exclusive", "-C a b"],
        {"qos": "high", "exclusive": True, "hold": False, "-C": "a b"},
    ],
)
def test_each_option_becomes_one_word(given):
    assert SlurmConfig(options=given).options == ["--qos=high", "--exclusive", "-Ca b"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": 0}, "every job has a time limit"),
        ({"time": "UNLIMITED"}, "not a duration"),
        ({"partition": "a\nb"}, "line break"),
        ({"options": ["--comment=a\n#SBATCH --hold"]}, "line break"),
        ({"options": ["--qos=high", "other.sh"]}, "not an option"),
        ({"options": ["-t", "5"]}, "slurm.time"),
        ({"options": ["--job-name=mine"]}, "could not follow"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        SlurmConfig(**settings)


def test_the_users_options_replace_txis_own():
    settings = SlurmConfig(partition="gpu", account=123, time="1h", options=["--gpus-per-node=2", "-c6"])
    assert " ".join(scheduler.sbatch_options(settings, 2, None)) == (
        "--partition=gpu --account=123 --time=1:00:00 --nodes=1 --ntasks=1 --gpus-per-node=2 -c6"
    )
    assert scheduler.sbatch_options(SlurmConfig(time="1h"), 2, None)[-2:] == ["--cpus-per-task=8", "--gres=gpu:2"]
    assert scheduler.sbatch_options(SlurmConfig(time="1h"), 0, None, alone=True)[-1] == "--exclusive"


def test_only_the_time_limit_may_change_on_a_resume():
    marks = [fingerprint(ServerConfig(model="m", slurm=slurm)) for slurm in ({}, {"time": "1h"}, {"partition": "p"})]
    assert marks[0] == marks[1] != marks[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": "all"}, "Say how many"),
        ({"device_ids": "2,3"}, "Say how many"),
        ({"slurm": {"options": ["--gres=gpu:h100:1"]}}, "Add --gpus N"),
        ({"gpus": 1, "volumes": ["named:/data"]}, "only Docker knows"),
        ({"image": "a.sif", "slurm": {"container": "pyxis"}}, "Pyxis cannot run"),
        ({"image": "a.sif", "runtime": "docker"}, "--runtime apptainer"),
    ],
)
def test_what_a_job_could_not_do_is_refused_on_the_login_node(settings, message):
    with pytest.raises(InputError, match=message):
        planned(LOGIN, **{"runtime": "slurm", "engine": "vllm"} | settings)


def test_a_job_runs_the_image_that_the_login_node_fetched_and_caches_on_its_own_disk():
    on_node = replace(host("9.0", environ=IN_JOB), local_cache=Path("/local"))
    settings = {"of": EMBEDDER, "runtime": "slurm", "gpus": 1}
    fetched, submitted = planned(LOGIN, **settings), planned(replace(on_node, has_generic_images=True), **settings)
    assert (fetched.image, fetched.program) == (submitted.image, submitted.program)
    assert planned(on_node, **settings).image != fetched.image, "the user's own allocation gets the best image"
    assert submitted.env["CUDA_VISIBLE_DEVICES"] == "GPU-0"
    assert [mount.source for mount in submitted.mounts if not mount.read_only] == ["/local/engines/tei"]


def test_inside_an_allocation_the_request_has_no_effect():
    launch = planned(host("9.0", environ=IN_JOB), runtime="slurm", slurm={"partition": "gpu"})
    assert "ignored_setting" in codes(launch)


def test_auto_takes_apptainer_only_without_a_daemon_and_for_a_gpu_or_an_image():
    bare = replace(host("9.0", daemon=None), runs_image_files=True)
    assert [planned(bare, **asked).runtime for asked in ({"gpus": 1}, {"image": "vllm"}, {})] == [
        *("apptainer", "apptainer", "process")
    ]
    with_daemon = replace(host("9.0"), runs_image_files=True)
    assert [planned(with_daemon, image=image).runtime for image in ("vllm", "vllm.sif")] == ["docker", "apptainer"]
    assert planned(replace(bare, environ={"DOCKER_HOST": "tcp://a"}), gpus=1).runtime == "docker"


@pytest.mark.parametrize(("arch", "flag"), [("9.0", "--nv"), ("gfx942", "--rocm")])
def test_apptainer_gets_the_vendors_flag_and_a_cache_in_its_own_home(arch, flag):
    words = container_command(planned(host(arch), runtime="apptainer", engine="vllm"), "/scratch")
    assert {"--nv", "--rocm"} & set(words) == {flag} and words[-2:] == ["vllm", "serve"]
    assert "type=bind,source=/cache/engines/vllm,destination=/txi-home/.cache" in words


def test_an_images_name_is_written_as_each_converter_takes_it():
    assert source_of("vllm/vllm-openai:v1") == "docker://vllm/vllm-openai:v1"
    assert source_of("ghcr.io:443/a/b:v1@sha256:0f") == "docker://ghcr.io:443/a/b@sha256:0f"
    assert source_of("txi-builtin:1") == "docker-daemon:txi-builtin:1"
    assert node.import_command("ghcr.io/a/b:v1", "f")[-1] == "docker://ghcr.io#a/b:v1"
    assert node.import_command("vllm/vllm-openai:v1", "f")[-1] == "docker://vllm/vllm-openai:v1"


def test_pyxis_runs_the_engines_program_with_the_key_only_in_its_environment():
    launch = planned(LOGIN, GGUF, runtime="slurm", gpus=1, api_key="swordfish", slurm={"container": "pyxis"})
    words, env = node.NodeRuntime().command(launch, "token", {**launch.env, **launch.secret_env})
    options = dict(word.partition("=")[::2] for word in words)
    assert words[0] == "srun" and "llama-server" in words and options["--container-image"].endswith(".sqsh")
    assert f"{GGUF.path}:/models/acme--llm/q4.gguf:ro" in options["--container-mounts"].split(",")
    assert "LLAMA_API_KEY" in options["--container-env"] and "swordfish" not in " ".join(words)
    assert env["LLAMA_API_KEY"] == "swordfish"


@pytest.mark.parametrize("container", ["apptainer", "pyxis", "none"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_script_is_valid_shell_without_a_secret(container, engine):
    secrets = {"api_key": "swordfish-key", "environment": ["HF_TOKEN=swordfish-token"]}
    launch = planned(LOGIN, runtime="slurm", engine=engine, gpus=2, slurm={"container": container}, **secrets)
    text = script.server_script(launch, "chat", None)
    assert "swordfish" not in text and "\0" not in text and "#SBATCH --gres=gpu:2" in text and "#SBATCH --time=" in text
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)


def test_plan_prints_a_script_and_bench_names_the_missing_scheduler(tmp_path):
    args = [model_folder(tmp_path / "tiny"), "--engine", "vllm", "--gpus", 1, "--set", "server.slurm.account=my lab"]
    done = txi("plan", *args, "--format", "sbatch")
    assert done.stdout.startswith("#!/bin/bash\n#SBATCH") and '#SBATCH "--account=my lab"' in done.stdout
    done = txi("bench", *args, "--runtime", "slurm", env={"PATH": os.devnull}, cwd=tmp_path)
    assert (done.returncode, "sbatch is not on PATH" in done.stderr) == (3, True)
