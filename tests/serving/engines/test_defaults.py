"""What txi assumes of an engine's own defaults, against figures worked out from each engine's source."""

import json
from types import SimpleNamespace

import pytest

from tests.serving.engines.cases import LLM, planned, value
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.models.budget import memory_budget
from txi_backend.serving.models.cards import assumed_gpus
from txi_backend.serving.plan.elsewhere import plan_assumed
from txi_backend.serving.plan.tunable import knobs_for


def knob(engine, card, setting):
    config = ServerConfig(model=LLM.name, engine=engine)
    knobs = knobs_for(config, plan_assumed(config, card, LLM))
    [found] = (each for each in knobs if each.kind == "limits" and each.setting == setting)
    return SimpleNamespace(default=found.default, values=[each.settings[setting] for each in found.candidates])


@pytest.mark.parametrize(
    ("card", "settings", "share"),
    [
        ("l4", {}, 0.68),
        ("h100", {}, 0.83),
        ("mi300x", {}, 0.73),
        ("h100", {"max_batch_size": 2048}, 0.785),
        ("mi300x", {"gpu_memory_fraction": 0.8}, 0.68),
        ("mi300x", {"gpu_memory_fraction": 0.8, "max_total_tokens": 8192}, 0.8),
    ],
)
def test_sglangs_share_of_memory_depends_on_the_gpu_and_its_limits(card, settings, share):
    gpus = assumed_gpus(card)
    budget = memory_budget(ServerConfig(model="m", **settings), ENGINES["sglang"].memory, gpus, 1)
    assert (budget.usable + 2**29) / gpus[0].memory_bytes == pytest.approx(share, abs=0.01)


def test_no_step_of_a_tune_goes_the_wrong_way_for_memory():
    fraction = knob("sglang", "l4", "gpu_memory_fraction")
    assert fraction.values[0] < fraction.default == pytest.approx(0.68, abs=0.01)
    assert max(knob("sglang", "h100", "max_batch_size").values) == 256
    fraction = knob("vllm", "h100", "gpu_memory_fraction")
    assert max(fraction.values) < fraction.default


@pytest.mark.parametrize(("card", "limit"), [("h100", None), ("mi300x", None), ("a100", "300"), ("l4", "300")])
def test_vllms_batch_is_raised_only_where_its_default_is_lower(card, limit):
    launch = plan_assumed(ServerConfig(model=LLM.name, engine="vllm"), card, LLM, Demand(300, 1, 100))
    assert value(launch, "--max-num-seqs") == limit


def test_vllm_quantizes_at_load_under_the_current_name():
    assert value(planned(engine="vllm", quantize="fp8"), "--quantization") == "fp8_per_tensor"
    assert value(planned(engine="vllm", quantize="fp8", image="my/vllm:old"), "--quantization") == "fp8"


def test_sglang_parses_reasoning_and_trtllm_follows_schemas():
    assert value(planned(engine="sglang"), "--reasoning-parser") == "auto"
    launch = planned(engine="trtllm")
    assert json.loads(launch.overlay.files["txi-options.yaml"])["guided_decoding_backend"] == "xgrammar"
    assert launch.context_tokens == 8192 < min(knob("trtllm", "h100", "max_batch_tokens").values)


@pytest.mark.parametrize(
    ("engine", "card", "step"),
    [
        *[("vllm", card, 2048) for card in ("l4", "a100", "mi250x")],
        *[("vllm", "h100", 8192), ("vllm", "mi300x", 16384)],
        *[("sglang", "l4", 4096), ("sglang", "h100", 8192), ("sglang", "b200", 16384)],
        *[("tgi", "h100", 32768), ("tgi", "mi300x", 4096)],  # On the H100 only the model's context limits it.
    ],
)
def test_a_step_starts_from_the_engines_own_default_and_can_rise(engine, card, step):
    found = knob(engine, card, "max_batch_tokens")
    assert found.default == step < max(found.values) and step not in found.values
