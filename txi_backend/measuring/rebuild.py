"""Computes a saved run's figures again from its records."""

from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from txi_backend.config.run import LoadConfig, RunConfig, WorkloadConfig
from txi_backend.core.types import Notice, Progress
from txi_backend.core.warning_table import meaning
from txi_backend.errors import InputError
from txi_backend.measuring.figures.lengths import Lengths, batches
from txi_backend.measuring.store.folder import (
    RECORDS,
    load_report,
    read_samples,
    stage_records,
)
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.results import (
    Report,
    Requests,
)
from txi_backend.measuring.summary import judge, pool_repeats, summarize


def rebuild(folder: Path, progress: Progress = lambda *_: None) -> Report:
    """The saved report with every figure computed again. Nothing is written."""
    saved = load_report(folder)
    if not saved.stages:
        return saved
    if not (folder / RECORDS).exists():
        saved.warnings.append(Notice("no_records", f"{RECORDS} is missing, so these are the figures as saved."))
        return saved
    config, samples = _saved_config(saved), read_samples(folder)
    rebuilt, lengths, read = {}, Lengths(), 0
    total = sum(stage.requests.ended + stage.requests.cancelled for stage in saved.stages)

    def noted(batch: list[Record]) -> list[Record]:
        nonlocal read
        lengths.add(batch)
        progress(f"Reading the records of {folder}", read := read + len(batch), total)
        return batch

    for index, own_records in stage_records(folder, len(saved.stages)):
        old, taken = saved.stages[index], [sample for sample in samples if sample.stage == index]
        records = chain.from_iterable(map(noted, batches(own_records)))
        rebuilt[index] = summarize(
            old.load, records, old.client, config, saved.server.prefix_caching, taken, old.waived
        )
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
        # Some warnings, such as that of an interrupted stage, cannot be computed from the saved files. One that was
        # saved under a former code stays as it is.
        merged = {meaning(notice.code).code for notice in old.warnings if meaning(notice.code).code != notice.code}
        fresh = [notice for notice in new.warnings if notice.code not in merged]
        kept = [notice for notice in old.warnings if all(notice.code != other.code for other in fresh)]
        valid = new.valid and (old.valid or not kept)
        stages.append(replace(new, repeat=old.repeat, warnings=fresh + kept, valid=valid))
    report = replace(saved, stages=stages, workload=lengths.facts() if rebuilt else saved.workload, pooled=[])
    pool_repeats(report, config, folder / RECORDS, report.by_load())
    judge(report, config)
    return report


def _saved_config(report: Report) -> RunConfig:
    """The settings that figures depend on. They are not validated, since secrets are masked and files may be gone."""
    workload = WorkloadConfig.model_construct(**report.config.get("workload", {}))
    load = LoadConfig.model_construct(**report.config.get("load", {}))
    return RunConfig.model_construct(server=None, workload=workload, load=load, slo=report.config.get("slo", []))  # type: ignore[arg-type]
