"""Once an endpoint is gone, its name tells when and why."""

import time
from types import SimpleNamespace

import pytest

from tests.support import txi, wait_for
from txi_backend.errors import InputError
from txi_backend.serving import listing
from txi_backend.serving.cleanup.sweep import note_end
from txi_backend.serving.cleanup.watchdog import wait_for_expiry
from txi_backend.serving.lease import current_user


def endpoint(token, runtime="process", expires_at=None):
    lease = SimpleNamespace(name="chat", user=current_user(), token=token, terms=True, expires_at=expires_at)
    return SimpleNamespace(lease=lease, runtime=runtime, started=True)


def test_the_last_endpoints_first_reason_is_told(tmp_path, monkeypatch):
    def told(pattern):
        with pytest.raises(InputError, match=pattern):
            listing.find_endpoint("chat")

    monkeypatch.setenv("TXI_STATE", str(tmp_path))
    monkeypatch.setattr(listing, "list_endpoints", lambda **options: [])
    told("start one with")
    wait_for_expiry(lambda: [endpoint("a", expires_at=86400)], "a", 86400, None)
    told("ended at 1970-01-02 00:00:00 UTC, because it reached its time limit")
    answers = iter([[endpoint("b", "slurm")], []] * 2)
    wait_for_expiry(lambda: next(answers), "b", None, 60)
    told("idle for 60 s")
    note_end(endpoint("c", expires_at=time.time() + 3600), "I removed it")
    note_end(endpoint("c"), "it was idle")
    told("because I removed it")


@pytest.mark.slow
def test_logs_tells_of_an_idle_time_out(in_process):
    assert txi("up", *in_process.args(), "--idle-timeout", "2s").returncode == 0
    wait_for(lambda: "because it was idle for 2 s" in txi("logs", "tiny").stderr)
