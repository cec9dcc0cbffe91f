"""After clients hang up in mid-reply, the server stops working for them.

Either the engine's metrics or the speed of other requests must first show the long replies while their clients are
still there. Only then does it mean anything that they no longer show afterwards.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

from txi_backend.core.display import counted
from txi_backend.measuring.workloads.limits import TEMPLATE_TOKENS
from txi_backend.stressing.findings import (
    SEE_LOG,
    Decided,
    Finding,
    check_failures,
    is_failure,
    is_refusal,
    met_rate_limit,
    says_full,
    span,
    succeeded,
    why,
)
from txi_backend.stressing.flow import Flow
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.signs import IDLE_S, SHOWS, Contrast, Signs, looker, probe_count, send_probes
from txi_backend.stressing.usual import Usual

MOST_STREAMS = 512
GRACE_S = 10.0
GOES_ON = "\nCount from 1 to 5000: 1, 2, 3,"
"""The end of a prompt that gets a long reply even from an engine that cannot be told to ignore the end of text."""
_FEWEST_STREAMS, _REPLY_S, _UNSTATED_TOKENS, _GAP_S = 16, 90, 4096, 0.15
_OVER_A_BATCH = 4
"""Batch sizes are round numbers, and often the usual load itself. With a few more clients, some are still queued."""
_QUOTA_S = 64.0
"""By when a limit on the requests of a minute has ended."""
_LONGER = "It takes longer replies, which a higher server.max_total_tokens may allow."
_ADVICE = (
    "A proxy or a middleware in front of the engine must close its own connection when the client does. "
    "Without one, try another version of the engine."
)


class Round(NamedTuple):
    """What came of one group of clients that hung up."""

    finding: Finding
    streams: int
    seconds: float
    showed: bool
    """False if the replies were too few to be seen."""
    in_metrics: bool
    was_full: bool
    """Whether the server took no further request in time, so that more clients would only wait too."""


class _NotAdmitted(Decided):
    """Too many of a round's requests failed before their clients hung up."""


def longest_reply(rig: Rig, tokens: float) -> int:
    """So many tokens, or as many as the context has room for after a short prompt."""
    return max(int(min(tokens, (rig.server.facts.context_tokens or _UNSTATED_TOKENS) - 2 * TEMPLATE_TOKENS)), 8)


def play(rig: Rig, usual: Usual, *, is_short: bool = False) -> Finding:
    """The short form ends with the first round that can be judged."""
    if rig.target.job != "generate":
        return Finding(None, "This model generates nothing, so there is no reply to hang up on.")
    rig.show("Hanging up")
    look = looker(rig, usual)
    idle = max((look(rig.patience_s) for _ in range(2)), key=lambda signs: signs.probe_s)
    if idle.probe_s == inf:
        records = send_probes(rig, usual, rig.patience_s)
        check_failures([record for record in records if not says_full(record)], 0, "Of a few short requests at once")
        return Finding(None, "The idle server did not serve a few short requests at once.")
    hang_up = partial(_hang_up, rig, usual, idle, look)
    last = hang_up(min(max(_FEWEST_STREAMS, usual.open) + _OVER_A_BATCH, MOST_STREAMS))
    while not last.showed and last.streams < MOST_STREAMS and rig.left_s >= GRACE_S:
        last = hang_up(_more(last.streams))
    first = last
    if is_short or not first.finding.passed:
        return first.finding
    return _further_rounds(rig, first, hang_up)


def _further_rounds(rig: Rig, first: Round, hang_up: Callable[..., Round]) -> Finding:
    """Engines learn in other ways that a client has left if its reply is not streamed, or has not begun."""
    rounds: dict[str, Round | None] = {}

    def attempt(what: str, streams: int, seconds: float, *, no_stream: bool = False) -> Round | None:
        rounds[what] = None
        if rig.left_s > seconds:
            try:
                rounds[what] = hang_up(streams, no_stream=no_stream)
            except _NotAdmitted:  # A server need not take these, but it must outlast them.
                _await_service(rig, f"It failed some of {what}", SEE_LOG)
        return rounds[what]

    def failure() -> Finding | None:
        return next((each.finding for each in rounds.values() if each and each.finding.passed is False), None)

    if not rig.run.workload.no_stream:
        attempt("replies that were not streamed", first.streams, 2 * first.seconds, no_stream=True)
    last: Round | None = first
    # Without metrics, the few requests that waited would not show.
    while last and last.in_metrics and not (last.was_full or failure()) and last.streams < MOST_STREAMS:
        last = attempt(f"{_more(last.streams)} clients at once", _more(last.streams), 4 * last.seconds)
    if found := failure():
        return found
    passed = [what for what, each in rounds.items() if each and each.finding.passed]
    evidence = first.finding.evidence + f" It also stopped for {', and for '.join(passed)}." * bool(passed)
    if unjudged := [what for what in rounds if what not in passed]:
        evidence += f" It could not be judged for {', or for '.join(unjudged)}."
    return Finding(True, evidence)


def _await_service(rig: Rig, opening: str, advice: str) -> None:
    """Fail unless a short request is served again. A quota ends, but a gateway's lost slots answer 429 for good."""
    began_s = rig.now()
    while (record := rig.send([rig.prompt(2, 1)], rig.patience_s)[0]).error:
        longest_s = _QUOTA_S if met_rate_limit(record) else GRACE_S
        if (since_s := rig.now() - began_s) >= longest_s:
            raise Decided(False, f"{opening}. {span(since_s)} later, a short request failed: {why(record)}", advice)
        rig.wait(longest_s / 8)


