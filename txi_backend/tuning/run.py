"""A tune from start to end: checks its options, plans its candidates, opens its folder, and hands it to the tuner."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

from txi_backend.config.base import parse_duration
from txi_backend.config.given import read_tolerance
from txi_backend.config.loading import LoadedConfig
from txi_backend.config.saving import fingerprint
from txi_backend.core.deadline import Stopped, stoppable
from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.reports.html import write_tune_page
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.tune_result import TUNE, Goal, TuneResult, load_tune, save_tune, telling
from txi_backend.running.folder import drop_marker, open_folder
from txi_backend.running.jobs import in_job, is_submitted
from txi_backend.running.live import LIVE
from txi_backend.running.server_groups import fetch_for
from txi_backend.running.testbed import Testbed
from txi_backend.serving.launch import Launch
from txi_backend.tuning import wording
from txi_backend.tuning.budget import Budget
from txi_backend.tuning.folder import check_unused
from txi_backend.tuning.ordering import Ordering, Predict
from txi_backend.tuning.planner import Planner
from txi_backend.tuning.scheduler import Scheduler
from txi_backend.tuning.space import SearchSpace
from txi_backend.tuning.space_builder import SpaceBuilder
from txi_backend.tuning.state import Limits, TuneState
from txi_backend.tuning.tuner import tune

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
    parallel: int | None = None


def run_tune(
    config: LoadedConfig,
    options: TuneOptions,
    out: str | os.PathLike[str] | None,
    *,
    reporter: Reporter,
    kept: bool = True,
    began: float | None = None,
    testbed: Testbed = LIVE,
    ordering: Callable[[SearchSpace, Predict], Ordering] = Ordering,
) -> TuneResult:
    """Do the whole tune. After a signal, it still saves and returns the best so far.

    The budget counts from `began`, a time of the testbed's clock, or else from now. A benchmark may give another
    `ordering` of the launches.
    """
    budget, tolerance = Budget(_checked_budget(options), testbed.now, began), read_tolerance(options.tolerance)
    builder = _plan_in_time(config, options, testbed, budget)
    planner = builder.planner
    result = _new_result(planner, options, tolerance)
    submitted, folder = is_submitted(planner.baseline.variant.run), Path(out) if out else None
    # A folder that holds no tune yet gets a new one, so that a job may always pass --resume.
    resume = options.resume and (not folder or (folder / TUNE).exists())
    if folder and not resume:
        check_unused(folder)
    is_own = partial(_holds_tune, result.fingerprint)
    name = f"tune-{Path(result.model).name}"
    with open_folder(folder, name, {}, resume=is_own if resume else None, kept=kept, shared=submitted) as root:
        if resume:
            if not is_own(root):
                raise InputError(f"{root} holds a tune of another config; repeat the same command, or drop --resume")
            files.check_replaceable(root / files.PAGE)
            result = load_tune(root)
        result.budget_s, result.ended_by, result.signal = budget.seconds, None, None
        result.folder = str(root) if kept else None
        result.warnings = list(builder.warnings)
        save_tune(root, result)
        drop_marker(root)
        _announce(result, builder, reporter)
        if not submitted:
            _search(builder, options, result, root, budget, reporter, ordering)
            return result
        call = partial(_search_in_job, config, options, result, root.resolve())
        in_job(call, _fetch_all(builder, reporter), reporter, {}, budget.seconds + _JOB_SPARE_S)
        return load_tune(root)


def _holds_tune(fingerprint: str | None, folder: Path) -> bool:
    return load_tune(folder).fingerprint == fingerprint


def _plan_in_time(config: LoadedConfig, options: TuneOptions, testbed: Testbed, budget: Budget) -> SpaceBuilder:
    """Plan the candidates within the budget, since that reads the dataset and asks the Hub."""
    deadline = budget.deadline.within(budget.deadline.left_s - min(_EXIT_S, budget.seconds / 10))
    with suppress(Stopped):
        return stoppable(
            lambda: SpaceBuilder(Planner(config, testbed, exact=options.exact)), deadline.watching(Reporter())
        )
    raise TxiError(
        f"the budget of {wording.minutes(budget.seconds)} ended while the dataset and the model were being read, so "
        "nothing was launched or changed; raise --budget"
    )


def _announce(result: TuneResult, builder: SpaceBuilder, reporter: Reporter) -> None:
    """Say what may change, and what may be downloaded or pulled, before any of it is."""
    place = f", into {result.folder}" if result.folder else ""
    verb = f"Going on after trial {result.trials[-1].number}, tuning" if result.trials else "Tuning"
    reporter.say(f"{verb} {result.model} for {result.objective} within {wording.minutes(result.budget_s or 0)}{place}")
    for line in builder.planner.baseline.launch.notes:
        if not (builder.planner.pool.ids and line.startswith("It takes ")):  # The pool has a line of its own.
            reporter.say(line)
    keys = (key for option in builder.space.options() for key in telling(option.settings))
    names = ", ".join(dict.fromkeys(key.rpartition(".")[2] for key in keys))
    reporter.say(f"It may change: {names}." if names else "Every setting is fixed, so only the default is measured.")
    for line in builder.notes:
        reporter.say(line)
    for notice in builder.warnings:
        reporter.warn(notice)
    fetched = "; ".join(dict.fromkeys(words for each in builder.downloads.values() for words in each))
    reporter.say(f"It may download, within the budget: {fetched}." if fetched else "Nothing needs to be downloaded.")


def _search(
    builder: SpaceBuilder,
    options: TuneOptions,
    result: TuneResult,
    root: Path,
    budget: Budget,
    reporter: Reporter,
    ordering: Callable[[SearchSpace, Predict], Ordering],
) -> None:
    with budget.listening():
        reporter.say(builder.planner.pool.trials_at_once(options.parallel)[1])
        limits = Limits(read_tolerance(options.tolerance), options.max_launches, options.parallel)
        state = TuneState(builder, result, root, budget, reporter, limits)
        tune(state, Scheduler(state, ordering(state.space, state.predictions.score)))
        if result.folder and builder.planner.testbed.keeps_runs:
            write_tune_page(root, load_tune(root))  # As saved, it holds no secret.


def _search_in_job(
    config: LoadedConfig, options: TuneOptions, result: TuneResult, root: Path, *, reporter: Reporter
) -> None:
    """The budget starts when the job does, and the candidates are planned again for the node's own GPUs."""
    budget = Budget(_checked_budget(options), LIVE.now)
    _search(_plan_in_time(config, options, LIVE, budget), options, result, root, budget, reporter, Ordering)


