"""A stage's check of itself: when not to believe its figures, and what to do. docs/metrics.md lists the codes."""

from collections.abc import Iterator

from txi_backend.config.run import RunConfig
from txi_backend.config.values import Notice
from txi_backend.measuring.results import Stage
from txi_backend.measuring.tally import Tally

INVALIDATING = frozenset({"no_results", "too_many_errors", "client_lag"})

_SATURATED_CPU = 0.9
_MATERIAL_SHARE = 0.2
# Below this, lag is the scheduler's ordinary jitter, such as a CPU server on the same cores causes.
_JITTER_MS = 10.0
_SHORTEST_JUDGED_S = 0.5

_ADVICE = {
    "overloaded": "Lower the load, or raise the server's max_concurrent_requests.",
    "timeout": "Lower the load, or raise --request-timeout.",
    "unauthorized": "Check the API key.",
    "invalid_request": "Check the workload against the server's limits.",
    "not_found": "Check the URL, the model's name and --api.",
    "client_limit": "This machine ran out of sockets; raise `ulimit -n`, or lower the load.",
    "connect": "Check that the server is still running.",
}


def audit(stage: Stage, tally: Tally, config: RunConfig) -> list[Notice]:
    """The stage's warnings, the gravest first."""
    notices = [*_failures(stage, tally, config), *_client(stage, tally), *_load(stage, tally, config)]
    if tally.ok:
        notices += [*_lengths(stage, tally), *_streams(tally), *_samples(stage, tally)]
    return sorted(notices, key=lambda notice: notice.code not in INVALIDATING)


