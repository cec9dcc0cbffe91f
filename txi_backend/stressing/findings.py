"""What a scenario finds, and the judgements of requests that all scenarios share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from txi_backend.config.run import RunConfig
from txi_backend.core.display import counted, number
from txi_backend.measuring.store.records import CONTEXT_FULL, Record

SEE_LOG = "The server's log may name the cause."
_QUEUE_IS_FULL = re.compile(
    r"queue\b.{0,40}\b(full|limit|exceed)|(full|max|limit|exceed).{0,40}queue|overload"
    r"|too many (\w+ ){0,2}requests|(server|engine|model|service) (is )?(too |currently )?busy",
    re.IGNORECASE,
).search
"""A fault's message may have the same words, as in "too many open files" or "the device is busy"."""


class Finding(NamedTuple):
    passed: bool | None
    evidence: str
    advice: str | None = None
    settings: Mapping[str, Any] = {}


class Decided(Exception):
    """Ends a scenario early, with its finding."""

    def __init__(self, passed: bool | None, evidence: str, advice: str | None = None) -> None:
        super().__init__(evidence)
        self.finding = Finding(passed, evidence, advice)


def is_failure(record: Record) -> bool:
    return record.error not in (None, "cancelled", CONTEXT_FULL)


def says_full(record: Record) -> bool:
    """Whether the server said that it has too much to do. Some say it inside a stream, where it has no status."""
    unclear = record.error in ("unavailable", "server_error", "aborted")
    return record.error == "overloaded" or (unclear and bool(_QUEUE_IS_FULL(record.message or "")))


def is_refusal(record: Record) -> bool:
    """Whether the server turned the request away before its first token, so that a client can try elsewhere."""
    return record.first_token_s is None and (record.error == "unavailable" or says_full(record))


def latency_s(record: Record) -> float:
    return record.done_s - record.due_s


def succeeded(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if not record.error]


def allowed_errors(run: RunConfig) -> float:
    limits = [objective.limit for objective in run.objectives if objective.metric == "error_rate"]
    return min(limits, default=run.load.max_error_rate)


def check_failures(records: Sequence[Record], allowed: float, when: str, advice: str = SEE_LOG) -> None:
    """Fail the scenario if more than the `allowed` share of these requests failed. `when` opens the sentence."""
    failed = [record for record in records if is_failure(record)]
    ended = len(failed) + len(succeeded(records))
    if any(record.error == "client_limit" for record in failed):
        raise Decided(None, "This machine ran out of sockets for the load.", "Raise `ulimit -n`, or lower the load.")
    if len(failed) > allowed * ended:
        raise Decided(False, f"{when}, {len(failed):,} of {counted(ended, 'request')} failed: {why(failed[0])}", advice)


def why(record: Record) -> str:
    """A failed request's error, as the end of a sentence."""
    return f"{(record.message or record.error or '').rstrip('. ')}."


def span(seconds: float) -> str:
    return f"{number(1000 * seconds)} ms" if 0 < seconds < 1 else f"{seconds:.1f} s".replace(".0 s", " s")
