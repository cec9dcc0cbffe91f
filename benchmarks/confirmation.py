"""How often does `txi tune` confirm a gain? Runs whole tunes in simulated time.

    python -m benchmarks.confirmation [TUNES]

Every launch's speed is off by a random factor, the noise. Either all set-ups are the same, or fp8 weights gain 30%.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.simulator.rig import MODEL_CONFIG
from tests.support.simulated import FormulaTestbed
from txi_backend.config.loading import load_config
from txi_backend.core.types import Reporter
from txi_backend.measuring.store.tune_result import TuneResult
from txi_backend.tuning.run import TuneOptions, run_tune

NOISES = (0.02, 0.05, 0.1)
_ELASTICITY = 1.5
"""At the SLO below, a server that is 1% faster holds 1.5% more. The noise and the gain are those of what it holds."""


class Budget(NamedTuple):
    """What each attempt may spend. A tune with several attempts is resumed until it confirms a gain."""

    time: str = "24h"
    launches: int | None = None
    attempts: int = 1
    gpus: int = 1


BUDGETS = (
    *(Budget(launches=count) for count in (8, 20)),
    Budget("30m"),
    Budget("30m", gpus=4),
    Budget("2h", gpus=4),
    Budget("20m", attempts=6),
)


def tuned(seed: int, noise: float, gain: float, budget: Budget) -> TuneResult:
    def change(server, config):
        server.speed *= (1 + gain * bool(config.quantize)) ** (1 / _ELASTICITY)

    testbed = FormulaTestbed(change, noise / _ELASTICITY, f"h100:{budget.gpus}", seed)
    with tempfile.TemporaryDirectory(prefix="txi-confirmation-") as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL_CONFIG))
        config = load_config(None, {"server.model": folder, "server.engine": "vllm", "slo": ["tpot.p95<30ms"]})
        options = TuneOptions(budget.time, budget.launches, resume=True, parallel=budget.gpus)
        for _ in range(budget.attempts):
            result = run_tune(config, options, Path(folder, "tuned"), reporter=Reporter(), testbed=testbed)
            if result.confirmed:
                break
    return result


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    for place, given in enumerate(BUDGETS):
        row = {name: value for name, value in given._asdict().items() if value != Budget._field_defaults[name]}
        for gain, tunes in ((0, count), (0.3, max(count // 4, 1))):
            runs = [[tuned(place * count + n, noise, gain, given) for n in range(tunes)] for noise in NOISES]
            row[f"gain {gain}: confirmed"] = [round(fmean(each.confirmed for each in run), 3) for run in runs]
            changed = ([bool(each.best and each.best.settings) for each in run] for run in runs)
            row[f"gain {gain}: changed"] = [round(fmean(run), 3) for run in changed]
        print(json.dumps(row), flush=True)
