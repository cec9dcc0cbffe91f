"""The table of runtimes, and that the planner follows a runtime's traits whatever its name."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

import txi_backend
from tests.serving.engines.cases import LLM, codes, host, planned, value
from txi_backend import InputError
from txi_backend.config.server import RuntimeName
from txi_backend.serving.runtimes import PROCESS, RUNTIMES, open_runtime
from txi_backend.serving.runtimes.base import Runtime


def test_each_name_in_the_config_has_a_row_with_a_class():
    assert set(get_args(RuntimeName)) == {"auto", *RUNTIMES}
    assert all(issubclass(traits.load(), Runtime) for traits in RUNTIMES.values())


def test_an_unknown_name_is_an_error():
    with pytest.raises(InputError, match="no runtime named 'dokcer'"):
        open_runtime("dokcer")


def test_no_runtimes_name_is_compared_outside_the_runtimes_and_the_config():
    package, found = Path(txi_backend.__file__).parent, []
    for path in package.rglob("*.py"):
        if {"runtimes", "config"}.isdisjoint(path.relative_to(package).parts) and "runtime" in path.read_text():
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Compare) and "runtime" in (text := ast.unparse(node)):
                    found += [f"{path.name}: {text}" for name in RUNTIMES if repr(name) in text]
    assert found == []


def test_an_image_on_the_hosts_network_and_gpus_gets_a_private_port_and_a_visibility_mask(monkeypatch):
    monkeypatch.setitem(RUNTIMES, "docker", replace(PROCESS, name="docker", uses_image=True))
    launch = planned(host("9.0", "9.0", used=[0]), runtime="docker", engine="tgi", memory_limit="8g")
    assert (value(launch, "--hostname"), value(launch, "--port")) == ("127.0.0.1", "40001")
    assert value(launch, "--master-port") == "40002"
    assert launch.env["CUDA_VISIBLE_DEVICES"] == "GPU-1"
    assert launch.image and str(LLM.root) in [mount.source for mount in launch.mounts]
    assert "ignored_setting" in codes(launch)


def test_a_scheduler_with_shared_files_gets_a_count_of_gpus_and_no_transfer(monkeypatch):
    traits = replace(PROCESS, name="docker", uses_image=True, sees_gpus=False, scheduled=True)
    monkeypatch.setitem(RUNTIMES, "docker", traits)
    launch = planned(host(), runtime="docker", engine="vllm", gpus=2)
    assert (launch.placement.count, launch.transfers) == (2, ())
    assert str(LLM.root) in [mount.source for mount in launch.mounts]
