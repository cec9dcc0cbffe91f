"""Nothing outlives its owner, however and whenever the owner ends."""

import signal

import psutil
import pytest

from tests.support import command_of, signal_all, txi, wait_for
from tests.support.owners import check_kills, start_owner
from txi_backend import ServerConfig, serve


@pytest.mark.slow
def test_nothing_is_left_when_the_owner_is_killed_at_random_moments(stand):
    signals = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
    check_kills(stand, stand.config(), signals * (2 if stand.runtime == "docker" else 1))


def test_a_forked_child_that_holds_the_pipe_does_not_keep_the_server(stand):
    owner = start_owner(stand.config("workers"), "import os; os.fork() and print('up', flush=True); time.sleep(600)")
    assert owner.stdout.readline() == b"up\n"
    assert stand.servers()
    owner.kill()
    wait_for(lambda: not stand.servers(), timeout=20)


def test_the_next_launch_sweeps_up_after_an_owner_and_watchdog_that_died_together(stand):
    owner = start_owner(stand.config(), "print('up', flush=True); time.sleep(600)")
    assert owner.stdout.readline() == b"up\n"
    with serve(ServerConfig(**stand.config())):
        assert len(stand.servers()) == 2, "a server whose owner lives is not abandoned"
    [watchdog] = [p for p in stand.processes() if "txi_backend.serving.cleanup.watchdog" in command_of(p)]
    watchdog.kill()
    owner.kill()
    owner.wait()
    assert len(stand.servers()) == 1
    with serve(ServerConfig(**stand.config())):
        assert len(stand.servers()) == 1
    assert stand.servers() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_up_that_is_killed_before_it_is_ready_leaves_nothing(stand, number):
    command = stand.spawn("up", *stand.args("silent"))
    wait_for(stand.servers)
    command.send_signal(number)
    command.communicate(timeout=30)
    wait_for(lambda: not stand.servers() and not stand.processes(), timeout=30)
    assert txi("ps", "--json").stdout == ""


def test_killing_run_ends_the_command_too(stand):
    command = stand.spawn("run", *stand.args(), "--", "sh", "-c", "echo up; sleep 600")
    assert command.stdout.readline() == "up\n"
    command.kill()
    command.communicate(timeout=30)
    wait_for(lambda: not stand.servers() and not stand.processes(), timeout=30)


def test_killing_the_owners_whole_process_tree_misses_the_watchdog(stand):
    owner = start_owner(stand.config("workers"), "print('up', flush=True); time.sleep(600)")
    assert owner.stdout.readline() == b"up\n"
    signal_all([*psutil.Process(owner.pid).children(recursive=True), owner], signal.SIGKILL)
    wait_for(lambda: not stand.servers() and not stand.processes(), timeout=30)


def test_a_crashed_endpoints_workers_are_ended_and_its_log_is_kept(in_process):
    assert txi("up", *in_process.args("workers")).returncode == 0
    [server] = [p for p in in_process.processes() if "--port" in command_of(p)]
    server.kill()
    wait_for(lambda: not in_process.servers(), timeout=30)
    assert "Args" in txi("logs", "tiny").stdout
