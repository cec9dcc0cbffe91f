"""Hosts and models as values, and a plan in one line."""

from dataclasses import replace
from pathlib import Path

from txi_backend.config.server import ServerConfig
from txi_backend.serving.facts import Daemon, Gpu, Host, Inventory, ModelInfo
from txi_backend.serving.plan import plan

DOCKER = Daemon("unix:///run/docker.sock", "27.0", "amd64", nvidia_runtime=True)
LLAMA = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}


def host(*archs, daemon=DOCKER, arch="amd64", environ=None, used=(), cache=Path("/cache")):
    """One GPU for each arch: `9.0` is NVIDIA's, `gfx942` AMD's."""
    gpus = []
    for index, name in enumerate(archs):
        vendor, node = ("amd", f"/dev/dri/renderD{128 + index}") if name.startswith("gfx") else ("nvidia", None)
        in_use = 70 * 2**30 if index in used else 0
        gpus.append(Gpu(index, vendor, "Card", name, f"GPU-{index}", f"0000:0{index}:00.0", node, 80 * 2**30, in_use))
    return Host(Inventory(tuple(gpus)), arch, daemon, environ or {}, cache, free_port=40001, spare_port=40002)


def model(task="text-generation", name="acme/llm", **changes):
    root = Path("/hub", "models--" + name.replace("/", "--"))
    files = ("config.json", "model.safetensors", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json")
    configs = {"config.json": LLAMA, "tokenizer_config.json": {"eos_token": "</s>"}}
    found = ModelInfo(name, "hub", task, "c0ffee", root, root / "snapshots/c0ffee", "safetensors", files, configs)
    return replace(found, **changes)


LLM = model()
EMBEDDER = model(
    "feature-extraction", "acme/embedder", configs=LLM.configs | {"config.json": LLAMA | {"model_type": "bert"}}
)
EXPERTS = LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
MOE = model(name="acme/moe", configs=LLM.configs | {"config.json": EXPERTS})
GGUF = model(weights="gguf", path=LLM.path / "q4.gguf", files=("q4.gguf",), configs={})


def planned(on=None, of=LLM, demand=None, **settings):
    return plan(ServerConfig(**{"model": of.name, **settings}), on or host("9.0"), of, demand)


def value(launch, flag):
    """What follows the flag, which may appear only once; None when it is absent."""
    assert launch.args.count(flag) <= 1
    return launch.args[launch.args.index(flag) + 1] if flag in launch.args else None


def codes(launch):
    return [notice.code for notice in launch.warnings]
