"""The short stress test through which a tune puts its winner."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from txi_backend.config.server import ServerConfig
from txi_backend.core.deadline import Deadline
from txi_backend.core.types import Reporter
from txi_backend.errors import TxiError
from txi_backend.measuring.store.folder import RECORDS
from txi_backend.measuring.store.stress_result import Scenario, StressResult
from txi_backend.running.testbed import Servers
from txi_backend.running.variants import Variant
from txi_backend.stressing.context import lacked_time
from txi_backend.stressing.findings import SEE_LOG
from txi_backend.stressing.run import conclude, run_stress
from txi_backend.stressing.spike import QUEUE_LIMIT, with_room

SHORT_FORM = ("context", "spike", "cancel")


def seconds_needed(latency_s: float) -> float:
    """About how long the test takes beside its launch, if it passes and a request takes `latency_s`."""
    return 40 + 14 * latency_s


def stress_winner(
    variant: Variant,
    servers: Servers,
    folder: Path | None,
    deadline: Deadline,
    reporter: Reporter,
    most_open: int | None = 0,
) -> StressResult:
    """Stress the config that best.yaml will hold. It raises neither `TxiError` nor `Stopped`.

    If the spike fails for want of a queue limit, it is tried again with one. The result's `settings` then hold that
    limit, for best.yaml. The limit lies above what the winner's own load has open, so its figures still hold.
    `most_open` is that number for one replica in the tune's own trial, or None if no limit may be tried.
    """
    server = variant.run.server

    def needs_limit(scenario: Scenario) -> bool:
        return most_open is not None and scenario.passed is False and QUEUE_LIMIT in scenario.settings

    result = _attempt(variant, SHORT_FORM, servers, folder, deadline, reporter, needs_limit)
    spike = next(filter(needs_limit, result.scenarios), None)
    if not (spike and isinstance(server, ServerConfig)) or deadline.passed:
        return result
    limit = max(spike.settings[QUEUE_LIMIT], with_room(most_open or 0))
    reporter.say(f"Trying the spike again with {QUEUE_LIMIT}={limit}")
    limited = variant.run.model_copy(update={"server": server.model_copy(update={"max_concurrent_requests": limit})})
    beside = folder and folder.with_name(f"{folder.name}-queue-limit")
    again = _attempt(replace(variant, run=limited), SHORT_FORM[1:], servers, beside, deadline, reporter)
    result.launches += again.launches
    mended = again.scenarios[0].passed
    if not again.error:
        result.scenarios[1:] = again.scenarios if mended else [spike, *again.scenarios[1:]]
    conclude(result, is_whole=again.passed and not lacked_time(result.scenarios[0]))
    if mended:
        result.settings = {QUEUE_LIMIT: limit}
        result.summary += (
            f" The spike needs {QUEUE_LIMIT}={limit}, which is more than the measured load has open at once."
        )
    return result


def _attempt(
    variant: Variant,
    only: tuple[str, ...],
    servers: Servers,
    folder: Path | None,
    deadline: Deadline,
    reporter: Reporter,
    is_enough: Callable[[Scenario], bool] = lambda scenario: False,
) -> StressResult:
    results = [StressResult(scenarios=[Scenario(name, None, "It could not be run.") for name in only])]
    conclude(results[0])
    if folder:  # A resumed tune may have left one.
        names = (folder.with_name(f"{folder.name}-{number}") if number > 1 else folder for number in range(1, 10_000))
        folder = next(name for name in names if not name.exists())
        folder.mkdir(parents=True)
        (folder / RECORDS).touch()
    with suppress(TxiError):
        run = partial(run_stress, variant, servers, folder, deadline, reporter, only=only, is_short=True)
        run(is_enough=is_enough, finished=results.append)
    if (result := results[-1]).error:  # The trials may have had random weights, or other settings than best.yaml.
        diagnosis = result.error.partition("\n")[0]
        result.scenarios[0] = Scenario(only[0], False, f"The server did not start: {diagnosis}", SEE_LOG)
        conclude(result)
        result.summary = f"It did not start as best.yaml would serve it: {diagnosis}"
    return result
