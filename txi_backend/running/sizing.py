"""Sizes a fleet for a target from a trial's capacity and, where the host has the GPUs, runs it at that target."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import Any

from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.deadline import Deadline, Stopped
from txi_backend.core.display import counted
from txi_backend.core.types import Reporter
from txi_backend.core.warning_table import Effect
from txi_backend.errors import InputError
from txi_backend.measuring.checks.backlog import hold_s
from txi_backend.measuring.load.stages import DECIDING_S, most_needed
from txi_backend.measuring.sizing import after_a_miss, size_for
from txi_backend.measuring.steps import Sweep
from txi_backend.measuring.store.folder import RECORDS
from txi_backend.measuring.store.results import Report, Sizing
from txi_backend.running.runner import run_trial
from txi_backend.running.testbed import Servers
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.serving.devices.request import read_request

FLEETS = "sizing"
"""The folder, inside a trial's own, that holds the runs of its fleets."""
_MOST_FLEETS = 3
_GPU_RELEASE_S = 15
_SPARE_REQUESTS = 1.5
"""Random arrivals may be fewer than their rate."""


def size_fleet(
    trial: Trial,
    servers: Servers,
    deadline: Deadline,
    reporter: Reporter,
    *,
    confirm: bool = True,
    device_ids: Sequence[str] = (),
) -> Sizing | None:
    """Size for the target of a trial that has found its capacity, and save that in its report.

    To `confirm` it, that fleet runs at the target, and gets one more replica if it misses the SLO. It may take the GPUs
    in `device_ids`; without them, those that the config names, or else any that are idle.
    """
    report, load = trial.report, trial.run.load
    if not (report.complete and report.capacity and report.capacity_requests_per_s):
        if report.complete and (load.target_rate or load.target_users):
            reporter.say("No fleet is sized for the target, since no load was shown to meet the SLO.")
        return None
    measured = {"replicas": report.server.replicas, "gpus": report.server.gpus or 0}
    if not (sizing := size_for(load, report.capacity, report.capacity_requests_per_s, **measured)):
        return None
    sizing.is_upper_bound = any(notice.effect is Effect.LOWER_BOUND for notice in report.warnings)
    trial.save_sizing(sizing)
    if not confirm:
        return sizing
    for _ in range(_MOST_FLEETS):
        try:
            variant = _fleet(trial, sizing, servers, deadline, device_ids)
        except InputError as error:
            sizing.unconfirmed_because = f"That fleet was not run, since {error}"
            break
        reporter.say(f"Confirming {counted(sizing.replicas, 'replica')} at {sizing.target:g} {sizing.unit}")
        fleet = _open_trial(trial, variant, sizing.replicas)
        run_trial(fleet, Sweep(), servers, deadline, reporter)
        if not _missed(fleet.report):
            sizing.confirmed, sizing.unconfirmed_because = fleet.report.passed, _doubt(fleet)
            sizing.crashed = fleet.error is not None
            sizing.folder = f"{FLEETS}/{fleet.folder.name}" if fleet.folder else None
            break
        trial.save_sizing(sizing := after_a_miss(sizing))
    else:
        sizing.unconfirmed_because = f"txi gave up after {_MOST_FLEETS} fleets. Their runs say what limited them."
    trial.save_sizing(sizing)
    return sizing


