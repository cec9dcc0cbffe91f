"""The `vllm` command. Flags that have no effect here are ignored."""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

from benchmarks.simulator.engine import OutOfMemoryError
from benchmarks.simulator.server import Server
from benchmarks.simulator.settings import Settings
from benchmarks.simulator.truth import truth


def _parser() -> argparse.ArgumentParser:
    """Flags that are not given stay out of the result, so that the defaults are those of `Settings` and `truth`."""
    parser = argparse.ArgumentParser("vllm", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version="simulated")
    parser.add_argument("command", choices=("serve", "truth"))
    parser.add_argument("model", nargs="?", default=Settings.model)
    for flag in ("--port", "--max-num-seqs", "--max-num-batched-tokens", "--max-model-len"):
        parser.add_argument(flag, type=int)
    for flag in ("--tensor-parallel-size", "--data-parallel-size", "--max-num-queued-reqs", "--shutdown-timeout"):
        parser.add_argument(flag, type=int)
    for flag in ("--served-model-name", "--quantization", "--kv-cache-dtype", "--input-tokens", "--output-tokens"):
        parser.add_argument(flag)
    for flag in ("--gpu-memory-utilization", "--kv-offloading-size"):
        parser.add_argument(flag, type=float)
    parser.add_argument("--attention-backend")
    parser.add_argument("--speculative-config", type=json.loads)
    parser.add_argument("--enable-expert-parallel", action="store_true")
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction)
    parser.add_argument("--enable-prompt-tokens-details", action="store_true")
    parser.add_argument("--concurrency", type=int, default=1)
    return parser


def _check_gpus(settings: Settings) -> None:
    needed = settings.tensor_parallel_size * settings.data_parallel_size
    masks = (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("HIP", "ROCR", "CUDA"))
    if (mask := next(filter(None, masks), None)) and needed > len(mask.split(",")):
        raise ValueError(f"World size ({needed}) is larger than the number of available GPUs")


def main() -> None:
    flags = vars(_parser().parse_known_args()[0])
    command = flags.pop("command")
    load = {name: flags.pop(name) for name in ("concurrency", "input_tokens", "output_tokens") if name in flags}
    if launches := os.environ.get("SIMULATOR_LAUNCHES"):
        with Path(launches).open("a") as file:
            print(json.dumps(sys.argv[1:]), file=file)
    try:
        if command == "truth":
            print(json.dumps(truth(**load, settings=Settings(**flags))))
        else:
            _check_gpus(settings := Settings(**flags))
            asyncio.run(Server(settings).run())
    except OutOfMemoryError:
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    except ValueError as error:
        sys.exit(f"ValueError: {error}")
