"""Runs every check on a stage, and sets its warnings and its verdict."""

from collections.abc import Iterable, Iterator, Sequence

from txi_backend.config.run import RunConfig
from txi_backend.core.types import Notice
from txi_backend.core.warning_table import Effect
from txi_backend.measuring.checks.backlog import Backlog, growing_queue, too_brief
from txi_backend.measuring.checks.balance import uneven_replicas
from txi_backend.measuring.checks.busy_host import busy_host
from txi_backend.measuring.checks.conversations import conversation_warnings, wrong_mix
from txi_backend.measuring.checks.load_shape import load_not_reached, waves
from txi_backend.measuring.checks.prefix_cache import cache_hits, expected_cache_hits, sample_warnings
from txi_backend.measuring.checks.sample_size import check_sample_size, evidence
from txi_backend.measuring.checks.structured_replies import check_replies
from txi_backend.measuring.checks.tokens import check_lengths, check_streams, less_work
from txi_backend.measuring.checks.validity import check_validity, failures
from txi_backend.measuring.figures.resources import most_input_tokens
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.store.records import Sample
from txi_backend.measuring.store.results import Stage


def check_stage(
    stage: Stage,
    tally: Tally,
    backlog: Backlog,
    samples: Sequence[Sample],
    config: RunConfig,
    prefix_caching: bool | None,
) -> Iterator[Notice]:
    yield from check_validity(stage, tally, config)
    yield from growing_queue(stage, config.load)
    yield from _wrong_mix(stage, config)
    yield from too_brief(stage, backlog) if config.slo else ()
    yield from less_work(stage, config)
    yield from load_not_reached(stage, tally, config)
    if tally.ok:
        yield from () if stage.conversations else waves(stage, tally, config)
        yield from check_lengths(stage, tally)
        if stage.conversations:
            yield from conversation_warnings(stage, prefix_caching)
        else:
            yield from cache_hits(stage, tally, config, prefix_caching)
        yield from check_streams(tally, config)
        yield from check_replies(tally.checks)
        yield from check_sample_size(stage, config)
    yield from sample_warnings(samples, expected_cache_hits(stage, config), most_input_tokens(stage))
    yield from uneven_replicas(stage)
    yield from filter(None, [busy_host(samples)])


def check_pooled(pooled: Stage, stages: Sequence[Stage], tally: Tally, config: RunConfig) -> Iterator[Notice]:
    """The checks that apply to the requests of several stages together."""
    yield from failures(pooled, tally, config)
    yield from growing_queue(pooled, config.load)
    yield from _wrong_mix(pooled, config)
    brief = [notice for stage in stages for notice in stage.warnings if notice.code == "rate_too_brief"]
    yield from brief[len(stages) - 1 :]  # Only if every stage was too brief.
    yield from less_work(pooled, config)
    yield from evidence(pooled)


def set_warnings(stage: Stage, notices: Iterable[Notice]) -> None:
    """Give a stage these warnings, and the verdict that follows from them."""
    held = [notice for notice in notices if notice.code not in stage.waived]
    for check in stage.slo if "slo_not_shown" in stage.waived else ():
        check.met, check.needed = not check.missed, None
    stage.warnings = sorted(held, key=lambda notice: notice.effect is not Effect.INVALID)
    stage.valid = not any(notice.effect is Effect.INVALID for notice in stage.warnings)
    stage.representative = not any(notice.effect is Effect.UNREPRESENTATIVE for notice in stage.warnings)


def _wrong_mix(stage: Stage, config: RunConfig) -> list[Notice]:
    """Without an SLO, turns that do not fit the server's context are a finding, which has its own warning."""
    return [] if stage.figure("conversations.outgrew") and not config.slo else list(wrong_mix(stage))
