"""Runs the real tuner, from a config to best.yaml, in simulated time on a table such as aiconfigurator's.

    python -m benchmarks.tuning --surface FILE [--budget 30m] [--parallel N] [--json]

Each figure is what best.yaml would deliver on the whole host, as a share of the table's best, and as a mean over the
table's cases and the seeds. docs/tune.md describes the table, and what is constructed around it.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.tuning.surface import HOST_GPUS, Case, read_cases
from benchmarks.tuning.table_testbed import TableTestbed, write_models
from txi_backend.config.loading import load_config
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Reporter
from txi_backend.errors import TxiError
from txi_backend.measuring.store.tune_result import BEST
from txi_backend.running.variants import expand
from txi_backend.tuning.ordering import Ordering
from txi_backend.tuning.run import TuneOptions, run_tune

SEARCHES = ("txi", "random", "tpe")


def share_reached(
    case: Case,
    search: str,
    seed: int,
    options: TuneOptions,
    damaged: tuple[str, ...] = (),
    reporter: Reporter | None = None,
) -> float:
    """What one tune hands over, as a share of the best that keeps the answers."""
    with tempfile.TemporaryDirectory(prefix="txi-tuning-") as folder:
        model, checkpoints = write_models(case, Path(folder))
        testbed, out = TableTestbed(case, checkpoints, seed, damaged), Path(folder, "tuned")
        settings = {
            "server.model": str(model),
            "server.gpus": HOST_GPUS,
            "workload.input_tokens": case.input_tokens,
            "workload.output_tokens": case.output_tokens,
            "slo": [f"ttft.mean<{case.ttft_ms:g}ms", f"tpot.mean<{case.tpot_ms:g}ms"],
        }
        config, ordering = load_config(None, settings), _ordering(search, seed)
        run_tune(config, options, out, reporter=reporter or Reporter(), testbed=testbed, ordering=ordering)
        if not (out / BEST).exists():
            return 0.0
        [deployed] = expand(*load_config(out / BEST, {}))
        assert isinstance(deployed.run.server, ServerConfig)
        best = max(row.best for key, row in case.rows.items() if not testbed.is_damaged(key))
        return min(testbed.true_goodput(deployed.run.server) / (best * HOST_GPUS), 1.0)


def _ordering(search: str, seed: int):
    if search == "txi":
        return Ordering
    from benchmarks.tuning.rivals import RandomSearch, Tpe

    return partial({"random": RandomSearch, "tpe": Tpe}[search], seed=seed)


def rotated(case: Case, turns: int) -> Case:
    """The case with each engine's rows given to another, so that another engine is the fastest."""
    engines = sorted({key.engine for key in case.rows})
    new = {engine: engines[(place + turns) % len(engines)] for place, engine in enumerate(engines)}
    return replace(case, rows={key._replace(engine=new[key.engine]): row for key, row in case.rows.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--surface", type=Path, required=True, help="the table; models/ lies beside it")
    parser.add_argument("--budget", default="30m")
    parser.add_argument("--parallel", type=int, default=HOST_GPUS, help="the most trials at once (default: 8)")
    parser.add_argument("--seeds", type=int, default=3, help="tunes per case and search (default: 3)")
    parser.add_argument("--first-seed", type=int, default=100, help="the tuner was developed on seeds below 100")
    parser.add_argument("--only", choices=SEARCHES, action="append", help="run only this search")
    parser.add_argument("--rotate", type=int, default=0, metavar="N", help="give each engine's rows to the Nth next")
    parser.add_argument("--damaged", choices=("weights", "kv_cache"), action="append", default=[])
    parser.add_argument("--verbose", action="store_true", help="show what each tune prints")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    options, seeds = TuneOptions(given.budget, parallel=given.parallel), range(given.seeds)
    reporter = Reporter(partial(print, file=sys.stderr)) if given.verbose else None
    shares: dict[str, list[float]] = {search: [] for search in given.only or SEARCHES}
    try:
        for number, case in enumerate(read_cases(given.surface)):
            case = rotated(case, given.rotate)
            for search, found in shares.items():
                numbers = (1000 * number + given.first_seed + seed for seed in seeds)
                found.append(fmean(share_reached(case, search, n, options, given.damaged, reporter) for n in numbers))
            line = ", ".join(f"{search} {found[-1]:.0%}" for search, found in shares.items())
            print(f"{case.model}, {case.workload}: {line}", file=sys.stderr, flush=True)
    except (OSError, KeyError, ValueError, TxiError) as error:
        parser.error(f"cannot run on {given.surface}: {error!r}")
    means = {search: round(fmean(found), 3) for search, found in shares.items()}
    print(json.dumps(means) if given.json else "Mean: " + ", ".join(f"{k} {v:.1%}" for k, v in means.items()))


if __name__ == "__main__":
    main()
