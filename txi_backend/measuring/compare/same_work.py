"""Whether a set-up did the same work as another, which it must to win a tune or a matrix.

Tokens are judged against a peer, since some shortfalls are the model's or the workload's and hit every set-up alike:
inputs beyond the model's own context, replies that end by themselves, or rows that no server takes.
"""

from collections.abc import Mapping
from math import sqrt
from typing import Any, NamedTuple

from txi_backend.config.slo import parse_objective
from txi_backend.core.display import number
from txi_backend.core.warning_table import meaning
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Report

SHAPE = (
    *("dataset", "input_tokens", "output_tokens", "batch_size", "shared_prefix_tokens"),
    *("turns", "think_time", "system_tokens", "history"),
)
"""The settings of a workload that decide how much work a request is."""
_CHANGING_ANSWERS = frozenset(
    {"model", "revision", "tokenizer", "model_kwargs", "pooling", "dtype", "quantize", "kv_cache_dtype"}
    | {"speculation", "speculate"}  # These should change nothing, but a faulty engine accepts wrong guesses.
    | {"engine_args", "environment"}  # txi cannot know what these do, and either may set a precision.
)
_SLACK = 0.02
"""Servers differ by this share in how they count, such as in special tokens."""


def changes_answers(setting: str) -> bool:
    """Whether a setting, by its dotted name, may make the server compute something other than the model as it is.

    Engines, shards and limits are meant to compute the same, so any of them can stand as the reference.
    """
    section, name, *_ = (*setting.split("."), "")
    return section == "server" and name in _CHANGING_ANSWERS


class Work(NamedTuple):
    """What a run did with the requests at one load, as their records show it."""

    workload: Mapping[str, Any]
    ok: int
    failed: int
    """0 if the SLO has a limit of its own for failures."""
    cut: bool
    """Whether some input reached the model shorter than it was sent."""
    read: float | None
    """The tokens that the server counted, as a share of those that were sent."""
    input_tokens: float | None
    output_tokens: float | None
    """These two are means for a request."""
    written: float | None
    """The tokens that came back, as a share of those that were asked for."""
    forced: bool
    """Whether its replies were told to run to their full length."""


def work_of(report: Report, load: StageLoad, also_failed: int = 0) -> Work:
    """`also_failed` counts failures at this load that no stage recorded."""
    stages, workload = report.by_load()[load], report.config.get("workload") or {}
    ok = sum(stage.requests.ok for stage in stages)

    def total(name: str) -> int:
        return sum(getattr(stage.tokens, name) or 0 for stage in stages)

    def share(name: str) -> float | None:
        return min(total(name) / asked, 1) if (asked := total(f"asked_{name}")) else None

    allowed = any(parse_objective(check.objective).metric == "error_rate" for check in stages[0].slo)
    notices = [*report.warnings, *(notice for stage in report.stages for notice in stage.warnings)]
    return Work(
        workload=workload,
        ok=ok,
        failed=0 if allowed else also_failed + sum(stage.requests.failed for stage in stages),
        cut=any(meaning(notice.code).code == "truncated_input" for notice in notices),
        read=share("input"),
        input_tokens=total("input") / ok if ok and total("input") else None,
        output_tokens=total("output") / ok if ok and total("output") else None,
        written=share("output"),
        forced=bool(workload.get("ignore_eos")) and not any(stage.replies for stage in stages),
    )


def shortfall(own: Work, peer: Work, name: str, *, is_reference: bool) -> str | None:
    """A sentence on how `own` did less than the peer called `name`, or None if it did as much.

    The reference sets the standard. Any other peer must show that more was possible: a reply that merely runs on, or a
    sample that happened to hold no bad row, counts for nothing.
    """
    if not (own.ok and peer.ok):
        return None
    alike = all(own.workload.get(key) == peer.workload.get(key) for key in (*SHAPE, "ignore_eos", "api", "extra_body"))

    def less(mine: float | None, theirs: float | None, whole: float | None = None) -> bool:
        """Whether a mean is lower than chance explains. A length varies by its mean, or by what `whole` leaves."""
        if mine is None or theirs is None:
            return False
        mean = (mine * own.ok + theirs * peer.ok) / (own.ok + peer.ok)
        spread = min(theirs, sqrt(mean * max(whole - mean, 0))) if whole else theirs
        return theirs - mine > _SLACK * theirs + 3 * spread * sqrt(1 / own.ok + 1 / peer.ok)

    if own.cut and (not peer.cut or less(own.read, peer.read, 1)):
        counted = f" The server counted {own.read:.0%} of the tokens sent." if own.read and own.read < 0.995 else ""
        return f"It cut inputs {'further than' if peer.cut else 'short, unlike'} {name}.{counted}"
    if alike and own.read is None and less(own.input_tokens, peer.input_tokens):
        return f"It cut inputs: it read {number(own.input_tokens)} tokens, and {name} {number(peer.input_tokens)}."
    if alike and (is_reference or peer.forced):
        asked = own.written is not None and peer.written is not None
        # A set-up that is broken may have few replies, but each that falls short of a peer's full length is evidence.
        full = asked and peer.forced and (peer.written or 0) >= 0.995 and (own.written or 0) < 1 - _SLACK
        if full or (less(own.written, peer.written, 1) if asked else less(own.output_tokens, peer.output_tokens)):
            lengths = f"{number(own.output_tokens or 0)} tokens on average, and those of {name} had"
            return f"It shortened replies: they had {lengths} {number(peer.output_tokens)}."
    ended = own.ok + own.failed
    if own.failed and not peer.failed and (is_reference or own.failed / ended * peer.ok >= 5):
        return f"It failed {own.failed:,} of {ended:,} requests at its best load, and {name} failed none."
    return None
