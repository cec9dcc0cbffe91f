"""Reads the results of `vllm bench serve` and of SGLang's serving benchmark, which have nearly the same format.

Each result is one flat object that mixes settings and figures. A file may hold several, for other loads or for repeats.
"""

import re
from collections.abc import Iterator
from math import isfinite, nan
from pathlib import Path
from typing import Any

import numpy as np

from txi_backend.core.display import counted, setting
from txi_backend.core.secrets import mask_tree
from txi_backend.errors import InputError
from txi_backend.measuring import wording
from txi_backend.measuring.compare.intervals import Estimate
from txi_backend.measuring.compare.series import Series, series
from txi_backend.measuring.compare.sides import (
    PER_REQUEST_FIGURES,
    STATISTICS,
    SUCCESS,
    THROUGHPUTS,
    Measured,
    Side,
    with_sizes,
    with_uncertainty,
)
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.store.results import grouped

Result = dict[str, Any]

VLLM = "vllm bench serve"
SGLANG = "sglang bench_serving"

_LATENCY_NAME = {VLLM: "e2el", SGLANG: "e2e_latency"}
_ADVICE = {VLLM: "add --save-detailed, or append repeats", SGLANG: "add --output-details, or append repeats"}
_MODEL, _REQUESTS = "server.model", "load.requests"
_RENAMED = {"model_id": _MODEL, "num_prompts": _REQUESTS, "endpoint_type": "backend", "tool": "metadata.tool"}
_NOT_SETTINGS = {"date", "run_number", "request_rate", "max_concurrency", "txi_valid", "txi_method"}
_FIGURE = re.compile(
    r"(mean|median|std|p[\d.]+)_.*_ms|total_.*_(tokens|retokenized|sequences)|.*_(throughput|goodput):?"
    r"|duration|completed|failed|accept_length|rtfx|max_concurrent_requests|max_output_tokens_per_s"
)
_OTHER_COUNT = re.compile(r"(total|avg|spec_decode|diffusion|probe|conversations)_.*|concurrency")
_NUMERIC_SETTING = re.compile(r"num_prompts|burstiness|.*_(ratio|rps|utilization)")
_CHANGES_BY_ITSELF = re.compile(
    r"internal_states|startup_time|random_seed|nccl_port|memory_usage|last_gen_throughput|avg_spec_accept_length"
    r"|max_total_num_tokens|max_req_input_len"
)
"""The parts of SGLang's `server_info` that differ between launches of one command, or while it runs."""
_MAX_LENGTH_RATIO = 1.5
"""Results whose mean lengths differ by more than this had different workloads, and not only different seeds."""


def positive(value: Any) -> float | None:
    """A positive number, or None. These tools write 0 for what they could not measure, and "inf" for no rate."""
    return float(value) if value is not None and isfinite(float(value)) and float(value) > 0 else None


def serving_side(path: Path, results: list[Result]) -> Side:
    first = results[0]
    if len({(_tool(result), _generates(result)) for result in results}) > 1:
        raise InputError(f"{path} mixes results of several tools or tasks; keep the lines of one")
    by_load = grouped((_load(result), result) for result in results)
    for load, repeats in by_load.items():
        _check_repeats(path, load, repeats)
    stages = [_stage(result) for result in results]
    has_spread = any(figure.variance is not None for stage in stages for figure in stage.figures.values())
    notes = []
    if not has_spread and len(by_load) == len(results):
        notes.append(f"{path} lacks times per request, which intervals need: {_ADVICE[_tool(first)]}.")
    notes += [
        f"{path} at {wording.load_phrase(_load(result))} {note}."
        for result in results
        for note in _notes_on_empty_replies(result)
    ]
    lengths = {name: _mean_length(results, name) for name in ("input", "output")}
    return Side(_tool(first), _generates(first), _setup(path, by_load), stages, notes=notes, lengths=lengths)


def _tool(result: Result) -> str:
    return SGLANG if {"mean_e2e_latency_ms", "total_output_tokens_retokenized"} & result.keys() else VLLM


def _generates(result: Result) -> bool:
    return "output_throughput" in result and not str(result.get("backend")).endswith("-embedding")


def _load(result: Result) -> StageLoad:
    cap, rate = positive(result.get("max_concurrency")), result.get("request_rate")
    concurrency = int(cap) if cap else None
    return StageLoad(concurrency, replay=1.0) if rate == "trace" else StageLoad(concurrency, positive(rate))


