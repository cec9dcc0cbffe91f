"""What a scenario finds, and the judgements of requests that all scenarios share."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from txi_backend.config.run import RunConfig
from txi_backend.core.display import counted, number
from txi_backend.measuring.store.records import CONTEXT_FULL, Record
from txi_backend.protocols.failures import RATE_LIMIT

SEE_LOG = "The server's log may name the cause."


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
    """Whether the server said that it has too much to do."""
    return record.error == "overloaded"


def met_rate_limit(record: Record) -> bool:
    return says_full(record) and RATE_LIMIT in (record.message or "")


def is_refusal(record: Record) -> bool:
    """Whether the server turned the request away before its first token, so that a client can try elsewhere."""
    return record.first_token_s is None and (record.error == "unavailable" or says_full(record))


def is_cut(record: Record, whole_tokens: int, context_tokens: int | None, *, is_forced: bool) -> bool:
    """Whether a reply has under half of its length, although neither the model nor the context ended it.

    `whole_tokens` is the longest reply that the server is known to give. With `is_forced`, the model may not end one.
    """
    if record.error or record.estimated or record.reply_check or record.output_tokens is None:
        return False
    length = min(record.asked_output_tokens or 0, whole_tokens)
    has_room = (record.input_tokens or 0) + length < (context_tokens or inf)
    return 2 * record.output_tokens < length and has_room and (is_forced or record.finish_reason == "length")


def latency_s(record: Record) -> float:
    return record.done_s - record.due_s


def succeeded(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if not record.error]


def allowed_errors(run: RunConfig) -> float:
    limits = [objective.limit for objective in run.objectives if objective.metric == "error_rate"]
    return min(limits, default=run.load.max_error_rate)


def check_failures(
    records: Sequence[Record], allowed: float, when: str, advice: str = SEE_LOG, *, counts_open: bool = False
) -> None:
    """Fail the scenario if more than the `allowed` share of these requests failed. `when` opens the sentence.

    Those on which txi hung up count only with `counts_open`.
    """
    failed = [record for record in records if is_failure(record)]
    ended = len(records) if counts_open else len(failed) + len(succeeded(records))
    if any(record.error == "client_limit" for record in failed):
        raise Decided(None, "This machine ran out of sockets for the load.", "Raise `ulimit -n`, or lower the load.")
    if len(failed) > allowed * ended:
        raise Decided(False, f"{when}, {len(failed):,} of {counted(ended, 'request')} failed: {why(failed[0])}", advice)


def why(record: Record) -> str:
    """A failed request's error, as the end of a sentence."""
    return f"{(record.message or record.error or '').rstrip('. ')}."


def span(seconds: float) -> str:
    return f"{number(1000 * seconds)} ms" if 0 < seconds < 1 else f"{seconds:.1f} s".replace(".0 s", " s")
