"""How a trial's stages are chosen: each one from the report so far, so that a trial can be resumed."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from txi_backend.config.run import RunConfig
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report


class Step(NamedTuple):
    """A stage to run."""

    load: StageLoad
    needed: int | None = None
    """How many more requests the SLO needs at a load that decides a search. It is None in a load's first stage."""
    held_s: float = 0.0
    """How long the stage must last to show that no queue grows."""


class Loads(Protocol):
    """A way to choose a trial's loads. It keeps no state and reads no clock."""

    def next_step(self, report: Report, run: RunConfig, spent_s: float = 0, left_s: float = inf) -> Step | None:
        """The next stage, or None at the end. The trial has measured for `spent_s`, and is cut off after `left_s`."""

    def conclude(self, report: Report, run: RunConfig) -> None:
        """Note in the report what its stages found."""

    def burst(self, report: Report, run: RunConfig) -> int:
        """How many requests the server must survive at once after the last stage. With 1, it must only answer."""


@dataclass(frozen=True)
class Sweep:
    """The loads that the config lists, each as often as it says."""

    def next_step(self, report: Report, run: RunConfig, spent_s: float = 0, left_s: float = inf) -> Step | None:
        loads = stage_loads(run.load, bool(run.workload.turns)) * run.load.repeats
        return next(map(Step, loads[len(report.stages) :]), None)

    def conclude(self, report: Report, run: RunConfig) -> None:
        pass

    def burst(self, report: Report, run: RunConfig) -> int:
        return 0
