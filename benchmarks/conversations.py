"""Checks runs of conversations: the cache's figures on the simulator, and the client's speed against metronome.

    python -m benchmarks --part conversations [--only SCENARIO...]    # on an idle machine with two cores

Prints a Markdown table, and exits 1 if a figure misses its target. The simulator's timings are not a real engine's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.client import DEADLINE_S, PACED, Bench
from benchmarks.simulator.rig import make_rig, path_with_simulator

Row = tuple[str, float, str, bool | None]
"""A figure, its value, its target, and whether it meets that. None is for a figure that is only shown."""

SMALL_CACHE = {"memory_gb": 26.5, "startup_s": 0.1}
"""It leaves room for about 60,000 tokens."""
CACHE_LOAD = "--turns 6 --system-tokens 500 --input-tokens 300 --output-tokens 30 --think-time 2s --duration 8s"
TXI = [sys.executable, "-m", "txi_backend", "bench", "--json"]


def cache(args: argparse.Namespace) -> Iterator[Row]:
    """The simulator's cache holds the histories of 16 users, and not those of 128."""
    with tempfile.TemporaryDirectory() as folder:
        rig = make_rig(Path(folder), Path(args.tokenizer))
        command = [*TXI, *rig, "--out", f"{folder}/run", "--users", "16,48,128", *CACHE_LOAD.split()]
        environment = os.environ | {"PATH": path_with_simulator(), "SIMULATOR_PROFILE": json.dumps(SMALL_CACHE)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=DEADLINE_S)
    if done.returncode:
        sys.exit(f"txi bench failed:\n{done.stderr[-3000:]}")
    for stage in json.loads(done.stdout)["stages"]:
        users, hit, ideal = stage["load"]["users"], stage["cache"]["hit_share"], stage["cache"]["ideal_share"]
        targets = {16: ("within 3 of the ideal", abs(hit - ideal) < 0.03), 128: ("under 2/3 of it", hit < ideal / 1.5)}
        yield f"{users} users, ideal share, %", 100 * ideal, "", None
        yield f"{users} users, hit share, %", 100 * hit, *targets.get(users, ("", None))
        yield f"{users} users, TTFT p50 of turn 6, ms", stage["turns"][-1]["ttft_ms"]["p50"], "", None


def against_metronome(args: argparse.Namespace, name: str, load: str) -> tuple[dict, list[Row]]:
    options = ["--tokenizer", args.tokenizer, "--workers", 1, *load.split()]
    seen = Bench(args).run(PACED, lambda url, folder: [*TXI, "--url", url, "--out", folder / "out", *options])
    stage = seen["report"]["stages"][0]
    if not stage["valid"]:
        sys.exit(f"the stage is invalid: {[warning['message'] for warning in stage['warnings']]}")
    p50, p99 = (stage["ttft_ms"][rank] - seen["truth"]["ttft_ms"][rank] for rank in ("p50", "p99"))
    return seen, [
        (f"{name}, requests/s", stage["throughput"]["requests_per_s"], "", None),
        (f"{name}, mean input tokens", seen["report"]["workload"]["avg_isl"], "", None),
        (f"{name}, TTFT p50 over the truth, ms", p50, "under 1", abs(p50) < 1),
        (f"{name}, TTFT p99 over the truth, ms", p99, "", None),
        (f"{name}, send lag p99, ms", stage["send_lag_ms"]["p99"], "", None),
        (f"{name}, % of a core", 100 * stage["client"]["cpu_share"], "", None),
    ]


def users_10000(args: argparse.Namespace) -> Iterator[Row]:
    """10,000 users on one core, with live history."""
    load = "--users 10000 --turns 8 --think-time 10s-30s --system-tokens 1000 --output-tokens 64 --duration 10s"
    seen, rows = against_metronome(args, "10,000 users", load)
    yield from rows
    yield "10,000 users, peak MB", seen["peak MB"], "under 500", seen["peak MB"] < 500


def long_histories(args: argparse.Namespace) -> Iterator[Row]:
    """Histories of up to 100,000 tokens, whose building must not delay the other streams."""
    load = "--users 200 --turns 50 --think-time 1s-3s --input-tokens 2000 --output-tokens 64 --duration 5s"
    yield from against_metronome(args, "Long histories", load)[1]


SCENARIOS = {scenario.__name__: scenario for scenario in (cache, users_10000, long_histories)}


def print_table(rows: Iterator[Row], shown: Callable[[float], str]) -> int:
    """Print each row as it is measured. Returns the exit code, which is 1 if a figure missed its target."""
    print("| Figure | Measured | Target | Met |\n|---|---|---|---|")
    missed = False
    for figure, value, target, met in rows:
        word = {True: "yes", False: "no", None: ""}[met]
        print(f"| {figure} | {shown(value)} | {target} | {word} |", flush=True)
        missed |= met is False
    return int(missed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--metronome", type=os.path.abspath, required=True, help="the server's binary")
    parser.add_argument("--tokenizer", type=os.path.abspath, required=True, help="a folder with tokenizer.json")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--cores", nargs=2, default=["0", "1"], metavar=("SERVER", "CLIENT"))
    args = parser.parse_args()
    rows = (row for name in args.only for row in SCENARIOS[name](args))
    sys.exit(print_table(rows, lambda value: f"{value:,.{0 if value >= 200 else 2}f}"))


if __name__ == "__main__":
    main()
