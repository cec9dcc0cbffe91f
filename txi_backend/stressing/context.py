"""The longest prompt that the server claims is served, also under load, and a longer one is refused cleanly.

The server's own count of tokens sizes the prompts, so this needs no tokenizer and allows for any template.
"""

from contextlib import suppress
from dataclasses import dataclass
from math import ceil, inf, log, sqrt

import msgspec

from txi_backend.config.server import AttachConfig
from txi_backend.measuring.store.records import Record
from txi_backend.measuring.store.stress_result import Scenario
from txi_backend.measuring.workloads.limits import TEMPLATE_TOKENS
from txi_backend.stressing.findings import (
    SEE_LOG,
    Decided,
    Finding,
    allowed_errors,
    check_failures,
    is_refusal,
    latency_s,
    says_full,
    span,
    why,
)
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.usual import Usual

_REPLY_TOKENS, _MARGIN_TOKENS = 4, 8
"""Engines differ by a few tokens in what they keep free."""
_FEW_WORDS, _MORE_WORDS, _FIRST_STEP_TOKENS, _STEP, _TIMES_UNDER_LOAD = 2, 10, 256, 4, 3
MOST_AT_ONCE = 4
_QUADRATIC_TOKENS = 4096
"""Above this length, attention may take most of a prompt's time."""
_HANG_SHOWS_S = 7
"""A hang of the whole server should be reported as that, and not as the timeout of one request."""
_MORE_TIME = "Give it more time with --only context, or lower server.max_total_tokens to what you need."


@dataclass(frozen=True)
class Ruler:
    """How many tokens the server counts for a prompt of so many words."""

    fixed: float
    per_word: float
    is_exact: bool = True

    def tokens(self, words: int) -> int:
        return round(self.fixed + self.per_word * words)

    def words(self, tokens: int) -> int:
        return max(int((tokens - self.fixed) / self.per_word), 0)


def ruler_of(few: Record, more: Record) -> Ruler:
    if not (few.input_tokens and more.input_tokens and more.input_tokens > few.input_tokens):
        return Ruler(TEMPLATE_TOKENS, 1, is_exact=False)
    per_word = (more.input_tokens - few.input_tokens) / (_MORE_WORDS - _FEW_WORDS)
    return Ruler(few.input_tokens - per_word * _FEW_WORDS, per_word)


