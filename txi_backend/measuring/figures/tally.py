"""Reads a stage's records once, and keeps only what its figures and its warnings need."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, islice
from math import inf
from operator import mul

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import VALID_SHARE, Objective
from txi_backend.core.metrics import METRICS, PER_REQUEST, ttft_ms
from txi_backend.measuring.figures.distributions import Distribution, Gaps, Values
from txi_backend.measuring.figures.structured_replies import CheckTally
from txi_backend.measuring.figures.timeline import Activity, Pauses
from txi_backend.measuring.figures.turns import TurnTally
from txi_backend.measuring.store.records import CONTEXT_FULL, Record
from txi_backend.measuring.store.results import ClientFacts

_BATCH = 256
"""Records are taken in batches, so that most of the work is done by comprehensions and built-in functions."""
_BUFFERED_GAPS = 7
_LONGEST_TEMPLATE = 1000


class Tally:
    """The counts and distributions of some records.

    Metrics and token counts come from the measured requests that succeeded. Failures count whether they were measured
    or not. `first_wave` is the number of requests that started at once.
    """

    def __init__(self, records: Iterable[Record], config: RunConfig, client: ClientFacts, first_wave: int = 0) -> None:
        self._limits = [objective for objective in config.objectives if objective.metric != "error_rate"]
        self.checks = CheckTally()
        self._shared_prefix, self._first_wave = config.workload.shared_prefix_tokens, first_wave
        self.window_s = client.window_s if client.method == "steady" else None
        self.activity, self.pauses = Activity(), Pauses(client.pauses_s)
        self.ok = self.good = self.cancelled = self.unsent = self.unmeasured = self.measured_failures = 0
        self.errors: Counter[str] = Counter()
        self.messages: dict[str, str] = {}
        """The first message of each cause of failure."""
        self.tokens: Counter[str] = Counter()
        """Keyed by the fields of `Tokens`. A count that no record has is absent."""
        self.accepted_tokens: int | None = None
        """The output tokens that speculation guessed, if the replies say so."""
        self.work: dict[str, float] = {}
        """What arrived inside the window, keyed by the fields of `Throughput`. An unknown amount is absent."""
        self.sends_s = array("d")
        self.first_due, self.last_due, self.last_done = inf, -inf, -inf
        self.open_s = 0.0
        """The total time for which requests were open inside the window."""
        self._per_request, self._gaps = {name: Values() for name in PER_REQUEST}, Gaps()
        self.metrics: dict[str, Distribution] = {name: self._per_request.get(name, self._gaps) for name in METRICS}
        self.from_due = {name: Values() for name, metric in METRICS.items() if metric.from_start}
        self.without_pauses = {name: Values() for name in self.from_due if client.pauses_s}
        """Like `from_due`, but without the time in which the client did not run. It is empty if it never paused."""
        self.send_lag, self.ttft_after_first_wave = Values(), Values()
        self.short = self.long = self.truncated = self.padded = self.buffered = self.estimated = self.untimed = 0
        self.withheld = self.overcounted = self.undercounted = self.impossible_input = 0
        self.streams = self.chunks = self.streamed_tokens = self.unexpected_cached = 0
        self.turns = TurnTally() if config.workload.turns else None
        remaining = iter(records)
        while batch := list(islice(remaining, _BATCH)):
            self._add(batch)

    @property
    def error_rate(self) -> float | None:
        """The share that failed, of the measured requests or of all, whichever is higher."""
        failed, measured = self.errors.total(), self.ok + self.measured_failures
        ended = self.ok + self.unmeasured + failed
        return max(failed / ended, self.measured_failures / max(measured, 1)) if ended else None

    def _add(self, batch: list[Record]) -> None:
        succeeded, failed = [], []
        if self.turns:
            self.turns.add(batch)
            batch = [r for r in batch if r.error != CONTEXT_FULL]
        for r in batch:
            if r.error == "cancelled":
                self.cancelled += 1
                self.unsent += r.sent_s is None
            elif r.error or r.sent_s is None:
                failed.append(r)
                self.measured_failures += r.measured
                self.errors[r.error or "connect"] += 1
                self.messages.setdefault(r.error or "connect", r.message or "")
            else:
                succeeded.append(r)
        measured = [r for r in succeeded if r.measured]
        streams = [r for r in measured if r.first_token_s is not None]
        longest_gap_us = self._gaps.add([r.gaps_us for r in streams])
        # A request that was turned away got an answer, so it shows neither a silence nor that the server had stopped.
        lost = [r for r in failed if r.error != "overloaded"]
        self.activity.add(succeeded, lost, longest_gap_us if len(measured) == len(succeeded) else inf)
        self._add_sends(succeeded + [r for r in failed if r.sent_s is not None])
        self._add_work(succeeded)
        self.ok += len(measured)
        self.unmeasured += len(succeeded) - len(measured)
        from_due = self._add_metrics(measured)
        self._add_streams(streams)
        self._add_tokens(measured)
        self.checks.add(measured)
        broke: set[int] = set()
        for limit in self._limits:
            values = from_due.get(limit.metric)
            if values and len(values) == len(measured) and limit.allows(max(values)):
                continue
            broke.update(k for k, r in enumerate(measured) if not _keeps(r, limit))
        self.good += len(measured) - len(broke)

    def _add_sends(self, sent: list[Record]) -> None:
        start_s, end_s = self.window_s or (-inf, inf)
        spans = [(r.sent_s or 0.0, r.done_s) for r in sent]
        self.open_s += sum(
            b - a if start_s <= a <= b <= end_s else max(min(b, end_s) - max(a, start_s), 0) for a, b in spans
        )
        if measured := [r for r in sent if r.measured]:
            sends, dues = [r.sent_s or 0.0 for r in measured], [r.due_s for r in measured]
            self.sends_s.fromlist(sends)
            self.first_due, self.last_due = min(self.first_due, *dues), max(self.last_due, *dues)
            self.last_done = max(self.last_done, *[r.done_s for r in measured])
            self.send_lag.add([(sent_s - due_s) * 1000 for sent_s, due_s in zip(sends, dues, strict=True)])

    def _add_work(self, succeeded: list[Record]) -> None:
        """Each successful request adds the share of its work that arrived inside the window."""
        window = self.window_s
        shares: list[float] = [r.measured for r in succeeded]
        if window:
            start_s, end_s = window
            shares = [
                1.0 if start_s < (r.sent_s or 0) and r.done_s <= end_s else _share_within(r, *window) for r in succeeded
            ]
        amounts: dict[str, list[int | None]] = {
            "requests_per_s": [1] * len(succeeded),
            "inputs_per_s": [r.inputs for r in succeeded],
            "input_tokens_per_s": [r.input_tokens for r in succeeded],
            "output_tokens_per_s": [r.output_tokens for r in succeeded],
        }
        for name, column in amounts.items():
            if any(amount is not None for amount in column):
                self.work[name] = self.work.get(name, 0) + sum(map(mul, shares, [amount or 0 for amount in column]))

    def _add_metrics(self, measured: list[Record]) -> dict[str, list[float]]:
        """Returns the values that an SLO would limit, for each metric that has one per request."""
        sends, dues = [r.sent_s or 0.0 for r in measured], [r.due_s for r in measured]
        paused = self.pauses.within
        met_a_pause = bool(self.without_pauses and measured) and paused(min(dues), max(r.done_s for r in measured)) > 0
        limited = {}
        for name, value in PER_REQUEST.items():
            limited[name] = self._per_request[name].add(map(value, measured, sends))
        for name, values in self.from_due.items():
            limited[name] = values.add(waits := list(map(PER_REQUEST[name], measured, dues)))
            if met_a_pause:
                timed = ((due_s, ms) for due_s, ms in zip(dues, waits, strict=True) if ms is not None)
                self.without_pauses[name].add(ms - paused(due_s, due_s + ms / 1000) * 1000 for due_s, ms in timed)
            elif self.without_pauses:
                self.without_pauses[name].add(waits)
        return limited

    def _add_streams(self, streams: list[Record]) -> None:
        self.streams += len(streams)
        if self._first_wave > 1:
            self.ttft_after_first_wave.add([ttft_ms(r, r.sent_s or 0.0) for r in streams if r.id >= self._first_wave])
        chunks = streamed_tokens = 0
        for r in streams:
            gaps, tokens, timed = len(r.gaps_us), r.output_tokens or 0, r.timed_tokens
            first_s = r.first_token_s or 0.0
            span_s = (r.last_token_s or first_s) - first_s
            chunks += gaps + 1
            streamed_tokens += tokens if timed is None else timed or gaps + 1
            if timed is not None or span_s <= 0:
                self.withheld += timed is not None and timed < tokens - 1
                self.untimed += tokens > 1 and (span_s <= 0 or (timed is not None and timed < 2))
            if gaps >= _BUFFERED_GAPS:
                # A buffered stream comes in a few reads, or at under 50 µs per chunk after a wait 100 times as long.
                rushed = span_s < 50e-6 * gaps and span_s < (first_s - (r.sent_s or 0.0)) / 100
                # Only a stream with a gap of 0 among its first tenth can have nine in ten of them.
                at_once = not all(r.gaps_us[: gaps // 10 + 1]) and r.gaps_us.count(0) >= 0.9 * gaps
                self.buffered += rushed or at_once
        self.chunks += chunks
        self.streamed_tokens += streamed_tokens

    def _add_tokens(self, measured: list[Record]) -> None:
        outputs = [r for r in measured if r.output_tokens is not None]
        inputs = [r for r in measured if r.input_tokens is not None]
        counts = {
            "output": [r.output_tokens or 0 for r in outputs],
            "asked_output": [r.asked_output_tokens for r in outputs if r.asked_output_tokens is not None],
            "input": [r.input_tokens or 0 for r in inputs],
            "asked_input": [r.asked_input_tokens for r in inputs if r.asked_input_tokens is not None],
            "cached": [r.cached_tokens for r in measured if r.cached_tokens is not None],
        }
        if accepted := [r.accepted_tokens for r in measured if r.accepted_tokens is not None]:
            self.accepted_tokens = (self.accepted_tokens or 0) + sum(accepted)
        self.tokens.update({name: sum(column) for name, column in counts.items() if column})
        self.estimated += sum([r.estimated for r in measured])
        for r in outputs:
            if r.asked_output_tokens is not None and not r.output_tokens == r.asked_output_tokens > len(r.gaps_us):
                self._check_output(r, r.output_tokens or 0, r.asked_output_tokens)
        for r in [r for r in measured if r.input_tokens != r.asked_input_tokens or r.cached_tokens]:
            template = 0
            if r.input_tokens is not None and (asked := r.asked_input_tokens) is not None:
                template = r.input_tokens - asked
                # Servers differ on whether special tokens count.
                self.truncated += -template > 3 * r.inputs and -template > 0.01 * asked
                self.padded += template > asked + _LONGEST_TEMPLATE / 5
                self.impossible_input += template > 9 * asked + _LONGEST_TEMPLATE
            if r.cached_tokens:
                self.unexpected_cached += max(r.cached_tokens - max(template, 1) - self._shared_prefix, 0)

    def _check_output(self, r: Record, counted: int, asked: int) -> None:
        """Compare the server's count with the length that was asked for, and with the number of chunks."""
        self.short += counted < asked and not r.estimated
        self.long += counted > 1.1 * asked + 2
        too_many = counted > 1.5 * asked + 2
        if r.first_token_s is None:
            self.overcounted += too_many and r.finish_reason == "length"
            return
        chunks = len(r.gaps_us) + 1
        self.overcounted += too_many and counted > 1.5 * chunks + 2 and (chunks <= asked + 2 or counted > 8 * chunks)
        # A proxy may split tokens into characters, but then the chunks outnumber the length that was asked for.
        self.undercounted += chunks > (1.5 if chunks <= asked + 2 else 10) * counted + 3


def _share_within(record: Record, start_s: float, end_s: float) -> float:
    """The share of a reply that arrived after `start_s` and up to `end_s`. A reply without a stream arrives at once."""
    if (first := record.first_token_s) is None:
        return start_s < record.done_s <= end_s
    if start_s < first and record.done_s <= end_s:
        return 1.0
    offsets_us = list(accumulate(record.gaps_us, initial=0))
    before, through = (bisect_right(offsets_us, round((edge - first) * 1e6)) for edge in (start_s, end_s))
    return (through - before) / len(offsets_us)


def _keeps(r: Record, limit: Objective) -> bool:
    """Whether one request keeps a limit. A reply with no TPOT or no gaps cannot break a limit on them."""
    if limit.metric == VALID_SHARE:
        return r.reply_check in (None, "valid")
    metric = METRICS[limit.metric]
    if metric.value:
        value = metric.value(r, r.due_s)
        return not metric.from_start if value is None else limit.allows(value)
    if limit.allows(max(r.gaps_us, default=0) / 1000):
        return True
    return limit.allows(Gaps(r.gaps_us).statistic(limit.statistic or "max") or 0)
