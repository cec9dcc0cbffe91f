"""What the real servers showed, pinned where no server is needed."""

import json
from dataclasses import replace

import pytest

from tests.serving.engines.cases import EMBEDDER, GGUF, codes, host, model, planned
from txi_backend.core.secrets import mask, remember
from txi_backend.errors import InputError
from txi_backend.protocols.failures import status_error

SLOW = replace(EMBEDDER, files=("config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"))


def test_tei_refuses_a_model_without_tokenizer_json_in_the_plan_unless_it_is_given_one():
    with pytest.raises(InputError, match=r"needs a tokenizer\.json, and acme/embedder has none"):
        planned(of=SLOW)
    with pytest.raises(InputError, match="acme/words has none"):
        planned(of=replace(EMBEDDER, tokenizer=replace(SLOW, name="acme/words")), tokenizer="acme/words")
    launch = planned(of=replace(SLOW, tokenizer=model(name="acme/words")), tokenizer="acme/words")
    assert launch.overlay.links["tokenizer.json"].startswith("/tokenizers/acme--words/")
    assert planned(of=SLOW, engine="vllm").engine == "vllm"


def test_a_folder_with_no_tokenizer_at_all_can_be_planned_for_tei():
    bare = replace(EMBEDDER, source="folder", files=("config.json",))
    assert "will_not_start" in codes(planned(of=bare))


@pytest.mark.parametrize("key", ["first,second", '"in-quotes"'])
def test_llamacpp_is_not_given_a_key_that_it_would_read_as_a_list(key):
    with pytest.raises(InputError, match="as a list"):
        planned(of=GGUF, api_key=key)


def test_a_key_is_masked_in_the_escaped_forms_that_tgi_and_tei_log():
    key = '"open\\sesame"'
    remember(key)
    plain = f"Args {{ api_key: Some({json.dumps(key)}) }}"
    assert "sesame" not in mask(plain) + mask(json.dumps({"message": plain}))


def test_llamacpp_keeps_its_cache_in_16_bits_on_a_cpu_too():
    shape = {"block_count": 2, "embedding_length": 32, "attention.head_count": 4}
    metadata = {"general.architecture": "llama"} | {f"llama.{name}": size for name, size in shape.items()}
    notes = planned(host(), replace(GGUF, configs={"gguf": metadata})).notes
    assert any("8 values x 2 bytes" in note for note in notes)


def test_llamacpps_500_for_an_over_long_input_is_the_requests_fault():
    error = {"code": 500, "message": "input (602 tokens) is too large to process.", "type": "server_error"}
    assert status_error(500, json.dumps({"error": error}).encode()).cause == "invalid_request"