def problem_with(record: Record, tokens: int) -> str | None:
    """What the server did to a prompt of so many tokens, if it did not serve it whole. It ends a sentence."""
    if record.error:
        return "got no reply in time." if record.error == "timeout" else f"failed: {why(record)}"
    if record.input_tokens and record.input_tokens < tokens - max(_MARGIN_TOKENS, tokens // 200):
        return f"was cut to {record.input_tokens:,} tokens, and answered as if it were whole."
    return None


def judge_too_long(record: Record, tokens: int, *, says_it_cuts: bool) -> Finding:
    opening = f"One of {tokens:,} tokens"
    if record.error == "invalid_request":
        return Finding(True, f"{opening} was refused cleanly.")
    if says_full(record):
        return Finding(None, f"{opening} was turned away for another reason: {why(record)}")
    if record.error:
        advice = "Clients retry such an error. Refuse these prompts with a 400 in a gateway, or use another engine."
        return Finding(False, f"{opening} was not refused cleanly: {why(record)}", advice)
    if not problem_with(record, tokens) and record.input_tokens:
        advice = "Set server.max_total_tokens, so that the limit that it states is one that it keeps."
        return Finding(False, f"{opening} was answered, although that is over its limit.", advice)
    if says_it_cuts:
        return Finding(True, f"{opening} was cut to fit, as its auto_truncate setting says.")
    cut = f" after it was cut to {record.input_tokens:,}" if record.input_tokens else ""
    advice = "Turn off the engine's truncation or context shift, so that clients learn of it."
    return Finding(False, f"{opening} was answered{cut}, with no error.", advice)


def play(rig: Rig, usual: Usual) -> Finding:
    target, claimed = rig.target, rig.server.facts.context_tokens
    if not claimed:
        return Finding(None, "The server states no limit on a prompt's length.")
    reply = _REPLY_TOKENS * (target.job == "generate")
    limit = min(claimed - reply, target.max_input_tokens or claimed)
    rig.show("Long prompts")
    few, more = (rig.send([rig.prompt(words, reply)], rig.patience_s)[0] for words in (_FEW_WORDS, _MORE_WORDS))
    check_failures([few, more], 0, "Of two short prompts")
    ruler = ruler_of(few, more)
    longest = ruler.words(limit - _MARGIN_TOKENS)
    words, alone_s = _climb(rig, ruler, longest, reply, claimed, latency_s(more))
    has_time = words == longest and 2 * alone_s + 3 * usual.latency_s <= rig.left_s
    loaded = _under_load(rig, usual, ruler, words, reply, alone_s) if has_time else None

    over = ruler.words(claimed + max(4 * _MARGIN_TOKENS, claimed // 50)) + TEMPLATE_TOKENS * (not ruler.is_exact)
    [record] = rig.send([rig.prompt(over, reply)], rig.patience_s)
    refusal = judge_too_long(record, ruler.tokens(over), says_it_cuts=_says_it_cuts(rig))
    [after] = rig.send([rig.prompt(_FEW_WORDS, reply)], rig.patience_s)
    if after.error == "timeout":
        raise rig.hung("It answered nothing after a prompt that was too long")
    check_failures([after], 0, "After a prompt that was too long")
    served = f"A prompt of {ruler.tokens(words):,} tokens, for a limit of {claimed:,}, took {span(alone_s)} alone"
    if loaded:
        return refusal._replace(evidence=f"{served}{loaded}. {refusal.evidence}")
    if refusal.passed is False:
        return refusal
    left_out = "add load" if words == longest else "send a longer one"
    return Finding(None, f"{served}, which leaves no time to {left_out}. {refusal.evidence}", _MORE_TIME)


def lacked_time(scenario: Scenario) -> bool:
    """Whether it was skipped because the longest prompt takes too long."""
    return scenario.advice == _MORE_TIME


def _climb(rig: Rig, ruler: Ruler, words: int, reply: int, claimed: int, took_s: float) -> tuple[int, float]:
    """Send ever longer prompts, so that each shows how long the next may take. Returns the last's words and seconds."""
    steps, served = max(ceil(log(max(ruler.tokens(words) / _FIRST_STEP_TOKENS, 1), _STEP)), 0), 0
    for step in range(steps, -1, -1):
        size = words // _STEP**step
        tokens = ruler.tokens(size)
        if served and _STEP * took_s * (_STEP if tokens > _QUADRATIC_TOKENS else 1.5) > rig.left_s:
            return size // _STEP, took_s
        # Attention takes time with the square of the length.
        [record] = rig.send([rig.prompt(size, reply)], max(rig.patience_s, 2 * _STEP**2 * took_s))
        if says_full(record) and isinstance(rig.run.server, AttachConfig):  # Others may be using it.
            raise Decided(None, f"The idle server turned a prompt of {tokens:,} tokens away: {why(record)}")
        if problem := problem_with(record, tokens if ruler.is_exact else 0):
            rig.check_alive(grace_s=1)
            kept = record.input_tokens if not record.error else served
            advice = "Lower server.max_total_tokens to what it serves" + (f": {kept:,} tokens did." if kept else ".")
            raise Decided(False, f"It claims {claimed:,} tokens, but a prompt of {tokens:,} {problem}", advice)
        took_s, served = latency_s(record), tokens
    return words, took_s


def _under_load(rig: Rig, usual: Usual, ruler: Ruler, words: int, reply: int, alone_s: float) -> str:
    """Send the longest prompt beside the usual load, and then several at once. Returns the rest of the evidence."""
    tokens, times, refusals = ruler.tokens(words), list[float](), list[Record]()
    advice = "Set server.max_total_tokens to the longest request that you need, or give the server more memory."

    def send(count: int, others: int, how: str) -> list[float]:
        """The seconds of those that were admitted."""
        prompts = [rig.prompt(_MORE_WORDS, 4 * reply) for _ in range(others)]
        prompts += [rig.prompt(words, reply) for _ in range(count)]
        records = rig.send(prompts, rig.patience_s + _HANG_SHOWS_S)[others:]
        admitted = [record for record in records if not is_refusal(record)]
        for record in admitted:
            if problem := problem_with(record, tokens if ruler.is_exact else 0):
                rig.check_alive(grace_s=1)
                raise Decided(False, f"A prompt of {tokens:,} tokens was served alone, but {how} {problem}", advice)
        if not admitted and not rig.send([rig.prompt(_MORE_WORDS, reply)], rig.patience_s)[0].error:
            refusals.append(records[0])
        return list(map(latency_s, admitted))

    rig.patience_s += 5 * alone_s
    flow = rig.start(usual.load)
    rig.wait(max(usual.latency_s, 0.5))
    for attempt in range(_TIMES_UNDER_LOAD):
        # A light load may have nothing open at this moment. After a refusal, the others may have taken its place.
        times += send(1, 2 * (usual.open < 3 and len(times) == attempt), "under load")
        if times and 4 * times[-1] > rig.left_s:
            break
    # Each of several may take as many times as long, where they share one cache.
    count = min(max(usual.open, 2), MOST_AT_ONCE, int(sqrt(max(rig.left_s, 0) / (2 * max(times, default=inf)))))
    rig.patience_s += count**2 * max(times, default=0)
    together = send(count, 0, f"as one of {count} at once") if count > 1 else []
    rig.finish(flow, "Beside the longest prompt", usual.token_s)
    admitted = [record for record in flow.records if not is_refusal(record)]
    check_failures(admitted, allowed_errors(rig.run), "Beside the longest prompt", f"{advice} {SEE_LOG}")
    if not times and len(refusals) == _TIMES_UNDER_LOAD:
        evidence = f"Under load, it served short prompts but turned one of {tokens:,} tokens away: {why(refusals[0])}"
        raise Decided(False, evidence, advice)
    if not times:
        raise Decided(None, "Under load, the server had no room for another request.", "Lower the load.")
    if len(together) < 2:
        return f" and {span(max(times))} under load"
    return f", {span(max(times))} under load, and {span(max(together))} as one of {len(together)} at once"


def _says_it_cuts(rig: Rig) -> bool:
    """Embedding servers of TEI's kind cut long inputs by design, and say so."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        info = msgspec.json.decode(rig.page("/info") or b"", type=dict) if rig.target.dialect == "tei" else {}
        return info.get("auto_truncate") is True
    return False
