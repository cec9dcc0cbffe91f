"""`tune`."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from txi_backend.api.serve import LOGGING, as_config
from txi_backend.config.loading import LoadedConfig, sections_of
from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError
from txi_backend.measuring.store.tune_result import Goal, TuneResult
from txi_backend.running.listed_dataset import with_dataset_file
from txi_backend.tuning.run import BUDGET, TuneOptions, run_tune


def tune(
    server: ServerConfig | str | os.PathLike[str],
    *,
    slo: str | Sequence[str] = (),
    budget: float | str = BUDGET,
    max_launches: int | None = None,
    objective: Goal = "throughput",
    exact: bool = False,
    tolerance: float | str | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    parallel: int | None = None,
    **settings: Any,
) -> TuneResult:
    """Find the best set-up for a model's name or a `ServerConfig`, as `txi tune` does.

    `settings` are the keys of a config's `workload` and `load` sections, and `vary` lists candidates by dotted name.
    Without `out`, nothing stays on disk. On Ctrl-C it returns the best so far.
    """
    if resume and out is None:
        raise InputError("resume needs `out`, the folder of the earlier attempt")
    given = as_config(server).model_dump(exclude_unset=True)
    limits = {"slo": slo if isinstance(slo, str) else list(slo)} if slo else {}
    axes = {key: list(values) if isinstance(values, tuple | range) else values for key, values in (vary or {}).items()}
    options = TuneOptions(budget, max_launches, objective, exact, tolerance, resume, parallel)
    with with_dataset_file(settings, out) as settings:
        config = LoadedConfig({"server": given, **sections_of(settings), **limits, "matrix": axes})
        result = run_tune(config, options, out, reporter=LOGGING, kept=out is not None)
    if result.signal and result.signal != signal.SIGINT:  # The results are saved, and the process was told to end.
        signal.raise_signal(result.signal)
    return result
