"""Run folders from simulated requests, summarised by the real metrics."""

import heapq

import msgspec
import numpy as np

from txi_backend.config.run import RunConfig
from txi_backend.measuring.figures.lengths import workload_facts
from txi_backend.measuring.store import folder as files
from txi_backend.measuring.store.records import Record, Sample, StageLoad
from txi_backend.measuring.store.results import ClientFacts, Report, ServerFacts, Startup
from txi_backend.measuring.store.verification import Verification
from txi_backend.measuring.summary import judge, pool_repeats, summarize

HOSTILE = "=1+1 <img src=x onerror=window.hit=1></script><!-- <a href='x'>a</a> [red]b[/] [c](x) \x1b[2J|`@d"
TOKENS = 9


def slowness(rng, count, correlation=0.8, spread=0.08):
    """Factors around 1 whose logarithms are an AR(1) series."""
    values = [rng.normal()]
    for shock in rng.normal(size=count - 1) * (1 - correlation**2) ** 0.5:
        values.append(correlation * values[-1] + shock)
    return np.exp(spread * np.array(values))


def closed_loop(stage, concurrency, factors, job="generate", fail_every=0):
    """At factor 1 the first token takes 100 ms and each other token 10 ms."""
    free, records = [0.0] * concurrency, []
    for number, factor in enumerate(map(float, factors)):
        sent = heapq.heappop(free)
        first, done = sent + 0.1 * factor, sent + (0.1 + 0.01 * (TOKENS - 1)) * factor
        heapq.heappush(free, done)
        if fail_every and number % fail_every == 0:
            record = Record(stage, number, sent, sent, None, None, done, None, None, None, "overloaded")
        elif job == "generate":
            gaps = [round(10_000 * factor)] * (TOKENS - 1)
            record = Record(stage, number, sent, sent, first, done, done, 32, TOKENS, "length", None, gaps_us=gaps)
        else:
            record = Record(stage, number, sent, sent, None, None, done, 128, None, None, None, inputs=4)
        records.append(record)
    return sorted(records, key=lambda record: record.done_s)


def readings(index, stage):
    busy = min(100, 30 + 4 * stage.load.concurrency)
    gpu = {"id": "0", "memory_bytes": 2**34, "use_percent": busy, "power_w": 3 * busy, "temperature_c": 60}
    engine = {"queue_size": max(0, stage.load.concurrency - 8), "batch_size": min(8, stage.load.concurrency)}
    server = {"memory_bytes": 2**31, "cpu_percent": 150}
    return [Sample(index, time, [gpu], server, engine) for time in np.arange(0, stage.duration_s, 0.5).tolist()]


def write_run(folder, stages=None, *, model="acme/llm", job="generate", slo=(), load=None, fail_every=0, **fields):
    """`stages` pairs each concurrency with its requests' slowness. `fields` are the report's own."""
    stages = [(1, [1] * 20), (8, [2] * 80)] if stages is None else stages
    config = RunConfig(server={"model": model}, slo=list(slo), load=load or {})
    files.create_folder(folder, model, {})
    server = ServerFacts("tgi", "3.3.6", "docker", model=model, job=job)
    report = Report(config=config.model_dump(mode="json"), server=server, complete=True, folder=str(folder))
    report.startup_s, report.started_at = Startup(None, 4.0, 0.5, 12.0, 0.3), "2025-01-02T03:04:05+00:00"
    everything = []
    for index, (concurrency, factors) in enumerate(stages):
        records = closed_loop(index, concurrency, factors, job, fail_every)
        level, client = StageLoad(concurrency), ClientFacts(peak_in_flight=concurrency)
        stage = summarize(level, records, client, config)
        if config.load.price_per_hour:
            samples = readings(index, stage)
            files.append_samples(folder, samples)
            stage = summarize(level, records, client, config, samples=samples)
        stage.repeat = sum(earlier.load == stage.load for earlier in report.stages)
        report.stages.append(stage)
        everything += records
    (folder / files.RECORDS).write_bytes(msgspec.json.Encoder().encode_lines(everything))
    report.workload = workload_facts(everything)
    pool_repeats(report, config, folder / files.RECORDS, report.by_load())
    judge(report, config)
    files.save_report(folder, msgspec.structs.replace(report, **fields))
    return folder


def write_matrix(folder):
    """Three variants, of which the fastest at its best load misses the SLO there, and a fourth that never started."""
    rng = np.random.default_rng(1)
    shapes = {"none": (1.2, 1.6, 6), "fp8": (0.8, 1.1, 5), "awq": (2.9, 3, 3.2)}
    for name, factors in shapes.items():
        stages = [(c, f * slowness(rng, 40 * c, spread=0.04)) for c, f in zip((1, 8, 32), factors, strict=True)]
        settings = {"slo": ["ttft.p99<250ms"], "load": {"price_per_hour": 2}, "variant": {"server.quantize": name}}
        write_run(folder / name, stages, verification=Verification("same", agreement=1), **settings)
    error = "tgi exited with code 1: CUDA out of memory"
    write_run(folder / "gptq", [], variant={"server.quantize": "gptq"}, error=error, complete=False, valid=False)
    return files.find_runs([folder])


def write_nights(folder, step=1.1):
    """Ten nightly runs, whose folders are not in the order of their dates. A new version slows the last four."""
    rng, runs = np.random.default_rng(2), []
    for night in range(1, 11):
        factors = slowness(rng, 60, correlation=0, spread=0.04) * rng.normal(1, 0.01) * (step if night >= 7 else 1)
        server = ServerFacts("tgi", "3.3.7" if night >= 7 else "3.3.6", "docker", model="acme/llm", job="generate")
        fields = {"label": f"night {night}", "started_at": f"2026-03-{night:02}T02:00:00+00:00", "server": server}
        runs.append(write_run(folder / f"run-{night}", [(4, factors)], **fields))
    return runs
