"""How near does `txi bench --search` come to the simulator's true capacity, and how long does it take?

    python -m benchmarks --part search [--only CASE...] [--txi PROGRAM]

Prints a Markdown table, and exits 1 if a capacity is off by more than 10%. The time is that of the whole command.
The simulator runs slowly here, so that a busy machine keeps up. Its timings are not a real engine's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from bisect import bisect_left
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.simulator.rig import make_rig, path_with_simulator
from benchmarks.simulator.settings import Profile, Settings
from benchmarks.simulator.truth import truth
from benchmarks.tools import DEADLINE_S

TXI = [sys.executable, "-m", "txi_backend"]


class Case(NamedTuple):
    input_tokens: str
    output_tokens: str
    metric: str
    limit_ms: int
    """At p95."""
    profile: dict[str, Any]


CASES = {
    "decode": Case("200-300", "100-156", "tpot", 35, {"speed": 0.25}),
    "prefill": Case("3000-4000", "200-256", "tpot", 40, {"speed": 0.5}),
    "batch_limit": Case("800-1200", "100-156", "ttft", 600, {"speed": 0.3, "default_max_num_seqs": 24}),
}


def true_capacity(case: Case) -> int:
    settings = Settings(profile=Profile(**case.profile))

    def misses(count: int) -> bool:
        figures = truth(count, case.input_tokens, case.output_tokens, settings)
        return figures[f"{case.metric}_ms"]["p95"] >= case.limit_ms

    return bisect_left(range(1, 128), True, key=misses)


def on_simulator(txi: list[str], tokenizer: str, profile: dict[str, Any], options: str, gpus: int = 1) -> Any:
    """The report of `txi bench` with these options."""
    with tempfile.TemporaryDirectory() as folder:
        rig = make_rig(Path(folder), Path(tokenizer), gpus=gpus)
        environment = os.environ | {"PATH": path_with_simulator(), "SIMULATOR_PROFILE": json.dumps(profile)}
        command = [*txi, "bench", *rig, "--json", "--out", f"{folder}/run", *options.split()]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=DEADLINE_S)
    if done.returncode > 1 or not done.stdout:
        sys.exit(f"txi bench failed:\n{done.stderr[-3000:]}")
    report = json.loads(done.stdout)
    for warning in report["warnings"]:  # Such as that a busy machine held the client back.
        print(f"{options}: {warning['message']}", file=sys.stderr)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", type=os.path.abspath, required=True, help="a folder with tokenizer.json")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--txi", help="another txi to measure, such as an earlier release")
    args = parser.parse_args()
    print("| Case | True capacity | Found | Seconds | Concurrency of each stage |\n|---|---|---|---|---|")
    missed = False
    for name in args.only:
        case, began = CASES[name], time.monotonic()
        lengths = f"--input-tokens {case.input_tokens} --output-tokens {case.output_tokens}"
        options = f"--search --slo {case.metric}.p95<{case.limit_ms}ms {lengths}"
        report = on_simulator([args.txi] if args.txi else TXI, args.tokenizer, case.profile, options)
        seconds, found = time.monotonic() - began, (report["capacity"] or {}).get("concurrency", 0)
        loads = " ".join(str(stage["load"]["concurrency"]) + "*" * (not stage["valid"]) for stage in report["stages"])
        print(f"| {name} | {(true := true_capacity(case))} | {found} | {seconds:.0f} | {loads} |", flush=True)
        missed |= abs(found / true - 1) > 0.1
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
