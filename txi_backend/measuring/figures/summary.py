"""Turns records and samples into a stage's figures, and stages into a run's verdict, for live and rebuilt reports.

docs/metrics.md defines each figure. An undefined figure is None, never 0.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from txi_backend.config.run import LoadConfig, RunConfig, WorkloadConfig
from txi_backend.config.slo import VALID_SHARE, Objective
from txi_backend.core.metrics import METRICS
from txi_backend.core.types import Notice, Progress
from txi_backend.errors import InputError
from txi_backend.measuring.checks.audit import audit, evidence, less_work
from txi_backend.measuring.checks.backlog import Backlog, growing_queue, queue_growth, too_brief
from txi_backend.measuring.checks.bottleneck import advise, name_bottleneck, share_bottleneck
from txi_backend.measuring.checks.validity import INVALIDATING, UNREPRESENTATIVE, check_validity, failures
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.figures.turns import wrong_mix
from txi_backend.measuring.figures.usage import (
    add_cache_hits,
    busy_host,
    expected_cache_hits,
    most_input_tokens,
    pool_cache_hits,
    resources,
    sample_warnings,
)
from txi_backend.measuring.store.folder import (
    RECORDS,
    append_samples,
    load_report,
    read_records,
    read_samples,
    save_report,
    stage_records,
)
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.results import (
    ClientFacts,
    Report,
    Requests,
    Resources,
    SloCheck,
    Stage,
    Throughput,
    Tokens,
    WorkloadFacts,
    slo_verdict,
)

_BATCH = 256


def summarize(
    load: StageLoad,
    records: Iterable[Record],
    client: ClientFacts,
    config: RunConfig,
    prefix_caching: bool | None = None,
    samples: Sequence[Sample] = (),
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
    stage = _figures(load, tally, duration_s, throughput, config)
    stage.client, stage.method = client, client.method
    add_cache_hits(stage, samples)
    stage.resources = resources(samples, stage, config.load.price_per_hour)
    stage.queue_growth = queue_growth(stage, backlog)
    notices = [
        *check_validity(stage, tally, config),
        *growing_queue(stage, config.load),
        *_wrong_mix(stage, config),
        *(too_brief(stage, backlog) if config.slo else ()),
        *less_work(stage, config),
        *audit(stage, tally, config, prefix_caching),
        *sample_warnings(samples, expected_cache_hits(stage, config), most_input_tokens(stage)),
        *filter(None, [busy_host(samples)]),
    ]
    stage.warnings = sorted(notices, key=lambda notice: notice.code not in INVALIDATING)
    stage.valid = not any(notice.code in INVALIDATING for notice in notices)
    stage.representative = _is_representative(stage)
    name_bottleneck(stage, samples)
    return stage


def _is_representative(stage: Stage) -> bool:
    return not any(notice.code in UNREPRESENTATIVE for notice in stage.warnings)


def _wrong_mix(stage: Stage, config: RunConfig) -> list[Notice]:
    """Without an SLO, turns that do not fit the server's context are a finding, which has its own warning."""
    return [] if stage.figure("conversations.outgrew") and not config.slo else list(wrong_mix(stage))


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
    pooled = _figures(stages[0].load, tally, sum(stage.duration_s or 0 for stage in stages) or None, throughput, config)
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
    brief = [notice for stage in stages for notice in stage.warnings if notice.code == "rate_too_brief"]
    pooled.warnings = [
        *failures(pooled, tally, config),
        *growing_queue(pooled, config.load),
        *_wrong_mix(pooled, config),
        *brief[len(stages) - 1 :],
        *less_work(pooled, config),
        *evidence(pooled),
    ]
    pooled.representative = _is_representative(pooled)
    sound = not any(notice.code in INVALIDATING for notice in pooled.warnings)
    pooled.valid = sound and 2 * sum(stage.valid for stage in stages) > len(stages)
    pool_cache_hits(pooled, stages)
    share_bottleneck(pooled, stages)
    return pooled


def _figures(
    load: StageLoad, tally: Tally, duration_s: float | None, throughput: Throughput, config: RunConfig
) -> Stage:
    objectives, pace = config.objectives, throughput.requests_per_s
    statistics: dict[str, Any] = {METRICS[name].field: values.stats() for name, values in tally.metrics.items()}
    statistics |= {METRICS[name].due_field: values.stats() for name, values in tally.from_due.items()}
    requests = Requests(tally.ok, tally.errors.total(), tally.cancelled, tally.unmeasured)
    stage = Stage(
        load=load,
        duration_s=duration_s,
        requests=requests,
        errors=dict(tally.errors.most_common()),
        tokens=Tokens(**tally.tokens),
        throughput=throughput,
        send_lag_ms=tally.send_lag.stats(),
        slo=[_check(objective, tally, requests) for objective in objectives],
        goodput_per_s=pace * tally.good / tally.ok if objectives and pace is not None and tally.ok else None,
        replies=tally.checks.figures(),
        **statistics,
    )
    if tally.turns:
        tally.turns.fill(stage)
    elif stage.tokens.cached is not None and stage.tokens.input:
        stage.cache.hit_share = min(stage.tokens.cached / stage.tokens.input, 1.0)
    return stage


