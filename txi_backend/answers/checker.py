"""The check of answers for `txi verify`, a matrix and a tune: records a reference, and judges others against it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from txi_backend.answers.probes import NEVER_SENT, Prober
from txi_backend.answers.recording import Recording, record
from txi_backend.answers.storage import load_recording, save_recording
from txi_backend.answers.verdict import judge
from txi_backend.answers.workload_probes import asked_tokens, own_probes, traffic_of
from txi_backend.client.retries import Retries
from txi_backend.config.given import TOLERANCE
from txi_backend.config.run import RunConfig
from txi_backend.core.types import Reporter, Target, TaskKind
from txi_backend.measuring.load.reply_checks import check_reply
from txi_backend.measuring.load.request_queue import sampling_of
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.store.verification import PROBES, RANDOM_WEIGHTS, Verification
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.rows import first_rows
from txi_backend.protocols.fields import needs_chat
from txi_backend.protocols.replies import Reply

_UNCAPPED_CONCURRENCY = 32
_READ_ROWS = 10_000
_UNSTATED_OUTPUT_TOKENS = 128


@dataclass(frozen=True)
class Subject:
    """The server whose answers are asked for. `check_alive` raises if it has died, and is told when."""

    target: Target
    check_alive: Callable[[str], None] = lambda when: None
    has_random_weights: bool = False


@dataclass(frozen=True)
class AnswerCheck:
    """What a trial does about its answers: a reference saves them in `recording`, and any other is judged by that."""

    recording: Path
    tolerance: float = TOLERANCE
    is_reference: bool = False
    probes: int = PROBES
    """How many a reference records."""
    concurrency: int = 0
    """The fewest probes to send at once, where the trial's config does not show its load."""
    run_for: Callable[[TaskKind], RunConfig] | None = None
    """Gives the workload to record, if that is not the trial's own."""


def check_answers(check: AnswerCheck, server: Subject, run: RunConfig, reporter: Reporter) -> Verification:
    """A reference is judged against its own second answers, which shows whether it can serve as one."""
    if not check.is_reference:
        if not check.recording.exists():
            return Verification(reason="The reference failed, so there are no answers to compare with.")
        recording = load_recording(check.recording)
        return judge_candidate(recording, server, run, reporter, tolerance=check.tolerance, at_once=check.concurrency)
    run = check.run_for(server.target.job) if check.run_for else run
    recording = record_reference(server, run, reporter, probes=check.probes)
    save_recording(check.recording, recording)
    return judge_reference(recording, check.tolerance)


def judge_reference(recording: Recording, tolerance: float) -> Verification:
    result = judge(recording, recording.repeats, tolerance)
    result.is_reference, result.worst = True, []
    if result.passed:
        result.verdict, result.reason = "same", f"The reference. It agrees with itself on {result.agreement:.1%}."
    return result


def record_reference(
    server: Subject,
    run: RunConfig,
    reporter: Reporter,
    *,
    probes: int = PROBES,
    any_length: bool = False,
    quotes: bool = False,
) -> Recording:
    """The server's answers at the run's length and load.

    With `any_length`, the run's length is only a default, and txi chooses how long the long probes are. With `quotes`,
    results may quote a dataset's prompts and the answers to them, which otherwise takes `save_outputs`.
    """
    target, workload = server.target, run.workload
    if server.has_random_weights:
        return Recording(target.job, problem=RANDOM_WEIGHTS)
    rows = [row for row in first_rows(workload.dataset, _READ_ROWS, workload.column) if not row.skipped]
    chat = workload.api == "chat" or target.chat_only or bool(workload.turns) or needs_chat(workload.extra_body)
    chat = chat or (not workload.api and any(row.prefers_chat or needs_chat(row.fields) for row in rows))
    prober = replace(_prober(server, run, reporter, quotes), chat=chat and target.job == "generate")
    own = own_probes(rows, prober, workload, probes)
    traffic = traffic_of(workload, target, rows, own)
    if any_length:
        output = asked_tokens(workload) or _UNSTATED_OUTPUT_TOKENS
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
    server: Subject,
    run: RunConfig,
    reporter: Reporter,
    *,
    tolerance: float = TOLERANCE,
    at_once: int = 0,
    quotes: bool = False,
) -> Verification:
    """Send the recording's probes at the candidate's own load, or `at_once` if that is more, with its extra fields."""
    if server.target.job != recording.job:
        jobs = f"The reference is there to {recording.job}, and the candidate to {server.target.job}."
        return Verification(reason=jobs, tolerance=tolerance)
    if server.has_random_weights:
        return Verification(reason=RANDOM_WEIGHTS, tolerance=tolerance, job=recording.job)
    prober = _prober(server, run, reporter, quotes)
    if recording.dataset:  # The probes can be another variant's.
        prober = replace(prober, quotes=quotes or run.workload.save_outputs)
    batch_size = min(recording.batch_size, limits.batch_limit(server.target) or recording.batch_size)
    concurrency = max(at_once, prober.concurrency)
    prober = replace(prober, chat=recording.chat, concurrency=concurrency, batch_size=batch_size)
    answers = prober.ask_all(recording.probes, "Asking the candidate")
    server.check_alive("while its answers were checked")
    result = judge(recording, answers, tolerance)
    result.concurrency = prober.at_once
    if not prober.quotes:
        result.worst = []
    return result


def concurrency_of(run: RunConfig) -> int:
    """How many probes to send at once: the most that the run's load has open."""
    caps = [None if run.load.search else load.concurrency or load.users for load in stage_loads(run.load)]
    return max(cap or _UNCAPPED_CONCURRENCY for cap in caps)


def _prober(server: Subject, run: RunConfig, reporter: Reporter, quotes: bool) -> Prober:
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
        reporter=reporter,
        retries=Retries(reporter.say),
        quotes=quotes or run.workload.save_outputs or not run.workload.dataset,
    )


def _is_valid(expects: bytes, reply: Reply) -> bool | None:
    outcome = check_reply(expects, reply.answer, reply.tool_calls)[0]
    return None if outcome in (None, "unchecked") else outcome == "valid"
