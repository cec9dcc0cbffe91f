"""How often does `txi tune` confirm a gain? Runs its search, pacing and verdict in simulated time.

    python -m benchmarks.confirmation [TUNES]

Every launch's score is off by a random factor, the noise. Either all set-ups are the same, or one setting gains 30%.
"""

import json
import random
import sys
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from txi_backend.config.server import ServerConfig
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.knobs import Situation
from txi_backend.serving.facts import ModelInfo, Placement
from txi_backend.tuning.pacing import Allowance, next_order
from txi_backend.tuning.proposals import to_search_by
from txi_backend.tuning.space import Space, axes_of
from txi_backend.tuning.winner import decide

NOISES = (0.02, 0.05, 0.1)
LAUNCH_S = 120
_MODEL = ModelInfo("simulated", "folder", "text-generation", None, Path(), Path(), "safetensors")
_DEFAULTS: dict[str, Any] = {"gpu_memory_fraction": 0.9, "max_batch_tokens": 4096}
_SITUATION = Situation(ServerConfig(model="simulated"), _MODEL, Placement("nvidia"), sized=_DEFAULTS)
SPACE = Space(engines={"vllm": axes_of(knob for knob in ENGINES["vllm"].knobs(_SITUATION) if knob.candidates)})


class Means(NamedTuple):
    """What each attempt may spend. A tune with several attempts is resumed until it confirms a gain."""

    budget_s: float = inf
    launches: float = inf
    attempts: int = 1


MEANS = (
    *(Means(launches=count) for count in (2, 4, 8, 12, 20)),
    *(Means(minutes * 60) for minutes in (10, 30, 120)),
    *(Means(launches=count, attempts=12) for count in (2, 4, 8)),
    Means(20 * 60, attempts=12),
)


def tuned(seed: int, noise: float, gain: float, means: Means) -> TuneResult:
    rng, result = random.Random(seed), TuneResult()
    for _ in range(means.attempts):
        left_s, most, earlier, searching = means.budget_s, result.launches + means.launches, len(result.trials), True
        while order := next_order(
            SPACE,
            to_search_by(result.trials, earlier),
            Allowance(means.budget_s, left_s, result.launches, most),
            searching=searching,
        ):
            if isinstance(order, str):
                result.ended_by, searching = order, False
                continue
            settings, seconds = order.proposal.settings, LAUNCH_S * rng.uniform(0.6, 1.5)
            score = 100 * rng.lognormvariate(0, noise) * (1 + gain * ("server.quantize" in settings))
            trial = TuneTrial(settings, StageLoad(16), score, score=score, engine="vllm", confirms=order.confirms)
            trial.cut_short, trial.seconds = seconds > order.limit_s, min(seconds, order.limit_s)
            trial.number, trial.shown = len(result.trials) + 1, not trial.cut_short
            result.trials.append(trial)
            result.launches, left_s = result.launches + 1, left_s - trial.seconds
        decide(result)
        if result.confirmed:
            break
    return result


def share_confirmed(noise: float, gain: float, means: Means, tunes: int) -> float:
    return fmean(tuned(seed, noise, gain, means).confirmed for seed in range(tunes))


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    for given in MEANS:
        row = {name: value for name, value in given._asdict().items() if value < inf}
        shares = {f"gain {g}": [share_confirmed(noise, g, given, count) for noise in NOISES] for g in (0, 0.3)}
        print(json.dumps(row | shares), flush=True)
