"""The config of a matrix's winner, and the commands that serve it."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from txi_backend.config.reading import overlaid, read_file
from txi_backend.config.server import ServerConfig
from txi_backend.core.display import value_at
from txi_backend.measuring.compare.ranking import Ranking
from txi_backend.measuring.store.best_file import MATRIX_HEADING, TUNE_HEADING, replace_best, save_best
from txi_backend.measuring.store.folder import CONFIG
from txi_backend.measuring.store.results import Report, Sizing
from txi_backend.measuring.store.tune_result import BEST
from txi_backend.measuring.workloads.limits import BATCH_SIZE


def was_launched(report: Report) -> bool:
    return not (value_at(report.config, "server.url") or value_at(report.config, "server.name"))


def is_best(config: Path) -> bool:
    """Whether txi wrote this config for a winner, whatever the file is called now."""
    return _first_line(config).startswith((MATRIX_HEADING, TUNE_HEADING.rstrip()))


def save_winner(root: Path, ranking: Ranking) -> None:
    """Write the winner's config as best.yaml, with the limits that its load needed. A user's own file is left alone."""
    if os.path.lexists(root / BEST) and not _first_line(root / BEST).startswith(MATRIX_HEADING):
        return
    best = ranking.groups[0].best if ranking.groups else None
    if best and best.folder and was_launched(best.report) and (best.folder / CONFIG).is_file():
        config, chosen = read_file(best.folder / CONFIG), best.report.server.raised_limits
        if sizing := best.report.sizing:
            config = overlaid(config, fleet_settings(sizing, best.report))
        save_best(root, _heading(best.folder), config, chosen, open_inputs(best.report))
    else:
        replace_best(root, None)


def fleet_settings(sizing: Sizing, report: Report) -> dict[str, object]:
    """The settings, by dotted name, that turn the server of this report into the sized fleet, without its spares."""
    settings: dict[str, object] = {"server.replicas": sizing.replicas, "load.price_per_hour": sizing.cost_per_hour}
    if sizing.gpus and sizing.replicas != report.server.replicas:
        fleet = {"model": "any", "runtime": report.server.runtime or "auto", "replicas": sizing.replicas}
        sharing = ServerConfig.model_validate(fleet).replicas_on_host
        settings |= {"server.gpus": sizing.gpus // sizing.replicas * sharing, "server.device_ids": None}
    return settings


def config_of(run: Path) -> Path:
    """The matrix's best.yaml if it was written for this run, and otherwise the run's own config."""
    return run.parent / BEST if _first_line(run.parent / BEST) == _heading(run) else run / CONFIG


def commands(config: Path, report: Report, *, is_proven: bool = True, is_stressed: bool = True) -> dict[str, str]:
    """The commands that serve a run's set-up, by their purpose. A server that was already running has none.

    The checks that a tune's winner has yet to pass come first.
    """
    if not (config.is_file() and was_launched(report)):
        return {}
    options = shlex.join(["-c", str(config)])
    checks = {} if is_proven else {"First prove its SLO": f"txi bench {options}"}
    checks |= {} if is_stressed else {f"{'Then' if checks else 'First'} stress it": f"txi stress {options}"}
    purpose = "If it passes, export it" if checks else "Deploy it"
    return {**checks, purpose: f"txi export {options} --format compose", "Or start it here": f"txi up {options}"}


def open_inputs(report: Report) -> int:
    """The most inputs that the run had open at once, at its capacity if it has one."""
    stages = [stage for stage in report.stages if stage.load == report.capacity] or report.stages
    requests = max((stage.client.peak_in_flight or 0 for stage in stages), default=0)
    batch = 1 if report.server.job == "generate" else value_at(report.config, "workload.batch_size") or BATCH_SIZE
    return requests * int(batch)


def _heading(run: Path) -> bytes:
    return MATRIX_HEADING + os.fsencode(run.name) + b"\n"


def _first_line(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.readline(1024)
    return b""
