"""Which set-ups a tune refuses without a launch."""

import os

import pytest

from tests.support.models import gguf_file
from txi_backend import InputError
from txi_backend.config.loading import load_config
from txi_backend.running.live import LIVE
from txi_backend.tuning.planner import Planner


def test_a_set_up_that_would_not_start_is_refused(tmp_path, monkeypatch):
    (tmp_path / "llama-server").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    gguf_file(tmp_path / "model.gguf")
    server = {"server.model": str(tmp_path / "model.gguf"), "server.runtime": "process", "server.device": "cpu"}
    planner = Planner(load_config(None, server | {"slo": ["ttft.p95<1s"]}), LIVE, exact=False)
    quantized, without_flash_attention = {"server.kv_cache_dtype": "q8_0"}, {"server.engine_args.flash_attn": "off"}

    assert "q8_0" in planner.plan(quantized).launch.args
    assert "--flash-attn" in planner.plan(without_flash_attention).launch.args
    with pytest.raises(InputError, match="does not start with a q8_0 KV cache"):
        planner.plan(quantized | without_flash_attention)
