"""What a run's load will be, from its config alone: in words, and in the client's memory."""

from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.config.spreads import parse_lengths, parse_think_time
from txi_backend.errors import InputError
from txi_backend.measuring.load.stages import method, stage_loads
from txi_backend.measuring.load.worker_count import mean_of, mean_turns, memory_limit
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.wording import load_phrase
from txi_backend.measuring.workloads import limits

# The least that each takes, so that no load that would fit is refused.
_PROCESS_BYTES, _USER_BYTES, _TURN_BYTES, _REQUEST_BYTES, _TOKEN_BYTES = 50_000_000, 800, 200, 3000, 5


def describe_load(run: RunConfig) -> str:
    """The loads of a run, and what a rate of conversations comes to in requests."""
    load, turns = run.load, run.workload.turns
    if load.replay:
        return f"a replay of the dataset's times, at {load.replay:g} times their speed"
    text = ", ".join(map(load_phrase, stage_loads(load, bool(turns))))
    if load.search:
        text = f"a search by {load.search_by}" + (f", from {text}" if getattr(load, load.search_by) else "")
    if not (turns and (load.rate or load.search_by == "rate")):
        return text
    text += ". The rate counts new conversations, and each of their turns is a request"
    if run.workload.dataset or not load.rate:
        return text
    requests = ", ".join(f"{rate * mean_turns(run.workload):,.6g}" for rate in load.rate)
    return f"{text}: about {requests} requests/s"


def check_memory(run: RunConfig) -> None:
    """Refuse a load whose users, open requests and workers cannot fit in this machine's memory."""
    if run.load.pods > 1 or (isinstance(run.server, ServerConfig) and run.server.on_a_cluster):
        return  # Other machines send it.
    workers = run.load.workers or 1
    room = memory_limit(workers)
    for stage in stage_loads(run.load):
        options, held = _held_bytes(run, stage)
        if (needed := held + workers * _PROCESS_BYTES) > room:
            raise InputError(
                f"this load needs at least {needed / 1e9:,.1f} GB of memory in the client, and this machine allows "
                f"{room / 1e9:,.1f} GB; lower {options if 2 * held > needed else '--workers'}"
            )


def _held_bytes(run: RunConfig, stage: StageLoad) -> tuple[str, float]:
    """The options that set the memory of a stage's users and open requests, and its bytes."""
    workload, load = run.workload, run.load
    turns, think_s = mean_turns(workload), mean_of(parse_think_time(workload.think_time or 0))
    given = 0.0 if workload.dataset else mean_of(parse_lengths(workload.input_tokens or limits.INPUT_TOKENS))
    system = mean_of(parse_lengths(workload.system_tokens)) if workload.system_tokens else 0
    # Half of a conversation is behind the average user.
    history = given + (turns - 1) / 2 * (given + mean_of(parse_lengths(workload.output_tokens or limits.OUTPUT_TOKENS)))
    counted = [load.requests] if load.requests and method(load) == "burst" else []
    alive = [stage.rate * (turns - 1) * think_s] if stage.rate else []
    users = min([*alive, *filter(None, [stage.users]), *counted]) if workload.turns and (stage.users or alive) else 0
    sparse = stage.rate or load.replay or think_s
    at_once = 1 if sparse else min([*filter(None, [stage.most_open]), *counted], default=1)
    inputs = workload.batch_size or 1
    per_user = _USER_BYTES + turns * _TURN_BYTES + history * _TOKEN_BYTES
    per_request = _REQUEST_BYTES + inputs * (system + history) * _TOKEN_BYTES
    crowd = "--rate" if stage.rate else "--users" if stage.users else "--concurrency"
    sizes = "--turns" if workload.turns else "--batch-size"
    return f"{crowd}, {sizes} or the token lengths", users * per_user + at_once * per_request
