"""How GPUs reach a job's container, and which pending jobs txi gives up on."""

import os
import subprocess
from dataclasses import replace

import pytest

from tests.serving.engines.cases import host, planned
from txi_backend.serving.runtimes.apptainer import container_command
from txi_backend.serving.runtimes.slurm import node, scheduler


def masks_in_step(words):
    """Run the step's own command with the masks that Slurm gives a step of two GPUs."""
    slurms = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"), "0,1")
    command = words[words.index("/bin/sh") :]
    lines = subprocess.check_output(command, env={"PATH": os.defpath, **slurms}, text=True).splitlines()
    return dict(line.split("=") for line in lines if "_DEVICE" in line)


@pytest.mark.parametrize(
    ("arch", "masks"),
    [("9.0", {"CUDA_VISIBLE_DEVICES": "GPU-1"}), ("gfx942", {"CUDA_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "1"})],
)
def test_a_pyxis_step_gets_the_chosen_gpu_and_not_slurms_masks(arch, masks):
    on = host(arch, arch, environ={"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node1"})
    launch = planned(on, runtime="slurm", engine="vllm", device_ids="1", slurm={"container": "pyxis"})
    launch = replace(launch, program=("env",), args=())
    assert masks_in_step(node.NodeRuntime().command(launch, "token", launch.env)[0]) == masks
    of_a_script = masks_in_step(node.pyxis_command(launch, []))
    assert ("CUDA_VISIBLE_DEVICES" in of_a_script) == (arch == "9.0") and "ROCR_VISIBLE_DEVICES" in of_a_script


@pytest.mark.parametrize(
    ("version", "is_old"),
    [
        ("apptainer version 1.3.6-1.el9", True),
        ("singularity-ce version 4.1.2", True),
        ("apptainer version 1.4.0", False),
        ("apptainer version 1.10.1", False),
    ],
)
def test_an_older_apptainer_gets_amds_devices_without_the_hosts_libraries(tmp_path, monkeypatch, version, is_old):
    (tmp_path / "apptainer").write_text(f"#!/bin/sh\necho {version}\n")
    (tmp_path / "apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    words = container_command(planned(host("gfx942"), runtime="apptainer", engine="vllm"), "/scratch")
    assert ("/dev/kfd,/dev/dri" in words, "--rocm" in words) == (is_old, not is_old)


@pytest.mark.parametrize(
    ("reason", "advice"),
    [
        ("QOSMaxGRESPerNode", "--gpus"),
        ("AssocMaxCpuPerNode", "--cpus-per-task"),
        ("MaxMemPerLimit", "--mem"),
        ("QOSNotAllowed", "--qos"),
        ("AccountNotAllowed", "slurm.account"),
        ("DependencyNeverSatisfied", "--dependency"),
        *((reason, None) for reason in ("PartitionNodeLimit", "Dependency", "QOSMaxNodePerUserLimit", "QOSGrpGRES")),
    ],
)
def test_only_a_wait_that_cannot_end_is_given_up(reason, advice):
    assert scheduler.JobStatus("PENDING", reason).is_hopeless == bool(advice)
    assert not advice or advice in scheduler.advice_on(reason)
