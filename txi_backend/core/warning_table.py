"""Every warning that txi can give: its code, its effect on the verdict, and what to do about it.

To add one, give it a row here and make a `Notice` with its code. The notice's message states the case at hand, with
its numbers. The row's text is general, and goes into the reference. A test keeps the table and the source in step.
"""

from dataclasses import dataclass
from enum import Enum


class Effect(Enum):
    """What a warning does to a verdict. The value is the reference's wording."""

    INVALID = "The figures are invalid"
    MISSED = "Any SLO is missed"
    UNREPRESENTATIVE = "The stage does not stand for the workload, so it proves no SLO"
    UNPROVEN = "The SLO or the capacity is unproven"
    LOWER_BOUND = "The capacity may be higher"
    SKEWS = "A ranking is in doubt"
    CANNOT_START = "A tune never launches such a set-up"
    MAY_FAIL = "A tune launches such a set-up only if you named it"
    NO_CHANGE = "A tune does not try such a setting by itself"
    NONE = "None"


class Subject(Enum):
    """What a warning is about. The value is the reference's heading."""

    SETTINGS = "Settings"
    LAUNCH = "The launch"
    WORKLOAD = "The workload"
    STAGE = "A stage"
    RUN = "A run"
    SEARCH = "A search"
    WINNER = "A tune's winner"


@dataclass(frozen=True)
class Meaning:
    code: str
    effect: Effect
    title: str
    """What happened, as a sentence without its full stop. Pages show it as the heading of the runs' messages."""
    advice: str
    formerly: tuple[str, ...] = ()
    """Codes that were merged into this one. Stored reports still hold them."""
    retired: bool = False
    """Nothing gives it any more, but stored reports may hold it."""


