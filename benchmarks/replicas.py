"""Checks replicas behind the router on the simulator: how they scale, their cache hits and balance, and sizing.

    python -m benchmarks --part replicas [--only SCENARIO...]

Prints a Markdown table, and exits 1 if a figure misses its target. The simulator's timings are not a real engine's.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from benchmarks.conversations import Row, print_table
from benchmarks.search import TXI, on_simulator
from txi_backend.core.concurrency import map_in_threads

SLOW_GPU = {"speed": 0.1}
"""Four replicas and their client then fit on two cores."""
REQUESTS = "--input-tokens 80-120 --output-tokens 30-50 --slo tpot.p95<85ms,ttft.p95<1s"
TARGET_RATE = 32


def bench(tokenizer: str, options: str, profile: dict[str, Any] = SLOW_GPU) -> Any:
    return on_simulator(TXI, tokenizer, profile, options, gpus=6)


def scaling(tokenizer: str) -> Iterator[Row]:
    """Each capacity comes from a search of its own."""
    one, four = map_in_threads(lambda count: bench(tokenizer, f"--search --replicas {count} {REQUESTS}"), (1, 4), 2)
    if not (one["capacity"] and four["capacity"]):
        sys.exit("A search found no capacity; is the machine idle?")
    for name, report in (("One replica", one), ("Four replicas", four)):
        yield f"{name}, concurrency held", report["capacity"]["concurrency"], "", None
        yield f"{name}, requests/s", report["capacity_requests_per_s"], "", None
    ratio = four["capacity_requests_per_s"] / one["capacity_requests_per_s"]
    yield "Four replicas over one, in requests/s", ratio, "at least 3.6", ratio >= 3.6


def conversations(tokenizer: str) -> Iterator[Row]:
    talk = "--users 48 --turns 5 --input-tokens 200 --output-tokens 20-40 --think-time 1s-3s --duration 40s"
    [stage] = bench(tokenizer, f"--replicas 4 {talk}", {"speed": 0.25})["stages"]
    hit, ideal = stage["cache"]["hit_share"], stage["cache"]["ideal_share"]
    requests = [replica["requests"] for replica in stage["replicas"]]
    busiest = max(requests) / fmean(requests)
    yield "Conversations, ideal share, %", 100 * ideal, "", None
    yield "Conversations, hit share, %", 100 * hit, "within 5 of the ideal", abs(hit - ideal) <= 0.05
    yield "The busiest replica's requests over its share", busiest, "at most 1.5", busiest <= 1.5


def sizing(tokenizer: str) -> Iterator[Row]:
    """Smaller fleets then run at the target, until one misses the SLO."""
    sized = bench(tokenizer, f"--search --target-rate {TARGET_RATE} --rate 4 {REQUESTS}")["sizing"]
    fewest = sized["replicas"]
    while fewest > 1 and bench(tokenizer, f"--replicas {fewest - 1} --rate {TARGET_RATE} {REQUESTS}")["passed"]:
        fewest -= 1
    yield "One replica, requests/s that arrive at random", sized["capacity_per_replica"], "", None
    yield f"Replicas for {TARGET_RATE} requests/s", sized["replicas"], "meets the SLO", sized["confirmed"]
    yield "The fewest that meet the SLO", fewest, "at most one fewer", sized["replicas"] - fewest <= 1


SCENARIOS = {scenario.__name__: scenario for scenario in (scaling, conversations, sizing)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", type=os.path.abspath, required=True, help="a folder with tokenizer.json")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    args = parser.parse_args()
    rows = (row for name in args.only for row in SCENARIOS[name](args.tokenizer))
    sys.exit(print_table(rows, "{:.3g}".format))


if __name__ == "__main__":
    main()
