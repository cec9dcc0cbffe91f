"""Compares the memory estimate with servers' start-up logs, and exits with 1 if it misses one.

    python -m benchmarks.fit LOGS.csv

A row has a `model`, its `gpu`, `gpus`, `engine`, `memory_fraction` and `max_tokens`, whether it `started`, and what the
log said: `kv_gib_per_gpu` or `kv_tokens`. The model's config is `models/MODEL/config.json` beside the file, or else one
that is written here from its published sizes. No weights are needed.
"""

import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tests.support import current_models as known
from txi_backend.config.server import ServerConfig
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.facts import ModelInfo, Placement
from txi_backend.serving.models.cards import assumed_gpus
from txi_backend.serving.models.fit import estimate

TOLERANCE = 0.15
_STAND_INS = {"h20": "gh200"}
"""A card with the same memory, for one that txi does not list."""


def _qwen35(kind: str, *sizes: int | None, value_heads: int, **more: Any) -> dict[str, Any]:
    text = known.sizes(f"{kind}_text", *sizes, 248320, 262144, **known.gated_delta(value_heads))
    text |= {"attn_output_gate": True, "mamba_ssm_dtype": "float32", **more}
    return dict(known.multimodal("Qwen3_5", kind, text, known.VISION))


_CONFIGS = {name: each.config for name, each in known.MODELS.items()}
_CONFIGS |= {
    "Meta-Llama-3.1-8B": _CONFIGS["Llama-3.1-8B"],
    "Qwen3-32B": known.causal("Qwen3", "qwen3", 64, 5120, 64, 8, 25600, 151936, 40960, head_dim=128),
    "Qwen3-235B-A22B-FP8": _CONFIGS["Qwen3-235B-A22B"] | known.FP8,
    "Qwen3.5-9B": _qwen35("qwen3_5", 32, 4096, 16, 4, 12288, value_heads=32),
    "Qwen3.5-122B-A10B": _qwen35(
        "qwen3_5_moe",
        *(48, 3072, 32, 2, None),
        value_heads=64,
        **known.experts(256, 8, 1024, shared_expert_intermediate_size=1024),
    ),
    "DeepSeek-R1": known.causal("DeepseekV3", "deepseek_v3", 61, 7168, 128, 128, 18432, 129280, 163840)
    | known.latent(256)
    | known.FP8,
    "DeepSeek-V4-Pro": _CONFIGS["DeepSeek-V4-Flash"]
    | {"num_hidden_layers": 61, "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16}
    | {"n_routed_experts": 384, "moe_intermediate_size": 3072, "compress_ratios": [128, *[128, 4] * 30, 0]},
}


class Outcome(NamedTuple):
    name: str
    started: bool
    error: float | None
    """Of the estimated cache against the logged one, for a server that started."""
    verdict: str

    @property
    def is_right(self) -> bool:
        if not self.started:
            return self.verdict != "fits"
        return self.verdict != "refused" and abs(self.error or 0) <= TOLERANCE


def compare(logs: Path) -> Iterator[Outcome]:
    for row in csv.DictReader(logs.read_text().splitlines()):
        name, count, stated = row["model"], int(row["gpus"]), logs.parent / "models" / row["model"] / "config.json"
        configs = {"config.json": json.loads(stated.read_text()) if stated.exists() else _CONFIGS[name]}
        model = ModelInfo(name, "folder", "text-generation", None, Path(), Path(), "safetensors", configs=configs)
        gpus = assumed_gpus(f"{_STAND_INS.get(row['gpu'], row['gpu'])}:{count}")
        limits = {"gpu_memory_fraction": row["memory_fraction"], "max_total_tokens": row["max_tokens"]}
        config = ServerConfig.model_validate({"model": name, "num_shard": count, **limits})
        fit = estimate(config, ENGINES[row["engine"]].memory, model, Placement(gpus[0].vendor, gpus, count))
        error = None
        if started := row["started"] == "1":
            gib = (fit.room_bytes or 0) / count / 2**30
            logged = row["kv_gib_per_gpu"]
            error = (gib / float(logged) if logged else (fit.kv_tokens or 0) / float(row["kv_tokens"])) - 1
        verdict = "refused" if fit.refusal else ", ".join(notice.code for notice in fit.warnings) or "fits"
        yield Outcome(f"{name}, {count} x {row['gpu']}, {row['engine']}", started, error, verdict)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    outcomes = list(compare(Path(sys.argv[1])))
    for each in outcomes:
        figure = "did not start" if each.error is None else f"cache {each.error:+.0%}"
        print(f"{each.name:<48}{figure:<16}{each.verdict}{'' if each.is_right else '  MISSED'}")
    sys.exit(not all(each.is_right for each in outcomes))
