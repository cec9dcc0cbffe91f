"""Performs a tune: feeds the runner one set-up after another, and saves the best so far after each."""

import hashlib
import json
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

from txi_backend.api.serve import LOGGING, as_config
from txi_backend.config.base import parse_duration
from txi_backend.config.given import read_tolerance
from txi_backend.config.loading import LoadedConfig, sections_of
from txi_backend.config.saving import fingerprint
from txi_backend.config.server import ServerConfig
from txi_backend.core.files import locked
from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.reports.html import write_tune_page
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.tune_result import Goal, TuneResult, load_tune, save_tune
from txi_backend.running.jobs import fetch_for, in_job, is_submitted, shared_folder
from txi_backend.running.listed_dataset import with_dataset_file
from txi_backend.serving.launch import Launch
from txi_backend.tuning import progress
from txi_backend.tuning.candidates import Candidates
from txi_backend.tuning.clock import Clock, Stopped
from txi_backend.tuning.folder import earlier_folder, new_folder
from txi_backend.tuning.tuner import Tuner

BUDGET = "30m"
_JOB_SPARE_S, _EXIT_S = 120, 1


@dataclass(frozen=True)
class TuneOptions:
    """The options that `txi tune` has beyond those of `txi bench`, as the user gave them."""

    budget: float | str = BUDGET
    max_launches: int | None = None
    objective: Goal = "throughput"
    exact: bool = False
    tolerance: float | str | None = None
    resume: bool = False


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
    options = TuneOptions(budget, max_launches, objective, exact, tolerance, resume)
    with with_dataset_file(settings, out) as settings:
        config = LoadedConfig({"server": given, **sections_of(settings), **limits, "matrix": axes})
        result = run_tune(config, options, out, reporter=LOGGING, kept=out is not None)
    if result.signal and result.signal != signal.SIGINT:  # The results are saved, and the process was told to end.
        signal.raise_signal(result.signal)
    return result


def run_tune(
    config: LoadedConfig,
    options: TuneOptions,
    out: str | os.PathLike[str] | None,
    *,
    reporter: Reporter,
    kept: bool = True,
    began: float | None = None,
) -> TuneResult:
    """Do the whole tune. After a signal, it still saves and returns the best so far.

    The budget counts from `began`, a time of `time.monotonic`, or else from now.
    """
    clock, tolerance = Clock(_checked_budget(options), began), read_tolerance(options.tolerance)
    candidates = _plan_in_time(config, options, clock)
    result = _new_result(candidates, options, tolerance)
    submitted, folder = is_submitted(candidates.baseline.variant.run), Path(out) if out else None
    with ExitStack() as stack:
        if not (folder or kept):
            temporary = tempfile.TemporaryDirectory(prefix="txi-", dir=shared_folder() if submitted else None)
            folder = Path(stack.enter_context(temporary))
        earlier = earlier_folder(folder, str(result.fingerprint)) if options.resume else None
        root = earlier or new_folder(folder, result.model)
        stack.enter_context(
            locked(root, busy=InputError(f"another txi is still writing {root}; wait for it, or stop it first"))
        )
        if earlier:
            files.check_replaceable(root / files.PAGE)
            result = load_tune(root)
        result.budget_s, result.ended_by, result.signal = clock.budget_s, None, None
        result.folder = str(root) if kept else None
        save_tune(root, result)
        if files.is_empty(root / files.RECORDS):
            (root / files.RECORDS).unlink()  # It marked the folder as taken, which tune.json does now.
        progress.announce(result, candidates, reporter)
        if not submitted:
            _search(candidates, options, result, root, clock, reporter)
            return result
        call = partial(_search_in_job, config, options, result, root.resolve())
        in_job(call, _fetch_all(candidates, reporter), reporter, {}, clock.budget_s + _JOB_SPARE_S)
        return load_tune(root)


def _plan_in_time(config: LoadedConfig, options: TuneOptions, clock: Clock) -> Candidates:
    """Plan the candidates within the budget, since that reads the dataset and asks the Hub."""
    with suppress(Stopped), clock.listening():
        clock.arm(clock.budget_s - clock.elapsed_s - min(_EXIT_S, clock.budget_s / 10))
        return Candidates(config, exact=options.exact)
    if clock.signal:
        signal.raise_signal(clock.signal)
    raise TxiError(
        f"the budget of {progress.minutes(clock.budget_s)} ended while the dataset and the model were being read, so "
        "nothing was launched or changed; raise --budget"
    )


def _search(
    candidates: Candidates, options: TuneOptions, result: TuneResult, root: Path, clock: Clock, reporter: Reporter
) -> None:
    with clock.listening():
        Tuner(candidates, result, root, clock, reporter, options.max_launches, read_tolerance(options.tolerance)).run()
        if result.folder:
            write_tune_page(root, load_tune(root))  # As saved, it holds no secret.


def _search_in_job(
    config: LoadedConfig, options: TuneOptions, result: TuneResult, root: Path, *, reporter: Reporter
) -> None:
    """The budget starts when the job does, and the candidates are planned again for the node's own GPUs."""
    clock = Clock(_checked_budget(options))
    _search(_plan_in_time(config, options, clock), options, result, root, clock, reporter)


def _fetch_all(candidates: Candidates, reporter: Reporter) -> list[Launch]:
    """Fetch for every large choice, since a job runs offline. A rival that cannot be fetched fails in its trial."""
    baseline, *rivals = candidates.large
    launches = [fetch_for(baseline.variant, reporter)[1]]
    for rival in rivals:
        try:
            launches.append(fetch_for(rival.variant, reporter)[1])
        except TxiError as error:
            reporter.say(str(error))
    return launches


def _checked_budget(options: TuneOptions) -> float:
    if options.objective not in get_args(Goal):
        raise InputError(f"the objective is {options.objective!r}; use {', '.join(get_args(Goal))}")
    if options.max_launches is not None and options.max_launches < 1:
        raise InputError(f"max_launches is {options.max_launches}; a tune needs at least one launch")
    if not 0 < (seconds := parse_duration(options.budget)) < 1e8:
        raise InputError(f"the budget is {options.budget}; give the time that the tune may take, such as 30m")
    return seconds


def _new_result(candidates: Candidates, options: TuneOptions, tolerance: float) -> TuneResult:
    baseline = candidates.baseline
    run, unit = baseline.variant.run, "tokens/s" if baseline.launch.model.job == "generate" else "inputs/s"
    if options.objective == "cost" and not run.load.price_per_hour:
        raise InputError("--objective cost needs the hardware's price; add --price-per-hour")
    if options.objective == "energy" and not baseline.launch.placement.gpus:
        raise InputError("--objective energy needs the power readings of a GPU on this machine; use throughput")
    score_unit = {
        "throughput": f"{unit} per GPU" if baseline.gpus else unit,
        "cost": "million tokens per unit of price",
        "energy": "tokens/J",
    }
    asked = [fingerprint(run), mask_tree(candidates.varied), options.objective, options.exact, tolerance]
    return TuneResult(
        model=run.server.model_name,
        slo=run.slo,
        objective=options.objective,
        throughput_unit=unit,
        score_unit=score_unit[options.objective],
        fingerprint=hashlib.sha256(json.dumps(asked, sort_keys=True, default=str).encode()).hexdigest()[:16],
    )
