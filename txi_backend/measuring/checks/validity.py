"""The checks that can make a stage invalid, or give a warning in a milder case."""

from collections.abc import Iterator

from txi_backend.config.run import RunConfig
from txi_backend.core.metrics import METRICS
from txi_backend.core.types import Notice
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.store.results import Stage

CUT_SHORT = Notice("cut_short", "The stage ended early, so its figures cover only the requests that had finished.")

MATERIAL_SHARE = 0.2
# Lag below this is the scheduler's ordinary jitter, as when a CPU server shares the client's cores.
JITTER_MS = 10.0
_MATERIAL_PAUSE_MS = 100.0
_SATURATED_CPU = 0.9
_SHORTEST_JUDGED_S = 0.5
_SHORTEST_SILENCE_S = 0.75

_ADVICE = {
    "overloaded": "Lower the load, or raise the rate limit or the server's max_concurrent_requests.",
    "timeout": "Lower the load, or raise --request-timeout.",
    "unauthorized": "Check the API key.",
    "invalid_request": "Check the workload against the server's limits.",
    "not_found": "Check the URL, the model's name and --api.",
    "client_limit": "This machine ran out of sockets; raise `ulimit -n`, or lower the load.",
    "aborted": "See the server's log; engines abort requests when they run out of memory or shut down.",
    "redirected": "Check --url.",
    "compressed": "Or go straight to the server.",
    "connect": "Check that the server is still running.",
}
_CLIENT_ADVICE = "Add --workers, or give the client cores of its own."


