"""Records a reference's answers under a run's workload, and judges other servers against that recording."""

import math
from dataclasses import replace

from txi_backend.answers.probes import NEVER_SENT, TASK_TOKENS, Probe, Prober
from txi_backend.answers.recording import Recording, Traffic, record
from txi_backend.answers.verdict import judge
from txi_backend.client.retries import Retries
from txi_backend.config.given import TOLERANCE
from txi_backend.config.run import RunConfig, WorkloadConfig
from txi_backend.config.spreads import parse_lengths
from txi_backend.core.types import Reporter, Target
from txi_backend.measuring.load.reply_checks import check_reply
from txi_backend.measuring.load.request_queue import sampling_of
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.store.verification import PROBES, RANDOM_WEIGHTS, Verification
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.cells import sendable
from txi_backend.measuring.workloads.messages import message_text
from txi_backend.measuring.workloads.rows import Row, first_rows
from txi_backend.measuring.workloads.survey import texts_of
from txi_backend.measuring.workloads.workload import longest_request
from txi_backend.protocols.fields import needs_chat
from txi_backend.protocols.replies import Reply
from txi_backend.protocols.requests import choose_api
from txi_backend.running.ready_server import ReadyServer

_UNCAPPED_CONCURRENCY = 32
_READ_ROWS = 10_000
_CHARACTERS_PER_TOKEN = 4
_DOCUMENTS = 8
_ENOUGH_LONG = 12
_LONG_TOKENS = 256
"""A dataset's inputs from this length on count as long, and are judged apart from the short ones as well."""
_UNSTATED_OUTPUT_TOKENS = 128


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
    chat = workload.api == "chat" or target.chat_only or bool(workload.turns) or needs_chat(workload.extra_body)
    chat = chat or (not workload.api and any(row.prefers_chat or needs_chat(row.fields) for row in rows))
    prober = replace(_prober(server, run, reporter, deadline, quotes), chat=chat and target.job == "generate")
    own = _own_probes(rows, prober, workload, probes)
    traffic = _traffic(workload, target, rows, own)
    if any_length:
        output = _asked_tokens(workload) or _UNSTATED_OUTPUT_TOKENS
        traffic = replace(traffic, long_tokens=None, output_tokens=output)
    recording = record(prober, probes, traffic)
    recording.dataset = str(workload.dataset.absolute()) if workload.dataset and own else None
    if dropped := sorted(workload.extra_body.keys() & NEVER_SENT):
        recording.notes.append(f"Each probe gets one reply, so extra_body's {', '.join(dropped)} was not sent.")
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
    workload = run.workload
    # A candidate may lack the reference's own route, and a matrix may vary the route: the recording says if it is chat.
    lacks_route = workload.api == "chat" or (workload.api == "native" and server.target.dialect == "openai")
    return Prober(
        server.target,
        concurrency=concurrency_of(run),
        batch_size=limits.fitted_batch_size(run.workload, server.target),
        api=None if lacks_route else workload.api,
        stream=not workload.no_stream,
        sampling=sampling_of(workload),
        is_valid=_is_valid,
        timeout_s=run.load.request_timeout,
        deadline=math.inf if deadline is None else deadline,
        reporter=reporter,
        retries=Retries(reporter.say),
        quotes=quotes or run.workload.save_outputs or not run.workload.dataset,
    )


def _is_valid(expects: bytes, reply: Reply) -> bool | None:
    outcome = check_reply(expects, reply.answer, reply.tool_calls)[0]
    return None if outcome in (None, "unchecked") else outcome == "valid"


def _tokens(row: Row) -> int:
    """About how many tokens the row's longest input has."""
    written = max(map(len, texts_of(row, None)), default=0) // _CHARACTERS_PER_TOKEN
    return row.input_tokens or len(row.ids or ()) or written


def _asked_tokens(workload: WorkloadConfig) -> int:
    """The longest reply that the workload itself asks for, or 0. As in the load, `extra_body` has the last word."""
    extra = workload.extra_body.get("max_completion_tokens") or workload.extra_body.get("max_tokens")
    if type(extra) is int and extra > 0:
        return extra
    return parse_lengths(workload.output_tokens).high if workload.output_tokens else 0


def _reply_tokens(workload: WorkloadConfig, row: Row) -> int:
    recorded = len(row.answer or "") // _CHARACTERS_PER_TOKEN
    return _asked_tokens(workload) or row.output_tokens or recorded or limits.OUTPUT_TOKENS


def _traffic(workload: WorkloadConfig, target: Target, rows: list[Row], own: list[Probe]) -> Traffic:
    """What the probes must cover: the workload's longest sequence, its longest reply, and its form."""
    generates = target.job == "generate"
    output = (_asked_tokens(workload) or limits.OUTPUT_TOKENS) * generates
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


def _own_probes(rows: list[Row], prober: Prober, workload: WorkloadConfig, count: int) -> list[Probe]:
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
