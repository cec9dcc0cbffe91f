"""Servers and time, as trials and tunes see them.

`live.py` is the real testbed. `benchmarks/simulated.py` is one that computes its figures and counts its time, on which
the same runner and the same tuner finish in a moment.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol

from txi_backend.answers.checker import AnswerCheck
from txi_backend.config.run import RunConfig
from txi_backend.config.server import ServerConfig
from txi_backend.core.deadline import Deadline, stoppable
from txi_backend.core.types import Notice, Reporter, TaskKind
from txi_backend.errors import TxiError
from txi_backend.measuring.steps import Step
from txi_backend.measuring.store.results import ServerFacts, Stage, Startup
from txi_backend.measuring.store.stress_result import Scenario
from txi_backend.measuring.store.verification import Verification
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.server_groups import ServerGroup, with_needs
from txi_backend.running.trial import Trial
from txi_backend.running.variants import Variant
from txi_backend.serving.facts import Gpu, ModelInfo
from txi_backend.serving.launch import Launch


class Load(Protocol):
    """Sends one trial's requests. It raises `Stopped` at the deadline, and `LaunchError` if the server dies."""

    run: RunConfig
    """The config with every automatic choice filled in."""

    def warm_up(self) -> None: ...

    def measure(self, step: Step) -> Stage:
        """Run a stage, and add it to the trial's report. One that is cut short is added too, before this raises."""

    def try_requests(self, count: int, *, at_once: bool = False) -> str | None:
        """Send requests without recording them, and return the last error, if any."""


class Server(Protocol):
    """A server that answers requests."""

    @property
    def facts(self) -> ServerFacts: ...

    @property
    def startup(self) -> Startup: ...

    @property
    def job(self) -> TaskKind: ...

    def open_load(self, trial: Trial, deadline: Deadline, reporter: Reporter) -> AbstractContextManager[Load]:
        """Prepare the trial's workload, and call `trial.begin`."""

    def check_answers(self, check: AnswerCheck, run: RunConfig, deadline: Deadline, reporter: Reporter) -> Verification:
        """Record its answers as the reference, or judge them against the reference's."""

    def check_responsive(self, when: str, timeout_s: float, deadline: Deadline, *, grace_s: float = 0) -> None:
        """Raise `LaunchError` if it dies within `grace_s`, or no longer answers the smallest request."""

    def stress(self, name: str, play: Callable[[ReadyServer], Scenario], deadline: Deadline) -> Scenario:
        """Go through a scenario of a stress test, which `play` performs on a real server."""

    def log(self) -> Iterable[str]: ...


Call = Callable[["Servers", Deadline, Reporter], Any]
"""What a worker does, such as a partial of `run_trial`. It and its result must be picklable."""


class Worker(Protocol):
    """Makes one call at a time beside the others. Its server stays up between calls."""

    def start(self, call: Call, deadline: Deadline, reporter: Reporter) -> None:
        """Begin a call. What it reports reaches `reporter` during `Testbed.wait`."""

    def stop(self) -> None:
        """Make the call's deadline pass now. It still ends through `Testbed.wait`."""

    def result(self) -> Any:
        """Return or raise what the call did, once it has ended."""

    def close(self) -> None:
        """Stop the call, remove the server and end the worker, and wait for all that."""


class Downloads(NamedTuple):
    """What a launch would have to fetch, in words."""

    model: str | None = None
    image: str | None = None


class Testbed(Protocol):
    keeps_runs: bool
    """Whether its stages leave records, so that each trial needs a run folder."""

    def now(self) -> float: ...

    def sleep(self, seconds: float, deadline: Deadline) -> None:
        """Wait, or raise `Stopped` at the deadline."""

    def plan(self, variants: list[Variant]) -> list[ServerGroup]: ...

    def gpus(self, config: ServerConfig) -> Sequence[Gpu]:
        """The GPUs of the host on which this server would run."""

    def idle_gpus(self, config: ServerConfig) -> Sequence[Gpu]:
        """Those of them that nothing uses now."""

    def checkpoints(self, model: ModelInfo) -> tuple[tuple[ModelInfo, ...], tuple[Notice, ...]]:
        """The quantized copies that the model's owner publishes, and warnings about any that could not be read."""

    def downloads(self, config: ServerConfig, launch: Launch) -> Downloads: ...

    def prefetch(self, variant: Variant, deadline: Deadline, reporter: Reporter) -> None:
        """Pull the image and download the model, without taking a GPU."""

    def serve(self, variant: Variant, deadline: Deadline, reporter: Reporter) -> AbstractContextManager[Server]:
        """Launch the variant's server, or attach to it. The block's end removes a launched one, and frees its GPUs."""

    def open_worker(self) -> Worker: ...

    def wait(self, workers: Sequence[Worker], deadline: Deadline) -> list[Worker]:
        """Wait until some of these workers' calls have ended, and return them. At the deadline, return none."""


class Servers(ExitStack):
    """Gives trials their servers, one at a time. A server stays up until another is needed, or until `close`."""

    def __init__(self, testbed: Testbed, given: Server | None = None) -> None:
        """If a server is `given`, every trial gets that one."""
        super().__init__()
        self.testbed, self.given = testbed, given
        self._needs: object = None
        self.current: Server | TxiError | None = None
        """The server that is up, or why the last one did not start."""

    def switch_to(self, variant: Variant, deadline: Deadline, reporter: Reporter) -> Server:
        """The variant's server. One that failed to start is not tried again until `close`."""
        if self.given:
            return self.given
        variant = stoppable(lambda: with_needs(variant), deadline.watching(reporter))
        config = variant.run.server
        needs = (config, variant.demand if isinstance(config, ServerConfig) else variant.run.workload.headers)
        if self.current is None or needs != self._needs:
            self.close()
            self._needs = needs
            try:
                self.current = self.enter_context(self.testbed.serve(variant, deadline, reporter))
            except TxiError as error:
                self.current = error
        if isinstance(self.current, TxiError):
            raise self.current
        return self.current

    def close(self) -> None:
        self.current = None
        super().close()
