"""How good is the search of `txi tune`? Runs it in simulated time, against a full grid and against random search.

    python -m benchmarks.tuning [FIRST_SEED [COUNT]]

Each seed draws a GPU, a model, a workload and an SLO. The set-ups are vLLM's knobs, as the engine declares them.
"""

import itertools
import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.simulator.engine import Engine, OutOfMemoryError
from benchmarks.simulator.quick import Loop, Range, closed_loop
from benchmarks.simulator.settings import Profile, Settings
from txi_backend.config.server import ServerConfig
from txi_backend.measuring.checks.bottleneck import name_bottleneck
from txi_backend.measuring.store.records import Sample, StageLoad
from txi_backend.measuring.store.results import Requests, Stage, Tokens
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.measuring.store.verification import TOLERANCE
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.knobs import Situation
from txi_backend.serving.facts import ModelInfo, Placement
from txi_backend.tuning.capacity import Aim, LoadLevel, bracket, next_load, note_levels
from txi_backend.tuning.confirmation import winner_of
from txi_backend.tuning.pacing import Allowance, aim_for, next_turn
from txi_backend.tuning.space import Space, axes_of

KINDS = ("compute", "kv_cache", "batch_limit", "crash", "long_damage")
LAUNCHES = 15
NOISE = 0.015
"""The standard deviation of a launch's speed, beside the noise of its short stages."""
GRID: dict[str, tuple[Any, ...]] = {
    "server.quantize": (None, "fp8"),
    "server.kv_cache_dtype": (None, "fp8"),
    "server.gpu_memory_fraction": (None, 0.95),
    "server.max_batch_size": (None, 64, 256, 1024),
    "server.max_batch_tokens": (None, 512, 1024, 2048, 4096, 8192, 16384),
}
_MODEL = ModelInfo("simulated", "folder", "text-generation", None, Path(), Path(), "safetensors")
_OWN_DEFAULTS: dict[str, Any] = {"gpu_memory_fraction": Settings.gpu_memory_utilization, "max_batch_tokens": 4096}
"""Where the simulator's default is not the one that txi declares for vLLM."""
_SITUATION = Situation(ServerConfig(model="simulated"), _MODEL, Placement("nvidia"), sized=_OWN_DEFAULTS)
SPACE = Space(engines={"vllm": axes_of(knob for knob in ENGINES["vllm"].knobs(_SITUATION) if knob.candidates)})


@dataclass(frozen=True)
class Case:
    seed: int
    kind: str
    profile: Profile
    inputs: Range
    outputs: Range
    ttft_ms: float = 0
    tpot_ms: float = 0
    """The SLO's limits, both at p95."""

    def engine(self, setup: dict[str, Any]) -> Settings:
        return Settings(
            max_num_seqs=setup.get("server.max_batch_size"),
            max_num_batched_tokens=setup.get("server.max_batch_tokens"),
            quantization=setup.get("server.quantize"),
            kv_cache_dtype=setup.get("server.kv_cache_dtype") or "auto",
            gpu_memory_utilization=setup.get("server.gpu_memory_fraction") or 0.9,
            profile=self.profile,
        )

    def is_damaged(self, setup: dict[str, Any]) -> bool:
        """Whether more greedy tokens change than `txi verify` tolerates, at this workload's longest context."""
        engine, profile = Engine(self.engine(setup)), self.profile
        is_long = self.inputs[1] >= profile.long_from_tokens
        return (
            engine.damage + engine.kv_fp8 * (profile.kv_fp8_long_damage if is_long else profile.kv_fp8_damage)
            > TOLERANCE
        )

    def run(self, setup: dict[str, Any], load: int, requests: int, seed: int = 0) -> Loop:
        return closed_loop(self.engine(setup), load, self.inputs, self.outputs, requests, seed)

    def strains(self, loop: Loop) -> dict[str, float]:
        return {"ttft": _p95(loop.ttft_ms) / self.ttft_ms, "tpot": _p95(loop.tpot_ms) / self.tpot_ms}


