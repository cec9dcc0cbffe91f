"""The two scenarios that signal the server: a stop with open requests, and the death of a replica."""

from collections.abc import Sequence
from math import ceil, inf

from msgspec import structs

from txi_backend.config.server import ServerConfig
from txi_backend.core.concurrency import in_thread
from txi_backend.core.display import counted
from txi_backend.measuring.store.records import Record, StageLoad
from txi_backend.measuring.workloads import limits
from txi_backend.serving.runtimes import traits_of
from txi_backend.stressing.cancel import GOES_ON, MOST_STREAMS, longest_reply
from txi_backend.stressing.findings import (
    SEE_LOG,
    Finding,
    check_failures,
    is_failure,
    latency_s,
    says_full,
    span,
    succeeded,
    why,
)
from txi_backend.stressing.rig import Rig
from txi_backend.stressing.usual import Usual

OPEN_S, NOTICE_S, WATCH_S = 6.0, 3.0, 4.0
"""How long the requests at a stop should last, how long a router may take to notice a death, and the time after."""
EXIT_S = 10.0
"""For how long after its last open request a server that was told to stop may still take new ones."""
_SIGNAL_S, _READ_S, _MOST_INPUTS, _FEWEST = 0.5, 0.005, 256, 8
_SHORTEST_S = 3 * _SIGNAL_S
_SMALL_BATCH, _MOST_PLACES = 4, 32
"""The smallest batch of any engine's defaults, and the largest that is worth filling beyond the usual load."""
_OF_THEIR_SHARE = 0.25
_ON_A_CLUSTER = Finding(None, "The cluster's scheduler stops this server, so txi sends it no signal.")


def judge_drain(records: Sequence[Record], whole: Record, stop_s: float, signal_s: float, allowed_s: float) -> Finding:
    """`whole` is the same request without a stop. The signal was sent at `stop_s`, and had arrived by `signal_s`."""
    pending = [record for record in records if record.done_s > stop_s]
    failed = [record for record in pending if record.error]
    # A reply that the model ends by itself varies in length.
    is_forced = whole.output_tokens == whole.asked_output_tokens
    least = (whole.output_tokens or 0) * (1 if is_forced else 0.5)
    short = [record for record in succeeded(pending) if _compares(record, whole) and _tokens(record, whole) < least]
    opening = f"Of {counted(len(pending), 'request')} that were open at the stop"
    advice = "The engine must finish its requests after SIGTERM, as vLLM does with --shutdown-timeout."
    if failed and min(record.done_s for record in failed) - stop_s > 0.7 * allowed_s:
        advice = "They need more time than a stop allows. Ask for shorter replies, or admit fewer at once."
    if failed:
        return Finding(False, f"{opening}, {len(failed)} failed: {why(failed[0])}", advice)
    if short:
        got = f"after {_tokens(short[0], whole):,.0f} of {whole.output_tokens:,} tokens"
        return Finding(False, f"{opening}, {len(short)} ended early and with no error, {got}.", advice)
    if (last_s := max((record.done_s for record in pending), default=0)) <= signal_s:
        return Finding(None, "Its requests end too soon for any to be open at a stop.")
    return Finding(True, f"{opening}, all finished, the last after {span(last_s - stop_s)}.")


def _compares(record: Record, whole: Record) -> bool:
    """Without the server's own counts, a reply that is not streamed cannot be compared with one that is."""
    return not (record.estimated or whole.estimated) or (record.first_token_s is None) == (whole.first_token_s is None)


def _tokens(record: Record, whole: Record) -> float:
    """Without the server's own count, a reply that claims to have reached its length is measured by its chunks."""
    if record.estimated and whole.gaps_us and 2 * len(record.gaps_us) < len(whole.gaps_us):
        return len(record.gaps_us) + 1
    return record.output_tokens or 0


def _open_at_stop(rig: Rig, usual: Usual) -> int:
    """As many requests as the usual load has open, or more than fit in a small batch, so that some are queued."""
    config, facts = rig.run.server, rig.server.facts
    assert isinstance(config, ServerConfig)
    batch = config.max_batch_size or facts.raised_limits.get("max_batch_size")
    places = int(batch or _SMALL_BATCH) * facts.replicas
    serial_s = (places + 2) / facts.replicas * _SHORTEST_S  # On a CPU, a batch is hardly faster than that.
    count = max(usual.open, places + 2 if places <= _MOST_PLACES and 2 * serial_s < rig.left_s else 2)
    return min(count, MOST_STREAMS, (config.max_concurrent_requests or count) * facts.replicas)


