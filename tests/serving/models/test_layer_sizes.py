"""Each layer counts with its own sizes, however a model states them."""

import pytest

from txi_backend.serving.models.kv_cache import kv_cache
from txi_backend.serving.models.layers import language_config, layer_kinds
from txi_backend.serving.models.shapes import shape_of

SIZES = {"hidden_size": 768, "num_hidden_layers": 3, "num_attention_heads": 12, "intermediate_size": 512}
SIZES |= {"vocab_size": 10, "model_type": "llama"}
HEADS, WINDOW = "attention.head_count_kv", {"attention.sliding_window": 10}


def gguf(kind, sizes):
    sizes = {"block_count": 3, "embedding_length": 768, "attention.head_count": 12, **sizes}
    return language_config({"gguf": {"general.architecture": kind} | {f"{kind}.{k}": v for k, v in sizes.items()}})


def saved(**sizes):
    return language_config({"config.json": SIZES | sizes})


def block(group, mult=1.0):
    return {"attention": {"no_op": not group, "n_heads_in_group": group}, "ffn": {"no_op": not mult, "ffn_mult": mult}}


@pytest.mark.parametrize(
    ("config", "values"),
    [
        (gguf("openelm", {HEADS: [1, 2, 6], "attention.head_count": [4, 8, 12]}), 100 * 9 * 128),
        (gguf("deci", {HEADS: [2, 0, 1], "attention.head_count": [12, 0, 12]}), 100 * 3 * 128),
        (gguf("llama", {HEADS: 2, "attention.key_length": 192, "attention.value_length": 128}), 100 * 6 * 320),
        (gguf("glm4moe", {HEADS: 2, "nextn_predict_layers": 1}), 100 * 4 * 128),
        (
            gguf(
                "gemma4",
                {HEADS: [8, 2, 8], **WINDOW, "attention.sliding_window_pattern": [True, False, True]}
                | {"attention.key_length": 512, "attention.value_length": 512, "attention.shared_kv_layers": 1}
                | {"attention.key_length_swa": 256, "attention.value_length_swa": 256},
            ),
            10 * 8 * 512 + 100 * 2 * 1024,
        ),
        (saved(num_key_value_heads=[1, 2, 6]), 100 * 9 * 128),
        (saved(num_key_value_heads_per_layer=[1, 2, 6]), 100 * 9 * 128),
        (saved(num_key_value_heads=1, sliding_window=[10, None, 20]), 130 * 128),
        (saved(num_key_value_heads=1, per_layer_config={"1": {"head_dim": 8}, "2": {"head_dim": 16}}), 100 * 176),
        (saved(block_configs=[block(6), block(None), block(12)]), 100 * 3 * 128),
    ],
)
def test_the_cache_of_a_request(config, values):
    cache = kv_cache(config, 2)
    assert (cache.request_bytes(100), cache.doubt) == (2 * values, None)


def test_a_layer_without_heads_has_a_state_unless_it_is_a_feed_forward_block():
    sizes = {HEADS: [0, 2, 0], "feed_forward_length": [0, 0, 512], "ssm.state_size": 16}
    assert layer_kinds(gguf("nemotron_h", sizes)) == ["recurrent", "full", "none"]
    assert layer_kinds(gguf("jamba", sizes)) == ["recurrent", "full", "recurrent"]


def test_the_parameters_follow_each_layer():
    even, feed_forward = shape_of(saved()).parameters, 3 * 768 * 512
    assert shape_of(saved(intermediate_size=[512, 1024, 512])).parameters == even + feed_forward
    pruned = saved(block_configs=[block(1), block(None), block(1, 0)])
    assert shape_of(pruned).parameters == even - 4 * 768**2 - feed_forward


@pytest.mark.parametrize("odd", [{"block_configs": [{}]}, {"per_layer_config": {"0": {"skip": ["mixer"]}}}])
def test_a_form_that_is_not_understood_is_admitted(odd):
    assert "differ in size" in kv_cache(saved(**odd), 2).doubt
