import csv
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.serving.engines.cases import DOCKER, EMBEDDER, host, model, planned
from txi_backend.errors import InputError
from txi_backend.running.server_groups import ServerGroup, export_servers
from txi_backend.serving.plan.render import plan_json, plan_text
from txi_backend.serving.runtimes.docker.spec import compose_file, docker_command

TEXT = 'it\'s $HOME, `id` "quoted" ${X}\n: #'
EXPORTS = [
    lambda launch: json.dumps(plan_json(launch)),
    plan_text,
    docker_command,
    lambda launch: compose_file([launch]),
]


def words_of(launch, **environ):
    """What a real shell hands to `docker`."""
    script = 'docker() { printf "%s\\0" "$@"; }\n' + docker_command(launch)
    done = subprocess.run(["sh", "-c", script], env=os.environ | environ, capture_output=True, text=True, check=True)
    return done.stdout.split("\0")[:-1]


def after(words, option):
    return [words[at + 1] for at, word in enumerate(words) if word == option]


def service_of(launch):
    (service,) = yaml.safe_load(compose_file([launch]))["services"].values()
    return service


def test_json_has_the_public_keys():
    facts = json.loads(json.dumps(plan_json(planned(host("gfx942", "gfx942"), device_ids=1, seed=1))))
    assert (facts["engine"], facts["runtime"], facts["model"]) == ("tgi", "docker", "acme/llm")
    assert (facts["gpu_ids"], facts["devices"]) == (["1"], ["/dev/kfd", "/dev/dri/renderD129"])
    assert (facts["env"]["HF_HUB_OFFLINE"], facts["mounts"][0]["read_only"]) == ("1", True)
    assert facts["image"].endswith("-rocm") and "--model-id" in facts["args"]
    assert [warning["code"] for warning in facts["warnings"]] == ["ignored_setting"]


def test_text_shows_the_command_the_notes_and_the_warnings():
    launch = planned(seed=1)
    text = plan_text(launch)
    assert all(part in text for part in (launch.image, "--num-shard 1", *launch.notes, launch.warnings[0].message))


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("engine", ["tgi", "sglang"])
@pytest.mark.parametrize("key", ["k3y", "sesame-5678"])
def test_no_export_holds_a_secret(export, engine, key):
    on = host("9.0", environ={"HF_TOKEN": "t0k"})
    text = export(planned(on, engine=engine, api_key=key, environment=["HF_TOKEN"], engine_args={"hf_token": "oth3r"}))
    assert "HF_TOKEN" in text
    assert not any(secret in text for secret in (key, "t0k", "oth3r"))


def test_secrets_come_from_the_environment_of_whoever_runs_an_export():
    assert "API_KEY" in after(words_of(planned(api_key="sesame-5678"), API_KEY="mine"), "--env")
    assert service_of(planned(api_key="sesame-5678"))["environment"]["API_KEY"] == "${API_KEY:?}"


def test_a_secret_in_engine_args_comes_from_a_variable_and_is_never_the_mask():
    launch = planned(engine="vllm", engine_args={"hf_token": "oth3r-s3cret"})
    name = f"TXI_ARGUMENT_{launch.args.index('oth3r-s3cret')}"
    assert after(words_of(launch, **{name: "mine"}), "--hf-token") == ["mine"]
    assert after(service_of(launch)["command"], "--hf-token") == [f"${{{name}:?}}"]


def test_a_plan_says_which_argument_a_variable_stands_for():
    launch, said = planned(engine="vllm", runtime="kubernetes", engine_args=["--hf-token=oth3r-s3cret"]), []
    text = export_servers([ServerGroup([], launch)], "kubernetes", said.append)
    name = f"TXI_ARGUMENT_{len(launch.args) - 1}"
    assert name in text and f"{name} (the argument --hf-token=*** after" in " ".join(said)
    assert "oth3r-s3cret" not in text + " ".join(said)


@pytest.fixture
def awkward():
    folder = Path('/my "own", $odd/model')
    of = model("feature-extraction", root=folder, path=folder)
    return planned(of=of, engine_args={"default_prompt": TEXT}, environment=[f"NOTE={TEXT}"])


def test_a_shell_hands_docker_the_users_text_unchanged(awkward):
    words = words_of(awkward)
    assert tuple(words[words.index(awkward.image) + 1 :]) == awkward.args
    assert f"NOTE={TEXT}" in after(words, "--env")
    (fields,) = csv.reader(after(words, "--mount")[:1])
    assert fields == ["type=bind", f"source={awkward.model.root}", "target=/models/acme--llm", "readonly"]


def test_compose_interpolates_none_of_the_users_text(awkward):
    service = service_of(awkward)
    assert service["command"][-1] == service["environment"]["NOTE"] == TEXT.replace("$", "$$")
    assert service["volumes"][0]["source"] == '/my "own", $$odd/model'


def test_nvidia_gpus_are_requested_by_id_or_cdi_name():
    launch = planned(host("9.0", "9.0"), gpus="all")
    assert after(words_of(launch), "--gpus") == ['"device=GPU-0,GPU-1"']
    assert service_of(launch)["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["GPU-0", "GPU-1"]
    words = words_of(planned(host("9.0", daemon=replace(DOCKER, podman=True, cdi=True))))
    assert (after(words, "--device"), after(words, "--gpus")) == (["nvidia.com/gpu=GPU-0"], [])


def test_exports_publish_on_loopback_and_name_the_program_where_the_image_does_not():
    launch = planned(engine="vllm")
    words = words_of(launch)
    assert after(words, "--publish") == service_of(launch)["ports"] == ["127.0.0.1::8000"]
    assert (after(words, "--entrypoint"), after(words, launch.image)) == (["vllm"], ["serve"])


def test_compose_gives_each_launch_a_service_and_declares_named_volumes():
    document = yaml.safe_load(compose_file([planned(), planned(volumes=["kept:/k"]), planned(of=EMBEDDER)]))
    assert (list(document["services"]), list(document["volumes"])) == (["llm", "llm-2", "embedder"], ["kept"])


def test_a_process_has_no_container_to_export():
    with pytest.raises(InputError, match="--runtime docker"):
        docker_command(planned(engine="builtin"))
