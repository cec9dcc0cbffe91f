"""A simulated testbed whose servers follow a formula, for whole trials and tunes in simulated time."""

import random

from benchmarks.simulated import SimulatedServer, SimulatedTestbed, stage_of

REPLY_TOKENS = 100


class Formula(SimulatedServer):
    """At speed 1, a token takes 10 ms and 0.25 ms more for each open request. So TPOT is 30 ms at 80 requests."""

    def __init__(self, speed):
        self.speed = speed

    def stage(self, run, step):
        count = step.load.concurrency
        tpot_ms = (10 + 0.25 * count) / self.speed
        latency_s = tpot_ms * REPLY_TOKENS / 1000
        seconds = max(1.5, (step.needed or 0) / count) * latency_s
        metrics = {"ttft": tpot_ms, "tpot": tpot_ms, "latency": latency_s * 1000}
        stage = stage_of(run, step.load, seconds, count / latency_s, 64, REPLY_TOKENS, **metrics)
        return stage, seconds + 3 * latency_s


class FormulaTestbed(SimulatedTestbed):
    """`change` may alter each new server, given its config. `launches` holds those configs."""

    def __init__(self, change=lambda server, config: None, noise=0.0, gpus="h100", seed=0):
        super().__init__(gpus)
        self.change, self.noise, self.launches, self._random = change, noise, [], random.Random(seed)

    def launch(self, variant, launch):
        self.launches.append(variant.run.server)
        self.change(server := Formula(self._random.lognormvariate(0, self.noise)), variant.run.server)
        return server
