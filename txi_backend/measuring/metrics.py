"""Records to figures. docs/metrics.md gives each definition. What is undefined is None, never 0."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from txi_backend.config.run import RunConfig
from txi_backend.config.slo import Objective
from txi_backend.errors import InputError
from txi_backend.measuring.audit import INVALIDATING, audit
from txi_backend.measuring.records import Record, StageLoad
from txi_backend.measuring.results import ClientFacts, Requests, SloCheck, Stage, Throughput, Tokens, WorkloadFacts
from txi_backend.measuring.tally import Tally


def read_records(path: Path, stage: int | None = None) -> Iterator[Record]:
    """A file's records, or one stage's, as a stream. A last line that a crash tore is passed over."""
    decode = msgspec.json.Decoder(Record).decode
    ours = b'{"stage":%d,' % (stage or 0)
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                # Other stages' lines, as txi writes them, are not worth decoding.
                if stage is not None and not line.startswith(ours) and line[:9] == ours[:9] and line[9:10].isdigit():
                    continue
                try:
                    record = decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                    if not line.endswith(b"\n") or line.isspace():
                        continue
                    raise InputError(f"{path}, line {number}, is not a request record ({error}); remove it") from None
                if stage is None or record.stage == stage:
                    yield record
    except OSError as error:
        raise InputError(f"cannot read the records in {path}: {error.strerror}") from None


def summarize(load: StageLoad, records: Iterable[Record], client: ClientFacts, config: RunConfig) -> Stage:
    """A stage's figures, SLO checks and warnings."""
    objectives = config.objectives
    tally = Tally(objectives, config.workload.shared_prefix_tokens)
    for record in records:
        tally.add(record)
    window = round(tally.last_done - tally.first_sent, 6) if tally.last_done > tally.first_sent else None

    def per_s(count: int | None) -> float | None:
        return count / window if window and tally.ok and count is not None else None

    tokens = Tokens(**tally.tokens)
    limited = any(objective.metric != "error_rate" for objective in objectives)
    stage = Stage(
        load=load,
        duration_s=window,
        requests=Requests(tally.ok, tally.errors.total(), tally.cancelled),
        errors=dict(tally.errors.most_common()),
        tokens=tokens,
        throughput=Throughput(per_s(tally.ok), per_s(tally.inputs), per_s(tokens.input), per_s(tokens.output)),
        ttft_ms=tally.ttft.stats(),
        tpot_ms=tally.tpot.stats(),
        itl_ms=tally.itl.stats(),
        latency_ms=tally.latency.stats(),
        send_lag_ms=tally.send_lag.stats(),
        ttft_from_due_ms=tally.ttft_from_due.stats(),
        latency_from_due_ms=tally.latency_from_due.stats(),
        slo=[_check(objective, tally) for objective in objectives],
        goodput_per_s=per_s(tally.good if limited else tally.ok) if objectives else None,
        client=client,
    )
    stage.warnings = audit(stage, tally, config)
    stage.valid = not any(notice.code in INVALIDATING for notice in stage.warnings)
    return stage


def workload_facts(records: Iterable[Record]) -> WorkloadFacts:
    """The lengths of the requests that succeeded, as the server counted them."""
    requests = 0
    counts, totals, longest = [0, 0, 0], [0, 0, 0], [0, 0, 0]
    for record in records:
        if record.error:
            continue
        requests += 1
        given, generated = record.input_tokens, record.output_tokens
        for k, length in enumerate((given, generated, None if given is None else given + (generated or 0))):
            if length is not None:
                counts[k] += 1
                totals[k] += length
                longest[k] = max(longest[k], length)
    isl, osl, sequence = ((totals[k] / counts[k], longest[k]) if counts[k] else (None, None) for k in range(3))
    return WorkloadFacts(requests, *isl, *osl, *sequence)


def _check(objective: Objective, tally: Tally) -> SloCheck:
    """An objective that nothing measured is not met."""
    if objective.statistic is None:
        failed = tally.errors.total()
        value = failed / (failed + tally.ok) if failed + tally.ok else None
    else:
        measured = {"ttft": tally.ttft_from_due, "latency": tally.latency_from_due, "tpot": tally.tpot}
        value = measured.get(objective.metric, tally.itl).statistic(objective.statistic)
    return SloCheck(objective.text, value, value is not None and objective.allows(value))
