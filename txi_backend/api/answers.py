"""Records a reference's answers under a run's workload, and judges other servers against that recording."""

import math
from dataclasses import replace

from txi_backend.api.ready_server import ReadyServer
from txi_backend.client.quality.probes import Probe, Prober
from txi_backend.client.quality.recording import LONG_TOKENS, Recording, record
from txi_backend.client.quality.verdict import judge
from txi_backend.config.run import RunConfig, WorkloadConfig
from txi_backend.config.spreads import parse_lengths
from txi_backend.core.types import Reporter, Target
from txi_backend.core.verification import PROBES, RANDOM_WEIGHTS, TOLERANCE, Verification
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.cells import sendable
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.rows import Row, first_rows
from txi_backend.measuring.workloads.survey import texts_of
from txi_backend.measuring.workloads.workload import longest_request
from txi_backend.protocols.fields import needs_chat
from txi_backend.protocols.requests import choose_api

_UNCAPPED_CONCURRENCY = 32
_READ_ROWS = 10_000
_CHARACTERS_PER_TOKEN = 4
_DOCUMENTS = 8
_ENOUGH_LONG = 12
_NOT_GREEDY = {"temperature", "top_p", "top_k", "n", "stream", "ignore_eos", "max_tokens", "max_completion_tokens"}


def record_reference(
    server: ReadyServer,
    run: RunConfig,
    reporter: Reporter,
    *,
    probes: int = PROBES,
    deadline: float | None = None,
    any_length: bool = False,
    quotes: bool = False,
) -> Recording:
    """The server's answers at the run's length and load. `deadline` is a time of `time.monotonic`.

    With `any_length`, the run's length is only a default, and txi chooses how long the long probes are. With `quotes`,
    results may quote a dataset's prompts and the answers to them, which otherwise takes `save_outputs`.
    """
    target, workload = server.target, run.workload
    if has_random_weights(server):
        return Recording(target.job, problem=RANDOM_WEIGHTS)
    rows = [row for row in first_rows(workload.dataset, _READ_ROWS) if not row.skipped]
    chat = workload.api == "chat" or target.chat_only or needs_chat(workload.extra_body)
    chat = chat or (not workload.api and any(row.prefers_chat or needs_chat(row.fields) for row in rows))
    prober = replace(_prober(server, run, reporter, deadline, quotes), chat=chat and target.job == "generate")
    own = _own_probes(rows, prober, probes)
    recording = record(prober, probes, None if any_length else _context_tokens(workload, target, rows, own), own)
    recording.dataset = str(workload.dataset.absolute()) if workload.dataset and own else None
    if dropped := sorted(workload.extra_body.keys() & _NOT_GREEDY):
        recording.notes.append(f"Probes are short and greedy, so extra_body's {', '.join(dropped)} was not sent.")
    if workload.dataset and not own:
        recording.notes.append("The dataset holds no text to send, so txi's own prompts were used, at its lengths.")
    server.check_alive("while its answers were recorded")
    return recording


def judge_candidate(
    recording: Recording,
    server: ReadyServer,
    reporter: Reporter,
    *,
    run: RunConfig | None = None,
    tolerance: float = TOLERANCE,
    probes: int | None = None,
    concurrency: int | None = None,
    deadline: float | None = None,
    quotes: bool = False,
) -> Verification:
    """Send the recording's probes, or the first of them. `run` gives the candidate's own load and extra fields."""
    if server.target.job != recording.job:
        jobs = f"The reference is there to {recording.job}, and the candidate to {server.target.job}."
        return Verification(reason=jobs, tolerance=tolerance)
    if has_random_weights(server):
        return Verification(reason=RANDOM_WEIGHTS, tolerance=tolerance, job=recording.job)
    prober = _prober(server, run or RunConfig(server=server.config), reporter, deadline, quotes)
    if recording.dataset:  # The probes can be another variant's.
        prober = replace(prober, quotes=quotes or bool(run and run.workload.save_outputs))
    batch_size = min(recording.batch_size, limits.batch_limit(server.target) or recording.batch_size)
    concurrency = concurrency or (prober.concurrency if run else recording.concurrency)
    prober = replace(prober, chat=recording.chat, concurrency=concurrency, batch_size=batch_size)
    answers = prober.ask_all(recording.probes[:probes], "Asking the candidate")
    server.check_alive("while its answers were checked")
    result = judge(recording, answers, tolerance)
    result.concurrency = prober.at_once
    if not prober.quotes:
        result.worst = []
    return result