# fmt: off
WARNINGS: dict[Subject, list[Meaning]] = {
    Subject.SETTINGS: [
        Meaning("ignored_setting", Effect.NO_CHANGE, "A setting has no effect",
                "The message names it and says why. Drop it, or change what overrules it.",
                formerly=("setting_not_used", "ignored_keys", "sampling_ignored", "extra_body_ignored",
                          "ignore_eos_unsupported", "gpu_setting_ignored", "revision_ignored",
                          "visibility_not_forwarded", "unset_variable")),
        Meaning("different_meaning", Effect.NONE, "A setting means something else to this engine",
                "Do not compare its value with another engine's.", formerly=("soft_limit",)),
    ],
    Subject.LAUNCH: [
        Meaning("missing_program", Effect.CANNOT_START, "The engine is not installed",
                "Install it, or use `--runtime docker`."),
        Meaning("missing_weights", Effect.NONE, "The model has no weight files",
                "It can be planned, but not served. Fetch the weights, or measure it with random ones."),
        Meaning("step_too_short", Effect.MAY_FAIL, "The engine cannot read the longest prompt in one step",
                "Raise `max_batch_tokens`."),
        Meaning("will_not_start", Effect.MAY_FAIL, "The engine will not start like this",
                "Change what the message names.", formerly=("missing_tokenizer",)),
        Meaning("unlisted_model", Effect.MAY_FAIL, "The engine does not list the model's architecture",
                "If it does not load, try another engine or a newer image."),
        Meaning("unknown_quantization", Effect.NONE, "The pinned engine lacks this quantization",
                "Your own image may have it. If it does not, choose a method that the engine has."),
        Meaning("wrong_pooling", Effect.NONE, "The pinned engine pools this model wrongly",
                "Your own image may do so too. Compare its vectors with `txi verify`, or use another engine."),
        Meaning("no_tool_parser", Effect.NONE, "The engine may need a parser for tool calls",
                "Name the one that the model's page gives, in `engine_args`."),
        Meaning("may_not_fit", Effect.MAY_FAIL, "The weights may not fit in GPU memory",
                "Add shards, quantize, or use a larger GPU. `txi fit` shows the estimate."),
        Meaning("tight_fit", Effect.NONE, "The KV cache may not hold the longest request",
                "Lower `max_total_tokens`, add shards, or quantize the weights or the cache."),
        Meaning("load_exceeds_kv_cache", Effect.NONE, "The KV cache holds fewer requests than the load keeps open",
                "The others wait. Lower the concurrency, or give the cache more memory.", formerly=("small_kv_cache",)),
        Meaning("batch_limit", Effect.NONE, "The server's batch limit queues requests",
                "Set `max_batch_size` to try another limit."),
        Meaning("open_files", Effect.NONE, "The load may open more connections than the server is allowed",
                "Raise the server's limit on open files, or lower the load."),
        Meaning("no_prefix_cache", Effect.NONE, "This build of the engine has no prefix cache",
                "Shared prefixes are computed again. Use another engine if your traffic has them."),
        Meaning("prefix_caching_on", Effect.NONE, "Prefix caching may be on, though txi wanted it off",
                "Repeated prompts would flatter TTFT. Use prompts that the server has not seen."),
        Meaning("slow_fallback", Effect.SKEWS, "The engine ran a slow path",
                "Use an image that suits the GPU, or another engine."),
        Meaning("builtin_fallback", Effect.NONE, "The built-in server stood in for an engine",
                "Its speed says nothing of the engine's. Install Docker or the engine to measure that."),
        Meaning("random_weights", Effect.NONE, "The weights were random",
                "The replies mean nothing. Confirm the figures that matter with the real weights."),
        Meaning("checkpoints_unknown", Effect.NONE, "The Hub did not say which quantized checkpoints exist",
                "Name one with `--vary server.model`."),
        Meaning("not_fetched", Effect.NONE, "A tune could not fetch an image or a checkpoint",
                "The message gives the cause. Mend it, and go on with `--resume`."),
        Meaning("cached_model", Effect.NONE, "The Hub was not reached, so a cached commit was used",
                "Set `revision` if the commit matters."),
        Meaning("gpu_unused", Effect.NONE, "A GPU is not used",
                "The message says why. Choose GPUs with `--device-ids`, or the CPU with `--device cpu`.",
                formerly=("unused_gpus", "cpu_only_image")),
        Meaning("gpu_busy", Effect.SKEWS, "Other programs used the GPU", "Stop them, or choose another GPU."),
        Meaning("cores_shared", Effect.SKEWS, "Replicas on the CPU share cores",
                "Run fewer replicas than there are cores, on a runtime that can confine each to its own."),
        Meaning("gpu_access", Effect.NONE, "You may not open the GPU's device files",
                "The container may still open them. If it cannot, ask for access as the message says."),
        Meaning("gpu_mig", Effect.NONE, "A MIG instance was chosen together with another GPU",
                "Few servers can use that. Name only one."),
        Meaning("gpu_power_shared", Effect.NONE, "One reading covers the power of two GPUs",
                "Give the server both GPUs of each card, or disregard power and energy."),
        Meaning("assumed_hardware", Effect.NONE, "The plan is for hardware that txi did not see",
                "Plan again on the real machine before you rely on it."),
        Meaning("not_portable", Effect.NONE, "The export needs a model or an image of this machine",
                "Put the model on the Hub, or the image in a registry.", formerly=("local_model", "local_image")),
        Meaning("remote_server", Effect.NONE, "A network lay between the load and the server",
                "All timings include it. To measure the server alone, run txi on its machine.",
                formerly=("remote_load",)),
        Meaning("key_in_arguments", Effect.NONE, "The API key was in the server's arguments",
                "Change the key if others use that machine.", formerly=("key_visible",), retired=True),
        Meaning("key_not_enforced", Effect.NONE, "Some of the server's routes did not ask for the API key",
                "Launch it again with this version of txi.", retired=True),
    ],
    Subject.WORKLOAD: [
        Meaning("rows_skipped", Effect.NONE, "Rows of the dataset were left out",
                "The message counts them by cause. Mend them if they belong to your traffic."),
        Meaning("dataset_cut", Effect.NONE, "Only the start of a large dataset is used",
                "To use other conversations, put them in a file of their own."),
        Meaning("rows_repaired", Effect.NONE, "Rows of the dataset were changed",
                "The message counts them by cause. Mend them to have them sent as they are.",
                formerly=("no_recorded_replies",)),
        Meaning("parts_left_out", Effect.NONE, "Fields of the dataset were not sent",
                "Rename a column that txi should use. Other request fields go in `extra_body`."),
        Meaning("assumed_encoding", Effect.NONE, "The dataset is not in Unicode, so its encoding was guessed",
                "If the guess is wrong, save the file as UTF-8."),
        Meaning("inexact_lengths", Effect.NONE, "Lengths are counted in words",
                "The server counts more tokens. Give `--tokenizer` for exact lengths.", formerly=("no_tokenizer",)),
        Meaning("large_payload", Effect.NONE, "A request may be larger than the server accepts",
                "Raise the server's limit, or lower `--batch-size` or the input length."),
        Meaning("speculation_on_random_prompts", Effect.NONE, "Random prompts misjudge speculative decoding",
                "Measure it with a `--dataset` of real prompts."),
        Meaning("unclear_time_unit", Effect.NONE, "The unit of a trace's times was guessed",
                "Name the column `timestamp_s` or `timestamp_ms`.", retired=True),
    ],
    Subject.STAGE: [
        Meaning("no_results", Effect.INVALID, "No request succeeded, or no token arrived",
                "Try the server with `txi check`."),
        Meaning("too_many_errors", Effect.INVALID, "Too many requests failed",
                "More failed than `max_error_rate` allows. The message gives the causes, and what to do."),
        Meaning("server_stopped", Effect.INVALID, "The server stopped answering", "See its log."),
        Meaning("server_outage", Effect.INVALID, "The server answered nothing for much of a stage",
                "See its log, and run again."),
        Meaning("impossible_counts", Effect.INVALID, "The server's token counts cannot be true",
                "Check how the server, or a proxy in front of it, reports usage."),
        Meaning("client_lag", Effect.INVALID, "The client ran so late that the figures partly measure it",
                "Add `--workers`, or give the client cores of its own."),
        Meaning("socket_limit", Effect.INVALID, "The limit on open files held the load back",
                "Raise it with `ulimit -n`, or add `--workers`."),
        Meaning("cut_short", Effect.INVALID, "A stage ended early",
                "A signal, a deadline, or the death of the server or of a worker ended it. Go on with `--resume`."),
        Meaning("queue_grows", Effect.MISSED, "The queue kept growing at some loads",
                "The server cannot keep up, so a longer stage would have higher latencies. Lower the rate."),
        Meaning("turn_mix", Effect.UNREPRESENTATIVE, "The measured turns are not the workload's mix",
                "Give a longer `--duration`, and no `--requests`."),
        Meaning("less_work", Effect.UNREPRESENTATIVE, "The server did under half of the work",
                "Raise its limit on inputs. To judge replies of their natural length, add `--no-ignore-eos`."),
        Meaning("rate_too_brief", Effect.UNREPRESENTATIVE, "A rate was too brief to be judged",
                "All requests were sent before a queue could show. Give `--duration` in place of `--requests`."),
        Meaning("slo_not_shown", Effect.UNPROVEN, "Too few requests ran to prove the SLO at some loads",
                "Raise `--requests` or `--duration`, or drop both and let txi choose."),
        Meaning("busy_host", Effect.SKEWS, "Other programs used the machine",
                "The server may be faster than it seems. Measure again when the machine is quiet."),
        Meaning("client_saturated", Effect.SKEWS, "The client was close to its own limit",
                "It may have caused the highest latencies. Add `--workers`, or give it cores of its own."),
        Meaning("load_not_reached", Effect.SKEWS, "The load that was asked for was not reached",
                "Raise the cap on open requests, add `--workers`, or run longer, as the message says."),
        Meaning("uneven_replicas", Effect.SKEWS, "Some replicas got far more requests than others",
                "The fleet may hold more. See whether a replica is slow, or try `--routing least-busy`."),
        Meaning("server_stalled", Effect.SKEWS, "The server stalled",
                "The figures include the pause. See its log, and run again."),
        Meaning("prefix_cache", Effect.SKEWS, "A prefix cache may flatter the figures",
                "Use more prompts or another seed, restart the server, or turn `prefix_caching` off.",
                formerly=("prefix_cache_hits", "prefix_cache_risk")),
        Meaning("short_replies", Effect.SKEWS, "Replies ended early",
                "Throughput counts the tokens that came. Use `ignore_eos`, or prompts that run longer."),
        Meaning("long_replies", Effect.SKEWS, "Replies were longer than asked for",
                "Throughput counts the tokens that came. Check that the server honours `max_tokens`."),
        Meaning("truncated_input", Effect.SKEWS, "The server cut inputs short",
                "Shorten them or raise its limit, and check that `--tokenizer` is the model's.",
                formerly=("input_over_limit",)),
        Meaning("doubtful_counts", Effect.SKEWS, "Token counts are missing, or differ much from what was sent",
                "Check how the server reports usage, whether it adds a prompt, and that `--tokenizer` is the model's.",
                formerly=("estimated_tokens", "long_input")),
        Meaning("buffered_stream", Effect.SKEWS, "Streams arrived all at once",
                "They give no true TTFT or TPOT. Turn off buffering in the proxy, or go straight to the server.",
                formerly=("untimed_tokens",)),
        Meaning("uneven_stream", Effect.NONE, "The server did not stream its tokens one by one",
                "It sends several at once, or holds some back, such as reasoning. Read TPOT and not ITL.",
                formerly=("multi_token_chunks", "withheld_tokens")),
        Meaning("requests_failed", Effect.NONE, "Some requests failed",
                "They are within `max_error_rate`. The message gives the causes, and what to do."),
        Meaning("waves", Effect.NONE, "Requests arrived in waves",
                "Each waited behind the rest of its wave. Vary the lengths, or use `--rate`."),
        Meaning("opening_burst", Effect.NONE, "The opening burst shapes TTFT",
                "For the steady state, give `--duration` in place of `--requests`. For the burst, add `--burst`."),
        Meaning("few_samples", Effect.NONE, "Too few requests ran for the highest percentiles",
                "Raise `--requests` or `--duration`."),
        Meaning("not_stable", Effect.NONE, "The latency had not settled when `until_stable` reached its limit",
                "Raise `--duration`."),
        Meaning("cache_misses", Effect.NONE, "The prefix cache served much less of the histories than it could",
                "Give the cache more memory, send fewer users, or route each conversation to one replica."),
        Meaning("outgrew_context", Effect.NONE, "Conversations outgrew the server's context",
                "Their last turns were not measured. Raise `max_total_tokens`, or lower `--turns`."),
        Meaning("invalid_replies", Effect.NONE, "Some replies broke their schema or tools",
                "`--save-outputs` keeps them. An SLO on `valid_share` makes this a failure."),
        Meaning("unchecked_replies", Effect.NONE, "Some replies could not be checked",
                "They count as invalid for an SLO. Give each row a schema that is valid and whole."),
    ],
    Subject.RUN: [
        Meaning("run_stopped", Effect.INVALID, "txi gave the run up",
                "The server stopped answering, or no request succeeded. See its log, and go on with `--resume`."),
        Meaning("warmup_failed", Effect.NONE, "A warm-up request failed", "The message gives the server's reply."),
        Meaning("no_tool_calls", Effect.NONE, "Tools were offered, and no reply called one",
                "Launch the engine with the flags that the message names."),
        Meaning("no_records", Effect.NONE, "The records are missing, so the figures are as saved",
                "Copy the whole run folder to have them computed again."),
    ],
    Subject.SEARCH: [
        Meaning("capacity_not_shown", Effect.UNPROVEN, "The capacity is unproven",
                "A load kept the limits, but for too few requests or too short a time. Allow longer stages."),
        Meaning("speed_changed", Effect.SKEWS, "The server's speed changed during the search",
                "Look for other load on it or for throttling, raise `--warmup` if it was cold, and search again."),
        Meaning("search_bound", Effect.LOWER_BOUND, "The search reached its highest load",
                "Raise `--requests` if you gave it, or tighten the SLO."),
        Meaning("search_unsettled", Effect.LOWER_BOUND, "The search did not settle",
                "The results vary between stages. Lengthen them with `--duration`."),
        Meaning("search_invalid_above", Effect.LOWER_BOUND, "The load above the capacity gave no valid figures",
                "That stage's warnings say whether the server or the client reached its limit."),
    ],
    Subject.WINNER: [
        Meaning("client_limited", Effect.LOWER_BOUND, "The client limited the best set-up",
                "Add `--workers`, or tune on a quieter machine."),
        Meaning("burst_failed", Effect.NONE, "The best set-up failed a request when its whole capacity came at once",
                "Leave headroom when you deploy it."),
        Meaning("answers_not_checked", Effect.NONE, "The winner's answers were not compared with the default's",
                "Compare them with `txi verify`.", retired=True),
        Meaning("other_reference", Effect.NONE, "The default could not run, so another set-up was the reference",
                "The gain is over that set-up.", retired=True),
    ],
}
# fmt: on

_BY_CODE = {
    code: (about, row) for about, rows in WARNINGS.items() for row in rows for code in (row.code, *row.formerly)
}


def meaning(code: str) -> Meaning:
    """The row of a code or of a former code. A code from a newer txi's report is shown, and has no effect."""
    if code in _BY_CODE:
        return _BY_CODE[code][1]
    return Meaning(code, Effect.NONE, code.replace("_", " ").capitalize(), "")


def subject(code: str) -> Subject | None:
    return _BY_CODE[code][0] if code in _BY_CODE else None


def reference() -> str:
    """The warnings that txi gives, as Markdown with one table per subject."""
    lines = []
    for about, rows in WARNINGS.items():
        lines += [f"### {about.value}", "", "| Code | Meaning and advice | Effect |", "|---|---|---|"]
        lines += [f"| `{r.code}` | {r.title}. {r.advice} | {r.effect.value} |" for r in rows if not r.retired]
        lines.append("")
    return "\n".join(lines)
