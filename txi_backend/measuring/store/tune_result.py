"""The schema of tune.json, format 1. As in report.json, fields may be added with defaults, and none is removed."""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from txi_backend.core.files import write_atomically
from txi_backend.core.own_files import is_tune
from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import FORMAT, Bottleneck, Sizing
from txi_backend.measuring.store.stress_result import StressResult
from txi_backend.measuring.store.upgrade import upgrade_tune, upgraded

TUNE = "tune.json"
BEST = "best.yaml"

Goal = Literal["throughput", "cost", "energy"]
Outcome = Literal["measured", "pruned", "crashed", "rejected"]
"""A pruned set-up was never measured, and a rejected one did less work, or had other or unchecked answers."""


class Setup(Struct):
    """A set-up with its figures at its capacity. They are None where no load was shown to meet the SLO."""

    settings: dict[str, Any] = {}
    """What it changes from the user's config, by dotted name. Settings that the tune left alone are not listed."""
    capacity: StageLoad | None = None
    throughput: float | None = None
    """Output tokens per second for a generator, and otherwise inputs per second, over all its GPUs."""
    gpus: int = 0
    score: float | None = None
    """The figure that the tune raises, in `TuneResult.score_unit`. Higher is better for every objective."""
    limited_by: Bottleneck | None = None
    folder: str | None = None
    """Its run folder, relative to the folder of tune.json."""
    shown: bool = False
    """Whether its capacity was held for long enough, and for enough requests, to show that the SLO holds."""
    missed_at: StageLoad | None = None
    """The next load above its capacity that was tried and did not hold. The true capacity lies between the two."""
    context_tokens: int | None = None
    """The longest request that it takes, if that is known."""
    answers: str | None = None
    """The verdict on its answers against the reference's: `same`, `close` or `different`.

    It is `unchecked` if they needed a check that could not be made, and None if they needed none.
    """
    agreement: float | None = None


class TuneTrial(Setup):
    outcome: Outcome = "measured"
    reason: str = ""
    """Why it was pruned or rejected, how it crashed, or what its measurement showed. It is a whole sentence."""
    why: str = ""
    """Why it was tried."""
    confirms: bool = False
    """Whether this is one of the fresh launches that compare the winner with the baseline at the end."""
    dropped: bool = False
    """Whether its search was ended early because it could not win. Its figures are then those of the best load seen."""
    extends: bool = False
    """Whether it launched the winner once more, only to hold its capacity for long enough."""
    retried: bool = False
    """Whether it is set aside, so that the set-up is tried again: its failure or rejection was none of its doing."""
    number: int = 0
    """Its place in the tune, from 1."""
    seconds: float = 0.0
    is_reference: bool = False
    """Whether the others' answers are compared with this one's."""
    cut_short: bool = False
    """Whether a deadline or a signal ended it. A resume tries it again."""
    engine: str | None = None
    resolved: dict[str, Any] = {}
    """What txi chose for its launch, as the settings that best.yaml needs to launch it again."""
    crash: Literal["start", "memory", "kv_cache", "busy_gpu", "unknown", "load"] | None = None
    """`load` if it died or hung after its start. Otherwise why it did not start, where `start` blames its settings."""
    ceiling: float | None = None
    """The highest score that its measurements leave possible."""
    slo_use: float | None = msgspec.field(default=None, name="strain")
    """At the lowest load that missed the SLO, the worst value as a share of its limit."""
    tightest_metric: str | None = msgspec.field(default=None, name="strained")
    """The metric of that limit."""
    in_flight: int = 0
    """The most inputs that were open at its capacity."""
    burst_error: str | None = None
    """How a request failed when its whole capacity came at once, if one did."""
    estimate: float | None = None
    """The likely score at the SLO's limit, from the loads measured near it. The search compares set-ups by it."""
    requests_per_s: float | None = None
    """At its capacity."""
    repeats: bool = False
    """Whether it launched a finalist again, to tell it from its rivals and to find its full capacity."""
    alone: bool = True
    """Whether no other trial ran beside it."""
    started_s: float | None = None
    """When it was launched, in seconds from the start of the tune."""
    fetch_s: float = 0.0
    """The part of `seconds` that pulls and downloads took."""
    startup_s: float = 0.0
    """The part that its server's start took."""
    pool_share: float = 1.0
    """The share of the tune's GPUs that replicas of this set-up can fill."""
    target_gpus: int = 0
    """With a target, the GPUs that it would need with this set-up."""
    longest_prompt_s: float | None = None
    """About how long a prompt of its whole context would take, at the pace of the workload's own."""
    ms_per_token: list[tuple[float, float]] = []
    """Each load that was measured, with the mean latency of its requests per output token."""
    accepted_length: float | None = None
    """With speculation, the tokens that one step gave on average."""