def _fleet(trial: Trial, sizing: Sizing, servers: Servers, deadline: Deadline, device_ids: Sequence[str]) -> Variant:
    """The variant that runs this fleet at the target. Raises `InputError` with the reason if it cannot run here."""
    run, measured = trial.run, trial.report.server.replicas
    variant = replace(trial.variant, settings={"server.replicas": sizing.replicas}, run=_at_target(trial, sizing))
    if sizing.replicas == measured and not device_ids:
        return variant
    if not isinstance(server := run.server, ServerConfig):
        whole = ", and counts all that is behind its URL as one replica" * bool(server.url)
        raise InputError(f"txi did not launch this server{whole}.")
    if servers.given:
        raise InputError("this server stays as it is. Confirm it with that many replicas.")
    if not sizing.gpus:
        raise InputError("each replica needs as many cores as were measured.")
    if trial.report.server.on_this_host is False:
        raise InputError("txi cannot tell how many GPUs are free there. Confirm it with --replicas.")
    request = read_request(server)
    named = device_ids or next((ask.ids for ask in (request.device_ids, request.gpus) if ask and ask.ids), ())
    if request.render_nodes and not device_ids:
        raise InputError("the config names its devices. Confirm it with --replicas.")
    if (have := len(named or servers.testbed.gpus(server))) < sizing.gpus:
        raise InputError(
            f"it takes {counted(sizing.gpus, 'GPU')}, and {'txi was given' if named else 'this host has'} {have}."
        )
    gpus = {"gpus": None if named else sizing.gpus, "device_ids": ",".join(named[: sizing.gpus]) or None}
    server = server.model_copy(update={"replicas": sizing.replicas, **gpus})
    variant = replace(variant, run=variant.run.model_copy(update={"server": server}))
    servers.close()
    patience = deadline.within(_GPU_RELEASE_S)  # A driver may take a moment to free the last server's memory.
    while error := servers.testbed.plan([variant])[0].error:
        if isinstance(error, InputError) or patience.passed:
            raise InputError(f"it cannot start now: {' '.join(str(error).split())}")
        with suppress(Stopped):
            servers.testbed.sleep(1, deadline)
    return variant


def _at_target(trial: Trial, sizing: Sizing) -> RunConfig:
    """The run with the target as its only load, for as long as it takes to show the SLO."""
    report, load, workload = trial.report, trial.run.load, trial.run.workload
    assert report.capacity and report.capacity_requests_per_s
    at: dict[str, Any] = {"concurrency": None, "rate": None, "users": load.target_users and [load.target_users]}
    if load.target_rate:
        # A rate of conversations brings as many requests as they have turns.
        held = report.judged()[report.capacity][-1]
        shares = held.client.turn_shares
        at["rate"] = [float(f"{load.target_rate * (shares[0] if shares else 1):.4g}")]
        if workload.dataset:  # Otherwise the stage ends with its rows, before a queue can show.
            latency_s = held.latency_ms.mean / 1000 if held.latency_ms else 0
            enough_s = _SPARE_REQUESTS * most_needed(trial.run.objectives) / load.target_rate
            at["duration"] = ceil(max(hold_s(at["rate"][0], latency_s), min(enough_s, DECIDING_S)))
    if workload.seed is not None:  # A server that stays up has the search's prompts in its cache.
        workload = workload.model_copy(update={"seed": workload.seed + 1})
    unset = ("search", "search_by", "target_rate", "target_users", "requests", "duration", "stop_at", "until_stable")
    given = load.model_dump(exclude_unset=True, exclude={*unset, "repeats", "burst"})
    load = type(load).model_validate(given | at | {"price_per_hour": sizing.cost_per_hour})
    return trial.run.model_copy(update={"load": load, "workload": workload})


def _open_trial(trial: Trial, variant: Variant, replicas: int) -> Trial:
    if not trial.folder:
        return Trial(variant, None)
    name = f"replicas-{replicas}"
    names = itertools.chain([name], (f"{name}-{again}" for again in itertools.count(2)))
    folder = next(path for name in names if not (path := trial.folder / FLEETS / name).exists())
    folder.mkdir(parents=True)
    (folder / RECORDS).touch()
    return Trial(variant, folder, kept=bool(trial.report.folder))


def _missed(report: Report) -> bool:
    """Whether the fleet was too small. A run that the client held back, or that broke off, does not show that."""
    if not report.complete or any(stage.limited_by == "client" for stage in report.stages):
        return False
    overloaded = any(stage.errors.keys() & {"overloaded", "timeout"} for stage in report.stages if not stage.valid)
    return overloaded or (report.valid and report.slo_met is False)


def _doubt(fleet: Trial) -> str | None:
    if fleet.report.passed:
        return None
    if fleet.error:
        return f"That fleet failed: {str(fleet.report.error).splitlines()[0]}"
    if fleet.stopped:
        return "The time ran out before that fleet had shown it."
    if fleet.report.valid:
        return "That fleet kept the limits, but with too few requests to prove the SLO."
    return "That fleet's run gave no valid figures; its warnings say why."
