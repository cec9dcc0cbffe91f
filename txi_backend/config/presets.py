"""Named workloads, each with its loads and its SLO.

Runs are compared by a preset's name, so its values must not change between releases.
"""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    workload: dict[str, Any]
    load: dict[str, Any]
    slo: tuple[str, ...]
    unstreamed_slo: str | None
    """What stands for the limits on TTFT and TPOT if replies come whole. None for a model that generates nothing."""


PRESETS = {
    "chat": Preset(
        {
            "system_tokens": 1000,
            "turns": "3-5",
            "input_tokens": "25-75",
            "output_tokens": "200-400",
            "think_time": "exponential:10s",
        },
        {"users": [8, 32]},
        ("ttft.p95<500ms", "tpot.p95<50ms"),
        "latency.p95<20s",
    ),
    "rag": Preset(
        {"api": "chat", "shared_prefix_tokens": 200, "input_tokens": "2400-3200", "output_tokens": "200-300"},
        {"concurrency": [4, 16]},
        ("ttft.p95<2s", "tpot.p95<100ms"),
        "latency.p95<32s",
    ),
    "agent": Preset(
        {
            "system_tokens": 3000,
            "turns": "6-12",
            "input_tokens": "500-1500",
            "output_tokens": "100-400",
            "think_time": "1s-5s",
        },
        {"users": [4, 16]},
        ("ttft.p95<2s", "tpot.p95<50ms"),
        "latency.p95<22s",
    ),
    "summarize": Preset(
        {"api": "chat", "input_tokens": "6554-8192", "output_tokens": "820-1024"},
        {"concurrency": [4, 16]},
        ("ttft.p95<6s", "tpot.p95<100ms"),
        "latency.p95<108s",
    ),
    "embed": Preset(
        {"input_tokens": "64-256", "batch_size": 16}, {"concurrency": [1, 8]}, ("latency.p95<500ms",), None
    ),
}
_ERRORS = "error_rate<1%"
_LOADS = ("concurrency", "users", "rate", "replay", "search")


def with_preset(tree: dict[str, Any]) -> dict[str, Any]:
    """The sections of a run with its preset's values, wherever they say nothing themselves.

    A dataset brings its own lengths and turns, any given load replaces the preset's, and so does any given SLO.
    """
    if not (isinstance(name := tree["preset"], str) and name in PRESETS):
        raise ValueError(f"{name!r} is not a preset; choose from {', '.join(PRESETS)}")
    preset, workload, load = PRESETS[name], _given(tree.get("workload")), _given(tree.get("load"))
    if not (isinstance(workload, dict) and isinstance(load, dict)):
        return tree  # The section's own check names the fault.
    defaults = preset.workload
    if workload.get("dataset"):
        kept = () if load.get("replay") else ("think_time", "batch_size", "api")
        defaults = {key: value for key, value in defaults.items() if key in kept}
    elif "input_tokens" in workload:  # The prefix is a part of the input, and may not fit another length.
        defaults = {key: value for key, value in defaults.items() if key != "shared_prefix_tokens"}
    whole = str(workload.get("no_stream")).lower() in ("true", "1", "yes", "on") and preset.unstreamed_slo
    return {
        **tree,
        "workload": defaults | workload,
        "load": load if any(load.get(key) for key in _LOADS) else preset.load | load,
        "slo": [*([whole] if whole else preset.slo), _ERRORS] if tree.get("slo") is None else tree["slo"],
    }


def _given(section: Any) -> Any:
    return section.model_dump(exclude_unset=True) if hasattr(section, "model_dump") else section or {}
