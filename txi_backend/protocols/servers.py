"""One row of wire facts per engine: how it is recognized, which request fields it takes, and what its metrics are.

How an engine is launched is in `serving/engines`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SpeculationSeries:
    """An engine's counters of the steps that verified a request's guesses, and of the guesses that they accepted."""

    steps: str
    tokens: str
    includes_own_token: bool = False
    """`tokens` also counts the token that each step gives without any guess."""
    always_counts: bool = False
    """It counts its steps even if it does not speculate."""
    recent_length: str = ""
    """A gauge of the accepted length, for versions without the counters."""


@dataclass(frozen=True)
class WireFacts:
    """What txi must know to talk to an engine. The defaults are safe for any OpenAI-style server."""

    # Detection.
    owned_by: str | None = None
    """The `owned_by` value in its list of models. TGI and TEI are recognized by their `/info` instead."""
    version_routes: tuple[str, ...] = ()
    """Routes that describe the server. The first that answers is read."""
    version_field: str = "version"
    context_field: str = ""
    """The dotted name of the context length of one request, in the answer of a version route."""
    task_routes: tuple[str, ...] = ()
    """Routes whose answer says whether the model generates, as `is_generation`."""
    lists_models_without_key: bool = False
    """A missing key then shows only at a version route."""
    rerankers_also_embed: bool = False
    """Its rerankers answer the embeddings route too, so the rerank route is tried first."""

    # Requests.
    takes_ignore_eos: bool = False
    takes_stop_token_ids: bool = False
    hides_special_tokens: bool = False
    """It streams special tokens without text, unless it is sent `skip_special_tokens: false`."""
    beam_width_field: str | None = None
    renamed_fields: Mapping[str, str] = field(default_factory=dict)
    """Its own names for request fields."""
    completions_schema_field: str | None = None
    """Where its completions route takes a JSON schema, if that route ignores `response_format`."""
    schema_fields: tuple[str, ...] | None = None
    """The fields besides `response_format` in which all its routes read a JSON schema. None if that is unknown."""
    ignores_named_tool: bool = False
    """It takes only a word as `tool_choice`, and treats an object that names a tool as `auto`."""
    tool_flags: str = ""
    """What it must be launched with to answer with tool calls."""
    aborts_past_grammar: bool = False
    """The server aborts when `ignore_eos` forces a reply past the end of a grammar."""
    classify_route: str = "/classify"
    limits_queue: bool = False
    """Whether it can be launched to refuse requests beyond `max_concurrent_requests`."""

    # Prometheus metrics.
    metrics_path: str = "/metrics"
    gauges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Its series for each of `FIGURES`. Where versions differ, the newest name comes first."""
    prefix_cache_lookups: tuple[str, ...] = ()
    """Its counter of the prompt tokens of which `prefix_cache_hits` is a share."""
    activity_counters: tuple[str, ...] = ()
    """Series that change whenever it serves a request. An idle timeout needs at least one."""
    request_counters: tuple[str, ...] = ()
    """Series that count its requests, by which replicas without a router are compared."""
    speculation: SpeculationSeries | None = None


FIGURES = ("queue_size", "batch_size", "kv_cache_use", "prefix_cache_hits", "preemptions")

_TGI_COUNTERS = ("tgi_request_count", "tgi_request_success")
_TEI_COUNTERS = ("te_request_count", "te_request_success")