def _p95(values: list[float]) -> float:
    return sorted(values)[len(values) * 95 // 100]


def draw_case(seed: int) -> Case:
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    billions = rng.choice((3, 8, 14))
    profile = Profile(
        memory_gb=rng.choice((48, 80, 141)),
        bandwidth_gb_s=rng.uniform(900, 4000),
        tflops=rng.uniform(200, 800),
        billion_parameters=billions,
        kv_bytes_per_token=rng.choice((57344, 131072, 163840)),
        activation_mb_per_token=0.1,
        default_max_num_batched_tokens=rng.choice((2048, 8192)),
        quantization={"fp8": [1, rng.choice((0.85, 1.3, 1.6, 1.8)), 0.015]},
    )
    prompt, reply = rng.choice((200, 500, 1000, 2000)), rng.choice((32, 64, 128, 256))
    if kind in ("kv_cache", "long_damage"):
        prompt, reply = rng.choice((2500, 4000)), rng.choice((128, 256, 512))
        cache_gb = rng.uniform(5, 20) * prompt * profile.kv_bytes_per_token / 1e9
        profile = replace(profile, memory_gb=(2 * billions + cache_gb) / 0.9, activation_mb_per_token=0.04)
        profile = replace(profile, kv_fp8_long_damage=0.4 if kind == "long_damage" else 0.01)
    elif kind == "batch_limit":
        profile = replace(profile, default_max_num_seqs=rng.choice((4, 8, 16, 32)))
    elif kind == "crash":  # The default step does not fit beside the KV cache, but only a full step shows that.
        fitting = rng.uniform(1500, 7000)
        profile = replace(
            profile, default_max_num_batched_tokens=8192, activation_mb_per_token=profile.memory_gb * 100 / fitting
        )
    case = Case(seed, kind, profile, (prompt * 4 // 5, prompt * 6 // 5), (reply * 4 // 5, reply * 6 // 5))
    idle = case.run({"server.max_batch_tokens": 1024}, 1, 8)
    return replace(
        case, ttft_ms=_p95(idle.ttft_ms) * rng.uniform(4, 25), tpot_ms=_p95(idle.tpot_ms) * rng.uniform(1.8, 5)
    )


def true_score(case: Case, setup: dict[str, Any]) -> float:
    """The most tokens per second within the SLO, from long runs and a plain bisection. 0 if damaged or it crashes."""
    scores: dict[int, float] = {}

    def holds(load: int) -> bool:
        loop = case.run(setup, load, max(300, 3 * load))
        scores[load] = loop.tokens_per_s if max(case.strains(loop).values()) < 1 else 0
        return bool(scores[load])

    try:
        if case.is_damaged(setup):
            return 0
        low, high = 0, 4
        while high <= 4096 and holds(high):
            low, high = high, 2 * high
        while high <= 4096 and high > max(low + 1, low * 1.02):
            middle = (low + high) // 2
            low, high = (middle, high) if holds(middle) else (low, middle)
    except (OutOfMemoryError, ValueError):
        return 0
    return max(scores.values())


def grid() -> Iterator[dict[str, Any]]:
    for values in itertools.product(*GRID.values()):
        yield {key: value for key, value in zip(GRID, values, strict=True) if value}


def tuned(case: Case) -> list[TuneTrial]:
    """The trials of a tune of at most `LAUNCHES` launches, the confirming ones included."""
    trials: list[TuneTrial] = []
    rng, searching = random.Random(case.seed), True
    while True:
        means = Allowance(launches=sum(trial.outcome != "pruned" for trial in trials), max_launches=LAUNCHES)
        turn = next_turn(SPACE, trials, means, searching=searching)
        if turn is None:
            return trials
        if isinstance(turn, str):
            searching = False
            continue
        entry = TuneTrial(turn.proposal.settings, why=turn.proposal.why, confirms=turn.confirms, engine="vllm", gpus=1)
        entry.extends = turn.extends
        try:
            if turn.proposal.pruned:
                entry.outcome = "pruned"
            else:
                _measure(case, entry, aim_for(entry, trials, "concurrency", 16, 1), rng)
                entry.outcome = "rejected" if case.is_damaged(entry.settings) else "measured"
        except OutOfMemoryError:
            entry.outcome, entry.crash = "crashed", "load"
        except ValueError:
            entry.outcome, entry.crash = "crashed", "start"
        trials.append(entry)


def _measure(case: Case, entry: TuneTrial, aim: Aim, rng: random.Random) -> None:
    """Search as a tune does, with stages as short as its own, on a machine whose speed differs between launches."""
    case = replace(case, profile=replace(case.profile, speed=rng.gauss(1, NOISE)))
    levels: dict[float, LoadLevel] = {}
    loops: dict[float, Loop] = {}
    while load := next_load(list(levels.values()), aim):
        again = load in levels
        requests = max(100, 3 * int(load)) if again else max(8, 3 * int(load) // 2)
        loop = loops[load] = case.run(entry.settings, int(load), requests, rng.getrandbits(32))
        strain = max(case.strains(loop).values())
        levels[load] = LoadLevel(load, loop.tokens_per_s, strain < 1, strain, firm=again)
        entry.seconds += loop.seconds
    note_levels(entry, list(levels.values()), aim.to_beat)
    best, low, high = bracket(list(levels.values()))
    causes = (_bottleneck(loops[level.load]) for level in (high, low, best) if level)
    entry.limited_by = next((stage.limited_by for stage in causes if stage.limited_by), None)
    if high:
        strains = case.strains(loops[high.load])
        entry.strained = max(strains, key=lambda metric: strains[metric])
    if best:
        entry.capacity, entry.in_flight, entry.shown = StageLoad(int(best.load)), int(best.load), best.firm
        entry.missed_at = StageLoad(int(high.load)) if high and best is low else None


def _bottleneck(loop: Loop) -> Stage:
    stage = Stage(StageLoad(), requests=Requests(len(loop.ttft_ms)), tokens=Tokens(output=1))
    name_bottleneck(stage, [Sample(0, time_s, engine=reading) for time_s, reading in enumerate(loop.readings)])
    return stage


def random_search(scores: list[float], launches: int) -> float:
    """The mean best true score of random picks from the grid. It is spared all noise, and all confirmation."""
    rng = random.Random(0)
    return fmean(max(rng.sample(scores, launches)) for _ in range(200))


def grid_figures(case: Case) -> dict[str, Any]:
    """The grid's best score, and what random search reaches with each number of launches."""
    scores = [true_score(case, setup) for setup in grid()]
    return {
        "best": round(max(scores), 1),
        "random": [round(random_search(scores, n), 1) for n in range(1, LAUNCHES + 1)],
    }


def judged(case: Case, figures: dict[str, Any]) -> dict[str, Any]:
    trials = tuned(case)
    winner, launches = (winner_of(trials) or trials[0]).settings, sum(trial.outcome != "pruned" for trial in trials)
    return {
        "seed": case.seed,
        "kind": case.kind,
        "launches": launches,
        "share": round(true_score(case, winner) / figures["best"], 3),
        "random_share": round(figures["random"][launches - 1] / figures["best"], 3),
        "damaged": case.is_damaged(winner),
        "winner": winner,
        "grid": figures,
    }


if __name__ == "__main__":
    first, count = (*map(int, sys.argv[1:]), *(0, 25)[len(sys.argv) - 1 :])
    for drawn in map(draw_case, range(first, first + count)):
        print(json.dumps(judged(drawn, grid_figures(drawn))), flush=True)
