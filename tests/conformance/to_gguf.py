"""Writes the suite's three small checkpoints as GGUF files: a Llama, a BERT and a BERT reranker.

They are float32, which a build of llama.cpp for any x86 CPU runs much faster than float16.
"""

import json

import gguf
import numpy as np
from safetensors.torch import load_file

_RERANKER_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def convert(folder, target, job):
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tensors = {
        name.removeprefix("bert."): tensor.float().numpy()
        for name, tensor in load_file(folder / "model.safetensors").items()
        if tensor.is_floating_point()
    }
    writer = gguf.GGUFWriter(target, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    words = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_token_types([gguf.TokenType.CONTROL if word in special else gguf.TokenType.NORMAL for word in words])
    if job == "generate":
        _llama(writer, config, tensors)
        _byte_pairs(writer, folder, config, words, tokenizer["model"]["merges"])
    else:
        _bert(writer, config, job)
        _word_pieces(writer, words, special)

    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.LLAMA if job == "generate" else gguf.MODEL_ARCH.BERT, config["num_hidden_layers"]
    )
    for name, values in tensors.items():
        part, _, kind = name.rpartition(".")
        if part in _RERANKER_HEAD and job != "rerank":
            continue
        writer.add_tensor(f"{_RERANKER_HEAD.get(part) or names.get_name(part)}.{kind}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama(writer, config, tensors):
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    # transformers rotates value i of a head with value i + half; llama.cpp rotates neighbours.
    size = config["hidden_size"] // config["num_attention_heads"]
    within_head = np.array([i // 2 + i % 2 * size // 2 for i in range(size)])
    for name, values in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensors[name] = values[np.add.outer(np.arange(0, len(values), size), within_head).ravel()]


def _byte_pairs(writer, folder, config, words, merges):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def _bert(writer, config, job):
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_pooling_type(gguf.PoolingType.RANK if job == "rerank" else gguf.PoolingType.MEAN)


def _word_pieces(writer, words, special):
    """BERT marks the pieces that continue a word, and llama.cpp those that begin one."""
    writer.add_tokenizer_model("bert")
    writer.add_token_list([w if w in special else w[2:] if w.startswith("##") else f"\u2581{w}" for w in words])
    writer.add_bos_token_id(words.index("[CLS]"))
    writer.add_eos_token_id(words.index("[SEP]"))
    writer.add_sep_token_id(words.index("[SEP]"))
    writer.add_unk_token_id(words.index("[UNK]"))
    # A pair is [CLS] query [SEP] text [SEP]: each part has its end token, and nothing else stands between.
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