def _fetch_all(builder: SpaceBuilder, reporter: Reporter) -> list[Launch]:
    """Fetch for every engine and checkpoint, since a job runs offline. What cannot be fetched fails there."""
    baseline, rivals = builder.planner.baseline, builder.plans.values()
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
    if options.parallel is not None and options.parallel < 1:
        raise InputError(f"parallel is {options.parallel}; give the most trials that may run at once, such as 4")
    if not 0 < (seconds := parse_duration(options.budget)) < 1e8:
        raise InputError(f"the budget is {options.budget}; give the time that the tune may take, such as 30m")
    return seconds


def _new_result(planner: Planner, options: TuneOptions, tolerance: float) -> TuneResult:
    baseline = planner.baseline
    run, unit = planner.asked.run, "tokens/s" if baseline.launch.model.job == "generate" else "inputs/s"
    if options.objective == "cost" and not run.load.price_per_hour:
        raise InputError("--objective cost needs the hardware's price; add --price-per-hour")
    if options.objective == "energy" and not baseline.launch.placement.gpus:
        raise InputError("--objective energy needs the power readings of a GPU on this machine; use throughput")
    score_unit = {
        "throughput": f"{unit} per GPU" if baseline.gpus else unit,
        "cost": "million tokens per unit of price",
        "energy": "tokens/J",
    }
    asked = [fingerprint(run), mask_tree(planner.varied), options.objective, options.exact, tolerance]
    return TuneResult(
        model=run.server.model_name,
        slo=run.slo,
        objective=options.objective,
        throughput_unit=unit,
        score_unit=score_unit[options.objective],
        fingerprint=hashlib.sha256(json.dumps(asked, sort_keys=True, default=str).encode()).hexdigest()[:16],
    )