class Gain(Struct):
    """The best score over the baseline's, less one: 0.25 is 25% more. `low` and `high` bound its 95% interval.

    The interval comes from the spread between fresh launches, so it takes two of each side.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Contribution(Struct):
    """One step on the way from the baseline to the winner. The gains of the steps multiply."""

    settings: dict[str, Any]
    """The settings that this step changed. None stands for a setting that went back to its default."""
    gain: float | None
    """From the search's launches, so without an interval. None if the default has no figure to compare with."""


class TuneResult(Struct):
    """What `txi tune` found."""

    format: int = FORMAT
    model: str = ""
    slo: list[str] = []
    objective: Goal = "throughput"
    throughput_unit: str = "tokens/s"
    score_unit: str = "tokens/s"
    best: Setup | None = None
    """It equals `baseline` if the default is as good, and is None if no set-up met the SLO."""
    baseline: Setup | None = None
    gain: Gain = msgspec.field(default_factory=Gain)
    verdict: str = ""
    """The result in a sentence or two."""
    confirmed: bool = False
    """Whether fresh, alternating launches show that `best` beats `baseline`."""
    contributions: list[Contribution] = []
    sizing: Sizing | None = None
    """With `target_rate` or `target_users`, the replicas of `best` that the target needs. best.yaml has them."""
    stress: StressResult | None = None
    """The winner's short stress test. None if the budget had no room for one."""
    stressed: dict[str, Any] | None = None
    """The settings of the set-up that it tested."""
    trials: list[TuneTrial] = []
    """In the order in which they were considered."""
    untried: list[dict[str, Any]] = []
    """The changes that the search had yet to try when it ended."""
    launches: int = 0
    budget_s: float | None = None
    elapsed_s: float = 0.0
    ended_by: Literal["search", "budget", "launches", "interrupt"] | None = None
    """`search` if nothing promising was left to try. It is None while the tune runs, and after it was killed."""
    signal: int | None = None
    """The number of the signal that interrupted it."""
    warnings: list[Notice] = []
    folder: str | None = None
    fingerprint: str | None = None
    """A hash of the config and the candidates, by which `--resume` recognizes its own folder."""

    @property
    def passed(self) -> bool:
        """Whether `txi tune` would exit 0: the winner met the SLO, and neither its fleet nor its stress test failed."""
        if self.sizing and self.sizing.fell_short:
            return False
        return bool(self.best and self.best.shown and not (self.stress and self.stress.failed))

    def to_dict(self) -> dict[str, Any]:
        """The contents of tune.json."""
        return dict(mask_tree(msgspec.to_builtins(self)))


def telling(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that tell a set-up from others. A checkpoint's commit and served name only go with it."""
    implied = ("server.revision", "server.served_name") if "server.model" in settings else ()
    return {key: value for key, value in settings.items() if key not in implied}


def save_tune(folder: Path, result: TuneResult) -> None:
    write_atomically(folder / TUNE, msgspec.json.format(msgspec.json.encode(result.to_dict())), b"\n")


def load_tune(folder: Path) -> TuneResult:
    try:
        result = upgraded((folder / TUNE).read_bytes(), TuneResult, upgrade_tune)
    except OSError as error:
        raise InputError(
            f"cannot read {folder / TUNE}: {error.strerror}; give a folder that `txi tune` wrote"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{folder / TUNE} is not what `txi tune` wrote ({error}); copy it again") from None
    if not is_tune(folder / TUNE):
        raise InputError(f"{folder / TUNE} is not what `txi tune` wrote; give another folder")
    return result
