"""`benchmark` and `benchmark_matrix`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from txi_backend.api.report import Report
from txi_backend.api.serve import LOGGING, Server, as_config
from txi_backend.config.loading import load_config, sections_of
from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError
from txi_backend.running.listed_dataset import with_dataset_file
from txi_backend.running.matrix import run_matrix
from txi_backend.running.variants import expand, tolerance_for


def benchmark(
    server: Server | ServerConfig | str | os.PathLike[str],
    *,
    api_key: str | None = None,
    out: str | os.PathLike[str] | None = None,
    slo: str | Sequence[str] = (),
    **settings: Any,
) -> Report:
    """Measure a server from `serve`, one at a URL, or one launched for this call from a config or a model's name.

    `settings` are the keys of a config's `workload` and `load` sections, `preset` and `label`; `dataset` may be a list.
    Without `out`, nothing stays on disk. A bad result is returned, with `passed` false; a server that fails raises
    `LaunchError`.
    """
    ready = server._ready if isinstance(server, Server) else None
    config = ready.config if ready else as_config(server, api_key)
    limits = {} if slo == () else {"slo": slo if isinstance(slo, str) else list(slo)}
    with with_dataset_file(settings, out) as settings:
        variants = expand({"server": config, **sections_of(settings), **limits})
        [trial] = run_matrix(variants, out, LOGGING, kept=out is not None, ready=ready)
    if trial.error:
        trial.error.report = Report.of(trial.report)
        raise trial.error
    return Report.of(trial.report)


def benchmark_matrix(
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    verify: bool = False,
    tolerance: float | str | None = None,
) -> list[Report]:
    """Run a config file, or the same sections as a dict, and return one report per variant.

    A variant that fails has its diagnosis in `error`. Without `out`, nothing stays on disk. With `verify`, each
    report's `verification` says whether its answers are those of the first variant.
    """
    if resume and out is None:
        raise InputError("resume needs `out`, the folder of the earlier attempt")
    variants = expand(dict(config)) if isinstance(config, Mapping) else expand(*load_config(Path(config)))
    share = tolerance_for(variants, verify, tolerance)
    trials = run_matrix(variants, out, LOGGING, resume=resume, kept=out is not None, tolerance=share)
    return [Report.of(trial.report) for trial in trials]
