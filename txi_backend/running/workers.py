"""A worker as a child process, so that trials side by side each have an interpreter of their own for their load.

The two ends exchange pickles over a socket pair. If the parent's end closes without a word, the parent is dead: the
child then exits at once, and its server's watchdog removes the server.
"""

import os
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from txi_backend.core.concurrency import in_thread
from txi_backend.core.deadline import CHECK_S, Deadline, Stopped
from txi_backend.core.secrets import mask, remember, remembered
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.running.testbed import Call, Servers, Testbed

_REPORTS = ("say", "progress", "warn", "stage")
_CLOSING_S = 120
_PROGRAM = f"import sys; from {__name__} import work; work(int(sys.argv[1]))"


class ChildProcess:
    """The parent's end of a `Worker`."""

    def __init__(self, testbed: Testbed) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C goes to the parent, which stops its workers in good order.
            )
        self._send(testbed)
        self._reporter, self._deadline, self._stopping = Reporter(), Deadline(), False
        self.ending: tuple[Any, BaseException | None] | None = (None, None)
        """What the last call returned and raised. It is None while a call runs."""

    def start(self, call: Call, deadline: Deadline, reporter: Reporter) -> None:
        assert self.ending, "a worker makes one call at a time"
        self._reporter, self._deadline, self._stopping, self.ending = reporter, deadline, False, None
        self._send(("call", call, deadline.at, remembered()))  # All processes share the monotonic clock.

    def stop(self) -> None:
        if not (self._stopping or self.ending):
            self._stopping = True
            self._send(("stop",))

    def result(self) -> Any:
        assert self.ending, "the call has not ended"
        value, error = self.ending
        if error:
            raise error
        return value

    def close(self) -> None:
        self._send(("close",))
        deadline = Deadline().within(_CLOSING_S)
        with suppress(EOFError, OSError):
            while self.connection.poll(deadline.left_s) and not deadline.passed:
                self.connection.recv_bytes()
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()

    def pass_on_stop(self) -> None:
        if self._deadline.stop.is_set():
            self.stop()

    def receive(self) -> None:
        """Take one message: a report for the reporter, or the call's end."""
        try:
            kind, *values = self.connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            died = f"the process that ran the trial died with code {self._process.returncode}"
            self.ending = None, LaunchError(f"{died}; check that this machine has enough free memory")
            return
        if kind in _REPORTS:
            getattr(self._reporter, kind)(*values)
        else:
            remember(*values[2])
            self.ending = values[0], values[1]

    def _send(self, message: object) -> None:
        with suppress(OSError):  # `receive` tells of a child that has died.
            self.connection.send(message)


def wait_for_any(workers: Sequence[ChildProcess], deadline: Deadline) -> list[ChildProcess]:
    while workers and not (deadline.passed or any(worker.ending for worker in workers)):
        ready = wait([worker.connection for worker in workers], min(deadline.left_s, CHECK_S))
        for worker in workers:
            worker.pass_on_stop()
            if worker.connection in ready:
                worker.receive()
    return [worker for worker in workers if worker.ending]


def work(descriptor: int) -> None:
    """The child's program: make each call that comes, until the parent says to close."""
    os.set_inheritable(descriptor, False)
    connection, sending = Connection(descriptor), threading.Lock()
    testbed = connection.recv()
    calls: queue.SimpleQueue[tuple[Call, Deadline] | None] = queue.SimpleQueue()

    def send(*message: object) -> None:
        with sending, suppress(OSError):
            connection.send(message)

    in_thread(partial(_listen, connection, calls), "txi-parent")
    reporter = Reporter(**{kind: partial(send, kind) for kind in _REPORTS})
    with Servers(testbed) as servers:
        for call, deadline in iter(calls.get, None):
            try:
                send("ended", call(servers, deadline, reporter), None, remembered())
            except (TxiError, Stopped) as error:
                send("ended", None, error, remembered())
            except Exception:
                send("ended", None, RuntimeError(f"a worker failed:\n{mask(traceback.format_exc())}"), remembered())


def _listen(connection: Connection, calls: "queue.SimpleQueue[tuple[Call, Deadline] | None]") -> None:
    deadline = Deadline()
    try:
        while True:
            kind, *values = connection.recv()
            if kind == "call":
                remember(*values[2])
                calls.put((values[0], deadline := Deadline(values[1])))
            else:
                deadline.stop.set()
                if kind == "close":
                    calls.put(None)
    except (EOFError, OSError):
        pass
    except Exception:  # Such as a call whose module this process cannot import.
        traceback.print_exc()
    os._exit(1)
