"""Runs the `txi` command in a fork of a process that has already imported the package, which saves most of its start.

Each command is still a process of its own, with the caller's environment, folder and input, and with pipes for its
output. Nothing passes from one command to the next.
"""

import atexit
import functools
import gc
import importlib
import os
import pickle
import pkgutil
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

# The loader, Python and some libraries read these only once, so a command that changes one needs a new interpreter.
_READ_AT_START = re.compile(r"(PYTHON|LD_|LC_|HF_|HUGGING|XDG_).*|LANG|TZ|HOME")
_NOT_PRELOADED = re.compile(r"txi_backend\.(builtin|pytest_plugin|__main__)")
_ENVIRON = dict(os.environ)
_busy = threading.Lock()


def run(command, environ, cwd, timeout):
    """Like `subprocess.run` of `python -m txi_backend ARGS...`, with its output captured as text."""
    if _read_at_start(environ) != _read_at_start(_ENVIRON) or not _busy.acquire(blocking=False):
        return subprocess.run(command, env=environ, cwd=cwd, timeout=timeout, capture_output=True, text=True)
    try:
        return _run_forked(command, environ, cwd, timeout)
    finally:
        _busy.release()


def _read_at_start(environ):
    return {name: value for name, value in environ.items() if _READ_AT_START.fullmatch(name)}


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env={"OMP_NUM_THREADS": "1"} | _ENVIRON,  # A fork keeps no threads.
            stdin=theirs,
            stdout=subprocess.DEVNULL,
        )
    atexit.register(lambda: (process.kill(), process.wait(), ours.close()))
    return ours


def _run_forked(command, environ, cwd, timeout):
    server, deadline = _server(), time.monotonic() + timeout
    request = pickle.dumps((command[3:], environ, os.path.realpath(cwd or ".")))
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    socket.send_fds(server, [request], [0, *writers])
    for fd in writers:
        os.close(fd)
    _, [pidfd], _, _ = socket.recv_fds(server, 1, 1)
    output, waiting = dict.fromkeys(readers, b""), select.poll()
    for fd in (unfinished := {*readers, pidfd}):
        waiting.register(fd, select.POLLIN)
    try:
        while unfinished:
            if (left := deadline - time.monotonic()) <= 0:
                raise subprocess.TimeoutExpired(command, timeout, *output.values())
            for fd, _ in waiting.poll(left * 1000):
                if fd != pidfd and (data := os.read(fd, 1 << 20)):
                    output[fd] += data
                else:
                    waiting.unregister(fd)
                    unfinished.remove(fd)
    finally:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        for fd in (*readers, pidfd):
            os.close(fd)
        code = int(server.recv(16))
    return subprocess.CompletedProcess(command, code, *(re.sub("\r\n?", "\n", b.decode()) for b in output.values()))


def _preload(package):
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not _NOT_PRELOADED.match(module.name):
            with suppress(Exception):  # The command that needs this module will show why it does not load.
                loaded = importlib.import_module(module.name)
                if module.ispkg:
                    _preload(loaded)


def _prebuild():
    """Build the table of commands, the config's validators and the page's templates once for all commands."""
    import typer.main

    from txi_backend.cli.app import app
    from txi_backend.config.base import Section
    from txi_backend.measuring.reports.document import _templates

    typer.main.get_command = functools.cache(typer.main.get_command)
    typer.main.get_command(app)
    sections = [Section]
    for section in sections:
        section.model_rebuild()
        sections += section.__subclasses__()
    for name in _templates().list_templates(["html"]):
        _templates().get_template(name)


def _serve():
    """Fork once for each request. This returns only in a fork, set up as that request asks."""
    with socket.socket(fileno=os.dup(0)) as caller:
        while True:
            request, fds, _, _ = socket.recv_fds(caller, 1 << 20, 3)
            if not request:
                sys.exit()
            if not (pid := os.fork()):
                break
            pidfd = os.pidfd_open(pid)
            socket.send_fds(caller, [b"!"], [pidfd])
            for fd in (*fds, pidfd):
                os.close(fd)
            caller.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    for number, fd in enumerate(fds):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.argv[1:], environ, folder = pickle.loads(request)
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(folder)
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None


def _main():
    code = 1

    @atexit.register
    def leave():
        """Runs after the threads have ended and every other exit handler, and skips freeing the modules one by one."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)

    gc.disable()
    _preload(importlib.import_module("txi_backend"))
    _prebuild()
    # As in conftest.py, a pause of the client on a busy machine must not make a stage invalid.
    sys.modules["txi_backend.measuring.checks.validity"]._client = lambda *given: ()
    gc.freeze()
    gc.enable()
    _serve()
    try:
        sys.exit(importlib.import_module("txi_backend.cli").main())
    except SystemExit as leaving:
        code = leaving.code or 0
        raise


if __name__ == "__main__":
    _main()
