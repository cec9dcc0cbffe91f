"""Computes a saved run's figures again from its records and samples."""

from pathlib import Path

from msgspec.structs import replace

from txi_backend.config.run import RunConfig
from txi_backend.config.values import Notice
from txi_backend.errors import InputError
from txi_backend.measuring.metrics import read_records, summarize, workload_facts
from txi_backend.measuring.reports.folder import RECORDS, load_report, read_samples, stage_records
from txi_backend.measuring.reports.wording import searched
from txi_backend.measuring.results import Report, Requests
from txi_backend.measuring.sampling import resources


def rebuild(folder: Path) -> Report:
    """The saved report with every figure computed again. Nothing is written."""
    saved = load_report(folder)
    if not saved.stages:
        return saved
    if not (folder / RECORDS).exists():
        saved.warnings.append(Notice("no_records", f"{RECORDS} is missing, so these are the figures as saved."))
        return saved
    # The server section is left out: it may name files that are not on this machine.
    sections = {name: saved.config[name] for name in ("workload", "load", "slo") if name in saved.config}
    config, samples = RunConfig(server={"model": "saved"}, **sections), read_samples(folder)
    rebuilt = {
        index: summarize(saved.stages[index].load, records, saved.stages[index].client, config)
        for index, records in stage_records(folder, len(saved.stages))
    }
    stages = []
    for index, old in enumerate(saved.stages):
        new = rebuilt.get(index) or replace(old, requests=Requests())
        if (found := _count(new.requests)) < _count(old.requests):
            raise InputError(
                f"{folder / RECORDS} holds {found} of stage {index}'s {_count(old.requests)} requests, "
                "so the figures cannot be rebuilt; copy the whole run folder again"
            )
        # Warnings that came from readings or from the launch are in no record.
        codes = {notice.code for notice in new.warnings}
        kept = [notice for notice in old.warnings if notice.code not in codes]
        taken = [sample for sample in samples if sample.stage == index]
        used = resources(taken, new, config.load.price_per_hour) if taken else old.resources
        valid = new.valid and (old.valid or not kept)
        stages.append(replace(new, repeat=old.repeat, warnings=new.warnings + kept, resources=used, valid=valid))
    records = (record for record in read_records(folder / RECORDS) if record.stage < len(stages))
    report = replace(saved, stages=stages, workload=workload_facts(records) if rebuilt else saved.workload)
    # A search overloads the server on purpose, so its verdict is the search's own and not its stages'.
    if not searched(saved):
        report.valid = saved.valid and all(stage.valid for stage in stages)
        if saved.slo_met is not None:
            report.slo_met = all(check.met for stage in stages for check in stage.slo)
    return report


def _count(requests: Requests) -> int:
    return requests.ok + requests.failed + requests.cancelled
