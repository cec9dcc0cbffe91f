"""What `txi export` writes. Real engines run it in tests/serving/lifecycle and tests/serving/kubernetes."""

import json
import os
import subprocess

import pytest
import yaml

from tests.serving.engines.cases import EMBEDDER, GGUF, LLM, planned, value
from tests.serving.engines.test_exports import TEXT, after
from tests.serving.models.conftest import hub  # noqa: F401
from tests.support import txi
from tests.support.models import gguf_file, model_folder
from tests.support.runs import write_run
from txi_backend.api.deployment import export_server
from txi_backend.config.run import RunConfig
from txi_backend.config.server import AttachConfig, ServerConfig
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.measuring.store.results import ServerFacts

FORMATS = ("docker", "compose", "kubernetes")
MODELS = {"tei": "acme/embedder", "llamacpp": "acme/gguf"}


@pytest.fixture(autouse=True)
def models(hub, monkeypatch, tmp_path):  # noqa: F811
    model_folder(hub.root / "acme/llm")
    model_folder(hub.root / "acme/embedder", "embed")
    gguf_file(hub.root / "acme/gguf/q4 km.gguf")
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    return hub.root


def exported(form="compose", gpu="h100", said=None, **settings):
    said = [] if said is None else said
    config = ServerConfig(**{"model": MODELS.get(settings.get("engine"), "acme/llm"), **settings})
    reporter = Reporter(said.append, warn=lambda notice: said.append(notice.message))
    return export_server(RunConfig(server=config), form, reporter, assume_gpu=gpu)


def service(**settings):
    [found] = yaml.safe_load(exported(**settings))["services"].values()
    return found


def container(**settings):
    deployment, _ = yaml.safe_load_all(exported("kubernetes", **settings))
    return deployment["spec"]["template"]["spec"]["containers"][0]


def words(environ=None, **settings):
    script = 'docker() { printf "%s\\0" "$@"; }\n' + exported("docker", **settings)
    return subprocess.check_output(["sh", "-c", script], env=environ or {}, text=True).split("\0")[:-1]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("engine", ["tgi", "tei", "vllm", "sglang", "llamacpp", "trtllm"])
def test_a_hub_model_is_downloaded_at_its_commit_and_nothing_is_of_this_machine_or_of_txi(form, engine, tmp_path):
    text = exported(form, engine=engine, runtime="process")
    assert MODELS.get(engine, "acme/llm") in text and "a" * 40 in text and "HF_TOKEN" in text
    ours = ["txi-client", "txi/token", "txi.token", "activeDeadline", "HF_HUB_OFFLINE", "--rm", "hostPath"]
    assert [part for part in (*ours, str(tmp_path.parent), "bind") if part in text] == []


