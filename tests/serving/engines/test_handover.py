"""What the server is given: files, variables and an address."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.serving.engines.cases import EMBEDDER, GGUF, LLM, codes, host, model, planned, value
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand
from txi_backend.errors import InputError
from txi_backend.serving.launch import Mount
from txi_backend.serving.plan.network import published

MASKS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "2")


def test_the_model_is_read_only_and_offline_and_the_engine_has_a_cache():
    launch = planned(host("9.0", environ={"HF_TOKEN": "hf_private", "PORT": "1"}))
    assert launch.mounts == (
        Mount(str(LLM.root), "/models/acme--llm"),
        Mount("/cache/engines/tgi", "/txi-cache", False),
    )
    assert value(launch, "--model-id") == "/models/acme--llm/snapshots/c0ffee"
    assert (launch.env["HF_HUB_OFFLINE"], launch.folders) == ("1", (Path("/cache/engines/tgi"),))
    assert not {"HF_TOKEN", "PORT"} & {*launch.env, *launch.secret_env}


def test_a_folder_with_spaces_is_mounted_without_them():
    launch = planned(of=model(name="./my models/a b", root=Path("/x/a b"), path=Path("/x/a b")))
    assert (value(launch, "--model-id"), launch.overlay) == ("/models/my-models--a-b", None)


def test_links_that_leave_the_folder_keep_their_paths_and_tgi_still_sees_no_space():
    launch = planned(of=model(root=Path("/x/a b"), path=Path("/x/a b"), linked=(Path("/data"),)))
    assert {Mount("/x/a b", "/x/a b"), Mount("/data", "/data")} < set(launch.mounts)
    assert value(launch, "--model-id") == "/overlay/acme--llm"
    assert launch.overlay.links["config.json"] == "/x/a b/config.json"


def test_bin_weights_are_converted_in_an_overlay_that_changes_with_them(tmp_path):
    weights = tmp_path / "pytorch_model.bin"
    weights.write_bytes(b"old")
    of = model(source="folder", weights="bin", root=tmp_path, path=tmp_path, files=(weights.name,))
    launch = planned(of=of)
    assert Mount(str(launch.overlay.folder), value(launch, "--model-id"), read_only=False) in launch.mounts
    assert planned(of=of).overlay == launch.overlay
    os.utime(weights, (1, 1))
    assert planned(of=of).overlay.folder != launch.overlay.folder


@pytest.mark.parametrize("task", ["text-generation", "feature-extraction"])
def test_a_separate_tokenizer_replaces_all_of_the_models_own(task):
    words = model(name="acme/words", files=("config.json", "tokenizer.json"))
    links = planned(of=model(task, tokenizer=words), tokenizer="acme/words").overlay.links
    origins = {name: target.split("/")[1] for name, target in links.items()}
    assert origins == {"config.json": "models", "model.safetensors": "models", "tokenizer.json": "tokenizers"}


def test_tgi_gets_a_chat_template_file_inside_the_tokenizers_config():
    overlay = planned(of=model(chat_template="{{ x }}")).overlay
    assert json.loads(overlay.files["tokenizer_config.json"]) == {"eos_token": "</s>", "chat_template": "{{ x }}"}
    assert "tokenizer_config.json" not in overlay.links


def test_for_exact_lengths_tgis_shards_lose_the_end_token_and_its_router_keeps_it():
    launch = planned(demand=Demand(1, ignore_eos=True))
    files = {name: json.loads(text) for name, text in launch.overlay.files.items()}
    assert files["generation_config.json"]["eos_token_id"] == []
    assert (files["tokenizer_config.json"]["eos_token"], files["tokenizer_config.json"]["pad_token"]) == (None, "</s>")
    assert files[Path(launch.env["TOKENIZER_CONFIG_PATH"]).name]["eos_token"] == "</s>"
    assert planned(demand=Demand(1)).overlay is None


def test_the_users_volumes_win_at_the_same_target():
    launch = planned(volumes=["kept:/txi-cache/", "./here:/in:ro"])
    assert launch.mounts[1:] == (Mount("kept", "/txi-cache", False), Mount(str(Path.cwd() / "here"), "/in", True))


@pytest.mark.parametrize("arch", ["9.0", "gfx942"])
def test_l7_a_gpu_is_selected_once(arch):
    launch = planned(host(arch, arch, arch, environ=MASKS), device_ids=2, environment=[*MASKS, "HIP_VISIBLE_DEVICES=2"])
    assert [gpu.index for gpu in launch.placement.gpus] == [2]
    assert not MASKS.keys() & launch.env.keys()
    assert codes(launch) == ["ignored_setting"] * 3


def test_forwarded_secrets_and_the_key_are_kept_apart_from_the_rest():
    on = host("9.0", environ={"HF_TOKEN": "hf_private", "LOG_LEVEL": "warn"})
    names = ["HF_TOKEN", "LOG_LEVEL", "ABSENT", "PROXY=http://me:pass@proxy", "HF_HUB_OFFLINE=0"]
    launch = planned(on, environment=names, api_key="sesame-1234")
    assert launch.secret_env == {"HF_TOKEN": "hf_private", "PROXY": "http://me:pass@proxy", "API_KEY": "sesame-1234"}
    assert (launch.env["LOG_LEVEL"], launch.env["HF_HUB_OFFLINE"], codes(launch)) == ("warn", "0", ["ignored_setting"])
    assert not any(secret in repr(launch) for secret in launch.secret_env.values())


def test_a_process_has_real_paths_its_own_ports_and_none_of_the_hosts_flags():
    environ = {**MASKS, "DTYPE": "bfloat16", "MAX_TOTAL_TOKENS": "9", "API_KEY": "theirs", "HOME": "/home/me"}
    launch = planned(host("9.0", environ=environ), engine="tgi", runtime="process")
    assert (launch.program, launch.image, launch.mounts) == (("text-generation-launcher",), None, ())
    assert (value(launch, "--model-id"), value(launch, "--hostname")) == (str(LLM.path), "127.0.0.1")
    assert [value(launch, f"--{kind}port") for kind in ("", "master-", "prometheus-")] == ["40001", "40002", "0"]
    assert value(launch, "--shard-uds-path").endswith("40001")
    assert set(launch.unset_env) == environ.keys() - {"HOME"}
    assert (launch.env["CUDA_VISIBLE_DEVICES"], "HOME" in launch.env) == ("GPU-0", False)


@pytest.mark.parametrize(("engine", "of"), [("tei", EMBEDDER), ("vllm", LLM), ("sglang", LLM), ("llamacpp", GGUF)])
def test_a_process_listens_where_a_container_would_be_published(engine, of):
    settings = {"of": of, "engine": engine, "ports": {"80/tcp": ["127.0.0.2", 8123]}}
    process, container = planned(runtime="process", **settings), planned(**settings)
    assert ("127.0.0.2" in process.args, value(process, "--port"), process.port) == (True, "8123", 8123)
    assert ("0.0.0.0" in container.args, value(container, "--port")) == (True, str(container.port))
    assert (container.publish_host, container.publish_port) == ("127.0.0.2", 8123)


@pytest.mark.parametrize(
    ("binding", "expected"),
    [
        (None, ("127.0.0.1", None)),
        (0, ("127.0.0.1", None)),
        (8080, ("127.0.0.1", 8080)),
        ("8080", ("127.0.0.1", 8080)),
        ([8080], ("127.0.0.1", 8080)),
        (("0.0.0.0", 0), ("0.0.0.0", None)),
        (("0.0.0.0",), ("0.0.0.0", None)),
        (["localhost", None], ("127.0.0.1", None)),
        ([("::1", "8080")], ("::1", 8080)),
        ("[::1]:8080", ("::1", 8080)),
        ({"HostIp": "0.0.0.0", "HostPort": "8080"}, ("0.0.0.0", 8080)),
    ],
)
def test_ports_are_read_in_each_shape(binding, expected):
    assert published(ServerConfig(model="m", ports={"80/tcp": binding})) == expected


@pytest.mark.parametrize(
    "settings",
    [
        *({"ports": {"80/tcp": binding}} for binding in (70000, -1, True, "http", [1, 2], ("a name", 1), [], {})),
        {"ports": {"80/tcp": 1, "81/tcp": 2}},
        {"ports": {"80/tcp": ("0.0.0.0", 1)}, "host": "127.0.0.1"},
    ],
)
def test_a_bad_address_is_refused(settings):
    with pytest.raises(InputError):
        published(ServerConfig(model="m", **settings))


def test_tensorrt_starts_with_what_its_image_sets_up_for_bash(tmp_path):
    (tmp_path / "trtllm-serve").write_text('#!/bin/sh\nprintf "%s\\n" "$LIBRARIES" "$@"\n')
    (tmp_path / "trtllm-serve").chmod(0o755)
    (tmp_path / "bashrc").write_text("export LIBRARIES=found")
    launch = planned(engine="trtllm", engine_args=["--note", "$HOME and *"])
    env = {"PATH": f"{tmp_path}:{os.defpath}", "BASH_ENV": str(tmp_path / "bashrc")}
    said = subprocess.check_output([*launch.program, *launch.args], env=env, stdin=subprocess.DEVNULL, text=True)
    assert said.splitlines() == ["found", *launch.args]


@pytest.mark.parametrize(
    "setting", [{"engine_args": {"alias": "a\0"}}, {"environment": ["A=\0"]}, {"volumes": {"/a\0": {"bind": "/a"}}}]
)
def test_a_nul_character_is_refused_by_the_settings_name(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))}: it holds a NUL"):
        planned(**setting)
