"""Turns a workload into the probes that stand for it: its own texts, at its own lengths."""

from txi_backend.answers.probes import TASK_TOKENS, Probe, Prober
from txi_backend.answers.recording import Traffic
from txi_backend.config.run import WorkloadConfig
from txi_backend.config.spreads import parse_lengths
from txi_backend.core.types import Target
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.cells import sendable
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.rows import Row
from txi_backend.measuring.workloads.survey import texts_of
from txi_backend.measuring.workloads.workload import longest_request
from txi_backend.protocols.requests import choose_api

_CHARACTERS_PER_TOKEN = 4
_DOCUMENTS = 8
_ENOUGH_LONG = 12
_LONG_TOKENS = 256
"""A dataset's inputs from this length on count as long, and are judged apart from the short ones as well."""


def _tokens(row: Row) -> int:
    """About how many tokens the row's longest input has."""
    written = max(map(len, texts_of(row, None)), default=0) // _CHARACTERS_PER_TOKEN
    return row.input_tokens or len(row.ids or ()) or written


def asked_tokens(workload: WorkloadConfig) -> int:
    """The longest reply that the workload itself asks for, or 0. As in the load, `extra_body` has the last word."""
    extra = workload.extra_body.get("max_completion_tokens") or workload.extra_body.get("max_tokens")
    if type(extra) is int and extra > 0:
        return extra
    return parse_lengths(workload.output_tokens).high if workload.output_tokens else 0


def _reply_tokens(workload: WorkloadConfig, row: Row) -> int:
    recorded = len(row.answer or "") // _CHARACTERS_PER_TOKEN
    return asked_tokens(workload) or row.output_tokens or recorded or limits.OUTPUT_TOKENS


def traffic_of(workload: WorkloadConfig, target: Target, rows: list[Row], own: list[Probe]) -> Traffic:
    """What the probes must cover: the workload's longest sequence, its longest reply, and its form."""
    generates = target.job == "generate"
    output = (asked_tokens(workload) or limits.OUTPUT_TOKENS) * generates
    if rows:
        longest = parse_lengths(workload.input_tokens).high + output if workload.input_tokens else 0
        for row in rows:
            later = sum(len(message_text(turn)) for turn in row.later_turns or ()) if workload.turns else 0
            tokens = _tokens(row) + _reply_tokens(workload, row) * generates + later // _CHARACTERS_PER_TOKEN
            longest = max(longest, tokens)
        output = max(_reply_tokens(workload, row) for row in rows) * generates
        inputs = longest - output
    else:
        planned = parse_lengths(workload.output_tokens or limits.OUTPUT_TOKENS).high * generates
        inputs = (longest_request(workload, target.job) or 0) - planned
    # The long probes end where the workload's longest reply does.
    long_tokens = inputs + max(output - TASK_TOKENS, 0)
    reached = sum(probe.long for probe in own) >= _ENOUGH_LONG and max(map(_tokens, rows)) >= 0.9 * long_tokens
    temperatures = (fields.get("temperature") for fields in (workload.extra_body, *(p.fields or {} for p in own)))
    return Traffic(
        inputs,
        output,
        0 if reached or (own and long_tokens < _LONG_TOKENS) else long_tokens,
        own,
        turns=bool(workload.turns),
        system=bool(workload.system_tokens),
        samples=bool(workload.temperature or any(temperatures)),
        seed=workload.seed or 0,
    )


def own_probes(rows: list[Row], prober: Prober, workload: WorkloadConfig, count: int) -> list[Probe]:
    """Probes from the rows that hold text: the longest that fit, in turn with others from all over the file."""
    target = prober.target
    written = [row for row in rows if row.texts or row.messages]
    written = [row for row in written if not limits.excess(target, _tokens(row), 0)] or written
    longest = sorted(written, key=_tokens, reverse=True)[: count // 3]
    spread = written[:: max(1, len(written) // count)]
    chosen = [
        row for index in range(count) for row in (*longest[index : index + 1], *spread[2 * index : 2 * index + 2])
    ]
    # Where lengths vary widely, only the longest are judged apart, so that the others cannot hide their faults.
    threshold = max(_LONG_TOKENS, max(map(_tokens, longest), default=0) // 2)
    probes = (p for row in chosen for p in _probes_of(row, written, prober, workload, _tokens(row) >= threshold))
    return list({repr(probe): probe for probe in probes}.values())[:count]


def _probes_of(row: Row, rows: list[Row], prober: Prober, workload: WorkloadConfig, long: bool) -> list[Probe]:
    target = prober.target
    texts = texts_of(row, None)
    if target.job == "generate":
        fields = sendable(row.fields or {}, target, "chat" if prober.chat else choose_api(target, prober.api)) or None
        # The row's length is an estimate, so its reply keeps some distance from the server's limit.
        room = (target.max_total_tokens or 2**31) - _tokens(row) * 5 // 4 - limits.TEMPLATE_TOKENS * prober.chat
        output = min(_reply_tokens(workload, row), max(room, TASK_TOKENS))
        if row.messages and prober.chat:
            return [Probe((), row.messages, fields, long, output_tokens=output)]
        return [Probe(texts[:1], None, fields, long, output_tokens=output)]
    if target.job != "rerank":
        return [Probe((text,), long=long) for text in texts[:_DOCUMENTS]]
    if len(texts) < 3:  # An order needs two documents, so the next rows give them.
        start = rows.index(row) + 1
        texts += tuple(texts_of(other, None)[-1] for other in (rows[start:] + rows[:start])[: _DOCUMENTS // 2])
    return [Probe(texts[: 1 + min(_DOCUMENTS, limits.batch_limit(target) or _DOCUMENTS)], long=long)]
