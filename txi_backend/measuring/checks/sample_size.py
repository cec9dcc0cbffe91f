"""Warns where a stage had too few requests for its percentiles or its SLO."""

from collections.abc import Iterator

from txi_backend.config.run import RunConfig
from txi_backend.core.types import Notice
from txi_backend.measuring.store.results import Stage

DEFAULT_S = 20.0
"""How long a default stage measures at most, unless an SLO needs more requests."""


def check_sample_size(stage: Stage, config: RunConfig) -> Iterator[Notice]:
    load, ok = config.load, stage.requests.ok
    if load.search:  # A search's first stages are short on purpose, and it lengthens those that decide.
        return
    default = not (load.requests or load.duration or load.until_stable or load.replay)
    timed_out = default and (stage.duration_s or 0) >= 0.9 * DEFAULT_S
    if unsure := [name for name, needed in (("p90", 10), ("p95", 20), ("p99", 100)) if ok < needed]:
        counted = "1 request is" if ok == 1 else f"{ok} requests are"
        bound = f" A default stage ends after {DEFAULT_S:g} s, unless an SLO needs more." if timed_out else ""
        advice = "Raise --requests or --duration to get 100."
        yield Notice("few_samples", f"{counted} too few for {', '.join(unsure)}.{bound} {advice}")
    if load.repeats == 1:
        yield from evidence(stage)
    if stage.client.settled is False:
        yield Notice("not_stable", "The mean latency had not settled when the stage ended. Raise --duration.")


def evidence(stage: Stage) -> Iterator[Notice]:
    """Warn if a limit was kept, but by too few requests to show that it is met."""
    if unshown := [f"{check.objective} needs {check.needed}" for check in stage.slo if check.needed]:
        yield Notice(
            "slo_not_shown",
            f"The measured values keep the limit, but too few requests prove it: {' and '.join(unshown)}, and the "
            f"stage had {stage.requests.ok}. Raise --requests or --duration.",
        )
