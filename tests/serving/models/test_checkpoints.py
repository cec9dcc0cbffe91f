"""The owner's quantized checkpoints and draft models, on the stand-in Hub."""

import json

import pytest

from tests.serving.engines.cases import LLAMA
from tests.support.models import write_json
from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError
from txi_backend.serving.models import checkpoints
from txi_backend.serving.models.checkpoints import find_checkpoints
from txi_backend.serving.models.sources import pinned_draft

FP8 = {"quantization_config": {"quant_method": "fp8"}}


def publish(hub, repo, **changes):
    write_json(hub.root / repo / "config.json", LLAMA | {"architectures": ["LlamaForCausalLM"]} | changes)
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    (hub.root / repo / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def test_only_the_owners_quantizations_of_this_very_model_are_found(hub, inspect):
    publish(hub, "acme/llm")
    for repo in ("acme/llm-FP8", "acme/llm-FP8-dynamic", "acme/llm-Instruct-FP8", "acme/llm-AWQ", "other/llm-FP8"):
        publish(hub, repo, **FP8)
    publish(hub, "acme/llm-NVFP4", **FP8, num_hidden_layers=2)
    publish(hub, "acme/llm-GPTQ")
    publish(hub, "acme/llm-int4", **FP8)
    hub.gated.add("acme/llm-int4")
    hub.tags = {"acme/llm-FP8": ["base_model:quantized:acme/llm"], "acme/llm-AWQ": ["base_model:quantized:acme/old"]}

    found, [warning] = find_checkpoints(inspect("acme/llm"))
    assert [(each.name, each.revision) for each in found] == [
        ("acme/llm-FP8", hub.commit),
        ("acme/llm-FP8-dynamic", hub.commit),
    ]
    assert "acme/llm-int4 is gated" in warning.message
    assert not any((each.path / "model.safetensors").exists() for each in found)
    assert find_checkpoints(found[0]) == ((), ())


@pytest.mark.parametrize("fault", [{"status": 403}, {"hang_on": "/api/models"}, {"hang_on": "llm-FP8"}])
def test_a_hub_that_fails_or_hangs_costs_only_a_warning(hub, inspect, monkeypatch, fault):
    publish(hub, "acme/llm")
    publish(hub, "acme/llm-FP8", **FP8)
    model = inspect("acme/llm")
    monkeypatch.setattr(checkpoints, "DEADLINE_S", 0.2)
    vars(hub).update(fault)
    found, [warning] = find_checkpoints(model)
    assert not found and warning.code == "checkpoints_unknown"


def test_a_draft_model_is_fetched_with_the_model(hub, fetch):
    publish(hub, "acme/llm")
    publish(hub, "acme/head", architectures=["Eagle3Speculator"])
    assert (fetch("acme/llm", speculation="acme/head").draft_model.path / "model.safetensors").exists()
    assert fetch("acme/llm", speculation="acme/head", speculate=0).draft_model is None
    with pytest.raises(InputError, match="speculation is ngram, mtp or a draft model, and eagle is not"):
        fetch("acme/llm", speculation="eagle")


@pytest.mark.parametrize("revision", ["", "@main"])
def test_a_draft_from_the_hub_is_pinned_to_its_commit(hub, inspect, revision):
    publish(hub, "acme/llm")
    publish(hub, "acme/small")
    given = {"speculation": f"acme/small{revision}"}
    pinned = pinned_draft(ServerConfig(model="acme/llm", **given), inspect("acme/llm", **given))
    assert pinned == {"speculation": f"acme/small@{hub.commit}"}
    again = inspect("acme/llm", **pinned).draft_model
    assert (again.name, again.revision) == ("acme/small", hub.commit)


def test_a_local_draft_keeps_the_at_sign_in_its_path(hub, inspect):
    publish(hub, "acme/llm")
    publish(hub, "acme/small@2")
    given = {"speculation": str(hub.root / "acme/small@2")}
    model = inspect("acme/llm", **given)
    assert model.draft_model.source == "folder" and not pinned_draft(ServerConfig(model="acme/llm", **given), model)
