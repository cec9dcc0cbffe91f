"""A deployed server has the launch that was measured."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import yaml
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from tests.serving.engines.cases import GGUF, LLAMA, host, model, planned, value
from tests.support import txi
from tests.support.models import gguf_file, model_folder
from txi_backend.api.deployment import deployed, export_server
from txi_backend.config.deployed import UNCAPPED, best_settings
from txi_backend.config.reading import overlaid
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand, Reporter
from txi_backend.errors import InputError
from txi_backend.measuring.reports.deploy import TUNE_HEADING
from txi_backend.running.server_groups import plan_servers
from txi_backend.running.variants import expand
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.knobs import Situation
from txi_backend.serving.facts import Placement
from txi_backend.serving.launch import by_flag
from txi_backend.serving.lifecycle import planned as planned_here
from txi_backend.serving.models.sources import inspect_model

ONLY_WHILE_MEASURED = {
    *("--no-enable-prefix-caching", "--disable-radix-cache", "--no-cache-prompt", "--cache-ram"),  # No prefix cache.
    *("--generation-config", "--sampling-defaults"),  # None of the model's own sampling defaults.
}
OF_THE_PLACE = {"--host", "--hostname", "--port", "--master-port", "--shard-uds-path", "--prometheus-port"}
OF_THE_PLACE |= {"--api-key", "--middleware"}  # A server that others can reach gets a key.
NAMES_FILES = {"--model-id", "--model", "--model-path", "--extra_llm_api_options"}
SERVERS = [
    *((engine, "generate") for engine in ("tgi", "vllm", "sglang", "trtllm", "llamacpp", "builtin")),
    *((engine, "embed") for engine in ("tei", "vllm", "llamacpp", "builtin")),
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
LONG = {"max_position_embeddings": 131072}
LARGE = {"hidden_size": 4096, "num_hidden_layers": 80, "num_attention_heads": 32, "num_key_value_heads": 32}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "generate", **LONG, **LARGE, head_dim=128)
    (tmp_path / "generate/chat_template.jinja").write_text('<tool_call>{"arguments": 1}')
    model_folder(tmp_path / "embed", "embed", **LONG)
    gguf_file(tmp_path / "generate.gguf", context_length=32768)
    gguf_file(tmp_path / "embed.gguf", "bert", context_length=8192, pooling_type=1)
    row = {"messages": [{"role": "user", "content": "Hello"}], "tools": TOOLS}
    (tmp_path / "tools.jsonl").write_text(json.dumps(row))
    return tmp_path


def flags(words):
    groups = (group for group in by_flag(words) if group[0].startswith("--"))
    return {flag: rest for flag, *rest in groups if flag not in ONLY_WHILE_MEASURED | OF_THE_PLACE | NAMES_FILES}


def exported_flags(tree, form, gpu, first_flag):
    text = export_server(expand(tree)[0].run, form, Reporter(), assume_gpu=gpu)
    replicas, routing = tree["server"].get("replicas", 1), tree["server"].get("routing", "auto")
    assert ("leastconn" in text, "stick-table" in text) == (replicas > 1, replicas > 1 and routing == "auto")
    if form == "compose":
        services = [service for service in yaml.safe_load(text)["services"].values() if service["command"]]
        words = services[0]["command"]
        assert [flags(service["command"]) for service in services] == [flags(words)] * replicas
    elif form == "kubernetes":
        spec = next(yaml.safe_load_all(text))["spec"]
        words = spec["template"]["spec"]["containers"][0]["args"]
        assert spec["replicas"] == replicas
    else:
        assert text.count("\n# Replica ") == replicas * (replicas > 1)
        words = shlex.split(
            text[[*re.finditer(rf"\s{first_flag} ", text)][-1].start() :]
            .replace("\\\n", " ")
            .strip()
            .partition("\n")[0]
        )
    return flags([word for word in words if word != "&"])


@st.composite
def configs(draw):
    engine, job = draw(st.sampled_from(SERVERS))
    server = {"model": f"{job}.gguf" if engine == "llamacpp" else job, "engine": engine, "api_key": False}
    server |= draw(st.sampled_from([{}, {"max_batch_size": 24}, {"engine_args": ["--mine", "1"]}]))
    lengths = [{"input_tokens": 16}, {"input_tokens": 6000}]
    if job == "generate":
        others = [{"dataset": "tools.jsonl"}, {"shared_prefix_tokens": 64}, {"extra_body": {"tools": TOOLS}}]
        others += [{"beam_width": 2}] * (engine == "trtllm")
    else:
        others = [{"batch_size": 200, "input_tokens": 2000}, {"batch_size": 2, "input_tokens": 20000}]
    loads = [{"concurrency": 2}, {"concurrency": 200}, {"concurrency": [4, 3000]}, {"rate": 5}]
    device = draw(st.sampled_from(["h100", "mi300x", None]))
    server |= {} if device else {"device": "cpu"}
    server |= draw(st.sampled_from([{}, {}, {"replicas": 2, "routing": "least-busy"}, {"replicas": 4}]))
    device = device and f"{device}:{server.get('replicas', 1) * draw(st.sampled_from([1, 2]))}"
    workload, load = draw(st.sampled_from(lengths + others)), draw(st.sampled_from(loads))
    return {"server": server, "workload": workload, "load": load}, device


@settings(max_examples=32, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(configs(), st.sampled_from(["docker", "compose", "kubernetes", "sbatch"]))
@example(
    ({"server": {"model": "generate", "engine": "vllm"}, "workload": {"dataset": "tools.jsonl"}}, "h100"), "sbatch"
)
def test_every_export_has_the_measured_flags_but_for_the_listed_ones(files, case, form):
    tree, gpu = case
    [group] = plan_servers(expand(tree), "kubernetes" if gpu is None else "docker", gpu)
    assume(not group.error and not (form == "docker" and "replicas" in tree["server"]))
    launch = group.launch
    measured = flags(launch.args)
    if measured.get("--max-concurrent-requests") == [str(UNCAPPED)]:  # A deployed server refuses a flood.
        measured["--max-concurrent-requests"] = ["512"]
    first = next(word for word in launch.args if word.startswith("--") and "options" not in word)
    assert exported_flags(tree, form, gpu, first) == measured

    # A best.yaml needs neither the workload nor the folder that the tune ran in.
    best = overlaid({"server": tree["server"]}, best_settings(launch.sized, tree["server"].get("engine_args", {}), 1))
    best["server"]["model"] = str(files / tree["server"]["model"])
    assert exported_flags(best, form, gpu, first) == measured


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("workload", [{"dataset": "tools.jsonl"}, {"input_tokens": 24}])
def test_up_starts_what_a_benchmark_of_its_config_starts(files, engine, workload):
    server = {"model": "generate.gguf" if engine == "llamacpp" else "generate", "engine": engine, "device": "cpu"}
    variants = expand({"server": server | {"runtime": "process"}, "workload": workload, "load": {"concurrency": 40}})
    [group] = plan_servers(variants)
    assert flags(planned_here(deployed(variants[0].run, None).server).args) == flags(group.launch.args)
    assert flags(planned_here(variants[0].run.server).args) != flags(group.launch.args)


def test_a_missing_dataset_is_refused_unless_the_config_holds_what_it_needed(files):
    config = files / "prod.yaml"
    config.write_text("server: {model: generate, engine: vllm}\nworkload: {dataset: gone.jsonl}\n")
    run = expand(yaml.safe_load(config.read_text()))[0].run
    with pytest.raises(InputError, match=r"gone\.jsonl is not here"):
        deployed(run, config)
    config.write_bytes(TUNE_HEADING + config.read_bytes())
    assert deployed(run, config) == run


def test_the_kubernetes_format_implies_the_runtime_that_replicas_need(files):
    options = ["--engine", "vllm", "--assume-gpu", "h100", "--set", "server.replicas=3", "--format", "kubernetes"]
    done = txi("export", "generate", *options)
    assert next(yaml.safe_load_all(done.stdout))["spec"]["replicas"] == 3, done.stderr


def gguf(task="text-generation", **sizes):
    numbers = {"block_count": 4, "embedding_length": 1024, "attention.head_count": 16, "context_length": 8192} | sizes
    header = {"general.architecture": "llama"} | {f"llama.{name}": size for name, size in numbers.items()}
    return model(
        task, weights="gguf", path=GGUF.path, files=GGUF.files, configs={"gguf": header}, sizes={"q4.gguf": 2**30}
    )


@pytest.mark.parametrize("demand", [Demand(None, total_tokens=210), Demand(16, total_tokens=40), Demand(64), None])
def test_every_slot_of_llama_cpp_may_use_the_whole_context(demand):
    launch = planned(of=gguf(), demand=demand, **({} if demand else {"max_batch_size": 16}))
    assert "--kv-unified" in launch.args and int(value(launch, "--ctx-size")) >= 8192
    assert launch.context_tokens == 8192 and "max_total_tokens" not in launch.sized


def test_llama_cpps_cache_holds_four_of_its_longest_requests_beside_the_others():
    launch = planned(of=gguf(), demand=Demand(8, total_tokens=40))
    assert 4 * 8192 + 4 * 40 <= int(value(launch, "--ctx-size")) < 35_000 and launch.context_tokens == 8192
    assert "--ctx-size" not in planned(of=gguf("feature-extraction")).args


def test_llama_cpp_gets_the_longest_context_that_fits_the_memory():
    huge = gguf(block_count=256, context_length=2**20)  # A token takes 1 MiB of the cache.
    on_gpu = planned(of=huge, demand=Demand(2, total_tokens=40))
    assert 70 * 1024 < int(value(on_gpu, "--ctx-size")) < 79 * 1024
    small = replace(host(), memory_bytes=17 * 2**30)
    on_cpu = planned(small, of=huge, demand=Demand(2, total_tokens=40))
    assert 7 * 1024 < on_cpu.context_tokens == on_cpu.sized["engine_args.ctx-size"] <= 8 * 1024


@pytest.mark.parametrize("demand", [None, Demand(2, total_tokens=36), Demand(2)])
def test_vllm_gets_the_longest_context_that_fits_whatever_the_load(files, demand):

    found = inspect_model(ServerConfig(model="generate"), files)
    launch = planned(of=found, engine="vllm", demand=demand)
    room = int(re.search(r"room for about ([\d,]+) tokens", " ".join(launch.notes))[1].replace(",", ""))
    assert 0.93 * room < int(value(launch, "--max-model-len")) == launch.context_tokens < room < 131072


@pytest.mark.parametrize(("engine", "flag"), [("vllm", "--kv-cache-memory-bytes"), ("sglang", "--max-total-tokens")])
def test_a_cpu_cache_holds_the_whole_context_however_short_the_load(engine, flag):
    launch = planned(host(), engine=engine, demand=Demand(1, total_tokens=36))
    assert launch.context_tokens == LLAMA["max_position_embeddings"] and flag in launch.args


@pytest.mark.parametrize(
    ("engine", "of", "vendor", "least"),
    [
        ("tei", model("feature-extraction"), None, 16384),
        ("builtin", model("feature-extraction"), None, 16384),
        ("llamacpp", gguf("feature-extraction"), None, 8192),
        ("tgi", model(), "amd", 4096),
        ("tgi", model(), "nvidia", 1024),
    ],
)
def test_no_knob_shortens_the_context(engine, of, vendor, least):
    knobs = ENGINES[engine].knobs(Situation(ServerConfig(model=of.name), of, Placement(vendor)))
    [knob] = (knob for knob in knobs if knob.name == "step")
    assert min([knob.default, *(each.settings["max_batch_tokens"] for each in knob.candidates)]) == least
