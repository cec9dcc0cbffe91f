"""The table of cards, the bandwidth bound, `txi fit` and `txi plan --assume-gpu`."""

import json

import pytest
from typer.testing import CliRunner

from tests.serving.engines.cases import LLM, codes, value
from tests.support import txi
from tests.support.current_models import MODELS
from tests.support.models import model_folder, sparse_weights
from tests.support.nvml import nvidia_host
from txi_backend.cli.app import app
from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.facts import Placement
from txi_backend.serving.models.cards import CARDS, assumed_gpus, find_card
from txi_backend.serving.models.fit import estimate
from txi_backend.serving.plan.elsewhere import plan_assumed
from txi_backend.serving.plan.sizing import size_model

GIB = 2**30


@pytest.fixture
def setups(tmp_path):
    def run(name, *gpus, **options):
        return size_model(ServerConfig(model=str(MODELS[name].write(tmp_path))), gpus, **options).setups

    return run


def assumed(text, **settings):
    return plan_assumed(ServerConfig(model=LLM.name, **settings), text, LLM)


def run_command(*words):
    return CliRunner().invoke(app, ["fit", *map(str, words)], catch_exceptions=False)


def test_every_key_and_drivers_name_finds_its_own_card():
    assert all(find_card(name) is card for card in CARDS for name in (card.key, *card.names))
    assert find_card("AMD Instinct MI300X OAM").key == "mi300x"
    assert find_card("NVIDIA H200", 150_754_820_096).key == "h200"


@pytest.mark.parametrize("gpu", [("NVIDIA H20",), ("NVIDIA GeForce RTX 4090 Laptop GPU",), ("MI300X", 24 * GIB)])
def test_a_similar_name_or_a_partition_is_not_that_card(gpu):
    assert find_card(*gpu) is None


@pytest.mark.parametrize(
    ("text", "count", "vendor", "arch", "gib"),
    [
        ("h100:2", 2, "nvidia", "9.0", 80),
        ("A100-80GB", 1, "nvidia", "8.0", 80),
        ("RTX 4090", 1, "nvidia", "8.9", 24),
        ("mi300x:8", 8, "amd", "gfx942", 192),
        ("48g", 1, "nvidia", None, 48),
        ("24GiB:4", 4, "nvidia", None, 24),
    ],
)
def test_assumed_gpus_can_be_planned_on(text, count, vendor, arch, gib):
    launch = assumed(text)
    assert {(gpu.vendor, gpu.arch, round(gpu.memory_bytes / GIB)) for gpu in launch.placement.gpus} == {
        (vendor, arch, gib)
    }
    assert (launch.runtime, len({gpu.key for gpu in launch.placement.gpus})) == ("docker", count)
    assert launch.image
    assert codes(launch) == ["assumed_hardware"]


@pytest.mark.parametrize(
    ("settings", "taken", "shards"),
    [
        ({}, [0, 1, 2, 3], "4"),
        ({"pipeline_parallel": 2}, [0, 1, 2, 3], "2"),
        ({"num_shard": 2}, [0, 1], "2"),
        ({"gpus": 2}, [0, 1], "2"),
        ({"device_ids": "2,3"}, [2, 3], "2"),
    ],
)
def test_all_assumed_gpus_are_taken_unless_some_are_selected(settings, taken, shards):
    launch = assumed("h100:4", engine="vllm", **settings)
    assert ([gpu.index for gpu in launch.placement.gpus], value(launch, "--tensor-parallel-size")) == (taken, shards)


@pytest.mark.parametrize("runtime", ["process", "kubernetes"])
@pytest.mark.parametrize("text", ["h100:2", "mi300x:2"])
def test_an_assumed_host_has_other_runtimes_too(runtime, text, monkeypatch):
    monkeypatch.setenv("PATH", "")
    launch = assumed(text, runtime=runtime)
    assert (launch.engine, launch.runtime, launch.placement.count) == ("tgi", runtime, 2)
    assert codes(launch) == ["assumed_hardware"]
    assert launch.tokens_per_s_bound


@pytest.mark.parametrize("settings", [{"device": "cpu"}, {"gpus": 0}, {"device": "rocm"}])
def test_a_device_that_contradicts_the_assumed_gpus_is_refused(settings):
    with pytest.raises(InputError, match="Drop one of them"):
        assumed("h100", **settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [("h1000", "Did you mean h100"), ("", "such as 48g"), ("0g", "such as 48g"), ("h100:0", "count"), ("l4:", "count")],
)
def test_a_bad_gpu_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        assumed_gpus(text)


def test_the_bound_is_above_what_an_h200_reached(inspect, tmp_path):
    """vLLM 0.26 took 4.66 ms per token for this model in bfloat16, and 3.63 ms in fp8."""
    model = inspect(model_folder(tmp_path, weights=None, **MODELS["Llama-3.1-8B"].config | {"vocab_size": 49152}))

    def bound(text, **settings):
        gpus = assumed_gpus(text)
        placement = Placement("nvidia", gpus, len(gpus))
        return estimate(
            ServerConfig(model="m", **settings), ENGINES["vllm"].memory, model, placement
        ).tokens_per_s_bound

    assert 1000 / 4.66 < bound("h200") == pytest.approx(4.8e12 / (2 * 7.181e9), rel=0.001)
    assert 1000 / 3.63 < bound("h200", quantize="fp8") == pytest.approx(650, rel=0.01)
    assert bound("h200:2") == pytest.approx(2 * bound("h200"), rel=0.001)
    assert bound("h200:2", pipeline_parallel=2) == bound("h200")
    assert bound("48g") is None


