"""A job as its owner sees it, and as `txi ps`, `logs` and `down` do from any login node."""

import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import psutil

from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.instance import Exit, Instance, followed, recent_log
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import Lease, ProcessId, current_user, has_ended, this_machine
from txi_backend.serving.readiness import failure
from txi_backend.serving.runtimes.offhost.instance import grace_s
from txi_backend.serving.runtimes.slurm import folder as files
from txi_backend.serving.runtimes.slurm import scheduler
from txi_backend.serving.runtimes.slurm.scheduler import JobStatus
from txi_backend.serving.state import write_private

_QUEUE_WAIT_S = 14 * 86400.0
_STOP_WAIT_S = 45.0
_RAREST_POLL_S = 30.0
_ENDINGS = {
    "OUT_OF_MEMORY": "It ran out of memory; ask for more with --mem in server.slurm.options.",
    "NODE_FAIL": "Its node failed.",
    "PREEMPTED": "It was preempted.",
    "CANCELLED": "Someone cancelled it.",
}


class JobRecord(msgspec.Struct):
    lease: Lease
    serves: bool
    """Whether the job holds an endpoint. Otherwise it runs a benchmark, whose server only its own node can reach."""
    id: str | None = None
    step: ProcessId | None = None
    """The `srun` that runs it, if it is a step in the user's own allocation."""
    url: str | None = None


def job_name(token: str) -> str:
    return f"txi-{token}"


