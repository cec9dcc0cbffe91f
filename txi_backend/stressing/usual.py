"""How the server does at the user's load before any scenario. The scenarios scale to this, and compare with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from statistics import fmean, median

from txi_backend.core.metrics import tpot_ms
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.stressing.findings import (
    SEE_LOG,
    Decided,
    allowed_errors,
    check_failures,
    is_failure,
    is_refusal,
    latency_s,
    span,
    succeeded,
    why,
)
from txi_backend.stressing.rig import PATIENCE_S, Rig

LEAST_S, _LONGEST_S, _LONE_S = 5.0, 25.0, 40.0
_ENOUGH, _FEWEST, _MOST_FAILURES, _LONE_TOKENS = 20, 3, 100, 16


@dataclass(frozen=True)
class Usual:
    load: StageLoad
    records: list[Record]
    """The requests that succeeded, without those that brought the load up."""
    per_s: float
    most_open: int
    lone_s: float
    """The latency of a short request to the idle server."""
    lone_token_s: float

    @property
    def latency_s(self) -> float:
        return median(map(latency_s, self.records))

    @property
    def open(self) -> int:
        """How many requests are open on average."""
        return max(1, min(ceil(self.per_s * fmean(map(latency_s, self.records))), self.most_open))

    @property
    def input_tokens(self) -> int:
        """The length of one input."""
        return round(median((r.input_tokens or r.asked_input_tokens or 0) / r.inputs for r in self.records))

    @property
    def output_tokens(self) -> int:
        return round(median(record.output_tokens or 0 for record in self.records))

    @property
    def token_s(self) -> float:
        return self.latency_s / max(self.output_tokens, 1)

    @property
    def patience_s(self) -> float:
        return max(PATIENCE_S, 4 * max(map(latency_s, self.records)))


def measure_usual(rig: Rig, load: StageLoad) -> Usual:
    """Raises `Decided` if the server does not bear the load at all."""
    rig.show("The usual load")
    timeout_s = min(rig.run.load.request_timeout, _LONE_S)
    for _ in range(2):  # The first one warms the server up.
        [lone] = rig.send([rig.prompt(4, _LONE_TOKENS)], timeout_s)
        if lone.error == "timeout":
            raise rig.hung(f"One short request got no reply in {span(timeout_s)}")
        if lone.error:
            raise Decided(False, f"One short request to the idle server failed: {why(lone)}", SEE_LOG)
    token_s = (tpot_ms(lone) or 0) / 1000 or latency_s(lone) / (lone.output_tokens or 1)
    # Nothing is known yet of how long the workload's own requests take.
    rig.patience_s = max(2 * PATIENCE_S, min(100 * latency_s(lone), 90))
    flow, began_s = rig.start(load), rig.now()

    def has_enough() -> bool:
        good, spent_s = succeeded(flow.records), rig.now() - began_s
        if flow.is_over or sum(map(is_failure, flow.records)) >= _MOST_FAILURES:
            return True
        is_settled = len(good) >= _ENOUGH and spent_s >= max(LEAST_S, 2.5 * median(map(latency_s, good)))
        return is_settled or (spent_s >= _LONGEST_S and len(good) >= _FEWEST)

    rig.wait(max(rig.left_s, 3 * PATIENCE_S), has_enough, every_s=0.25)
    seconds = rig.now() - began_s
    if good := succeeded(flow.records):
        rig.patience_s = max(PATIENCE_S, 4 * max(map(latency_s, good)))
    rig.finish(flow, "At the usual load", token_s)
    is_too_much = any(is_refusal(record) or record.error == "timeout" for record in flow.records)
    advice = f"Lower the load. {SEE_LOG}" if is_too_much else SEE_LOG
    check_failures(flow.records, allowed_errors(rig.run), "At the usual load, before this scenario began", advice)
    if len(good := succeeded(flow.records)) < _FEWEST:
        raise Decided(None, f"Only {len(good)} requests ended in {span(seconds)}.", "Give it a higher load.")
    return summarized(load, good, began_s, seconds, latency_s(lone), token_s)


def summarized(
    load: StageLoad, good: Sequence[Record], began_s: float, seconds: float, lone_s: float, lone_token_s: float
) -> Usual:
    opening_s = min(median(map(latency_s, good)), seconds / 2)
    steady = [record for record in good if record.due_s >= began_s + opening_s]
    if len(steady) < _FEWEST:
        steady, opening_s = [*good], 0
    return Usual(load, steady, len(steady) / (seconds - opening_s), most_open(good), lone_s, lone_token_s)


def most_open(records: Sequence[Record]) -> int:
    changes = sorted(change for record in records for change in ((record.due_s, 1), (record.done_s, -1)))
    return max(accumulate(step for _, step in changes), default=0)