def test_a_saved_run_is_exported_with_its_slots_and_the_prefix_cache_and_for_its_gpus(tmp_path):
    gguf = gguf_file(tmp_path / "tiny.gguf")
    run = write_run(tmp_path / "run", server=ServerFacts(devices=[{"name": "NVIDIA H200"}] * 2))
    sections = {"workload": {"input_tokens": 24, "dataset": None}, "load": {"concurrency": 32}, "slo": "ttft.p50<1s"}
    server = {"model": str(gguf), "engine": "llamacpp", "runtime": "process", "host_root": str(tmp_path)}
    (run / "config.yaml").write_text(json.dumps({"format": 1, "server": server, **sections}))
    done = txi("export", "-c", run / "config.yaml", "--served-name", "chat", "--out", tmp_path / "compose.yaml")
    chat = yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]["chat"]
    assert "--no-cache-prompt" not in chat["command"] and after(chat["command"], "--parallel") == ["32"]
    assert (after(chat["command"], "--alias"), chat["restart"]) == (["chat"], "unless-stopped")
    assert chat["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 2
    assert "--assume-gpu h200:2" in done.stderr and "The model is local" in done.stderr
    planned_too = txi("plan", "-c", run / "config.yaml", "--format", "compose")
    assert "--no-cache-prompt" in planned_too.stdout and "limits of the benchmark" in planned_too.stderr


def test_the_deployment_and_its_service_match_and_follow_the_config():
    settings = {"replicas": 3, "runtime": "kubernetes", "kubernetes": {"namespace": "prod", "cache_claim": "models"}}
    deployment, front = yaml.safe_load_all(exported("kubernetes", "h100:2", engine="vllm", ports=81, **settings))
    template = deployment["spec"]["template"]
    [server] = template["spec"]["containers"]
    assert front["spec"]["selector"] == deployment["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert front["spec"]["ports"] == [{"name": "http", "port": 81, "targetPort": 8000}]
    assert (deployment["spec"]["replicas"], front["metadata"]["namespace"]) == (3, "prod")
    assert server["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert after(server["args"], "--tensor-parallel-size") == ["2"]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}} in template["spec"]["volumes"]
    assert {server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")} == {"/health"}


def test_without_gpus_here_it_asks_for_those_of_the_config_or_says_that_it_runs_on_the_cpu(tmp_path):
    here = {"gpu": None, "host_root": tmp_path, "engine": "vllm"}
    assert after(words(gpus=2, **here), "--gpus") == ["2"]
    assert after(words(device_ids=1, **here), "--gpus") == ["device=1"]
    for form in FORMATS:
        assert "vllm-openai-cpu" in exported(form, said=(said := []), **here)
        assert sum("on the CPU" in line for line in said) == 1


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_secrets_and_forwarded_variables_are_named_and_never_written(form, engine, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "t0k3n-of-mine")
    monkeypatch.setenv("REGION", "only-here")
    environment = ["HF_TOKEN", "REGION", "UNSET_PASSWORD", "DB_SECRET=hunter22"]
    settings = {"api_key": "sesame-5678", "environment": environment, "engine_args": {"hf_token": "oth3r-one"}}
    text = exported(form, engine=engine, **settings)
    assert [s for s in ("t0k3n", "only-here", "hunter22", "sesame", "oth3r", "***") if s in text] == []
    assert all(name in text for name in ("API_KEY", "HF_TOKEN", "REGION", "UNSET_PASSWORD", "DB_SECRET", "ARGUMENT"))


def test_a_published_server_does_not_start_without_its_key():
    assert "API_KEY" in after(words({"API_KEY": "mine"}, engine="sglang", host="0.0.0.0"), "--env")
    with pytest.raises(subprocess.CalledProcessError):
        words(engine="vllm", host="0.0.0.0")
    keys = [each["valueFrom"] for each in container(engine="vllm", host="0.0.0.0")["env"] if "valueFrom" in each]
    assert keys[0] == {"secretKeyRef": {"name": "llm", "key": "VLLM_API_KEY", "optional": False}}


def test_the_users_text_stays_text():
    name = "7 o'clock $(id) #: x"
    settings = {"engine": "vllm", "served_name": name, "environment": [f"NOTE={TEXT}"]}
    command = words(**settings)
    assert (after(command, "--served-model-name"), after(command, "--name")) == ([name], ["model-7-o-clock-id-x"])
    assert f"NOTE={TEXT}" in command
    assert service(**settings)["environment"]["NOTE"] == TEXT.replace("$", "$$")
    assert after(container(**settings)["args"], "--served-model-name") == [name.replace("$", "$$")]


def test_tgi_gets_its_chat_template_without_a_file_of_this_machine(models, tmp_path):
    (models / "acme/llm/chat_template.jinja").write_text(TEXT)
    (models / "acme/llm/tokenizer_config.json").write_text("{}")
    found = service(engine="tgi")
    shell, flag, script, name, program = (word.replace("$$", "$") for word in found["entrypoint"])
    path = found["environment"]["TOKENIZER_CONFIG_PATH"]
    environ = os.environ | {"TXI_FILE": found["environment"]["TXI_FILE"].replace("$$", "$")}
    command = [shell, flag, script.replace(path, str(tmp_path / "file")), name, "cat", tmp_path / "file"]
    assert json.loads(subprocess.check_output(command, env=environ))["chat_template"] == TEXT
    assert (program, [mount["type"] for mount in found["volumes"]]) == ("/tgi-entrypoint.sh", ["volume"])


def test_llama_cpp_downloads_from_the_hub_that_the_model_was_found_in(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://hub.example/")
    url = f"https://hub.example/acme/gguf/resolve/{'a' * 40}/q4%20km.gguf"
    assert after(service(engine="llamacpp")["command"], "--model-url") == [url]


def test_random_weights_are_not_deployed():
    assert service(engine="vllm", no_weights=True, said=(said := []))["command"][0] == "acme/llm"
    assert any("no_weights is left out" in line for line in said)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"form": "helm"}, "use one of docker, compose, kubernetes"),
        ({"replicas": 2}, "2 replicas need 2 GPUs"),
        ({"engine": "tgi", "tokenizer": "acme/embedder"}, "separate tokenizer"),
        ({"engine": "tgi", "served_name": "chat"}, "TGI cannot honour"),
        ({"engine": "trtllm", "served_name": "chat"}, "cannot give its model another name"),
        ({"engine": "sglang", "served_name": "a:b"}, "Change served_name"),
        ({"engine": "llamacpp", "served_name": "a,b"}, "Change served_name"),
        ({"served_name": "a\nb"}, "one line"),
        ({"served_name": "--port"}, "no dash"),
        ({"engine": "vllm", "served_name": "a", "engine_args": {"served_model_name": "b"}}, "Drop one of the two"),
    ],
)
def test_what_cannot_be_exported_is_refused(settings, problem):
    with pytest.raises(InputError, match=problem):
        exported(**settings)


def test_a_server_at_a_url_and_a_bad_name_are_refused():
    with pytest.raises(InputError, match="did not launch"):
        export_server(RunConfig(server=AttachConfig(url="http://127.0.0.1:1")), "compose", Reporter())
    with pytest.raises(InputError, match="cannot name a deployment"):
        export_server(RunConfig(server=ServerConfig(model="acme/llm")), "compose", Reporter(), name="My Chat")


@pytest.mark.parametrize(
    ("settings", "of", "flag"),
    [
        *(({"engine": name}, LLM, "--served-model-name") for name in ("vllm", "sglang", "builtin")),
        ({"engine": "tei"}, EMBEDDER, "--served-model-name"),
        ({"engine": "llamacpp"}, GGUF, "--alias"),
        ({"image": "me/tensorrt-llm:2"}, LLM, "--served_model_name"),
    ],
)
def test_served_name_reaches_each_engine_that_has_one(settings, of, flag):
    assert value(planned(of=of, served_name="acme/chat v2", **settings), flag) == "acme/chat v2"
