"""Warns where the requests did not arrive as the load describes: too slowly, in waves, or in one burst."""

from collections.abc import Iterator

from txi_backend.config.run import RunConfig
from txi_backend.core.types import Notice
from txi_backend.measuring.checks.validity import JITTER_MS, MATERIAL_SHARE
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.figures.timeline import in_waves
from txi_backend.measuring.store.results import Stage


def load_not_reached(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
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


def waves(stage: Stage, tally: Tally, config: RunConfig) -> Iterator[Notice]:
    slots, ttft = stage.load.concurrency, stage.ttft_ms
    if not (slots and slots > 1 and stage.latency_ms and stage.tokens.output) or stage.load.rate or config.load.replay:
        return
    bunched = in_waves(tally.sends_s, stage.latency_ms.mean / 1000, slots)
    if stage.method == "steady" and bunched:
        yield Notice(
            "waves",
            "The measured requests still arrived in waves, so each waited behind the rest of its wave. Vary the "
            "lengths, as in --output-tokens 100-156, or use --rate.",
        )
    elif stage.method == "burst" and ttft and not config.load.burst:
        later = tally.ttft_after_first_wave
        # If all waves are like the first, or there is only one, the quickest request is the baseline.
        quickest = tally.metrics["ttft"].ranked(0)
        usual = {name: (not bunched and later.statistic(name)) or quickest for name in ("p50", "p90", "p95", "p99")}
        if shaped := [name for name, ms in usual.items() if getattr(ttft, name) > 1.3 * ms + JITTER_MS]:
            yield Notice(
                "opening_burst",
                f"All {slots} slots started at once, and that burst shapes TTFT {', '.join(shaped)}. To measure the "
                "steady state, drop --requests or add --duration, and keep the warm-up. To measure the burst, add "
                "--burst.",
            )
