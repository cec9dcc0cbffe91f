"""The accepted length of speculative decoding, from a stage's replies or else from the engine's metrics."""

from collections.abc import Sequence
from statistics import fmean

from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.measuring.figures.counters import growth
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import Speculation, Stage


def speculation_of(
    stage: Stage, accepted: int | None, samples: Sequence[Sample], config: RunConfig
) -> Speculation | None:
    """None if the server does not speculate, or does not say how it fares. `accepted` is the replies' count."""
    is_asked = isinstance(config.server, ServerConfig) and config.server.speculates
    if accepted or (accepted == 0 and is_asked):
        steps = (stage.tokens.output or 0) - stage.requests.ok - accepted  # A reply's first token is its prefill's.
        return Speculation(1 + accepted / steps) if steps > 0 else None
    grown = growth(samples)
    if "speculation_steps" in grown and (grown["speculation_steps"] or grown["work"]):
        return Speculation(1 + grown["accepted_tokens"] / max(grown["speculation_steps"], 1))
    lengths = [length for sample in samples if (length := sample.engine.get("accepted_length"))]
    return Speculation(fmean(lengths)) if lengths else None


def pooled_speculation(stages: Sequence[Stage]) -> Speculation | None:
    known = [(stage.tokens.output or 0, stage.speculation.accepted_length) for stage in stages if stage.speculation]
    steps = sum(tokens / length for tokens, length in known)
    return Speculation(sum(tokens for tokens, _ in known) / steps) if steps else None
