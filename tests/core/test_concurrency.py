"""The one helper that runs calls in threads."""

import subprocess
import sys
import threading

import pytest

from txi_backend.core.concurrency import in_threads, map_in_threads


def test_results_keep_their_order_and_no_more_threads_run_than_allowed():
    together = threading.Barrier(3, timeout=30)

    def call(item):
        together.wait()
        return item, threading.get_ident()

    items, threads = zip(*map_in_threads(call, range(12), 3), strict=True)
    assert items == tuple(range(12)) and len(set(threads)) == 3


def test_a_call_that_fails_does_not_end_its_thread():
    first, second = in_threads(lambda index: ["only"][index], [1, 0], 1)
    assert isinstance(first.exception(30), IndexError) and second.result(30) == "only"


def test_a_failure_cancels_the_calls_that_have_not_begun():
    begun, release = {}, threading.Event()

    def call(item):
        begun[item] = threading.current_thread()
        if item == 0:
            raise ValueError("the first")
        release.wait(30)

    with pytest.raises(ValueError, match="the first"):
        map_in_threads(call, range(50), 1)
    release.set()
    begun[0].join(30)
    assert begun.keys() <= {0, 1}


def test_a_call_that_hangs_does_not_keep_a_failed_program_from_exiting():
    script = (
        "import time; from txi_backend.core.concurrency import map_in_threads\n"
        "map_in_threads(lambda seconds: time.sleep(seconds or 0.2) or 1 / seconds, [0, 600], 2)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "ZeroDivisionError" in done.stderr
