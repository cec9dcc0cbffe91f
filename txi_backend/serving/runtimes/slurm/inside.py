"""The program of a job. It makes the call that was submitted, and reports to its owner through the job's folder.

It stops the call, as SIGTERM would, when the owner says so or has gone silent, and shortly before the time limit.
"""

import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from txi_backend.core.concurrency import handled
from txi_backend.core.secrets import remember
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.serving.launch import DRAIN_S
from txi_backend.serving.runtimes.offhost.instance import grace_s
from txi_backend.serving.runtimes.slurm import folder as files
from txi_backend.serving.runtimes.slurm import scheduler

_TICK_S = 0.25
_ASK_AGAIN_S = 300.0
_SAVING_S = 60.0
"""How long before the time limit the call is stopped. A job of under four minutes gets a quarter of its time."""


class _Stopped(BaseException):
    pass


class _Owner:
    """The connection to the owner. A thread does its file work, so that a slow disk never holds up the load."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.why_stopped = folder, ""
        self._lock, self._waiting, self._progress = threading.Lock(), list[bytes](), list[object]()
        self._margin_s: float | None = None

    def send(self, *event: object) -> None:
        self._progress = []
        self._waiting.append(files.framed(*event))

    def note_progress(self, *figures: object) -> None:
        self._progress = [*figures]

    def flush(self) -> None:
        with self._lock:
            if progress := self._progress:
                self.send("progress", *progress)
            if count := len(self._waiting):
                files.append(self.folder / files.EVENTS, b"".join(self._waiting[:count]))
                del self._waiting[:count]

    def time_left_s(self) -> float | None:
        """How long the call may still run. None if that is unknown or unlimited."""
        with suppress(LaunchError):
            if (left_s := scheduler.own_status().left_s) is not None:
                self._margin_s = self._margin_s or min(_SAVING_S, left_s / 4)
                return left_s - self._margin_s
        return None

    def watch(self, left_s: float | None) -> None:
        """Pass events on until the call must stop, then stop it."""
        heard, silence_s = b"", grace_s()
        heard_at = asked_at = time.monotonic()
        while not self.why_stopped:
            self._tick()
            now, orders = time.monotonic(), files.read(self.folder / files.ORDERS)
            if orders and orders != heard:
                heard, heard_at = orders, now
            if now - asked_at >= min(_ASK_AGAIN_S, _ASK_AGAIN_S if left_s is None else left_s):
                if (answer_s := self.time_left_s()) is None and left_s is not None:  # The limit may have been changed.
                    answer_s = left_s - (now - asked_at)
                left_s, asked_at = answer_s, now
                if left_s is not None and left_s < 2:
                    self.why_stopped = files.LIMIT
            if files.STOP.encode() in heard or (files.KEEP.encode() not in heard and now - heard_at > silence_s):
                self.why_stopped = files.STOP
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        deadline = time.monotonic() + _SAVING_S + DRAIN_S
        while time.monotonic() < deadline:
            self._tick()
        os._exit(1)  # The server's own watchdog removes it.

    def _tick(self) -> None:
        time.sleep(_TICK_S)
        with suppress(OSError):  # The events are kept for the next try.
            self.flush()


def main(folder: Path) -> int:
    os.environ["TXI_STATE"] = str(folder / "state")  # Its servers are parts of this job, and no endpoints of their own.
    owner, code, raised = _Owner(folder), 0, False

    def stop(number: int) -> None:
        nonlocal raised
        if not raised:  # Slurm's own signal may follow, and must not interrupt the saving.
            raised = True
            raise _Stopped

    with handled(stop):
        try:
            owner.send("started", socket.gethostname(), left_s := owner.time_left_s())
            threading.Thread(target=owner.watch, args=(left_s,), daemon=True).start()
            call, callbacks, secrets = pickle.loads((folder / files.WORK).read_bytes())
            remember(*secrets)
            reporter = Reporter(partial(owner.send, "say"), owner.note_progress, partial(owner.send, "warn"))
            result = call(reporter=reporter, **{name: partial(owner.send, "call", name) for name in callbacks})
            raised = True
            owner.send("returned", result)
            code = result if isinstance(result, int) else 0
        except _Stopped:
            code = 128 + signal.SIGTERM
        except TxiError as error:
            code = error.exit_code
            owner.send("raised", error)
        except Exception:
            code = 1
            traceback.print_exc()
        raised = True
        sys.stdout.flush()
        owner.flush()
        files.append(folder / files.ENDED, (files.LIMIT if owner.why_stopped == files.LIMIT else str(code)).encode())
    return 0 if owner.why_stopped == files.STOP else code  # Slurm would list a job that `txi down` ended as failed.


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
