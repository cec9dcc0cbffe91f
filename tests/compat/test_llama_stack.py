import subprocess

import pytest

from tests.support import TXI
from tests.support.scripted import Scripted, response
from txi_backend import InputError, ServerConfig

FLAT = """
{root}:
  impl_type: inline
  inline_config: {{checkpoint_type: pytorch, checkpoint_dir: ckpt/, tokenizer_path: ckpt/tokenizer.model,
                  model_parallel_size: 2, max_seq_len: 2048}}
"""
TYPED = """
inference_config:
  impl_config:
    impl_type: inline
    checkpoint_config:
      checkpoint: {{checkpoint_type: huggingface, repo_id: acme/llm, model_parallel_size: 1, quantization_format: {}}}
    quantization: {}
    torch_seed: 7
    max_seq_len: 512
    max_batch_size: 4
"""


@pytest.mark.parametrize("root", ["inference_config", "model_inference_config"])
def test_the_flat_form(read, tmp_path, root):
    (tmp_path / "ckpt").mkdir()
    [variant] = read(FLAT.format(root=root))
    assert variant.run.server == ServerConfig(
        model=tmp_path / "ckpt", num_shard=2, max_total_tokens=2048, max_batch_size=1, dtype="bfloat16"
    )
    assert variant.notices[0].message.endswith(f": {root}.inline_config.tokenizer_path.")


@pytest.mark.parametrize(
    ("stored", "asked", "precision"),
    [
        ("bf16", "null", {"dtype": "bfloat16"}),
        ("bf16", "{type: bf16}", {"dtype": "bfloat16"}),
        ("bf16", "{type: fp8}", {"quantize": "fp8"}),
        ("fp8_mixed", "null", {"quantize": "fp8"}),
    ],
)
def test_the_typed_form(read, stored, asked, precision):
    [variant] = read(TYPED.format(stored, asked))
    assert variant.run.server == ServerConfig(
        model="acme/llm", num_shard=1, seed=7, max_total_tokens=512, max_batch_size=4, **precision
    )
    assert variant.notices == ()


@pytest.mark.parametrize(
    "form", ["{impl_type: remote, remote_config: {url: URL}}", "{impl_config: {impl_type: remote, url: URL}}"]
)
def test_remote_is_a_server_that_already_runs(read, form):
    [variant] = read("inference_config: " + form.replace("URL", "'http://127.0.0.1:5000'"))
    assert variant.run.server.url == "http://127.0.0.1:5000"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inference_config: {impl_type: inline}", "no inference_config.inline_config.checkpoint_dir"),
        ("inference_config: {impl_type: remote}", "no inference_config.remote_config.url"),
        ("inference_config: {impl_type: cloud}", "use inline or remote"),
        (TYPED.format("bf16", "{type: int4}"), "quantization.type is 'int4'"),
    ],
)
def test_refusals_name_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_metas_layout_is_refused_with_the_way_to_convert_it(tmp_path, no_daemon):
    (tmp_path / "ckpt").mkdir()
    for name in ("params.json", "consolidated.00.pth", "tokenizer.model"):
        (tmp_path / "ckpt" / name).write_text("{}")
    (tmp_path / "inference.yaml").write_text(FLAT.format(root="inference_config"))
    done = subprocess.run([*TXI, "plan", "-c", tmp_path / "inference.yaml"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "convert_llama_weights_to_hf.py" in done.stderr


def test_a_remote_with_an_unknown_api_says_so(tmp_path):
    def absent(call):
        return [response({"detail": "Not Found"}, 404)]

    with Scripted(absent, absent) as server:
        (tmp_path / "c.yaml").write_text(
            f"inference_config: {{impl_type: remote, remote_config: {{url: '{server.url}'}}}}"
        )
        done = subprocess.run([*TXI, "bench", "-c", "c.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert all(api in done.stderr for api in ("TGI", "TEI", "OpenAI"))