SERVERS: dict[str, WireFacts] = {
    "tgi": WireFacts(
        limits_queue=True,
        gauges={"queue_size": ("tgi_queue_size",), "batch_size": ("tgi_batch_current_size",)},
        activity_counters=_TGI_COUNTERS,
        request_counters=("tgi_request_count",),
        speculation=SpeculationSeries(
            "tgi_request_skipped_tokens_count", "tgi_request_skipped_tokens_sum", always_counts=True
        ),
    ),
    "tei": WireFacts(
        limits_queue=True,
        gauges={"queue_size": ("te_queue_size",)},
        activity_counters=_TEI_COUNTERS,
        request_counters=("te_request_count",),
    ),
    "vllm": WireFacts(
        owned_by="vllm",
        limits_queue=True,
        version_routes=("/version",),
        takes_ignore_eos=True,
        takes_stop_token_ids=True,
        hides_special_tokens=True,
        beam_width_field="n",
        schema_fields=("structured_outputs",),
        tool_flags="--enable-auto-tool-choice --tool-call-parser NAME",
        gauges={
            "queue_size": ("vllm:num_requests_waiting",),
            "batch_size": ("vllm:num_requests_running",),
            "kv_cache_use": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
            "prefix_cache_hits": ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"),
            "preemptions": ("vllm:num_preemptions_total",),
        },
        prefix_cache_lookups=("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"),
        activity_counters=("vllm:prompt_tokens_total", "vllm:generation_tokens_total"),
        request_counters=("vllm:request_success_total",),
        speculation=SpeculationSeries(
            "vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total"
        ),
    ),
    "sglang": WireFacts(
        owned_by="sglang",
        limits_queue=True,
        version_routes=("/server_info", "/get_server_info"),
        context_field="context_length",
        task_routes=("/model_info", "/get_model_info"),
        takes_ignore_eos=True,
        takes_stop_token_ids=True,
        hides_special_tokens=True,
        schema_fields=(),
        tool_flags="--tool-call-parser auto",
        classify_route="/v1/classify",
        gauges={
            "queue_size": ("sglang:num_queue_reqs",),
            "batch_size": ("sglang:num_running_reqs",),
            "kv_cache_use": ("sglang:token_usage",),
            "prefix_cache_hits": ("sglang:cached_tokens_total",),
            "preemptions": ("sglang:num_retracted_requests_total",),
        },
        prefix_cache_lookups=("sglang:prompt_tokens_total",),
        activity_counters=(
            "sglang:prompt_tokens_total",
            "sglang:generation_tokens_total",
            "sglang:realtime_tokens_total",
        ),
        request_counters=("sglang:num_requests_total",),
        speculation=SpeculationSeries(
            "sglang:spec_verify_calls_total",
            "sglang:generation_tokens_total",
            includes_own_token=True,
            recent_length="sglang:spec_accept_length",
        ),
    ),
    "llamacpp": WireFacts(
        owned_by="llamacpp",
        version_routes=("/props",),
        version_field="build_info",
        context_field="default_generation_settings.n_ctx",
        lists_models_without_key=True,
        rerankers_also_embed=True,
        takes_ignore_eos=True,
        renamed_fields={"repetition_penalty": "repeat_penalty"},
        completions_schema_field="json_schema",
        schema_fields=("json_schema",),
        ignores_named_tool=True,
        tool_flags="--jinja",
        aborts_past_grammar=True,
        gauges={
            "queue_size": ("llamacpp:requests_deferred",),
            "batch_size": ("llamacpp:requests_processing",),
            "kv_cache_use": ("llamacpp:kv_cache_usage_ratio",),
        },
        activity_counters=(
            "llamacpp:prompt_tokens_total",
            "llamacpp:tokens_predicted_total",
            "llamacpp:n_decode_total",
        ),
    ),
    "trtllm": WireFacts(
        owned_by="tensorrt_llm",
        version_routes=("/version",),
        takes_ignore_eos=True,
        takes_stop_token_ids=True,
        beam_width_field="best_of",
        tool_flags="--tool_parser NAME",
        metrics_path="/prometheus/metrics",
        # Only builds after 1.2 have these, and only with return_perf_metrics and enable_iter_perf_stats.
        gauges={
            "queue_size": ("trtllm_num_requests_waiting",),
            "batch_size": ("trtllm_num_requests_running",),
            "kv_cache_use": ("trtllm_kv_cache_utilization",),
        },
    ),
    # It publishes TGI's series for a generator and TEI's for an encoder.
    "builtin": WireFacts(limits_queue=True, takes_ignore_eos=True, activity_counters=_TGI_COUNTERS + _TEI_COUNTERS),
}
_UNKNOWN = WireFacts()


def wire_facts(engine: str | None) -> WireFacts:
    """The engine's row, or the defaults for a server that txi does not recognize."""
    return SERVERS.get(engine or "", _UNKNOWN)


def engines_with(has: Callable[[WireFacts], object]) -> str:
    """The names of the engines that have a feature, for a message: "vllm, sglang or trtllm"."""
    *others, last = (name for name, facts in SERVERS.items() if has(facts))
    return f"{', '.join(others)} or {last}" if others else last