def drain(rig: Rig, usual: Usual) -> Finding:
    server, target = rig.server.instance, rig.target
    assert server
    if traits_of(server.runtime).scheduled:
        return _ON_A_CLUSTER
    rig.show("A stop with open requests")
    count = _open_at_stop(rig, usual)
    if target.job == "generate":
        # Together they must not be much more than the server does in that time, or no stop could wait for them.
        per_s = min(1 / usual.lone_token_s, 2 * max(1 / usual.lone_token_s, usual.per_s * usual.output_tokens) / count)
        least = _SHORTEST_S / usual.lone_token_s if count > usual.open else usual.output_tokens
        prompt = rig.prompt(2, longest_reply(rig, max(OPEN_S * per_s, least)), GOES_ON)
    else:
        prompt = rig.prompt(min(rig.server.facts.context_tokens or 512, 512) * 2 // 3, 0)
        size = limits.fitted_batch_size(rig.run.workload, target)
        prompt = structs.replace(prompt, texts=prompt.texts[:-1] + prompt.texts[-1:] * size)
    [whole] = rig.send([prompt], rig.patience_s + 5 * OPEN_S)
    check_failures([whole], 0, "Before the stop")
    if target.job != "generate":  # Its requests are short, so a queue of them must outlast the signal.
        room = (target.max_concurrent_requests or inf) / len(prompt.texts)
        count = max(int(min(ceil(OPEN_S / latency_s(whole)), _MOST_INPUTS, room)), 1)
    # Half are not streamed. The last two, which are the ones to be queued, are one of each kind.
    half = count // 2 * (target.job == "generate")
    groups = [(max(half - 1, 0), True), (count - half, False), (min(half, 1), True)]
    timeout_s = server.lease.stop_s + rig.patience_s
    flows = [rig.start_listed([prompt] * size, timeout_s, no_stream=no_stream) for size, no_stream in groups if size]
    if target.job == "generate":  # A request that the server has not yet read would not be open there.
        rig.wait(min(_SIGNAL_S, latency_s(whole) / 4) + min(_READ_S * count, latency_s(whole) / 4))
    else:
        rig.wait(min(_SIGNAL_S, latency_s(whole) * count / 4))
    # A stop of the whole endpoint would empty the router first, and so no replica would be put to the test.
    rig.expects_exit, stop_s = True, rig.now()
    stops = [in_thread(member.drain) for member in server.members() if member.drain]
    rig.patience_s += 2 * count * latency_s(whole)
    for flow in flows:
        rig.finish(flow, "After the stop")
    records = [record for flow in flows for record in flow.records]
    found = judge_drain(records, whole, stop_s, stop_s + _SIGNAL_S, server.lease.stop_s)
    if found.passed and not rig.wait(EXIT_S, lambda: all(stop.done() for stop in stops)):
        [late] = rig.send([rig.prompt(2, 1)], rig.patience_s)
        if not late.error:
            evidence = f"{span(EXIT_S)} after that it still took new requests, which the kill that follows would cut."
            advice = "It ignores SIGTERM. A script that starts the engine must pass the signal on, as `exec` does."
            return Finding(False, f"{found.evidence} {evidence}", advice)
    for stop in stops:
        if stop.done():
            stop.result()
    return found


def judge_failover(records: Sequence[Record], killed_s: float, replicas: int) -> Finding:
    """Requests that the replica had when it died may fail. The others may be too few, but must take their share."""
    lost = [record for record in records if is_failure(record) and not says_full(record)]
    new = [record for record in records if record.due_s >= killed_s + NOTICE_S]
    late = [record for record in lost if record.due_s >= killed_s + NOTICE_S]
    opening = f"One of {replicas} replicas was killed. From {span(NOTICE_S)} later"
    if late:
        advice = "The router must check its replicas' health, and send a request elsewhere if it cannot connect."
        return Finding(False, f"{opening}, {len(late):,} of {len(new):,} new requests failed: {why(late[0])}", advice)
    if not (served := succeeded(new)):
        return Finding(False if new else None, f"{opening}, none of {len(new):,} new requests was served.")
    refused = f", and {count:,} refused for want of room" if (count := sum(map(says_full, new))) else ""
    if len(served) < _OF_THEIR_SHARE * (replicas - 1) / replicas * (len(served) + count):
        return Finding(False, f"{opening}, only {len(served):,} new requests were served{refused}.", SEE_LOG)
    cost = f"{counted(len(lost), 'request')} failed before that." if lost else "None failed."
    return Finding(True, f"{opening}, {counted(len(served), 'new request')} were served{refused}. {cost}")


def failover(rig: Rig, usual: Usual) -> Finding:
    members = rig.server.replicas
    if not (members and (kill := members[0].kill)):
        return _ON_A_CLUSTER
    rig.show("The death of a replica")
    # Every replica must have requests, and conversations that were on the dead one must go on.
    count, talks = max(usual.open, 2 * len(members)), bool(rig.run.workload.turns)
    start = rig.second_driver(**({"think_time": 0} if talks else {}))
    flow = start(StageLoad(users=count) if talks else StageLoad(count))
    rig.wait(max(usual.latency_s, 1))
    rig.expects_exit = True
    kill()
    killed_s = rig.now()
    rig.patience_s *= 2

    def has_enough() -> bool:
        new = sum(record.due_s >= killed_s + NOTICE_S for record in flow.records)
        return flow.is_over or (new >= _FEWEST and rig.now() >= killed_s + NOTICE_S + WATCH_S)

    rig.wait(NOTICE_S + WATCH_S + 4 * usual.latency_s, has_enough, every_s=0.25)
    rig.finish(flow, "After the death of a replica", usual.token_s)
    if flow.records and max(record.due_s for record in flow.records) < killed_s + NOTICE_S:
        check_failures([record for record in flow.records if record.due_s > killed_s], 0, "After a replica was killed")
    return judge_failover(flow.records, killed_s, len(members))