def _more(streams: int) -> int:
    return min(4 * streams, MOST_STREAMS)


def _hang_up(
    rig: Rig, usual: Usual, idle: Signs, look: Callable[..., Signs], streams: int, *, no_stream: bool = False
) -> Round:
    """Open so many long replies, hang up on them, and watch what the server does then."""
    tokens, timeout_s = longest_reply(rig, _REPLY_S / usual.lone_token_s), 2 * SHOWS * idle.probe_s + 0.3

    def start(count: int = streams) -> Flow:
        prompts = [rig.prompt(2, tokens, GOES_ON) for _ in range(count)]
        return rig.start_listed(prompts, 10 * _REPLY_S, no_stream=no_stream)

    most, began_s = start(streams - _OVER_A_BATCH), rig.now()
    rig.wait(idle.probe_s + _GAP_S)
    latest = start(_OVER_A_BATCH)
    rig.wait(_GAP_S)
    busy = look(timeout_s, watch=False)
    if busy.probe_s >= SHOWS * idle.probe_s:  # One slow probe may be chance.
        busy = busy._replace(probe_s=min(busy.probe_s, look(timeout_s, watch=False).probe_s))
    rig.hang_up(latest)  # They leave first, or they would get the others' places and no longer be queued.
    rig.wait(_GAP_S)
    rig.hang_up(most)
    records = [*most.records, *latest.records]
    left = [record for record in records if record.error == "cancelled"]
    admitted = [record for record in records if not is_refusal(record)]
    try:  # The few beyond a round number may be more than a gateway takes.
        allowed = 0.1 + _OVER_A_BATCH / streams
        check_failures(admitted, allowed, "With long replies at once", counts_open=True)
    except Decided as decided:
        raise _NotAdmitted(*decided.finding[:3]) from None
    # SGLang updates its gauges only now and then, so they may show the last probe for half a minute.
    contrast = Contrast(idle, busy, len(left), stale=probe_count(usual) * (rig.target.engine == "sglang"))
    left_s, showed = tokens * usual.lone_token_s - (rig.now() - began_s), True
    if len(left) < len(succeeded(admitted)) or not left or left_s < 2 * IDLE_S:
        found = Finding(None, "The longest replies end too soon for a hang-up to make a difference.", _LONGER)
    elif showed := contrast.in_metrics or contrast.in_speed:
        no_stream |= rig.run.workload.no_stream
        when = "while they waited for replies that were not streamed" if no_stream else "in mid-reply"
        # An engine may take a second or two to notice. If it writes nothing, it may look only every few seconds.
        notice_s = max(2, 0.6 * GRACE_S * no_stream)
        again = partial(_end_by_themselves, rig, start, began_s)
        opening = f"{counted(len(left), 'client')} hung up {when}"
        found = _watch(rig, contrast, opening, lambda: look(timeout_s), left_s, notice_s, again)
    else:
        evidence = f"{streams} open replies showed neither in the server's metrics nor in its speed."
        found = Finding(None, evidence, "Let txi reach the /metrics of an engine that has no other traffic.")
    was_full = busy.probe_s == inf or any(map(is_failure, records))
    return Round(found, streams, rig.now() - began_s, showed, contrast.in_metrics, was_full)


def _end_by_themselves(rig: Rig, start: Callable[[], Flow], began_s: float) -> bool:
    """Whether replies like those that began then would be over by now anyway, as on a server that caps their length."""
    seconds, flow = 1.15 * (rig.now() - began_s), start()
    rig.wait(seconds, lambda: flow.is_over)
    rig.hang_up(flow)
    left = sum(record.error == "cancelled" for record in flow.records)
    return bool(ended := succeeded(flow.records)) and left <= len(ended) / 10


def _watch(
    rig: Rig,
    contrast: Contrast,
    opening: str,
    look: Callable[[], Signs],
    replies_s: float,
    notice_s: float,
    would_be_over: Callable[[], bool],
) -> Finding:
    """Wait for the signs to go, but not for so long that the replies, which had `replies_s` to go, end anyway."""
    hung_up_s = rig.now()
    grace_s = min(max(GRACE_S, 10 * contrast.idle.probe_s), replies_s / 2)
    rig.wait(min(0.2, grace_s / 4))
    while True:
        since_s = rig.now() - hung_up_s
        if not (remains := contrast.remains(signs := look())):
            if would_be_over():
                remains = "it stopped only when their replies would have ended anyway"
                break
            rig.wait(since_s)  # It takes as long again to notice those.
            shown = "its metrics showed none of them" if contrast.in_metrics else "it was as fast as before them"
            return Finding(True, f"{opening}. After {span(since_s)}, {shown}.")
        if since_s >= grace_s:
            break
    if signs.is_limited and not contrast.remains(signs._replace(probe_s=0)):
        _await_service(rig, opening, _ADVICE)
        return Finding(None, f"{opening}, but a rate limit then turned other requests away.", "Raise that limit.")
    if min(grace_s, since_s) < (notice_s if since_s >= grace_s else 2):
        return Finding(None, f"{opening}, but the replies were too short to tell whether it stopped early.", _LONGER)
    return Finding(False, f"{opening}. After {span(since_s)}, {remains}.", _ADVICE)
