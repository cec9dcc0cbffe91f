"""How a server that runs as a process is measured and stopped."""

import mmap
import os
import sys
import uuid
from pathlib import Path

import pytest

from tests.support import need, txi, wait_for
from tests.support.engines import SUPPORT
from txi_backend import ServerConfig, benchmark, serve


def engine_that_first(code):
    """Replaces the scripted engine on PATH with one that runs `code` before it serves."""
    Path("text-generation-launcher").write_text(
        f"#!{sys.executable}\nimport mmap, os, signal, sys, time\n{code}\n"
        "signal.signal = lambda *_: None\n"  # So that the scripted server keeps the handlers that `code` set.
        f"sys.path.insert(0, {str(SUPPORT)!r})\nimport faulty\n"
    )


@pytest.fixture
def shm():
    """A prefix for this test's files in /dev/shm."""
    need(os.access("/dev/shm", os.W_OK), "no /dev/shm")
    name = f"txi-test-{uuid.uuid4().hex}-"
    yield f"/dev/shm/{name}"
    for path in Path("/dev/shm").glob(f"{name}*"):
        path.unlink()


def left(prefix):
    return sorted(str(path).removeprefix(prefix) for path in Path("/dev/shm").glob(f"{Path(prefix).name}*"))


def mapping(prefix, *names):
    return f"""
held = []
for name in {names}:
    file = os.open({prefix!r} + name, os.O_RDWR | os.O_CREAT)
    os.ftruncate(file, 4096)
    held.append(mmap.mmap(file, 4096))
"""


def test_the_first_process_is_asked_alone_and_gets_time_to_stop_its_workers(in_process, tmp_path, monkeypatch):
    monkeypatch.setattr("txi_backend.serving.runtimes.process._STOP_GRACE_S", 60)
    engine_that_first(f"""
if not (worker := os.fork()):
    time.sleep(600)
def stop(*_):
    time.sleep(1)
    open({str(tmp_path / "seen")!r}, "w").write("worker ended" if os.waitpid(worker, os.WNOHANG)[0] else "worker alive")
    os._exit(0)
signal.signal(signal.SIGTERM, stop)
""")
    with serve(ServerConfig(**in_process.config())):
        pass
    assert (tmp_path / "seen").read_text() == "worker alive"
    assert in_process.servers() == []


def test_only_the_servers_own_shared_memory_is_removed(in_process, shm):
    Path(f"{shm}earlier").touch()
    engine_that_first(mapping(shm, "own", "earlier", "shared") + f"log = open({shm!r} + 'log', 'w')")
    with serve(ServerConfig(**in_process.config())):
        Path(f"{shm}unrelated").touch()
        with Path(f"{shm}shared").open("rb") as file:
            still_used = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        assert "own" in left(shm)
    still_used.close()
    assert left(shm) == ["earlier", "log", "shared", "unrelated"]


def test_down_removes_an_endpoints_shared_memory(in_process, shm):
    engine_that_first(mapping(shm, "own"))
    assert (txi("up", *in_process.args()).returncode, left(shm)) == (0, ["own"])
    assert (txi("down", "tiny").returncode, left(shm)) == (0, [])


def test_a_killed_owner_leaves_no_shared_memory_of_a_server_that_ignores_sigterm(in_process, shm):
    engine_that_first(mapping(shm, "own") + "signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    command = in_process.spawn("run", *in_process.args(), "--", "sh", "-c", "echo up; sleep 600")
    assert (command.stdout.readline(), left(shm)) == ("up\n", ["own"])
    command.kill()
    command.communicate(timeout=30)
    wait_for(lambda: not in_process.servers() and not left(shm), timeout=30)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has PSS")
def test_memory_that_workers_share_is_counted_once(in_process):
    engine_that_first("weights = b'x' * (200 << 20)\nfor _ in range(3):\n    os.fork() or time.sleep(600)")
    report = benchmark(ServerConfig(**in_process.config()), concurrency=1, requests=5, warmup=0)
    assert 200 << 20 < report.stages[0].resources.peak_server_memory_bytes < 400 << 20
