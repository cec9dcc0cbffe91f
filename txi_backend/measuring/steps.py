"""How a trial's stages are chosen: each one from the report so far, so that a trial can be resumed."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from txi_backend.config.run import RunConfig
from txi_backend.measuring.load.schedule import ENDLESS
from txi_backend.measuring.load.stages import search_length, stage_loads
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report


class Step(NamedTuple):
    """A stage to run."""

    load: StageLoad
    needed: int | None = None
    """How many more requests the SLO needs at a load that decides a search. It is None in a load's first stage."""
    held_s: float = 0.0
    """How long the stage must last to show that no queue grows."""
    brief: bool = False
    """In a search, measure as little as gives a first idea: about 2.3 request latencies in all, unless at a rate."""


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


def stage_seconds(step: Step, run: RunConfig, latency_s: float, requests_per_s: float) -> tuple[float, float]:
    """About how long a steady stage of a search measures, and how long it takes in all, on a server at this pace.

    Its opening and its closing each take a request's latency, and so does a wait for the last requests.
    """
    length = search_length(run.load, step.load, latency_s, step.needed, step.held_s, brief=step.brief)
    measured_s = min(length.until_s or inf, length.at_most / requests_per_s)
    if length.needed < ENDLESS:
        enough_s = min(length.enough / requests_per_s, length.enough_s)
        measured_s = min(max(length.needed / requests_per_s, length.least_s, enough_s), measured_s)
    measured_s = max(measured_s, length.at_least / requests_per_s)
    return measured_s, measured_s + latency_s * (4 if step.load.rate else 3 if run.workload.no_stream else 2)
