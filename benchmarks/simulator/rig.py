"""Writes FOLDER/host, a host with AMD GPUs, and FOLDER/model, an 8B Llama whose weights are a sparse file."""

import argparse
import json
import os
import shutil
import struct
import zlib
from pathlib import Path

BIN = Path(__file__).resolve().parent / "bin"
"""The folder that holds the simulator under the name `vllm`."""
PARAMETERS = 8_030_261_248
MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
GPU_PROPERTIES = """\
simd_count 1216
gfx_target_version 90402
vendor_id 4098
domain 0
location_id {location}
drm_render_minor {minor}
unique_id {unique_id}
"""


def path_with_simulator() -> str:
    """A value for PATH on which `vllm` is the simulator."""
    return f"{BIN}{os.pathsep}{os.environ['PATH']}"


def make_rig(folder: Path, tokenizer: Path, gpu_gib: int = 80, gpus: int = 1) -> list[str]:
    """Returns the arguments with which `txi bench` launches `vllm` on this rig."""
    files = {"host/dev/kfd": "", "model/config.json": json.dumps(MODEL_CONFIG)}
    first_minor = 128 + 64 * (zlib.crc32(bytes(folder.absolute())) % 10_000)  # So that two rigs hold different GPUs.
    for index in range(gpus):
        node, minor = f"host/sys/class/kfd/kfd/topology/nodes/{index}", first_minor + index
        files |= {
            f"host/dev/dri/renderD{minor}": "",
            f"{node}/gpu_id": str(100 + index),
            f"{node}/properties": GPU_PROPERTIES.format(location=(index + 1) << 8, minor=minor, unique_id=7 + index),
            f"{node}/mem_banks/0/properties": f"size_in_bytes {gpu_gib << 30}\n",
        }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for path in tokenizer.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / "model" / path.name)
    tensor = {"dtype": "BF16", "shape": [PARAMETERS], "data_offsets": [0, 2 * PARAMETERS]}
    header = json.dumps({"weights": tensor}).encode()
    with (folder / "model/model.safetensors").open("wb") as weights:
        weights.write(struct.pack("<Q", len(header)) + header)
        weights.truncate(8 + len(header) + 2 * PARAMETERS)
    return [str(folder / "model"), "--host-root", str(folder / "host"), "--engine", "vllm", "--runtime", "process"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tokenizer", type=Path, help="a folder with tokenizer.json")
    parser.add_argument("gpu_gib", type=int, nargs="?", default=80, help="each GPU's memory (default: 80)")
    parser.add_argument("gpus", type=int, nargs="?", default=1, help="the number of GPUs (default: 1)")
    make_rig(**vars(parser.parse_args()))