def _failures(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    failed, total = stage.requests.failed, stage.requests.failed + tally.ok
    if failed:
        worst = next(iter(stage.errors))
        causes = ", ".join(f"{count} {cause}" for cause, count in stage.errors.items())
        example = f" The first {worst}: {tally.messages[worst].rstrip('.')}." if tally.messages[worst] else ""
        advice = _ADVICE.get(worst, "See the server's log.")
        code = "too_many_errors" if failed / total > config.load.max_error_rate else "requests_failed"
        yield Notice(code, f"{failed} of {total} requests failed ({causes}).{example} {advice}")
    if not tally.ok or stage.tokens.output == 0:
        what = "No token arrived" if tally.ok or "no_tokens" in stage.errors else "No request succeeded"
        yield Notice("no_results", f"{what}, so nothing was measured. Try the server with `txi check`.")


def _client(stage: Stage, tally: Tally) -> Iterator[Notice]:
    lag, cpu = stage.client.loop_lag_ms, stage.client.cpu_share or 0.0
    name, reported = ("TTFT", stage.ttft_ms) if stage.ttft_ms else ("latency", stage.latency_ms)
    if lag is None or reported is None:
        return
    judged = (stage.duration_s or 0) >= _SHORTEST_JUDGED_S
    saturated = judged and cpu >= _SATURATED_CPU
    advice = "Add --workers, or give the client cores of its own."
    if judged and lag.mean >= _MATERIAL_SHARE * reported.mean and (saturated or lag.mean >= _JITTER_MS):
        yield Notice(
            "client_lag",
            f"The client ran {lag.mean:.1f} ms late on average, at {cpu:.0%} of a core, against a mean {name} of "
            f"{reported.mean:.1f} ms: these figures partly measure the client. {advice}",
        )
    elif saturated or lag.p99 >= max(2 * _JITTER_MS, _MATERIAL_SHARE * reported.p50):
        yield Notice(
            "client_saturated",
            f"The client used {cpu:.0%} of a core and ran up to {lag.max:.1f} ms late, so the highest latencies "
            f"may be its own. {advice}",
        )


def _load(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    load, lag, window = stage.load, stage.send_lag_ms, stage.duration_s
    if not (lag and window):
        return
    if load.rate or config.load.replay:
        sent, planned_s, taken_s = (
            len(tally.send_lag),
            tally.last_due - tally.first_due,
            tally.last_sent - tally.first_sent,
        )
        behind = taken_s > 1.05 * planned_s + 0.05 or tally.unsent > 0.05 * sent
        if behind or lag.p95 >= max(5 * _JITTER_MS, _MATERIAL_SHARE * (tally.latency.statistic("p50") or 0)):
            rate = f" at {(sent - 1) / taken_s:.4g}/s" if taken_s else ""
            asked = f" where {load.rate:g}/s was asked for" if load.rate else ""
            unsent = f", and {tally.unsent} never left" if tally.unsent else ""
            capped = load.concurrency and (stage.client.peak_in_flight or load.concurrency) >= load.concurrency
            advice = f"They waited for the cap of {load.concurrency}; raise it" if capped else "Add --workers"
            yield Notice(
                "load_not_reached",
                f"Requests left{rate}{asked}, up to {lag.max:.0f} ms late{unsent}. Latency from the due time counts "
                f"that wait in. {advice}, or lower the rate.",
            )
    elif load.concurrency and not tally.cancelled and tally.open_s / window < 0.8 * load.concurrency:
        # Without a limit in time, the gap between a reply and the next send is the only other cause.
        waits = lag.mean > 0.1 * (tally.latency.statistic("mean") or lag.mean)
        advice = "Add --workers, and check that the server keeps connections open" if waits else "Run the stage longer"
        yield Notice(
            "load_not_reached",
            f"On average {tally.open_s / window:.1f} requests were open, not {load.concurrency}, so throughput may "
            f"be understated. {advice}.",
        )


def _lengths(stage: Stage, tally: Tally) -> Iterator[Notice]:
    tokens, ok = stage.tokens, tally.ok
    if tally.short > 0.05 * ok:
        yield Notice(
            "short_replies",
            f"{tally.short / ok:.0%} of the replies ended early: {tokens.output} tokens came where "
            f"{tokens.asked_output} were asked for. Rates count what came. Use ignore_eos where the engine has it "
            "(TGI has not), or prompts that run longer.",
        )
    if tally.truncated:
        yield Notice(
            "truncated_input",
            f"In {tally.truncated} of {ok} requests the server counted fewer input tokens than were sent "
            f"({tokens.input} of {tokens.asked_input} in all). Rates count the server's. Shorten the inputs, or check "
            "that --tokenizer is the model's.",
        )
    hits = []
    if tally.unexpected_cached > 0.05 * (tokens.input or 0):
        hits.append(f"the server took {tokens.cached} of {tokens.input} input tokens from its cache")
    if tokens.output is not None and stage.client.reused_prompts > 0.05 * ok:
        hits.append(f"{stage.client.reused_prompts} prompts had been sent before")
    if hits:
        yield Notice(
            "prefix_cache",
            f"A prefix cache may flatter TTFT: {' and '.join(hits)}. Use more prompts or another seed, or set "
            "prefix_caching to false.",
        )
    if tally.estimated:
        yield Notice(
            "estimated_tokens",
            f"{tally.estimated} of {ok} replies came without token counts, so theirs are estimates. Have the server "
            "report usage.",
        )


def _streams(tally: Tally) -> Iterator[Notice]:
    if tally.buffered > 0.5 * len(tally.ttft):
        yield Notice(
            "buffered_stream",
            f"{tally.buffered} of {len(tally.ttft)} streams arrived all at once, so TTFT, TPOT and ITL mean nothing "
            "here. Turn off buffering in the proxy, or go straight to the server.",
        )
    # One token more than chunks is usual: the end-of-text token has no text.
    elif tally.streamed_tokens - len(tally.ttft) > 1.1 * tally.chunks:
        yield Notice(
            "multi_token_chunks",
            f"A chunk carried {tally.streamed_tokens / tally.chunks:.1f} tokens on average, so ITL is the gap between "
            "chunks. Read TPOT for the time a token.",
        )


def _samples(stage: Stage, tally: Tally) -> Iterator[Notice]:
    if unsure := [name for name, needed in (("p90", 10), ("p95", 20), ("p99", 100)) if tally.ok < needed]:
        counted = "1 request is" if tally.ok == 1 else f"{tally.ok} requests are"
        yield Notice(
            "few_samples",
            f"{counted} too few for {', '.join(unsure)}. Raise --requests or --duration to get 100.",
        )
    if stage.client.settled is False:
        yield Notice("not_stable", "The mean latency had not settled when the stage ended. Raise --duration.")
