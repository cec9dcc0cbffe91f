"""How an engine declares the settings that `txi tune` may try for a model on some hardware."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from txi_backend.config.server import ServerConfig
from txi_backend.serving.facts import ModelInfo, Placement
from txi_backend.serving.models.fit import context_length

Kind = Literal["precision", "layout", "kernels", "speculation", "offload", "limits"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""From the largest usual gain to the smallest."""
Need = Literal["real_text", "overflowing_cache"]


@dataclass(frozen=True)
class Candidate:
    """Settings of the `server` section that belong together, such as `quantize` or `environment.NAME`."""

    settings: Mapping[str, Any]
    gpus: int | None = None
    """For a layout, the GPUs that one server takes."""
    model: ModelInfo | None = None
    """For a quantized checkpoint, its description."""


@dataclass(frozen=True)
class Knob:
    """One choice. Its candidates exclude each other, and those of different knobs combine."""

    name: str
    """The same on every engine that has such a choice."""
    kind: Kind
    candidates: tuple[Candidate, ...]
    """The most promising first, or for a limit in rising order. Only a layout lists what the engine does by itself."""
    needs: Need | None = None
    """What the workload must have for it to pay."""
    default: float | None = None
    """For a limit, about what the server uses if it is left alone."""

    @property
    def setting(self) -> str:
        """The one setting that a limit changes."""
        [name] = self.candidates[0].settings
        return name


@dataclass(frozen=True)
class Situation:
    """What an engine knows when it declares its knobs."""

    config: ServerConfig
    """The user's settings."""
    model: ModelInfo
    placement: Placement
    """The GPUs of the untuned server."""
    most_gpus: int = 1
    checkpoints: tuple[ModelInfo, ...] = ()
    """The quantized copies of the model that its owner publishes."""
    sized: Mapping[str, int | str] = field(default_factory=dict)
    """The limits that txi chose for the load, in place of the engine's defaults."""
    in_image: bool = True
    offload_gib: int = 0
    """The main memory that each GPU's KV cache may overflow into. It is 0 if that would not hold more than the GPU."""

    @property
    def archs(self) -> set[str]:
        return {gpu.arch for gpu in self.placement.gpus if gpu.arch}

    def has_capability(self, least: float) -> bool:
        """Whether these are NVIDIA GPUs of at least this compute capability. Unknown ones are taken for Hopper."""
        return self.placement.vendor == "nvidia" and min(map(float, self.archs), default=9.0) >= least

    def is_amd(self, *archs: str) -> bool:
        """Whether these are AMD GPUs of these architectures. Unknown ones are taken for the MI300 series."""
        return self.placement.vendor == "amd" and (self.archs or {"gfx942"}) <= set(archs)

    def limit(self, name: str, setting: str, values: Iterable[float], default: float) -> Knob:
        """A number to raise or lower, from the engine's own default or from what txi chose for the load."""
        default = float(self.sized.get(setting, default))
        candidates = tuple(Candidate({setting: value}) for value in values if value != default)
        return Knob(name, "limits", candidates, default=default)

    def whole_input_step(self, values: Iterable[int], default: int) -> Knob:
        """The tokens of a step that is also the longest input. No candidate takes shorter inputs than the default."""
        usual = int(self.sized.get("max_batch_tokens", default))
        least = min(context_length(self.model) or usual, usual)
        return self.limit("step", "max_batch_tokens", (value for value in values if value >= least), usual)


def choice(name: str, kind: Kind, *bundles: Mapping[str, Any], needs: Need | None = None) -> Knob:
    return Knob(name, kind, tuple(map(Candidate, bundles)), needs)


def doubling(first: int, last: int) -> tuple[int, ...]:
    return tuple(first << step for step in range((last // first).bit_length()))