def check_validity(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    yield from failures(stage, tally, config)
    if stage.requests.ended > stage.requests.failed:
        yield from _silences(stage, tally, config)
        yield from _counts(tally, config)
    yield from _client(stage, tally, config)
    if limit := stage.client.socket_limit:
        message = f"The limit on open files allowed only {limit} open requests, which held the load back. "
        yield Notice("socket_limit", message + "Raise it with `ulimit -n`, or add --workers.")


def failures(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    failed, total = stage.requests.failed, stage.requests.ended
    if failed:
        worst = next(iter(stage.errors))
        causes = ", ".join(f"{count} {cause}" for cause, count in stage.errors.items())
        example = f" The first {worst}: {tally.messages[worst].rstrip('.')}." if tally.messages[worst] else ""
        if tally.unmeasured:
            causes += f"; {tally.measured_failures} among the {tally.ok + tally.measured_failures} measured"
        advice = _ADVICE.get(worst, "See the server's log.")
        too_many = (tally.error_rate or 0) > config.load.max_error_rate
        message = f"{failed} of {total} requests failed ({causes}).{example} {advice}"
        yield Notice("too_many_errors" if too_many else "requests_failed", message)
    if not tally.ok or stage.tokens.output == 0:
        which = "measured request" if tally.unmeasured else "request"
        what = "No token arrived" if tally.ok or "no_tokens" in stage.errors else f"No {which} succeeded"
        refused = set(stage.errors) == {"overloaded"}
        why = "The server turned the requests away." if refused else "Try the server with `txi check`."
        yield Notice("no_results", f"{what}, so nothing was measured. {why}")


def _silences(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    activity, requests = tally.activity, stage.requests
    failed, refused = activity.failures_at_the_end()
    # Where requests fail at random, the last few may do so by chance.
    by_chance = ((requests.failed - failed + 1) / (requests.ended - failed + 1)) ** failed > 0.001
    # A pause in the opening, such as a compilation, shapes no figure unless requests failed.
    from_s = tally.window_s[0] if tally.window_s and not requests.failed else 0
    silence = activity.longest_silence(from_s, activity.last_end_s if failed else activity.last_success_s)
    usual = stage.ttft_ms or stage.latency_ms
    if silence and silence.length_s < max(_SHORTEST_SILENCE_S, 10 * usual.p50 / 1000 if usual else 0):
        silence = None
    silent_to_the_end = failed and silence and silence.end_s >= activity.last_end_s
    if refused or (failed > 1 and not by_chance) or silent_to_the_end:
        yield Notice(
            "server_stopped",
            f"The server stopped answering {activity.last_success_s:.1f} s into the stage: nothing succeeded after "
            f"that, and {failed} more failed. See the server's log.",
        )
    elif silence and tally.pauses.within(silence.start_s, silence.end_s) < silence.length_s / 2:
        share = silence.length_s / (activity.last_end_s - activity.first_due_s)
        # A dataset may hold a request that rightly takes far longer than the others.
        stalled = share >= 0.5 and silence.length_s >= 2 and not config.workload.dataset
        broken = share >= 0.05 if silence.failures else stalled
        lost = f", and {silence.failures} failed" if silence.failures else ""
        yield Notice(
            "server_outage" if broken else "server_stalled",
            f"From {silence.start_s:.1f} s to {silence.end_s:.1f} s into the stage, the server answered nothing while "
            f"requests waited{lost}. The figures include that. See the server's log, and run again.",
        )


def _counts(tally: Tally, config: RunConfig) -> Iterator[Notice]:
    """Check the server's token counts. With beams or `extra_body`, they may rightly exceed what txi asked for."""
    plain = not (config.workload.extra_body or config.workload.beam_width)
    faults = {
        "far more output tokens than were asked for or streamed": tally.overcounted * plain,
        "far fewer output tokens than it streamed chunks": tally.undercounted,
        "over ten times the input tokens that were sent": tally.impossible_input * plain,
    }
    what, count = max(faults.items(), key=lambda fault: fault[1])
    if count:
        yield Notice(
            "impossible_counts" if count > 0.01 * tally.ok else "doubtful_counts",
            f"In {count} of {tally.ok} replies the server counted {what}, and the rates per token use those counts. "
            "Check how the server, or a proxy in front of it, reports usage.",
        )


def _client(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    lag, cpu = stage.client.loop_lag_ms, stage.client.cpu_share or 0.0
    name, reported = ("TTFT", stage.ttft_ms) if stage.ttft_ms else ("latency", stage.latency_ms)
    if lag is None or reported is None:
        return
    judged = (stage.duration_s or 0) >= _SHORTEST_JUDGED_S
    saturated = judged and cpu >= _SATURATED_CPU
    if effect := next(_effects_of_pauses(stage, tally, config), None):
        message = f"The client itself did not run for up to {lag.max:,.0f} ms at a time, which {effect}."
        yield Notice("client_lag", f"{message} {_CLIENT_ADVICE}")
    elif judged and lag.mean >= MATERIAL_SHARE * reported.mean and (saturated or lag.mean >= JITTER_MS):
        yield Notice(
            "client_lag",
            f"The client ran {lag.mean:.1f} ms late on average, at {cpu:.0%} of a core, against a mean {name} of "
            f"{reported.mean:.1f} ms: these figures partly measure the client. {_CLIENT_ADVICE}",
        )
    elif saturated or lag.p99 >= max(2 * JITTER_MS, MATERIAL_SHARE * reported.p50):
        yield Notice(
            "client_saturated",
            f"The client used {cpu:.0%} of a core and ran up to {lag.max:.1f} ms late, so it may have caused "
            f"the highest latencies. {_CLIENT_ADVICE}",
        )


def _effects_of_pauses(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[str]:
    """Describe each figure that would differ much without the time in which the client did not run."""
    for metric, without in tally.without_pauses.items():
        measured, label = tally.from_due[metric], METRICS[metric].label
        name = label if label.isupper() else label.lower()
        for statistic in ("p50", "p90", "p95", "p99") if len(without) else ():
            value = measured.statistic(statistic) or 0
            own = value - (without.statistic(statistic) or 0)
            if own >= max(MATERIAL_SHARE * value, _MATERIAL_PAUSE_MS):
                yield f"may be {own:,.0f} ms of the {name} {statistic} of {value:,.0f} ms"
        for objective, check in zip(config.objectives, stage.slo, strict=True):
            least = without.statistic(objective.statistic or "max") if objective.metric == metric else None
            if check.missed and least is not None and objective.allows(least):
                yield f"may be why {objective.text} was missed"
    if (window := stage.client.window_s) and stage.duration_s and not stage.load.rate:
        paused_s = tally.pauses.within(*window)
        if paused_s >= max(0.5, MATERIAL_SHARE * stage.duration_s):
            yield f"held the load back for {paused_s:.1f} of {stage.duration_s:.1f} s"
