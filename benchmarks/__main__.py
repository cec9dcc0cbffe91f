"""Repeats every measurement of docs/development.md, as `make benchmark` does. Use an idle machine.

A part that this machine cannot run is skipped, with the reason. Exits 1 if a part fails, or if none could run.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import docker
from benchmarks import tools


def conversations(args: argparse.Namespace) -> list[str | Path]:
    metronome, cores = tools.metronome(), sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise tools.UnavailableError("it needs one core for the server and another for the client")
    options = ["--metronome", metronome, "--tokenizer", args.tokenizer or tools.tokenizer()]
    return [*options, "--cores", str(cores[0]), str(cores[-1])]


def client(args: argparse.Namespace) -> list[str | Path]:
    options = conversations(args)  # Both parts need metronome, a tokenizer and two cores.
    if not args.no_peer:
        try:
            options += ["--vllm-rs", args.vllm_rs or tools.rust_client()]
        except tools.UnavailableError as error:
            print(f"vLLM's Rust client cannot be installed ({error}); --vllm-rs PATH names a copy.")
    if "--vllm-rs" not in options:
        print("The figures of vLLM's Rust client, and the ratios to them, are left out.")
    return options


def steady_state(args: argparse.Namespace) -> list[str | Path]:
    return ["--tokenizer", args.tokenizer or tools.tokenizer()]


def search(args: argparse.Namespace) -> list[str | Path]:
    return steady_state(args)


def _need_haproxy() -> None:
    if not shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin"):
        raise tools.UnavailableError("HAProxy is not installed")


def replicas(args: argparse.Namespace) -> list[str | Path]:
    _need_haproxy()
    return steady_state(args)


def router(args: argparse.Namespace) -> list[str | Path]:
    _need_haproxy()
    return conversations(args)


def lifecycle(_: argparse.Namespace) -> list[str | Path]:
    try:
        docker.from_env(timeout=10).ping()
    except (docker.errors.DockerException, OSError):
        raise tools.UnavailableError("no Docker engine answers; start one, or set DOCKER_HOST") from None
    return []


PARTS = {part.__name__: part for part in (client, conversations, steady_state, search, replicas, router, lifecycle)}
"""Each prepares the module of its name, and returns that module's options."""


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="With --part, other options go to that part, such as --only SCENARIO.",
        allow_abbrev=False,
    )
    parser.add_argument("--part", choices=PARTS, help="run only this part")
    parser.add_argument("--tokenizer", type=os.path.abspath, help="a folder with tokenizer.json (default: download)")
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument("--vllm-rs", type=os.path.abspath, help="vLLM's Rust client (default: download)")
    peer.add_argument("--no-peer", action="store_true", help="measure txi alone")
    args, others = parser.parse_known_args()
    if others and not args.part:
        parser.error(f"{' '.join(others)} needs --part, which says whose option it is")
    codes = []
    for name in [args.part] if args.part else PARTS:
        print(f"\n## {name}\n", flush=True)
        try:
            options = PARTS[name](args)
        except tools.UnavailableError as error:
            print(f"Skipped: {error}.")
            continue
        sys.stdout.flush()
        command = [sys.executable, "-m", f"benchmarks.{name}", *options, *others]
        codes.append(subprocess.run(command, cwd=tools.HERE.parent).returncode)
    sys.exit(1 if any(codes) or not codes else 0)


if __name__ == "__main__":
    main()
