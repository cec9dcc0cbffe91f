"""Service-level objectives, written like `ttft.p99<500ms`, `error_rate<1%` or `valid_share>=99%`."""

import re
from dataclasses import dataclass
from math import ceil, log

from txi_backend.config.base import parse_duration, parse_given_share, parse_share
from txi_backend.core.metrics import METRICS
from txi_backend.errors import InputError

_CONFIDENCE = 0.95
VALID_SHARE = "valid_share"
"""The share of replies that follow their schema or call an offered tool. It alone has a lower limit."""


@dataclass(frozen=True)
class Objective:
    """A limit on a statistic of a metric, in the metric's unit, or on a share of the requests."""

    text: str
    metric: str
    """A name in `METRICS`, `error_rate` or `VALID_SHARE`."""
    statistic: str | None
    """`mean`, `max` or a percentile such as `p99.9`. It is None for a share."""
    limit: float
    inclusive: bool

    def allows(self, value: float) -> bool:
        return self.inclusive if value == self.limit else (value > self.limit) == (self.metric == VALID_SHARE)

    def share_used(self, value: float) -> float:
        """How much of what the limit allows is used: 1 is at the limit. It is 0 for a limit that allows nothing."""
        used, allowed = (1 - value, 1 - self.limit) if self.metric == VALID_SHARE else (value, self.limit)
        return used / allowed if allowed else 0.0

    @property
    def streamed(self) -> bool:
        """Whether only streamed replies have this objective's metric."""
        return self.statistic is not None and METRICS[self.metric].streamed

    @property
    def requests_needed(self) -> int:
        """The fewest requests of which, with 95% confidence, at least one lies beyond the percentile: 299 for p99.

        A limit on a share takes as many as make one bad request no more than it allows: 100 for 1%.
        """
        if not self.statistic:
            allowed = 1 - self.limit if self.metric == VALID_SHARE else self.limit
            return ceil(round(1 / allowed, 6)) if allowed else 1
        if not self.statistic.startswith("p") or not (share := float(self.statistic[1:]) / 100):
            return 1
        return ceil(log(1 - _CONFIDENCE) / log(share))


def parse_objective(text: str) -> Objective:
    text = text.replace(" ", "")
    if match := re.fullmatch(r"(?:errors?|error_rate)<(=?)(.+)", text.lower()):
        limit = parse_share(match[2])
        return Objective(text, "error_rate", None, limit, bool(match[1]) or limit == 0)
    if match := re.fullmatch(r"valid(?:_share)?>(=?)(.+)", text.lower()):
        limit = round(parse_given_share(match[2], "the SLO on valid_share"), 12)
        return Objective(text, VALID_SHARE, None, limit, bool(match[1]) or limit == 1)
    match = re.fullmatch(r"(\w+)\.(mean|max|p\d\d?(?:\.\d+)?)<(=?)(.+[a-z])", text.lower())
    if match and (metric := METRICS.get(match[1])):
        if metric.unit == "ms":
            return Objective(text, metric.name, match[2], parse_duration(match[4]) * 1000, bool(match[3]))
        if amount := re.fullmatch(rf"(\d*\.?\d+){metric.unit}", match[4]):
            return Objective(text, metric.name, match[2], float(amount[1]), bool(match[3]))
    raise InputError(
        f"{text!r} is not an SLO; write METRIC.STATISTIC<LIMIT with a unit, such as 'ttft.p99<500ms' "
        f"(metrics: {', '.join(METRICS)}; statistics: mean, max, p50, p99...), 'error_rate<1%' or 'valid_share>=99%'"
    )
