"""Which of a model's files serving needs: one copy of the weights, and the small files beside them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Literal

from txi_backend.errors import InputError
from txi_backend.serving.models.gguf import choose_gguf
from txi_backend.serving.models.listing import Listing

Format = Literal["safetensors", "bin", "gguf", "onnx", "tensorrt"]

_WEIGHTS = (".safetensors", ".bin", ".gguf", ".onnx", ".onnx_data", ".onnx.data", ".engine")
_SMALL = ("*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken", "*.spm", "*.codes", "*.py")
_UNUSED = ("*.index.json", "*_results.json", "trainer_state.json", "data_config.json", "requirements.txt", "LICENSE*")
_TOKENIZER = ("*token*", "*vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "chat_template.*")
_TEMPLATES = "additional_chat_templates"


def is_weights(file: str) -> bool:
    return file.lower().endswith(_WEIGHTS)


def has_weights(files: Iterable[str]) -> bool:
    """A Dense module's weights do not make a model."""
    return any(is_weights(file) and not re.match(r"\d+_\w+/", file) for file in files)


def needed_files(listing: Listing, *, prefer_gguf: bool = False) -> tuple[Format, tuple[str, ...]]:
    """The weights' format and every file to serve from. A model without weights counts as safetensors."""
    names = _within(listing, "")
    has_gguf = any(file.lower().endswith(".gguf") for file in listing.sizes)
    has_checkpoint = "config.json" in names and any(name.endswith((".safetensors", ".bin")) for name in names)
    if listing.pick or (has_gguf and (prefer_gguf or not has_checkpoint)):
        return "gguf", choose_gguf(listing)
    if "config.json" not in names:
        raise InputError(_why_not_a_model(listing))
    kind, weights = _weights(listing, "")
    files = _small(listing, "") + _small(listing, _TEMPLATES)
    for module in listing.json("modules.json", list):
        if isinstance(module, dict) and (folder := module.get("path")):
            files += _small(listing, folder) + _weights(listing, folder)[1]
    return kind, tuple(dict.fromkeys(files + weights))


def tokenizer_files(listing: Listing) -> tuple[str, ...]:
    files = [name for name in _small(listing, "") if _matches(name, _TOKENIZER)]
    if not any(name != "tokenizer_config.json" and not name.startswith(("chat_", "special_")) for name in files):
        raise InputError(
            f"{listing.name} holds no tokenizer (tokenizer.json, tokenizer.model or a vocabulary). "
            "Set tokenizer to a Hub id or a folder that has one."
        )
    return tuple(files + _small(listing, _TEMPLATES))


def _weights(listing: Listing, folder: str) -> tuple[Format, list[str]]:
    names = _within(listing, folder)
    prefix = f"{folder}/" if folder else ""
    if engines := [name for name in names if name.endswith(".engine")]:
        return "tensorrt", engines
    usual: dict[Format, str] = {"safetensors": f"{prefix}model.safetensors", "bin": f"{prefix}pytorch_model.bin"}
    for kind, single in usual.items():
        if single in names:
            return kind, [single]
        index = f"{single}.index.json"
        if shards := _shards(listing, index, prefix):
            return kind, [index, *shards]
        # Quantizers name their one file freely.
        others = [name for name in names if name.endswith(".safetensors") and "adapter" not in name]
        if others:
            return "safetensors", [name for name in others if "consolidated" not in name] or others
    for model in (f"{prefix}model.onnx", f"{prefix}onnx/model.onnx"):
        if model in listing.sizes:
            return "onnx", [name for name in (model, f"{model}_data", f"{model}.data") if name in listing.sizes]
    return "safetensors", []


def _shards(listing: Listing, index: str, prefix: str) -> list[str]:
    """The files that an index names, unless none is there: a folder may keep the index of weights that it lacks."""
    weight_map = listing.json(index).get("weight_map")
    shards = sorted({f"{prefix}{name}" for name in weight_map.values()}) if isinstance(weight_map, dict) else []
    if any(shard.startswith("/") or ".." in PurePosixPath(shard).parts for shard in shards):
        raise InputError(f"{index} of {listing.name} names files outside the model's folder. Repair that file.")
    return shards if any(shard in listing.sizes for shard in shards) else []


def _within(listing: Listing, folder: str) -> list[str]:
    return sorted(file for file in listing.sizes if file.rpartition("/")[0] == folder)


def _small(listing: Listing, folder: str) -> list[str]:
    return [name for name in _within(listing, folder) if _matches(name, _SMALL) and not _matches(name, _UNUSED)]


def _matches(file: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(file.rpartition("/")[2], pattern) for pattern in patterns)


def _why_not_a_model(listing: Listing) -> str:
    name, files = listing.name, listing.sizes
    if "params.json" in files or any(fnmatch(file, "consolidated*.pth") for file in files):
        return (
            f"{name} is a checkpoint in Meta's own layout (params.json, consolidated.*), which the engines cannot "
            "load. Name the model's Hugging Face repository instead, or convert it with convert_llama_weights_to_hf.py "
            "from the transformers source (src/transformers/models/llama/): python convert_llama_weights_to_hf.py "
            f"--input_dir '{listing.folder}' --model_size SIZE --llama_version VERSION --output_dir NEW_FOLDER"
        )
    if "adapter_config.json" in files:
        return f"{name} is a PEFT adapter, not a whole model. Merge it into its base model (merge_and_unload) first."
    if "refs/main" in files and listing.folder.name.startswith("models--"):
        return f"{name} is a repository in the Hub's cache. Name its Hub id, or one of the folders in its snapshots/."
    inner = [file.removesuffix("/config.json") for file in files if file.endswith("/config.json")]
    if inner and listing.commit is None:
        return f"{name} has no config.json. Did you mean the folder {listing.folder / inner[0]}?"
    return f"{name} has no config.json and no GGUF file, so it is not a model that txi can serve. Check the name."
