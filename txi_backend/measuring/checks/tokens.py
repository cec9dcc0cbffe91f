"""Warns where the server's tokens were not as many as were asked for, or did not arrive one by one."""

from collections.abc import Iterator

from txi_backend.config.run import RunConfig
from txi_backend.core.types import Notice
from txi_backend.measuring.figures.tally import Tally
from txi_backend.measuring.store.results import Stage

_SHORTEST_CUT = 512
"""Generators take at least this many tokens, so a low count for a shorter prompt is only another way of counting."""


def less_work(stage: Stage, config: RunConfig) -> Iterator[Notice]:
    """An SLO is not shown by a generator that did under half of what the workload asked of it."""
    tokens, workload = stage.tokens, config.workload
    if not (config.slo and tokens.asked_output):
        return
    may_end = not workload.ignore_eos or stage.replies or {"stop", "ignore_eos"} & set(workload.extra_body or ())
    sent = tokens.asked_input or 0
    if tokens.input and 2 * tokens.input < sent and sent >= _SHORTEST_CUT * stage.requests.ok:
        found = f"read {tokens.input:,} of the {sent:,} tokens that were sent"
        advice = "Raise its limit on inputs, or shorten them."
    elif tokens.output and 2 * tokens.output < tokens.asked_output and not may_end:
        found = f"wrote {tokens.output:,} of the {tokens.asked_output:,} tokens that were asked for"
        advice = "If replies of their natural length are what you want to judge, add --no-ignore-eos."
    else:
        return
    yield Notice("less_work", f"The server {found}, so these requests do not show the SLO for this workload. {advice}")


def check_lengths(stage: Stage, tally: Tally) -> Iterator[Notice]:
    tokens, ok = stage.tokens, tally.ok
    if tally.short > 0.05 * ok:
        yield Notice(
            "short_replies",
            f"{tally.short / ok:.0%} of the replies ended early: {tokens.output} tokens came where "
            f"{tokens.asked_output} were asked for. Throughput counts the tokens that came. Use ignore_eos where the "
            "engine has it (TGI does not), or prompts that run longer. Replies that follow a schema or call a tool end "
            "by themselves.",
        )
    if tally.truncated:
        yield Notice(
            "truncated_input",
            f"In {tally.truncated} of {ok} requests the server counted fewer input tokens than were sent "
            f"({tokens.input} of {tokens.asked_input} in all). Throughput uses the server's count. Shorten the "
            "inputs, or check that --tokenizer is the model's.",
        )
    if tally.long > 0.01 * ok:
        yield Notice(
            "long_replies",
            f"{tally.long} of {ok} replies were longer than asked for: {tokens.output} tokens came where "
            f"{tokens.asked_output} were asked for. Throughput counts the tokens that came. Check that the server "
            "honours max_tokens.",
        )
    if tally.padded > 0.01 * ok:
        yield Notice(
            "doubtful_counts",
            f"In {tally.padded} of {ok} requests the server counted over twice the input tokens that were sent "
            f"({tokens.input} for {tokens.asked_input} in all). Throughput uses the server's count. Look for a "
            "prompt that the server adds, and check that --tokenizer is the model's.",
        )
    if tally.estimated:
        yield Notice(
            "doubtful_counts",
            f"{tally.estimated} of {ok} replies came without token counts, so txi estimated them. Have the server "
            "report usage.",
        )


def check_streams(tally: Tally, config: RunConfig) -> Iterator[Notice]:
    if tally.buffered > 0.5 * tally.streams:
        yield Notice(
            "buffered_stream",
            f"{tally.buffered} of {tally.streams} streams arrived all at once, so TTFT, TPOT and ITL mean nothing "
            "here. Turn off buffering in the proxy, or go straight to the server.",
        )
    elif tally.withheld > 0.05 * tally.streams:
        yield Notice(
            "uneven_stream",
            f"In {tally.withheld} of {tally.streams} streams the server withheld tokens, such as reasoning or the "
            "start of a tool call. TTFT includes the time that they took. TPOT leaves them out, and is null where "
            "their number is unknown.",
        )
    elif tally.untimed > 0.5 * tally.streams:
        yield Notice(
            "buffered_stream",
            f"In {tally.untimed} of {tally.streams} streams the tokens did not arrive one after another, so they "
            "have no TPOT. Turn off buffering in the proxy, or go straight to the server.",
        )
    # One token more than chunks is usual: the end-of-text token has no text.
    elif tally.streamed_tokens - tally.streams > 1.1 * tally.chunks:
        yield Notice(
            "uneven_stream",
            f"The server counted {tally.streamed_tokens / tally.chunks:.1f} tokens per chunk, so ITL is the gap "
            "between chunks and not between tokens. It sends several at once, or does not stream some."
            + ("" if config.workload.dataset else " If that is speculative decoding, random prompts misjudge it."),
        )
