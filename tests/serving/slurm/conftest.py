import io
import json
import re
import shutil
import subprocess
import tarfile
from hashlib import sha256
from pathlib import Path

import pytest

from tests.support import need
from tests.support.apptainer import image_store
from tests.support.nvml import nvidia_host
from txi_backend.core.files import locked


@pytest.fixture
def gpus(on_slurm, tmp_path, monkeypatch):
    """The cluster's four stand-in GPUs for this test alone. On each node, a stand-in for NVML shows two H100s."""
    for name, value in nvidia_host(tmp_path / "nvml", 2).items():
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
    with locked(image_store() / "gpus.lock", 280):
        yield


@pytest.fixture
def llama_archive(tmp_path):
    """A Docker archive of the real llama-server. Like the official image, it starts from its own working folder."""
    need(program := shutil.which("llama-server"), "llama-server is not on PATH")
    program = Path(program).resolve()  # Or ldd would look for its libraries beside a link to it.
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as files:
        files.add(program, "app/llama-server")
        files.add("/bin/sh", "bin/sh")
        linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
        for library in re.findall(r"(/\S+) \(0x", linked):
            files.add(library, library[1:] if "/ld-" in library else f"libraries/{Path(library).name}")
    # Batches this small never reach BLAS, whose libraries would make the image four times as large.
    start = {"Entrypoint": ["./llama-server"], "WorkingDir": "/app"}
    start["Env"] = ["LD_LIBRARY_PATH=/libraries", "LLAMA_ARG_UBATCH=16", "LLAMA_ARG_THREADS=1"]
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{sha256(layer.getbuffer()).hexdigest()}"]}
    parts = {
        "layer.tar": layer.getvalue(),
        "config.json": json.dumps({"os": "linux", "config": start, "rootfs": rootfs}).encode(),
        "manifest.json": b'[{"Config": "config.json", "Layers": ["layer.tar"]}]',
    }
    with tarfile.open(tmp_path / "llama.cpp.tar", "w") as archive:
        for name, content in parts.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return f"docker-archive:{tmp_path}/llama.cpp.tar"
