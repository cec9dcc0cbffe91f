"""Puts figures and checks together: records become a judged stage, and stages become a run's verdict."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from txi_backend.config.run import RunConfig
from txi_backend.measuring.checks.backlog import Backlog, queue_growth
from txi_backend.measuring.checks.bottleneck import advise, name_bottleneck, share_bottleneck
from txi_backend.measuring.checks.stage import check_pooled, check_stage, set_warnings
from txi_backend.measuring.figures.replicas import pooled_replicas, replica_figures
from txi_backend.measuring.figures.resources import (
    add_cache_hits,
    pool_cache_hits,
    resources,
)
from txi_backend.measuring.figures.speculation import pooled_speculation, speculation_of
from txi_backend.measuring.figures.stage import stage_figures
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.store.folder import (
    RECORDS,
    append_samples,
    read_records,
    save_report,
)
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.results import (
    ClientFacts,
    Report,
    Resources,
    Stage,
    Throughput,
    requests_per_s,
    slo_verdict,
)


def summarize(
    load: StageLoad,
    records: Iterable[Record],
    client: ClientFacts,
    config: RunConfig,
    prefix_caching: bool | None = None,
    samples: Sequence[Sample] = (),
    waived: Sequence[str] = (),
) -> Stage:
    """A stage's figures, SLO checks, resources and warnings. `prefix_caching` is the server's setting, if known."""
    burst = client.method == "burst" and not (load.rate or load.users or config.load.replay)
    backlog = Backlog(config.load)
    tally = Tally(
        backlog.watch(records) if load.rate or config.load.replay else records,
        config,
        client,
        (load.concurrency or 0) * burst,
    )
    start_s, end_s = tally.window_s or (min(tally.sends_s, default=0), tally.last_done)
    duration_s = round(end_s - start_s, 6) if end_s > start_s else None
    throughput = Throughput(**{name: work / duration_s for name, work in tally.work.items() if duration_s and tally.ok})
    stage = stage_figures(load, tally, duration_s, throughput, config)
    stage.client, stage.method, stage.waived = client, client.method, list(waived)
    add_cache_hits(stage, samples)
    stage.speculation = speculation_of(stage, tally.accepted_tokens, samples, config)
    stage.replicas = replica_figures(stage, samples)
    stage.resources = resources(samples, stage, config.load.price_per_hour)
    stage.queue_growth = queue_growth(stage, backlog)
    set_warnings(stage, check_stage(stage, tally, backlog, samples, config, prefix_caching))
    name_bottleneck(stage, samples)
    return stage


def add_stage(report: Report, run: RunConfig, folder: Path, stage: Stage, samples: Sequence[Sample]) -> None:
    """Add a finished stage to a live report, and save its samples and the report."""
    stage.repeat = sum(earlier.load == stage.load for earlier in report.stages)
    append_samples(folder, samples)
    report.stages.append(stage)
    pool_repeats(report, run, folder / RECORDS, [stage.load])
    save_report(folder, report)


def pool(stages: Sequence[Stage], records: Iterable[Record], config: RunConfig) -> Stage:
    """Combine several stages of one load, from all their records. The result is valid only if most of them are."""
    tally = Tally(records, config, ClientFacts())

    def mean(part: str, name: str) -> float | None:
        """The mean of a figure over the stages, weighted by their durations."""
        pairs = [(getattr(getattr(stage, part), name), stage.duration_s or 0) for stage in stages]
        total_s = sum(seconds for value, seconds in pairs if value is not None)
        return sum(value * seconds for value, seconds in pairs if value is not None) / total_s if total_s else None

    throughput = Throughput(*(mean("throughput", name) for name in Throughput.__struct_fields__))
    pooled = stage_figures(
        stages[0].load, tally, sum(stage.duration_s or 0 for stage in stages) or None, throughput, config
    )
    pooled.method = pooled.client.method = stages[0].method
    pooled.resources = Resources(
        joules_per_token=mean("resources", "joules_per_token"),
        cost_per_million_tokens=mean("resources", "cost_per_million_tokens"),
    )
    # The queue is empty at the start of each stage, so a short one says little against a long one.
    growing = [stage for stage in stages if stage.queue_growth]
    if 3 * sum(stage.duration_s or 0 for stage in growing) >= (pooled.duration_s or 0) and growing:
        pooled.queue_growth = growing[-1].queue_growth
    pooled.client.turn_shares = stages[-1].client.turn_shares
    pooled.waived = [code for code in stages[0].waived if all(code in stage.waived for stage in stages)]
    set_warnings(pooled, check_pooled(pooled, stages, tally, config))
    pooled.valid &= 2 * sum(stage.valid for stage in stages) > len(stages)
    pool_cache_hits(pooled, stages)
    pooled.speculation = pooled_speculation(stages)
    pooled.replicas = pooled_replicas(stages)
    share_bottleneck(pooled, stages)
    return pooled


def pool_repeats(report: Report, run: RunConfig, records: Path, loads: Iterable[StageLoad]) -> None:
    """Bring `report.pooled` up to date for these loads."""
    pooled = {stage.load: stage for stage in report.pooled}
    for load in loads:
        stages = {index: stage for index, stage in enumerate(report.stages) if stage.load == load}
        if len(stages) > 1:
            pooled[load] = pool(list(stages.values()), read_records(records, *stages), run)
    report.pooled = list(pooled.values())
    advise(report)


def judge(report: Report, run: RunConfig) -> None:
    """Set the report's `valid`, `slo_met`, `share_of_bound` and `capacity_requests_per_s` from its stages."""
    at_capacity = report.judged().get(report.capacity) if report.capacity else None
    report.capacity_requests_per_s = requests_per_s(at_capacity[-1]) if at_capacity else None
    bound, fastest = report.server.tokens_per_s_bound, report.fastest_stream()
    report.share_of_bound = fastest[1] / bound if bound and fastest else None
    # A search overloads the server on purpose, so not all of its stages need to be valid.
    sound = any if run.load.search else all
    report.valid = report.complete and bool(report.stages) and sound(stage.valid for stage in report.stages)
    if not run.slo:
        report.slo_met = None
    elif not report.valid or run.load.search:
        report.slo_met = report.valid and report.capacity is not None
    else:
        report.slo_met = slo_verdict(stage for stages in report.judged().values() for stage in stages)
