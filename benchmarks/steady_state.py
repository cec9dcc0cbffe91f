"""Checks the figures of `txi bench` against a simulated engine that batches, and whose true figures are known.

    python -m benchmarks.steady_state [--only SCENARIO...]    # from the checkout, on an idle machine

Prints a Markdown table, and exits 1 if a figure misses its target. The timings are not those of a real engine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import tools
from benchmarks.simulator.rig import make_rig, path_with_simulator
from benchmarks.simulator.truth import truth

LENGTHS = {"equal": ("1024", "128"), "varied": ("800-1200", "100-156")}
THROUGHPUT_TOLERANCE = 0.05
TTFT_TOLERANCE, TTFT_TOLERANCE_MS = 0.3, 50
DEADLINE_S = 900


@dataclass(frozen=True)
class Row:
    figure: str
    true: float | None
    measured: float | None
    target: str = ""
    met: bool | None = None
    """None for a figure that is only shown."""


class RunFailedError(Exception):
    pass


def bench(rig: list[str], lengths: str, *options: str) -> tuple[dict[str, Any], float]:
    """The report of a run that launches the simulator, and the command's seconds."""
    input_tokens, output_tokens = LENGTHS[lengths]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "txi_backend", "bench", *rig, "--json", "--out", f"{folder}/run", *options]
        command += ["--input-tokens", input_tokens, "--output-tokens", output_tokens]
        environment = os.environ | {"PATH": path_with_simulator()}
        started = time.monotonic()
        try:
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=DEADLINE_S)
        except subprocess.TimeoutExpired:
            raise RunFailedError(f"txi bench did not end in {DEADLINE_S} s") from None
        seconds = time.monotonic() - started
    report = json.loads(done.stdout or "{}")
    if not report.get("stages"):
        raise RunFailedError(f"txi bench measured nothing:\n{done.stderr[-3000:]}")
    for stage in (report, *report["stages"]) if done.returncode else ():
        for warning in stage["warnings"]:
            print(warning["message"], file=sys.stderr)
    return report | {"exit_code": done.returncode}, seconds


def near(figure: str, true: float, measured: float | None, share: float, or_ms: float = 0) -> Row:
    target = f"Within {share:.0%}" + (f" or {or_ms} ms" if or_ms else "")
    return Row(
        figure, true, measured, target, measured is not None and abs(measured - true) <= max(share * true, or_ms)
    )


def exit_code(report: dict[str, Any]) -> Row:
    return Row("Exit code", None, report["exit_code"], "0", report["exit_code"] == 0)


def fixed(rig: list[str], lengths: str, concurrency: int) -> Iterator[Row]:
    true = truth(concurrency, *LENGTHS[lengths])
    report, seconds = bench(rig, lengths, "--concurrency", str(concurrency))
    [stage] = report["stages"]
    rate = "output_tokens_per_s"
    yield near("Output tokens/s", true[rate], stage["throughput"][rate], THROUGHPUT_TOLERANCE)
    for percentile in ("p50", "p95"):
        values = f"TTFT {percentile}, ms", true["ttft_ms"][percentile], (stage["ttft_ms"] or {}).get(percentile)
        # With equal lengths the slots keep the phases that they started with, so the tail has no single true value.
        judged = percentile == "p50" or lengths == "varied"
        yield near(*values, TTFT_TOLERANCE, TTFT_TOLERANCE_MS) if judged else Row(*values)
    yield Row("Seconds", None, seconds)
    yield exit_code(report)


SCENARIOS = {
    f"{lengths}_{concurrency}": partial(fixed, lengths=lengths, concurrency=concurrency)
    for lengths in LENGTHS
    for concurrency in (64, 256)
}


def markdown(scenario: str, row: Row) -> str:
    true, measured = ("" if value is None else f"{value:,.0f}" for value in (row.true, row.measured))
    error = f"{row.measured / row.true - 1:+.1%}" if row.true and row.measured is not None else ""
    result = {True: "Met", False: "**Missed**", None: ""}[row.met]
    return f"| {' | '.join([scenario, row.figure, true, measured, error, row.target, result])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", type=Path, help="a folder with tokenizer.json (default: download)")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    args = parser.parse_args()
    try:
        tokenizer = args.tokenizer or tools.tokenizer()
    except tools.UnavailableError as error:
        sys.exit(str(error))
    missed = False
    print("| Scenario | Figure | True | txi | Error | Target | Result |\n|---|---|--:|--:|--:|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        rig = make_rig(Path(folder), tokenizer)
        for name in args.only:
            try:
                rows = list(SCENARIOS[name](rig))
            except RunFailedError as error:
                print(error, file=sys.stderr)
                rows = [Row("A report", None, None, met=False)]
            missed |= any(row.met is False for row in rows)
            print("\n".join(markdown(name, row) for row in rows), flush=True)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
