"""Programs that own a server, for the tests that kill them."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise

from tests.support import wait_for

_OWNER = """
import json, sys, time
import txi_backend.serving.lifecycle, txi_backend.serving.runtimes.docker.runtime
from txi_backend import ServerConfig, serve
print("loaded", flush=True)
with serve(ServerConfig(**json.loads(sys.argv[1]))):
    {}
"""
_UNTIL_TOLD = "print('up', flush=True); sys.stdin.read()"


def start_owner(config, body):
    """Start a program that runs `body` while it has this server."""
    command = [sys.executable, "-c", _OWNER.format(body), json.dumps(config)]
    owner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert owner.stdout.readline() == b"loaded\n"
    return owner


def check_kills(stand, config, signals):
    """Send each signal to an owner before its server exists, while that starts, and while it stops.

    Each part of the owner's life begins with an event that is waited for, so the second kill finds a server on a
    machine of any speed. An undisturbed owner only shows how far into each part a kill may be delayed.
    """

    def parts(owner):
        yield "before"
        wait_for(stand.servers, timeout=120)
        yield "starting"
        assert owner.stdout.readline() == b"up\n"
        owner.stdin.close()
        yield "stopping"
        assert owner.wait(120) == 0
        yield "ended"

    times, rng = {part: time.monotonic() for part in parts(start_owner(config, _UNTIL_TOLD))}, random.Random(5)
    for number in signals:
        for part, following in pairwise(times):
            owner = start_owner(config, _UNTIL_TOLD)
            for reached in parts(owner):
                if reached == part:
                    break
            time.sleep(rng.random() * (times[following] - times[part]))
            assert owner.poll() is None or part == "stopping"
            with suppress(ProcessLookupError):
                os.killpg(owner.pid, number)
            owner.stdin.close()
            owner.wait(60)
            # A watchdog that may have missed a create waits for it, so the next launch must not be what cleans up.
            wait_for(lambda: not stand.processes())
            assert stand.servers() == [], f"left after signal {number} in the part {part!r}"
