"""What can be set: the simulated hardware and model, and the flags of `vllm serve` that have an effect."""

import json
import os
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Profile:
    """By default, an 8B model on a GPU like an H100."""

    memory_gb: float = 80
    bandwidth_gb_s: float = 2700
    tflops: float = 650
    billion_parameters: float = 8
    kv_bytes_per_token: int = 131072
    step_ms: float = 0.8
    sequence_us: float = 12
    activation_mb_per_token: float = 0.25
    startup_s: float = 1.0
    speed: float = 1.0
    default_max_num_seqs: int = 256
    default_max_num_batched_tokens: int = 8192
    quantization: dict[str, list[float]] = field(
        default_factory=lambda: {"fp8": [1, 1.6, 0.015], "bitsandbytes": [0.55, 0.5, 0.08]}
    )
    """For each method: bytes per weight, compute speed, and the share of greedy tokens that change."""
    kv_fp8_damage: float = 0.01
    kv_fp8_long_damage: float = 0.01
    long_from_tokens: int = 2000
    shard_gain: float = 1.6
    """What each doubling of the shards multiplies the speed by."""
    aiter_gain: float = 1.0
    aiter_damage: float = 0.0
    """What VLLM_ROCM_USE_AITER=1 multiplies the speed by, and the share of greedy tokens that it changes."""
    attention_backends: dict[str, list[float]] = field(default_factory=dict)
    """The same two numbers for a backend. One that is not listed changes nothing."""
    acceptance: float = 0.5
    """The chance that a speculated token is right, if those before it were."""
    faults: dict[str, float] = field(default_factory=dict)
    """Planted faults, each with its size."""


def profile_from_environment() -> Profile:
    return Profile(**json.loads(os.environ.get("SIMULATOR_PROFILE", "{}")))


@dataclass(frozen=True)
class Settings:
    """Every field but `aiter` and `profile` is the flag of that name."""

    model: str = "simulated"
    port: int = 0
    served_model_name: str | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    max_num_queued_reqs: int | None = None
    shutdown_timeout: int = 0
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    enable_prompt_tokens_details: bool = False
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    attention_backend: str | None = None
    speculative_config: dict[str, Any] = field(default_factory=dict)
    kv_offloading_size: float = 0
    aiter: bool = field(default_factory=lambda: os.environ.get("VLLM_ROCM_USE_AITER") == "1")
    profile: Profile = field(default_factory=profile_from_environment)
