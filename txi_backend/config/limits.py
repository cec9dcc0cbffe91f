"""The largest value of every count and size in a config, so that a typing mistake is refused at once.

They are far above any real need. docs/reference.md lists them.
"""

from math import prod

from txi_backend.config.run import RunConfig
from txi_backend.config.spreads import parse_lengths
from txi_backend.errors import InputError

LONGEST_TOKENS = 10_000_000
MOST_STAGES = 10_000
_YEAR_S = 365 * 86_400
LIMITS = {
    "workload": {
        **dict.fromkeys(("input_tokens", "output_tokens", "system_tokens", "shared_prefix_tokens"), LONGEST_TOKENS),
        **dict.fromkeys(("top_k", "eos_token_id"), 100_000_000),
        "batch_size": 100_000,
        "beam_width": 1000,
    },
    "load": {
        **dict.fromkeys(("users", "concurrency", "rate", "replay", "warmup", "target_rate"), 1_000_000),
        **dict.fromkeys(("workers", "pods", "repeats", "burstiness"), 1000),
        **dict.fromkeys(("duration", "request_timeout"), _YEAR_S),
        "target_users": 100_000_000,
        "requests": 1_000_000_000,
    },
    "server": {
        **dict.fromkeys(("gpus", "num_shard", "pipeline_parallel", "replicas", "speculate"), 1000),
        **dict.fromkeys(("data_parallel", "expert_parallel"), 1000),
        **dict.fromkeys(("max_concurrent_requests", "max_client_batch_size", "max_batch_size"), 10_000_000),
        **dict.fromkeys(("max_batch_tokens", "max_input_tokens", "max_total_tokens"), 1_000_000_000),
        **dict.fromkeys(("connection_timeout", "first_request_timeout"), _YEAR_S),
    },
}


def check_limits(run: RunConfig) -> None:
    """Refuse a value above its limit, and lists of loads that multiply to too many stages."""
    for section, limits in LIMITS.items():
        for name, limit in limits.items():
            value = getattr(getattr(run, section), name, None)
            if section == "workload" and isinstance(value, str):
                value = parse_lengths(value).high
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, int | float) and each > limit:
                    shown = f"{each:,.0f}" if each < 10**15 else "more than 10^15"
                    unit = " seconds" if limit == _YEAR_S else ""
                    raise InputError(f"{section}.{name} is {shown}, and the limit is {limit:,}{unit}; lower it")
    load = run.load
    stages = load.repeats * prod(len(values or [1]) for values in (load.users, load.concurrency, load.rate))
    if stages > MOST_STAGES:
        raise InputError(
            f"users, concurrency, rate and repeats multiply to {stages:,} stages, and the limit is {MOST_STAGES:,}; "
            "give fewer values"
        )