def has_random_weights(server: ReadyServer) -> bool:
    return bool(server.instance and server.instance.lease.random_weights)


def concurrency_of(run: RunConfig) -> int:
    """How many probes to send at once: the most that the run's load has open."""
    caps = [None if run.load.search else load.concurrency or load.users for load in stage_loads(run.load)]
    return max(cap or _UNCAPPED_CONCURRENCY for cap in caps)


def _prober(server: ReadyServer, run: RunConfig, reporter: Reporter, deadline: float | None, quotes: bool) -> Prober:
    return Prober(
        server.target,
        concurrency=concurrency_of(run),
        batch_size=limits.fitted_batch_size(run.workload, server.target),
        extra_body={name: value for name, value in run.workload.extra_body.items() if name not in _NOT_GREEDY},
        timeout_s=run.load.request_timeout,
        deadline=math.inf if deadline is None else deadline,
        reporter=reporter,
        quotes=quotes or run.workload.save_outputs or not run.workload.dataset,
    )


def _tokens(row: Row) -> int:
    """About how many tokens the row's longest input has."""
    written = max(map(len, texts_of(row, None)), default=0) // _CHARACTERS_PER_TOKEN
    return row.input_tokens or len(row.ids or ()) or written


def _context_tokens(workload: WorkloadConfig, target: Target, rows: list[Row], own: list[Probe]) -> int:
    """The workload's longest sequence, or 0 if the dataset's own probes already reach it."""
    if not rows:
        return longest_request(workload, target.job) or 0
    lengths = [_tokens(row) for row in rows]
    asked = parse_lengths(workload.output_tokens).high if workload.output_tokens else 0
    longest = parse_lengths(workload.input_tokens).high + asked if workload.input_tokens else 0
    for row, tokens in zip(rows, lengths, strict=True):
        later = sum(len(message_text(turn)) for turn in row.later_turns or ()) if workload.turns else 0
        reply = asked or row.output_tokens or len(row.answer or "") // _CHARACTERS_PER_TOKEN
        longest = max(longest, tokens + reply + later // _CHARACTERS_PER_TOKEN)
    reached = sum(probe.long for probe in own) >= _ENOUGH_LONG and max(lengths) >= 0.9 * longest
    return 0 if reached else longest


def _own_probes(rows: list[Row], prober: Prober, count: int) -> list[Probe]:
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
    threshold = max(LONG_TOKENS, max(map(_tokens, longest), default=0) // 2)
    probes = (probe for row in chosen for probe in _probes_of(row, written, prober, _tokens(row) >= threshold))
    return list({repr(probe): probe for probe in probes}.values())[:count]


def _probes_of(row: Row, rows: list[Row], prober: Prober, long: bool) -> list[Probe]:
    target = prober.target
    texts = texts_of(row, None)
    if target.job == "generate":
        given = sendable(row.fields or {}, target, choose_api(target, chat=prober.chat))
        fields = {name: value for name, value in given.items() if name not in _NOT_GREEDY} or None
        if row.messages and prober.chat:
            return [Probe((), row.messages, fields, long)]
        return [Probe(texts[:1], None, fields, long)]
    if target.job != "rerank":
        return [Probe((text,), long=long) for text in texts[:_DOCUMENTS]]
    if len(texts) < 3:  # An order needs two documents, so the next rows give them.
        start = rows.index(row) + 1
        texts += tuple(texts_of(other, None)[-1] for other in (rows[start:] + rows[:start])[: _DOCUMENTS // 2])
    return [Probe(texts[: 1 + min(_DOCUMENTS, limits.batch_limit(target) or _DOCUMENTS)], long=long)]