@pytest.mark.parametrize(("files_gb", "bound"), [(16, pytest.approx(3350 / 15, rel=0.01)), (64, None)])
def test_an_unknown_architecture_has_a_bound_only_if_its_files_agree_with_the_count(tmp_path, files_gb, bound):
    config = MODELS["Llama-3.1-8B"].config | {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    folder = sparse_weights(model_folder(tmp_path, weights=None, **config), files_gb * 10**9)
    [setup] = size_model(ServerConfig(model=str(folder)), ["h100"]).setups
    assert (setup.gpus, setup.tokens_per_s_bound) == (1, bound)


def test_the_bound_of_a_launch_reaches_its_report(in_process, tmp_path):
    model_folder(in_process.model, weights=None, **MODELS["Llama-3.1-8B"].config)
    sparse_weights(in_process.model, 16 * 10**9)
    load = ("--concurrency", "1", "--requests", "3", "--warmup", "0", "--input-tokens", "8", "--output-tokens", "8")
    done = txi("bench", *in_process.args(), *load, "--out", "run", env=nvidia_host(tmp_path / "nvml"))
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "run/report.json").read_text())
    bound, tpot_ms = report["server"]["tokens_per_s_bound"], report["stages"][0]["tpot_ms"]["p50"]
    assert bound == pytest.approx(3350 / 15, rel=0.01)
    assert report["share_of_bound"] == pytest.approx(1000 / tpot_ms / bound, rel=0.01)


def test_a_model_with_experts_is_bound_by_those_that_a_token_uses(setups):
    assert setups("Qwen3-30B-A3B", "h100")[0].tokens_per_s_bound == pytest.approx(3350 / (2 * 3.04), rel=0.01)


def test_the_fewest_gpus_that_hold_the_load_are_found(setups):
    assert [(s.precision, s.gpus) for s in setups("Llama-3.3-70B", "h100")] == [("16-bit", 2), ("fp8", 1), ("4-bit", 1)]
    busy = setups("Llama-3.3-70B", "h100", tokens=8192, concurrency=32)[0]
    assert (busy.gpus, busy.requests, busy.longest_request_tokens) == (4, 59, 131_072)
    assert [s.gpus for s in setups("Llama-3.3-70B", "h100:1", "mi210:4")] == [None, 1, 1, 4, 4]


def test_a_quantized_checkpoint_has_one_precision_and_large_models_span_machines(setups):
    h100, h200, t4 = setups("DeepSeek-V3.2", "h100", "h200", "t4")
    assert (h100.precision, h100.num_shard, h100.pipeline_parallel) == ("fp8", 8, 2)
    assert (h200.gpus, t4.gpus) == (8, None)
    assert h100.tokens_per_s_bound / h200.tokens_per_s_bound == pytest.approx(3350 / 4800, rel=0.001)


def test_what_cannot_be_sized_is_refused(setups, tmp_path):
    with pytest.raises(InputError, match="at most 40,960 tokens"):
        setups("Qwen3-8B", tokens=50_000)
    for size, cause in ((None, "lacks hidden_size"), ("64", "has '64' for hidden_size"), (64.5, "has 64.5 for")):
        with pytest.raises(InputError, match=f"no memory estimate.*{cause}"):
            run_command(model_folder(tmp_path / str(size), weights=None, hidden_size=size))


def test_the_command_prints_a_table_or_json(tmp_path):
    folder = MODELS["Llama-3.3-70B"].write(tmp_path)
    text = run_command(folder).stdout
    assert all(f"\n{card.key} " in text for card in CARDS)
    assert "2 GPUs*, 8 requests, <= 48 tokens/s" in text
    assert "the bound that memory bandwidth puts" in text
    result = json.loads(run_command(folder, "--gpu", "48g:4", "--json").stdout)
    assert (result["engine"], result["tokens"], result["parameters"]) == ("vllm", 4096, 70_553_706_496)
    assert (result["setups"][0]["gpus"], result["setups"][0]["tokens_per_s_bound"]) == (4, None)
    assert run_command(folder, "--gpu", "t4:1").exit_code == 1


def test_an_embedder_needs_one_gpu_and_has_no_cache(tmp_path):
    [setup] = json.loads(run_command(model_folder(tmp_path, "embed"), "--gpu", "l4", "--json").stdout)["setups"]
    assert (setup["gpus"], setup["requests"], setup["tokens_per_s_bound"]) == (1, None, None)


def test_no_option_is_dropped_in_silence(tmp_path):
    folder = model_folder(tmp_path, "embed")
    assert "have no effect" in run_command(folder, "--gpu", "l4", "--concurrency", 8).stderr
    with pytest.raises(InputError, match="TGI cannot serve"):
        run_command(folder, "--engine", "tgi")
    with pytest.raises(InputError, match="KV cache type 'half'"):
        run_command(folder, "--kv-cache-dtype", "half")


def test_a_plan_on_assumed_gpus_needs_no_container_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    words = ["plan", str(MODELS["Llama-3.3-70B"].write(tmp_path)), "--engine", "vllm", "--assume-gpu", "h100:2"]
    assert "The hardware is assumed: 2 x NVIDIA H100" in CliRunner().invoke(app, words).stdout
    facts = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    assert (facts["assumed_hardware"], facts["runtime"], facts["gpu_ids"]) == (True, "docker", ["0", "1"])
    assert facts["tokens_per_s_bound"] == pytest.approx(2 * 3350 / (2 * 69.5), rel=0.01)
