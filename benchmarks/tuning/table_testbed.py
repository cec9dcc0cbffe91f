"""A host of eight GPUs whose servers do what a table says. The tuner learns of it only through stages and failures."""

import json
import random
from math import inf
from pathlib import Path

from benchmarks.simulated import SimulatedServer, SimulatedTestbed, stage_of
from benchmarks.tuning.surface import HOST_GPUS, Case, Curve, Key
from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.files import cache_dir
from txi_backend.core.types import Notice
from txi_backend.errors import LaunchError
from txi_backend.measuring.steps import Step, stage_seconds
from txi_backend.measuring.store.results import Stage
from txi_backend.measuring.store.verification import Verification
from txi_backend.running.variants import Variant
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.launch import Launch
from txi_backend.serving.models.sources import inspect_model

LAUNCH_S, NOISE = 120.0, 0.05
_STAGE_NOISE, _BRIEF_NOISE = 0.015, 0.03
_IDLE_SHARES = (0.25, 0.6)
_WARM_UP_S = 15.0
_WHOLE_PROBES, _LONG_PROBES = 24, 32
_FORMATS = {
    "fp8_static": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
_ALWAYS_PUBLISHED = ("fp8_static", "fp8_block")
"""Whether or not the table has rows for them. Without one, their launch fails."""


def _format_of(weights: str) -> dict | None:
    return next((settings for name, settings in _FORMATS.items() if name in weights), None)


def write_models(case: Case, folder: Path) -> tuple[Path, dict[str, str]]:
    """A folder for the model and for each of its checkpoints. Returns the first, and the table's names for the rest."""
    stored = case.stored_weights("vllm")
    others = sorted({*_ALWAYS_PUBLISHED, *(key.weights for key in case.rows)}) if stored == "bf16" else []
    paths = {name: folder / f"{Path(case.model).name}-{name}" for name in others if _format_of(name)}
    for name, path in {stored: folder / Path(case.model).name, **paths}.items():
        quantized = {"quantization_config": settings} if (settings := _format_of(name)) else {}
        path.mkdir(parents=True, exist_ok=True)
        (path / "config.json").write_text(json.dumps(quantized | case.config))
    return folder / Path(case.model).name, {str(path): name for name, path in paths.items()}


class TableTestbed(SimulatedTestbed):
    """`damaged` names the settings, `weights` or `kv_cache`, whose lower precision changes the answers."""

    def __init__(self, case: Case, checkpoints: dict[str, str], seed: int, damaged: tuple[str, ...] = ()) -> None:
        super().__init__(f"{case.gpu}:{HOST_GPUS}")
        self.case, self._checkpoints, self._damaged = case, checkpoints, damaged
        self._seed, self._random = seed, random.Random(seed)

    def checkpoints(self, model: ModelInfo) -> tuple[tuple[ModelInfo, ...], tuple[Notice, ...]]:
        return tuple(inspect_model(ServerConfig(model=path), cache_dir()) for path in self._checkpoints), ()

    def key_of(self, server: ServerConfig, engine: str) -> Key:
        tp, dp = server.num_shard or 1, server.data_parallel or 1
        weights = self._checkpoints.get(str(server.model)) or server.quantize or self.case.stored_weights(engine)
        key = Key(engine, tp, dp, tp * dp if server.expert_parallel else 1, weights, server.kv_cache_dtype or "bf16")
        if engine == "trtllm" and weights == "fp8_static" and key not in self.case.rows:
            return key._replace(weights="fp8")  # On TensorRT-LLM, that stands for a checkpoint too.
        return key

    def is_damaged(self, key: Key) -> bool:
        plain = {"weights": self.case.stored_weights(key.engine), "kv_cache": "bf16"}
        return any(getattr(key, name) != plain[name] for name in self._damaged)

    def curve(self, server: ServerConfig, engine: str, speed: float = 1.0) -> Curve | None:
        """None if the set-up has no row, does not fit, or misses the limits at any load."""
        case, key = self.case, self.key_of(server, engine)
        if not (row := case.row(key)) or not (goodput := row.goodput(server.max_batch_tokens)):
            return None
        latency_s = row.concurrency * case.output_tokens / (row.best * key.gpus)
        idle_share = random.Random(f"{self._seed} {key}").uniform(*_IDLE_SHARES)
        limits = case.ttft_ms, case.tpot_ms
        capacity = row.concurrency * goodput / row.best * speed
        return Curve(capacity, latency_s, case.output_tokens, *limits, idle_share, server.max_batch_size or inf)

    def true_goodput(self, server: ServerConfig) -> float:
        """Output tokens per second that the config's replicas give in all, without any noise."""
        key, curve = self.key_of(server, server.engine), self.curve(server, server.engine)
        if not curve or self.is_damaged(key) or key.gpus * server.replicas > HOST_GPUS:
            return 0.0
        return curve.goodput() * server.replicas

    def launch(self, variant: Variant, launch: Launch) -> SimulatedServer:
        server = variant.run.server
        assert isinstance(server, ServerConfig)
        curve = self.curve(server, launch.engine, self._random.lognormvariate(0, NOISE))
        return _Server(self.case, curve, self._random, self.is_damaged(self.key_of(server, launch.engine)))


class _Server(SimulatedServer):
    startup_s = LAUNCH_S

    def __init__(self, case: Case, curve: Curve | None, rng: random.Random, damaged: bool) -> None:
        self._case, self._curve, self._random, self._damaged = case, curve, rng, damaged
        if not curve:
            self.failure = LaunchError("The server exited with code 1.", cause="setup")
            return
        self.request_s = max(_WARM_UP_S, self._latency_s(1))
        self.burst_s = 1.25 * curve.latency_s

    def _latency_s(self, concurrency: float) -> float:
        assert self._curve
        return concurrency / self._curve.at(concurrency).requests_per_s

    def stage(self, run: RunConfig, step: Step) -> tuple[Stage, float]:
        assert self._curve and step.load.concurrency
        case, count = self._case, step.load.concurrency
        ttft, tpot, per_s, queued = self._curve.at(count)
        off = self._random.lognormvariate(0, _BRIEF_NOISE if step.brief else _STAGE_NOISE)
        latency_s = count / per_s * off
        measured_s, seconds = stage_seconds(step, run, latency_s, per_s / off)
        lengths, figures = (case.input_tokens, case.output_tokens), {"ttft": ttft * off, "tpot": tpot * off}
        stage = stage_of(run, step.load, measured_s, per_s / off, *lengths, **figures, latency=1000 * latency_s)
        stage.limited_by = queued
        return stage, seconds

    def answers(self) -> tuple[Verification, float]:
        """The whole replies take one request's time, and the long probes their share of the server's prefill."""
        assert self._curve
        at_once = max(min(_WHOLE_PROBES, self._curve.capacity), 1)
        seconds = 5 + self._latency_s(at_once) * _WHOLE_PROBES / at_once
        seconds += _LONG_PROBES / self._curve.at(max(self._curve.capacity, 1)).requests_per_s / 2
        found = Verification("different", agreement=0.7) if self._damaged else Verification("same", agreement=1.0)
        return found, seconds
