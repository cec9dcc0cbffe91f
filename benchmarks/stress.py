"""Checks `txi stress` on the simulator: `python -m benchmarks.stress healthy|faults|memory --tokenizer FOLDER`.

`healthy` counts the seeded runs in which every scenario passes, `faults` plants each fault, and `memory` follows txi's
own memory through a soak. The load is light, so that several runs can share a machine.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.simulator.rig import make_rig, path_with_simulator
from txi_backend.core.concurrency import map_in_threads

LOAD = ("--output-tokens", "12-20", "--slo", "ttft.p95<1s,tpot.p95<150ms")
FAULTS: list[tuple[str, dict[str, float], bool]] = [
    *(("context", {name: 1}, False) for name in ("refuses_long", "cuts_long", "takes_too_long")),
    *(("context", {name: 1}, False) for name in ("crashes_on_long", "hangs_on_long")),
    *(("context", {name: 1}, False) for name in ("crashes_on_two_long", "turns_long_away")),
    *(("spike", {name: 8}, False) for name in ("stays_slow", "recovers_late", "crashes_in_spike", "cuts_in_spike")),
    *(("cancel", {name: 1}, False) for name in ("ignores_hang_ups", "leaks_slots", "keeps_blocks")),
    ("cancel", {"ignores_hang_ups": 1, "caps_replies": 200}, False),
    ("cancel", {"caps_replies": 200}, True),
    *(("cancel", {name: 1, "no_metrics": 1}, False) for name in ("ignores_hang_ups", "leaks_slots")),
    ("cancel", {"no_metrics": 1}, True),
    *(("cancel", {name: size}, True) for name, size in (("caps_connections", 64), ("caps_unstreamed", 100))),
    *(("cancel", {name: size}, True) for name, size in (("notices_late", 4), ("caps_connections", 16))),
    *(("cancel", {name: size}, False) for name, size in (("gateway_leaks_slots", 16), ("breaks_for_good", 40))),
    *(("cancel", {name: 1}, False) for name in ("ignores_unstreamed", "ignores_queued")),
    ("cancel", {"ignores_unstreamed": 1, "no_metrics": 1}, False),
    *(("soak", {name: 40_000}, False) for name in ("leaks_memory", "child_leaks_memory")),
    ("soak", {"fills_cache": 40_000}, True),
    ("soak", {"leaks_in_steps": 40_000_000}, False),
    ("soak", {"leaks_blocks": 16}, False),
    ("soak", {"slows_down": 0.002}, False),
    ("soak", {"tail_grows": 0.01}, False),
    ("soak", {"hangs": 100}, False),
    *(("drain", {name: 1}, False) for name in ("cuts_at_stop", "ends_early_at_stop", "ignores_sigterm")),
    *(("drain", {name: 1}, False) for name in ("drops_unstreamed_at_stop", "drops_queued_at_stop")),
    ("failover", {"fails_with_peer": 1}, False),
]
"""Each scenario, with what is planted and whether the scenario should pass."""


def stress(
    tokenizer: Path, options: Sequence[str], faults: dict[str, float], watch: Callable[[int], None] | None = None
) -> dict[str, Any]:
    """The JSON of one `txi stress`. `watch` is called with its process id several times a second."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        rig = make_rig(Path(folder), tokenizer, gpus=2)
        for file in Path(folder).glob("host/sys/class/kfd/kfd/topology/nodes/*/properties"):  # GPUs of its own.
            own = f"domain {random.randrange(1, 60_000)}", f"unique_id {random.randrange(10**9)}"
            file.write_text(file.read_text().replace("domain 0", own[0]).replace("unique_id ", own[1]))
        profile = json.dumps({"speed": 0.2, "startup_s": 0, "faults": faults})
        command = [sys.executable, "-m", "txi_backend", "stress", *rig, *LOAD, *options, "--json"]
        with subprocess.Popen(
            [*command, "--out", f"{folder}/out"],
            env=os.environ | {"PATH": path_with_simulator(), "SIMULATOR_PROFILE": profile},
            stdout=output,
            stderr=subprocess.DEVNULL,
        ) as process:
            while watch and process.poll() is None:
                watch(process.pid)
                time.sleep(0.25)
        output.seek(0)
        return dict(json.load(output))


def healthy(tokenizer: Path, runs: int, parallel: int) -> bool:
    def run(seed: int) -> bool:
        load = ("--rate", "3") if seed % 2 else ("--concurrency", "2")
        began = time.monotonic()
        result = stress(tokenizer, ["--replicas", "2", "--seed", str(seed), *load], {})
        others = [f"{each['name']}: {each['evidence']}" for each in result["scenarios"] if not each["passed"]]
        print(f"seed {seed}, {' '.join(load)}, {time.monotonic() - began:.0f} s:", *others or ["passed"], flush=True)
        return not others

    passed = sum(map_in_threads(run, range(runs), parallel))
    print(f"All six scenarios passed in {passed} of {runs} runs.")
    return passed >= 0.95 * runs


def planted(tokenizer: Path, parallel: int, only: Sequence[str]) -> bool:
    def run(case: tuple[str, dict[str, float], bool]) -> bool:
        name, faults, passes = case
        options = ["--only", name, "--concurrency", "4", "--replicas", str(1 + (name in ("drain", "failover")))]
        options += ["--set", "server.max_batch_size=8"] * ("drops_queued_at_stop" in faults)
        [found] = stress(tokenizer, options, faults)["scenarios"]
        print("right" if found["passed"] is passes else "WRONG", name, faults, found["evidence"], flush=True)
        return found["passed"] is passes

    return all(map_in_threads(run, [case for case in FAULTS if not only or case[0] in only], parallel))


def memory(tokenizer: Path, duration: str) -> bool:
    began, peaks = time.monotonic(), dict[int, int]()

    def watch(pid: int) -> None:
        minute = int(time.monotonic() - began) // 60
        if minute not in peaks and peaks:
            print(f"minute {minute - 1}: at most {peaks[max(peaks)] / 2**20:.1f} MiB", flush=True)
        with suppress(psutil.Error):
            peaks[minute] = max(psutil.Process(pid).memory_info().rss, peaks.get(minute, 0))

    result = stress(tokenizer, ["--only", "soak", "--duration", duration, "--concurrency", "4"], {}, watch)
    print(f"last minute, with the report: at most {peaks[max(peaks)] / 2**20:.1f} MiB")
    print(result["summary"], result["scenarios"][0]["evidence"])
    return bool(result["passed"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("healthy", "faults", "memory"))
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with tokenizer.json")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--parallel", type=int, default=5)
    parser.add_argument("--only", nargs="*", default=(), help="the scenarios whose faults are planted")
    parser.add_argument("--duration", default="1h")
    args = parser.parse_args()
    parts = {
        "healthy": lambda: healthy(args.tokenizer, args.runs, args.parallel),
        "faults": lambda: planted(args.tokenizer, args.parallel, args.only),
        "memory": lambda: memory(args.tokenizer, args.duration),
    }
    sys.exit(not parts[args.part]())
