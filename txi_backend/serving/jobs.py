"""Makes a function call in a job of a runtime that `submits`, and shows here what it reports there."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from txi_backend.core.types import Reporter
from txi_backend.serving.cleanup.sweep import sweep
from txi_backend.serving.launch import Launch, Work
from txi_backend.serving.lease import new_lease
from txi_backend.serving.lifecycle import started
from txi_backend.serving.runtimes import open_runtime


def call_in_job(
    call: partial[Any],
    launches: Sequence[Launch],
    reporter: Reporter,
    stop: threading.Event,
    callbacks: Mapping[str, Callable[..., None]],
    *,
    expected_s: float | None = None,
    is_one_of_several: bool = False,
) -> Any:
    """Return `call(reporter=..., **callbacks)` from a job that has room for each of these fetched launches.

    The call, its result and the callbacks' arguments are pickled, and the callbacks run here. When `stop` is set, the
    call gets a SIGTERM; unless it then returns, the result is None. The job never outlives this function.
    """
    largest = max(launches, key=lambda launch: (launch.gpu_count, launch.replicas))
    work = Work(call, tuple(callbacks), expected_s, is_one_of_several=is_one_of_several)
    runtime = open_runtime(largest.runtime)
    assert runtime
    sweep([runtime], reporter)
    known = dict.fromkeys(notice for launch in launches for notice in launch.warnings)
    for notice in known:  # The user should not wait in the queue to read these.
        reporter.warn(notice)
    without_repeats = replace(reporter, warn=lambda notice: None if notice in known else reporter.warn(notice))
    with started(runtime, replace(largest, work=work), new_lease(largest, None), ()) as (job, _):
        return job.result(without_repeats, callbacks, stop)
