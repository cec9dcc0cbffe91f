"""The warnings that leave a stage valid, but say how to read its figures. docs/metrics.md lists the codes."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import suppress

from txi_backend.config.run import RunConfig
from txi_backend.core.files import cache_dir
from txi_backend.core.types import Notice, Target
from txi_backend.errors import TxiError
from txi_backend.measuring.checks.validity import JITTER_MS, MATERIAL_SHARE
from txi_backend.measuring.figures.activity import in_waves
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.figures.turns import conversation_warnings
from txi_backend.measuring.load.stages import DEFAULT_S
from txi_backend.measuring.store.results import Stage


def audit(stage: Stage, tally: Tally, config: RunConfig, prefix_caching: bool | None) -> Iterator[Notice]:
    yield from _load(stage, tally, config)
    if tally.ok:
        yield from () if stage.conversations else _waves(stage, tally, config)
        yield from _lengths(stage, tally)
        if stage.conversations:
            yield from conversation_warnings(stage, prefix_caching)
        else:
            yield from _cache(stage, tally, config, prefix_caching)
        yield from _streams(tally, config)
        yield from tally.checks.warnings()
        yield from _samples(stage, config)


def _load(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    load, lag, window = stage.load, stage.send_lag_ms, stage.duration_s
    if not (lag and window):
        return
    if load.rate or config.load.replay:
        sent, planned_s, taken_s = (
            len(tally.send_lag),
            tally.last_due - tally.first_due,
            max(tally.sends_s) - min(tally.sends_s),
        )
        behind = taken_s > 1.05 * planned_s + 0.05 or tally.unsent > 0.05 * sent
        if behind or lag.p95 >= max(5 * JITTER_MS, MATERIAL_SHARE * (tally.metrics["latency"].statistic("p50") or 0)):
            rate = f" at {(sent - 1) / taken_s:.4g}/s" if taken_s else ""
            asked = f" where {load.rate:g}/s was asked for" if load.rate and not stage.conversations else ""
            unsent = f", and {tally.unsent} never left" if tally.unsent else ""
            capped = load.concurrency and (stage.client.peak_in_flight or load.concurrency) >= load.concurrency
            advice = f"They waited for the cap of {load.concurrency}; raise it" if capped else "Add --workers"
            if load.users and not capped:
                advice = f"Conversations may have waited for the cap of {load.users} users; raise it"
            yield Notice(
                "load_not_reached",
                f"Requests left{rate}{asked}, up to {lag.max:.0f} ms late{unsent}. Latency from the due time counts "
                f"that wait in. {advice}, or lower the rate.",
            )
    elif load.users:  # Users who think have no request open.
        return
    elif load.concurrency and not tally.cancelled and tally.open_s / window < 0.8 * load.concurrency:
        # Either the stage was too short, or the client was slow to send after each reply.
        waits = lag.mean > 0.1 * (tally.metrics["latency"].statistic("mean") or lag.mean)
        advice = "Add --workers, and check that the server keeps connections open" if waits else "Run the stage longer"
        yield Notice(
            "load_not_reached",
            f"On average {tally.open_s / window:.1f} requests were open, not {load.concurrency}, so throughput may "
            f"be understated. {advice}.",
        )


def _waves(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    slots, ttft = stage.load.concurrency, stage.ttft_ms
    if not (slots and slots > 1 and stage.latency_ms and stage.tokens.output) or stage.load.rate or config.load.replay:
        return
    waves = in_waves(tally.sends_s, stage.latency_ms.mean / 1000, slots)
    if stage.method == "steady" and waves:
        yield Notice(
            "waves",
            "The measured requests still arrived in waves, so each waited behind the rest of its wave. Vary the "
            "lengths, as in --output-tokens 100-156, or use --rate.",
        )
    elif stage.method == "burst" and ttft and not config.load.burst:
        later = tally.ttft_after_first_wave
        # If all waves are like the first, or there is only one, the quickest request is the baseline.
        quickest = tally.metrics["ttft"].ranked(0)
        usual = {name: (not waves and later.statistic(name)) or quickest for name in ("p50", "p90", "p95", "p99")}
        if shaped := [name for name, ms in usual.items() if getattr(ttft, name) > 1.3 * ms + JITTER_MS]:
            yield Notice(
                "opening_burst",
                f"All {slots} slots started at once, and that burst shapes TTFT {', '.join(shaped)}. To measure the "
                "steady state, drop --requests or add --duration, and keep the warm-up. To measure the burst, add "
                "--burst.",
            )


_SHORTEST_CUT = 512
"""Generators take at least this many tokens, so a low count for a shorter prompt is only another way of counting."""


def less_work(stage: Stage, config: RunConfig) -> Iterator[Notice]:
    """An SLO is not shown by a generator that did under half of what the workload asked of it."""
    tokens, workload = stage.tokens, config.workload
    if not (config.slo and tokens.asked_output):
        return
    may_end = not workload.ignore_eos or stage.replies or {"stop", "ignore_eos"} & set(workload.extra_body or ())
    sent = tokens.asked_input or 0
    if tokens.input and 2 * tokens.input < sent and sent >= _SHORTEST_CUT * stage.requests.ok:
        found = f"read {tokens.input:,} of the {sent:,} tokens that were sent"
        advice = "Raise its limit on inputs, or shorten them."
    elif tokens.output and 2 * tokens.output < tokens.asked_output and not may_end:
        found = f"wrote {tokens.output:,} of the {tokens.asked_output:,} tokens that were asked for"
        advice = "If replies of their natural length are what you want to judge, add --no-ignore-eos."
    else:
        return
    yield Notice("less_work", f"The server {found}, so these requests do not show the SLO for this workload. {advice}")


def _lengths(stage: Stage, tally: Tally) -> Iterator[Notice]:
    tokens, ok = stage.tokens, tally.ok
    if tally.short > 0.05 * ok:
        yield Notice(
            "short_replies",
            f"{tally.short / ok:.0%} of the replies ended early: {tokens.output} tokens came where "
            f"{tokens.asked_output} were asked for. Throughput counts the tokens that came. Use ignore_eos where the "
            "engine has it (TGI does not), or prompts that run longer. Replies that follow a schema or call a tool end "
            "by themselves.",
        )
    if tally.truncated:
        yield Notice(
            "truncated_input",
            f"In {tally.truncated} of {ok} requests the server counted fewer input tokens than were sent "
            f"({tokens.input} of {tokens.asked_input} in all). Throughput uses the server's count. Shorten the "
            "inputs, or check that --tokenizer is the model's.",
        )
    if tally.long > 0.01 * ok:
        yield Notice(
            "long_replies",
            f"{tally.long} of {ok} replies were longer than asked for: {tokens.output} tokens came where "
            f"{tokens.asked_output} were asked for. Throughput counts the tokens that came. Check that the server "
            "honours max_tokens.",
        )
    if tally.padded > 0.01 * ok:
        yield Notice(
            "long_input",
            f"In {tally.padded} of {ok} requests the server counted over twice the input tokens that were sent "
            f"({tokens.input} for {tokens.asked_input} in all). Throughput uses the server's count. Look for a "
            "prompt that the server adds, and check that --tokenizer is the model's.",
        )
    if tally.estimated:
        yield Notice(
            "estimated_tokens",
            f"{tally.estimated} of {ok} replies came without token counts, so txi estimated them. Have the server "
            "report usage.",
        )


def _cache(stage: Stage, tally: Tally, config: RunConfig, prefix_caching: bool | None) -> Iterator[Notice]:
    """Warn of cache hits that the server counted. Without a count, warn of repeated prompts if caching may be on."""
    tokens, reused, hit = stage.tokens, stage.client.reused_prompts, None
    if tokens.cached is not None:
        if tally.unexpected_cached > 0.05 * (tokens.input or 0) and (reused or not config.load.replay):
            hit = f"the server took {tokens.cached} of {tokens.input} input tokens from its cache"
    elif tokens.output is not None and reused > 0.05 * tally.ok and prefix_caching is not False:
        hit = f"{reused} prompts had been sent before"
    if hit:
        advice = "Use more prompts or another seed, or turn the server's prefix cache off."
        yield Notice("prefix_cache", f"A prefix cache may flatter TTFT: {hit}. {advice}")


def _streams(tally: Tally, config: RunConfig) -> Iterator[Notice]:
    if tally.buffered > 0.5 * tally.streams:
        yield Notice(
            "buffered_stream",
            f"{tally.buffered} of {tally.streams} streams arrived all at once, so TTFT, TPOT and ITL mean nothing "
            "here. Turn off buffering in the proxy, or go straight to the server.",
        )
    elif tally.withheld > 0.05 * tally.streams:
        yield Notice(
            "withheld_tokens",
            f"In {tally.withheld} of {tally.streams} streams the server withheld tokens, such as reasoning or the "
            "start of a tool call. TTFT includes the time that they took. TPOT leaves them out, and is null where "
            "their number is unknown.",
        )
    elif tally.untimed > 0.5 * tally.streams:
        yield Notice(
            "untimed_tokens",
            f"In {tally.untimed} of {tally.streams} streams the tokens did not arrive one after another, so they "
            "have no TPOT. Turn off buffering in the proxy, or go straight to the server.",
        )
    # One token more than chunks is usual: the end-of-text token has no text.
    elif tally.streamed_tokens - tally.streams > 1.1 * tally.chunks:
        yield Notice(
            "multi_token_chunks",
            f"The server counted {tally.streamed_tokens / tally.chunks:.1f} tokens per chunk, so ITL is the gap "
            "between chunks and not between tokens. It sends several at once, or does not stream some."
            + ("" if config.workload.dataset else " If that is speculative decoding, random prompts misjudge it."),
        )


def _samples(stage: Stage, config: RunConfig) -> Iterator[Notice]:
    load, ok = config.load, stage.requests.ok
    if load.search:  # A search's first stages are short on purpose, and it lengthens those that decide.
        return
    default = not (load.requests or load.duration or load.until_stable or load.replay)
    timed_out = default and (stage.duration_s or 0) >= 0.9 * DEFAULT_S
    if unsure := [name for name, needed in (("p90", 10), ("p95", 20), ("p99", 100)) if ok < needed]:
        counted = "1 request is" if ok == 1 else f"{ok} requests are"
        bound = f" A default stage ends after {DEFAULT_S:g} s, unless an SLO needs more." if timed_out else ""
        advice = "Raise --requests or --duration to get 100."
        yield Notice("few_samples", f"{counted} too few for {', '.join(unsure)}.{bound} {advice}")
    if load.repeats == 1:
        yield from evidence(stage)
    if stage.client.settled is False:
        yield Notice("not_stable", "The mean latency had not settled when the stage ended. Raise --duration.")


def evidence(stage: Stage) -> Iterator[Notice]:
    """Warn if a limit was kept, but by too few requests to show that it is met."""
    if unshown := [f"{check.objective} needs {check.needed}" for check in stage.slo if check.needed]:
        yield Notice(
            "slo_not_shown",
            f"The measured values keep the limit, but too few requests prove it: {' and '.join(unshown)}, and the "
            f"stage had {stage.requests.ok}. Raise --requests or --duration.",
        )


_REMEMBERED_S = 24 * 3600


def repeated_seed(target: Target, seed: int) -> Notice | None:
    """Record that this server gets this seed's prompts, and return a warning if it got them in the last day."""
    repeated = False
    with suppress(OSError, TxiError):  # Without a cache folder, only the server's own counts can tell.
        folder = cache_dir() / "seeds"
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.iterdir():
            if time.time() - old.stat().st_mtime > _REMEMBERED_S:
                old.unlink(missing_ok=True)
        mark = folder / hashlib.sha256(f"{target.url} {target.model} {seed}".encode()).hexdigest()[:16]
        repeated = mark.exists()
        mark.touch()
    message = (
        f"An earlier run sent this server the prompts of seed {seed}, and the server does not count hits of its prefix "
        "cache, which may flatter TTFT. Change or drop --seed, restart the server, or turn that cache off."
    )
    return Notice("prefix_cache_risk", message) if repeated else None
