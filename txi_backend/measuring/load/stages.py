"""Which stages a run has, how each is measured, and when it has measured enough. Nothing here reads a clock."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from math import ceil, sqrt
from typing import NamedTuple

from msgspec import UNSET

from txi_backend.config.run import DEFAULT_CONCURRENCIES, LoadConfig
from txi_backend.config.slo import Objective
from txi_backend.measuring.checks.backlog import hold_s
from txi_backend.measuring.checks.sample_size import DEFAULT_S
from txi_backend.measuring.load.schedule import ENDLESS, Phase, Progress
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Method

EVIDENCE_S = 60.0
"""After this long, a stage goes on only if it can get the requests that an SLO needs, and may still meet it."""
DECIDING_S = 900.0
"""How long a load is measured at most to get those requests."""
OPENING_S = 120.0
_LONGEST_THINKING_S = 1800.0
WARMING_S, _MOST_WARMING, _WARM_IN_A_ROW = 15.0, 60, 12
STABLE_LIMIT_S = 300.0
STABLE_WITHIN = 0.05
_DATASET_S, _RATE_S = 6.0, 10.0
_FAILURES_IN_A_ROW = 20
_BRIEF_REQUESTS, _BRIEF_RATE_S = 16, 20.0


class StageLength(NamedTuple):
    """How much a stage measures. The first three are as in `StageSpec`.

    The stage ends sooner once it has `needed` requests and has run for `least_s`, and either has `enough` requests or
    has run for `enough_s`.
    """

    at_least: int
    at_most: int
    until_s: float
    needed: int = ENDLESS
    least_s: float = 1.0
    enough: int = 0
    enough_s: float = DEFAULT_S


class Reading(NamedTuple):
    """Running totals at one moment of a stage."""

    time_s: float = 0.0
    done: int = 0
    latency_s: float = 0.0


def stage_loads(load: LoadConfig, conversations: bool = False) -> list[StageLoad]:
    """Every number of users with every concurrency and every rate."""
    usual = [None] if load.rate or load.replay or load.users else DEFAULT_CONCURRENCIES
    users: list[int | None] = [*load.users] if load.users else [None]
    rates: list[float | None] = [*load.rate] if load.rate else [None]
    of_conversations = True if conversations and load.rate else UNSET
    return [
        StageLoad(cap, rate, alive, of_conversations, load.replay or UNSET)
        for alive in users
        for cap in load.concurrency or usual
        for rate in rates
    ]


def method(load: LoadConfig) -> Method:
    """How stages are measured. A trace, a plain count of requests and `warmup: 0` all count every request."""
    counted = load.requests and not (load.duration or load.until_stable or load.search)
    at_once = None in (load.concurrency or ()) and not (load.rate or load.search)
    return "burst" if load.burst or load.replay or load.warmup == 0 or counted or at_once else "steady"


def stage_length(
    load: LoadConfig,
    stage: StageLoad,
    rows: int | None,
    objectives: Sequence[Objective] = (),
    latency_s: float = 0.0,
    turns: int = 1,
) -> StageLength:
    """How much an ordinary stage measures.

    `rows` is the size of the dataset, if there is one, and `turns` is the usual length of a conversation.
    """
    wave = 1 if stage.rate or load.replay else stage.users or stage.concurrency or load.requests or 1
    least = 1 if stage.users else wave  # A user may think for longer than the stage lasts.
    most = load.requests or ENDLESS
    if load.until_stable:
        return StageLength(min(least, most), most, load.duration or STABLE_LIMIT_S)
    if load.requests and load.duration and load.stop_at == "both":
        return StageLength(load.requests, ENDLESS, load.duration)
    if load.duration:
        return StageLength(min(least, most), most, load.duration)
    if load.requests or load.replay:
        most = load.requests or rows or ENDLESS
        return StageLength(most, most, 0.0)
    least_s = _RATE_S if stage.rate else _DATASET_S if rows else 1.0
    most = max(rows, wave) if rows else ENDLESS
    if stage.rate and objectives:
        least_s = hold_s(stage.rate, latency_s)
    return StageLength(least, most, DECIDING_S, max(most_needed(objectives), turns), least_s, max(100, 4 * wave))


def search_length(
    load: LoadConfig,
    stage: StageLoad,
    latency_s: float,
    needed: int | None,
    held_s: float = 0.0,
    *,
    brief: bool = False,
) -> StageLength:
    """How much a stage of a search measures.

    The first stage at a load is short, and has no `needed`. At a load that decides the search, `needed` is how many
    more requests it takes to judge the SLO, and `held_s` is how long a rate must last to show that it holds. A
    `brief` stage measures only a part of the requests that are open at once, since a steady load has them out of phase.
    """
    given = stage_length(load, stage, None)
    if not held_s and (load.requests or load.until_stable or (load.duration and needed is None)):
        return given
    # At a rate, it takes several times a request's latency for a growing backlog to show.
    wave = ceil(3 * stage.rate * latency_s) if stage.rate else stage.users or given.at_least
    if brief and method(load) == "steady" and not stage.rate:
        count = max(min(wave, _BRIEF_REQUESTS), wave // 4, 2)
        return StageLength(1, ENDLESS, EVIDENCE_S, count, 1.0)
    if needed is None:
        # A few random arrivals may all come apart, and so say nothing of their rate.
        fewest = min(_BRIEF_REQUESTS, ceil(_BRIEF_RATE_S * stage.rate)) if stage.rate else 0
        count = max(4, fewest, 3 * wave // 2)
        return StageLength(given.at_least, ENDLESS, EVIDENCE_S, count, 2.0 if stage.rate else 1.0)
    least_s = max(load.duration or (_RATE_S if stage.rate else 1.0), held_s)
    enough = 0 if load.duration else max(100, 3 * wave)
    return StageLength(given.at_least, ENDLESS, max(DECIDING_S, least_s), max(needed, 1), least_s, enough)


def most_needed(objectives: Sequence[Objective]) -> int:
    return max((objective.requests_needed for objective in objectives), default=1)


def is_warm(paces_s: Sequence[float]) -> bool:
    """Whether a warm-up may end. `paces_s` holds the time per chunk of each of its requests."""
    latest = paces_s[-_WARM_IN_A_ROW:]
    return len(paces_s) >= _MOST_WARMING or (len(latest) == _WARM_IN_A_ROW and max(latest) <= 2 * min(paces_s) + 0.002)


class StopRule:
    """Follows one stage's progress, and says which phase it should be in.

    `searched` are the objectives whose limits the load counts against. `latency_s` is how long a successful request
    took before this stage, and `think_s` is a user's mean wait, for which the opening must allow.
    """

    def __init__(
        self,
        length: StageLength,
        load: LoadConfig,
        wave: int,
        searched: Sequence[Objective] = (),
        latency_s: float = 0,
        think_s: float = 0,
    ) -> None:
        self._opening_s = OPENING_S + min(4 * think_s, _LONGEST_THINKING_S)
        self._patience_s = max(1, 3 * latency_s)
        self.length, self._load, self._wave, self._searched = length, load, wave, searched
        self.settled = False if load.until_stable else None
        self.measured_s = 0.0
        self.is_swamped = False
        """Whether a search met a rate that is far too high. Each second more of it would take several to work off."""
        self._opened_s: float | None = None
        self._readings: list[Reading] = []
        self._last_success = 0.0, Progress()

    def phase(self, progress: Progress, elapsed_s: float) -> Phase:
        if progress.ready_for is Phase.DRAINING or self.is_swamped or self._only_fails(progress, elapsed_s):
            return Phase.DRAINING
        mostly_late = self._load.search and progress.late >= max(_BRIEF_REQUESTS, progress.open / 2)
        if not progress.measured:
            return Phase.MEASURING if elapsed_s > self._opening_s or mostly_late else progress.ready_for
        if mostly_late and self._is_hopeless(progress, min(progress.late, progress.measured)):
            self.is_swamped = progress.measured >= min(_BRIEF_REQUESTS, self.length.needed)
        if self._opened_s is None:
            self._opened_s = elapsed_s
        self.measured_s = elapsed_s - self._opened_s
        if self.settled is False:
            self._readings.append(Reading(self.measured_s, progress.done - progress.failed, progress.latency_us / 1e6))
            self.settled = is_stable(self._readings, self._wave)
        overtime = self.length.needed < ENDLESS and self.measured_s >= max(EVIDENCE_S, self.length.least_s)
        hopeless = (self._load.search or overtime) and self._is_hopeless(progress)
        out_of_reach = overtime and progress.measured * self.length.until_s < self.length.needed * self.measured_s
        over = self.settled or self.is_swamped or self._has_enough(progress) or hopeless or out_of_reach
        return Phase.CLOSING if over else Phase.MEASURING

    def _has_enough(self, progress: Progress) -> bool:
        length = self.length
        enough = length.enough * (3 if self._load.search and self._is_too_close(progress) else 1)
        # Failed requests are no evidence for a latency limit.
        shown = progress.measured - progress.failed >= length.needed or progress.measured >= 2 * length.needed
        long_enough = progress.measured >= enough or self.measured_s >= length.enough_s
        return shown and long_enough and self.measured_s >= length.least_s

    def _counts(self, progress: Progress) -> list[tuple[int, float]]:
        """Per objective, the requests over its limit and the share of them that it allows."""
        return list(zip(progress.over, map(_allowed_share, self._searched), strict=False))

    def _is_too_close(self, progress: Progress) -> bool:
        """Whether the number of requests over a limit is so near what is allowed that chance could decide."""
        n = progress.judged
        return any(
            over and abs(over - share * n) < 2 * sqrt(n * share * (1 - share)) for over, share in self._counts(progress)
        )

    def _is_hopeless(self, progress: Progress, late: int = 0) -> bool:
        """Whether a stage misses a limit by far, even if all but the `late` of its other requests stay within it."""
        requests = max(progress.measured, most_needed(self._searched))
        counts = self._counts(progress)
        missed = any(over + late > min(3 * share, (1 + share) / 2) * requests for over, share in counts)
        failing = progress.failed > max(_FAILURES_IN_A_ROW, 3 * self._load.max_error_rate * progress.done)
        return missed or (self._load.search and failing)

    def _only_fails(self, progress: Progress, elapsed_s: float) -> bool:
        """Whether nothing has succeeded for so long, and so much has failed, that the stage cannot be valid."""
        since_s, then = self._last_success
        if progress.done - progress.failed > then.done - then.failed:
            self._last_success = elapsed_s, Progress(done=progress.done, failed=progress.failed)
            return False
        failed, silent_s = progress.failed - then.failed, elapsed_s - since_s
        # Failures come back sooner than successes, so what is open or still to be sent counts as a success.
        total = max(progress.done + self._wave, self.length.at_least, self._load.requests or 0)
        too_many = progress.failed > self._load.max_error_rate * total
        hung = failed >= max(self._wave, 3) and silent_s > self._load.request_timeout
        return hung or (too_many and failed >= _FAILURES_IN_A_ROW and silent_s >= self._patience_s)


def _allowed_share(objective: Objective) -> float:
    """The share of requests that may exceed the limit. A limit on the mean is given up only when most do."""
    statistic = objective.statistic or "max"
    return {"max": 0.0, "mean": 0.8}[statistic] if statistic[0] == "m" else 1 - float(statistic[1:]) / 100


def is_stable(readings: list[Reading], wave: int) -> bool:
    """Whether the mean latency agrees over the last three quarters of the time so far.

    At a fixed concurrency that fixes the throughput too, and at a fixed rate it shows that no queue is growing.
    """
    elapsed = readings[-1].time_s
    if elapsed < 2:
        return False
    marks = [readings[bisect_left(readings, elapsed * k / 4, key=lambda r: r.time_s)] for k in (1, 2, 3, 4)]
    if any(b.done - a.done < max(10, wave) for a, b in pairwise(marks)):
        return False
    means = [(b.latency_s - a.latency_s) / (b.done - a.done) for a, b in pairwise(marks)]
    return max(means) - min(means) <= STABLE_WITHIN * max(means)