class _Lengths:
    """The lengths of the measured requests that succeeded, as the server counted them."""

    def __init__(self) -> None:
        self._requests, self._counts, self._totals, self._longest = 0, [0, 0, 0], [0, 0, 0], [0, 0, 0]

    def add(self, records: list[Record]) -> None:
        pairs = [(r.input_tokens, r.output_tokens) for r in records if r.measured and not r.error]
        self._requests += len(pairs)
        inputs = [given for given, _ in pairs if given is not None]
        outputs = [generated for _, generated in pairs if generated is not None]
        sequences = [given + (generated or 0) for given, generated in pairs if given is not None]
        for k, lengths in enumerate((inputs, outputs, sequences)):
            self._counts[k] += len(lengths)
            self._totals[k] += sum(lengths)
            self._longest[k] = max([self._longest[k], *lengths])

    def facts(self) -> WorkloadFacts:
        parts = zip(self._totals, self._counts, self._longest, strict=True)
        isl, osl, sequence = ((total / count, longest) if count else (None, None) for total, count, longest in parts)
        return WorkloadFacts(self._requests, *isl, *osl, *sequence)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    remaining = iter(records)
    return iter(lambda: list(islice(remaining, _BATCH)), [])


def workload_facts(records: Iterable[Record]) -> WorkloadFacts:
    lengths = _Lengths()
    for batch in _batches(records):
        lengths.add(batch)
    return lengths.facts()


def _check(objective: Objective, tally: Tally, requests: Requests) -> SloCheck:
    """Check one objective. It is not met if its metric was not measured, or if too few requests show that it holds."""
    if objective.metric == VALID_SHARE:
        value, count = tally.checks.least_share(), requests.ok
    elif objective.statistic is None:
        value, count = tally.error_rate, requests.ended
    else:
        values = {**tally.metrics, **tally.from_due}[objective.metric]
        value, count = values.statistic(objective.statistic), min(len(values), tally.ok)
    if value is None or not objective.allows(value):
        return SloCheck(objective.text, value, False)
    needed = objective.requests_needed
    return SloCheck(objective.text, value, count >= needed, None if count >= needed else needed)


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
    """Set the report's `valid`, `slo_met` and `share_of_bound` from its stages."""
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


def rebuild(folder: Path, progress: Progress = lambda *_: None) -> Report:
    """The saved report with every figure computed again. Nothing is written."""
    saved = load_report(folder)
    if not saved.stages:
        return saved
    if not (folder / RECORDS).exists():
        saved.warnings.append(Notice("no_records", f"{RECORDS} is missing, so these are the figures as saved."))
        return saved
    config, samples = _saved_config(saved), read_samples(folder)
    rebuilt, lengths, read = {}, _Lengths(), 0
    total = sum(stage.requests.ended + stage.requests.cancelled for stage in saved.stages)

    def noted(batch: list[Record]) -> list[Record]:
        nonlocal read
        lengths.add(batch)
        progress(f"Reading the records of {folder}", read := read + len(batch), total)
        return batch

    for index, own_records in stage_records(folder, len(saved.stages)):
        old, taken = saved.stages[index], [sample for sample in samples if sample.stage == index]
        records = chain.from_iterable(map(noted, _batches(own_records)))
        rebuilt[index] = summarize(old.load, records, old.client, config, saved.server.prefix_caching, taken)
        if not taken:
            rebuilt[index].resources = old.resources
    stages = []
    for index, old in enumerate(saved.stages):
        new = rebuilt.get(index) or replace(old, requests=Requests())
        found, expected = (stage.requests.ended + stage.requests.cancelled for stage in (new, old))
        if found < expected:
            raise InputError(
                f"{folder / RECORDS} holds {found} of stage {index}'s {expected} requests, "
                "so the figures cannot be rebuilt; copy the whole run folder again"
            )
        # Some warnings, such as that of an interrupted stage, cannot be computed from the saved files.
        codes = {notice.code for notice in new.warnings}
        kept = [notice for notice in old.warnings if notice.code not in codes]
        valid = new.valid and (old.valid or not kept)
        stages.append(replace(new, repeat=old.repeat, warnings=new.warnings + kept, valid=valid))
    report = replace(saved, stages=stages, workload=lengths.facts() if rebuilt else saved.workload, pooled=[])
    pool_repeats(report, config, folder / RECORDS, report.by_load())
    for stage in [*stages, *report.pooled]:
        _keep_verdict(stage, saved.by_load()[stage.load])
    judge(report, config)
    return report


def _keep_verdict(stage: Stage, saved: list[Stage]) -> None:
    """Keep a limit as met in a run that was saved before txi asked for as many requests, or as much work, for that."""
    met = {check.objective for old in saved for check in old.slo if check.met}
    for check in stage.slo:
        if check.needed and check.objective in met:
            check.met, check.needed = True, None
    if not any(notice.code == "less_work" for old in saved for notice in old.warnings):
        stage.warnings = [notice for notice in stage.warnings if notice.code != "less_work"]
        stage.representative = _is_representative(stage)
    if not any(check.needed for check in stage.slo):
        stage.warnings = [notice for notice in stage.warnings if notice.code != "slo_not_shown"]


def _saved_config(report: Report) -> RunConfig:
    """The settings that figures depend on. They are not validated, since secrets are masked and files may be gone."""
    workload = WorkloadConfig.model_construct(**report.config.get("workload", {}))
    load = LoadConfig.model_construct(**report.config.get("load", {}))
    return RunConfig.model_construct(server=None, workload=workload, load=load, slo=report.config.get("slo", []))  # type: ignore[arg-type]
