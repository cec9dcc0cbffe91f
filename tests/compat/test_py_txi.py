import asyncio
import gc
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import model_folder
from txi_backend import InputError, RequestError, ServerConfig
from txi_backend.compat.py_txi import TEI, TGI, TEIConfig, TGIConfig, server_config


def test_importing_needs_no_docker_and_leaves_logging_alone():
    code = (
        "import sys, logging; from txi_backend.compat.py_txi import TGIConfig; TGIConfig('m');"
        "assert not {'docker', 'numpy', 'torch'} & set(sys.modules) and not logging.root.handlers"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("given", "device"),
    [({}, "cpu"), ({"gpus": "", "devices": []}, "cpu"), ({"gpus": "0"}, None), ({"devices": ["/dev/kfd"]}, None)],
)
def test_a_script_that_names_no_gpu_stays_on_the_cpu(given, device):
    assert server_config(TGIConfig("m", **given)).device == device


def test_short_timeouts_do_not_cut_a_slow_load_short():
    usual = ServerConfig(model="m")
    config = server_config(TGIConfig("m", connection_timeout=5, first_request_timeout=900))
    assert (config.connection_timeout, config.first_request_timeout) == (usual.connection_timeout, 900)
    assert server_config(TGIConfig("m"), connection_timeout=5).connection_timeout == 5


def test_py_txis_own_defaults_open_nothing():
    config = TGIConfig(
        "m",
        ports={"80/tcp": ("0.0.0.0", 0)},
        volumes={str(Path.home() / ".cache/huggingface/hub"): {"bind": "/data", "mode": "rw"}},
        environment=["HF_TOKEN", "HF_API_TOKEN", "HF_HUB_TOKEN"],
    )
    launched = server_config(config)
    assert (launched.ports, launched.volumes, launched.environment) == (None, {}, [])


def test_a_model_named_by_its_container_path_is_found_on_the_host():
    volumes = {"/mnt/models": {"bind": "/data", "mode": "rw"}, "/mnt/other": {"bind": "/other", "mode": "ro"}}
    config = server_config(TGIConfig("/data/tiny", volumes=volumes))
    assert (config.model, list(config.volumes)) == ("/mnt/models/tiny", ["/mnt/other"])


def test_tei_keeps_the_models_own_pooling():
    assert server_config(TEIConfig("m")).pooling is None


def test_a_missing_model_is_named():
    with pytest.raises(InputError, match="model_id is required"):
        TGI(TGIConfig())


def test_generate_in_a_running_loop_and_close_twice(in_process, no_daemon):
    @dataclass
    class Wider(TGIConfig):
        max_stop_sequences: int = 9
        enable_prefill_logprobs: bool = False

    async def script():
        config = Wider(str(in_process.model), trust_remote_code=False, disable_custom_kernels=False, sharded="false")
        with TGI(config=config, runtime="process") as llm:
            command = " ".join(in_process.servers()[0])
            assert "--max-stop-sequences 9" in command.replace("=", " ")
            assert not any(word in command for word in ("trust-remote", "custom-kernels", "logprobs"))
            assert isinstance(llm.generate("Hi", max_new_tokens=2, do_sample=False), str)
            assert llm.generate([]) == []
            assert llm.generate("Hi", max_new_tokens=3, details=True).details.generated_tokens == 3
            assert "".join(llm.generate("Hi", max_new_tokens=2, stream=True)) == llm.generate("Hi", max_new_tokens=2)
        return llm

    llm = asyncio.run(script())
    assert in_process.servers() == []
    llm.close()
    with pytest.raises(RequestError, match="closed"):
        llm.generate("Hi")


def test_encode_gives_arrays_and_collection_removes_the_server(in_process, no_daemon, tmp_path):
    config = TEIConfig(str(model_folder(tmp_path / "encoder", "embed")), environment=["SCRIPTED=--api tei"])
    embed = TEI(config, runtime="process")
    texts = [f"text {number}" for number in range(40)]
    many, last = embed.encode(texts, normalize=None), embed.encode(texts[-1])
    assert (last.shape, last.dtype, len(many)) == ((1, 8), np.float32, 40)
    assert np.array_equal(many, [embed.encode(text) for text in texts])
    assert not np.array_equal(many, many[::-1])
    assert in_process.servers()
    del embed
    gc.collect()
    assert in_process.servers() == []


def test_exit_removes_the_server_but_a_forked_childs_exit_does_not(in_process, no_daemon):
    script = (
        "import os, sys; from txi_backend.compat.py_txi import TGI, TGIConfig\n"
        "llm = TGI(TGIConfig(sys.argv[1]), runtime='process')\n"
        "if os.fork() == 0: sys.exit()\n"
        "os.wait(); print(len(llm.generate(['a', 'b'], max_new_tokens=1)))"
    )
    done = subprocess.run([sys.executable, "-c", script, in_process.model], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("2\n", "")
    assert in_process.servers() == []
