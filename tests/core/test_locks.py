import errno
import fcntl
import os
import subprocess
import sys

import pytest

from txi_backend.core.files import locked
from txi_backend.errors import InputError


def test_a_folder_is_locked_where_only_files_open_for_writing_can_be(tmp_path, monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(descriptor, operation):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with locked(tmp_path):
        for _ in range(2):  # A refused attempt must not free the lock.
            with pytest.raises(TimeoutError), locked(tmp_path):
                pass
    assert list(tmp_path.iterdir()) == []


def test_a_file_system_without_locks_is_refused(tmp_path, monkeypatch):
    def no_locks(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(InputError, match="No locks available"), locked(tmp_path):
        pass


def test_a_killed_holder_leaves_the_folder_free(tmp_path):
    code = "import os, pathlib\nfrom txi_backend.core.files import locked\nwith locked(pathlib.Path()): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 9
    with locked(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []
