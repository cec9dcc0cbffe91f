"""Warns where a prefix cache may flatter the figures, or served less than a conversation's history allows."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf

from txi_backend.config.run import RunConfig
from txi_backend.core.files import cache_dir
from txi_backend.core.types import Notice, Target
from txi_backend.errors import TxiError
from txi_backend.measuring.figures.counters import growth
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import Stage

_REMEMBERED_S = 24 * 3600


def cache_hits(stage: Stage, tally: Tally, config: RunConfig, prefix_caching: bool | None) -> Iterator[Notice]:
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
    return Notice("prefix_cache", message) if repeated else None


def expected_cache_hits(stage: Stage, run: RunConfig) -> float:
    """How many prompt tokens may come from the prefix cache without a warning: those that are shared on purpose."""
    # Hits that replies count are judged with the records.
    if run.load.replay or run.workload.turns or stage.tokens.cached is not None:
        return inf
    per_request = (stage.tokens.input or 0) / max(stage.requests.ok, 1)
    template = max(per_request - (stage.tokens.asked_input or inf) / max(stage.requests.ok, 1), 0)
    return stage.requests.ended * (run.workload.shared_prefix_tokens + template + 0.05 * per_request)


def sample_warnings(samples: Sequence[Sample], expected_hits: float = 0, most_tokens: float = inf) -> list[Notice]:
    """Warn if the engine's metrics show more prefix cache hits during a stage than `expected_hits`."""
    if (hits := growth(samples, most_tokens)["prefix_cache_hits"]) <= expected_hits:
        return []
    message = (
        f"The engine's metrics show {hits:,.0f} prompt tokens served from its prefix cache, which shortens TTFT. "
        "If real traffic shares no prefixes, turn that cache off (server.prefix_caching, where txi launches it)."
    )
    return [Notice("prefix_cache", message)]
