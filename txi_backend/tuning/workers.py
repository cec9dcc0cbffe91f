"""Runs trials side by side. Each task has its GPUs and a worker, and all decisions are made on the calling thread."""

from collections.abc import Sequence
from dataclasses import dataclass

from txi_backend.core.deadline import Deadline, Stopped
from txi_backend.core.types import Reporter
from txi_backend.errors import TxiError
from txi_backend.measuring.store.tune_result import TuneTrial
from txi_backend.running.testbed import Testbed, Worker
from txi_backend.tuning.trial_runner import Calls


@dataclass(eq=False)
class Task:
    """One server's life. It may serve several trials, if they differ only in the client's settings."""

    gpus: tuple[str, ...]
    deadline: Deadline
    reporter: Reporter
    trial: TuneTrial | None = None
    """None while its server is being removed."""
    status: str = "starting"
    figure: str = ""
    """What its last stage showed."""


class WorkerPool:
    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._work: dict[Task, tuple[Calls, Worker]] = {}
        self._waiting: list[Task] = []
        self._idle: list[Worker] = []

    @property
    def open(self) -> list[Task]:
        return list(self._work)

    def start(self, task: Task, calls: Calls) -> None:
        self._work[task] = calls, self._idle.pop() if self._idle else self._testbed.open_worker()
        self._advance(task, ended=False)

    def wait(self, others: Sequence[Worker], until: Deadline) -> list[Worker]:
        """Take each task a step further whose call has ended. Returns those of the `others` that have ended."""
        busy = {worker: task for task, (_, worker) in self._work.items() if task not in self._waiting}
        if busy or others:
            ended = self._testbed.wait([*busy, *others], until)
        else:
            ended = []
            self._testbed.sleep(until.left_s, Deadline(now=until.now))
        for worker in (worker for worker in ended if worker in busy):
            self._advance(busy[worker], ended=True)
        for task in sorted(self._waiting, key=self.open.index):
            self._waiting.remove(task)
            self._advance(task, ended=False)
        return [worker for worker in ended if worker not in busy]

    def close(self) -> None:
        """Stop every task, and wait until its server is gone."""
        workers = [*(worker for _, worker in self._work.values()), *self._idle]
        self._work, self._waiting, self._idle = {}, [], []
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.close()

    def _advance(self, task: Task, *, ended: bool) -> None:
        calls, worker = self._work[task]
        value = None
        failure: BaseException | None = Stopped() if not ended and task.trial and task.deadline.passed else None
        if ended:
            try:
                value = worker.result()
            except Stopped as stopped:
                failure = stopped
            except TxiError as raised:  # A call keeps its own errors, so the worker itself has failed.
                failure = raised
                worker.close()
                self._work[task] = calls, (worker := self._testbed.open_worker())
        try:
            call = calls.throw(failure) if failure else calls.send(value)
        except StopIteration:
            self._idle.append(self._work.pop(task)[1])
            return
        if call:
            worker.start(call, task.deadline, task.reporter)
        else:
            task.status = "waiting for the reference"
            self._waiting.append(task)
