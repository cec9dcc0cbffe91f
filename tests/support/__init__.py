"""What several test folders share."""

import os
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import warm

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

TXI = [sys.executable, "-m", "txi_backend"]


def need(present, reason):
    """Skip a test whose engine or tool is missing. TXI_TEST_STRICT=1, as in CI, makes that a failure."""
    if not present:
        (pytest.fail if os.environ.get("TXI_TEST_STRICT") else pytest.skip)(reason)


def txi(*args, env=None, cwd=None, timeout=240):
    """Run the command as a user would. A None in `env` removes that variable.

    This skips the imports. A test of the start itself, or of signals, runs `TXI` with `subprocess`.
    """
    environ = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    done = warm.run([*TXI, *map(str, args)], environ, cwd, timeout)
    assert "Traceback (most recent call last)" not in done.stderr or "server log" in done.stderr, done.stderr
    return done


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return result


def command_of(process):
    """A listed process's arguments, or none if it has ended since."""
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def signal_all(processes, number):
    """One of them may end by itself, or with its parent, before its turn comes."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
