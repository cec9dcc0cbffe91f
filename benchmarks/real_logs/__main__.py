"""Imports known traffic from real logs and from a real engine's metrics, and says how far the result is from it.

`logs VENV` needs a virtual environment with litellm[proxy], opentelemetry-sdk, opentelemetry-exporter-otlp-proto-common
and opentelemetry-instrumentation-openai-v2. It sends conversations through both to the simulator, imports each log, and
replays it on a new simulator. `metrics URL` needs Prometheus, and an idle engine to which it may send load.
Exits 1 if a figure is further off than its limit.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.real_logs.record import prometheus, record, simulator
from txi_backend import import_traffic

LOGS = ("litellm-payloads.jsonl", "litellm-spend-logs.jsonl", "otel-otlp.jsonl", "otel-console.json")
Figures = dict[str, float]


def bench(out: Path, *arguments: object) -> list[dict]:
    """The records of a run."""
    command = [sys.executable, "-m", "txi_backend", "bench", "--out", out, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return [json.loads(line) for line in (out / "requests.jsonl").read_text().splitlines()]


def figures(calls: list) -> Figures:
    """Of calls, each with its time and its input, output and cached tokens."""
    times, inputs, outputs, cached = zip(*calls, strict=True)
    rate, hits = (len(times) - 1) / (max(times) - min(times)), sum(filter(None, cached)) / sum(inputs)
    return {"input": fmean(inputs), "output": fmean(outputs), "rate": rate, "hits": hits}


def sent(records: list[dict]) -> Figures:
    return figures(
        [[r[name] for name in ("sent_s", "input_tokens", "output_tokens", "cached_tokens")] for r in records]
    )


def compare(name: str, found: Figures, truth: Figures, limit: float) -> bool:
    """Shares are compared in points, and the rest in percent."""
    errors = {key: found[key] - truth[key] if key == "hits" else found[key] / truth[key] - 1 for key in truth}
    print(f"{name:42}", *(f"{key} {found[key]:8.3f} ({error:+.1%})" for key, error in errors.items()), flush=True)
    return all(abs(error) <= limit for error in errors.values())


def imported(source: object, out: Path, **options: object) -> Figures:
    traffic = import_traffic(source, out, **options)
    lengths = {"input": traffic.input_tokens.mean, "output": traffic.output_tokens.mean}
    return lengths | {"rate": traffic.rate.mean, "hits": traffic.ideal_share or 0}


def logs(folder: Path, venv: Path, seconds: float) -> list[bool]:
    """The simulator's cache evicts nothing here, so its hits are the ideal ones, less their rounding to its blocks."""
    record(venv, folder, seconds)
    return check_logs(folder)


def check_logs(folder: Path) -> list[bool]:
    truth = figures(json.loads((folder / "sent.json").read_text()))
    passed = [compare("sent", truth, truth, 0)]
    for name in LOGS:
        out = folder / f"{name}.imported"
        passed.append(compare(f"{name}, imported", imported(folder / name, out), truth, 0.05))
        with simulator(folder) as url:
            records = bench(out / "run", "-c", out / "config.yaml", "--url", url)
        passed.append(compare(f"{name}, replayed", sent(records), truth, 0.05))
    return passed


def metrics(folder: Path, url: str, seconds: float, rate: float) -> list[bool]:
    """Both imports cover the middle of a steady load, and are compared with the whole of it."""
    lengths = "--input-tokens", "150-260", "--output-tokens", "4-12", "--shared-prefix-tokens", 128
    load = "--rate", rate, "--arrival", "constant", "--requests", round(rate * (seconds + 20))
    bench(folder / "warm-up", "--url", url, *lengths, "--concurrency", 2, "--requests", 6)
    with prometheus(url, folder) as server, ThreadPoolExecutor() as pool:
        records = pool.submit(bench, folder / "run", "--url", url, *lengths, *load)
        time.sleep(15)
        found = {"watched": imported(url, folder / "watched", duration=seconds)}
        found["Prometheus"] = imported(server, folder / "prometheus-import", duration=seconds)
        truth = sent(records.result())
    if not truth["hits"]:  # The engine's replies do not count them.
        del truth["hits"]
    return [compare("sent", truth, truth, 0), *(compare(name, each, truth, 0.1) for name, each in found.items())]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.real_logs", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long traffic is sent (default: 60)")
    parts = parser.add_subparsers(required=True)
    (part := parts.add_parser("logs")).set_defaults(check=logs)
    part.add_argument("venv", type=Path)
    (part := parts.add_parser("metrics")).set_defaults(check=metrics)
    part.add_argument("url")
    part.add_argument(
        "--rate", type=float, default=1, help="requests per second that the engine can serve (default: 1)"
    )
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not all(options.pop("check")(Path(folder), **options)))


if __name__ == "__main__":
    main()
