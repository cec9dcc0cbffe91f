"""Service-level objectives, written like `ttft.p99<500ms` or `error_rate<1%`."""

import re
from dataclasses import dataclass

from txi_backend.config.base import parse_duration, parse_share
from txi_backend.errors import InputError


@dataclass(frozen=True)
class Objective:
    """An upper limit: milliseconds on a latency's statistic, or a share on `error_rate`."""

    text: str
    metric: str
    """`ttft`, `tpot`, `itl`, `latency` or `error_rate`."""
    statistic: str | None
    """`mean`, `max` or a percentile such as `p99.9`; None for the error rate."""
    limit: float
    inclusive: bool

    def allows(self, value: float) -> bool:
        return value <= self.limit if self.inclusive else value < self.limit


def parse_objective(text: str) -> Objective:
    text = text.replace(" ", "")
    if match := re.fullmatch(r"(?:errors?|error_rate)<(=?)(.+)", text.lower()):
        limit = parse_share(match[2])
        return Objective(text, "error_rate", None, limit, bool(match[1]) or limit == 0)
    if match := re.fullmatch(r"(ttft|tpot|itl|latency)\.(mean|max|p\d\d?(?:\.\d+)?)<(=?)(.+[a-z])", text.lower()):
        return Objective(text, match[1], match[2], parse_duration(match[4]) * 1000, bool(match[3]))
    raise InputError(
        f"{text!r} is not an SLO; write METRIC.STATISTIC<LIMIT with a unit, such as 'ttft.p99<500ms' "
        "(metrics: ttft, tpot, itl, latency; statistics: mean, max, p50, p99...), or 'error_rate<1%'"
    )