class Job(Instance):
    runtime = "slurm"
    route_warnings = (
        Notice(
            "remote_server",
            "The load crosses the cluster's network from this machine, and there are no GPU readings. "
            "`txi bench MODEL --runtime slurm` runs both the server and the load on the node.",
        ),
    )

    asked = ""
    """The options that it was submitted with."""

    def __init__(self, folder: Path, record: JobRecord) -> None:
        self.folder, self.record, self.lease, self.serves = folder, record, record.lease, record.serves
        self.started = record.id is not None
        if (user := current_user()).partition("@")[0] == self.lease.user.partition("@")[0]:  # On another login node.
            self.lease = msgspec.structs.replace(self.lease, user=user)
        self._name, self._heard, self._node = job_name(self.lease.token), 0, ""
        self._known: JobStatus | None = None
        self._born = self._asked_at = time.monotonic()
        self._over = threading.Event()

    def __str__(self) -> str:
        return f"job {self.record.id}"

    def save(self, **changes: Any) -> None:
        self.record = msgspec.structs.replace(self.record, **changes)
        self.lease, self.started = self.record.lease, self.record.id is not None
        write_private(self.folder / files.RECORD, msgspec.json.encode(self.record))

    @property
    def url(self) -> str | None:
        if self.serves and not self.record.url:  # Its owner may have learnt it since.
            with suppress(msgspec.DecodeError):
                self.record = msgspec.json.decode(files.read(self.folder / files.RECORD), type=JobRecord)
        return self.record.url

    def pending_reason(self) -> str | None:
        status = self._status() if self.started and not self._has_begun() else None
        return (status.reason or "not yet scheduled") if status and status.state == "PENDING" else None

    def exit(self) -> Exit | None:
        if ended := self._ended():
            return Exit(int(ended) if ended.isdecimal() else None)
        if not self.folder.exists():
            return Exit(None)
        status = self._status()
        return Exit(None, status.state == "OUT_OF_MEMORY") if status.is_over else None

    def logs(self, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        return followed(self.folder / files.LOG, tail, lambda: follow and self.exit() is None)

    def keep_alive(self) -> None:
        """Tell the job again and again that its owner lives. It ends itself when that stops, as after a reboot."""
        interval_s = grace_s() / 6

        def renew() -> None:
            while not self._over.wait(interval_s):
                self._order(files.ALIVE)

        threading.Thread(target=renew, daemon=True).start()

    def detach(self) -> None:
        self._order(files.KEEP)
        self._over.set()

    def tend(self, interval_s: float) -> None:
        """Wait for the endpoint's end. Only one that failed stays listed, for its log."""
        deadline = min(time.time() + interval_s, self.lease.expires_at or float("inf"))
        while self.folder.exists() and time.time() < deadline:
            if self._ended() in (files.LIMIT, "0"):
                self.remove()
            time.sleep(0.5)

    def bring_up(self, launch: Launch, timeout_s: float, reporter: Reporter) -> dict[str, float]:
        """Wait in the queue, then until the server is healthy. The job itself enforces the start-up time-out."""
        for _, (url, seconds, lease) in self._calls(reporter, threading.Event()):
            for notice in set(lease.warnings) - set(launch.warnings):
                reporter.warn(notice)
            known = {"port": lease.port, "warnings": tuple(dict.fromkeys((*launch.warnings, *lease.warnings)))}
            self.save(url=url, lease=msgspec.structs.replace(self.lease, **known))
            try:
                socket.create_connection((str(urlsplit(url).hostname), lease.port), 30).close()
            except OSError as error:
                raise LaunchError(
                    f"the server runs at {url}, but this machine cannot reach it: {error.strerror or error}. If the "
                    "site opens only some ports, name one with --port; or run txi inside an allocation."
                ) from None
            return dict(seconds)
        raise AssertionError("_calls ends only with an error, or when it is asked to stop")

    def result(self, reporter: Reporter, callbacks: Mapping[str, Callable[..., None]], stop: threading.Event) -> Any:
        for name, args in self._calls(reporter, stop):
            if name not in callbacks:
                return args[0]
            callbacks[name](*args)
        return None

    def _calls(self, reporter: Reporter, stop: threading.Event) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Show the job's messages, and yield each callback's name and arguments. The result has no name."""
        shown, stopping_since = None, None
        reporter.say(f"Submitted {self}, with {self.asked}" if self.asked else f"Starting a step in {self}")
        while True:
            ended = self._ended() or not self.folder.exists() or self._is_over()
            for size, (kind, *args) in files.events_in(files.read(self.folder / files.EVENTS, self._heard)):
                self._heard += size
                if kind == "raised":
                    raise args[0]
                if kind == "started":
                    self._note_start(reporter, *args)
                elif kind in ("call", "returned"):
                    yield (args[0], tuple(args[1:])) if kind == "call" else ("", tuple(args))
                else:
                    getattr(reporter, kind)(*args)
            if stop.is_set() and not stopping_since:
                stopping_since = time.monotonic()
                self._order(files.STOP)
            if stopping_since and (ended or not self._node or time.monotonic() - stopping_since > _STOP_WAIT_S):
                return
            if ended:
                raise self._why_ended()
            if not self._node:
                shown = self._show_waiting(reporter, shown)
            time.sleep(0.1)

    def _note_start(self, reporter: Reporter, node: str, left_s: float | None) -> None:
        """An endpoint's time counts from here, and ends with the job's at the latest."""
        self._node = node
        reporter.say(f"Job {self.record.id} runs on {node}")
        if terms := self.lease.terms:
            if left_s is not None and left_s + 120 < (terms.ttl_s or float("inf")):
                reporter.say("The endpoint ends with the job's time limit, which server.slurm.time sets.")
            limit_s = min(filter(None, (left_s, terms.ttl_s)), default=None)
            self.save(lease=msgspec.structs.replace(self.lease, expires_at=limit_s and time.time() + limit_s))

    def _show_waiting(self, reporter: Reporter, shown: str | None) -> str | None:
        """Say why the job is pending when that changes, and return the reason. Refuses a wait that cannot end."""
        waited_s, status = time.monotonic() - self._born, self._known or JobStatus("PENDING")
        if status.is_hopeless:
            raise InputError(f"Slurm would never start {self}: {status.reason}. {scheduler.advice_on(status.reason)}")
        if waited_s > _QUEUE_WAIT_S:
            raise LaunchError(f"{self} has not started in two weeks ({status.reason}). Ask for less, or elsewhere.")
        reason = status.reason if status.state == "PENDING" else ""
        if reason and reason != shown:
            reporter.say(f"Job {self.record.id} is pending: {reason}")
        reporter.progress(f"Waiting for {self}" + (f" ({reason})" if reason else ""), waited_s, None)
        return reason or shown

    def _why_ended(self) -> LaunchError:
        state = ""
        with suppress(LaunchError):
            for pause_s in (0, 0.5, 1, 2, 4):  # Slurm tells why only once the job has left its node.
                time.sleep(pause_s)
                if self._ended() == files.LIMIT or (state := self._status(fresh=True).state) != "COMPLETING":
                    break
        if not self.folder.exists() or files.STOP.encode() in files.read(self.folder / files.ORDERS):
            return LaunchError(f"{self} was ended by `txi down`.")
        if self._ended() == files.LIMIT or state == "TIMEOUT":
            return LaunchError(f"{self} reached its time limit, which server.slurm.time sets.", log=recent_log(self))
        if state in _ENDINGS or self._ended() == str(128 + signal.SIGTERM):
            cause = _ENDINGS.get(state, "Slurm stopped it, or it heard nothing from this command for minutes.")
            return LaunchError(f"{self} ended early. {cause}", log=recent_log(self))
        if self._node:
            return failure(self, f"{self} ended early, with the state {state or 'unknown'}.")
        return failure(
            self,
            f"{self} ended before txi started in it, with the state {state or 'unknown'}. The nodes must be able to "
            f"run this Python, and must share {self.folder.parent}, which TXI_STATE moves.",
        )

    def remove(self) -> None:
        """Let the job save its results and remove its server, then cancel whatever is left of it."""
        self._over.set()
        if not self.folder.exists():
            return
        self._order(files.STOP)
        if not self.started and has_ended(self.lease.owner):
            time.sleep(2)  # The owner's sbatch may still be on its way.
        if self._has_begun():
            deadline = time.monotonic() + _STOP_WAIT_S + (self.lease.stop_s if self.lease.terms else 0)
            while self.folder.exists() and not self._ended() and not self._is_over() and time.monotonic() < deadline:
                time.sleep(0.1)
        if not (self._ended() and self._leaves_queue(2)):
            self._cancel()
            self._leaves_queue(15)  # A site's epilog may take longer, but the job cannot run again.
        shutil.rmtree(self.folder, ignore_errors=True)

    def _cancel(self) -> None:
        if not (step := self.record.step):
            scheduler.cancel(self._name)
        elif step.machine == this_machine() and not has_ended(step):
            with suppress(psutil.Error):
                psutil.Process(step.pid).terminate()

    def _leaves_queue(self, wait_s: float) -> bool:
        deadline, pause_s = time.monotonic() + wait_s, 0.25
        while time.monotonic() < deadline:
            time.sleep(pause_s)
            if self._status(fresh=True).is_over:
                return True
            pause_s *= 2
        return False

    def _order(self, word: str) -> None:
        with suppress(OSError):
            files.append(self.folder / files.ORDERS, f"{word}\n".encode())

    def _has_begun(self) -> bool:
        with suppress(OSError), (self.folder / files.EVENTS).open("rb") as events:
            return bool(events.read(1))
        return False

    def _ended(self) -> str:
        return files.read(self.folder / files.ENDED).decode()

    def _is_over(self) -> bool:
        """Whether Slurm says so. A controller that does not answer for a while does not end the job."""
        if self._known is None and time.monotonic() - self._born < 1:
            return False
        return self._status().is_over

    def _status(self, *, fresh: bool = False) -> JobStatus:
        """What Slurm last said. It is asked less often as time passes, since the job reports its own start and end."""
        if step := self.record.step:
            return JobStatus("COMPLETED" if has_ended(step) else "RUNNING")
        now = time.monotonic()
        if fresh or not self._known or now - self._asked_at >= min(_RAREST_POLL_S, max(2, self._asked_at - self._born)):
            self._asked_at = now
            try:
                self._known = scheduler.status(self._name)
            except LaunchError:
                if fresh:
                    raise
                self._known = self._known or JobStatus("UNKNOWN")
        return self._known