def _mean_length(results: list[Result], name: str) -> float | None:
    tokens = sum(positive(result.get(f"total_{name}_tokens")) or 0 for result in results)
    return tokens / max(1, sum(int(result["completed"]) for result in results)) or None


def _is_setting(name: str, value: Any) -> bool:
    """Whether a field is a setting. `--metadata` adds text under any name, while new figures are mostly floats."""
    if name in _NOT_SETTINGS or _FIGURE.fullmatch(name):
        return False
    if isinstance(value, float):
        return bool(_NUMERIC_SETTING.fullmatch(name))
    return isinstance(value, str) or (isinstance(value, int) and not _OTHER_COUNT.fullmatch(name))


def _server_settings(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Flatten SGLang's `server_info`. Behind a router, it holds a list for each kind of worker."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, inner in value.items():
        if not _CHANGES_BY_ITSELF.fullmatch(str(key)):
            yield from _server_settings(f"{name}.{key}", inner)


def _settings(result: Result) -> dict[str, Any]:
    settings = {_RENAMED.get(name, name): value for name, value in result.items() if _is_setting(name, value)}
    if info := result.get("server_info"):
        settings.update(_server_settings("server_info", info))
        settings.setdefault(_MODEL, settings.pop("server_info.model_path", None))
    return settings


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]


def _check_repeats(path: Path, load: StageLoad, repeats: list[Result]) -> None:
    """Refuse results at one load whose deployments or workloads differ, since they would be pooled as repeats."""
    settings = [_settings(result) for result in repeats]
    found = []
    for name in _differing(settings):
        if name != _REQUESTS:
            values = dict.fromkeys(setting(mask_tree(each).get(name)) for each in settings)
            found.append(f"{name} ({', '.join(values)})")
    for name in ("input", "output"):
        lengths = [length for result in repeats if (length := _mean_length([result], name))]
        if lengths and max(lengths) > _MAX_LENGTH_RATIO * min(lengths):
            found.append(f"the mean {name} length ({min(lengths):.0f} to {max(lengths):.0f} tokens)")
    if found:
        raise InputError(
            f"the results in {path} at {wording.load_phrase(load)} are not repeats, since they differ in "
            f"{' and '.join(found[:3])}; put the lines of each set-up in a file of its own"
        )


def _setup(path: Path, by_load: dict[StageLoad, list[Result]]) -> dict[str, Any]:
    """A file's settings. One that changes with the load is given per load."""
    settings = {wording.load_label(load): _settings(repeats[0]) for load, repeats in by_load.items()}
    varying = _differing(list(settings.values()))
    if {_MODEL, "backend"} & set(varying):
        raise InputError(f"{path} mixes results of several models or backends; keep the lines of one")
    per_load = {name: {label: mask_tree(each).get(name) for label, each in settings.items()} for name in varying}
    return next(iter(settings.values())) | per_load


def _sent(result: Result) -> int | None:
    """The number of requests sent. SGLang states only the successful ones, unless it saved the details."""
    if "failed" in result:
        return int(result["completed"]) + int(result["failed"])
    return int(result.get("num_prompts") or len(result.get("errors") or ())) or None


def _stage(result: Result) -> Measured:
    ok, sent, load = int(result["completed"]), _sent(result), _load(result)
    values = {
        "throughput.output_tokens_per_s": positive(result.get("output_throughput")),
        "throughput.inputs_per_s": positive(result.get("input_sequence_throughput")),
        "throughput.requests_per_s": positive(result["request_throughput"]),
        SUCCESS: ok / sent if sent else None,
    }
    for ours, theirs in ("ttft", "ttft"), ("tpot", "tpot"), ("latency", _LATENCY_NAME[_tool(result)]):
        for statistic in STATISTICS:
            name = "median" if statistic == "p50" else statistic
            values[f"{ours}_ms.{statistic}"] = positive(result.get(f"{name}_{theirs}_ms"))
    requests, hidden = _requests(result), _hides_empty_replies(result)
    if requests and (empty := _empty_replies(result)):
        values, ok = _without_empty_replies(values, requests, result, sent or ok), ok - empty
    figures = with_uncertainty(values, requests, load)
    if "start_times" not in result:
        figures |= {name: Estimate(figure.value) for name, figure in figures.items() if name in THROUGHPUTS}
    figures = with_sizes(figures, sent or ok, positive(result.get("duration")))
    # txi's own export in this layout says how it was measured, and whether it was valid.
    valid = ok > 0 and not hidden and result.get("txi_valid") is not False
    return Measured(load, figures, valid, "steady" if result.get("txi_method") == "steady" else "burst")


def _has_details(result: Result) -> bool:
    return all(result.get(key) for key in ("ttfts", "output_lens"))


def _answered(result: Result) -> list[bool]:
    """Whether each request got a token. Both tools count a reply without one as a success, mostly with a TTFT of 0.

    SGLang then gives it the length that was asked for.
    """
    ttfts = result["ttfts"]
    rows = zip(ttfts, result["output_lens"], result.get("errors") or [""] * len(ttfts), strict=True)
    return [not error and bool((tokens and ttft) or not _generates(result)) for ttft, tokens, error in rows]


def _empty_replies(result: Result) -> int:
    """How many of the requests that the tool calls completed got no token, as far as the file has their details."""
    return max(int(result["completed"]) - sum(_answered(result)), 0) if _has_details(result) else 0


def _hides_empty_replies(result: Result) -> bool:
    """Whether the totals show replies without a token, which cannot be taken out for lack of details."""
    if _has_details(result) or not _generates(result) or "txi_method" in result:
        return False
    ok = int(result["completed"])
    totals = (result.get(name) for name in ("total_output_tokens", "total_output_tokens_retokenized"))
    instant = any(value == 0 for name, value in result.items() if re.fullmatch(r"(mean|median|p[\d.]+)_ttft_ms", name))
    return ok > 0 and (instant or any(total is not None and total < ok for total in totals))


def _notes_on_empty_replies(result: Result) -> Iterator[str]:
    if empty := _empty_replies(result):
        yield f"counts {counted(empty, 'request')} with no token as completed; here they failed, and are in no figure"
    elif _hides_empty_replies(result):
        advice = _ADVICE[_tool(result)].partition(",")[0]
        yield f"has empty replies in its figures, so it is invalid: {advice}"


def _without_empty_replies(
    stated: dict[str, float | None], requests: Series, result: Result, sent: int
) -> dict[str, float | None]:
    """The figures that the file states, computed again from the replies that held a token."""
    answered = _answered(result)
    tokens = sum(length for length, ok in zip(result["output_lens"], answered, strict=True) if ok)
    shares = {
        "throughput.output_tokens_per_s": tokens / (positive(result.get("total_output_tokens")) or tokens or 1),
        "throughput.requests_per_s": sum(answered) / int(result["completed"]),
    }
    values = {name: positive((stated[name] or 0) * share) for name, share in shares.items()}
    values[SUCCESS] = sum(answered) / sent
    for name in PER_REQUEST_FIGURES:
        group, _, statistic = name.partition(".")
        # A stated 0 is None by now, and is what a majority of empty replies makes of a median.
        known = any(value for other, value in stated.items() if other.startswith(group))
        column, percentile = requests.defined(group), STATISTICS[statistic]
        if known and len(column):
            values[name] = positive(column.mean() if percentile is None else np.percentile(column, percentile))
    return values


def _requests(result: Result) -> Series | None:
    if not _has_details(result):
        # vLLM's Rust client always saves `latencies` and `queue_times`. Without a rate, the latter are start times.
        if result.get("failed") or not result.get("latencies"):
            return None
        waits = None if _load(result).rate else result.get("queue_times")
        timed = zip(waits or range(len(result["latencies"])), result["latencies"], strict=True)
        return series(Record(0, 0, sent, sent, None, None, sent + s, None, None, None, None) for sent, s in timed)
    count = len(result["ttfts"])
    starts, all_gaps = result.get("start_times") or range(count), result.get("itls") or [None] * count
    records = []
    for sent, ttft, gaps, tokens, ok in zip(
        starts, result["ttfts"], all_gaps, result["output_lens"], _answered(result), strict=True
    ):
        first = sent + (ttft or 0)
        last = nan if gaps is None else first + sum(gaps)
        records.append(Record(0, 0, sent, sent, first, last, last, None, tokens, None, None if ok else "failed"))
    return series(records)
